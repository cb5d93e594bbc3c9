//! Emulated RoCE NICs, with the part of Linux that drives them.
//!
//! The crate has three layers, and each uses only those above it in this list:
//!
//! - [`fabric`]: the state that processes share, and the network's shape.
//! - [`device`]: the card. It reaches memory, doorbells and interrupts through traits.
//! - [`linux`]: the kernel's part in one process, which implements those traits.

pub mod device;
pub mod fabric;
mod fd;
pub mod linux;
mod report;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use device::model;
pub use fd::PRIVATE_FDS;
pub use linux::{Kernel, Machine, probe, trace};
pub use report::report;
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

/// Locks a mutex. Poison means nothing here, since a panic in a preloaded library ends the process.
pub fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other process will draw.
fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_ne_bytes(bytes))
}

/// The text of a short file, or none. The call does not pass through the interposed C library.
fn read_text(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    let _ = rustix::fs::open(path, rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty())
        .and_then(|file| rustix::io::read(file, rustix::buffer::spare_capacity(&mut bytes)));
    String::from_utf8_lossy(&bytes).into()
}
