//! What is shared with Linux's `rdma_rxe` driver and its devices.

pub use crate::bindings::rxe::*;
