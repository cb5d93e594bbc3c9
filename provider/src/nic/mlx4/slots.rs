//! The slots of a send ring: their data, and the stamps that keep the NIC from blocks that are not written yet.

use std::hint::assert_unchecked;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::{IBV_SEND_SIGNALED, ibv_sge};

use crate::heap;
use crate::hw::{Block, Lengths, Ring, Segment, barrier, opaque};
use crate::nic::connectx::{INLINE_HEADER, SIZE_BYTE, check_length, data_pointer};
use crate::queue::{Inline, Ordinary, Refusal};

/// The most inline data that a block has. Each block's share has a header of its own.
const SHARE: usize = BLOCK_BYTES - INLINE_HEADER;
/// The start of a block that is not written yet.
const STAMPED: [u32; 4] = [STAMP, 0, 0, 0];

/// Where inline data ends that starts, with its first header, at `at`.
#[inline(always)]
pub fn inline_end(at: usize, length: usize) -> usize {
    at + length + ((at % BLOCK_BYTES + length + SHARE - 1) as u32 / SHARE as u32) as usize * INLINE_HEADER
}

/// A ring in which each request has a slot of one or more blocks. A block that a method calls `first` is one that
/// [`Self::slot`] or [`Self::places`] gave: no slot passes the ring's end, so the rest of it follows without wrapping.
#[repr(C)]
pub struct Slots {
    ring: Ring,
    /// A slot's size, with any `IBV_SEND_SIGNALED` for all requests in its low bits. Loads are what limits a post.
    stride_and_flags: u32,
    /// Where the last block of the largest WQE so far is in its slot. None beyond it has ever lost its stamp.
    reach: u32,
    /// How many bytes ahead of a WQE the slot is that is stamped behind it.
    headroom: u32,
    /// The words that are to replace the stamps, by block.
    withheld: heap::Slots<AtomicU32>,
}

/// Calls `visit` with each multiple of a block from `last`, which is one, down to the second.
#[inline(always)]
fn later_blocks(mut last: usize, mut visit: impl FnMut(usize)) {
    // Two to a turn, because a branch that is taken costs more than a visit.
    while last > BLOCK_BYTES {
        visit(last);
        last -= BLOCK_BYTES;
        if last == BLOCK_BYTES {
            break;
        }
        visit(last);
        last = opaque(last) - BLOCK_BYTES;
    }
    // Outside the loop, which a WQE of two blocks so does without.
    if last != 0 {
        visit(BLOCK_BYTES);
    }
}

/// SGEs on their way into a slot. One index serves both sides: an SGE's place in the WQE.
struct Pointers {
    first: Block<64>,
    /// Where the SGEs would start if there were one for each place.
    origin: *const ibv_sge,
    thorough: bool,
    lengths: Lengths,
}

impl Pointers {
    /// To the NIC a length of zero means 2 GiB, and no bytes inline mean none.
    ///
    /// # Safety
    /// There must be an SGE for the place.
    #[inline(always)]
    unsafe fn length(&self, place: usize) -> u32 {
        // SAFETY: the caller's promise.
        match unsafe { (*self.origin.wrapping_byte_add(place)).length } {
            0 if self.thorough => INLINE_DATA,
            length => length,
        }
    }

    /// Leaves all that are not ordinary to the general path.
    #[inline(always)]
    fn check(&self) -> Result<(), Refusal> {
        if self.thorough || self.lengths.are_ordinary() { Ok(()) } else { Err(Refusal::Uncommon) }
    }

    /// Writes a data pointer, with any `stamp` on top of its length.
    ///
    /// # Safety
    /// There must be an SGE for the place, which is inside the slot.
    #[inline(always)]
    unsafe fn write(&mut self, place: usize, stamp: Segment) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe {
            let piece = &*self.origin.wrapping_byte_add(place);
            let mut sge = self.lengths.load(piece);
            if self.thorough && !Ordinary::is(piece.length) {
                check_length(piece)?;
                sge = sge.with_word(2, self.length(place));
            }
            self.first.at::<16>(place).set(0, data_pointer(sge).settled().or(stamp));
        }
        Ok(())
    }
}

