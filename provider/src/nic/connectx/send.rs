//! The segments that send WQEs have in common, and the register that takes a whole WQE.

use std::cell::UnsafeCell;

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::*;

use crate::hw::{Block, Mapping, NO, Register, Segment, barrier, opaque};
use crate::nic::Nic;
use crate::queue::{Opcodes, Posting, Refusal, Request};
use crate::{Error, Result};

/// How an operation is encoded.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Operation {
    pub opcode: u8,
    /// The control segment, and those of a remote address and an atomic's operands.
    pub segments: u8,
}

/// By `IBV_WR_*`.
pub const OPERATIONS: [Operation; 16] = {
    const fn operation(opcode: u8, segments: u8) -> Operation {
        Operation { opcode, segments }
    }
    let mut table = [operation(opcode::NOP, 1); 16];
    table[IBV_WR_SEND as usize] = operation(opcode::SEND, 1);
    table[IBV_WR_SEND_WITH_IMM as usize] = operation(opcode::SEND_IMMEDIATE, 1);
    table[IBV_WR_SEND_WITH_INV as usize] = operation(opcode::SEND_INVALIDATE, 1);
    table[IBV_WR_RDMA_WRITE as usize] = operation(opcode::WRITE, 2);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = operation(opcode::WRITE_IMMEDIATE, 2);
    table[IBV_WR_RDMA_READ as usize] = operation(opcode::READ, 2);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = operation(opcode::COMPARE_SWAP, 3);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = operation(opcode::FETCH_ADD, 3);
    table
};

/// Where the control segments of both families have the opcode, and the WQE's size in segments.
pub const OPCODE_BYTE: usize = 3;
pub const SIZE_BYTE: usize = 7;
/// The word before inline data.
pub const INLINE_HEADER: usize = 4;

/// What a kind of request does to the bytes that its queue and its immediate data give a control segment.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Template {
    pub keep: [u8; 16],
    pub set: [u8; 16],
}

impl Template {
    /// For an operation that has `segments` before any data. It counts one of data too, unless it changes a key.
    pub const fn new(verb: ibv_wr_opcode, Operation { opcode, segments }: Operation) -> Self {
        let (mut keep, mut set) = ([0xff; 16], [0; 16]);
        (set[OPCODE_BYTE], set[SIZE_BYTE]) = (opcode, segments + !Opcodes::WINDOW.has(verb) as u8);
        if !Opcodes::WITH_WORD.has(verb) {
            [keep[12], keep[13], keep[14], keep[15]] = [0; 4];
        }
        Self { keep, set }
    }

    /// The segment of a WQE that has `more` segments than the template counts.
    #[inline(always)]
    pub fn control(&self, given: Segment, more: usize) -> Segment {
        let size = Segment::new((more as u64) << (8 * SIZE_BYTE), 0);
        given.settled().and(Segment::of(self.keep)).or(Segment::of(self.set)).settled().plus(size)
    }
}

/// What a WQE has before its data, as the place of its last segment.
#[derive(Clone, Copy)]
pub struct Header(Block<16>);

impl Header {
    /// One of so many `bytes`, from a segment to a block.
    #[inline(always)]
    pub fn new(first: Block<64>, bytes: usize) -> Self {
        // SAFETY: no header is empty or longer than a block.
        Self(unsafe { first.segment(bytes - SEGMENT_BYTES) })
    }

    /// The WQE's first block, and how many bytes come before the data.
    #[inline(always)]
    pub fn parts(self) -> (Block<64>, usize) {
        // SAFETY: a send ring starts a whole number of blocks into a page.
        let (first, offset) = unsafe { self.0.in_block() };
        (first, offset + SEGMENT_BYTES)
    }

    /// Writes the only data pointer of the WQE.
    ///
    /// # Safety
    /// The header must end before its block does, as that of a connected QP always does.
    #[inline(always)]
    pub unsafe fn append(self, sge: Segment) {
        // SAFETY: the caller's promise.
        unsafe { self.0.next() }.set(0, data_pointer(sge));
    }
}

/// How many bytes a connected QP's WQE has before its data. The address of that waits for no load.
#[inline(always)]
fn any_header_bytes(opcode: ibv_wr_opcode) -> usize {
    const SIZES: usize = {
        let (mut sizes, mut opcode) = (0, 0);
        while opcode < OPERATIONS.len() {
            sizes |= (OPERATIONS[opcode].segments as usize * SEGMENT_BYTES) << (2 * opcode);
            opcode += 1;
        }
        sizes
    };
    let bytes = SIZES >> (2 * (opcode % 16)) & (BLOCK_BYTES - SEGMENT_BYTES);
    // SAFETY: every operation has its control segment.
    unsafe { std::hint::assert_unchecked(bytes != 0) };
    bytes
}

/// The same for a send, write or read, where a single bit of the opcode tells.
#[inline(always)]
fn basic_header_bytes(opcode: ibv_wr_opcode) -> usize {
    const { assert!(IBV_WR_SEND == 2 && IBV_WR_SEND_WITH_IMM == 3 && IBV_WR_RDMA_READ == 4) };
    SEGMENT_BYTES + (!opcode & IBV_WR_SEND) as usize * (SEGMENT_BYTES / 2)
}

/// The same for a request.
#[inline(always)]
pub fn header_bytes<N: Nic>(request: Request<'_, N>) -> usize {
    if request.is_basic { basic_header_bytes(request.opcode()) } else { any_header_bytes(request.opcode()) }
}

/// See [`crate::nic::SendQueue::short_inline`].
#[inline(always)]
pub fn short_inline(opcode: ibv_wr_opcode) -> usize {
    BLOCK_BYTES - basic_header_bytes(opcode) - INLINE_HEADER
}

