//! Parts of a ring that do not wrap, so that one check serves all their stores.

use std::ptr::NonNull;

use ferroce_verbs_abi::ibv_sge;

use super::copy::{copy, copy_short};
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
    /// Their count less one, and above that their size: one load.
    shape: u64,
}

// SAFETY: as for the ring that they are.
unsafe impl Send for Rows {}

impl Rows {
    /// # Safety
    /// They must be ring memory, `count` a power of two, and `stride` whole segments.
    pub(super) unsafe fn new(first: NonNull<u8>, count: u32, stride: u32) -> Self {
        Self { first, shape: u64::from(stride) << 32 | u64::from(count - 1) }
    }

    /// The row at `index`, modulo their count.
    #[inline(always)]
    pub fn at(&self, index: u32) -> Row {
        // SAFETY: the mask keeps it among the rows.
        unsafe { self.at_unchecked(index & self.shape as u32) }
    }

    /// # Safety
    /// `index` must be below their count.
    #[inline(always)]
    pub unsafe fn at_unchecked(&self, index: u32) -> Row {
        let stride = (self.shape >> 32) as usize;
        // SAFETY: the caller's promise.
        unsafe { Row::new(self.first.add(index as usize * stride), stride) }
    }
}

/// Rows with a copy of each. Where none is needed that is the row itself: a second store costs less than a branch.
#[derive(Clone, Copy)]
pub struct MirroredRows {
    rows: Rows,
    distance: usize,
}

impl MirroredRows {
    /// The `copies` have the shape of the `rows`, and are in the same mapping.
    pub fn new(rows: Rows, copies: Rows) -> Self {
        assert!(rows.shape == copies.shape);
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

    /// Stores its first four bytes, but not in any mirror.
    #[inline(always)]
    pub fn set_first_word(self, word: u32) {
        // SAFETY: it has a segment.
        unsafe { self.start.cast::<u32>().write_volatile(word) }
    }

    /// Stores SGEs from `at` on, with their bytes in this `order`, and returns where they end. It does not start unless
    /// there are some and all fit. Nor is it a success unless [`Lengths::are_ordinary`].
    #[inline(always)]
    pub fn set_sges(self, at: usize, pieces: &[ibv_sge], order: [u8; 16]) -> Option<usize> {
        self.add_sges(at, pieces, order, &mut { Lengths::NONE_SEEN })
    }

    /// The same behind SGEs that had these `lengths`.
    #[inline(always)]
    pub fn add_sges(
        self,
        at: usize,
        pieces: &[ibv_sge],
        order: [u8; 16],
        lengths: &mut Lengths,
    ) -> Option<usize> {
        let end = at + size_of_val(pieces);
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

    /// Starts to fill the row from `at` on, with any `header`. What is then left of its last segment is zero.
    ///
    /// # Safety
    /// The header must be inside the row.
    #[inline(always)]
    pub unsafe fn filler(self, at: usize, header: Option<u32>) -> Filler {
        // SAFETY: the caller's promise, and the row has a segment.
        unsafe {
            self.store(self.bytes - SEGMENT, Segment::ZERO);
            let start = self.start.add(at);
            header.inspect(|&word| start.cast::<u32>().write_volatile(word));
            Filler(start.add(header.map_or(0, |word| size_of_val(&word))))
        }
    }

    /// The same with no header, for a row that is zero already.
    ///
    /// # Safety
    /// `at` must be inside the row.
    #[inline(always)]
    pub unsafe fn filler_as_it_is(self, at: usize) -> Filler {
        // SAFETY: the caller's promise.
        Filler(unsafe { self.start.add(at) })
    }
}

/// Where the next bytes go in a row.
pub struct Filler(NonNull<u8>);

impl Filler {
    /// # Safety
    /// The row must have room for them.
    #[inline(always)]
    pub unsafe fn push(&mut self, bytes: &[u8]) {
        // SAFETY: the caller's promise. No slice refers to a row.
        unsafe {
            copy(bytes.as_ptr(), self.0.as_ptr(), bytes.len());
            self.0 = self.0.add(bytes.len());
        }
    }

    /// # Safety
    /// Likewise, and there must be from 1 to 48. If they are said to be the `only` ones, there must be no others.
    #[inline(always)]
    pub unsafe fn push_short(&mut self, bytes: &[u8], only: bool) {
        // SAFETY: as above. The first bytes start a word, and have zeros behind them.
        unsafe {
            copy_short(bytes.as_ptr(), self.0.as_ptr(), bytes.len(), only);
            self.0 = self.0.add(bytes.len());
        }
    }
}
