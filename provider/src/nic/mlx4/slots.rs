//! The slots of a send ring, and the stamps that keep the NIC from WQEBBs that are not written yet.
//!
//! The NIC reads the ring ahead of the doorbell, WQEBB by WQEBB and in any order. It runs a WQE whose owner bit is that
//! of the lap, unless a later WQEBB of it starts with the stamp. So the first word of each WQEBB is written after the
//! rest, and the owner bit after those.

use std::hint::cold_path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;

use crate::ffi::Sge;
use crate::hw::{Ring, Segment, SharedArray, Wqebb, barrier, heap};
use crate::nic::Sges;
use crate::nic::connectx::{
    INLINE_HEADER, SEGMENT, SIZE_BYTE, WQEBB, check_length, data_pointer, inline_header,
};
use crate::{Refusal, Result};

/// The most inline data that a WQEBB has. Each one's share has a header of its own.
const SHARE: u32 = WQEBB - INLINE_HEADER;
/// The start of a WQEBB that is not written yet.
const STAMPED: [u32; 4] = [STAMP, 0, 0, 0];

/// Where inline data ends that starts, with its first header, at `at`.
#[inline(always)]
pub fn inline_end(at: u32, length: u32) -> u32 {
    at + length + (at % WQEBB + length).div_ceil(SHARE) * INLINE_HEADER
}

/// Visits the place of each WQEBB behind the first in a WQE of `bytes`, the last first.
#[inline(always)]
fn later_wqebbs(mut bytes: u32, mut visit: impl FnMut(u32)) {
    while bytes > WQEBB {
        bytes = (bytes - 1) & !(WQEBB - 1);
        visit(bytes);
    }
}

/// A ring in which each request has a slot of one or more WQEBBs. Slots are named by the producer index.
#[repr(C)]
pub struct Slots {
    stride: u32,
    count: u32,
    /// The size of the largest WQE so far, or zero if none had a second WQEBB. Nothing beyond it has lost its stamp.
    reach: u32,
    /// How many slots ahead of a WQE the NIC cannot read before it is past that WQE.
    headroom: u32,
    /// By WQEBB, the words that are to replace the stamps. A batch of `ibv_wr_*` may be given up, so a QP that has those
    /// withholds them until the doorbell.
    withheld: Option<Box<SharedArray<AtomicU32>>>,
    pub ring: Ring,
}

impl Slots {
    /// Stamps a new ring.
    pub fn new(ring: Ring, count: u32, stride: u32, is_extended: bool) -> Result<Self> {
        let table = || SharedArray::on_heap(count * (stride / WQEBB)).and_then(heap::boxed);
        let withheld = (is_extended && stride > WQEBB).then(table).transpose()?;
        let mut slots = Self { stride, count, reach: stride, headroom: headroom(stride), withheld, ring };
        slots.reset();
        Ok(slots)
    }

    /// The first lap is even, so a slot that looks written on an odd one is not the NIC's.
    pub fn reset(&mut self) {
        for index in 0..self.count {
            self.first_wqebb(index).store(0, u64::from(OWNER));
            self.stamp(index);
        }
        self.reach = 0;
    }

    #[inline(always)]
    pub fn offset(&self, index: u32) -> u32 {
        index.wrapping_mul(self.stride)
    }

