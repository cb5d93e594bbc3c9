//! `ibv_start_poll` and `ibv_next_poll`, on the decoder of `ibv_poll_cq`. As there, a quick path takes plain CQEs.

use ferroce_verbs_abi::*;

use super::ExtendedCq;
use super::cq::Poller;
use super::decode::Decoded;
use super::poll::USUAL_BATCH;
use crate::hw::{Guard, align_function, rarely};
use crate::nic::{CompletionQueue, Cqe, Nic};

const EMPTY: i32 = libc::ENOENT;

/// What the `ibv_wc_read_*` calls are about. It is a copy, so its CQE may go back to the NIC.
#[repr(C)]
pub struct Session {
    /// The current completion.
    pub wc: ibv_wc,
    /// Its timestamp, if the program has asked for those.
    pub timestamp: u64,
    /// Its VLAN, if the program has asked for that.
    pub cvlan: u16,
    /// The program has asked for the timestamp or the VLAN.
    pub(super) has_rare_fields: bool,
}

impl<N: Nic> ExtendedCq<N> {
    /// `ibv_start_poll`, which returns an errno. Only success leaves the lock held.
    #[inline(always)]
    pub fn start_poll(&self) -> i32 {
        let mut poller = self.cq.lock.lock_and_count();
        Self::park_if_started(self.step(&mut poller), poller)
    }

    #[inline(always)]
    fn park_if_started(errno: i32, poller: Guard<'_, Poller<N>>) -> i32 {
        if errno == 0 {
            poller.park();
        }
        errno
    }

    /// `ibv_next_poll`, which returns an errno.
    #[inline(always)]
    pub(super) fn next(&self, poller: &mut Poller<N>) -> i32 {
        Self::release_if_stepped(self.step(poller), poller)
    }

    #[inline(always)]
    fn release_if_stepped(errno: i32, poller: &Poller<N>) -> i32 {
        if errno == 0 && N::CompletionQueue::RELEASES_EACH_CQE {
            poller.release();
        }
        errno
    }

    /// Makes the next completion the current one, and returns an errno.
    #[inline(always)]
    fn step(&self, poller: &mut Poller<N>) -> i32 {
        let (poller, session) = self.session(poller);
        loop {
            let Some(polled) = poller.queue.get(poller.index) else { return EMPTY };
            match poller.decode(&self.cq, polled, &mut session.wc) {
                Decoded::Completion => break,
                Decoded::Internal => poller.index = poller.index.wrapping_add(1),
                Decoded::Unknown => return self.cq.skip_unknown(poller),
            }
            poller.release();
        }
        if session.has_rare_fields
            && let Some(cqe) = poller.cqe(poller.index)
        {
            (session.timestamp, session.cvlan) = (cqe.timestamp(), cqe.cvlan());
        }
        self.present(poller, session.wc.wr_id, session.wc.status);
        0
    }

    /// Shows the program the completion that has been decoded, and passes its CQE.
    #[inline(always)]
    fn present(&self, poller: &mut Poller<N>, wr_id: u64, status: ibv_wc_status) {
        self.public().set_wr_id(wr_id);
        self.public().set_status(status);
        poller.index = poller.index.wrapping_add(1);
    }
}

/// The quick paths.
impl<N: Nic> ExtendedCq<N> {
    /// [`Self::start_poll`] for a CPU that runs tuned code.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn start_poll_tuned(&self) -> i32 {
        let Some(mut poller) = self.cq.lock.lock_if_owner() else {
            rarely();
            return self.start_any(None);
        };
        match self.step_plain(&mut poller, true) {
            Some(errno) => Self::park_if_started(errno, poller),
            None => self.start_any(Some(poller)),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_any(&self, guard: Option<Guard<'_, Poller<N>>>) -> i32 {
        let mut poller = match guard {
            Some(poller) => poller,
            None => self.cq.lock.lock_and_count(),
        };
        if poller.qps.is_crowded() && poller.cqe(poller.index).is_some() {
            poller.prefetch(USUAL_BATCH);
        }
        let errno = match self.step_plain(&mut poller, false) {
            Some(errno) => errno,
            None => self.step(&mut poller),
        };
        Self::park_if_started(errno, poller)
    }

    /// [`Self::next`] for a CPU that runs tuned code.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub(super) fn next_tuned(&self, poller: &mut Poller<N>) -> i32 {
        match self.step_plain(poller, false) {
            Some(errno) => Self::release_if_stepped(errno, poller),
            None => self.next_any(poller),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn next_any(&self, poller: &mut Poller<N>) -> i32 {
        align_function();
        self.next(poller)
    }

    /// [`Self::step`] if there is no CQE, or a plain one. If it `avoids_crowds`, it takes none from a CQ of very many QPs.
    #[inline(always)]
    fn step_plain(&self, poller: &mut Poller<N>, avoids_crowds: bool) -> Option<i32> {
        let (poller, session) = self.session(poller);
        let Some(cqe) = poller.cqe(poller.index) else { return Some(EMPTY) };
        if session.has_rare_fields
            || avoids_crowds && poller.qps.is_crowded()
            || poller.decode_plain(cqe, &mut session.wc).is_none()
        {
            std::hint::cold_path();
            return None;
        }
        self.present(poller, session.wc.wr_id, IBV_WC_SUCCESS);
        Some(0)
    }
}
