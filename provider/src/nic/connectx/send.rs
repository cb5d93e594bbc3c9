//! The segments that send WQEs have in common, and the register that takes a whole WQE.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::*;

use crate::hw::{Block, Mapping, Register, Ring, barrier};
use crate::nic::Nic;
use crate::queue::{Refusal, Request};
use crate::{Error, Result};

/// How an operation is encoded. A table, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Operation {
    /// Keeps the request's immediate data, or drops it.
    pub immediate_mask: u32,
    pub opcode: u8,
    pub has_remote_address: bool,
}

pub const OPERATIONS: [Operation; 16] = {
    const fn operation(opcode: u8, has_remote_address: bool, has_immediate: bool) -> Operation {
        Operation { immediate_mask: if has_immediate { u32::MAX } else { 0 }, opcode, has_remote_address }
    }
    let mut table = [operation(opcode::NOP, false, false); 16];
    table[IBV_WR_SEND as usize] = operation(opcode::SEND, false, false);
    table[IBV_WR_SEND_WITH_IMM as usize] = operation(opcode::SEND_IMMEDIATE, false, true);
    table[IBV_WR_SEND_WITH_INV as usize] = operation(opcode::SEND_INVALIDATE, false, true);
    table[IBV_WR_RDMA_WRITE as usize] = operation(opcode::WRITE, true, false);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = operation(opcode::WRITE_IMMEDIATE, true, true);
    table[IBV_WR_RDMA_READ as usize] = operation(opcode::READ, true, false);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = operation(opcode::COMPARE_SWAP, true, false);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = operation(opcode::FETCH_ADD, true, false);
    table
};

impl Operation {
    /// The last word of the control segment, as a number.
    #[inline(always)]
    pub fn immediate<N: Nic>(self, request: Request<'_, N>) -> u32 {
        let value = request.immediate() & self.immediate_mask;
        if request.opcode() == IBV_WR_SEND_WITH_INV {
            std::hint::cold_path();
            return value;
        }
        u32::from_be(value)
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

#[inline(always)]
pub fn data_pointer(sge: &ibv_sge) -> DataPointer {
    DataPointer { length: sge.length.into(), lkey: sge.lkey.into(), address: sge.addr.into() }
}

#[inline(always)]
pub fn remote_address((address, rkey): (u64, u32)) -> RemoteAddress {
    RemoteAddress { address: address.into(), rkey: rkey.into(), reserved: 0.into() }
}

#[inline(always)]
pub fn atomic_segments<N: Nic>(request: Request<'_, N>) -> (RemoteAddress, AtomicOperands) {
    let atomic = request.atomic();
    let (swap_or_add, compare) = match request.opcode() {
        IBV_WR_ATOMIC_CMP_AND_SWP => (atomic.swap, atomic.compare_add),
        _ => (atomic.compare_add, 0),
    };
    let operands = AtomicOperands { swap_or_add: swap_or_add.into(), compare: compare.into() };
    (remote_address((atomic.remote_addr, atomic.rkey)), operands)
}

/// A write-combined register of two halves, which take turns. It must have one writer at a time.
#[repr(C)]
pub struct BlueFlame {
    register: Register,
    /// The size of a half; zero in a register that takes only the first eight bytes of a WQE.
    half: u32,
    /// The offset of the half whose turn it is.
    turn: AtomicU32,
}

impl BlueFlame {
    /// # Safety
    /// It may be used only while `page` lives.
    pub unsafe fn new(page: &Mapping, offset: usize, bytes: usize) -> Result<Self> {
        if !bytes.is_multiple_of(2 * BLOCK_BYTES) {
            return Err(Error::BAD_ANSWER);
        }
        // SAFETY: the caller keeps the page.
        let register = unsafe { page.register(offset, bytes.max(8)) }?;
        Ok(Self { register, half: bytes as u32 / 2, turn: AtomicU32::new(0) })
    }

    /// Whether a WQE of this size fits, and has more to say than a doorbell.
    #[inline(always)]
    pub fn takes(&self, segments: u32) -> bool {
        segments > 1 && segments as usize * SEGMENT_BYTES <= self.half as usize
    }

    /// Writes the first eight bytes of the WQE that starts in `first`, or if it fits and `whole` says so, all of it.
    #[inline(always)]
    pub fn write(&self, ring: &Ring, first: Block<64>, segments: u32, whole: bool) {
        let (register, half, turn) = (self.register, self.half, self.turn.load(Relaxed));
        // SAFETY: the register is two halves long, and no copy is longer than one.
        let target = |offset: usize| unsafe { register.at(turn as usize + offset) };
        let whole = whole && self.takes(segments);
        barrier::write_combining();
        if whole {
            target(0).write_block(first);
            let mut offset = BLOCK_BYTES;
            while offset < segments as usize * SEGMENT_BYTES {
                target(offset).write_block(ring.block(ring.offset_of(first) + offset));
                offset += BLOCK_BYTES;
            }
        } else {
            std::hint::cold_path();
            target(0).write64(first.load(0));
        }
        barrier::write_combining();
        self.turn.store(turn ^ half, Relaxed);
    }
}
