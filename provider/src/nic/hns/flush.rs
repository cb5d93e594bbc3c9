//! The NIC does not flush a failed QP by itself. It flushes as far as the doorbell records reach each time
//! that the kernel moves the QP to the error state, so every later post has to ask for that again.
//!
//! A poster stores its record and then looks at the state. Whoever fails the QP stores the state, puts a
//! barrier on every thread, and then has the records read. One of the two sees the other, and no lock is
//! taken that a poller could wait for for ever.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use ferroce_verbs_abi::{IBV_QP_STATE, IBV_QPS_ERR, ibv_qp, ibv_qp_attr};

use super::Hns;
use crate::Result;
use crate::hw::{DmaBuffer, fence_all_threads};
use crate::nic::Rung;

/// A QP's `ibv_qp.state`. libibverbs sets it too, also when `ibv_query_qp` finds that the QP has failed.
#[derive(Clone, Copy)]
pub struct State(*mut u32);

// SAFETY: it is used only as an atomic.
unsafe impl Send for State {}
// SAFETY: as above.
unsafe impl Sync for State {}

impl State {
    /// # Safety
    /// It may be used only while the `ibv_qp` at `address` lives.
    pub unsafe fn of(address: u64) -> Self {
        Self((address as usize + std::mem::offset_of!(ibv_qp, state)) as *mut u32)
    }

    #[inline(always)]
    fn cell(&self) -> &AtomicU32 {
        // SAFETY: `of` was promised that the QP lives.
        unsafe { AtomicU32::from_ptr(self.0) }
    }

    /// Follows a post, whose record has been stored.
    #[inline(always)]
    pub fn after_post(self, flusher: &Flusher, unlock: impl FnOnce()) -> Rung {
        compiler_fence(SeqCst);
        if self.cell().load(Relaxed) == IBV_QPS_ERR {
            return flusher.flush_before(unlock);
        }
        unlock();
        Rung(0)
    }
}

/// What it takes to flush a QP.
pub struct Flusher {
    pub nic: &'static Hns,
    pub handle: u32,
    pub state: State,
    /// Of the send queue and of the receive queue.
    pub records: [DmaBuffer; 2],
}

impl Flusher {
    /// The count in one of the records.
    #[inline(always)]
    pub fn posted(&self, queue: usize) -> u32 {
        // SAFETY: the buffer is a record, of which this is the first word.
        unsafe { self.records[queue].as_record() }.load(0)
    }

    /// The requests are posted whatever becomes of this. It fails only if the QP has been reset or its device
    /// removed, and then there is nothing to flush.
    #[cold]
    #[inline(never)]
    fn flush(&self) {
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        let _ = super::qp::submit(self.nic, self.handle, &attributes, IBV_QP_STATE);
    }

    #[cold]
    #[inline(never)]
    fn flush_before(&self, unlock: impl FnOnce()) -> Rung {
        self.flush();
        unlock();
        Rung::out_of_line()
    }

    fn mark_failed(&self) {
        if self.state.cell().swap(IBV_QPS_ERR, SeqCst) != IBV_QPS_ERR {
            fence_all_threads();
        }
    }

    /// Follows an error CQE.
    pub fn fail(&self) {
        self.mark_failed();
        self.flush();
    }

    /// Runs the program's own `change` to the error state. Posts must not follow one that the kernel refuses.
    pub fn fail_by<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let posted = || [0, 1].map(|queue| self.posted(queue));
        let before = posted();
        let answer = change()?;
        self.mark_failed();
        if posted() != before {
            self.flush();
        }
        Ok(answer)
    }
}
