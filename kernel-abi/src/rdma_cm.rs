//! The commands of `/dev/infiniband/rdma_cm`.

pub use crate::bindings::rdma_cm::*;
