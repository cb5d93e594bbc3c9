//! What is shared with Linux's `mlx4_ib` driver and its devices.

pub use crate::bindings::mlx4::*;
