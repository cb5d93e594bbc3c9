//! The commands of `/dev/infiniband/rdma_cm`.

pub use crate::bindings::rdma_cm::*;

layouts! {
    /// The answer to `RDMA_USER_CM_CMD_GET_EVENT`. Before Linux 5.8 it ends at `reserved`.
    pub struct rdma_ucm_event_resp: 336 {
        pub uid: u64,
        pub id: u32,
        pub event: u32,
        pub status: i32,
        /// A [`rdma_ucm_conn_param`], or for a datagram id a [`rdma_ucm_ud_param`].
        pub param: [u8; 304] = 20,
        pub reserved: u32 = 324,
        pub ece: rdma_ucm_ece,
    }
}

const _: () = assert!(size_of::<rdma_ucm_ud_param>() == 304);
