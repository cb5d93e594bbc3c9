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
        let (device, mut has_taken) = (self.context.device, count != 0);
        while let Some(wc) = wcs.get_mut(count)
            && let Some(polled) = poller.queue.get(poller.index)
        {
            match poller.decode(device, polled, wc) {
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

/// The direction that a quick path is for.
pub(super) const fn direction(sends: bool) -> Direction {
    if sends { Direction::Send } else { Direction::Receive }
}

/// Why a quick path has not taken a CQE.
pub(super) enum Miss {
    Empty,
    /// It is not plain, or of the other direction.
    Other,
}

/// The quick paths. Each direction has its own instance of them, which then needs fewer registers.
impl<N: Nic> Cq<N> {
    /// [`Self::poll`] for a CPU that runs tuned code.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn poll_tuned(&self, wcs: &mut [ibv_wc]) -> i32 {
        match (self.lock.lock_if_owner(), wcs) {
            (Some(poller), [wc]) => self.poll_one::<true>(poller, wc),
            (Some(poller), wcs) if !poller.qps.is_crowded() => self.poll_runs(poller, wcs, 0),
            (poller, wcs) => {
                rarely();
                self.poll_apart(poller, wcs)
            }
        }
    }

    /// For a thread without the lock's bias, or a CQ of very many QPs.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_apart(&self, guard: Option<Guard<'_, Poller<N>>>, wcs: &mut [ibv_wc]) -> i32 {
        let poller = match guard {
            Some(poller) => poller,
            None => self.lock.lock_and_count(),
        };
        if poller.qps.is_crowded() && wcs.len() > 1 && poller.cqe(poller.index).is_some() {
            poller.prefetch(wcs.len());
        }
        self.poll_runs(poller, wcs, 0)
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_any_tuned(&self, poller: Guard<'_, Poller<N>>, wcs: &mut [ibv_wc], count: usize) -> i32 {
        align_function();
        self.poll_any(poller, wcs, count)
    }

    /// Takes one plain CQE, without the state of a loop.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_one<const SENDS: bool>(&self, mut poller: Guard<'_, Poller<N>>, wc: &mut ibv_wc) -> i32 {
        let index = poller.index;
        match poller.take_plain(index, direction(SENDS), wc) {
            Ok(()) => {
                poller.index = index.wrapping_add(1);
                poller.queue.release(index.wrapping_add(1));
                1
            }
            Err(Miss::Empty) => 0,
            Err(Miss::Other) if SENDS => self.poll_one_receive(poller, wc),
            Err(Miss::Other) => self.poll_any_tuned(poller, std::slice::from_mut(wc), 0),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_one_receive(&self, poller: Guard<'_, Poller<N>>, wc: &mut ibv_wc) -> i32 {
        align_function();
        self.poll_one::<false>(poller, wc)
    }

    /// Fills the completions behind the first `count`, by whichever path suits the next CQE.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_runs(&self, poller: Guard<'_, Poller<N>>, wcs: &mut [ibv_wc], count: usize) -> i32 {
        match poller.cqe(poller.index) {
            Some(cqe) if cqe.is_plain(Direction::Send) => self.poll_run::<true>(poller, wcs, count),
            Some(cqe) if cqe.is_plain(Direction::Receive) => self.poll_run::<false>(poller, wcs, count),
            Some(_) => self.poll_any_tuned(poller, wcs, count),
            None if count == 0 => 0,
            None => {
                poller.release();
                count as i32
            }
        }
    }

    /// Takes plain CQEs of one direction, for as long as they come.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn poll_run<const SENDS: bool>(
        &self,
        mut poller: Guard<'_, Poller<N>>,
        wcs: &mut [ibv_wc],
        count: usize,
    ) -> i32 {
        align_function();
        let taken = poller.take_run::<SENDS>(wcs.get_mut(count..).unwrap_or_default());
        poller.index = poller.index.wrapping_add(taken as u32);
        if count + taken == wcs.len() {
            poller.release();
            return wcs.len() as i32;
        }
        // A CQE that looks plain and was not taken names no request.
        if taken == 0 {
            self.poll_any_tuned(poller, wcs, count)
        } else {
            self.poll_runs(poller, wcs, count + taken)
        }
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

    /// Decodes the CQE at `index`, if there is one and it is plain in this `direction`.
    #[inline(always)]
    pub(super) fn take_plain(&self, index: u32, direction: Direction, wc: &mut ibv_wc) -> Result<(), Miss> {
        self.decode_plain(self.cqe(index).ok_or(Miss::Empty)?, direction, wc).ok_or(Miss::Other)
    }

    /// Decodes such CQEs from the consumer index on, and returns how many. As `self` is an argument, the compiler knows that
    /// no store of the loop changes it.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn take_run<const SENDS: bool>(&self, wcs: &mut [ibv_wc]) -> usize {
        let mut index = self.index;
        for wc in wcs {
            let Ok(()) = self.take_plain(index, direction(SENDS), wc) else { break };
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
