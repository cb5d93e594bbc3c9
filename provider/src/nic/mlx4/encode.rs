//! The send WQE encoder.
//!
//! The NIC reads the ring ahead of the doorbell, block by block and in any order. It runs a WQE whose owner
//! bit is that of the lap, unless a later block of it starts with the stamp. So the encoder withholds the owner
//! bit and those first words until the list is published, and a list that is given up needs no undoing.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use crate::heap::{Slots, SlotsView};
use crate::hw::{Block, Guard, QueueLock, Register, Ring, Segment, barrier, opaque};
use crate::nic::connectx::{BlueFlame, Operation, check_length, data_pointer, head, write_target};
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{Entry, Inline, Ordinary, Origin, Payload, Refusal, Request, Transport};

/// The word before each block's share of inline data.
pub const INLINE_HEADER: usize = 4;

/// What each set of the three lowest `IBV_SEND_*` bits adds to the two words of a [`Control`].
const CONTROL_FLAGS: [[u32; 2]; 8] = {
    let (mut table, mut bits) = ([[0; 2]; 8], 0);
    while bits < table.len() as u32 {
        let flags = if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        table[bits as usize] = [if bits & IBV_SEND_FENCE != 0 { FENCE } else { 0 }, flags.to_be()];
        bits += 1;
    }
    table
};
/// The owner bit, in the first eight bytes of a WQE read as one big-endian number.
const OWNER_IN_HEAD: u64 = (OWNER as u64) << 56;

/// A send queue. Each request has a slot of one or more blocks.
#[repr(C)]
pub struct Sends {
    ring: Ring,
    stride: u32,
    slots: u32,
    /// The size of the largest WQE so far. No block beyond it has ever lost its stamp.
    largest: u32,
    /// The QP number, where a doorbell has it.
    qpn: u32,
    signal_all: u32,
    /// How many bytes ahead of a WQE the slot is that is stamped behind it.
    headroom: usize,
    doorbell: Register,
    blueflame: Option<&'static QueueLock<BlueFlame>>,
    /// The words that are to replace the stamps, by block.
    withheld: Slots<AtomicU32>,
}

#[derive(Clone, Copy)]
pub struct Batch {
    /// The first block of the last WQE.
    block: Block<64>,
    /// The NIC could start on it with nothing but that WQE, which is when BlueFlame pays.
    self_contained: bool,
}

/// A WQE that waits for its size.
#[derive(Clone, Copy)]
pub struct Draft {
    block: Block<64>,
    /// Its first eight bytes as a number, with the segments so far, and the owner bit of the lap before.
    head: u64,
}

impl Sends {
    /// The queue has no number until [`Self::numbered`].
    pub fn new(
        nic: &'static Mlx4,
        ring: Ring,
        slots: u32,
        stride: u32,
        signal_all: bool,
    ) -> crate::Result<Self> {
        let mut queue = Self {
            ring,
            stride,
            slots,
            largest: stride,
            qpn: 0,
            signal_all: if signal_all { IBV_SEND_SIGNALED } else { 0 },
            headroom: (headroom(stride) * stride) as usize,
            doorbell: nic.send_doorbell,
            blueflame: nic.blueflame.as_deref(),
            withheld: Slots::new(if stride > BLOCK_BYTES as u32 {
                (ring.bytes() / BLOCK_BYTES) as u32
            } else {
                0
            })?,
        };
        queue.reset();
        Ok(queue)
    }

    pub fn numbered(self, qpn: u32) -> Self {
        Self { qpn: qpn << 8, ..self }
    }

    #[inline(always)]
    fn start(&self, ordinal: u32) -> usize {
        ordinal.wrapping_mul(self.stride) as usize
    }

    /// Writes the first word of the segment that is `at` bytes into a WQE, unless it would replace a stamp.
    #[inline(always)]
    fn lead(&self, start: usize, at: usize, word: u32) {
        if at.is_multiple_of(BLOCK_BYTES) {
            self.withheld.at(((start + at) / BLOCK_BYTES) as u32).store(word.to_be(), Relaxed);
        } else {
            self.ring.block::<4>(start + at).store(0, word.to_be());
        }
    }

