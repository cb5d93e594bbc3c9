//! What is shared with Linux's `rdma_rxe` driver and its devices.

pub use crate::bindings::rxe::*;

layouts! {
    /// A send WQE. Its SGEs or its inline bytes follow.
    pub struct SendWqe: 208 {
        pub id: u64,
        pub reserved: u32,
        pub opcode: u32 = 12,
        pub flags: u32,
        /// Big-endian immediate data, or the key to invalidate.
        pub immediate: u32 = 20,
        /// One of the `*Operands` layouts.
        pub operands: [u64; 4] = 24,
        /// For a datagram, on kernels before 5.16.
        pub vector: AddressVector = 56,
        pub kernel_status: [u32; 2],
        pub remote_address: u64 = 152,
        pub kernel_progress: [u32; 6],
        pub transfer: Transfer = 184,
    }

    /// A receive WQE. Its SGEs follow.
    pub struct ReceiveWqe: 40 {
        pub id: u64,
        pub reserved: u64,
        pub transfer: Transfer = 16,
    }

    /// How much data a WQE has, and how far the kernel has got with it.
    pub struct Transfer: 24 {
        pub length: u32,
        pub remaining: u32,
        pub current_sge: u32,
        pub sges: u32 = 12,
        pub sge_offset: u32,
        pub reserved: u32,
    }

    /// Of a read, a write or an atomic write.
    pub struct RemoteOperands: 32 {
        pub address: u64,
        pub rkey: u32 = 8,
        pub reserved: [u32; 5],
    }

    /// Of a flush.
    pub struct FlushOperands: 32 {
        pub address: u64,
        pub length: u32 = 8,
        pub rkey: u32,
        pub kind: u8 = 16,
        pub level: u8,
        pub reserved: [u8; 14],
    }

    /// Of an atomic.
    pub struct AtomicOperands: 32 {
        pub address: u64,
        pub compare_or_add: u64,
        pub swap: u64,
        pub rkey: u32 = 24,
        pub reserved: u32,
    }

    /// Of a datagram.
    pub struct DatagramOperands: 32 {
        pub qpn: u32,
        pub qkey: u32,
        pub pkey_index: u32,
        pub handle_number: u32 = 12,
        pub reserved: [u32; 4],
    }

    /// Of a bind.
    pub struct BindOperands: 32 {
        pub address: u64,
        pub length: u64,
        pub region_lkey: u32 = 16,
        pub old_rkey: u32,
        pub new_rkey: u32,
        pub access: u32,
    }

    /// The destination of a datagram.
    pub struct AddressVector: 88 {
        pub port: u8,
        pub network: u8,
        pub remote_mac: [u8; 6],
        pub remote_gid: [u8; 16] = 8,
        pub flow_label: u32 = 24,
        pub gid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub reserved: u8,
        pub source: SocketAddress = 32,
        pub destination: SocketAddress = 60,
    }

    /// A `sockaddr_in` or a `sockaddr_in6`.
    pub struct SocketAddress: 28 {
        pub family: u16,
        pub port: u16,
        pub ipv4: [u8; 4] = 4,
        pub ipv6: [u8; 16] = 8,
        pub scope: u32,
    }
}
