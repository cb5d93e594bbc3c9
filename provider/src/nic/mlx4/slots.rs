//! The slots of a send ring: their data, and the stamps that keep the NIC from blocks that are not written yet.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::ibv_sge;

use crate::heap;
use crate::hw::{Block, Ring, Segment, barrier, opaque};
use crate::nic::connectx::{SIZE_BYTE, check_length, data_pointer};
use crate::queue::{Inline, Ordinary, Refusal};

/// The word before each block's share of inline data.
pub const INLINE_HEADER: usize = 4;
/// The most that such a share has.
const SHARE: usize = BLOCK_BYTES - INLINE_HEADER;
/// The start of a block that is not written yet.
const STAMPED: [u32; 4] = [STAMP, 0, 0, 0];

/// Where inline data ends that starts, with its first header, at `at`.
#[inline(always)]
pub fn inline_end(at: usize, length: usize) -> usize {
    at + length + (at % BLOCK_BYTES + length).div_ceil(SHARE) * INLINE_HEADER
}

/// A ring in which each request has a slot of one or more blocks.
#[repr(C)]
pub struct Slots {
    pub ring: Ring,
    stride: u32,
    /// Brings the bit of a slot's offset that tells the laps apart to the place of the owner bit.
    lap_shift: u32,
    /// The size of the largest WQE so far. No block beyond it has ever lost its stamp.
    largest: u32,
    /// How many bytes ahead of a WQE the slot is that is stamped behind it.
    headroom: u32,
    /// The words that are to replace the stamps, by block.
    withheld: heap::Slots<AtomicU32>,
}

impl Slots {
    /// Stamps a new ring. If its requests may be ones that `defer`, it has room for what they withhold.
    pub fn new(ring: Ring, stride: u32, defer: bool) -> crate::Result<Self> {
        let blocks = if defer && stride > BLOCK_BYTES as u32 { ring.bytes() / BLOCK_BYTES } else { 0 };
        let mut slots = Self {
            ring,
            stride,
            lap_shift: ring.bytes().ilog2().saturating_sub(OWNER.ilog2()),
            largest: stride,
            headroom: headroom(stride) * stride,
            withheld: heap::Slots::new(blocks as u32)?,
        };
        slots.reset();
        Ok(slots)
    }

    /// The first lap is even, so a slot that looks written on an odd one is not the NIC's.
    pub fn reset(&mut self) {
        // Only the ring of a queue that does not exist is shorter than its headroom.
        let bytes = if self.ring.bytes() < self.headroom as usize { 0 } else { self.ring.bytes() };
        for start in (0..bytes).step_by(self.stride as usize) {
            self.ring.block::<8>(start).store(0, u64::from(OWNER));
            self.stamp(start);
        }
        self.largest = 0;
    }

    /// The first block of a request's slot, and the owner bit that gives it to the NIC, or that `withholds` it.
    #[inline(always)]
    pub fn place(&self, ordinal: u32, withholds: bool) -> (Block<64>, u64) {
        let start = ordinal.wrapping_mul(self.stride);
        let lap = start.wrapping_shr(self.lap_shift);
        (self.ring.block(start as usize).settled(), u64::from(if withholds { !lap } else { lap } & u32::from(OWNER)))
    }

    /// The size of a WQE that is written.
    #[inline(always)]
    pub fn segments(first: Block<64>) -> usize {
        (u32::from(first.load::<u8>(SIZE_BYTE)) & MOST_SEGMENTS) as usize
    }

    /// Starts to fetch the next slot.
    #[inline(always)]
    pub fn prefetch_behind(&self, first: Block<64>) {
        first.prefetch(self.stride as usize);
    }

    /// Whether any block has ever lost its stamp.
    #[inline(always)]
    pub fn have_stamps(&self) -> bool {
        self.largest != 0
    }

    #[inline(always)]
    fn stamp(&self, start: usize) {
        let mut at = BLOCK_BYTES;
        while at < self.largest as usize {
            self.ring.block::<64>(start + at).store(0, STAMP);
            at = opaque(at + BLOCK_BYTES);
        }
    }

    /// Stamps the slot that the NIC can reach once it is past this one.
    #[inline(always)]
    pub fn stamp_ahead_of(&self, first: Block<64>) {
        if self.have_stamps() {
            self.stamp(self.ring.offset_of(first) + self.headroom as usize);
        }
    }

    /// Replaces the stamps of a WQE that is written and has a barrier behind it.
    #[inline(always)]
    pub fn replace_stamps(&self, first: Block<64>) {
        let start = self.ring.offset_of(first);
        let (mut at, end) = (start + BLOCK_BYTES, start + Self::segments(first) * SEGMENT_BYTES);
        while at < end {
            self.ring.block::<64>(at).store(0, self.withheld.at((at / BLOCK_BYTES) as u32).load(Relaxed));
            at = opaque(at + BLOCK_BYTES);
        }
        barrier::to_device();
    }

    /// Gives each later block of a WQE of `bytes`, which is written but for them, its `first_word`. That is now,
    /// or when the stamps are replaced if the request `defers`.
    #[inline(always)]
    fn lead(&mut self, start: usize, bytes: usize, defers: bool, first_word: impl Fn(usize) -> u32) {
        if bytes > self.largest as usize {
            std::hint::cold_path();
            self.largest = bytes as u32;
        }
        if !defers {
            barrier::to_device();
        }
        let mut at = BLOCK_BYTES;
        loop {
            if defers {
                self.withheld.at(((start + at) / BLOCK_BYTES) as u32).store(first_word(at), Relaxed);
            } else {
                self.ring.block::<64>(start + at).store(0, first_word(at));
            }
            if bytes <= at + BLOCK_BYTES {
                return;
            }
            at = opaque(at + BLOCK_BYTES);
        }
    }

