//! `ibv_poll_cq` and `ibv_start_poll`, on one decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::{IBV_WC_SUCCESS, ibv_wc, ibv_wc_status};

use super::Cq;
use super::cq::Poller;
use crate::hw::{Guard, Held, this_thread};
use crate::nic::{CompletionQueue, CqeOf as Cqe, Decoded, Nic, Notifier};
use crate::{Error, explain};

const EMPTY: Error = Error(libc::ENOENT);
/// What all stock providers return for a CQE that they cannot place, through both APIs.
const UNKNOWN_CQE: Error = Error(-2);

/// How many completions programs tend to take at a time.
const USUAL_BATCH: usize = 16;

impl<N: Nic> Poller<N> {
    /// Starts to fetch the QPs that the `count` CQEs from `first` on are for.
    fn prefetch_qps(&self, first: Cqe<N>, count: usize) {
        let mut numbers = [0; 4 * USUAL_BATCH];
        let cqes = std::iter::successors(Some(first), |&cqe| self.queue.behind(cqe)).take(count);
        let found = numbers
            .iter_mut()
            .zip(cqes)
            .map(|(number, cqe)| *number = N::CompletionQueue::qp_number(cqe))
            .count();
        self.sources.qps.prefetch(&numbers[..found]);
    }
}

