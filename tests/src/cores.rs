//! A bound on how many busy-polling pairs run at once.

use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::artefacts::target_directory;

/// Waits until two cores are free of other tests' busy-polling programs, and keeps them until dropped.
///
/// [`Setup::pair`](crate::Setup::pair) calls it itself.
#[must_use]
pub fn reserve_two_cores() -> impl Sized {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let slots = thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).max(1));
    let slot = NEXT.fetch_add(1, Ordering::Relaxed) % slots;
    // A file lock, because some runners give each test its own process.
    let lock = File::create(target_directory().join(format!("cores-{slot}.lock"))).expect("a lock file");
    lock.lock().expect("a file lock");
    lock
}
