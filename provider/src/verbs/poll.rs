//! `ibv_poll_cq` and `ibv_start_poll`, on one decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::ibv_wc;

use super::Cq;
use super::cq::Poller;
use crate::hw::{Guard, Held, this_thread};
use crate::nic::{CompletionQueue, CqeOf as Cqe, Decoded, Nic, Notifier};
use crate::{Error, explain};

const EMPTY: Error = Error(libc::ENOENT);
/// What all stock providers return for a CQE that they cannot place, through both APIs.
const UNKNOWN_CQE: Error = Error(-2);

impl<N: Nic> Cq<N> {
    /// `ibv_poll_cq`: how many of `completions` were filled, or a negative number.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [ibv_wc]) -> i32 {
        let Some(poller) = self.polling.poller.lock_if_owner() else {
            return self.poll_without_bias(completions);
        };
        let Some(cqe) = poller.queue.peek() else { return 0 };
        // SAFETY: the lock is kept.
        unsafe { self.poll_plain(completions, poller.keep().1, cqe) }
    }

    /// Takes plain successes, which need no call, and hands over at anything else.
    #[inline(never)]
    unsafe fn poll_plain(&self, completions: &mut [ibv_wc], held: Held, mut cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller keeps the lock.
        let mut poller = unsafe { self.polling.poller.resume(held) };
        let (room, mut rest) = (completions.len(), &mut *completions);
        while let [completion, others @ ..] = rest {
            if !poller.queue.decode_plain(cqe, &poller.sources, completion) {
                let count = room - others.len() - 1;
                // SAFETY: the lock is kept.
                return unsafe { self.poll_rest(completions, poller.keep().1, count) };
            }
            poller.queue.advance();
            rest = others;
            match (!rest.is_empty()).then(|| poller.queue.peek()).flatten() {
                Some(next) => cqe = next,
                None => break,
            }
        }
        let count = room - rest.len();
        poller.queue.release();
        count as i32
    }

    #[inline(never)]
    fn poll_without_bias(&self, completions: &mut [ibv_wc]) -> i32 {
        let poller = self.polling.poller.lock();
        // SAFETY: the lock is kept.
        poller.queue.peek().map_or(0, |cqe| unsafe { self.poll_plain(completions, poller.keep().1, cqe) })
    }

    /// Fills the completions behind the first `count`, and unlocks.
    #[inline(never)]
    unsafe fn poll_rest(&self, completions: &mut [ibv_wc], held: Held, mut count: usize) -> i32 {
        // SAFETY: the caller keeps the lock.
        let Poller { queue, sources, .. } = &mut *unsafe { self.polling.poller.resume(held) };
        while let Some(completion) = completions.get_mut(count)
            && let Some(cqe) = queue.peek()
        {
            match queue.decode(cqe, sources, completion) {
                Decoded::Success => count += 1,
                Decoded::Failure => {
                    explain::completion::failed(self.context.device, queue, cqe, sources, completion);
                    count += 1;
                }
                Decoded::Internal => {}
                // The completions before it must not be lost, so the next call reports it.
                Decoded::Unknown if count != 0 => break,
                Decoded::Unknown => return self.pass_unknown(queue).0,
            }
            queue.advance();
        }
        queue.release();
        count as i32
    }

    #[cold]
    #[inline(never)]
    fn pass_unknown(&self, queue: &mut N::CompletionQueue) -> Error {
        explain::completion::unknown(self.context.device);
        queue.advance();
        queue.release();
        UNKNOWN_CQE
    }

    /// Makes a decoded CQE the current completion, and passes it.
    #[inline(always)]
    fn present(&self, poller: &mut Poller<N>, cqe: Cqe<N>) {
        let public = self.public.get();
        // SAFETY: these fields are for the thread that polls, which holds the lock.
        unsafe { ((*public).wr_id, (*public).status) = (poller.current.wr_id, poller.current.status) };
        poller.timestamp = poller.queue.timestamp(cqe);
        poller.queue.advance();
    }

    /// Makes the next completion the current one. If that fails at the `START` of a session, it ends the session.
    #[inline(never)]
    fn step_plain<const START: bool>(&self, cqe: Cqe<N>) -> i32 {
        // SAFETY: the callers are in a session.
        let poller = unsafe { self.polling.poller.kept() };
        if !poller.queue.decode_plain(cqe, &poller.sources, &mut poller.current) {
            return self.step(START);
        }
        self.present(poller, cqe);
        0
    }

    #[inline(never)]
    fn step(&self, start: bool) -> i32 {
        // SAFETY: the caller is in a session.
        let poller = unsafe { self.polling.poller.kept() };
        let error = loop {
            let Some(cqe) = poller.queue.peek() else { break EMPTY };
            match poller.queue.decode(cqe, &poller.sources, &mut poller.current) {
                Decoded::Success => {}
                Decoded::Failure => explain::completion::failed(
                    self.context.device,
                    &poller.queue,
                    cqe,
                    &poller.sources,
                    &poller.current,
                ),
                Decoded::Internal => {
                    poller.queue.advance();
                    continue;
                }
                Decoded::Unknown => break self.pass_unknown(&mut poller.queue),
            }
            self.present(poller, cqe);
            return 0;
        };
        if start {
            // SAFETY: the session is this thread's.
            unsafe { self.end_poll() };
        }
        error.0
    }

    /// `ibv_start_poll`, which returns an errno. Only success keeps the lock.
    #[inline(always)]
    pub fn start_poll(&self) -> i32 {
        #[inline(never)]
        fn without_bias<N: Nic>(cq: &Cq<N>) -> i32 {
            cq.start_session(cq.polling.poller.lock())
        }
        self.polling
            .poller
            .lock_if_owner()
            .map_or_else(|| without_bias(self), |poller| self.start_session(poller))
    }

    #[inline(always)]
    fn start_session(&self, poller: Guard<'_, Poller<N>>) -> i32 {
        let Some(cqe) = poller.queue.peek() else { return EMPTY.0 };
        let (poller, held) = poller.keep();
        poller.held = held;
        self.polling.thread.store(this_thread(), Relaxed);
        self.step_plain::<true>(cqe)
    }

    /// `ibv_next_poll`, which returns an errno.
    ///
    /// # Safety
    /// The thread must be between a [`Self::start_poll`] that succeeded and its [`Self::end_poll`].
    #[inline(always)]
    pub unsafe fn next_poll(&self) -> i32 {
        // SAFETY: `start_poll` kept the lock.
        unsafe { self.polling.poller.kept() }
            .queue
            .peek()
            .map_or(EMPTY.0, |cqe| self.step_plain::<false>(cqe))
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
        unsafe { self.polling.poller.resume(self.polling.poller.kept().held) }.queue.release();
    }

    /// The completion that the `ibv_wc_read_*` calls are about, and its timestamp.
    ///
    /// # Safety
    /// As for [`Self::next_poll`].
    #[inline(always)]
    pub unsafe fn current(&self) -> (&ibv_wc, u64) {
        // SAFETY: `start_poll` kept the lock.
        let poller = unsafe { self.polling.poller.kept() };
        (&poller.current, poller.timestamp)
    }

    /// Converts a completion's timestamp to nanoseconds of the wall clock.
    pub fn wall_clock(&self, timestamp: u64) -> u64 {
        self.nic.wall_clock(timestamp)
    }
}
