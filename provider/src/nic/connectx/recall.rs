//! Reading back the segments that send WQEs have in common.

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::ibv_sge;

use super::{OPERATIONS, SgeList};
use crate::nic::Wqe;

impl SgeList {
    /// The request with this id whose buffers these are: a receive, or what `opcode` says.
    pub fn recall(self, opcode: Option<u32>, id: u64) -> Wqe {
        let sge = |sge: DataPointer| ibv_sge {
            addr: sge.address.get(),
            // ConnectX-3 has an empty SGE as no bytes inline.
            length: sge.length.get() & !INLINE_DATA,
            lkey: sge.lkey.get(),
        };
        Wqe::new(opcode, id).with_sges(self.sges().map(sge))
    }

    /// The length of the data that the segments hold themselves, in one piece or one for each block.
    fn inline_bytes(mut self) -> Option<u32> {
        let mut total = 0u32;
        while let Some(length) =
            self.sges().next().and_then(|piece| piece.length.get().checked_sub(INLINE_DATA))
        {
            (total, self) =
                (total.saturating_add(length), self.skip((length as usize + 4).div_ceil(SEGMENT_BYTES)));
        }
        (total != 0).then_some(total)
    }

    fn skip(self, segments: usize) -> Self {
        Self {
            start: self.start + segments * SEGMENT_BYTES,
            bytes: self.bytes.saturating_sub(segments * SEGMENT_BYTES),
            ..self
        }
    }
}

/// A request that moves data, from the `segments` behind its control segment and its target.
pub fn recall_transfer(nic_opcode: u8, id: u64, segments: SgeList) -> Option<Wqe> {
    let (opcode, operation) =
        (0..).zip(OPERATIONS).find(|(_, known)| known.opcode == nic_opcode && nic_opcode != opcode::NOP)?;
    let data = segments.skip(usize::from(operation.segments) - 1);
    let inline = data.inline_bytes();
    let mut wqe = if inline.is_some() { Wqe::new(Some(opcode), id) } else { data.recall(Some(opcode), id) };
    wqe.inline = inline;
    let remote: RemoteAddress = segments.ring.block::<16>(segments.start).get(0);
    wqe.remote = (operation.segments > 1).then(|| (remote.address.get(), remote.rkey.get()));
    Some(wqe)
}
