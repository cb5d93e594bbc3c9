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
use crate::hw::{Block, QueueLock, Register, Ring, barrier};
use crate::nic::SendQueue;
use crate::nic::connectx::{
    BlueFlame, OPERATIONS, atomic_segments, check_length, data_pointer, remote_address,
};
use crate::queue::{Entry, Inline, Origin, Payload, Refusal, Request, Transport};

/// The word before each block's share of inline data.
pub const INLINE_HEADER: usize = 4;

/// What each set of the three lowest `IBV_SEND_*` bits adds to the two words of a [`Control`].
const CONTROL_FLAGS: [[u64; 2]; 8] = {
    let (mut table, mut bits) = ([[0; 2]; 8], 0);
    while bits < table.len() as u32 {
        let flags = if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        table[bits as usize] =
            [if bits & IBV_SEND_FENCE != 0 { FENCE as u64 } else { 0 }, flags.to_be() as u64];
        bits += 1;
    }
    table
};
/// The owner bit, in the first eight bytes of a WQE read as one big-endian number.
const OWNER_IN_HEAD: u64 = (OWNER as u64) << 56;

/// A send queue. Each request has a slot of one or more blocks.
pub struct Sends {
    ring: Ring,
    stride: u32,
    slots: u32,
    /// The size of the largest WQE so far. No block beyond it has ever lost its stamp.
    largest: u32,
    /// The QP number, where a doorbell has it.
    qpn: u32,
    signal_all: u32,
    headroom: u32,
    doorbell: Register,
    blueflame: Option<&'static QueueLock<BlueFlame>>,
    /// The words that are to replace the stamps, by block.
    withheld: Slots<AtomicU32>,
}

#[derive(Clone, Copy)]
pub struct Batch {
    /// The last request, and the first block of its WQE.
    last: u32,
    block: Block<64>,
    /// The NIC could start on it with nothing but that WQE, which is when BlueFlame pays.
    self_contained: bool,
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
            headroom: headroom(stride),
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
            (header, left, room) = (header + INLINE_HEADER + room, left - room, BLOCK_BYTES - INLINE_HEADER);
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
                (cursor, piece, room) = (cursor + room + INLINE_HEADER, rest, BLOCK_BYTES - INLINE_HEADER);
            }
            ring.block::<64>(start + cursor).write_bytes(cursor % BLOCK_BYTES, piece);
            cursor += piece.len();
        }
        last + SEGMENT_BYTES
    }

    /// Writes the data behind the first `at` bytes of a WQE, and returns its size then.
    #[inline(always)]
    fn write_payload(&self, block: Block<64>, mut at: usize, payload: Payload<'_>) -> Result<usize, Refusal> {
        let (ring, start) = (self.ring, self.ring.offset_of(block));
        // To the NIC a length of zero means 2 GiB, and no bytes inline mean none.
        let length = |piece: &ibv_sge| if piece.length == 0 { INLINE_DATA } else { piece.length };
        Ok(match payload {
            Payload::Gather([piece]) if at < BLOCK_BYTES => {
                check_length(piece)?;
                block.put(at, data_pointer(&ibv_sge { length: length(piece), ..*piece }));
                at + SEGMENT_BYTES
            }
            Payload::Inline(inline) if inline.length() == 0 => at,
            Payload::Inline(inline) => self.write_inline(start, at, inline),
            Payload::Gather(pieces) => {
                for piece in pieces {
                    check_length(piece)?;
                    self.lead(start, at, length(piece));
                    let segment = ring.block::<16>(start + at);
                    segment.store(offset_of!(DataPointer, lkey), piece.lkey.to_be());
                    segment.store(offset_of!(DataPointer, address), piece.addr.to_be());
                    at += SEGMENT_BYTES;
                }
                at
            }
        })
    }

    /// Writes all of a WQE that moves data but its control segment, and returns its size.
    #[inline(always)]
    fn write_transfer(
        &self,
        block: Block<64>,
        request: Request<'_, Mlx4>,
        payload: Payload<'_>,
    ) -> Result<usize, Refusal> {
        if request.transport == Transport::Datagram {
            let (vector, qpn, qkey) = request.destination()?;
            let mut words: [u64; 6] = zerocopy::transmute!(*vector);
            words[offset_of!(AddressVector, remote_qpn) / 8] =
                (u64::from(qpn) << 32 | u64::from(qkey)).to_be();
            block.put(16, words);
            return self.write_payload(block, BLOCK_BYTES, payload);
        }
        if let (Payload::Gather(pieces), IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD) =
            (payload, request.opcode())
        {
            let one @ [_] = pieces else { return Err(Refusal::AtomicOperand) };
            let (target, operands) = atomic_segments(request);
            block.put(16, target);
            block.put(32, operands);
            return self.write_payload(block, 48, Payload::Gather(one));
        }
        // Written whatever the opcode, to save a branch: a SEND's data goes on top of it.
        block.put(16, remote_address(request.remote()));
        let has_remote_address = OPERATIONS[request.opcode() as usize].has_remote_address;
        self.write_payload(block, if has_remote_address { 32 } else { 16 }, payload)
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

    /// Gives the NIC a WQE that is written and has a barrier behind it. `extra` goes into its first eight bytes.
    #[inline(always)]
    fn hand_over(&self, block: Block<64>, extra: u64) {
        if self.has_stamps() {
            let (start, mut at) = (self.ring.offset_of(block), BLOCK_BYTES);
            while at < segments(block) as usize * SEGMENT_BYTES {
                let word = self.withheld.at(((start + at) / BLOCK_BYTES) as u32).load(Relaxed);
                self.ring.block::<4>(start + at).store(0, word);
                at += BLOCK_BYTES;
            }
            barrier::to_device();
        }
        block.store(0, block.load::<u64>(0) ^ (OWNER_IN_HEAD | extra).to_be());
    }

    /// Hands over the only request of a list through BlueFlame, if it fits.
    #[inline(always)]
    fn push(&self, register: &BlueFlame, Batch { last, block, .. }: Batch) -> bool {
        let segments = segments(block);
        let fits = register.takes(segments);
        if fits {
            self.hand_over(block, u64::from(last as u16) << 40 | u64::from(self.qpn));
            register.write(&self.ring, block, segments, true);
        }
        fits
    }

    #[inline(always)]
    fn has_stamps(&self) -> bool {
        self.largest > BLOCK_BYTES as u32
    }

    #[inline(always)]
    fn stamp(&self, ordinal: u32) {
        let mut at = BLOCK_BYTES;
        while at < self.largest as usize {
            self.ring.block::<4>(self.start(ordinal) + at).store(0, STAMP);
            at += BLOCK_BYTES;
        }
    }
}

