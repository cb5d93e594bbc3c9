//! The control segment of a send WQE, in four vector instructions.

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use crate::hw::{NO, Segment};
use crate::nic::connectx::{CtrlTemplate, OPERATIONS, Operation, WQEBB};
use crate::nic::{Request, TEMPLATE_ROWS};
use crate::queue::Opcodes;

const FLAGS_BYTE: usize = offset_of!(Control, flags);

/// All that the queue adds to its next control segment, as one word to load and store. From the lowest byte up: the
/// WQEBB counter in two, one for its carry, the flags that the request gets besides its own, and the QP number.
#[derive(Clone, Copy)]
pub struct NextCtrl(u64);

impl NextCtrl {
    const FLAGS_SHIFT: u32 = 24;
    const CARRY: u64 = 0xff_0000;
    const SMALL_FENCE: u64 = (control::SMALL_FENCE as u64) << Self::FLAGS_SHIFT;

    pub fn new(qpn: u32, signal_all: bool) -> Self {
        let flags = if signal_all { control::SIGNALED } else { 0 };
        Self(u64::from(qpn) << 32 | u64::from(flags) << Self::FLAGS_SHIFT)
    }

    /// The WQEBB counter, in the lower half. The upper half is beyond any ring's size.
    #[inline(always)]
    pub fn wqebb(self) -> u32 {
        self.0 as u32
    }

    /// Where the WQE starts, modulo the ring's size.
    #[inline(always)]
    pub fn offset(self) -> u32 {
        self.wqebb().wrapping_mul(WQEBB)
    }

    #[inline(always)]
    pub fn qpn(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn after(self, wqebbs: u32) -> Self {
        Self(self.0.wrapping_add(wqebbs.into()) & !(Self::CARRY | Self::SMALL_FENCE))
    }

    /// A request that follows a change of a memory key waits for it.
    #[inline(always)]
    pub fn behind_key_change(self) -> Self {
        Self(self.0 | Self::SMALL_FENCE)
    }

    pub fn reset(self) -> Self {
        Self(self.after(0).0 & !0xffff)
    }

    /// The control segment of `request`.
    #[inline(always)]
    pub fn ctrl(self, request: &Request<'_, AddressVector>) -> Segment {
        let given = Segment::new(self.0, request.big_endian_immediate().into());
        let placed = given.shuffle([NO, 1, 0, NO, 6, 5, 4, NO, NO, NO, NO, 3, 8, 9, 10, 11]);
        TEMPLATES[request.template_row(request.flags)].apply(placed)
    }
}

const TEMPLATES: [CtrlTemplate; TEMPLATE_ROWS] = {
    let (mut table, mut row) = ([CtrlTemplate { keep: [0; 16], set: [0; 16] }; TEMPLATE_ROWS], 0);
    while row < TEMPLATE_ROWS {
        let (verb, flags) = (row as u32 / 8, row as u32 % 8);
        let operation =
            if Opcodes::WINDOW.has(verb) { Operation::new(opcode::UMR, 1) } else { OPERATIONS[row / 8] };
        table[row] = CtrlTemplate::new(verb, operation);
        let CtrlTemplate { keep, set } = &mut table[row];
        if flags & IBV_SEND_FENCE != 0 {
            (keep[FLAGS_BYTE], set[FLAGS_BYTE]) = (!control::SMALL_FENCE, control::FENCE);
        }
        set[FLAGS_BYTE] |= if flags & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if flags & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        row += 1;
    }
    table
};
