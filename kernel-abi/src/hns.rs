//! What is shared with Linux's `hns_roce` driver and with HiSilicon's hip08 and hip09. All of it is little-endian.

pub use crate::bindings::hns::*;

/// The `hw_ver` of hip08.
pub const HIP08: u32 = 0x100;
/// The `hw_ver` of hip09.
pub const HIP09: u32 = 0x130;
/// Each ring in a buffer starts on a page of this size, whatever the system's is.
pub const NIC_PAGE_BYTES: u32 = 4096;
/// The size of a send WQE.
pub const WQE_BYTES: u32 = 64;
/// The size of an [`Sge`].
pub const SGE_BYTES: u32 = 16;
/// How many SGEs follow a [`ConnectedWqe`]. The others, and all of a datagram's, are in the extended SGE ring.
pub const SGES_IN_WQE: u32 = 2;
/// How much inline data follows a [`ConnectedWqe`]. Longer data is in the extended SGE ring.
pub const INLINE_IN_WQE: u32 = SGES_IN_WQE * SGE_BYTES;
/// How much inline data the spare fields of a [`DatagramWqe`] hold.
pub const INLINE_IN_DATAGRAM: u32 = 8;
/// How much of a message follows the [`Cqe`] in a 64-byte entry.
pub const DATA_IN_CQE: u32 = 32;
/// The length of the SGE that ends a receive WQE on hip08.
pub const END_OF_LIST: u32 = 1 << 31;
/// Queue numbers, SGE indexes and consumer indexes have 24 bits.
pub const LOW_24_BITS: u32 = 0xff_ffff;
/// The highest service level.
pub const HIGHEST_LEVEL: u8 = 7;
/// The `tc_mode` in which the kernel derives the service level from the traffic class.
pub const LEVEL_FROM_DSCP: u8 = 1;
/// Where the context's page has the doorbell register that all its queues share.
pub const DOORBELL_OFFSET: usize = 0x230;
/// The size of a QP's own window, which takes its doorbells and whole WQEs.
pub const DIRECT_WINDOW_BYTES: usize = 1 << 16;

/// The lowest five bits of a send WQE, and of its CQE.
#[allow(missing_docs)]
pub mod opcode {
    pub const MASK: u32 = 0x1f;
    pub const SEND: u32 = 0;
    pub const SEND_INVALIDATE: u32 = 1;
    pub const SEND_IMMEDIATE: u32 = 2;
    pub const WRITE: u32 = 3;
    pub const WRITE_IMMEDIATE: u32 = 4;
    pub const READ: u32 = 5;
    pub const COMPARE_SWAP: u32 = 6;
    pub const FETCH_ADD: u32 = 7;
}

/// The other bits of a send WQE's first word.
#[allow(missing_docs)]
pub mod control {
    /// Set in a WQE of an even lap, and clear in one of an odd lap. It makes the WQE the NIC's.
    pub const OWNER: u32 = 1 << 7;
    pub const SIGNALED: u32 = 1 << 8;
    pub const FENCE: u32 = 1 << 9;
    pub const STRONG_ORDER: u32 = 1 << 10;
    pub const SOLICITED: u32 = 1 << 11;
    pub const INLINE: u32 = 1 << 12;
    /// All that only a direct WQE has.
    pub const DIRECT_FIELDS: u32 = direct(u16::MAX, 0xf);

    /// The fields by which a direct WQE stands in for a doorbell.
    pub const fn direct(posted: u16, level: u8) -> u32 {
        1 << 31 | (posted as u32) << 15 | (level as u32 >> 2) << 13 | (level as u32 & 3) << 5
    }
}

/// In `first_extended`: the inline data is in the extended SGE ring.
pub const INLINE_EXTENDED: u32 = 1 << 31;

/// What a [`Doorbell`] is about.
#[allow(missing_docs)]
pub mod ring {
    pub const SEND: u32 = 0;
    pub const RECEIVE: u32 = 1;
    pub const SHARED_RECEIVE: u32 = 2;
    pub const CONSUME: u32 = 3;
    pub const ARM: u32 = 4;

    /// Where the parameter of a send doorbell has the service level.
    pub const LEVEL_SHIFT: u32 = 16;
    /// In the parameter of an arming doorbell: only a solicited completion raises the event.
    pub const SOLICITED: u32 = 1 << 24;
    /// Where the parameter of a CQ's doorbells has its two-bit sequence number.
    pub const SEQUENCE_SHIFT: u32 = 25;
}

/// Bits of [`Cqe::kind`], and the opcodes of receives.
#[allow(missing_docs)]
pub mod cqe_kind {
    /// The NIC has put the message over the receive WQE.
    pub const DATA_IN_WQE: u8 = 1 << 5;
    pub const IS_RECEIVE: u8 = 1 << 6;
    /// Set in an entry of an even lap.
    pub const OWNER: u8 = 1 << 7;

    pub const WRITE_IMMEDIATE: u8 = 0;
    pub const RECEIVED: u8 = 1;
    pub const RECEIVED_IMMEDIATE: u8 = 2;
    pub const RECEIVED_INVALIDATE: u8 = 3;
}

/// In [`Cqe::srq_flags`]: the message is in the second half of the entry.
pub const CQE_HOLDS_DATA: u32 = 3 << 24;
/// In [`Cqe::source`]: the buffer starts with a network header.
pub const CQE_HAS_GRH: u32 = 1 << 30;
/// In [`Cqe::packet_vlan`]: the packet had a VLAN tag.
pub const CQE_HAS_VLAN: u16 = 1 << 14;
/// Where [`Cqe::packet_vlan`] has the 12 bits of the VLAN id.
pub const CQE_VLAN_SHIFT: u32 = 2;

