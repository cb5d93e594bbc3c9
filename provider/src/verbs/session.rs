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
            match poller.decode(self.cq.context.device, polled, &mut session.wc) {
                Decoded::Completion => break,
                Decoded::Internal => poller.index = poller.index.wrapping_add(1),
                Decoded::Unknown => return self.cq.skip_unknown(poller),
            }
            poller.release();
        }
        self.present(poller, poller.index, session, session.wc.status);
        0
    }

    /// Shows the program the completion that was decoded from the CQE at `index`, and passes that.
    #[inline(always)]
    fn present(&self, poller: &mut Poller<N>, index: u32, session: &mut Session, status: ibv_wc_status) {
        self.public().set_wr_id(session.wc.wr_id);
        self.public().set_status(status);
        if session.has_rare_fields {
            rarely();
            (session.timestamp, session.cvlan) =
                poller.cqe(index).map_or((0, 0), |cqe| (cqe.timestamp(), cqe.cvlan()));
        }
        poller.index = index.wrapping_add(1);
    }
}

/// The quick paths.
impl<N: Nic> ExtendedCq<N> {
    /// [`Self::start_poll`] for a CPU that runs tuned code.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn start_poll_tuned(&self) -> i32 {
        match self.cq.lock.lock_if_owner() {
            Some(poller) if poller.queue.get(poller.index).is_none() => EMPTY,
            Some(poller) if !poller.qps.is_crowded() => self.start_plain(poller),
            poller => self.start_any(poller),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_plain(&self, mut poller: Guard<'_, Poller<N>>) -> i32 {
        align_function();
        if self.step_plain(&mut poller).is_none() {
            rarely();
            return self.start_any(Some(poller));
        }
        Self::park_if_started(0, poller)
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_any(&self, guard: Option<Guard<'_, Poller<N>>>) -> i32 {
        let mut poller = guard.unwrap_or_else(|| self.cq.lock.lock_and_count());
        if poller.qps.is_crowded() {
            poller.prefetch(USUAL_BATCH);
        }
        Self::park_if_started(self.step_tuned(&mut poller), poller)
    }

    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub(super) fn next_tuned(&self, poller: &mut Poller<N>) -> i32 {
        let errno = match self.step_plain(poller) {
            Some(()) => 0,
            None if poller.queue.get(poller.index).is_none() => EMPTY,
            None => {
                rarely();
                self.step_tuned(poller)
            }
        };
        Self::release_if_stepped(errno, poller)
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn step_tuned(&self, poller: &mut Poller<N>) -> i32 {
        align_function();
        self.step(poller)
    }

    /// [`Self::step`] if the next CQE is there, and plain.
    #[inline(always)]
    fn step_plain(&self, poller: &mut Poller<N>) -> Option<()> {
        let (index, (poller, session)) = (poller.index, self.session(poller));
        poller.take_plain(index, &mut session.wc)?;
        self.present(poller, index, session, IBV_WC_SUCCESS);
        Some(())
    }
}
