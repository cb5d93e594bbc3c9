//! `ibv_poll_cq` and `ibv_start_poll`, on one decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::ibv_wc;

use super::Cq;
use super::cq::Poller;
use crate::hw::this_thread;
use crate::nic::{CompletionQueue, Decoded, Nic, Notifier};
use crate::{Error, Result, explain};

const EMPTY: Error = Error(libc::ENOENT);
/// What all stock providers return for a CQE that they cannot place, through both APIs.
const UNKNOWN_CQE: Error = Error(-2);

impl<N: Nic> Cq<N> {
    /// `ibv_poll_cq`: how many of `completions` were filled, or a negative number.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [ibv_wc]) -> i32 {
        let Poller { queue, sources, .. } = &mut *self.polling.poller.lock();
        let Some(mut cqe) = queue.peek() else { return 0 };
        let mut count = 0;
        while let Some(completion) = completions.get_mut(count) {
            match queue.decode(cqe, sources, completion) {
                Decoded::Success => count += 1,
                Decoded::Failure => {
                    explain::completion::failed(self.context.device, completion);
                    count += 1;
                }
                Decoded::Internal => {}
                // The completions before it must not be lost, so the next call reports it.
                Decoded::Unknown if count != 0 => break,
                Decoded::Unknown => return self.pass_unknown(queue).0,
            }
            queue.advance();
            match (count < completions.len()).then(|| queue.peek()).flatten() {
                Some(next) => cqe = next,
                None => break,
            }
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

    /// Makes the next completion the current one.
    #[inline(always)]
    fn step(&self, poller: &mut Poller<N>) -> Result<()> {
        let Poller { queue, sources, current, timestamp, .. } = poller;
        loop {
            let cqe = queue.peek().ok_or(EMPTY)?;
            match queue.decode(cqe, sources, current) {
                Decoded::Success => {}
                Decoded::Failure => explain::completion::failed(self.context.device, current),
                Decoded::Internal => {
                    queue.advance();
                    queue.release();
                    continue;
                }
                Decoded::Unknown => return Err(self.pass_unknown(queue)),
            }
            *timestamp = queue.timestamp(cqe);
            queue.advance();
            // SAFETY: these fields are for the thread that polls, which holds the lock.
            unsafe {
                ((*self.public.get()).wr_id, (*self.public.get()).status) = (current.wr_id, current.status)
            };
            return Ok(());
        }
    }

    /// `ibv_start_poll`. Only success keeps the lock.
    #[inline(always)]
    pub fn start_poll(&self) -> Result<()> {
        let mut poller = self.polling.poller.lock();
        self.step(&mut poller)?;
        let (poller, held) = poller.keep();
        poller.held = held;
        self.polling.thread.store(this_thread(), Relaxed);
        Ok(())
    }

    /// `ibv_next_poll`.
    ///
    /// # Safety
    /// The thread must be between a [`Self::start_poll`] that succeeded and its [`Self::end_poll`].
    #[inline(always)]
    pub unsafe fn next_poll(&self) -> Result<()> {
        // SAFETY: `start_poll` kept the lock.
        self.step(unsafe { self.polling.poller.kept() })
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
        unsafe {
            let poller = self.polling.poller.kept();
            poller.queue.release();
            self.polling.poller.release(poller.held);
        }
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
