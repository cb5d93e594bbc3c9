//! The commands of `/dev/infiniband/uverbsN`.

pub use crate::bindings::uverbs::*;

/// `_IOWR(0x1b, 1, struct ib_uverbs_ioctl_hdr)`.
pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

layouts! {
    /// The start of an ioctl's argument. `num_attrs` attributes follow it.
    pub struct ib_uverbs_ioctl_hdr: 24 {
        pub length: u16,
        pub object_id: u16,
        pub method_id: u16,
        pub num_attrs: u16,
        pub reserved1: u64,
        pub driver_id: u32 = 16,
        pub reserved2: u32,
    }

    /// One argument of an ioctl method.
    pub struct ib_uverbs_attr: 16 {
        pub attr_id: u16,
        pub len: u16,
        pub flags: u16,
        pub elem_id: u8 = 6,
        pub reserved: u8,
        /// A handle, a descriptor, a pointer, or an input of up to 8 bytes itself.
        pub data: u64 = 8,
    }

    /// A completion in the kernel's generic form.
    pub struct ib_uverbs_wc: 48 {
        pub wr_id: u64,
        pub status: u32,
        pub opcode: u32,
        pub vendor_err: u32,
        pub byte_len: u32,
        /// Big-endian immediate data, or the invalidated key.
        pub ex: u32 = 24,
        pub qp_num: u32,
        pub src_qp: u32,
        pub wc_flags: u32,
        pub pkey_index: u16 = 40,
        pub slid: u16,
        pub sl: u8,
        pub dlid_path_bits: u8,
        pub port_num: u8,
        pub reserved: u8,
    }

    /// `IB_USER_VERBS_CMD_POST_SEND`, without its list of requests.
    pub struct ib_uverbs_post_send: 24 {
        pub response: u64,
        pub qp_handle: u32,
        pub wr_count: u32,
        pub sge_count: u32,
        pub wqe_size: u32,
    }
}