    /// Writes the only data pointer of a WQE, behind a header of `at` bytes and at most a block.
    #[inline(always)]
    pub fn write_pointer(&mut self, first: Block<64>, at: usize, pointer: Segment, defers: bool) {
        if at < BLOCK_BYTES {
            return first.set(at, pointer);
        }
        let start = self.ring.offset_of(first);
        self.ring.block::<64>(start + BLOCK_BYTES).set(0, pointer.or(Segment::of(STAMPED)));
        self.lead(start, BLOCK_BYTES + SEGMENT_BYTES, defers, |_| pointer.word(0));
    }

    /// The same for any number of SGEs but none. Unless it is `thorough`, it takes only ordinary ones.
    #[inline(always)]
    pub fn write_sges(
        &mut self,
        first: Block<64>,
        at: usize,
        pieces: &[ibv_sge],
        (thorough, defers): (bool, bool),
    ) -> Result<(), Refusal> {
        // To the NIC a length of zero means 2 GiB, and no bytes inline mean none.
        let length = |piece: &ibv_sge| if thorough && piece.length == 0 { INLINE_DATA } else { piece.length };
        let pointer = |piece: &ibv_sge| match Ordinary::new(piece) {
            Some(_) => Ok(data_pointer(Segment::of_sge(piece))),
            None if !thorough => Err(Refusal::Uncommon),
            None => check_length(piece).map(|()| data_pointer(Segment::of_sge(piece).with_word(2, length(piece)))),
        };
        let (mut rest, mut place) = (pieces.iter(), at);
        while place < BLOCK_BYTES {
            let Some(piece) = rest.next() else { return Ok(()) };
            first.set(place & (BLOCK_BYTES - SEGMENT_BYTES), pointer(piece)?);
            place = opaque(place + SEGMENT_BYTES);
        }
        let (start, later) = (self.ring.offset_of(first), rest.as_slice());
        let Some(mut piece) = rest.next() else { return Ok(()) };
        'blocks: loop {
            let block = self.ring.block::<64>(start + place);
            for index in 0..BLOCK_BYTES / SEGMENT_BYTES {
                let stamp = if index == 0 { Segment::of(STAMPED) } else { Segment::ZERO };
                block.set(index * SEGMENT_BYTES, pointer(piece)?.or(stamp));
                let Some(next) = rest.next() else { break 'blocks };
                piece = next;
            }
            place += BLOCK_BYTES;
        }
        let first_word = |at| later.get((at - BLOCK_BYTES) / SEGMENT_BYTES).map_or(0, length).to_be();
        self.lead(start, BLOCK_BYTES + size_of_val(later), defers, first_word);
        Ok(())
    }

    /// The same for inline data, and returns how many segments that takes. It may not cross a block's end, so each
    /// block's share has a header of its own.
    #[inline(always)]
    pub fn write_inline(&mut self, first: Block<64>, at: usize, inline: Inline<'_>, defers: bool) -> usize {
        let (length, header) = (inline.length() as usize, |share: usize| (INLINE_DATA | share as u32).to_be());
        let last_segment = |end: usize| (end - 1) & (BLOCK_BYTES - SEGMENT_BYTES);
        // In each case the padding goes first, and a header or the data on top of it.
        if at + length <= SHARE {
            first.set(last_segment(at + INLINE_HEADER + length), Segment::ZERO);
            first.store(at, header(length));
            inline.pieces().fold(
                at + INLINE_HEADER,
                #[inline(always)]
                |cursor, piece| {
                    first.write_bytes(cursor, piece);
                    cursor + piece.len()
                },
            );
            return (INLINE_HEADER + length).div_ceil(SEGMENT_BYTES);
        }
        let (start, end) = (self.ring.offset_of(first), inline_end(at, length));
        let padding = if last_segment(end) == 0 { Segment::of(STAMPED) } else { Segment::ZERO };
        self.ring.block::<16>(start + end - 1).set(0, padding);
        if at < BLOCK_BYTES {
            first.store(at, header(SHARE - at));
        }
        let mut cursor = start + at + INLINE_HEADER;
        for piece in inline.pieces() {
            let (within, ring) = (cursor % BLOCK_BYTES, self.ring);
            ring.block::<64>(cursor).write_bytes(within, piece);
            let Some(mut rest) = piece.get(BLOCK_BYTES - within..) else {
                cursor += piece.len();
                continue;
            };
            cursor += BLOCK_BYTES - within + INLINE_HEADER;
            while let Some((share, later)) = rest.split_first_chunk::<SHARE>() {
                ring.block::<64>(cursor).write_bytes(INLINE_HEADER, share);
                (cursor, rest) = (opaque(cursor + BLOCK_BYTES), later);
            }
            ring.block::<64>(cursor).write_bytes(INLINE_HEADER, rest);
            cursor += rest.len();
        }
        self.lead(start, end, defers, |at| header(SHARE.min(end - at - INLINE_HEADER)));
        (end - at).div_ceil(SEGMENT_BYTES)
    }
}
