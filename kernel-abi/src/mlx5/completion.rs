//! Completion queue entries.

use zerocopy::big_endian::{U16, U32, U64};

/// In [`Cqe::kind_owner`]: flips with each lap of the ring.
pub const CQE_OWNER: u8 = 1;
/// In [`Cqe::kind_owner`]: the data is in the first 32 bytes of this structure.
pub const CQE_HOLDS_32: u8 = 4;
/// In [`Cqe::kind_owner`]: the data is in the first half of a 128-byte entry.
pub const CQE_HOLDS_64: u8 = 8;

/// Values of the upper four bits of [`Cqe::kind_owner`].
#[allow(missing_docs)]
pub mod cqe_kind {
    pub const SENT: u8 = 0;
    pub const WRITE_IMMEDIATE: u8 = 1;
    pub const RECEIVED: u8 = 2;
    pub const RECEIVED_IMMEDIATE: u8 = 3;
    pub const RECEIVED_INVALIDATE: u8 = 4;
    pub const RESIZED: u8 = 5;
    pub const SEND_ERROR: u8 = 13;
    pub const RECEIVE_ERROR: u8 = 14;
    pub const INVALID: u8 = 15;
}

layouts! {
    /// A 64-byte CQE, or the second half of a 128-byte one.
    pub struct Cqe: 64 {
        pub reserved0: [u8; 17],
        pub destination_path_bits: u8 = 17,
        pub reserved1: [u8; 4],
        pub source_lid: U16 = 22,
        /// Bits 28 and 29: the kind of GRH. Bits 24 to 27: the service level, or on RoCE the kind of
        /// network header. Below: the source QP.
        pub flags_source_qpn: U32 = 24,
        pub checksum_status: u8 = 28,
        pub header_types: u8,
        pub vlan: U16,
        /// Version 1 CQEs: the index that the provider gave the QP. Version 0: the SRQ number.
        pub user_index: U32 = 32,
        /// Immediate data, the invalidated key, or the P_Key index.
        pub immediate: U32 = 36,
        pub reserved2: U32,
        pub byte_count: U32 = 44,
        /// In an error CQE, the last two bytes are the vendor's code and the syndrome.
        pub timestamp: U64 = 48,
        /// The request's opcode, above the QP number.
        pub opcode_qpn: U32 = 56,
        pub wqe_counter: U16 = 60,
        pub signature: u8,
        pub kind_owner: u8 = 63,
    }
}
