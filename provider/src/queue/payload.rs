//! The data of a send request.

use std::slice;

use ferroce_verbs_abi::ibv_sge;

use super::{Posting, Refusal};
use crate::hw::{Block, Ring, Row, Segment, opaque};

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
pub struct Ordinary<'a> {
    sge: &'a ibv_sge,
    bytes: Segment,
    length: u32,
}

impl<'a> Ordinary<'a> {
    /// Whether an SGE of this length is such.
    #[inline(always)]
    pub fn is(length: u32) -> bool {
        length as i32 > 0
    }

    /// The SGE, if it is such. Each of its fields is loaded once.
    #[inline(always)]
    pub fn new(sge: &'a ibv_sge, posting: Posting) -> Option<Self> {
        let bytes = posting.load(sge);
        let length = if posting == Posting::Revocable { sge.length } else { bytes.word(2) };
        Self::is(length).then_some(Self { sge, bytes, length })
    }

    /// The SGE.
    #[inline(always)]
    pub fn sge(self) -> &'a ibv_sge {
        self.sge
    }

    /// The same in a vector.
    #[inline(always)]
    pub fn bytes(self) -> Segment {
        self.bytes
    }

    /// Its length.
    #[inline(always)]
    pub fn length(self) -> u32 {
        self.length
    }
}

/// Bytes of the program's, in pieces.
#[derive(Clone, Copy)]
pub struct Inline<'a> {
    pieces: &'a [ibv_sge],
    length: u32,
    /// Wherever an encoder is inlined, it is a constant whether there is just one piece at this address, in place of those.
    only: Option<u64>,
    /// Likewise: the path takes only data that fits the first block of its WQE, and so needs few registers.
    is_short: bool,
}

impl<'a> Inline<'a> {
    /// Refuses more than `limit` bytes.
    ///
    /// # Safety
    /// Each piece must be readable memory.
    #[inline(always)]
    pub unsafe fn new(pieces: &'a [ibv_sge], limit: u32) -> Result<Self, Refusal> {
        match Payload::Gather(pieces).bytes() {
            length if length <= limit.into() => {
                Ok(Self { pieces, length: length as u32, only: None, is_short: false })
            }
            _ => Err(Refusal::InlineTooLong),
        }
    }

    /// # Safety
    /// Each piece must be readable memory, and `length` their sum.
    #[inline(always)]
    pub unsafe fn summed(pieces: &'a [ibv_sge], length: u32) -> Self {
        Self { pieces, length, only: None, is_short: false }
    }

    /// One piece, unless it is empty or longer than `limit`.
    ///
    /// # Safety
    /// It must be readable memory, unless its request is refused.
    #[inline(always)]
    pub unsafe fn single(address: u64, length: usize, limit: u32) -> Option<Self> {
        (length.wrapping_sub(1) < limit as usize).then(|| {
            // SAFETY: the length is from 1 to `limit`.
            unsafe {
                std::hint::assert_unchecked(length as u32 != 0);
                std::hint::assert_unchecked(length <= u32::MAX as usize);
            }
            Self { pieces: &[], length: length as u32, only: Some(address), is_short: false }
        })
    }

    /// The same for a path on which an encoder refuses data beyond the first block as [`Refusal::Uncommon`].
    ///
    /// # Safety
    /// As for [`Self::single`].
    #[inline(always)]
    pub unsafe fn short_single(address: u64, length: usize, limit: u32) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::single(address, length, limit) }.map(|inline| Self { is_short: true, ..inline })
    }

    /// Two pieces on such a path, unless one is empty or they are longer than `limit`.
    ///
    /// # Safety
    /// As for [`Self::single`].
    #[inline(always)]
    pub unsafe fn short_pair(pieces: &'a [ibv_sge; 2], limit: u32) -> Option<Self> {
        let [first, second] = pieces.each_ref().map(|piece| piece.length as usize);
        if first == 0 || second == 0 || first + second > limit as usize {
            return None;
        }
        Some(Self { pieces, length: (first + second) as u32, only: None, is_short: true })
    }

    /// Whether it is on such a path.
    #[inline(always)]
    pub fn is_short(self) -> bool {
        self.is_short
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
            let mut offset = ring.offset_of(block) + first;
            self.each(|piece| {
                ring.write_bytes(offset, piece);
                offset += piece.len();
            });
            ring.write_bytes(offset, &[0; 16][..offset.wrapping_neg() % size_of::<Segment>()]);
            return Ok(());
        }
        let row =
            ring.row(block, self.padded_end(first)).filter(|_| self.length != 0).ok_or(Refusal::Uncommon)?;
        // SAFETY: the row was made for the data.
        unsafe { self.fill(row, at, header) };
        Ok(())
    }

    /// The same within a block, unless it would pass the end of that. Returns where it ends.
    #[inline(always)]
    pub fn write_in_block(self, block: Block<64>, at: usize, header: u32) -> Option<usize> {
        let first = at + size_of_val(&header);
        (first + self.length as usize <= 64).then_some(())?;
        let end = self.padded_end(first);
        // SAFETY: the row ends within the block, where the data does.
        unsafe { self.fill(block.row(end), at, Some(header)) };
        Some(end)
    }

    /// Writes it into the second half of a block, whose last segment is zero, if it fits. Returns how many pieces it has.
    #[inline(always)]
    pub fn write_in_half(self, block: Block<64>) -> Option<u8> {
        (self.length <= 32).then_some(())?;
        // SAFETY: the data ends within the block.
        unsafe {
            block.set(32, Segment::ZERO);
            let (mut filler, mut count) = (block.row(64).filler_as_it_is(32), 0);
            self.each(
                #[inline(always)]
                |piece| {
                    filler.push_short(piece, self.only.is_some());
                    count += 1;
                },
            );
            Some(count)
        }
    }

    /// # Safety
    /// The row must end with the segment that the data does.
    #[inline(always)]
    unsafe fn fill(self, row: Row, at: usize, header: Option<u32>) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut filler = row.filler(at, header);
            self.each(
                #[inline(always)]
                |piece| {
                    if self.is_short {
                        filler.push_short(piece, self.only.is_some())
                    } else {
                        filler.push(piece)
                    }
                },
            );
        }
    }

    /// Gives `take` the pieces that are not empty.
    #[inline(always)]
    pub fn each(self, mut take: impl FnMut(&'a [u8])) {
        if let Some(address) = self.only {
            // SAFETY: `single` was promised that it is readable.
            return take(unsafe { slice::from_raw_parts(address as *const u8, self.length as usize) });
        }
        // SAFETY: the pieces were promised to be readable.
        let bytes = |piece: &ibv_sge| unsafe {
            slice::from_raw_parts(piece.addr as *const u8, piece.length as usize)
        };
        if let (true, [first, second]) = (self.is_short, self.pieces) {
            take(bytes(first));
            return take(bytes(second));
        }
        for piece in self.pieces {
            // An empty one may be at null.
            if piece.length == 0 {
                std::hint::cold_path();
                continue;
            }
            take(bytes(piece));
        }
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
            Self::Single(piece) => piece.length.into(),
            Self::Inline(inline) => inline.length.into(),
        }
    }

    /// Whether it is what an atomic takes.
    #[inline(always)]
    pub fn is_operand(self) -> bool {
        matches!(self, Self::Single(Ordinary { length: 8, .. }) | Self::Gather([ibv_sge { length: 8, .. }]))
    }
}
