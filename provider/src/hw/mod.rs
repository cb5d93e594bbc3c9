//! Memory that a device reads or writes, and the ordering of accesses to it.

mod all_threads;
mod bar;
pub mod barrier;
mod copy;
mod cpu;
mod dma;
mod lock;
mod pool;
mod ring;
mod row;
mod segment;

pub use all_threads::{enable_bias, fence_all_threads, this_thread};
pub use bar::{Access, Mapping, Register};
pub use cpu::{Aside, align_function, by_now, opaque, prefetch, rarely, runs_tuned_code, settled};
pub use dma::{Allocator, DataBuffer, DmaBuffer, DmaSource, Purpose, RecordKind};
pub use lock::{Guard, Held, QueueLock};
pub use pool::{ForkGuard, PagePool};
pub use ring::{Block, Cursor, Record, Ring};
pub use row::{MirroredRows, Row, Rows};
pub use segment::{Lengths, NO, Segment};

/// The system's page size: 4 KiB on x86-64, and up to 64 KiB on aarch64.
pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
