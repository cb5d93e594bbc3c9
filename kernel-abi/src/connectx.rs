//! What all generations of ConnectX have in common.

use zerocopy::big_endian::{U16, U32, U64};

/// The unit of a WQE's size.
pub const SEGMENT_BYTES: usize = 16;
/// The unit in which the NIC reads a send queue.
pub const BLOCK_BYTES: usize = 64;
/// Set in a data segment's length when the bytes themselves follow that word.
pub const INLINE_DATA: u32 = 1 << 31;
/// In an arming request: only a solicited completion raises the event.
pub const ARM_SOLICITED: u32 = 1 << 24;
/// Where an arming request has its two-bit sequence number.
pub const ARM_SEQUENCE_SHIFT: u32 = 28;
/// Where a UAR has its CQ doorbell.
pub const UAR_CQ_DOORBELL: usize = 0x20;
/// The lkey that ends a receive's scatter list early.
pub const TERMINATOR_LKEY: u32 = 0x100;
/// In a QP's doorbell record: the word that counts receives.
pub const RECORD_RECEIVE: usize = 0;
/// In a CQ's doorbell record: the consumer index.
pub const RECORD_CONSUMER: usize = 0;
/// In a CQ's doorbell record: the last arming request.
pub const RECORD_ARM: usize = 1;
/// QP numbers, SRQ numbers and a CQ's counters have 24 bits.
pub const LOW_24_BITS: u32 = 0xff_ffff;
/// A control segment counts a WQE's segments in six bits.
pub const MOST_SEGMENTS: u32 = 63;

/// The operations of a send WQE.
#[allow(missing_docs)]
pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    /// Up to ConnectX-3.
    pub const BIND: u8 = 0x18;
    /// Up to ConnectX-3.
    pub const LOCAL_INVALIDATE: u8 = 0x1b;
    /// From ConnectX-4 on.
    pub const UMR: u8 = 0x25;
}

/// Why a request failed.
#[allow(missing_docs)]
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_QP_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const WINDOW_BIND: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXCEEDED: u8 = 0x15;
    pub const RNR_RETRIES_EXCEEDED: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
}

layouts! {
    /// The remote memory of a read, a write or an atomic.
    pub struct RemoteAddress: 16 {
        pub address: U64,
        pub rkey: U32 = 8,
        pub reserved: U32,
    }

    /// The operands of an atomic.
    pub struct AtomicOperands: 16 {
        pub swap_or_add: U64,
        pub compare: U64 = 8,
    }

    /// One piece of local memory.
    pub struct DataPointer: 16 {
        pub length: U32,
        pub lkey: U32 = 4,
        pub address: U64 = 8,
    }

    /// The first segment of an SRQ entry, which links the free list.
    pub struct SrqLink: 16 {
        pub reserved0: U16,
        pub next: U16 = 2,
        pub signature: u8,
        pub reserved1: [u8; 11],
    }
}
