//! What is shared with Linux's `mlx5_ib` driver and with ConnectX-4 and later.

mod completion;
mod request;

pub use crate::bindings::mlx5::*;
pub use crate::connectx::*;
pub use completion::*;
pub use request::*;

/// The size of one UAR. A larger system page holds several.
pub const UAR_BYTES: usize = 4096;
/// Where a UAR's BlueFlame registers start.
pub const UAR_BLUEFLAME: usize = 0x800;
/// BlueFlame registers in a UAR.
pub const REGISTERS_PER_UAR: usize = 4;
/// How many of them the kernel hands out. The others are "fast path" registers.
pub const ORDINARY_REGISTERS_PER_UAR: usize = 2;
/// An `mmap` offset, in pages, has its command above this bit and its index below.
pub const MMAP_COMMAND_SHIFT: u32 = 8;
/// In a QP's doorbell record: the word that counts send blocks.
pub const RECORD_SEND: usize = 1;

layouts! {
    /// The driver's part of a create-QP command.
    pub struct mlx5_ib_create_qp: 56 {
        pub buf_addr: u64,
        pub db_addr: u64,
        pub sq_wqe_count: u32 = 16,
        pub rq_wqe_count: u32,
        pub rq_wqe_shift: u32,
        pub flags: u32,
        pub uidx: u32 = 32,
        pub bfreg_index: u32,
        pub sq_buf_addr: u64,
        pub ece_options: u32 = 48,
        pub dci_streams: mlx5_ib_create_qp_dci_streams,
        pub reserved: u16,
    }
}
