//! Whole pages for rings and doorbell records.
//!
//! They never come from the heap, because keeping a page from `fork` would take its neighbours along.
//! A mapping per ring would cost two system calls, so buffers of one size share a slab of pages.
//!
//! A slab has up to 64 rows. A ring fills its row. Records share theirs, which is a cache line of a page, and are dealt
//! to the rows in turn: the first 64 have a line each.
//!
//! A freed buffer keeps its pages for the next one, until the pool has more than [`MOST_IDLE_BYTES`] of such pages.
//! Then it returns them all to the system, so one system call serves many buffers.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use triomphe::Arc;

use super::dma::BufferOwner;
use super::{heap, page_size};
use crate::{Error, Result};

/// A slab holds no more than this, unless one buffer does.
const SLAB_BYTES: usize = 4 << 20;
const SLAB_ROWS: usize = u64::BITS as usize;
/// How much memory of freed buffers is kept, for programs that create and destroy queues in a loop.
const MOST_IDLE_BYTES: usize = 8 << 20;

type RangeFunction = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

/// Keeps pinned pages from a child of `fork`, if fork safety is on.
#[derive(Clone, Copy)]
pub struct ForkGuard {
    keep: RangeFunction,
    release: RangeFunction,
}

impl ForkGuard {
    /// # Safety
    /// The functions must be libibverbs' `ibv_dontfork_range` and `ibv_dofork_range`, and stay loaded.
    pub unsafe fn new(keep: RangeFunction, release: RangeFunction) -> Self {
        Self { keep, release }
    }
}

/// The pages of one context.
pub struct PagePool {
    fork_guard: ForkGuard,
    slabs: Mutex<Slabs>,
    /// A thread, and the bytes of rings that it asked for: what the kernel may refuse to pin.
    last_ring: Mutex<(usize, u64)>,
}

/// Only buffers of one kind share a slab.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct BufferKind {
    /// A multiple of the page size, or a power of two up to a 64th of it.
    pub bytes: usize,
    /// It is a record that a poller writes, which should not share a line with a poster's.
    pub is_polled: bool,
}

impl BufferKind {
    fn row_bytes(self) -> usize {
        self.bytes.max(page_size() / SLAB_ROWS)
    }

    fn rows(self) -> usize {
        (SLAB_BYTES / self.row_bytes()).clamp(1, SLAB_ROWS)
    }

    /// Which row is used first. On Zen 3 a load from the start of any page waits for every `sfence` before it, and arming
    /// a CQ loads its record.
    fn first_row(self) -> usize {
        usize::from(self.bytes < page_size())
    }

    fn columns(self) -> usize {
        self.row_bytes() / self.bytes
    }
}

/// Names a slab to the pool that has it.
#[derive(Clone, Copy)]
pub(super) struct SlabId {
    pool: &'static PagePool,
    class: u32,
    slab: u32,
}

#[derive(Default)]
struct Slabs {
    classes: Vec<SizeClass>,
    /// The sum of [`Slab::idle_bytes`].
    idle_bytes: usize,
}

struct SizeClass {
    kind: BufferKind,
    /// How many buffers a slab holds.
    slots: u32,
    /// One that is not mapped leaves a gap.
    slabs: Vec<Option<Slab>>,
    /// The slabs that have a free slot. It has room for all, so that freeing never allocates.
    open: Vec<u32>,
}

struct Slab {
    pages: Pages,
    /// Shared by its buffers, which find the slab through it.
    owner: Arc<BufferOwner>,
    /// A word for each column, with a bit for each row.
    taken: Box<[u64]>,
    count: u32,
    /// The rows that have been written since the system last took their pages.
    resident: u64,
}

impl Slab {
    /// The rows whose pages hold no buffer, but still take memory. Records share one page, which goes with the slab.
    fn idle_rows(&self, kind: BufferKind) -> u64 {
        if kind.bytes < page_size() && self.count != 0 { 0 } else { self.resident & !self.taken[0] }
    }

