//! What is shared with Linux's `mlx4_ib` driver and with ConnectX-2 and -3.

use zerocopy::big_endian::{U16, U32, U64};

pub use crate::bindings::mlx4::*;
pub use crate::connectx::*;

/// The pages of the device's file.
#[allow(missing_docs)]
pub mod page {
    pub const UAR: u64 = 0;
    pub const BLUEFLAME: u64 = 1;
    pub const CLOCK: u64 = 3;
}

/// Where the UAR has its send doorbell, which takes the QP number above a zero byte.
pub const UAR_SEND_DOORBELL: usize = 0x14;
/// How far the NIC may read a send queue beyond the WQE that it is at.
pub const PREFETCH_BYTES: u32 = 2048;
/// In the first word of a WQE's second and later blocks: the block is not written yet.
pub const STAMP: u32 = u32::MAX;
/// In [`Control::owner`] and [`Cqe::owner_kind`]: set in what is written on an odd lap of the ring.
pub const OWNER: u8 = 0x80;
/// In [`Control::qpn_segments`]: the request waits for earlier reads and atomics.
pub const FENCE: u32 = 1 << 6;
/// In an arming request: any completion raises the event.
pub const ARM_ANY: u32 = 2 << 24;
/// The driver sets this bit, which the NIC ignores, in the number of an XRC target QP.
pub const XRC_TARGET: u32 = 1 << 23;
/// In [`AddressVector::port_pd`]: the frame has a VLAN tag.
pub const AV_HAS_VLAN: u32 = 1 << 29;
/// In [`AddressVector::grh_path_bits`]: the packet has a GRH.
pub const AV_HAS_GRH: u8 = 0x80;
/// In [`Cqe::source`]: the packet had a GRH.
pub const CQE_HAS_GRH: u32 = 1 << 31;

/// How many slots of a send queue stay free, so that the NIC's prefetching meets only stamped ones.
pub const fn headroom(stride: u32) -> u32 {
    PREFETCH_BYTES / stride + 1
}

/// Bits of [`Control::srq_flags`].
#[allow(missing_docs)]
pub mod control {
    pub const SOLICITED: u32 = 1 << 1;
    pub const SIGNALED: u32 = 3 << 2;
    pub const STRONG_ORDER: u32 = 1 << 7;
}

/// Bits of [`BindWindow`].
#[allow(missing_docs)]
pub mod bind {
    pub const REMOTE_READ: u32 = 1 << 29;
    pub const REMOTE_WRITE: u32 = 1 << 30;
    pub const ATOMIC: u32 = 1 << 31;

    pub const ZERO_BASED: u32 = 1 << 30;
    pub const TYPE_2: u32 = 1 << 31;
}

/// Values of [`Cqe::owner_kind`]. That of a send has the request's opcode in place of a kind.
#[allow(missing_docs)]
pub mod cqe_kind {
    pub const MASK: u8 = 0x1f;
    pub const IS_SEND: u8 = 0x40;

    pub const WRITE_IMMEDIATE: u8 = 0;
    pub const RECEIVED: u8 = 1;
    pub const RECEIVED_IMMEDIATE: u8 = 2;
    pub const RECEIVED_INVALIDATE: u8 = 3;
    pub const RESIZED: u8 = 0x16;
    pub const ERROR: u8 = 0x1e;
}

layouts! {
    /// The first segment of a send WQE.
    pub struct Control: 16 {
        pub owner: u8,
        /// For BlueFlame only: how many requests came before this one.
        pub index: U16 = 1,
        pub opcode: u8 = 3,
        /// For BlueFlame only, the QP number. Below it, [`FENCE`] and the count of this WQE's segments.
        pub qpn_segments: U32 = 4,
        /// The target SRQ of an XRC request, above a byte of flags.
        pub srq_flags: U32 = 8,
        /// Immediate data, or the key for the peer to invalidate.
        pub immediate: U32 = 12,
    }

    /// The destination of a datagram.
    pub struct AddressVector: 48 {
        /// The port, above the number of the protection domain.
        pub port_pd: U32,
        pub reserved0: u8,
        pub grh_path_bits: u8 = 5,
        pub remote_lid: U16,
        pub reserved1: u8,
        pub gid_index: u8 = 9,
        pub static_rate: u8,
        pub hop_limit: u8,
        /// Four bits of service level (RoCE: the upper three), the traffic class and the flow label.
        pub level_class_flow: U32 = 12,
        pub remote_gid: [u8; 16] = 16,
        pub remote_qpn: U32 = 32,
        pub qkey: U32,
        pub vlan: U16 = 40,
        pub remote_mac: [u8; 6],
    }

    /// Binds a memory window, which the new key names.
    pub struct BindWindow: 32 {
        pub access: U32,
        pub flags: U32,
        pub new_rkey: U32 = 8,
        pub region_lkey: U32,
        pub address: U64 = 16,
        pub length: U64,
    }

    /// Invalidates a key.
    pub struct LocalInvalidate: 32 {
        pub reserved0: U64,
        pub key: U32 = 8,
        pub reserved1: [u8; 20],
    }

    /// A 32-byte CQE, or the second half of a 64-byte one.
    pub struct Cqe: 32 {
        pub qpn: U32,
        /// Immediate data, the invalidated key, or the P_Key index.
        pub immediate: U32 = 4,
        /// [`CQE_HAS_GRH`] and seven path bits, above the source QP or, for XRC, the SRQ.
        pub source: U32 = 8,
        /// The service level, as in the address vector. A CQ with timestamps has their upper 32 bits here.
        pub level_vlan: U16 = 12,
        pub source_lid: U16,
        pub status: U32 = 16,
        pub byte_count: U32 = 20,
        pub wqe_counter: U16 = 24,
        /// This and the next have a meaning only in an error CQE.
        pub vendor_error: u8,
        pub syndrome: u8 = 27,
        pub reserved: u8,
        pub timestamp_low: U16 = 29,
        pub owner_kind: u8 = 31,
    }
}