impl Slots {
    /// Stamps a new ring. If its requests may be ones that `defer`, it has room for what they withhold.
    pub fn new(ring: Ring, stride: u32, signal_all: bool, defer: bool) -> crate::Result<Self> {
        assert!(stride.is_power_of_two() && (BLOCK_BYTES..=ring.bytes()).contains(&(stride as usize)));
        let blocks = if defer && stride > BLOCK_BYTES as u32 { ring.bytes() / BLOCK_BYTES } else { 0 };
        let mut slots = Self {
            ring,
            stride_and_flags: stride | if signal_all { IBV_SEND_SIGNALED } else { 0 },
            reach: stride - BLOCK_BYTES as u32,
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
        for start in (0..bytes).step_by(self.stride()) {
            self.ring.block::<8>(start).store(0, u64::from(OWNER));
            self.stamp(self.ring.block(start));
        }
        self.reach = 0;
    }

    #[inline(always)]
    fn stride(&self) -> usize {
        self.stride_and_flags as usize & !(BLOCK_BYTES - 1)
    }

    /// What every request has among its three lowest `IBV_SEND_*` bits. Higher bits mean nothing.
    #[inline(always)]
    pub fn flags(&self) -> u32 {
        self.stride_and_flags
    }

    /// What finds the first block of a request's slot, with all that it needs in registers.
    #[inline(always)]
    pub fn places(&self) -> impl Fn(u32) -> Block<64> {
        let (ring, stride) = (self.ring, self.stride());
        move |ordinal| ring.block(ordinal as usize * stride)
    }

    /// The first block of a slot.
    ///
    /// # Safety
    /// The ring must have this slot.
    #[inline(always)]
    pub unsafe fn slot(&self, slot: u32) -> Block<64> {
        // SAFETY: the caller's promise.
        unsafe { self.ring.nth(slot, self.stride()) }
    }

    /// The size of a WQE that is written.
    #[inline(always)]
    pub fn segments(first: Block<64>) -> usize {
        (u32::from(first.load::<u8>(SIZE_BYTE)) & MOST_SEGMENTS) as usize
    }

    /// Starts to fetch the next slot.
    #[inline(always)]
    pub fn prefetch_behind(&self, first: Block<64>) {
        first.prefetch(self.stride_and_flags as usize);
    }

    /// Whether any block has ever lost its stamp.
    #[inline(always)]
    pub fn have_stamps(&self) -> bool {
        self.reach != 0
    }

    #[inline(always)]
    fn stamp(&self, first: Block<64>) {
        // SAFETY: the reach is inside a slot.
        later_blocks(self.reach as usize, |at| unsafe { first.at::<64>(at) }.store(0, STAMP));
    }

    /// Stamps the slot that the NIC can reach once it is past this one.
    #[inline(always)]
    pub fn stamp_ahead_of(&self, first: Block<64>) {
        if self.have_stamps() {
            std::hint::cold_path();
            self.stamp(self.ring.block(self.ring.offset_of(first) + self.headroom as usize).settled());
        }
    }

    /// What finds the withheld word of each block of a slot, by the block's place in that.
    ///
    /// # Safety
    /// It may be given only such places, and only if the queue has room for withheld words.
    #[inline(always)]
    unsafe fn withheld<'a>(&'a self, first: Block<64>) -> impl Fn(usize) -> &'a AtomicU32 {
        let words = self.withheld.all().as_ptr().wrapping_add(self.ring.offset_of(first) / BLOCK_BYTES);
        // SAFETY: the caller's promise.
        move |at| unsafe { &*words.add(at / BLOCK_BYTES) }
    }

    /// Replaces the stamps of a WQE that is written and has a barrier behind it.
    #[inline(always)]
    pub fn replace_stamps(&self, first: Block<64>) {
        let last = (Self::segments(first) * SEGMENT_BYTES - 1) & !(BLOCK_BYTES - 1);
        // SAFETY: the WQE is inside its slot, and was one that defers.
        unsafe {
            let withheld = self.withheld(first);
            later_blocks(last, |at| first.at::<64>(at).store(0, withheld(at).load(Relaxed)));
        }
        barrier::to_device();
    }

    /// Checks that a slot holds a WQE of `bytes`, which are more than a block, and returns where its last block is.
    #[inline(always)]
    fn reserve(&mut self, bytes: usize) -> Result<usize, Refusal> {
        if bytes > MOST_SEGMENTS as usize * SEGMENT_BYTES {
            return Err(Refusal::LargerThanWqe);
        }
        let last = (bytes - 1) & !(BLOCK_BYTES - 1);
        if last > self.reach as usize {
            std::hint::cold_path();
            self.reach = if last < self.stride() { last as u32 } else { return Err(Refusal::LargerThanWqe) };
        }
        // SAFETY: no caller has less than two blocks.
        unsafe { assert_unchecked(last != 0) };
        Ok(last)
    }

    /// Gives each later block of a WQE, which is written but for them, its `first_word`. That is now, or when the
    /// stamps are replaced if the request `defers`. [`Self::reserve`] gave the `last`.
    #[inline(always)]
    fn lead(&self, first: Block<64>, last: usize, defers: bool, mut first_word: impl FnMut(usize) -> u32) {
        // SAFETY: the blocks are reserved, and a queue whose requests may defer has room for what they withhold.
        unsafe {
            if defers {
                let withheld = self.withheld(first);
                return later_blocks(last, |at| withheld(at).store(first_word(at), Relaxed));
            }
            barrier::to_device();
            later_blocks(last, |at| first.at::<64>(at).store(0, first_word(at)));
        }
    }

    /// Writes the only data pointer of a WQE whose header fills a block.
    #[inline(always)]
    pub fn write_in_second_block(
        &mut self,
        first: Block<64>,
        pointer: Segment,
        defers: bool,
    ) -> Result<(), Refusal> {
        let last = self.reserve(BLOCK_BYTES + SEGMENT_BYTES)?;
        // SAFETY: the block is reserved.
        unsafe { first.at::<64>(last) }.set(0, pointer.or(Segment::of(STAMPED)));
        self.lead(first, last, defers, |_| pointer.word(0));
        Ok(())
    }

    /// Writes any number of SGEs but none, behind a header of `at` bytes and at most a block.
    /// Unless it is `thorough`, it takes only ordinary ones.
    #[inline(always)]
    pub fn write_sges(
        &mut self,
        first: Block<64>,
        at: usize,
        pieces: &[ibv_sge],
        (thorough, defers): (bool, bool),
    ) -> Result<(), Refusal> {
        let bytes = at + size_of_val(pieces);
        let mut sges = Pointers {
            first,
            origin: pieces.as_ptr().wrapping_byte_sub(at),
            thorough,
            lengths: Lengths::NONE_SEEN,
        };
        let mut place = at;
        // SAFETY: each place is from `at` up to `bytes`, which are in the first block or reserved.
        unsafe {
            while place < BLOCK_BYTES {
                sges.write(place, Segment::ZERO)?;
                place = opaque(place + SEGMENT_BYTES);
                if place == bytes {
                    return sges.check();
                }
            }
            let (mut block, last) = (BLOCK_BYTES, self.reserve(bytes)?);
            while block != last {
                sges.write(block, Segment::of(STAMPED))?;
                sges.write(block + SEGMENT_BYTES, Segment::ZERO)?;
                sges.write(block + 2 * SEGMENT_BYTES, Segment::ZERO)?;
                sges.write(block + 3 * SEGMENT_BYTES, Segment::ZERO)?;
                block = opaque(block + BLOCK_BYTES);
            }
            sges.write(last, Segment::of(STAMPED))?;
            place = last + SEGMENT_BYTES;
            while place != bytes {
                sges.write(place, Segment::ZERO)?;
                place = opaque(place + SEGMENT_BYTES);
            }
            sges.check()?;
            self.lead(first, last, defers, |place| sges.length(place).to_be());
        }
        Ok(())
    }

    /// The same for inline data, and returns how many segments that takes. It may not cross a block's end, so each
    /// block's share has a header of its own.
    #[inline(always)]
    pub fn write_inline(
        &mut self,
        first: Block<64>,
        at: usize,
        inline: Inline<'_>,
        defers: bool,
    ) -> Result<usize, Refusal> {
        let (length, header) =
            (inline.length() as usize, |share: usize| (INLINE_DATA | share as u32).to_be());
        if let Some(end) = inline.write_in_block(first, at, header(length)) {
            return Ok((end - at) / SEGMENT_BYTES);
        }
        (!inline.is_short()).then_some(()).ok_or(Refusal::Uncommon)?;
        let end = inline_end(at, length);
        let last = self.reserve(end)?;
        // SAFETY: the pieces have `length` bytes, and so end at `end`, which is reserved.
        let block = |place: usize| unsafe { first.at::<64>(place) };
        // The padding goes first, and a header or the data on top of it.
        let padded = (end - 1) & (BLOCK_BYTES - SEGMENT_BYTES);
        block(last).set(padded, if padded == 0 { Segment::of(STAMPED) } else { Segment::ZERO });
        if at < BLOCK_BYTES {
            first.store(at, header(SHARE - at));
        }
        let (mut place, mut within) = (at & BLOCK_BYTES, at % BLOCK_BYTES + INLINE_HEADER);
        inline.each(
            #[inline(always)]
            |piece| {
                block(place).write_bytes(within, piece);
                let Some(mut rest) = piece.get(BLOCK_BYTES - within..).filter(|rest| !rest.is_empty()) else {
                    within += piece.len();
                    return;
                };
                place += BLOCK_BYTES;
                while rest.len() > SHARE {
                    block(place).write_bytes(INLINE_HEADER, &rest[..SHARE]);
                    (place, rest) = (opaque(place + BLOCK_BYTES), &rest[SHARE..]);
                }
                block(place).write_bytes(INLINE_HEADER, rest);
                within = INLINE_HEADER + rest.len();
            },
        );
        let mut word = header(end - last - INLINE_HEADER);
        self.lead(first, last, defers, |_| std::mem::replace(&mut word, header(SHARE)));
        Ok((end - at).div_ceil(SEGMENT_BYTES))
    }
}
