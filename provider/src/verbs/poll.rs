//! `ibv_poll_cq`.
//!
//! [`Cq::poll_any`] takes any CQEs, and is the one to read. The quick paths take only plain ones, for which they need no
//! call. At the first that is not, they hand over to it.

use ferroce_verbs_abi::ibv_wc;

use super::Cq;
use super::cq::{CqeOf, Poller};
use super::decode::Decoded;
use crate::explain;
use crate::hw::{Guard, align_function, prefetch, rarely};
use crate::nic::{CompletionQueue, Cqe, Direction, Nic, Polled};

/// What all stock providers return for a CQE that they cannot place, through both APIs.
const UNKNOWN_CQE: i32 = -2;

/// How many completions programs tend to take at a time.
pub(super) const USUAL_BATCH: usize = 16;

impl<N: Nic> Cq<N> {
    /// `ibv_poll_cq`: how many of `wcs` were filled, or a negative number.
    #[inline(always)]
    pub fn poll(&self, wcs: &mut [ibv_wc]) -> i32 {
        self.poll_any(self.lock.lock_and_count(), wcs, 0)
    }

    /// Fills the completions behind the first `count`, and unlocks.
    #[inline(always)]
    fn poll_any(&self, mut poller: Guard<'_, Poller<N>>, wcs: &mut [ibv_wc], mut count: usize) -> i32 {
        let mut has_taken = count != 0;
        while let Some(wc) = wcs.get_mut(count)
            && let Some(polled) = poller.queue.get(poller.index)
        {
            match poller.decode(self, polled, wc) {
                Decoded::Completion => count += 1,
                Decoded::Internal => {}
                // The completions before it must not be lost, so the next call reports it.
                Decoded::Unknown if count != 0 => break,
                Decoded::Unknown => return self.skip_unknown(&mut poller),
            }
            (poller.index, has_taken) = (poller.index.wrapping_add(1), true);
        }
        if has_taken {
            poller.release();
        }
        count as i32
    }

    #[cold]
    #[inline(never)]
    pub(super) fn skip_unknown(&self, poller: &mut Poller<N>) -> i32 {
        explain::completion::unknown(self.context.device);
        poller.index = poller.index.wrapping_add(1);
        poller.release();
        UNKNOWN_CQE
    }
}

/// The quick paths.
impl<N: Nic> Cq<N> {
    /// [`Self::poll`] for a CPU that runs tuned code. It takes a lone plain CQE itself.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn poll_tuned(&self, wcs: &mut [ibv_wc]) -> i32 {
        let Some(mut poller) = self.lock.lock_if_owner() else {
            rarely();
            return self.poll_without_bias(wcs);
        };
        let Some(cqe) = poller.cqe(poller.index) else { return 0 };
        let [wc] = wcs else { return self.poll_plain(poller, wcs) };
        if poller.decode_plain(cqe, wc).is_none() {
            rarely();
            return self.poll_any_tuned(poller, std::slice::from_mut(wc), 0);
        }
        poller.index = poller.index.wrapping_add(1);
        poller.release();
        1
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_without_bias(&self, wcs: &mut [ibv_wc]) -> i32 {
        let poller = self.lock.lock_and_count();
        if poller.cqe(poller.index).is_none() { 0 } else { self.poll_plain(poller, wcs) }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_any_tuned(&self, poller: Guard<'_, Poller<N>>, wcs: &mut [ibv_wc], count: usize) -> i32 {
        align_function();
        self.poll_any(poller, wcs, count)
    }

    /// Takes plain CQEs for as long as they come. Call it when some CQE is waiting.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_plain(&self, mut poller: Guard<'_, Poller<N>>, wcs: &mut [ibv_wc]) -> i32 {
        align_function();
        if poller.qps.is_crowded() && wcs.len() > 1 {
            rarely();
            poller.prefetch(wcs.len());
        }
        let count = poller.take_plain(wcs);
        poller.index = poller.index.wrapping_add(count as u32);
        if count != wcs.len() && poller.cqe(poller.index).is_some() {
            rarely();
            return self.poll_any_tuned(poller, wcs, count);
        }
        poller.release();
        count as i32
    }
}

impl<N: Nic> Poller<N> {
    /// The NIC's CQE at `index`, if it has written that.
    #[inline(always)]
    pub(super) fn cqe(&self, index: u32) -> Option<CqeOf<'_, N>> {
        match self.queue.get(index)? {
            Polled::Cqe(cqe) => Some(cqe),
            Polled::Completion(_) => None,
        }
    }

    /// Decodes plain CQEs from the consumer index on, and returns how many. As `self` is an argument, the compiler knows that
    /// no store of the loop changes it.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn take_plain(&self, wcs: &mut [ibv_wc]) -> usize {
        let mut index = self.index;
        for wc in wcs {
            let Some(cqe) = self.cqe(index) else { break };
            let Some(()) = self.decode_plain(cqe, wc) else { break };
            index = index.wrapping_add(1);
        }
        index.wrapping_sub(self.index) as usize
    }

    /// Starts to fetch what the next `count` CQEs lead to, when there are too many QPs for the cache. All the misses of one
    /// step then overlap, whereas the decoder would wait for three in a row, again and again.
    #[inline(never)]
    pub(super) fn prefetch(&self, count: usize) {
        let cqes = || {
            (0..count.min(4 * USUAL_BATCH) as u32).map_while(|ahead| self.cqe(self.index.wrapping_add(ahead)))
        };
        let qps = || cqes().filter_map(|cqe| Some((self.qps.get(cqe.qpn())?, cqe)));
        cqes().for_each(|cqe| self.qps.prefetch(cqe.qpn()));
        for (qp, cqe) in qps() {
            if cqe.is_plain(Direction::Send) { prefetch(&qp.sq_tail) } else { prefetch(&qp.rq_tail) }
        }
        for (qp, cqe) in qps() {
            match cqe.is_plain(Direction::Send) {
                true => prefetch(qp.sq_tail.wrids.at(cqe.wqe_index(Direction::Send))),
                false => prefetch(qp.rq_tail.wrids.at(qp.rq_tail.get())),
            }
        }
    }
}
