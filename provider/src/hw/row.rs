//! Parts of a ring that do not wrap, so that one check serves all their stores.

use std::ptr::NonNull;

use ferroce_verbs_abi::ibv_sge;

use super::ring::copy;
use super::{Lengths, Segment, opaque};

const SEGMENT: usize = size_of::<Segment>();

/// One or more segments in a row.
#[derive(Clone, Copy)]
pub struct Row {
    start: NonNull<u8>,
    bytes: usize,
    /// Whether its segments are also stored so many bytes further on: a constant wherever that is inlined.
    mirror: Option<usize>,
}

/// A ring of rows of one size.
#[derive(Clone, Copy)]
pub struct Rows {
    first: NonNull<u8>,
    mask: u32,
    stride: u32,
}

// SAFETY: as for the ring that they are.
unsafe impl Send for Rows {}

impl Rows {
    /// # Safety
    /// They must be ring memory, `count` a power of two, and `stride` whole segments.
    pub(super) unsafe fn new(first: NonNull<u8>, count: u32, stride: u32) -> Self {
        Self { first, mask: count - 1, stride }
    }

    /// The row at `index`, modulo their count.
    #[inline(always)]
    pub fn at(&self, index: u32) -> Row {
        // SAFETY: the mask keeps it among the rows.
        unsafe { self.at_unchecked(index & self.mask) }
    }

    /// # Safety
    /// `index` must be below their count.
    #[inline(always)]
    pub unsafe fn at_unchecked(&self, index: u32) -> Row {
        // SAFETY: the caller's promise.
        unsafe { Row::new(self.first.add(index as usize * self.stride as usize), self.stride as usize) }
    }
}

/// Rows with a copy of each. Where none is needed that is the row itself: a second store costs less than a branch.
pub struct MirroredRows {
    rows: Rows,
    distance: usize,
}

impl MirroredRows {
    /// The `copies` have the shape of the `rows`, and are in the same mapping.
    pub fn new(rows: Rows, copies: Rows) -> Self {
        assert!((rows.mask, rows.stride) == (copies.mask, copies.stride));
        Self { rows, distance: copies.first.addr().get().wrapping_sub(rows.first.addr().get()) }
    }

    /// The row at `index`, modulo their count.
    #[inline(always)]
    pub fn at(&self, index: u32) -> Row {
        Row { mirror: Some(self.distance), ..self.rows.at(index) }
    }
}

impl Row {
    /// # Safety
    /// The bytes must be ring memory, and whole segments.
    #[inline(always)]
    pub(super) unsafe fn new(start: NonNull<u8>, bytes: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { std::hint::assert_unchecked(bytes >= SEGMENT) };
        Self { start, bytes, mirror: None }
    }

    /// # Safety
    /// `at` must be the place of one of its segments.
    #[inline(always)]
    unsafe fn store(self, at: usize, segment: Segment) {
        // SAFETY: the caller's promise, and a mirror has the same size.
        unsafe {
            self.start.add(at).cast::<Segment>().write_volatile(segment);
            if let Some(distance) = self.mirror {
                self.start.as_ptr().wrapping_add(distance).add(at).cast::<Segment>().write_volatile(segment);
            }
        }
    }

    /// Whether it has not ended at `at`.
    #[inline(always)]
    pub fn has(self, at: usize) -> bool {
        at < self.bytes
    }

    /// Stores a segment at `at`, unless the row has ended there.
    #[inline(always)]
    pub fn set(self, at: usize, segment: Segment) -> Option<()> {
        debug_assert!(at.is_multiple_of(SEGMENT));
        if !self.has(at) {
            return None;
        }
        // SAFETY: the segment is inside the row.
        unsafe { self.store(at, segment) };
        Some(())
    }

    /// Stores SGEs from `at` on, with their bytes in this `order`, and returns where they end. It does not start unless
    /// there are some and all fit. Nor is it a success unless [`Lengths::are_ordinary`].
    #[inline(always)]
    pub fn set_sges(self, at: usize, pieces: &[ibv_sge], order: [u8; 16]) -> Option<usize> {
        let (end, mut lengths) = (at + size_of_val(pieces), Lengths::NONE_SEEN);
        (!pieces.is_empty() && end <= self.bytes).then_some(())?;
        // One index serves both sides.
        let (mut place, origin) = (at, pieces.as_ptr().wrapping_byte_sub(at));
        loop {
            // Two to a turn, because a branch that is taken costs as much as an SGE.
            for _ in 0..2 {
                // SAFETY: the place is that of an SGE, and of a segment of the row.
                unsafe { self.store(place, lengths.load(&*origin.wrapping_byte_add(place)).pick(order)) };
                place = opaque(place + SEGMENT);
                if place == end {
                    return lengths.are_ordinary().then_some(end);
                }
            }
        }
    }

    /// Fills the row from `at` on with any `header`, with `pieces`, and with zeros, of which there are fewer than a segment.
    ///
    /// # Safety
    /// That must be so.
    #[inline(always)]
    pub unsafe fn fill<'a>(self, at: usize, header: Option<u32>, pieces: impl Iterator<Item = &'a [u8]>) {
        // SAFETY: all of it is inside the row, to which no slice refers.
        unsafe {
            self.store(self.bytes - SEGMENT, Segment::ZERO);
            let mut to = self.start.add(at);
            if let Some(word) = header {
                to.cast::<u32>().write_volatile(word);
                to = to.add(size_of_val(&word));
            }
            for piece in pieces {
                copy(piece.as_ptr(), to.as_ptr(), piece.len());
                to = to.add(piece.len());
            }
        }
    }
}
