//! The control segment of a send WQE, in four vector instructions.

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use crate::hw::{NO, Segment};
use crate::nic::connectx::{OPCODE_BYTE, OPERATIONS, Template};
use crate::queue::{KINDS, Opcodes, Request};

const FLAGS_BYTE: usize = offset_of!(Control, flags);

/// All that the queue adds to its next control segment, as one word to load and store. From the lowest byte up: the
/// NIC's block counter in two, one for its carry, the flags that the request gets besides its own, and the QP number.
#[derive(Clone, Copy, PartialEq)]
pub struct Position(u64);

impl Position {
    const FLAGS_SHIFT: u32 = 24;
    const CARRY: u64 = 0xff_0000;
    const SMALL_FENCE: u64 = (control::SMALL_FENCE as u64) << Self::FLAGS_SHIFT;

    pub fn new(qpn: u32, signal_all: bool) -> Self {
        let flags = if signal_all { control::SIGNALED } else { 0 };
        Self(u64::from(qpn) << 32 | u64::from(flags) << Self::FLAGS_SHIFT)
    }

    /// The block counter, in the lower half.
    #[inline(always)]
    pub fn block(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub fn qpn(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn after(self, blocks: usize) -> Self {
        Self(self.0.wrapping_add(blocks as u64) & !(Self::CARRY | Self::SMALL_FENCE))
    }

    /// A request that follows a change of a memory key waits for it.
    #[inline(always)]
    pub fn behind_key_change(self) -> Self {
        Self(self.0 | Self::SMALL_FENCE)
    }

    pub fn reset(self) -> Self {
        Self(self.after(0).0 & !0xffff)
    }
}

const TEMPLATES: [Template; KINDS] = {
    let (mut table, mut kind) = ([Template { keep: [0xff; 16], set: [0; 16] }; KINDS], 0);
    while kind < KINDS {
        let (template, verb, flags) = (&mut table[kind], kind as u32 / 8, kind as u32 % 8);
        if Opcodes::WINDOW.has(verb) {
            template.set[OPCODE_BYTE] = opcode::UMR;
        } else {
            *template = Template::new(verb, OPERATIONS[verb as usize]);
        }
        let Template { keep, set } = template;
        if flags & IBV_SEND_FENCE != 0 {
            (keep[FLAGS_BYTE], set[FLAGS_BYTE]) = (!control::SMALL_FENCE, control::FENCE);
        }
        set[FLAGS_BYTE] |= if flags & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if flags & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        kind += 1;
    }
    table
};

/// The segment of a WQE that has `more` segments than the operation's own and one of data. A change of a key has only those.
#[inline(always)]
pub fn control(request: Request<'_, Mlx5>, position: Position, immediate: u32, more: usize) -> Segment {
    let (template, given) =
        (&TEMPLATES[request.kind(request.flags())], Segment::new(position.0, immediate.into()));
    template.control(given.pick([NO, 1, 0, NO, 6, 5, 4, NO, NO, NO, NO, 3, 8, 9, 10, 11]), more)
}

/// The second segment of a send, write or read of one SGE: its `remote` address, or the `pointer` to that SGE.
#[inline(always)]
pub fn remote_or(opcode: ibv_wr_opcode, remote: Segment, pointer: Segment) -> Segment {
    pointer.or_else(Segment::of([Opcodes::SEND.mask(opcode); 4]), remote)
}