    /// Inline data may not cross a block's end, so each block's share has a header of its own.
    #[inline(always)]
    fn write_inline(&self, start: usize, at: usize, inline: Inline<'_>) -> usize {
        let (ring, mut left) = (self.ring, inline.length() as usize);
        let (mut header, mut room) = (at, BLOCK_BYTES - INLINE_HEADER - at % BLOCK_BYTES);
        while left > room {
            self.lead(start, header, INLINE_DATA | room as u32);
            (header, left, room) =
                (header + INLINE_HEADER + room, opaque(left - room), BLOCK_BYTES - INLINE_HEADER);
        }
        // The padding goes first, and the header or the data on top of it.
        let last = (header + INLINE_HEADER + left - 1) & !(SEGMENT_BYTES - 1);
        let segment = ring.block::<16>(start + last);
        segment.store(4, 0u32);
        segment.store(8, 0u64);
        if last != header {
            segment.store(0, 0u32);
        }
        self.lead(start, header, INLINE_DATA | left as u32);

        let mut cursor = at + INLINE_HEADER;
        for mut piece in inline.pieces() {
            let mut room = BLOCK_BYTES - cursor % BLOCK_BYTES;
            while let Some((share, rest)) = piece.split_at_checked(room) {
                ring.block::<64>(start + cursor).write_bytes(cursor % BLOCK_BYTES, share);
                (cursor, piece, room) =
                    (opaque(cursor + room + INLINE_HEADER), rest, BLOCK_BYTES - INLINE_HEADER);
            }
            ring.block::<64>(start + cursor).write_bytes(cursor % BLOCK_BYTES, piece);
            cursor += piece.len();
        }
        last + SEGMENT_BYTES
    }

    /// Writes SGEs behind the first `at` bytes of a WQE, and returns its size then.
    #[inline(always)]
    fn write_sges(&self, start: usize, at: usize, pieces: &[ibv_sge]) -> Result<usize, Refusal> {
        let mut at = start + at;
        for piece in pieces {
            let mut pointer = data_pointer(Segment::of_sge(piece));
            if Ordinary::new(piece).is_none() {
                // To the NIC a length of zero means 2 GiB, and no bytes inline mean none.
                check_length(piece)?;
                pointer = pointer.with_word(0, INLINE_DATA.to_be());
            }
            self.write_pointer(at, pointer);
            at = opaque(at + SEGMENT_BYTES);
        }
        Ok(at - start)
    }

    #[inline(always)]
    fn write_pointer(&self, at: usize, mut pointer: Segment) {
        if at.is_multiple_of(BLOCK_BYTES) {
            self.withheld.at((at / BLOCK_BYTES) as u32).store(pointer.word(0), Relaxed);
            pointer = pointer.with_word(0, STAMP);
        }
        self.ring.block::<16>(at).set(0, pointer);
    }

    /// Notes a request, and returns the first block of its WQE.
    #[inline(always)]
    fn note(&self, ledger: &SlotsView<Entry<AtomicU32>>, request: Request<'_, Mlx4>) -> Block<64> {
        let entry = ledger.at(request.ordinal);
        entry.set_id(request.id());
        entry.note.store(request.ordinal.wrapping_add(1), Relaxed);
        self.ring.block::<64>(self.start(request.ordinal)).settled()
    }

    /// Writes the second half of a control segment.
    #[inline(always)]
    fn draft(
        &self,
        block: Block<64>,
        request: Request<'_, Mlx4>,
        (head, more_flags, immediate): (u64, u32, u32),
    ) -> Draft {
        block.store(12, immediate);
        let target = if request.transport == Transport::Xrc { request.target_srq() << 8 } else { 0 };
        let [fence, flags] =
            CONTROL_FLAGS[(request.flags() | self.signal_all) as usize % CONTROL_FLAGS.len()];
        block.store(8, flags | (more_flags | target).to_be());
        let owner = if request.ordinal & self.slots == 0 { OWNER_IN_HEAD } else { 0 };
        Draft { block, head: owner | u64::from(fence) | head }
    }

