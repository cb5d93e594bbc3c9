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
    pub fn frees(&self) -> bool {
        self.0.length == 0
    }

    /// The same, for one that [`Self::frees`]: now the compiler knows it.
    #[inline(always)]
    pub fn freeing(self) -> Self {
        Self(Bind { length: 0, ..self.0 })
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        BIND_BYTES as usize - if self.frees() { BLOCK_BYTES } else { 0 }
    }

    /// Writes all but the control segment of the WQE that starts in `first`. `qpn` is shifted up by a byte.
    #[inline(always)]
    pub fn write(&self, ring: &Ring, first: Block<64>, qpn: u32) {
        const CONTROLS: [[[u64; 2]; 2]; 2] =
            [[control(false, false), control(false, true)], [control(true, false), control(true, true)]];
        let (bind, per_qp) = (&self.0, self.0.window_type == IBV_MW_TYPE_2);
        fill(first, 1, &[Segment::of(CONTROLS[usize::from(!self.frees())][usize::from(per_qp)])]);
        let key = if per_qp && !self.frees() { qpn } else { ANY_QP } | bind.new_rkey & 0xff;
        let (second, context) =
            (ring.after(first), |byte: u64| Segment::new((byte | u64::from(key)).to_be(), 0));
        if self.frees() {
            return fill(second, 0, &[context(byte(offset_of!(MemoryKeyContext, free), umr::FREE))]);
        }
        let access = byte(offset_of!(MemoryKeyContext, access), ACCESS[bind.access as usize % ACCESS.len()]);
        fill(second, 2, &[]);
        second.set(0, context(access));
        // The address and the length go into two segments, from one register.
        let range = Segment::new(bind.address, bind.length).settled();
        let mut placed = range.pick([7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8]);
        if bind.access & IBV_ACCESS_ZERO_BASED != 0 {
            placed = placed.settled().and(Segment::new(0, u64::MAX));
        }
        second.set(16, placed);
        fill(ring.after(second), 0, &[data_pointer(range.with_word(3, bind.region_lkey))]);
    }
}

/// A byte of a word that is put together as a big-endian number. Through the layouts, that takes twice as long.
const fn byte(offset: usize, value: u8) -> u64 {
    (value as u64) << (56 - 8 * offset)
}

/// The start of a [`UmrControl`] that `binds` a key or frees it, where the key may be one `per_qp`.
const fn control(binds: bool, per_qp: bool) -> [u64; 2] {
    let (mut flags, mut mask, mut translation) =
        (umr::INLINE | umr::TRANSLATION_OFFSET, umr::MASK_FREE | umr::MASK_KEY, 0);
    if per_qp {
        flags |= if binds { umr::CHECK_FREE } else { umr::CHECK_QPN };
        mask |= umr::MASK_QPN;
    }
    if binds {
        translation = byte(offset_of!(UmrControl, translation_segments) + 1, 4);
        mask |= umr::MASK_LENGTH | umr::MASK_START | MASK_ACCESS;
    }
    [(byte(offset_of!(UmrControl, flags), flags) | translation).to_be(), mask.to_be()]
}

/// Writes `segments` into a block from its segment `first` on, and zeros behind them.
#[inline(always)]
fn fill(block: Block<64>, first: usize, segments: &[Segment]) {
    for index in first..BLOCK_BYTES / SEGMENT_BYTES {
        block.set(index * SEGMENT_BYTES, segments.get(index - first).copied().unwrap_or(Segment::ZERO));
    }
}
