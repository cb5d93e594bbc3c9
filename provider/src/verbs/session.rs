//! `ibv_start_poll` and `ibv_next_poll`, on the decoder of `ibv_poll_cq`. As there, a quick path takes plain CQEs.

use ferroce_verbs_abi::*;

use super::ExtendedCq;
use super::cq::Poller;
use super::decode::Decoded;
use super::poll::{Miss, USUAL_BATCH, direction};
use crate::hw::{Guard, align_function, rarely};
use crate::nic::{CompletionQueue, Cqe, Direction, Nic};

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
        if session.has_rare_fields
            && let Some(cqe) = poller.cqe(poller.index)
        {
            (session.timestamp, session.cvlan) = (cqe.timestamp(), cqe.cvlan());
        }
        self.present(poller, poller.index, session.wc.wr_id, session.wc.status);
        0
    }

    /// Shows the program the completion that was decoded from the CQE at `index`, and passes that.
    #[inline(always)]
    fn present(&self, poller: &mut Poller<N>, index: u32, wr_id: u64, status: ibv_wc_status) {
        self.public().set_wr_id(wr_id);
        self.public().set_status(status);
        poller.index = index.wrapping_add(1);
    }
}

/// The quick paths. Those for sends are part of the function that C calls, and hand receives to an instance of their own.
impl<N: Nic> ExtendedCq<N> {
    /// [`Self::start_poll`] for a CPU that runs tuned code.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn start_poll_tuned(&self) -> i32 {
        match self.cq.lock.lock_if_owner() {
            Some(poller) if !poller.qps.is_crowded() => self.start_plain::<true>(poller),
            poller => {
                rarely();
                self.start_any(poller)
            }
        }
    }

    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_plain<const SENDS: bool>(&self, mut poller: Guard<'_, Poller<N>>) -> i32 {
        match self.step_plain(&mut poller, direction(SENDS)) {
            Ok(()) => Self::park_if_started(0, poller),
            Err(Miss::Empty) => EMPTY,
            Err(Miss::Other) if SENDS => self.start_receive(poller),
            Err(Miss::Other) => self.start_any(Some(poller)),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_receive(&self, poller: Guard<'_, Poller<N>>) -> i32 {
        align_function();
        self.start_plain::<false>(poller)
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn start_any(&self, guard: Option<Guard<'_, Poller<N>>>) -> i32 {
        let mut poller = match guard {
            Some(poller) => poller,
            None => self.cq.lock.lock_and_count(),
        };
        if poller.cqe(poller.index).is_none() {
            return EMPTY;
        }
        if poller.qps.is_crowded() {
            poller.prefetch(USUAL_BATCH);
        }
        Self::park_if_started(self.step_tuned(&mut poller), poller)
    }

    /// [`Self::next`] for a CPU that runs tuned code. It starts with `SENDS`.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub(super) fn next_plain<const SENDS: bool>(&self, poller: &mut Poller<N>) -> i32 {
        match self.step_plain(poller, direction(SENDS)) {
            Ok(()) => Self::release_if_stepped(0, poller),
            Err(Miss::Empty) => EMPTY,
            Err(Miss::Other) if SENDS => self.next_receive(poller),
            Err(Miss::Other) => Self::release_if_stepped(self.step_tuned(poller), poller),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn next_receive(&self, poller: &mut Poller<N>) -> i32 {
        align_function();
        self.next_plain::<false>(poller)
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn step_tuned(&self, poller: &mut Poller<N>) -> i32 {
        align_function();
        self.step(poller)
    }

    /// [`Self::step`] if the next CQE is there, and plain in this `direction`.
    #[inline(always)]
    fn step_plain(&self, poller: &mut Poller<N>, direction: Direction) -> Result<(), Miss> {
        let (index, (poller, session)) = (poller.index, self.session(poller));
        // The few CQs that have such fields do without the quick paths.
        if session.has_rare_fields {
            return Err(Miss::Other);
        }
        poller.take_plain(index, direction, &mut session.wc)?;
        self.present(poller, index, session.wc.wr_id, IBV_WC_SUCCESS);
        Ok(())
    }
}
