//! Work queue entries: 16-byte segments, which a send queue groups in 64-byte blocks.

use zerocopy::big_endian::{U16, U32, U64};

/// Set in [`AddressVector::remote_qpn`] when the vector has its full 48 bytes.
pub const EXTENDED_AV: u32 = 1 << 31;
/// Set in [`AddressVector::grh_gid_flow`] when the packet has a GRH. InfiniBand only.
pub const AV_HAS_GRH: u32 = 1 << 30;
/// Where [`AddressVector::grh_gid_flow`] has the source GID index.
pub const AV_GID_INDEX_SHIFT: u32 = 20;

/// Bits of [`Control::flags`].
#[allow(missing_docs)]
pub mod control {
    pub const SOLICITED: u8 = 1 << 1;
    pub const SIGNALED: u8 = 2 << 2;
    pub const SMALL_FENCE: u8 = 1 << 5;
    pub const FENCE: u8 = 4 << 5;
}

/// Bits of [`UmrControl`] and [`MemoryKeyContext`].
#[allow(missing_docs)]
pub mod umr {
    pub const INLINE: u8 = 1 << 7;
    pub const CHECK_FREE: u8 = 1 << 5;
    pub const TRANSLATION_OFFSET: u8 = 1 << 4;
    pub const CHECK_QPN: u8 = 1 << 3;

    pub const MASK_LENGTH: u64 = 1 << 0;
    pub const MASK_START: u64 = 1 << 6;
    pub const MASK_KEY: u64 = 1 << 13;
    pub const MASK_QPN: u64 = 1 << 14;
    pub const MASK_LOCAL_WRITE: u64 = 1 << 18;
    pub const MASK_REMOTE_READ: u64 = 1 << 19;
    pub const MASK_REMOTE_WRITE: u64 = 1 << 20;
    pub const MASK_ATOMIC: u64 = 1 << 21;
    pub const MASK_FREE: u64 = 1 << 29;

    pub const FREE: u8 = 1 << 6;
    pub const ACCESS_LOCAL_WRITE: u8 = 1 << 3;
    pub const ACCESS_REMOTE_READ: u8 = 1 << 4;
    pub const ACCESS_REMOTE_WRITE: u8 = 1 << 5;
    pub const ACCESS_ATOMIC: u8 = 1 << 6;
}

layouts! {
    /// The first segment of a send WQE. Its first eight bytes are also the doorbell.
    pub struct Control: 16 {
        pub opcode_modifier: u8,
        /// The low bits of the block counter at which this WQE starts.
        pub index: U16 = 1,
        pub opcode: u8 = 3,
        /// The QP number, above a byte that counts this WQE's segments.
        pub qpn_segments: U32 = 4,
        pub signature: u8 = 8,
        pub stream: U16,
        pub flags: u8 = 11,
        /// Immediate data, or the key to invalidate or bind.
        pub immediate: U32 = 12,
    }

    /// Names the target SRQ of an XRC request.
    pub struct XrcTarget: 16 {
        pub srq_number: U32,
        pub reserved: [u8; 12],
    }

    /// The destination of a datagram.
    pub struct AddressVector: 48 {
        pub qkey: U32,
        pub reserved0: U32,
        pub remote_qpn: U32 = 8,
        /// The static rate, above four bits of service level (RoCE: three bits, shifted by one).
        pub rate_level: u8 = 12,
        pub source_path_bits: u8,
        /// On RoCE v2, the UDP source port.
        pub remote_lid: U16 = 14,
        pub reserved1: [u8; 4],
        pub remote_mac: [u8; 6] = 20,
        pub traffic_class: u8,
        pub hop_limit: u8,
        pub grh_gid_flow: U32 = 28,
        pub remote_gid: [u8; 16] = 32,
    }

    /// Says which parts of a memory key a UMR request changes.
    pub struct UmrControl: 48 {
        pub flags: u8,
        pub reserved0: [u8; 3],
        pub translation_segments: U16 = 4,
        pub translation_offset: U16,
        pub mask: U64 = 8,
        pub reserved1: [u8; 32],
    }

    /// The new contents of a memory key. Its translation follows, as data pointers.
    pub struct MemoryKeyContext: 64 {
        pub free: u8,
        pub reserved0: u8,
        pub access: u8 = 2,
        pub reserved1: u8,
        /// The QP number, above the key's low byte.
        pub qpn_key: U32 = 4,
        pub reserved2: [u8; 8],
        pub start: U64 = 16,
        pub length: U64 = 24,
        pub reserved3: [u8; 32],
    }
}
