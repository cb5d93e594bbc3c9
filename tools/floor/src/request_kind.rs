//! The kinds of request that code is compiled for.

use ferroce_verbs_abi::*;

/// Stands for an opcode that is drawn for each request, with its data and flags.
pub const MIXED: ibv_wr_opcode = u32::MAX;

/// What a request carries.
pub mod data {
    /// One SGE.
    pub const ONE: u8 = 0;
    /// More than one SGE.
    pub const SEVERAL: u8 = 1;
    /// One piece of inline data.
    pub const INLINE: u8 = 2;
    /// Each request says which.
    pub const ANY: u8 = 3;
}

/// What all requests of a case have in common.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RequestKind {
    /// The type of their QP.
    pub transport: ibv_qp_type,
    /// It may be [`MIXED`].
    pub opcode: ibv_wr_opcode,
    /// One of [`data`].
    pub data: u8,
}
