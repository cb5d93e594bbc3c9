//! Binding and invalidating memory windows, which to the NIC are changes of a memory key (UMR).

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use crate::hw::{Block, Ring, Segment};
use crate::nic::connectx::data_pointer;
use crate::queue::{Bind, Refusal, Request};

/// A translation entry has 31 bits of length, in which zero means 2 GiB.
const LONGEST_WINDOW: u64 = 1 << 31;
/// In place of a QP number: the key is tied to no QP.
const ANY_QP: u32 = 0xffff_ff00;
/// A bind's WQE: the two control segments, the key's context and its translation take a block each.
pub const BIND_BYTES: u32 = 3 * BLOCK_BYTES as u32;

const MASK_ACCESS: u64 =
    umr::MASK_LOCAL_WRITE | umr::MASK_REMOTE_READ | umr::MASK_REMOTE_WRITE | umr::MASK_ATOMIC;

/// The NIC's access bits, by the four lowest `IBV_ACCESS_*` bits.
const ACCESS: [u8; 16] = {
    let (mut table, mut bits) = ([0; 16], 0);
    while bits < table.len() as u32 {
        table[bits as usize] = if bits & IBV_ACCESS_LOCAL_WRITE != 0 { umr::ACCESS_LOCAL_WRITE } else { 0 }
            | if bits & IBV_ACCESS_REMOTE_READ != 0 { umr::ACCESS_REMOTE_READ } else { 0 }
            | if bits & IBV_ACCESS_REMOTE_WRITE != 0 { umr::ACCESS_REMOTE_WRITE } else { 0 }
            | if bits & IBV_ACCESS_REMOTE_ATOMIC != 0 { umr::ACCESS_ATOMIC } else { 0 };
        bits += 1;
    }
    table
};

/// A bind of no bytes frees the key, and that is also what an invalidation is.
pub struct KeyChange(Bind);

impl KeyChange {
    #[inline(always)]
    pub fn of(request: Request<'_, Mlx5>) -> Result<Self, Refusal> {
        let bind = match request.opcode() {
            IBV_WR_BIND_MW => request.bind()?,
            _ => Bind { window_type: IBV_MW_TYPE_2, old_rkey: request.immediate(), ..Default::default() },
        };
        if bind.length > LONGEST_WINDOW { Err(Refusal::WindowTooLong) } else { Ok(Self(bind)) }
    }

    /// The key to change.
    #[inline(always)]
    pub fn key(&self) -> u32 {
        self.0.old_rkey
    }

    #[inline(always)]
    pub fn segments(&self) -> usize {
        (BIND_BYTES as usize - if self.0.length == 0 { BLOCK_BYTES } else { 0 }) / SEGMENT_BYTES
    }

    /// Writes all but the control segment. `qpn` is shifted up by a byte.
    #[inline(always)]
    pub fn write(&self, ring: Ring, start: usize, qpn: u32) {
        let bind = &self.0;
        let per_qp = bind.window_type == IBV_MW_TYPE_2;
        let for_qp = |value: u8| if per_qp { value } else { 0 };
        let mut mask = umr::MASK_FREE | umr::MASK_KEY | if per_qp { umr::MASK_QPN } else { 0 };
        let key = if per_qp && bind.length != 0 { qpn } else { ANY_QP } | bind.new_rkey & 0xff;
        // Each word is put together as a big-endian number. Byte by byte through the layouts, it takes twice as long.
        let byte = |offset: usize, value: u8| u64::from(value) << (56 - 8 * offset);
        let mut control = byte(offset_of!(UmrControl, flags), umr::INLINE | umr::TRANSLATION_OFFSET);
        let (mut context, mut range) = (u64::from(key), Segment::ZERO);
        if bind.length == 0 {
            control |= byte(offset_of!(UmrControl, flags), for_qp(umr::CHECK_QPN));
            context |= byte(offset_of!(MemoryKeyContext, free), umr::FREE);
        } else {
            control |= byte(offset_of!(UmrControl, flags), for_qp(umr::CHECK_FREE))
                | byte(offset_of!(UmrControl, translation_segments) + 1, 4);
            mask |= umr::MASK_LENGTH | umr::MASK_START | MASK_ACCESS;
            context |=
                byte(offset_of!(MemoryKeyContext, access), ACCESS[bind.access as usize % ACCESS.len()]);
            let first = if bind.access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { bind.address };
            range = Segment::new(first.to_be(), bind.length.to_be());
            let piece = ibv_sge { addr: bind.address, length: bind.length as u32, lkey: bind.region_lkey };
            fill(ring.block(start + 2 * BLOCK_BYTES), 0, &[data_pointer(Segment::of_fresh_sge(&piece))]);
        }
        fill(ring.block(start), 1, &[Segment::new(control.to_be(), mask.to_be())]);
        fill(ring.block(start + BLOCK_BYTES), 0, &[Segment::new(context.to_be(), 0), range]);
    }
}

/// Writes `segments` into a block from its segment `first` on, and zeros behind them.
#[inline(always)]
fn fill(block: Block<64>, first: usize, segments: &[Segment]) {
    for index in first..BLOCK_BYTES / SEGMENT_BYTES {
        block.set(index * SEGMENT_BYTES, segments.get(index - first).copied().unwrap_or(Segment::ZERO));
    }
}
