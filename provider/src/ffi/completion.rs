//! Fills an `ibv_wc` with three stores, where field by field it takes twelve.

use std::mem::offset_of;

use ferroce_verbs_abi::*;

use crate::hw::Segment;

const _: () = assert!(
    size_of::<ibv_wc>() == 48
        && offset_of!(ibv_wc, vendor_err) == 16
        && offset_of!(ibv_wc, qp_num) == 28
        && offset_of!(ibv_wc, wc_flags) == 36
);

/// What one kind of successful CQE tells the program. Decoders have a table of them, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct WcTemplate {
    /// The status and the opcode, behind room for the `wr_id`.
    head: [u32; 4],
    /// What to keep of the CQE's `byte_len`, `imm_data` and `qp_num`, and what to add to them.
    kept: [u32; 4],
    added: [u32; 4],
    /// Has `wc_flags`.
    tail: [u32; 4],
}

impl WcTemplate {
    /// A completion of no length.
    pub const fn sent(opcode: ibv_wc_opcode, flags: u32) -> Self {
        Self {
            head: [0, 0, IBV_WC_SUCCESS, opcode],
            kept: [0, 0, 0, u32::MAX],
            added: [0; 4],
            tail: [0, flags, 0, 0],
        }
    }

    /// A completion that has the CQE's length, and its immediate data or key if `flags` say that there is any.
    pub const fn received(opcode: ibv_wc_opcode, flags: u32) -> Self {
        Self {
            kept: [0, u32::MAX, if flags != 0 { u32::MAX } else { 0 }, u32::MAX],
            ..Self::sent(opcode, flags)
        }
    }

    /// Gives a completion of no length a fixed one.
    pub const fn of_length(self, bytes: u32) -> Self {
        Self { added: [0, bytes, 0, 0], ..self }
    }

    /// `middle` is bytes 16 to 31 of the `ibv_wc`: zero, `byte_len`, `imm_data` and `qp_num`. `tail` is the rest, from `src_qp` on.
    #[inline(always)]
    pub fn fill(&self, completion: &mut ibv_wc, wr_id: u64, middle: Segment, tail: Option<Segment>) {
        let thirds = std::ptr::from_mut(completion).cast::<Segment>();
        // SAFETY: an `ibv_wc` is 48 bytes of integers.
        let put = |third: usize, segment: Segment| unsafe { thirds.add(third).write_unaligned(segment) };
        put(0, Segment::new(wr_id, 0).or(Segment::of(self.head)));
        put(1, middle.and(Segment::of(self.kept)).or(Segment::of(self.added)));
        put(2, tail.map_or(Segment::of(self.tail), |tail| tail.or(Segment::of(self.tail))));
    }
}

/// Turns the `imm_data` of a completion into the key that was invalidated, which has the other byte order.
#[inline(always)]
pub fn as_invalidated_key(completion: &mut ibv_wc) {
    // SAFETY: both members are 32-bit integers.
    completion.__bindgen_anon_1.invalidated_rkey =
        u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data });
}
