//! Whole pages for rings and doorbell records.
//!
//! They never come from the heap, because keeping a page from `fork` would take its neighbours along.
//! A mapping per ring would cost two system calls, so buffers of one size share a slab of pages.
//!
//! A slab has up to 64 rows. A ring fills its row. Records share theirs, which is a cache line of a page, and are dealt
//! to the rows in turn: the first 64 have a line each.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use super::dma::Lender;
use super::page_size;
use crate::{Error, Result, heap};

/// A slab holds no more than this, unless one buffer does.
const SLAB_BYTES: usize = 4 << 20;
const SLAB_ROWS: usize = u64::BITS as usize;

/// libibverbs' `ibv_dontfork_range` and `ibv_dofork_range`. They do nothing unless fork safety is on.
#[derive(Clone, Copy)]
pub struct ForkGuard {
    /// Keeps a range from children.
    pub keep: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
    /// Undoes that.
    pub release: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
}

/// The pages of one context.
pub struct PagePool {
    fork_guard: ForkGuard,
    classes: Mutex<Vec<SizeClass>>,
    /// A thread, and the bytes of rings that it asked for: what the kernel may refuse to pin.
    last_ring: Mutex<(usize, u64)>,
}

/// A kind of buffer. Only those of one kind share a slab.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    /// A multiple of the page size, or a power of two up to a 64th of it.
    pub bytes: usize,
    /// It is a record that a poller writes, which should not share a line with a poster's.
    pub is_polled: bool,
}

impl Shape {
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
pub(super) struct SlabName {
    pool: &'static PagePool,
    class: u32,
    slab: u32,
}

struct SizeClass {
    shape: Shape,
    /// How many buffers a slab holds.
    slots: u32,
    /// One that is not mapped leaves a gap.
    slabs: Vec<Option<Slab>>,
    /// The slabs that have a free slot. It has room for all, so that freeing never allocates.
    open: Vec<u32>,
    /// The slab that fell empty last. It stays mapped for programs that create and destroy in a loop.
    spare: Option<u32>,
}

struct Slab {
    pages: Pages,
    /// What its buffers point at, to find their way back.
    lender: Box<Lender>,
    /// A word for each column, with a bit for each row.
    taken: Box<[u64]>,
    count: u32,
    /// The rows that have ever been used. The others are still zero.
    dirty: u64,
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

    fn unmap_if_empty(&mut self, slab: u32) {
        self.slabs[slab as usize].take_if(|slab| slab.count == 0);
    }
}

impl PagePool {
    /// An empty pool.
    pub fn new(fork_guard: ForkGuard) -> Self {
        Self { fork_guard, classes: Mutex::default(), last_ring: Mutex::default() }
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

    fn classes(&self) -> MutexGuard<'_, Vec<SizeClass>> {
        self.classes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A zeroed buffer, and its lender, which lives until the buffer is given back.
    pub(super) fn take(&'static self, shape: Shape) -> Result<(NonNull<u8>, NonNull<Lender>)> {
        let mut classes = self.classes();
        let class_index = classes.iter().position(|class| class.shape == shape).unwrap_or(classes.len());
        if class_index == classes.len() {
            classes.try_reserve(1)?;
            let slots = (shape.rows() * shape.columns()) as u32;
            classes.push(SizeClass { shape, slots, slabs: Vec::new(), open: Vec::new(), spare: None });
        }
        let class = &mut classes[class_index];
        let name = SlabName { pool: self, class: class_index as u32, slab: class.open_slab()? };
        let slab = match &mut class.slabs[name.slab as usize] {
            Some(slab) => slab,
            gap => gap.insert(Slab {
                lender: heap::boxed(Lender::pool(name, shape.bytes))?,
                taken: heap::zeroed(shape.columns())?,
                pages: Pages::new(shape.row_bytes() * shape.rows(), self.fork_guard)?,
                count: 0,
                dirty: 0,
            }),
        };
        let column = slab.taken.iter().take_while(|&&rows| rows == u64::MAX).count();
        let row = slab.taken[column].trailing_ones() as usize;
        let offset = (row + shape.first_row()) % SLAB_ROWS * shape.row_bytes() + column * shape.bytes;
        // SAFETY: an open slab has a free slot, which lies inside its pages.
        let buffer = unsafe { NonNull::new_unchecked(slab.pages.map.as_mut_ptr().add(offset)) };
        if slab.dirty & 1 << row != 0 {
            // SAFETY: the slot is free, so nothing else uses it.
            unsafe { buffer.write_bytes(0, shape.bytes) };
        }
        slab.taken[column] |= 1 << row;
        slab.dirty |= 1 << row;
        slab.count += 1;
        if slab.count == class.slots {
            class.open.pop();
        }
        Ok((buffer, NonNull::from(&*slab.lender)))
    }
}

impl SlabName {
    /// Frees a buffer of this slab.
    pub(super) fn give_back(self, buffer: NonNull<u8>) {
        let class = &mut self.pool.classes()[self.class as usize];
        let Some(slab) = &mut class.slabs[self.slab as usize] else { return };
        if slab.count == class.slots {
            class.open.push(self.slab);
        }
        let (offset, row_bytes) =
            (buffer.addr().get() - slab.pages.map.as_ptr().addr(), class.shape.row_bytes());
        let row = (offset / row_bytes + SLAB_ROWS - class.shape.first_row()) % SLAB_ROWS;
        slab.taken[offset % row_bytes / class.shape.bytes] &= !(1 << row);
        slab.count -= 1;
        if slab.count != 0 {
            return;
        }
        if row_bytes > SLAB_BYTES {
            class.unmap_if_empty(self.slab);
        } else if let Some(former) = class.spare.replace(self.slab).filter(|&former| former != self.slab) {
            class.unmap_if_empty(former);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::hw::{DmaBuffer, DmaSource, Purpose, RecordKind};

    extern "C" fn no_fork_safety(_: *mut c_void, _: usize) -> c_int {
        0
    }

    fn source() -> DmaSource {
        let pool = PagePool::new(ForkGuard { keep: no_fork_safety, release: no_fork_safety });
        DmaSource { pool: Box::leak(Box::new(pool)), allocator: None }
    }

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

    #[test]
    fn buffers_are_distinct_and_zero_and_their_slabs_go_back_to_the_system() {
        let source = source();
        for _ in 0..2 {
            let buffers: Vec<_> = (0..3 * SLAB_ROWS).map(|_| source.pages(1, Purpose(0)).unwrap()).collect();
            soil(&buffers, page_size());
            drop(buffers);
            assert_eq!(source.pool.classes()[0].slabs.iter().flatten().count(), 1);
        }
    }

    #[test]
    fn records_fill_a_page_but_the_first_have_a_line_each() {
        for (bytes, source) in [4, 8, 64].map(|bytes| (bytes, source())) {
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