impl<N: Nic> Cq<N> {
    /// `ibv_poll_cq`: how many of `completions` were filled, or a negative number.
    ///
    /// # Safety
    /// There must be room for one. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn poll<const TUNED: bool>(&self, completions: &mut [ibv_wc]) -> i32 {
        #[inline(never)]
        unsafe fn without_bias<N: Nic, const TUNED: bool>(cq: &Cq<N>, completions: &mut [ibv_wc]) -> i32 {
            // SAFETY: the caller's promise.
            unsafe { cq.poll_locked::<TUNED>(completions, cq.polling.poller.lock()) }
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.polling.poller.lock_if_owner() {
                Some(poller) => self.poll_locked::<TUNED>(completions, poller),
                None => without_bias::<N, TUNED>(self, completions),
            }
        }
    }

    #[inline(always)]
    unsafe fn poll_locked<const TUNED: bool>(
        &self,
        completions: &mut [ibv_wc],
        poller: Guard<'_, Poller<N>>,
    ) -> i32 {
        let Some(cqe) = poller.queue.peek() else { return 0 };
        let (poller, held) = poller.keep();
        // SAFETY: the lock is kept, and the caller has checked the CPU.
        unsafe {
            match (N::CompletionQueue::is_send(cqe), completions) {
                (_, completions) if !TUNED => self.poll_rest(completions, held, 0),
                (true, [completion]) => self.poll_one::<true>(completion, held, cqe),
                (false, [completion]) => self.poll_one::<false>(completion, held, cqe),
                (_, completions) if poller.sources.qps.is_crowded() => {
                    self.poll_crowd(completions, held, cqe)
                }
                (true, completions) => self.poll_plain::<true>(completions, held, 0, cqe),
                (false, completions) => self.poll_plain::<false>(completions, held, 0, cqe),
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn poll_crowd(&self, completions: &mut [ibv_wc], held: Held, cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller keeps the lock, and has checked the CPU.
        unsafe {
            self.polling.poller.kept().prefetch_qps(cqe, completions.len());
            self.poll_plain::<false>(completions, held, 0, cqe)
        }
    }

    /// Does what [`Self::poll_plain`] does, without the state of a loop.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_one<const SEND: bool>(&self, completion: &mut ibv_wc, held: Held, cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller keeps the lock.
        let mut poller = unsafe { self.polling.poller.resume(held) };
        if !poller.queue.decode_plain::<SEND>(cqe, &poller.sources, completion) {
            std::hint::cold_path();
            // SAFETY: the lock is kept.
            return unsafe {
                self.poll_plain::<false>(std::slice::from_mut(completion), poller.keep().1, 0, cqe)
            };
        }
        poller.queue.advance();
        poller.queue.release();
        1
    }

    /// Fills the completions behind the first `filled`, at least one, from the next CQE on. It takes plain successes,
    /// or only those of a `SEND`, and hands over at anything else.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_plain<const SEND: bool>(
        &self,
        completions: &mut [ibv_wc],
        held: Held,
        filled: usize,
        mut cqe: Cqe<N>,
    ) -> i32 {
        // SAFETY: the caller keeps the lock, and passes it on. The count stays below the number of completions.
        unsafe {
            let (Poller { queue, sources, .. }, mut count) = (self.polling.poller.kept(), filled);
            while queue.decode_plain::<SEND>(cqe, sources, completions.get_unchecked_mut(count)) {
                count += 1;
                if count != completions.len()
                    && let Some(next) = queue.behind(cqe)
                {
                    cqe = next;
                    continue;
                }
                queue.skip_to(cqe, (count - filled - 1) as u32);
                if queue.advance() {
                    return self.poll_rest(completions, held, count);
                }
                self.polling.poller.resume(held).queue.release();
                return count as i32;
            }
            std::hint::cold_path();
            queue.skip_to(cqe, (count - filled) as u32);
            if SEND {
                self.poll_plain::<false>(completions, held, count, cqe)
            } else {
                self.poll_rest(completions, held, count)
            }
        }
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
    fn present(&self, poller: &mut Poller<N>, cqe: Cqe<N>, status: ibv_wc_status) {
        // SAFETY: these fields are for the thread that polls, which holds the lock.
        unsafe {
            let (public, session) = (self.public(), self.session());
            ((*public).wr_id, (*public).status) = (session.current.wr_id, status);
            if session.is_stamped {
                std::hint::cold_path();
                session.timestamp = poller.queue.timestamp(cqe);
            }
        }
        poller.queue.advance();
    }

    /// Makes the next completion the current one. If that fails at the `START` of a session, it ends the session.
    #[inline(always)]
    unsafe fn step_to<const TUNED: bool, const START: bool>(&self, cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller has checked the CPU.
        unsafe {
            match N::CompletionQueue::is_send(cqe) {
                _ if !TUNED => self.step(START),
                true => self.step_plain::<true, false>(cqe, START),
                false => self.step_plain::<false, true>(cqe, START),
            }
        }
    }

    /// Takes the plain success of a `SEND` without data, of a `RECEIVE`, or else of any send. Apart, each needs fewer
    /// registers.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn step_plain<const SEND: bool, const RECEIVE: bool>(&self, cqe: Cqe<N>, start: bool) -> i32 {
        // SAFETY: the callers are in a session.
        let (poller, current) = unsafe { (self.polling.poller.kept(), &mut self.session().current) };
        let is_expected = N::CompletionQueue::is_send(cqe) != RECEIVE || SEND;
        if !is_expected || !poller.queue.decode_plain::<SEND>(cqe, &poller.sources, current) {
            std::hint::cold_path();
            return if SEND {
                // SAFETY: the caller has checked the CPU.
                unsafe { self.step_plain::<false, false>(cqe, start) }
            } else {
                self.step(start)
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
        #[inline(never)]
        unsafe fn without_bias<N: Nic, const TUNED: bool>(cq: &Cq<N>) -> i32 {
            // SAFETY: the caller's promise.
            unsafe { cq.start_session::<TUNED>(cq.polling.poller.lock()) }
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.polling.poller.lock_if_owner() {
                Some(poller) => self.start_session::<TUNED>(poller),
                None => without_bias::<N, TUNED>(self),
            }
        }
    }

    #[inline(always)]
    unsafe fn start_session<const TUNED: bool>(&self, poller: Guard<'_, Poller<N>>) -> i32 {
        let Some(cqe) = poller.queue.peek() else { return EMPTY.0 };
        let (poller, held) = poller.keep();
        self.polling.thread.store(this_thread(), Relaxed);
        // SAFETY: the lock is kept, and the caller has checked the CQ and the CPU.
        unsafe {
            self.session().held = held;
            if poller.sources.qps.is_crowded() {
                self.start_crowd::<TUNED>(cqe)
            } else {
                self.step_to::<TUNED, true>(cqe)
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn start_crowd<const TUNED: bool>(&self, cqe: Cqe<N>) -> i32 {
        // SAFETY: the caller has started a session, and checked the CPU.
        unsafe {
            self.polling.poller.kept().prefetch_qps(cqe, USUAL_BATCH);
            self.step_to::<TUNED, true>(cqe)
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
            self.polling.poller.kept().queue.peek().map_or(EMPTY.0, |cqe| self.step_to::<TUNED, false>(cqe))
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
