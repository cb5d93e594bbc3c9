//! The shapes of request that code is compiled for.

use ferroce_verbs_abi::*;

/// Stands for an opcode that is drawn for each request, with its data and flags.
pub const MIXED: ibv_wr_opcode = u32::MAX;

/// What a request carries.
pub mod data {
    /// One SGE.
    pub const ONE: u8 = 0;
    /// Any other number.
    pub const SEVERAL: u8 = 1;
    /// One piece of inline data.
    pub const INLINE: u8 = 2;
    /// Two pieces of inline data, of which the second follows the first in memory.
    pub const INLINE_PAIR: u8 = 3;
    /// Each request says which.
    pub const ANY: u8 = 4;
}

/// What all requests of a case have in common.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    /// The type of their QP.
    pub transport: ibv_qp_type,
    /// It may be [`MIXED`].
    pub opcode: ibv_wr_opcode,
    /// One of [`data`].
    pub data: u8,
    /// How many SGEs a receive has.
    pub sges: u8,
}

/// Code that is compiled once for each shape of request, so that a timed loop does not branch on it.
pub trait Specialised {
    /// Its entry points.
    type Output;

    /// Those for one shape.
    fn with<const TRANSPORT: u32, const OPCODE: u32, const DATA: u8>() -> Self::Output;
}

impl Shape {
    /// Chooses the instance of `S` for this shape.
    pub fn specialise<S: Specialised>(self) -> S::Output {
        use data::*;
        macro_rules! shapes {
            ($(($transport:ident, $opcode:ident, $data:ident),)*) => {
                match (self.transport, self.opcode, self.data) {
                    $(($transport, $opcode, $data) => S::with::<$transport, $opcode, $data>(),)*
                    _ => S::with::<IBV_QPT_RC, MIXED, ANY>(),
                }
            };
        }
        shapes! {
            (IBV_QPT_RC, IBV_WR_RDMA_WRITE, ONE),
            (IBV_QPT_RC, IBV_WR_RDMA_WRITE, SEVERAL),
            (IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, ONE),
            (IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, SEVERAL),
            (IBV_QPT_RC, IBV_WR_SEND, ONE),
            (IBV_QPT_RC, IBV_WR_SEND, INLINE),
            (IBV_QPT_RC, IBV_WR_SEND, INLINE_PAIR),
            (IBV_QPT_RC, IBV_WR_SEND_WITH_IMM, ONE),
            (IBV_QPT_RC, IBV_WR_SEND_WITH_INV, ONE),
            (IBV_QPT_RC, IBV_WR_RDMA_READ, ONE),
            (IBV_QPT_RC, IBV_WR_ATOMIC_CMP_AND_SWP, ONE),
            (IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, ONE),
            (IBV_QPT_RC, IBV_WR_BIND_MW, ONE),
            (IBV_QPT_RC, IBV_WR_LOCAL_INV, ONE),
            (IBV_QPT_UC, IBV_WR_SEND, ONE),
            (IBV_QPT_UD, IBV_WR_SEND, ONE),
            (IBV_QPT_XRC_SEND, IBV_WR_SEND, ONE),
        }
    }
}
