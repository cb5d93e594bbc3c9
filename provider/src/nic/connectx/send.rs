//! The segments that the send WQEs of all ConnectX generations have in common.

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::*;

use crate::Refusal;
use crate::ffi::{Sge, Transport};
use crate::hw::{NO, Segment, Wqebb};
use crate::nic::Request;
use crate::queue::Opcodes;

pub const SEGMENT: u32 = SEGMENT_BYTES as u32;
pub const WQEBB: u32 = BLOCK_BYTES as u32;
/// Where the control segments of both families have the opcode.
const OPCODE_BYTE: usize = 3;
/// Where they have the WQE's size in segments.
pub const SIZE_BYTE: usize = 7;
/// The size of the word before inline data.
pub const INLINE_HEADER: u32 = 4;

/// How an operation is encoded.
#[derive(Clone, Copy)]
pub struct Operation {
    pub opcode: u8,
    /// The control segment, and those of a remote address and an atomic's operands.
    pub segments: u8,
}

impl Operation {
    pub const fn new(opcode: u8, segments: u8) -> Self {
        Self { opcode, segments }
    }
}

/// The operations that move data, by `IBV_WR_*`.
pub const OPERATIONS: [Operation; 16] = {
    let mut table = [Operation::new(opcode::NOP, 1); 16];
    table[IBV_WR_SEND as usize] = Operation::new(opcode::SEND, 1);
    table[IBV_WR_SEND_WITH_IMM as usize] = Operation::new(opcode::SEND_IMMEDIATE, 1);
    table[IBV_WR_SEND_WITH_INV as usize] = Operation::new(opcode::SEND_INVALIDATE, 1);
    table[IBV_WR_RDMA_WRITE as usize] = Operation::new(opcode::WRITE, 2);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = Operation::new(opcode::WRITE_IMMEDIATE, 2);
    table[IBV_WR_RDMA_READ as usize] = Operation::new(opcode::READ, 2);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = Operation::new(opcode::COMPARE_SWAP, 3);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = Operation::new(opcode::FETCH_ADD, 3);
    table
};

/// What an opcode and its flags do to a control segment: which bits of the queue and the immediate data to keep, and
/// which to set.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct CtrlTemplate {
    pub keep: [u8; 16],
    pub set: [u8; 16],
}

impl CtrlTemplate {
    /// Its size counts the operation's segments, and one of data.
    pub const fn new(verb: ibv_wr_opcode, Operation { opcode, segments }: Operation) -> Self {
        let (mut keep, mut set) = ([0xff; 16], [0; 16]);
        (set[OPCODE_BYTE], set[SIZE_BYTE]) = (opcode, segments + 1);
        if !Opcodes::WITH_WORD.has(verb) {
            [keep[12], keep[13], keep[14], keep[15]] = [0; 4];
        }
        Self { keep, set }
    }

    #[inline(always)]
    pub fn apply(&self, given: Segment) -> Segment {
        given.and(Segment::of(self.keep)).or(Segment::of(self.set))
    }
}

/// A WQE whose control segment is not in the ring yet.
#[derive(Clone, Copy, Default)]
pub struct Wqe {
    /// As its [`CtrlTemplate`] made it.
    ctrl: Segment,
    /// How many bytes come before the data.
    header: u32,
    /// How many segments the data takes.
    pub data_segments: u32,
}

impl Wqe {
    /// For a WQE that has `destination` bytes between its control segment and those of its operation.
    #[inline(always)]
    pub fn new(ctrl: Segment, opcode: ibv_wr_opcode, destination: u32) -> Self {
        let operation = if opcode <= IBV_WR_RDMA_READ {
            // Of these, only the two sends have no remote address. The address of the data then waits for no load.
            const { assert!(IBV_WR_SEND == 2 && IBV_WR_SEND_WITH_IMM == 3 && IBV_WR_RDMA_READ == 4) };
            SEGMENT + (!opcode & IBV_WR_SEND) * (SEGMENT / 2)
        } else {
            u32::from(OPERATIONS[opcode as usize % 16].segments) * SEGMENT
        };
        Self {
            ctrl: add_segments(ctrl, destination / SEGMENT),
            header: operation + destination,
            data_segments: 0,
        }
    }

    /// Where its data starts. This also tells the compiler what the `transport` means for that.
    #[inline(always)]
    pub fn data_offset(&mut self, transport: Transport) -> u32 {
        match transport {
            Transport::Connected => self.header &= WQEBB - SEGMENT,
            Transport::Datagram => self.header = WQEBB,
            Transport::Xrc => {}
        }
        self.header
    }