    fn idle_bytes(&self, kind: BufferKind) -> usize {
        (self.idle_rows(kind).count_ones() as usize * kind.row_bytes()).next_multiple_of(page_size())
    }

    /// Returns the pages of freed rings to the system, each run of neighbours at once.
    fn release_idle_rows(&mut self, kind: BufferKind) {
        let mut idle = self.idle_rows(kind);
        self.resident &= !idle;
        while idle != 0 {
            let first = idle.trailing_zeros();
            let rows = (idle >> first).trailing_ones();
            idle &= u64::MAX.checked_shl(first + rows).unwrap_or(0);
            let [offset, bytes] = [first, rows].map(|rows| rows as usize * kind.bytes);
            // SAFETY: no buffer lies in these pages.
            unsafe {
                // It fails under `mlockall`, and `take` counts on the rows being zero.
                if self.pages.map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, bytes).is_err() {
                    self.pages.map.as_mut_ptr().add(offset).write_bytes(0, bytes);
                }
            }
        }
    }
}

/// An anonymous mapping that is kept from `fork`.
pub(super) struct Pages {
    map: MmapRaw,
    fork_guard: ForkGuard,
}

impl Pages {
    fn new(bytes: usize, fork_guard: ForkGuard) -> Result<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        // SAFETY: the range is this mapping.
        if unsafe { (fork_guard.keep)(map.as_mut_ptr().cast(), bytes) } != 0 {
            return Err(Error::NO_MEMORY);
        }
        Ok(Self { map, fork_guard })
    }

    pub(super) fn address(&self) -> u64 {
        self.map.as_ptr() as u64
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` kept this range.
        unsafe { (self.fork_guard.release)(self.map.as_mut_ptr().cast(), self.map.len()) };
    }
}

impl SizeClass {
    fn open_slab(&mut self) -> Result<u32> {
        if let Some(&slab) = self.open.last() {
            return Ok(slab);
        }
        let slab = self.slabs.len() as u32;
        self.slabs.try_reserve(1)?;
        self.open.try_reserve(self.slabs.len() + 1)?;
        self.slabs.push(None);
        self.open.push(slab);
        Ok(slab)
    }

    /// Returns all idle memory to the system. Only a slab with a free slot has any.
    fn trim(&mut self) {
        for &index in &self.open {
            match &mut self.slabs[index as usize] {
                Some(slab) if slab.count != 0 => slab.release_idle_rows(self.kind),
                empty => *empty = None,
            }
        }
    }
}

impl PagePool {
    /// An empty pool.
    pub fn new(fork_guard: ForkGuard) -> Self {
        Self { fork_guard, slabs: Mutex::default(), last_ring: Mutex::default() }
    }

    /// Pages that are in no slab.
    pub(super) fn map(&self, bytes: usize) -> Result<Pages> {
        Pages::new(bytes, self.fork_guard)
    }

    pub(super) fn note_ring(&self, bytes: usize) {
        *self.last_ring.lock().unwrap_or_else(PoisonError::into_inner) = (super::this_thread(), bytes as u64);
    }

    pub(crate) fn take_last_ring(&self) -> Option<u64> {
        let (thread, bytes) =
            std::mem::take(&mut *self.last_ring.lock().unwrap_or_else(PoisonError::into_inner));
        (thread == super::this_thread()).then_some(bytes)
    }

    fn slabs(&self) -> MutexGuard<'_, Slabs> {
        self.slabs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A zeroed buffer, which is the caller's until [`SlabId::give_back`].
    pub(super) fn take(&'static self, kind: BufferKind) -> Result<(NonNull<u8>, Arc<BufferOwner>)> {
        let mut slabs = self.slabs();
        let Slabs { classes, idle_bytes } = &mut *slabs;
        let class_index = classes.iter().position(|class| class.kind == kind).unwrap_or(classes.len());
        if class_index == classes.len() {
            classes.try_reserve(1)?;
            let slots = (kind.rows() * kind.columns()) as u32;
            classes.push(SizeClass { kind, slots, slabs: Vec::new(), open: Vec::new() });
        }
        let class = &mut classes[class_index];
        let id = SlabId { pool: self, class: class_index as u32, slab: class.open_slab()? };
        let slab = match &mut class.slabs[id.slab as usize] {
            Some(slab) => slab,
            gap => gap.insert(Slab {
                owner: heap::shared(BufferOwner::Slab(id, kind.bytes))?,
                taken: heap::zeroed(kind.columns())?,
                pages: Pages::new(kind.row_bytes() * kind.rows(), self.fork_guard)?,
                count: 0,
                resident: 0,
            }),
        };
        let column = slab.taken.iter().take_while(|&&rows| rows == u64::MAX).count();
        let row = slab.taken[column].trailing_ones() as usize;
        let offset = (row + kind.first_row()) % SLAB_ROWS * kind.row_bytes() + column * kind.bytes;
        // SAFETY: an open slab has a free slot, which lies inside its pages.
        let buffer = unsafe { NonNull::new_unchecked(slab.pages.map.as_mut_ptr().add(offset)) };
        let is_untouched = slab.resident & 1 << row == 0;
        *idle_bytes -= slab.idle_bytes(kind);
        slab.taken[column] |= 1 << row;
        slab.resident |= 1 << row;
        slab.count += 1;
        *idle_bytes += slab.idle_bytes(kind);
        if slab.count == class.slots {
            class.open.pop();
        }
        let owner = slab.owner.clone();
        drop(slabs);
        // Untouched pages are zero already, but must take a write fault too. Linux pins a ring without asking for
        // write access, and some of its builds then give the NIC the shared zero page, which our first store would
        // replace. From Linux 5.14, one call takes all the faults ahead of the stores.
        // SAFETY: the slot is the caller's from now on.
        unsafe {
            if is_untouched && kind.bytes > page_size() {
                libc::madvise(buffer.as_ptr().cast(), kind.bytes, libc::MADV_POPULATE_WRITE);
                (0..kind.bytes).step_by(page_size()).for_each(|page| buffer.add(page).write_volatile(0));
            } else {
                buffer.write_bytes(0, kind.bytes);
            }
        }
        Ok((buffer, owner))
    }
}

impl SlabId {
    /// Frees a buffer of this slab.
    ///
    /// # Safety
    /// Nothing may use the buffer again.
    pub(super) unsafe fn give_back(self, buffer: NonNull<u8>) {
        let Slabs { classes, idle_bytes } = &mut *self.pool.slabs();
        let class = &mut classes[self.class as usize];
        let Some(slab) = &mut class.slabs[self.slab as usize] else { return };
        if slab.count == class.slots {
            class.open.push(self.slab);
        }
        let (offset, row_bytes) =
            (buffer.addr().get() - slab.pages.map.as_ptr().addr(), class.kind.row_bytes());
        let row = (offset / row_bytes + SLAB_ROWS - class.kind.first_row()) % SLAB_ROWS;
        *idle_bytes -= slab.idle_bytes(class.kind);
        slab.taken[offset % row_bytes / class.kind.bytes] &= !(1 << row);
        slab.count -= 1;
        *idle_bytes += slab.idle_bytes(class.kind);
        if *idle_bytes > MOST_IDLE_BYTES {
            classes.iter_mut().for_each(SizeClass::trim);
            *idle_bytes = 0;
        }
    }
}

#[cfg(test)]
impl super::DmaSource {
    pub fn for_tests() -> Self {
        extern "C" fn no_fork_safety(_: *mut c_void, _: usize) -> c_int {
            0
        }
        let pool = PagePool::new(ForkGuard { keep: no_fork_safety, release: no_fork_safety });
        Self { pool: Box::leak(Box::new(pool)), allocator: None }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::hw::{DmaBuffer, DmaSource, Purpose, RecordKind};

    /// Checks that the buffers are zero and apart, and leaves them dirty.
    fn soil(buffers: &[DmaBuffer], bytes: usize) {
        for buffer in buffers {
            assert!(buffer.address().is_multiple_of(bytes as u64));
            // SAFETY: the buffer is that long, and ours.
            let memory = unsafe { std::slice::from_raw_parts_mut(buffer.address() as *mut u8, bytes) };
            assert!(memory.iter().all(|&byte| byte == 0));
            memory.fill(0xff);
        }
    }

    /// How many of the `bytes` at `address` take memory. Unmapped ones do not.
    fn resident_bytes(address: u64, bytes: usize) -> usize {
        let is_resident = |&page: &u64| {
            // Under qemu-user the answer has a byte for each of the host's pages, which may be smaller.
            let mut answer = vec![0u8; page_size() / 4096];
            // SAFETY: no page is smaller than 4 KiB, and the range is only looked at.
            unsafe { libc::mincore(page as *mut c_void, page_size(), answer.as_mut_ptr()) };
            answer[0] & 1 != 0
        };
        (address..address + bytes as u64).step_by(page_size()).filter(is_resident).count() * page_size()
    }

    #[test]
    fn rings_are_written_before_use_and_freed_ones_go_back_to_the_system() {
        const RING: usize = 64 << 10;
        let source = DmaSource::for_tests();
        let mut kept = Vec::new();
        for _ in 0..2 {
            let mut rings: Vec<_> = (0..512).map(|_| source.pages(RING, Purpose(0)).unwrap()).collect();
            assert!(rings.iter().all(|ring| resident_bytes(ring.address(), RING) == RING));
            soil(&rings, page_size());
            // One ring in each slab stays, so that no slab can be unmapped.
            kept.extend((0..8).map(|slab| rings.remove(slab * (SLAB_ROWS - 1))));
            let freed: Vec<_> = rings.into_iter().map(|ring| ring.address()).collect();
            assert!(freed.iter().map(|&ring| resident_bytes(ring, RING)).sum::<usize>() <= MOST_IDLE_BYTES);
        }
        // SAFETY: the rings are ours, and `soil` has filled their first pages.
        assert!(kept.iter().all(|ring| unsafe { *(ring.address() as *const u8) } == 0xff));
    }

    #[test]
    fn a_ring_that_is_freed_and_made_again_keeps_its_pages() {
        let source = DmaSource::for_tests();
        let address = source.pages(1 << 20, Purpose(0)).unwrap().address();
        for _ in 0..20 {
            assert_eq!(resident_bytes(address, 1 << 20), 1 << 20);
            assert_eq!(source.pages(1 << 20, Purpose(0)).unwrap().address(), address);
        }
    }

    #[test]
    fn records_fill_a_page_but_the_first_have_a_line_each() {
        for (bytes, source) in [4, 8, 64].map(|bytes| (bytes, DmaSource::for_tests())) {
            let take = |kind, count| {
                (0..count).map(|_| source.record(kind, Purpose(0)).unwrap()).collect::<Vec<_>>()
            };
            let spread = |records: &[DmaBuffer], unit: usize| {
                records.iter().map(|record| record.address() / unit as u64).collect::<HashSet<_>>().len()
            };
            let mut records = take(RecordKind::Posted(bytes), page_size() / bytes);
            soil(&records, bytes);
            assert!(!records[0].address().is_multiple_of(page_size() as u64));
            assert_eq!((spread(&records[..64], 64), spread(&records, page_size())), (64, 1));

            records.drain(5..50);
            records.extend(take(RecordKind::Polled(bytes), 1));
            assert_eq!(spread(&records, page_size()), 2);
            let again = take(RecordKind::Posted(bytes), 45);
            soil(&again, bytes);
            records.extend(again);
            assert_eq!((spread(&records, bytes), spread(&records, page_size())), (records.len(), 2));
        }
    }
}
