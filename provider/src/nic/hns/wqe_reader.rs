//! Reading send WQEs back.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::encode::verbs_opcode;
use super::qp::Qp;
use super::receive::{ReceiveRing, read_sge};
use crate::nic::WqeReader;
use crate::queue::{Opcodes, Wrid, WridEntry, WridTable};
use crate::report::WqeFacts;

impl WqeReader<Wrid> for Qp {
    type Receives = ReceiveRing;

    #[inline(always)]
    fn receives(&self) -> &ReceiveRing {
        &self.rq
    }

    #[inline(always)]
    fn send(&self, wrids: &WridTable, index: u32) -> Option<(WqeFacts, impl Iterator<Item = ibv_sge>)> {
        let offset = index.wrapping_mul(WQE_BYTES);
        // A datagram has the fields that are read of it in the same places.
        let header: ConnectedWqe = self.sq.entry::<32>(offset).get(0);
        let opcode = verbs_opcode(header.control & opcode::MASK)?;
        let is_send = Opcodes::SEND.and(Opcodes::SEND_INVALIDATE).has(opcode);
        let facts = WqeFacts {
            opcode: Some(opcode),
            wr_id: wrids.at(index).wr_id(),
            is_signaled: header.control & control::SIGNALED != 0 || self.signal_all,
            remote: (!is_send).then_some((header.remote_address, header.rkey)),
            inline: (header.control & control::INLINE != 0).then_some(header.length & 0xffff),
        };
        let in_wqe = if self.is_datagram { 0 } else { SGES_IN_WQE };
        let count = if facts.inline.is_some() { 0 } else { header.sges_srq >> 24 };
        let sges = (0..count).map(move |place| match place.checked_sub(in_wqe) {
            None => read_sge(&self.sq, offset + 32 + place * SGE_BYTES),
            Some(ahead) => {
                read_sge(&self.extended, header.first_extended.wrapping_add(ahead).wrapping_mul(SGE_BYTES))
            }
        });
        Some((facts, sges))
    }
}
