//! The data of a send WQE, other than a single SGE.

use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::ibv_sge;

use super::{SGE_ORDER, sge};
use crate::hw::{Block, Lengths, Ring, Segment, by_now, opaque};
use crate::nic::Closing;
use crate::queue::{Inline, Refusal, Transport, expect};

/// Where both kinds of WQE have the fields that describe their data.
pub const LENGTH: usize = offset_of!(ConnectedWqe, length);
pub const SGES_AND_NUMBER: usize = offset_of!(ConnectedWqe, sges_srq);
const SGE_COUNT: usize = SGES_AND_NUMBER + 3;
pub const FIRST_EXTENDED: usize = offset_of!(ConnectedWqe, first_extended);
pub const SOURCE_PORT: usize = offset_of!(DatagramWqe, source_port);

/// What a send queue has for data that its WQEs cannot hold. Each part is loaded only where it is needed.
#[derive(Clone, Copy)]
pub struct Overflow<'a> {
    /// The extended SGE ring.
    pub extended: &'a Ring,
    /// Inline data must fit one packet.
    pub mtu: &'a u32,
}

impl Overflow<'_> {
    /// Writes the SGEs that are not empty: up to `in_wqe` of them into `wqe`, and the others from `first` on.
    /// Returns how many entries of the extended SGE ring they take.
    #[inline(always)]
    pub fn write_sges(
        self,
        wqe: Block<64>,
        in_wqe: usize,
        first: u32,
        pieces: &[ibv_sge],
    ) -> Result<u32, Refusal> {
        let (mut length, mut near, places, mut pieces) =
            (0, 0, in_wqe.min(pieces.len().max(1)), pieces.iter());
        // An atomic has its operands in the second place. Otherwise a common path may have left an SGE there.
        for place in 0..places {
            let sge = next_sge(&mut pieces, &mut length);
            wqe.set(32 + place * SGE_BYTES as usize, sge.unwrap_or(Segment::ZERO));
            near += u32::from(sge.is_some());
        }
        let (ring, start) = (*self.extended, first as usize * SGE_BYTES as usize);
        let mut at = start;
        while let Some(sge) = next_sge(&mut pieces, &mut length) {
            ring.block::<16>(at).set(0, sge);
            at = opaque(at + SGE_BYTES as usize);
        }
        let far = (at - start) as u32 / SGE_BYTES;
        wqe.store(LENGTH, u32::try_from(length).map_err(|_| Refusal::MessageTooLong)?);
        wqe.store(SGE_COUNT, (near + far) as u8);
        Ok(far)
    }

    /// The same for SGEs that are all ordinary, if they do not pass the end of that ring.
    #[inline(always)]
    pub fn write_common_sges(
        self,
        wqe: Block<64>,
        in_wqe: usize,
        first: u32,
        pieces: &[ibv_sge],
    ) -> Option<u32> {
        let ((near, far), mut lengths) = (pieces.split_at(in_wqe.min(pieces.len())), Lengths::NONE_SEEN);
        if in_wqe != 0 && near.is_empty() {
            wqe.set(32, Segment::ZERO);
        }
        for (index, piece) in near.iter().enumerate() {
            wqe.set(32 + index * SGE_BYTES as usize, sge(lengths.load(piece)));
        }
        if !far.is_empty() {
            let ring = *self.extended;
            let row = ring.row(ring.block::<16>(first as usize * SGE_BYTES as usize), size_of_val(far))?;
            row.add_sges(0, far, SGE_ORDER, &mut lengths)?;
        }
        expect(lengths.are_ordinary())?;
        let length = by_now(lengths.sum() as usize) as u64;
        expect(length <= u32::MAX.into())?;
        // One store, from which a direct WQE's load can take it.
        let count = Segment::new(
            length << (8 * LENGTH),
            (pieces.len() as u64).wrapping_sub(1) << (8 * (SGE_COUNT - 8)),
        );
        wqe.set(0, wqe.window(0).plus(count));
        Some(far.len() as u32)
    }

    /// Writes inline data, and returns how many entries of the extended SGE ring it takes.
    #[inline(always)]
    pub fn write_inline(
        self,
        request: &Closing<Block<64>>,
        first: u32,
        inline: Inline<'_>,
    ) -> Result<u32, Refusal> {
        let (wqe, is_datagram, length) =
            (request.draft, request.transport == Transport::Datagram, inline.length());
        wqe.store(LENGTH, length);
        if !is_datagram && let Some(pieces) = inline.write_in_half(wqe) {
            wqe.store(SGE_COUNT, pieces);
            return Ok(0);
        }
        if !is_datagram || length > INLINE_IN_DATAGRAM {
            if !is_datagram {
                wqe.set(32, Segment::ZERO);
            }
            (!inline.is_short()).then_some(()).ok_or(Refusal::Uncommon)?;
            if length > *self.mtu {
                return Err(Refusal::InlineAboveMtu);
            }
            let (ring, sges) = (*self.extended, (inline.padded_end(0) / SGE_BYTES as usize) as u32);
            let entry = ring.block::<16>(first as usize * SGE_BYTES as usize).settled();
            inline.write((ring, entry, 0), None, request.thorough)?;
            wqe.store(SGE_COUNT, sges as u8);
            wqe.store(FIRST_EXTENDED, first | INLINE_EXTENDED);
            return Ok(sges);
        }
        // The pieces come together in a field that is put back afterwards.
        let (borrowed, mut at): (u64, _) = (wqe.load(56), 56);
        wqe.store(at, 0u64);
        inline.each(
            #[inline(always)]
            |piece| {
                wqe.write_bytes(at, piece);
                at += piece.len();
            },
        );
        let data = DatagramWqe { length, ..Default::default() }.with_data(wqe.load(56));
        wqe.store(56, borrowed);
        wqe.store(LENGTH, data.length);
        wqe.store(SGE_COUNT, (data.sges_pd >> 24) as u8);
        wqe.store(FIRST_EXTENDED, data.first_extended);
        wqe.set_bits(SOURCE_PORT, data.source_port);
        Ok(0)
    }
}

/// The next of the `pieces` that is not empty, which adds to the `length`.
#[inline(always)]
fn next_sge(pieces: &mut std::slice::Iter<'_, ibv_sge>, length: &mut u64) -> Option<Segment> {
    loop {
        let piece = pieces.next()?;
        if piece.length != 0 {
            *length += u64::from(piece.length);
            return Some(sge(Segment::of_sge(piece)));
        }
        std::hint::cold_path();
    }
}
