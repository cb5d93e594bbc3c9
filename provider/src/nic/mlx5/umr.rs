//! Binding and invalidating memory windows, which to the NIC are changes of a memory key (UMR).

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use crate::Refusal;
use crate::ffi::{Bind, Sge};
use crate::hw::{Ring, Segment, Wqebb};
use crate::nic::Request;
use crate::nic::connectx::{WQEBB, data_pointer};

/// A translation entry has 31 bits of length, in which zero means 2 GiB.
const LONGEST_WINDOW: u64 = 1 << 31;
/// In place of a QP number: the key is tied to no QP.
const ANY_QP: u32 = 0xffff_ff00;
/// A bind's WQE: the two control segments, the key's context and its translation take a WQEBB each.
pub const BIND_BYTES: u32 = 3 * WQEBB;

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
    pub fn of(request: &Request<'_, AddressVector>) -> Result<Self, Refusal> {
        let bind = match request.opcode {
            IBV_WR_BIND_MW => request.wr.bind()?,
            _ => Bind { window_type: IBV_MW_TYPE_2, old_rkey: request.wr.immediate(), ..Default::default() },
        };
        if bind.length > LONGEST_WINDOW { Err(Refusal::WindowTooLong) } else { Ok(Self(bind)) }
    }

    /// The key to change.
    #[inline(always)]
    pub fn key(&self) -> u32 {
        self.0.old_rkey
    }

    #[inline(always)]
    fn frees(&self) -> bool {
        self.0.length == 0
    }

    #[inline(always)]
    pub fn bytes(&self) -> u32 {
        BIND_BYTES - if self.frees() { WQEBB } else { 0 }
    }

    /// Writes all but the control segment of the WQE at `offset`.
    #[inline(always)]
    pub fn write(&self, ring: &Ring, offset: u32, qpn: u32) {
        const CONTROLS: [[[u64; 2]; 2]; 2] =
            [[control(false, false), control(false, true)], [control(true, false), control(true, true)]];
        let (bind, per_qp) = (&self.0, self.0.window_type == IBV_MW_TYPE_2);
        let wqebb = |index: u32| ring.entry(offset.wrapping_add(index * WQEBB));
        fill(wqebb(0), 1, &[Segment::of(CONTROLS[usize::from(!self.frees())][usize::from(per_qp)])]);
        let key = if per_qp && !self.frees() { qpn << 8 } else { ANY_QP } | bind.new_rkey & 0xff;
        let context = |byte: u64| Segment::new((byte | u64::from(key)).to_be(), 0);
        if self.frees() {
            return fill(wqebb(1), 0, &[context(byte(offset_of!(MemoryKeyContext, free), umr::FREE))]);
        }
        let access = byte(offset_of!(MemoryKeyContext, access), ACCESS[bind.access as usize % ACCESS.len()]);
        let start = if bind.access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { bind.address };
        fill(wqebb(1), 0, &[context(access), Segment::new(start.to_be(), bind.length.to_be())]);
        fill(wqebb(2), 0, &[data_pointer(Sge::new(bind.address, bind.length as u32, bind.region_lkey))]);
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

/// Writes `segments` into a WQEBB from its segment `first` on, and zeros behind them.
#[inline(always)]
fn fill(wqebb: Wqebb<'_>, first: usize, segments: &[Segment]) {
    for index in first..BLOCK_BYTES / SEGMENT_BYTES {
        wqebb.set(index * SEGMENT_BYTES, segments.get(index - first).copied().unwrap_or(Segment::ZERO));
    }
}
