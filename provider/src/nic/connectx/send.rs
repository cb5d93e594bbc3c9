//! The segments that send WQEs have in common, and the register that takes a whole WQE.

use std::cell::UnsafeCell;

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::*;

use crate::hw::{Block, Mapping, NO, Register, Ring, Segment, barrier, opaque};
use crate::nic::Nic;
use crate::queue::{Opcodes, Refusal, Request};
use crate::{Error, Result};

/// How an operation is encoded. A table, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Operation {
    /// All ones if it has a remote address.
    remote_mask: [u32; 4],
    /// The first eight bytes of its WQE as a number: the opcode, and how many segments come before the data.
    pub head: u64,
    /// Keeps the request's immediate data, or drops it.
    immediate_mask: u32,
}

pub const OPERATIONS: [Operation; 16] = {
    const fn operation(opcode: u8, segments: u8, has_immediate: bool) -> Operation {
        Operation {
            remote_mask: [if segments > 1 { u32::MAX } else { 0 }; 4],
            head: head(opcode, segments as u32),
            immediate_mask: if has_immediate { u32::MAX } else { 0 },
        }
    }
    let mut table = [operation(opcode::NOP, 1, false); 16];
    table[IBV_WR_SEND as usize] = operation(opcode::SEND, 1, false);
    table[IBV_WR_SEND_WITH_IMM as usize] = operation(opcode::SEND_IMMEDIATE, 1, true);
    table[IBV_WR_SEND_WITH_INV as usize] = operation(opcode::SEND_INVALIDATE, 1, true);
    table[IBV_WR_RDMA_WRITE as usize] = operation(opcode::WRITE, 2, false);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = operation(opcode::WRITE_IMMEDIATE, 2, true);
    table[IBV_WR_RDMA_READ as usize] = operation(opcode::READ, 2, false);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = operation(opcode::COMPARE_SWAP, 3, false);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = operation(opcode::FETCH_ADD, 3, false);
    table
};

/// Both families have the opcode and the size in the same bytes.
pub const fn head(opcode: u8, segments: u32) -> u64 {
    (opcode as u64) << 32 | segments as u64
}

impl Operation {
    #[inline(always)]
    pub fn of<N: Nic>(request: Request<'_, N>) -> &'static Self {
        &OPERATIONS[request.opcode() as usize]
    }

    /// The segment that a send, write or read of one SGE has before any other data: its `target`, or that SGE.
    #[inline(always)]
    pub fn target_or(&self, target: Segment, pointer: Segment) -> Segment {
        target.or_else(Segment::of(self.remote_mask), pointer)
    }

    pub fn opcode(&self) -> u8 {
        (self.head >> 32) as u8
    }

    /// The control segment, and those of a remote address and an atomic's operands.
    pub fn segments(&self) -> usize {
        usize::from(self.head as u8)
    }

    /// The last word of the control segment, as it lies in memory.
    #[inline(always)]
    pub fn immediate<N: Nic>(&self, request: Request<'_, N>) -> u32 {
        let value = request.immediate() & self.immediate_mask;
        if request.opcode() == IBV_WR_SEND_WITH_INV {
            std::hint::cold_path();
            return value.to_be();
        }
        value
    }
}

/// In a send WQE, the top bit of a length marks inline data: the NIC would send the key and the address.
#[inline(always)]
pub fn check_length(sge: &ibv_sge) -> std::result::Result<(), Refusal> {
    if sge.length & INLINE_DATA == 0 {
        return Ok(());
    }
    std::hint::cold_path();
    Err(Refusal::SgeTooLong)
}

/// A [`DataPointer`], from the bytes of an `ibv_sge`.
#[inline(always)]
pub fn data_pointer(sge: Segment) -> Segment {
    sge.pick([11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0])
}

/// A [`RemoteAddress`].
#[inline(always)]
pub fn remote_address((address, rkey): (u64, u32)) -> Segment {
    Segment::new(address, 0).with_word(2, rkey).pick([7, 6, 5, 4, 3, 2, 1, 0, 11, 10, 9, 8, NO, NO, NO, NO])
}

/// Writes what a connected request has between `at` and its data.
#[inline(always)]
pub fn write_target<N: Nic>(block: Block<64>, at: usize, request: Request<'_, N>) {
    if !Opcodes::ATOMIC.has(request.opcode()) {
        // Written whatever the opcode, to save a branch: a SEND's data goes on top of it.
        return block.set(at, remote_address(request.remote()));
    }
    let atomic = request.atomic();
    let (swap_or_add, compare) = match request.opcode() {
        IBV_WR_ATOMIC_CMP_AND_SWP => (atomic.swap, atomic.compare_add),
        _ => (atomic.compare_add, 0),
    };
    block.set(at, remote_address((atomic.remote_addr, atomic.rkey)));
    block.put(at + 16, AtomicOperands { swap_or_add: swap_or_add.into(), compare: compare.into() });
}

/// A write-combined register of two halves, which take turns. It must have one writer at a time.
#[repr(C)]
pub struct BlueFlame {
    /// The half whose turn it is.
    turn: UnsafeCell<Register>,
    /// The size of a half; zero in a register that takes only the first eight bytes of a WQE.
    half: usize,
}

// SAFETY: `write` demands one writer at a time, unless there is no turn to keep.
unsafe impl Sync for BlueFlame {}

impl BlueFlame {
    /// # Safety
    /// It may be used only while `page` lives.
    pub unsafe fn new(page: &Mapping, offset: usize, bytes: usize) -> Result<Self> {
        if bytes != 0
            && !(bytes.is_power_of_two() && bytes >= 2 * BLOCK_BYTES && offset.is_multiple_of(bytes))
        {
            return Err(Error::BAD_ANSWER);
        }
        // SAFETY: the caller keeps the page.
        let register = unsafe { page.register(offset, bytes.max(8)) }?;
        Ok(Self { turn: UnsafeCell::new(register), half: bytes / 2 })
    }

