//! Flushing a failed QP on a NIC that does not do so by itself: hns.
//!
//! Each time that the kernel moves such a QP to the error state, it gives the NIC the producer indexes from the doorbell
//! records, and the NIC flushes that far. So the move is made under both queues' locks, or the kernel could hand over a
//! stale index. It is made again after each later post.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::*;

use super::{Context, Qp};
use crate::Result;
use crate::nic::Nic;
use crate::uverbs::ModifyQp;

impl<N: Nic> Qp<N> {
    /// Makes a `change` to the error state.
    pub(super) fn move_to_error(&self, nic: &N, change: &ModifyQp<'_>) -> Result<()> {
        self.sq.lock.exclude(|| {
            let _rq = self.rq.lock.lock();
            // No attribute that an encoder uses can come with this state.
            nic.modify_qp(&self.nic, change, &|_| {})?;
            // Under the locks, so that whoever posts next sees it.
            self.base.public.set_state(IBV_QPS_ERR);
            self.is_flushed.store(true, Relaxed);
            Ok(())
        })
    }

    /// Follows a post once its lock is released, and passes its `errno` on. libibverbs sets the state too, if
    /// `ibv_query_qp` finds that the QP has failed.
    #[inline(always)]
    pub(super) fn flush_if_failed(&self, errno: i32) -> i32 {
        #[cold]
        #[inline(never)]
        fn flush<N: Nic>(qp: &Qp<N>, errno: i32) -> i32 {
            qp.flush();
            // If a post knew the result, it would call this in place of jumping to it, and always set up a frame.
            std::hint::black_box(errno)
        }
        if N::FLUSHES_ON_REQUEST && self.base.public.state() == IBV_QPS_ERR {
            flush(self, errno)
        } else {
            errno
        }
    }

    /// Follows an error completion. A general error is the one that leaves a QP running.
    #[inline(always)]
    pub(super) fn flush_after(&self, status: ibv_wc_status) {
        let has_failed = !matches!(status, IBV_WC_WR_FLUSH_ERR | IBV_WC_GENERAL_ERR);
        if N::FLUSHES_ON_REQUEST && has_failed && !self.is_flushed.load(Relaxed) {
            self.flush();
        }
    }

    /// This fails only if the QP has been reset or its device removed, and then there is nothing to flush.
    #[cold]
    #[inline(never)]
    fn flush(&self) {
        let Context { device, nic } = self.base.context;
        let attributes = &ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        let change = ModifyQp {
            kernel: &device.kernel,
            handle: self.base.identity.handle,
            attributes,
            mask: IBV_QP_STATE,
        };
        let _ = self.move_to_error(nic, &change);
    }
}
