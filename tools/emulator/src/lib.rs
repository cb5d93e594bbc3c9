//! Emulated RoCE NICs, with the part of Linux that drives them.
//!
//! Every process runs its own [`kernel`], which answers the [`uverbs`] commands. What the processes
//! have in common is the [`fabric`], in shared memory. The process that rings a doorbell runs the
//! [`engine`], which plays both ends of the link. A [`model`] holds all that is particular to one NIC.
//! The [`network`] gives ports their addresses, and [`cm`] connects programs by them.

pub mod cm;
pub mod engine;
pub mod fabric;
pub mod kernel;
pub mod memory;
pub mod model;
pub mod network;
pub mod probe;
mod stack;
pub mod trace;
pub mod uverbs;

pub use kernel::{Kernel, Machine};
pub use rustix::io::Errno;

/// Most things fail as Linux does, with an errno.
pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// A list that is mostly short, and then needs no heap.
pub type Few<T> = smallvec::SmallVec<[T; 3]>;

/// Bytes of a WQE, which mostly has one block.
pub type WqeBytes = smallvec::SmallVec<[u8; 64]>;

/// Fails with `error` unless `condition` holds.
pub fn require(condition: bool, error: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(error) }
}

/// Nanoseconds on the clock that all processes of a fabric share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
