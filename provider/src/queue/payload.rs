//! The data of a send request.

use std::slice;

use ferroce_verbs_abi::ibv_sge;

use super::Refusal;
use crate::hw::{Block, Ring, Segment, opaque};

/// A request's data. It is within the queue's [`super::SendLimits`].
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// Registered memory. Some of the pieces may be empty.
    Gather(&'a [ibv_sge]),
    /// The commonest case of that: one piece, of an ordinary length.
    Single(Ordinary<'a>),
    /// Bytes to copy into the WQE.
    Inline(Inline<'a>),
}

/// An SGE that is not empty, and shorter than 2 GiB.
#[derive(Clone, Copy)]
pub struct Ordinary<'a>(&'a ibv_sge);

impl<'a> Ordinary<'a> {
    /// The SGE, if it is such.
    #[inline(always)]
    pub fn new(sge: &'a ibv_sge) -> Option<Self> {
        (sge.length as i32 > 0).then_some(Self(sge))
    }

    /// The SGE.
    #[inline(always)]
    pub fn sge(self) -> &'a ibv_sge {
        self.0
    }
}

/// Bytes of the program's, in pieces.
#[derive(Clone, Copy)]
pub struct Inline<'a> {
    pieces: &'a [ibv_sge],
    length: u32,
    /// A constant: some of the pieces may be empty, and their addresses null.
    has_gaps: bool,
}

impl<'a> Inline<'a> {
    /// Refuses more than `limit` bytes.
    ///
    /// # Safety
    /// Each piece must be readable memory.
    #[inline(always)]
    pub unsafe fn new(pieces: &'a [ibv_sge], limit: u32) -> Result<Self, Refusal> {
        match Payload::Gather(pieces).bytes() {
            length if length <= limit.into() => Ok(Self { pieces, length: length as u32, has_gaps: true }),
            _ => Err(Refusal::InlineTooLong),
        }
    }

    /// # Safety
    /// Each piece must be readable memory, and `length` their sum.
    #[inline(always)]
    pub unsafe fn summed(pieces: &'a [ibv_sge], length: u32) -> Self {
        Self { pieces, length, has_gaps: true }
    }

    /// One piece, unless it is empty or longer than `limit`.
    ///
    /// # Safety
    /// It must be readable memory.
    #[inline(always)]
    pub unsafe fn single(piece: &'a ibv_sge, limit: u32) -> Option<Self> {
        (piece.length.wrapping_sub(1) < limit).then(|| {
            // SAFETY: no `limit` is above the largest number, and what is readable is not at null.
            unsafe { std::hint::assert_unchecked(piece.length != 0 && piece.addr != 0) };
            Self { pieces: slice::from_ref(piece), length: piece.length, has_gaps: false }
        })
    }

    /// The sum of the pieces.
    #[inline(always)]
    pub fn length(self) -> u32 {
        self.length
    }

    /// Where it ends in a WQE that has it at `at`, with the zeros that fill its last segment.
    #[inline(always)]
    pub fn padded_end(self, at: usize) -> usize {
        (at + self.length as usize + (size_of::<Segment>() - 1)) & !(size_of::<Segment>() - 1)
    }

    /// Writes it `at` bytes behind a block of a ring, after any `header` and before those zeros. It is not empty.
    /// Unless it `may_wrap`, which takes calls, it does not start if it would pass the ring's end.
    #[inline(always)]
    pub fn write<const N: usize>(
        self,
        (ring, block, at): (Ring, Block<N>, usize),
        header: Option<u32>,
        may_wrap: bool,
    ) -> Result<(), Refusal> {
        let first = at + header.map_or(0, |word| size_of_val(&word));
        if may_wrap {
            header.inspect(|&word| ring.block::<16>(ring.offset_of(block) + at).store(0, word));
            ring.write_padded(ring.offset_of(block) + first, self.pieces());
            return Ok(());
        }
        let row =
            ring.row(block, self.padded_end(first)).filter(|_| self.length != 0).ok_or(Refusal::Uncommon)?;
        // SAFETY: the pieces have the length that the row was made for.
        unsafe { row.fill(at, header, self.pieces()) };
        Ok(())
    }

    /// The pieces, some of which may be empty.
    #[inline(always)]
    pub fn pieces(self) -> impl Iterator<Item = &'a [u8]> {
        self.pieces.iter().map(move |piece| {
            let start = if self.has_gaps && piece.length == 0 {
                std::ptr::dangling()
            } else {
                piece.addr as *const u8
            };
            // SAFETY: `new` was promised that the pieces are readable.
            unsafe { slice::from_raw_parts(start, piece.length as usize) }
        })
    }
}

impl Payload<'_> {
    /// The length of the data. The sum cannot wrap.
    #[inline(always)]
    pub fn bytes(self) -> u64 {
        match self {
            Self::Gather(pieces) => {
                pieces.iter().fold(0, |sum, piece| opaque(sum + piece.length as usize)) as u64
            }
            Self::Single(piece) => piece.0.length.into(),
            Self::Inline(inline) => inline.length.into(),
        }
    }

    /// Whether it is what an atomic takes.
    #[inline(always)]
    pub fn is_operand(self) -> bool {
        matches!(
            self,
            Self::Single(Ordinary(ibv_sge { length: 8, .. })) | Self::Gather([ibv_sge { length: 8, .. }])
        )
    }
}