    /// Writes the segment of a bind or an invalidation, and returns the NIC's opcode.
    #[inline(always)]
    fn write_key_change(&self, block: Block<64>, request: Request<'_, Mlx4>) -> Result<u8, Refusal> {
        if request.opcode() == IBV_WR_LOCAL_INV {
            block.put(16, LocalInvalidate { key: request.immediate().into(), ..Default::default() });
            return Ok(opcode::LOCAL_INVALIDATE);
        }
        let wanted = request.bind()?;
        let granted = |asked: u32, bit: u32| if wanted.access & asked != 0 { bit } else { 0 };
        let access = granted(IBV_ACCESS_REMOTE_READ, bind::REMOTE_READ)
            | granted(IBV_ACCESS_REMOTE_WRITE, bind::REMOTE_WRITE)
            | granted(IBV_ACCESS_REMOTE_ATOMIC, bind::ATOMIC);
        let kind = if wanted.window_type == IBV_MW_TYPE_2 { bind::TYPE_2 } else { 0 };
        let segment = BindWindow {
            access: access.into(),
            flags: (kind | granted(IBV_ACCESS_ZERO_BASED, bind::ZERO_BASED)).into(),
            new_rkey: wanted.new_rkey.into(),
            region_lkey: wanted.region_lkey.into(),
            address: wanted.address.into(),
            length: wanted.length.into(),
        };
        block.put(16, segment);
        Ok(opcode::BIND)
    }

    /// Replaces the stamps of a WQE that is written and has a barrier behind it.
    #[inline(always)]
    fn replace_stamps(&self, block: Block<64>) {
        let start = self.ring.offset_of(block);
        let (mut at, end) = (start + BLOCK_BYTES, start + segments(block) as usize * SEGMENT_BYTES);
        while at < end {
            self.ring.block::<64>(at).store(0, self.withheld.at((at / BLOCK_BYTES) as u32).load(Relaxed));
            at = opaque(at + BLOCK_BYTES);
        }
        barrier::to_device();
    }

    /// Gives the NIC a list whose last WQE is in `last`, and rings the doorbell.
    #[inline(always)]
    fn ring_register<const STAMPS: bool>(&self, last: Block<64>, Span { count, end }: Span) {
        let hand_over = |block: Block<64>| {
            if STAMPS {
                self.replace_stamps(block);
            }
            block.store(0, block.load::<u8>(0) ^ OWNER);
        };
        barrier::to_device();
        let (mut at, stride) = (self.start(end.wrapping_sub(count)), self.stride as usize);
        let last_at = at + (count as usize - 1) * stride;
        while at != last_at {
            hand_over(self.ring.block(at));
            if STAMPS {
                self.stamp(at + self.headroom);
            }
            at = opaque(at + stride);
        }
        hand_over(last);
        barrier::to_device();
        self.doorbell.write32(self.qpn.to_be());
        if STAMPS {
            self.stamp(last_at + self.headroom);
        }
    }

    #[inline(never)]
    fn ring_with_stamps(&self, last: Block<64>, span: Span, unlock: impl FnOnce()) -> Rung {
        self.ring_register::<true>(last, span);
        unlock();
        Rung::out_of_line()
    }

    /// Hands over the only request of a list through BlueFlame, if it fits.
    #[inline(never)]
    fn push(&self, block: Block<64>, end: u32, unlock: impl FnOnce()) -> Rung {
        let Some(register) = self.blueflame else {
            return self.ring_with_stamps(block, Span { count: 1, end }, unlock);
        };
        match register.lock_if_owner() {
            Some(register) => self.push_locked(register, block, end, unlock),
            None => self.push_without_bias(register, block, end, unlock),
        }
    }

    #[cold]
    #[inline(never)]
    fn push_without_bias(
        &self,
        register: &QueueLock<BlueFlame>,
        block: Block<64>,
        end: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        self.push_locked(register.lock(), block, end, unlock)
    }

    #[inline(always)]
    fn push_locked(
        &self,
        register: Guard<'_, BlueFlame>,
        block: Block<64>,
        end: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        let (segments, ordinal) = (segments(block), end.wrapping_sub(1));
        if !register.takes(segments) {
            drop(register);
            return self.ring_with_stamps(block, Span { count: 1, end }, unlock);
        }
        barrier::to_device();
        if self.has_stamps() {
            self.replace_stamps(block);
        }
        let identity = u64::from(ordinal as u16) << 40 | u64::from(self.qpn);
        block.store(0, block.load::<u64>(0) ^ (OWNER_IN_HEAD | identity).to_be());
        // SAFETY: the guard is the register's. The closing barrier comes before its unlock.
        unsafe { register.write(&self.ring, block, segments) };
        drop(register);
        self.stamp(self.start(ordinal) + self.headroom);
        unlock();
        Rung::out_of_line()
    }

    #[inline(always)]
    fn has_stamps(&self) -> bool {
        self.largest > BLOCK_BYTES as u32
    }

