//! Memory that a device reads or writes, the ordering of accesses to it, and the queue lock.

mod all_threads;
mod bar;
pub mod barrier;
mod copy;
mod cpu;
mod dma;
pub mod heap;
mod lock;
mod pool;
mod ring;
mod segment;

pub use all_threads::{enable_bias, this_thread};
pub use bar::{Access, BlockRegister, Mapping, Register};
pub use cpu::{align_function, map_inlined, prefetch, rarely, runs_tuned_code};
pub use dma::{Allocator, DataBuffer, DmaBuffer, DmaSource, Purpose, RecordKind};
pub use lock::{Guard, QueueLock};
pub use pool::{ForkGuard, PagePool};
pub use ring::{DoorbellRecord, Ring, RingEntry, SharedArray, Wqebb};
pub use segment::{NO, Segment};

/// The system's page size: 4 KiB on x86-64, and up to 64 KiB on aarch64.
pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