    #[inline(always)]
    pub fn first_wqebb(&self, index: u32) -> Wqebb<'_> {
        self.ring.entry(self.offset(index)).in_register()
    }

    /// The first byte of a WQE that is not the NIC's yet: it has the owner bit of the lap before.
    #[inline(always)]
    pub fn withheld_owner(&self, index: u32) -> u8 {
        if index & self.count == 0 { OWNER } else { 0 }
    }

    #[inline(always)]
    fn stamp(&self, index: u32) {
        let start = self.offset(index);
        later_wqebbs(
            self.reach,
            #[inline(always)]
            |at| self.ring.entry::<4>(start + at).store(0, STAMP),
        );
    }

    /// Stamps the slot that the NIC can reach once it is past this one.
    #[inline(always)]
    pub fn stamp_ahead_of(&self, index: u32) {
        self.stamp(index.wrapping_add(self.headroom));
    }

    /// Whether any WQE has had a second WQEBB. Until then all stamps are in place.
    #[inline(always)]
    pub fn has_long_wqes(&self) -> bool {
        self.reach != 0
    }

    /// For the WQEs from `index` up to `end`, which are written but not the NIC's yet: stamps the free slots ahead of all but
    /// the last, and replaces their own stamps if that was withheld.
    #[inline(always)]
    pub fn stamp_before_ringing(&self, mut index: u32, end: u32) {
        for back in 2..end.wrapping_sub(index).min(self.headroom) + 1 {
            self.stamp_ahead_of(end.wrapping_sub(back));
        }
        let Some(withheld) = &self.withheld else { return };
        barrier::to_device();
        while index != end {
            let (start, segments) = (self.offset(index), self.first_wqebb(index).load::<u8>(SIZE_BYTE));
            later_wqebbs(
                (u32::from(segments) & MOST_SEGMENTS) * SEGMENT,
                #[inline(always)]
                |at| {
                    self.ring.entry::<4>(start + at).store(0, withheld.at((start + at) / WQEBB).load(Relaxed))
                },
            );
            index = index.wrapping_add(1);
        }
    }

    /// Makes the WQEs from `first` up to `end`, at least one, the NIC's.
    #[inline(always)]
    pub fn turn_owner_bits(&self, first: u32, end: u32) {
        let (stride, mut offset, mut left) = (self.stride, self.offset(first), end.wrapping_sub(first));
        loop {
            let word = self.ring.entry::<64>(offset).in_register();
            word.store(0, word.load::<u32>(0) ^ u32::from(OWNER));
            (offset, left) = (offset.wrapping_add(stride), left - 1);
            if left == 0 {
                break;
            }
        }
    }

    /// Checks that a slot holds a WQE of `bytes`.
    #[inline(always)]
    fn reserve(&mut self, bytes: u32) -> Result<(), Refusal> {
        if bytes > WQEBB && bytes > self.reach {
            cold_path();
            if bytes > self.stride.min(MOST_SEGMENTS * SEGMENT) {
                return Err(Refusal::LargerThanWqe);
            }
            self.reach = bytes;
        }
        Ok(())
    }

    /// Gives the WQEBB at `offset`, which is a WQE's second or later and otherwise written, its first word.
    #[inline(always)]
    fn set_first_word(&self, offset: u32, wqebb: Wqebb<'_>, word: u32) {
        if let Some(withheld) = &self.withheld {
            return withheld.at(offset / WQEBB).store(word, Relaxed);
        }
        barrier::to_device();
        wqebb.store(0, word);
    }

    /// Writes data pointers behind a `header` of at most a WQEBB.
    #[inline(always)]
    pub fn write_sges(&mut self, index: u32, header: u32, mut sges: impl Sges) -> Result<(), Refusal> {
        self.reserve(header + sges.len() as u32 * SEGMENT)?;
        let mut offset = self.offset(index);
        fill(self.first_wqebb(index), header, &mut sges)?;
        while let Some(sge) = sges.next() {
            offset += WQEBB;
            let (wqebb, first) = (self.ring.entry(offset).in_register(), pointer(sge)?);
            wqebb.set(0, first.or(Segment::of(STAMPED)));
            fill(wqebb, SEGMENT, &mut sges)?;
            self.set_first_word(offset, wqebb, first.word(0));
        }
        Ok(())
    }

    /// Writes inline data that passes the first WQEBB, and returns how many segments it takes.
    #[inline(always)]
    pub fn write_inline<'a>(
        &mut self,
        index: u32,
        header: u32,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<u32, Refusal> {
        let (start, end) = (self.offset(index), inline_end(header, length));
        self.reserve(end)?;
        // The padding goes first, and a header or the data on top of it.
        let padding = if (end - 1) % WQEBB < SEGMENT { Segment::of(STAMPED) } else { Segment::ZERO };
        self.ring.entry::<16>(start + (end - 1)).set(0, padding);
        if header < WQEBB {
            self.ring.entry::<4>(start + header).store(0, inline_header(SHARE - header));
        }
        // The WQEBB that is being filled, and the place in it.
        let (mut offset, mut at) = (start + (header & WQEBB), (header % WQEBB + INLINE_HEADER) as usize);
        for mut piece in pieces {
            if let Some((share, rest)) = piece.split_at_checked(BLOCK_BYTES - at)
                && !rest.is_empty()
            {
                self.ring.entry::<64>(offset).write_bytes(at, share);
                if offset != start {
                    self.set_first_word(offset, self.ring.entry(offset), inline_header(SHARE));
                }
                (offset, at, piece) = (offset + WQEBB, INLINE_HEADER as usize, rest);
                while let Some((share, rest @ [_, ..])) = piece.split_first_chunk::<{ SHARE as usize }>() {
                    let wqebb = self.ring.entry(offset).in_register();
                    wqebb.write_bytes(at, share);
                    self.set_first_word(offset, wqebb, inline_header(SHARE));
                    (offset, piece) = (offset + WQEBB, rest);
                }
            }
            self.ring.entry::<64>(offset).write_bytes(at, piece);
            at += piece.len();
        }
        self.set_first_word(offset, self.ring.entry(offset), inline_header(at as u32 - INLINE_HEADER));
        Ok((end - header).div_ceil(SEGMENT))
    }
}

/// Writes data pointers into a WQEBB, from `at` on until it is full or there are no more.
#[inline(always)]
fn fill(wqebb: Wqebb<'_>, mut at: u32, sges: &mut impl Sges) -> Result<(), Refusal> {
    while at < WQEBB
        && let Some(sge) = sges.next()
    {
        wqebb.set(at as usize, pointer(sge)?);
        at += SEGMENT;
    }
    Ok(())
}

/// To the NIC a length of zero means 2 GiB, so an empty SGE becomes no bytes inline.
#[inline(always)]
fn pointer(sge: Sge) -> Result<Segment, Refusal> {
    if sge.is_ordinary() {
        return Ok(data_pointer(sge));
    }
    cold_path();
    check_length(sge)?;
    Ok(data_pointer(sge.with_length(INLINE_DATA)))
}