    #[inline(always)]
    fn stamp(&self, start: usize) {
        let (mut at, end) = (start + BLOCK_BYTES, start + self.largest as usize);
        while at < end {
            self.ring.block::<64>(at).store(0, STAMP);
            at = opaque(at + BLOCK_BYTES);
        }
    }
}

#[inline(always)]
fn segments(block: Block<64>) -> u32 {
    u64::from_be(block.load(0)) as u32 & MOST_SEGMENTS
}

impl SendQueue<Mlx4> for Sends {
    type Batch = Batch;
    type Draft = Draft;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { block: Ring::absent().block(0), self_contained: false }
    }

    #[inline(always)]
    fn open(
        &mut self,
        _: Batch,
        ledger: &SlotsView<Entry<AtomicU32>>,
        request: Request<'_, Mlx4>,
    ) -> Result<Draft, Refusal> {
        let (block, is_datagram) = (self.note(ledger, request), request.transport == Transport::Datagram);
        if is_datagram {
            let (vector, qpn, qkey) = request.destination()?;
            let mut words: [u64; 6] = zerocopy::transmute!(*vector);
            words[offset_of!(AddressVector, remote_qpn) / 8] =
                (u64::from(qpn) << 32 | u64::from(qkey)).to_be();
            block.put(16, words);
        } else {
            write_target(block, 16, request);
        }
        let operation = Operation::of(request);
        let head = operation.head
            + if is_datagram { (size_of::<AddressVector>() / SEGMENT_BYTES) as u64 } else { 0 };
        Ok(self.draft(block, request, (head, 0, operation.immediate(request))))
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Draft>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let Closing { draft: Draft { block, head }, transport, ordinal, odd_atomic, .. } = request;
        let (start, is_datagram) = (self.start(ordinal), transport == Transport::Datagram);
        let at = if is_datagram { BLOCK_BYTES } else { (head as usize & 3) * SEGMENT_BYTES };
        let is_read = (head >> 32) as u8 == opcode::READ;
        let (bytes, self_contained) = match payload {
            Payload::Single(piece) => {
                let pointer = data_pointer(Segment::of_fresh_sge(piece.sge()));
                if is_datagram {
                    self.write_pointer(start + at, pointer)
                } else {
                    block.set(at, pointer)
                }
                (at + SEGMENT_BYTES, is_read && !is_datagram)
            }
            Payload::Gather(pieces) if odd_atomic && pieces.len() != 1 => return Err(Refusal::AtomicOperand),
            Payload::Gather([]) => (at, at == 2 * SEGMENT_BYTES),
            Payload::Gather(pieces) => (self.write_sges(start, at, pieces)?, is_read),
            Payload::Inline(inline) if inline.length() == 0 => (at, false),
            Payload::Inline(inline) => (self.write_inline(start, at, inline), true),
        };
        if bytes > BLOCK_BYTES && bytes > self.largest as usize {
            std::hint::cold_path();
            self.largest = bytes as u32;
        }
        block.store(0, (head + ((bytes - at) / SEGMENT_BYTES) as u64).to_be());
        *batch = Batch { block, self_contained };
        Ok(())
    }

    #[inline(always)]
    fn change_key(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<AtomicU32>>,
        request: Request<'_, Mlx4>,
    ) -> Result<(), Refusal> {
        let segments = (size_of::<(Control, BindWindow)>() / SEGMENT_BYTES) as u32;
        let block = self.note(ledger, request);
        let opcode = self.write_key_change(block, request)?;
        let draft = self.draft(block, request, (head(opcode, segments), control::STRONG_ORDER, 0));
        draft.block.store(0, draft.head.to_be());
        *batch = Batch { block: draft.block, self_contained: false };
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, _: &Origin<Mlx4>, unlock: impl FnOnce()) -> Rung {
        batch.block.prefetch(self.stride as usize);
        if batch.self_contained && span.count == 1 {
            return self.push(batch.block, span.end, unlock);
        }
        if self.has_stamps() {
            return self.ring_with_stamps(batch.block, span, unlock);
        }
        self.ring_register::<false>(batch.block, span);
        unlock();
        Rung(0)
    }

    /// The first lap is even, so a slot that looks written on an odd one is not the NIC's.
    fn reset(&mut self) {
        for slot in 0..self.slots {
            self.ring.block::<8>(self.start(slot)).store(0, OWNER_IN_HEAD.to_be());
            self.stamp(self.start(slot));
        }
        self.largest = 0;
    }
}
