//! `ibv_start_poll` and the calls that follow it, on the decoder of `ibv_poll_cq`.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::{IBV_WC_SUCCESS, ibv_wc, ibv_wc_status};

use super::Cq;
use super::cq::Poller;
use super::poll::{ANY, RECEIVED, SENT, USUAL_BATCH};
use crate::hw::{Guard, align_function, rarely, this_thread};
use crate::nic::{CompletionQueue, CqeOf as Cqe, Decoded, Nic, Notifier};
use crate::queue::Plain;
use crate::{Error, explain};

const EMPTY: Error = Error(libc::ENOENT);

impl<N: Nic> Cq<N> {
    /// Makes a decoded CQE the current completion, and passes it.
    #[inline(always)]
    fn present(&self, poller: &mut Poller<N>, cqe: Cqe<N>, status: ibv_wc_status) {
        // SAFETY: these fields are for the thread that polls, which holds the lock.
        unsafe {
            let (public, session) = (self.public(), self.session());
            ((*public).wr_id, (*public).status) = (session.current.wr_id, status);
            if session.is_stamped {
                rarely();
                session.timestamp = poller.queue.timestamp(cqe);
            }
        }
        poller.pass(cqe);
    }

    /// Makes the next completion the current one. If that fails at the `START` of a session, it ends the session.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn step_to<const START: bool>(&self, (cqe, marks): (Cqe<N>, u32)) -> i32 {
        // SAFETY: the callers are in a session.
        unsafe {
            if N::CompletionQueue::is(Plain::Sent, marks) {
                return self.step_as::<SENT>(cqe, START);
            }
            rarely();
            if N::CompletionQueue::is(Plain::Received, marks) {
                self.step_plain::<RECEIVED>(cqe, START)
            } else {
                self.step_plain::<ANY>(cqe, START)
            }
        }
    }

    /// Apart, each kind needs fewer registers.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn step_plain<const KIND: u8>(&self, cqe: Cqe<N>, start: bool) -> i32 {
        align_function();
        // SAFETY: the callers are in a session.
        unsafe { self.step_as::<KIND>(cqe, start) }
    }

    /// Takes a CQE of this `KIND`, and hands it over if that needs a call.
    #[inline(always)]
    unsafe fn step_as<const KIND: u8>(&self, cqe: Cqe<N>, start: bool) -> i32 {
        // SAFETY: the callers are in a session.
        let (poller, current) = unsafe { (self.polling.poller.kept(), &mut self.session().current) };
        if !poller.queue.decode_plain(Plain::numbered(KIND), cqe, &poller.sources, current) {
            rarely();
            return match KIND {
                ANY => self.step(start),
                // SAFETY: the caller has checked the CPU.
                _ => unsafe { self.step_plain::<ANY>(cqe, start) },
            };
        }
        self.present(poller, cqe, IBV_WC_SUCCESS);
        0
    }

    #[inline(never)]
    fn step(&self, start: bool) -> i32 {
        // SAFETY: the caller is in a session.
        let (poller, current) = unsafe { (self.polling.poller.kept(), &mut self.session().current) };
        let error = loop {
            let Some(cqe) = poller.queue.peek() else { break EMPTY };
            match poller.queue.decode(cqe, &poller.sources, current) {
                Decoded::Success => {}
                Decoded::Failure => explain::completion::failed(
                    self.context.device,
                    &poller.queue,
                    cqe,
                    &poller.sources,
                    current,
                ),
                Decoded::Internal => {
                    poller.queue.advance();
                    continue;
                }
                Decoded::Unknown => break self.pass_unknown(&mut poller.queue),
            }
            self.present(poller, cqe, current.status);
            return 0;
        };
        if start {
            // SAFETY: the session is this thread's.
            unsafe { self.end_poll() };
        }
        error.0
    }

    /// `ibv_start_poll`, which returns an errno. Only success keeps the lock.
    ///
    /// # Safety
    /// The CQ must be extended. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn start_poll<const TUNED: bool>(&self) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            if !TUNED {
                return self.start_session(self.polling.poller.lock()).map_or(EMPTY.0, |_| self.step(true));
            }
            let Some(poller) = self.polling.poller.lock_if_owner() else { return self.start_without_bias() };
            let Some((cqe, marks)) = self.start_session(poller) else { return EMPTY.0 };
            if self.polling.poller.kept().sources.qps.is_crowded() {
                self.start_crowd(cqe)
            } else {
                self.step_to::<true>((cqe, marks))
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn start_without_bias(&self) -> i32 {
        // SAFETY: the caller has checked the CQ and the CPU.
        unsafe {
            match self.start_session(self.polling.poller.lock()) {
                Some((cqe, _)) if self.polling.poller.kept().sources.qps.is_crowded() => {
                    self.start_crowd(cqe)
                }
                Some((cqe, _)) => self.step_plain::<ANY>(cqe, true),
                None => EMPTY.0,
            }
        }
    }

    /// Keeps the lock if there is a CQE.
    #[inline(always)]
    unsafe fn start_session(&self, poller: Guard<'_, Poller<N>>) -> Option<(Cqe<N>, u32)> {
        let next = poller.queue.peek_marked()?;
        self.polling.thread.store(this_thread(), Relaxed);
        // SAFETY: the lock is kept, and the caller has checked the CQ.
        unsafe { self.session() }.held = poller.keep().1;
        Some(next)
    }

    #[cold]
    #[inline(never)]
    unsafe fn start_crowd(&self, cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller has started a session, and checked the CPU.
        unsafe {
            self.polling.poller.kept().prefetch(cqe, USUAL_BATCH);
            self.step_plain::<ANY>(cqe, true)
        }
    }

    /// `ibv_next_poll`, which returns an errno.
    ///
    /// # Safety
    /// As for [`Self::start_poll`]. The thread must be between one that succeeded and its [`Self::end_poll`].
    #[inline(always)]
    pub unsafe fn next_poll<const TUNED: bool>(&self) -> i32 {
        // SAFETY: `start_poll` kept the lock.
        unsafe {
            match self.polling.poller.kept().queue.peek_marked() {
                Some(next) if TUNED => self.step_to::<false>(next),
                Some(_) => self.step(false),
                None => EMPTY.0,
            }
        }
    }

    /// `ibv_end_poll`.
    ///
    /// # Safety
    /// No other thread may be between `start_poll` and `end_poll`.
    #[inline(always)]
    pub unsafe fn end_poll(&self) {
        // Programs do call it after a start that found nothing, and stock providers survive that.
        if self.polling.thread.load(Relaxed) == 0 {
            return;
        }
        self.polling.thread.store(0, Relaxed);
        // SAFETY: `start_poll` kept the lock, and noted how.
        unsafe { self.polling.poller.resume(self.session().held) }.queue.release();
    }

    /// The completion that the `ibv_wc_read_*` calls are about, and its timestamp.
    ///
    /// # Safety
    /// As for [`Self::next_poll`].
    #[inline(always)]
    pub unsafe fn current(&self) -> (&ibv_wc, u64) {
        // SAFETY: `start_poll` kept the lock.
        let session = unsafe { self.session() };
        (&session.current, session.timestamp)
    }

    /// Converts a completion's timestamp to nanoseconds of the wall clock.
    pub fn wall_clock(&self, timestamp: u64) -> u64 {
        self.nic.wall_clock(timestamp)
    }
}