/// The last word of a control segment that has one, as it lies in memory.
#[inline(always)]
pub fn immediate<N: Nic>(request: Request<'_, N>) -> u32 {
    if request.opcode() == IBV_WR_SEND_WITH_INV {
        std::hint::cold_path();
        return request.immediate().to_be();
    }
    request.immediate()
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

/// Which bytes of an `ibv_sge` make a [`DataPointer`].
pub const POINTER_ORDER: [u8; 16] = [11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0];

/// A [`DataPointer`], from the bytes of an `ibv_sge`.
#[inline(always)]
pub fn data_pointer(sge: Segment) -> Segment {
    sge.pick(POINTER_ORDER)
}

/// A [`RemoteAddress`], from what [`Request::load_remote`] gives.
#[inline(always)]
pub fn remote_address(remote: Segment) -> Segment {
    remote.pick([7, 6, 5, 4, 3, 2, 1, 0, 11, 10, 9, 8, NO, NO, NO, NO])
}

/// Writes what a request that is no datagram has between `at` and its data.
#[inline(always)]
pub fn write_remote<N: Nic>(block: Block<64>, at: usize, request: Request<'_, N>) {
    let opcode = request.opcode();
    if Opcodes::ATOMIC.has(opcode) {
        let atomic = request.atomic();
        let (swap_or_add, compare) = request.operands();
        block.set(at, remote_address(Segment::new(atomic.remote_addr, 0).with_word(2, atomic.rkey)));
        block.put(at + 16, AtomicOperands { swap_or_add: swap_or_add.into(), compare: compare.into() });
    } else if request.posting != Posting::Revocable || OPERATIONS[opcode as usize].segments > 1 {
        // Where the opcode is no constant, this saves a branch: a SEND's data goes on top of it.
        block.set(at, remote_address(request.load_remote()));
    }
}

/// A write-combined register of two halves, which take turns. It must have one writer at a time.
#[repr(C)]
pub struct BlueFlame {
    /// The half whose turn it is.
    turn: UnsafeCell<Register>,
    /// The size of a half; zero in a register that takes only the first eight bytes of a WQE.
    half: usize,
    /// How many sizes of WQE it takes, from two segments up.
    pub sizes: usize,
}

// SAFETY: all that changes the turn demands one writer at a time.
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
        let half = bytes / 2;
        Ok(Self { turn: UnsafeCell::new(register), half, sizes: (half / SEGMENT_BYTES).saturating_sub(1) })
    }

    /// Whether a WQE of this size fits, and has more to say than a doorbell.
    #[inline(always)]
    pub fn takes(&self, segments: usize) -> bool {
        segments.wrapping_sub(2) < self.sizes
    }

    /// Lets `write` store to the half whose turn it is.
    #[inline(always)]
    unsafe fn in_turn(&self, write: impl FnOnce(Register)) {
        // SAFETY: the caller is the only writer, and the register is aligned to its two halves.
        unsafe {
            let target = *self.turn.get();
            barrier::write_combining();
            write(target);
            barrier::write_combining();
            *self.turn.get() = target.twin(self.half);
        }
    }

    /// Writes a WQE of one block.
    ///
    /// # Safety
    /// The register must have halves, and no other thread may be writing it.
    #[inline(always)]
    pub unsafe fn write_short(&self, block: [Segment; 4]) {
        // SAFETY: the caller's promise. No half is shorter than a block.
        unsafe { self.in_turn(|target| target.write_block(block)) }
    }

    /// Writes the WQE that starts in `first`, and of which `after` finds each next block. Its first segment is `head`.
    ///
    /// # Safety
    /// The register must take its `segments`, and no other thread may be writing it.
    #[inline(always)]
    pub unsafe fn write_whole(
        &self,
        (first, head): (Block<64>, Segment),
        segments: usize,
        after: impl Fn(Block<64>) -> Block<64>,
    ) {
        // SAFETY: the caller's promise, by which no copy is longer than a half.
        unsafe {
            self.in_turn(
                #[inline(always)]
                |mut target| {
                    let (mut block, mut left) = (first, segments);
                    target.write_block([
                        head,
                        block.segment_at(16),
                        block.segment_at(32),
                        block.segment_at(48),
                    ]);
                    while left > BLOCK_BYTES / SEGMENT_BYTES {
                        std::hint::cold_path();
                        (block, target) = (after(block), target.at(BLOCK_BYTES));
                        target.write_block(block.segments());
                        left = opaque(left - BLOCK_BYTES / SEGMENT_BYTES);
                    }
                },
            )
        }
    }

    /// Writes the first eight bytes of a WQE.
    ///
    /// # Safety
    /// The register must have halves, and no other thread may be writing it.
    #[inline(always)]
    pub unsafe fn write_head(&self, first: Block<64>) {
        // SAFETY: the caller's promise.
        unsafe { self.in_turn(|target| target.write64(first.load(0))) }
    }

    /// The register, if it has no halves. Any number of threads may then write it at once.
    #[inline(always)]
    pub fn plain(&self) -> Option<Register> {
        // SAFETY: without halves there is no turn, so the cell never changes.
        (self.half == 0).then(|| unsafe { *self.turn.get() })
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
        let sge = ibv_sge { addr: address, length, lkey: key };
        let remote = remote_address(Segment::new(address, u64::MAX).with_word(2, key));
        let pointer = DataPointer { length: length.into(), lkey: key.into(), address: address.into() };
        for loaded in [Segment::of_sge(&sge), Segment::of_fresh_sge(&sge)] {
            assert_eq!(bytes(data_pointer(loaded)).as_bytes(), pointer.as_bytes());
        }
        let expected = RemoteAddress { address: address.into(), rkey: key.into(), reserved: 0.into() };
        assert_eq!(bytes(remote).as_bytes(), expected.as_bytes());
    }
}
