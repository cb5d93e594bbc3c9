//! What the floors of both ConnectX families have in common.

use crate::memory::{Ring, Segment, each, field, join, prefetch, to_device};
use crate::{FloorCq, FloorQp, Request};
use ferroce_verbs_abi::*;

/// One of the two buffers of a BlueFlame register.
pub const BLUEFLAME_BYTES: usize = 256;
/// The hardware's opcode for each `IBV_WR_*` value, up to the atomics.
pub const OPCODES: [u8; 8] = [0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0];

#[inline(always)]
pub unsafe fn pointer(piece: &ibv_sge, scalar: bool) -> Segment {
    if scalar {
        return Segment::big(join(piece.length, piece.lkey), piece.addr);
    }
    field::<Segment>((&raw const *piece).cast(), 0)
        .shuffled([11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0])
}

/// The control segment's completion bits.
#[inline(always)]
pub fn signaled(request: &Request, bits: u32) -> u32 {
    (request.flags & IBV_SEND_SIGNALED) / IBV_SEND_SIGNALED * bits
}

/// Hands the segments that name remote memory to `put`, each with its index, and counts them. Where opcodes are
/// mixed it takes no branch: the data goes on top of what is not needed.
#[inline(always)]
pub fn remote(request: &Request, mut put: impl FnMut(u32, Segment)) -> u32 {
    // Two bits for each opcode.
    let count = 0b10_10_01_00_00_01_01 >> (2 * (request.opcode % 16)) & 3;
    if request.mixed || count > 0 {
        put(0, Segment::big(request.address, join(request.rkey, 0)));
    }
    if request.mixed || count > 1 {
        let (first, second) = request.operands();
        put(1, Segment::big(first, second));
    }
    count
}

/// The completion's opcode for a hardware send opcode.
#[inline(always)]
pub fn completed(opcode: u8) -> ibv_wc_opcode {
    static TABLE: [u8; 32] = {
        let mut table = [IBV_WC_SEND as u8; 32];
        (table[0x08], table[0x09], table[0x10]) =
            (IBV_WC_RDMA_WRITE as u8, IBV_WC_RDMA_WRITE as u8, IBV_WC_RDMA_READ as u8);
        (table[0x11], table[0x12]) = (IBV_WC_COMP_SWAP as u8, IBV_WC_FETCH_ADD as u8);
        table
    };
    TABLE[usize::from(opcode & 31)].into()
}

#[inline(always)]
pub unsafe fn receive<const SRQ: bool>(qp: &FloorQp, head: u32, pieces: &[ibv_sge]) {
    let (ring, skipped) = (&qp.receive, usize::from(SRQ));
    let list = ring.entry(head).cast::<Segment>().add(skipped);
    each(pieces, |index, piece| pointer(piece, false).store(list.add(index)));
    if (pieces.len() + skipped) * 16 < 1 << ring.shift {
        Segment::big(0x100, 0).store(list.add(pieces.len()));
    }
}

#[inline(always)]
pub unsafe fn publish_receives<const SRQ: bool>(qp: &FloorQp) {
    to_device();
    qp.receive.record.write_volatile((qp.receive.head & 0xffff).to_be());
    prefetch(qp.receive.entry(qp.receive.head));
}

#[inline(always)]
pub unsafe fn publish_consumed(cq: &FloorCq) {
    cq.ring.record.write_volatile((cq.ring.head & 0xff_ffff).to_be());
}

pub unsafe fn chain(srq: &Ring) {
    for index in 0..=srq.mask {
        srq.entry(index).add(2).cast::<u16>().write((((index + 1) & srq.mask) as u16).to_be());
    }
}