/// The lowest two bits of [`Cqe::packet_vlan`].
#[allow(missing_docs)]
pub mod packet {
    pub const ROCE_V1: u16 = 0;
    pub const IPV4: u16 = 1;
    pub const IPV6: u16 = 2;
}

/// Values of [`Cqe::status`].
#[allow(missing_docs)]
pub mod status {
    pub const SUCCESS: u8 = 0x00;
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_QP_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const KEY_OPERATION: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXCEEDED: u8 = 0x15;
    pub const RNR_RETRIES_EXCEEDED: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
    /// The one failure that leaves the QP running.
    pub const GENERAL: u8 = 0x23;
    pub const XRC_VIOLATION: u8 = 0x24;
}

layouts! {
    /// One 64-bit store to a doorbell register.
    pub struct Doorbell: 8 {
        /// One of [`ring`], above the queue's number.
        pub command_queue: u32,
        /// A 16-bit count of requests or a 24-bit count of CQEs, and the other fields of [`ring`].
        pub parameter: u32 = 4,
    }

    /// A buffer, in a WQE or in the extended SGE ring.
    pub struct Sge: 16 {
        pub length: u32,
        pub lkey: u32 = 4,
        pub address: u64 = 8,
    }

    /// The first half of an RC or XRC WQE. The second has SGEs, inline data, or one SGE and [`AtomicOperands`].
    pub struct ConnectedWqe: 32 {
        /// An [`opcode`], and bits of [`control`].
        pub control: u32,
        pub length: u32 = 4,
        /// Immediate data, or the key for the peer to invalidate.
        pub immediate: u32 = 8,
        /// The count of SGEs, above the target SRQ of an XRC request.
        pub sges_srq: u32 = 12,
        /// The index of the WQE's first entry in the extended SGE ring, and [`INLINE_EXTENDED`].
        pub first_extended: u32 = 16,
        pub rkey: u32 = 20,
        pub remote_address: u64 = 24,
    }

    /// The operands of an atomic.
    pub struct AtomicOperands: 16 {
        pub swap_or_add: u64,
        pub compare: u64 = 8,
    }

    /// A UD WQE. Short inline data takes the fields that describe SGEs: see [`DatagramWqe::with_data`].
    pub struct DatagramWqe: 64 {
        pub control: u32,
        pub length: u32 = 4,
        pub immediate: u32 = 8,
        /// The count of SGEs, above the number of the address handle's protection domain.
        pub sges_pd: u32 = 12,
        pub first_extended: u32 = 16,
        /// The UDP source port, in the upper half.
        pub source_port: u32 = 20,
        pub qkey: u32 = 24,
        pub remote_qpn: u32 = 28,
        pub vlan: u16 = 32,
        pub hop_limit: u8,
        /// With RoCE v2, only the six bits of the DSCP.
        pub traffic_class: u8 = 35,
        /// The service level, above the 20 bits of the flow label.
        pub level_flow: u32 = 36,
        pub remote_mac: [u8; 6] = 40,
        pub gid_index: u16 = 46,
        pub remote_gid: [u8; 16] = 48,
    }

    /// A 32-byte CQE, or the first half of a 64-byte one.
    pub struct Cqe: 32 {
        /// The opcode, and bits of [`cqe_kind`].
        pub kind: u8,
        pub status: u8 = 1,
        pub wqe_index: u16 = 2,
        /// Immediate data, or the invalidated key.
        pub immediate: u32 = 4,
        /// [`CQE_HOLDS_DATA`], above the SRQ of an XRC receive.
        pub srq_flags: u32 = 8,
        /// The vendor's detail of the status, above the QP number.
        pub detail_qpn: u32 = 12,
        pub byte_count: u32 = 16,
        pub source_mac: [u8; 6] = 20,
        pub packet_vlan: u16 = 26,
        /// [`CQE_HAS_GRH`] and three bits of service level, above the source QP.
        pub source: u32 = 28,
    }
}

impl Doorbell {
    /// The word to store.
    #[inline(always)]
    pub const fn word(command: u32, queue: u32, parameter: u32) -> u64 {
        zerocopy::transmute!(Self { command_queue: command << 24 | queue, parameter })
    }
}

impl DatagramWqe {
    /// Puts eight bytes of inline data into fields that are zero: two, one, three and two bytes at a time.
    #[inline(always)]
    pub const fn with_data(self, data: u64) -> Self {
        Self {
            length: self.length | (data as u32) << 16,
            sges_pd: self.sges_pd | ((data >> 16) as u32) << 24,
            first_extended: self.first_extended | (data >> 24) as u32 & LOW_24_BITS,
            source_port: self.source_port | (data >> 48) as u32,
            ..self
        }
    }
}

layouts! {
    /// openEuler's longer `hns_roce_ib_alloc_ucontext_resp`, which has the same ABI version as Linux's.
    pub struct OpenEulerContext: 56 {
        /// What Linux answers too.
        pub common: [u32; 8],
        pub dca_qps: u32 = 32,
        pub dca_mmap_size: u32,
        pub dca_mmap_key: u64,
        /// Where `mmap` finds the page that says whether the NIC is being reset. It is never 0.
        pub reset_mmap_key: u64 = 48,
    }
}
