//! Reading back the segments that WQEs have in common.

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::ibv_sge;

use super::{INLINE_HEADER, OPERATIONS, SEGMENT};
use crate::hw::Ring;
use crate::report::WqeFacts;

/// Consecutive segments of a WQE.
#[derive(Clone, Copy)]
pub struct Segments<'a> {
    pub ring: &'a Ring,
    pub offset: u32,
    pub count: u32,
}

impl Segments<'_> {
    #[inline(always)]
    fn pointer(self, index: u32) -> DataPointer {
        self.ring.entry::<16>(self.offset.wrapping_add(index * SEGMENT)).get(0)
    }

    /// The data pointers. None of ours has a length of zero, so one that has ends the list.
    #[inline(always)]
    pub fn sges(self) -> impl Iterator<Item = ibv_sge> {
        let pointers = (0..self.count).map(move |index| self.pointer(index));
        pointers.take_while(|pointer| pointer.length.get() != 0).map(|pointer| ibv_sge {
            addr: pointer.address.get(),
            // ConnectX-3 has an empty SGE as no bytes inline.
            length: pointer.length.get() & !INLINE_DATA,
            lkey: pointer.lkey.get(),
        })
    }

    /// All but the first `count`.
    #[inline(always)]
    pub fn skip(self, count: u32) -> Self {
        let offset = self.offset.wrapping_add(count.wrapping_mul(SEGMENT));
        Self { offset, count: self.count.saturating_sub(count), ..self }
    }

    /// The length of the data that the segments hold themselves, in one piece or one for each WQEBB.
    #[inline(always)]
    fn inline_bytes(mut self) -> Option<u32> {
        let mut total = 0u32;
        while self.count != 0
            && let Some(length) = self.pointer(0).length.get().checked_sub(INLINE_DATA)
        {
            (total, self) =
                (total.saturating_add(length), self.skip((length + INLINE_HEADER).div_ceil(SEGMENT)));
        }
        (total != 0).then_some(total)
    }
}

/// The `IBV_WR_*` of each operation that moves data, by the NIC's opcode.
const VERBS: [Option<u8>; 32] = {
    let (mut table, mut verb) = ([None; 32], 0);
    while verb < OPERATIONS.len() {
        table[OPERATIONS[verb].opcode as usize] = Some(verb as u8);
        verb += 1;
    }
    table[opcode::NOP as usize] = None;
    table
};

/// A request that moves data and its data pointers, from the `segments` behind its control segment and its destination.
#[inline(always)]
pub fn read_transfer(nic_opcode: u8, segments: Segments<'_>) -> Option<(WqeFacts, Segments<'_>)> {
    let verb = (*VERBS.get(usize::from(nic_opcode))?)?;
    let operation = u32::from(OPERATIONS[usize::from(verb) % OPERATIONS.len()].segments) - 1;
    let (data, remote) =
        (segments.skip(operation), segments.ring.entry::<16>(segments.offset).get::<RemoteAddress>(0));
    let facts = WqeFacts {
        opcode: Some(verb.into()),
        remote: (operation != 0).then(|| (remote.address.get(), remote.rkey.get())),
        inline: data.inline_bytes(),
        ..Default::default()
    };
    Some((facts, if facts.inline.is_some() { data.skip(data.count) } else { data }))
}
