//! Reading send WQEs back.

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::qp::Qp;
use crate::ffi::Transport;
use crate::nic::WqeReader;
use crate::nic::connectx::{ReceiveRing, SEGMENT, Segments, WQEBB, read_transfer};
use crate::queue::{Wrid, WridEntry, WridTable};
use crate::report::WqeFacts;

impl WqeReader<Wrid> for Qp {
    type Receives = ReceiveRing;

    #[inline(always)]
    fn receives(&self) -> &ReceiveRing {
        &self.rq
    }

    #[inline(always)]
    fn send(&self, wrids: &WridTable, index: u32) -> Option<(WqeFacts, impl Iterator<Item = ibv_sge>)> {
        let offset = index.wrapping_mul(self.sq_stride);
        let ctrl: Control = self.sq.entry::<16>(offset).get(0);
        let wqe = Segments { ring: &self.sq, offset, count: ctrl.qpn_segments.get() & MOST_SEGMENTS };
        let key_change =
            |opcode| (WqeFacts { opcode: Some(opcode), ..Default::default() }, wqe.skip(wqe.count));
        let header = if self.transport == Transport::Datagram { WQEBB / SEGMENT } else { 1 };
        let (facts, data) = match ctrl.opcode {
            opcode::BIND => key_change(IBV_WR_BIND_MW),
            opcode::LOCAL_INVALIDATE => key_change(IBV_WR_LOCAL_INV),
            transfer => read_transfer(transfer, wqe.skip(header))?,
        };
        let is_signaled = ctrl.srq_flags.get() & control::SIGNALED != 0;
        Some((WqeFacts { wr_id: wrids.at(index).wr_id(), is_signaled, ..facts }, data.sges()))
    }
}
