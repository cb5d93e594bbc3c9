//! The send WQE encoder.
//!
//! The NIC reads the ring ahead of the doorbell, block by block and in any order. It runs a WQE whose owner
//! bit is that of the lap, unless a later block of it starts with the stamp. So the encoder withholds the owner
//! bit and those first words until the list is published, and a list that is given up needs no undoing.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use crate::heap::{Slots, SlotsView};
use crate::hw::{QueueLock, Register, Ring, barrier};
use crate::nic::SendQueue;
use crate::nic::connectx::{BlueFlame, OPERATIONS, atomic_segments, data_pointer, remote_address};
use crate::queue::{Entry, Inline, Opcodes, Origin, Payload, Refusal, Request, Transport};

/// The word before each block's share of inline data.
pub const INLINE_HEADER: usize = 4;

/// Where inline data ends that starts, with its first header, at `at`.
#[inline(always)]
pub fn inline_end(at: usize, length: usize) -> usize {
    let headers = (at % BLOCK_BYTES + length).div_ceil(BLOCK_BYTES - INLINE_HEADER);
    at + length + headers * INLINE_HEADER
}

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

#[derive(Clone, Copy, Default)]
pub struct Batch {
    last: u32,
    /// The NIC could start on the last request with nothing but its WQE, which is when BlueFlame pays.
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
        let end = inline_end(at, inline.length() as usize);
        let last = (end - 1) & !(SEGMENT_BYTES - 1);
        self.lead(start, last, 0);
        self.ring.block::<16>(start + last).store(4, 0u32);
        self.ring.block::<16>(start + last).store(8, 0u64);
        let mut cursor = at + INLINE_HEADER;
        for mut piece in inline.pieces() {
            while let Some((share, rest)) = piece.split_at_checked(BLOCK_BYTES - cursor % BLOCK_BYTES) {
                self.ring.write_bytes(start + cursor, share);
                (cursor, piece) = (cursor + share.len() + INLINE_HEADER, rest);
            }
            self.ring.write_bytes(start + cursor, piece);
            cursor += piece.len();
        }
        let mut header = at;
        while header < end {
            let next = (header | (BLOCK_BYTES - 1)) + 1;
            self.lead(start, header, INLINE_DATA | (end.min(next) - header - INLINE_HEADER) as u32);
            header = next;
        }
        last + SEGMENT_BYTES
    }

    /// Writes the data behind the first `at` bytes of a WQE, and returns its size then.
    #[inline(always)]
    fn write_payload(&self, start: usize, mut at: usize, payload: Payload<'_>) -> usize {
        match payload {
            Payload::Inline(inline) if inline.length() == 0 => at,
            Payload::Inline(inline) => self.write_inline(start, at, inline),
            Payload::Gather(pieces) => {
                for piece in pieces {
                    // To the NIC a length of zero means 2 GiB, and no bytes inline mean none.
                    self.lead(start, at, if piece.length == 0 { INLINE_DATA } else { piece.length });
                    let (segment, pointer) = (self.ring.block::<16>(start + at), data_pointer(piece));
                    segment.store(4, pointer.lkey.get().to_be());
                    segment.store(8, pointer.address.get().to_be());
                    at += SEGMENT_BYTES;
                }
                at
            }
        }
    }

    /// Writes all of a WQE that moves data but its control segment, and returns its size.
    #[inline(always)]
    fn write_transfer(
        &self,
        start: usize,
        request: Request<'_, Mlx4>,
        payload: Payload<'_>,
    ) -> Result<usize, Refusal> {
        let block = self.ring.block::<64>(start);
        if request.transport == Transport::Datagram {
            let (vector, qpn, qkey) = request.destination()?;
            block.put(16, AddressVector { remote_qpn: qpn.into(), qkey: qkey.into(), ..*vector });
            return Ok(self.write_payload(start, BLOCK_BYTES, payload));
        }
        if Opcodes::ATOMIC.has(request.opcode()) {
            let Payload::Gather(one @ [_]) = payload else { return Err(Refusal::AtomicOperand) };
            let (target, operands) = atomic_segments(request);
            block.put(16, target);
            block.put(32, operands);
            return Ok(self.write_payload(start, 48, Payload::Gather(one)));
        }
        // Written whatever the opcode, to save a branch: a SEND's data goes on top of it.
        block.put(16, remote_address(request.remote()));
        let has_remote_address = OPERATIONS[request.opcode() as usize].has_remote_address;
        Ok(self.write_payload(start, if has_remote_address { 32 } else { 16 }, payload))
    }

    /// Writes the segment of a bind or an invalidation, and returns the NIC's opcode.
    #[inline(always)]
    fn write_key_change(&self, start: usize, request: Request<'_, Mlx4>) -> Result<u8, Refusal> {
        let block = self.ring.block::<64>(start);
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

    /// The first eight bytes of a WQE, as a number.
    #[inline(always)]
    fn head(&self, ordinal: u32) -> u64 {
        u64::from_be(self.ring.block::<8>(self.start(ordinal)).load(0))
    }

    /// Gives the NIC a WQE that is written and has a barrier behind it. `extra` goes into its head.
    #[inline(always)]
    fn hand_over(&self, ordinal: u32, extra: u64) {
        let (start, head) = (self.start(ordinal), self.head(ordinal));
        if self.largest > BLOCK_BYTES as u32 {
            let (mut at, bytes) = (BLOCK_BYTES, (head as u32 & MOST_SEGMENTS) as usize * SEGMENT_BYTES);
            while at < bytes {
                let word = self.withheld.at(((start + at) / BLOCK_BYTES) as u32).load(Relaxed);
                self.ring.block::<4>(start + at).store(0, word);
                at += BLOCK_BYTES;
            }
            barrier::to_device();
        }
        self.ring.block::<8>(start).store(0, (head ^ u64::from(OWNER) << 56 | extra).to_be());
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

impl SendQueue<Mlx4> for Sends {
    type Batch = Batch;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch::default()
    }

    #[inline(always)]
    fn write(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<AtomicU32>>,
        request: Request<'_, Mlx4>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let (ordinal, wanted) = (request.ordinal, request.flags() | self.signal_all);
        let bit = |flag: u32, bits: u32| if wanted & flag != 0 { bits } else { 0 };
        let mut flags =
            bit(IBV_SEND_SIGNALED, control::SIGNALED) | bit(IBV_SEND_SOLICITED, control::SOLICITED);
        if request.transport == Transport::Xrc {
            flags |= request.target_srq() << 8;
        }
        let (start, operation) = (self.start(ordinal), OPERATIONS[request.opcode() as usize]);
        let (opcode, bytes) = if request.transport != Transport::Datagram && request.changes_key() {
            flags |= control::STRONG_ORDER;
            (self.write_key_change(start, request)?, size_of::<(Control, BindWindow)>())
        } else {
            (operation.opcode, self.write_transfer(start, request, payload)?)
        };
        if bytes > BLOCK_BYTES {
            self.largest = self.largest.max(bytes as u32);
        }
        let control = Control {
            // The bit stays that of the lap before.
            owner: if ordinal & self.slots == 0 { OWNER } else { 0 },
            index: 0.into(),
            opcode,
            qpn_segments: (bit(IBV_SEND_FENCE, FENCE) | (bytes / SEGMENT_BYTES) as u32).into(),
            srq_flags: flags.into(),
            immediate: operation.immediate(request).into(),
        };
        self.ring.block::<16>(start).put(0, control);
        let entry = ledger.at(ordinal);
        entry.set_id(request.id());
        entry.note.store(ordinal.wrapping_add(1), Relaxed);
        let self_contained = match payload {
            Payload::Inline(inline) => inline.length() != 0,
            Payload::Gather([]) => operation.has_remote_address,
            Payload::Gather(_) => request.opcode() == IBV_WR_RDMA_READ,
        };
        *batch = Batch { last: ordinal, self_contained };
        Ok(())
    }

    #[inline(always)]
    fn ring(
        &mut self,
        Batch { last, self_contained }: Batch,
        count: u32,
        _: &Origin<Mlx4>,
    ) -> crate::Result<()> {
        barrier::to_device();
        let mut ordinal = last.wrapping_sub(count - 1);
        while ordinal != last {
            self.hand_over(ordinal, 0);
            self.stamp(ordinal.wrapping_add(self.headroom));
            ordinal = ordinal.wrapping_add(1);
        }
        let segments = || self.head(last) as u32 & MOST_SEGMENTS;
        let register = self.blueflame.filter(|_| self_contained && count == 1).map(QueueLock::lock);
        if let Some(register) = register.filter(|register| register.takes(segments())) {
            self.hand_over(last, u64::from(last as u16) << 40 | u64::from(self.qpn));
            register.write(&self.ring, self.ring.block(self.start(last)), segments(), true);
        } else {
            self.hand_over(last, 0);
            barrier::to_device();
            self.doorbell.write32(self.qpn.to_be());
        }
        self.stamp(last.wrapping_add(self.headroom));
        Ok(())
    }

    /// The first lap is even, so a slot that looks written on an odd one is not the NIC's.
    fn reset(&mut self) {
        for slot in 0..self.slots {
            self.ring.block::<8>(self.start(slot)).store(0, (u64::from(OWNER) << 56).to_be());
            self.stamp(slot);
        }
        self.largest = 0;
    }
}