#[inline(always)]
fn segments(block: Block<64>) -> u32 {
    u64::from_be(block.load(0)) as u32 & MOST_SEGMENTS
}

impl SendQueue<Mlx4> for Sends {
    type Batch = Batch;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { last: 0, block: self.ring.block(0), self_contained: false }
    }

    #[inline(always)]
    fn write(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<AtomicU32>>,
        request: Request<'_, Mlx4>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let (ordinal, operation) = (request.ordinal, &OPERATIONS[request.opcode() as usize]);
        let block = self.ring.block::<64>(self.start(ordinal));
        let mut more_flags = if request.transport == Transport::Xrc { request.target_srq() << 8 } else { 0 };
        let (opcode, bytes) = if request.changes_key() {
            more_flags |= control::STRONG_ORDER;
            (self.write_key_change(block, request)?, size_of::<(Control, BindWindow)>())
        } else {
            (operation.opcode, self.write_transfer(block, request, payload)?)
        };
        if bytes > BLOCK_BYTES {
            self.largest = self.largest.max(bytes as u32);
        }
        // The two words of a `Control`. The owner bit stays that of the lap before.
        let [fence, flags] =
            CONTROL_FLAGS[(request.flags() | self.signal_all) as usize % CONTROL_FLAGS.len()];
        let owner = if ordinal & self.slots == 0 { OWNER_IN_HEAD } else { 0 };
        block.store(0, (owner | u64::from(opcode) << 32 | fence | (bytes / SEGMENT_BYTES) as u64).to_be());
        block.store(
            8,
            u64::from(operation.immediate(request).to_be()) << 32 | flags | u64::from(more_flags.to_be()),
        );
        let entry = ledger.at(ordinal);
        entry.set_id(request.id());
        entry.note.store(ordinal.wrapping_add(1), Relaxed);
        let self_contained = match payload {
            Payload::Inline(inline) => inline.length() != 0,
            Payload::Gather([]) => operation.has_remote_address,
            Payload::Gather(_) => request.opcode() == IBV_WR_RDMA_READ,
        };
        *batch = Batch { last: ordinal, block, self_contained };
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, count: u32, _: &Origin<Mlx4>) -> crate::Result<()> {
        barrier::to_device();
        let mut ordinal = batch.last.wrapping_sub(count - 1);
        while ordinal != batch.last {
            self.hand_over(self.ring.block(self.start(ordinal)), 0);
            self.stamp(ordinal.wrapping_add(self.headroom));
            ordinal = ordinal.wrapping_add(1);
        }
        // The closing barrier of a push comes before the unlock, or the next writer's stores could mix with it.
        let pushed = batch.self_contained
            && count == 1
            && self.blueflame.is_some_and(|register| self.push(&register.lock(), batch));
        if !pushed {
            self.hand_over(batch.block, 0);
            barrier::to_device();
            self.doorbell.write32(self.qpn.to_be());
        }
        self.stamp(batch.last.wrapping_add(self.headroom));
        self.ring.block::<64>(self.start(batch.last.wrapping_add(1))).prefetch();
        Ok(())
    }

    /// The first lap is even, so a slot that looks written on an odd one is not the NIC's.
    fn reset(&mut self) {
        for slot in 0..self.slots {
            self.ring.block::<8>(self.start(slot)).store(0, OWNER_IN_HEAD.to_be());
            self.stamp(slot);
        }
        self.largest = 0;
    }
}
