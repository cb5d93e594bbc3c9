//! Reading send WQEs back.

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::encode::{WqeMeta, destination_bytes};
use super::qp::Qp;
use crate::nic::WqeReader;
use crate::nic::connectx::{ReceiveRing, SEGMENT, Segments, WQEBB, read_transfer};
use crate::queue::{WridEntry, WridTable};
use crate::report::WqeFacts;

impl Qp {
    /// The control segment at `wqebb`, if a WQE starts there, and all of that WQE.
    #[inline(always)]
    fn wqe_at(&self, wqebb: u16) -> Option<(Control, Segments<'_>)> {
        let offset = u32::from(wqebb) * WQEBB;
        let ctrl: Control = self.sq.entry::<16>(offset).get(0);
        let wqe = Segments { ring: &self.sq, offset, count: ctrl.qpn_segments.get() & MOST_SEGMENTS };
        (ctrl.index.get() == wqebb && ctrl.qpn_segments.get() >> 8 == self.qpn).then_some((ctrl, wqe))
    }
}

impl WqeReader<WqeMeta> for Qp {
    type Receives = ReceiveRing;

    #[inline(always)]
    fn receives(&self) -> &ReceiveRing {
        &self.rq
    }

    #[inline(always)]
    fn send(
        &self,
        wrids: &WridTable<WqeMeta>,
        index: u32,
    ) -> Option<(WqeFacts, impl Iterator<Item = ibv_sge>)> {
        let ((ctrl, wqe), meta) = (self.wqe_at(index as u16)?, wrids.at(index));
        let (facts, data) = if ctrl.opcode == opcode::UMR {
            let opcode = if meta.wc_opcode() == IBV_WC_BIND_MW { IBV_WR_BIND_MW } else { IBV_WR_LOCAL_INV };
            (WqeFacts { opcode: Some(opcode), ..Default::default() }, wqe.skip(wqe.count))
        } else {
            read_transfer(ctrl.opcode, wqe.skip(1 + destination_bytes(self.transport) / SEGMENT))?
        };
        let is_signaled = ctrl.flags & control::SIGNALED != 0;
        Some((WqeFacts { wr_id: meta.wr_id(), is_signaled, ..facts }, data.sges()))
    }

    /// WQEs differ in size, so each is found as the one that ends where the next starts.
    fn sent_before(&self, _: u32) -> impl Iterator<Item = u32> {
        let wqebbs = |segments: u32| (segments * SEGMENT).div_ceil(WQEBB) as u16;
        let mut end = u32::from_be(self.sq_dbrec.load()) as u16;
        std::iter::from_fn(move || {
            let ends_there = |&back: &u16| {
                self.wqe_at(end.wrapping_sub(back)).is_some_and(|(_, wqe)| wqebbs(wqe.count) == back)
            };
            end = end.wrapping_sub((1..=wqebbs(MOST_SEGMENTS)).find(ends_there)?);
            Some(end.into())
        })
    }
}