    /// Whether a WQE of this size fits, and has more to say than a doorbell.
    #[inline(always)]
    pub fn takes(&self, segments: u32) -> bool {
        segments > 1 && segments as usize * SEGMENT_BYTES <= self.half
    }

    /// Writes a WQE of one block, which the register [`Self::takes`].
    ///
    /// # Safety
    /// No other thread may be writing the register.
    #[inline(always)]
    pub unsafe fn write_short(&self, block: [Segment; 4]) {
        // SAFETY: the caller is the only writer. A register that takes any WQE has halves of a block or more.
        unsafe {
            let target = *self.turn.get();
            barrier::write_combining();
            target.write_block(block);
            barrier::write_combining();
            *self.turn.get() = target.twin(self.half);
        }
    }

    /// Writes the first eight bytes of the WQE that starts in `first`, or if the register takes its `segments`, all of it.
    ///
    /// # Safety
    /// No other thread may be writing a register that has halves.
    #[inline(always)]
    pub unsafe fn write(&self, ring: &Ring, first: Block<64>, segments: u32) {
        // SAFETY: the caller is the only writer. The register is aligned to its two halves, and no copy is longer than one.
        unsafe {
            let (target, half, whole) = (*self.turn.get(), self.half, self.takes(segments));
            barrier::write_combining();
            if whole {
                target.write_block(first.segments());
                let mut offset = BLOCK_BYTES;
                while offset < segments as usize * SEGMENT_BYTES {
                    target.at(offset).write_block(ring.block(ring.offset_of(first) + offset).segments());
                    offset = opaque(offset + BLOCK_BYTES);
                }
            } else {
                target.write64(first.load(0));
                if half == 0 {
                    return barrier::write_combining();
                }
            }
            barrier::write_combining();
            *self.turn.get() = target.twin(half);
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn shuffles_give_the_layouts() {
        let (address, length, key) = (0x0102_0304_0506_0708, 0x1112_1314, 0x2122_2324);
        let bytes = |segment: Segment| [0, 1, 2, 3].map(|index| segment.word(index));
        let (sge, remote) = (ibv_sge { addr: address, length, lkey: key }, remote_address((address, key)));
        let pointer = DataPointer { length: length.into(), lkey: key.into(), address: address.into() };
        for loaded in [Segment::of_sge(&sge), Segment::of_fresh_sge(&sge)] {
            assert_eq!(bytes(data_pointer(loaded)).as_bytes(), pointer.as_bytes());
        }
        let expected = RemoteAddress { address: address.into(), rkey: key.into(), reserved: 0.into() };
        assert_eq!(bytes(remote).as_bytes(), expected.as_bytes());
    }
}
