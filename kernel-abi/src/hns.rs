//! What is shared with Linux's `hns_roce` driver and its devices.

pub use crate::bindings::hns::*;
