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

/// Objects, methods and attributes that are newer than Linux 6.12, from which the bindings are made.
#[allow(missing_docs)]
mod newer {
    pub const UVERBS_METHOD_QUERY_PORT_SPEED: u32 = 7;
    pub const UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM: u32 = 0;
    pub const UVERBS_ATTR_QUERY_PORT_SPEED_RESP: u32 = 1;

    pub const UVERBS_METHOD_REG_MR: u32 = 5;
    pub const UVERBS_ATTR_REG_MR_HANDLE: u32 = 0;
    pub const UVERBS_ATTR_REG_MR_PD_HANDLE: u32 = 1;
    pub const UVERBS_ATTR_REG_MR_DMA_HANDLE: u32 = 2;
    pub const UVERBS_ATTR_REG_MR_IOVA: u32 = 3;
    pub const UVERBS_ATTR_REG_MR_ADDR: u32 = 4;
    pub const UVERBS_ATTR_REG_MR_LENGTH: u32 = 5;
    pub const UVERBS_ATTR_REG_MR_ACCESS_FLAGS: u32 = 6;
    pub const UVERBS_ATTR_REG_MR_FD: u32 = 7;
    pub const UVERBS_ATTR_REG_MR_FD_OFFSET: u32 = 8;
    pub const UVERBS_ATTR_REG_MR_RESP_LKEY: u32 = 9;
    pub const UVERBS_ATTR_REG_MR_RESP_RKEY: u32 = 10;

    pub const UVERBS_OBJECT_DMAH: u32 = super::UVERBS_OBJECT_ASYNC_EVENT + 1;
    pub const UVERBS_METHOD_DMAH_ALLOC: u32 = 0;
    pub const UVERBS_METHOD_DMAH_FREE: u32 = 1;
    pub const UVERBS_ATTR_ALLOC_DMAH_HANDLE: u32 = 0;
    pub const UVERBS_ATTR_ALLOC_DMAH_CPU_ID: u32 = 1;
    pub const UVERBS_ATTR_ALLOC_DMAH_TPH_MEM_TYPE: u32 = 2;
    pub const UVERBS_ATTR_ALLOC_DMAH_PH: u32 = 3;

    pub const UVERBS_OBJECT_DMABUF: u32 = UVERBS_OBJECT_DMAH + 1;
    pub const UVERBS_METHOD_DMABUF_ALLOC: u32 = 0;
    pub const UVERBS_ATTR_ALLOC_DMABUF_HANDLE: u32 = 0;
    pub const UVERBS_ATTR_ALLOC_DMABUF_PGOFF: u32 = 1;
}
pub use newer::*;
