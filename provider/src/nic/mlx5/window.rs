//! Binding and invalidating memory windows, which to the NIC are changes of a memory key (UMR).

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use crate::hw::Ring;
use crate::nic::connectx::data_pointer;
use crate::queue::{Bind, Refusal, Request};

/// A translation entry has 31 bits of length, in which zero means 2 GiB.
const LONGEST_WINDOW: u64 = 1 << 31;
/// In place of a QP number: the key is tied to no QP.
const ANY_QP: u32 = 0xffff_ff00;
/// A bind's WQE: the two control segments, the key's context and its translation take a block each.
pub const BIND_BYTES: u32 = 3 * BLOCK_BYTES as u32;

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
    pub fn segments(&self) -> u32 {
        let bytes = if self.0.length == 0 { BIND_BYTES - BLOCK_BYTES as u32 } else { BIND_BYTES };
        bytes / SEGMENT_BYTES as u32
    }

    /// Writes all but the control segment. `qpn` is shifted up by a byte.
    #[inline(always)]
    pub fn write(&self, ring: Ring, start: usize, qpn: u32) {
        let bind = &self.0;
        let per_qp = bind.window_type == IBV_MW_TYPE_2;
        let mut mask = umr::MASK_FREE | umr::MASK_KEY | if per_qp { umr::MASK_QPN } else { 0 };
        let mut control = UmrControl { flags: umr::INLINE | umr::TRANSLATION_OFFSET, ..Default::default() };
        let mut context = MemoryKeyContext::default();
        context.qpn_key.set(if per_qp && bind.length != 0 { qpn } else { ANY_QP } | bind.new_rkey & 0xff);
        if bind.length == 0 {
            control.flags |= if per_qp { umr::CHECK_QPN } else { 0 };
            context.free = umr::FREE;
        } else {
            control.flags |= if per_qp { umr::CHECK_FREE } else { 0 };
            control.translation_segments.set(4);
            mask |= umr::MASK_LENGTH | umr::MASK_START;
            for (asked, granted, changed) in [
                (IBV_ACCESS_LOCAL_WRITE, umr::ACCESS_LOCAL_WRITE, umr::MASK_LOCAL_WRITE),
                (IBV_ACCESS_REMOTE_READ, umr::ACCESS_REMOTE_READ, umr::MASK_REMOTE_READ),
                (IBV_ACCESS_REMOTE_WRITE, umr::ACCESS_REMOTE_WRITE, umr::MASK_REMOTE_WRITE),
                (IBV_ACCESS_REMOTE_ATOMIC, umr::ACCESS_ATOMIC, umr::MASK_ATOMIC),
            ] {
                context.access |= if bind.access & asked != 0 { granted } else { 0 };
                mask |= changed;
            }
            context.start.set(if bind.access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { bind.address });
            context.length.set(bind.length);
            let range = data_pointer(&ibv_sge {
                addr: bind.address,
                length: bind.length as u32,
                lkey: bind.region_lkey,
            });
            let none = DataPointer::default();
            ring.block::<64>(start + 2 * BLOCK_BYTES).put(0, [range, none, none, none]);
        }
        control.mask.set(mask);
        ring.block::<64>(start).put(SEGMENT_BYTES, control);
        ring.block::<64>(start + BLOCK_BYTES).put(0, context);
    }
}