    /// How much inline data fits its first WQEBB.
    #[inline(always)]
    pub fn short_inline_room(&self) -> u32 {
        WQEBB - INLINE_HEADER - self.header % WQEBB / SEGMENT * SEGMENT
    }

    /// Writes inline data that is not empty, if it fits the first WQEBB. Otherwise the `pieces` are handed back.
    #[inline(always)]
    pub fn write_short_inline<'a, I: Iterator<Item = &'a [u8]>>(
        &mut self,
        wqebb: Wqebb<'_>,
        length: u32,
        pieces: I,
    ) -> Result<(), I> {
        if self.header >= WQEBB || length > self.short_inline_room() {
            return Err(pieces);
        }
        let start = (self.header & (WQEBB - SEGMENT)) as usize;
        let last = (start as u32 + INLINE_HEADER + length - 1) & (WQEBB - SEGMENT);
        self.data_segments = last.wrapping_sub(start as u32) / SEGMENT + 1;
        // The padding goes first, and the data on top of it.
        wqebb.set(last as usize, Segment::ZERO);
        wqebb.store(start, inline_header(length));
        let mut at = start + INLINE_HEADER as usize;
        for piece in pieces {
            wqebb.write_bytes(at, piece);
            at += piece.len();
        }
        Ok(())
    }

    /// Sets `bits` in its control segment.
    #[inline(always)]
    pub fn set_ctrl_bits(&mut self, bits: Segment) {
        self.ctrl = self.ctrl.or(bits);
    }

    /// Its finished control segment.
    #[inline(always)]
    pub fn ctrl(&self) -> Segment {
        add_segments(self.ctrl, self.data_segments.wrapping_sub(1))
    }

    #[inline(always)]
    pub fn bytes(&self) -> u32 {
        self.header + self.data_segments * SEGMENT
    }
}

/// Adds to the size in a control segment.
#[inline(always)]
fn add_segments(ctrl: Segment, count: u32) -> Segment {
    ctrl.add_bytes(Segment::new(u64::from(count) << (8 * SIZE_BYTE), 0))
}

/// The word before `length` bytes of inline data, as it lies in memory.
#[inline(always)]
pub fn inline_header(length: u32) -> u32 {
    (INLINE_DATA | length).to_be()
}

/// In a send WQE, the top bit of a length marks inline data: the NIC would send the key and the address.
#[inline(always)]
pub fn check_length(sge: Sge) -> Result<(), Refusal> {
    if sge.length() & INLINE_DATA == 0 { Ok(()) } else { Err(Refusal::SgeTooLong) }
}

/// A [`DataPointer`].
#[inline(always)]
pub fn data_pointer(sge: Sge) -> Segment {
    sge.bytes().shuffle([11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0])
}

/// A [`RemoteAddress`], from the address and the key behind it.
#[inline(always)]
fn remote_address(rdma: Segment) -> Segment {
    rdma.shuffle([7, 6, 5, 4, 3, 2, 1, 0, 11, 10, 9, 8, NO, NO, NO, NO])
}

/// Writes the segments of a request's operation, from `at` on. It is no datagram.
#[inline(always)]
pub fn write_operation<A>(wqebb: Wqebb<'_>, at: usize, request: &Request<'_, A>) {
    if request.kind().is_atomic {
        let (atomic, (swap_or_add, compare)) = (request.wr.atomic(), request.wr.atomic_operands());
        wqebb.set(at, remote_address(Segment::new(atomic.remote_addr, 0).with_word(2, atomic.rkey)));
        wqebb.put(
            at + SEGMENT_BYTES,
            AtomicOperands { swap_or_add: swap_or_add.into(), compare: compare.into() },
        );
    } else {
        // A send has no remote address, but its data goes on top of this one. That saves a branch.
        wqebb.set(at, remote_address(request.wr.load_rdma(request.load)));
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::ffi::Load;

    #[test]
    fn shuffles_give_the_layouts() {
        let (address, length, key) = (0x0102_0304_0506_0708, 0x1112_1314, 0x2122_2324);
        let bytes = |segment: Segment| [0, 1, 2, 3].map(|index| segment.word(index));
        let sge = ibv_sge { addr: address, length, lkey: key };
        let remote = remote_address(Segment::new(address, u64::MAX).with_word(2, key));
        let pointer = DataPointer { length: length.into(), lkey: key.into(), address: address.into() };
        for load in [Load::Whole, Load::ByField] {
            assert_eq!(bytes(data_pointer(Sge::load(&sge, load))).as_bytes(), pointer.as_bytes());
        }
        let expected = RemoteAddress { address: address.into(), rkey: key.into(), reserved: 0.into() };
        assert_eq!(bytes(remote).as_bytes(), expected.as_bytes());
    }
}
