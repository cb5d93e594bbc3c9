//! Whole pages for rings and doorbell records.
//!
//! They never come from the heap, because keeping a page from `fork` would take its neighbours along.
//! A mapping per ring would cost two system calls, so buffers of one size share a slab of pages.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

/// A slab holds no more than this, unless one buffer does.
const SLAB_BYTES: usize = 4 << 20;
const SLAB_SLOTS: usize = u64::BITS as usize;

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

/// Names a buffer to the pool that gave it out.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    class: u32,
    slab: u32,
    slot: u32,
}

struct SizeClass {
    slot_bytes: usize,
    slabs: Vec<Slab>,
    /// The slabs that have a free slot. It has room for all, so that freeing never allocates.
    open: Vec<u32>,
    /// The slab that fell empty last. It stays mapped for programs that create and destroy in a loop.
    spare: Option<u32>,
}

#[derive(Default)]
struct Slab {
    pages: Option<Pages>,
    taken: u64,
    /// The slots that have ever been taken. The others are still zero.
    dirty: u64,
}

struct Pages {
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
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` kept this range.
        unsafe { (self.fork_guard.release)(self.map.as_mut_ptr().cast(), self.map.len()) };
    }
}

impl SizeClass {
    fn slots(&self) -> usize {
        (SLAB_BYTES / self.slot_bytes).clamp(1, SLAB_SLOTS)
    }

    fn open_slab(&mut self) -> Result<u32> {
        if let Some(&slab) = self.open.last() {
            return Ok(slab);
        }
        let slab = self.slabs.len() as u32;
        self.slabs.try_reserve(1)?;
        self.open.try_reserve(self.slabs.len() + 1)?;
        self.slabs.push(Slab::default());
        self.open.push(slab);
        Ok(slab)
    }

    fn unmap_if_empty(&mut self, slab: u32) {
        if self.slabs[slab as usize].taken == 0 {
            self.slabs[slab as usize] = Slab::default();
        }
    }
}

impl PagePool {
    /// An empty pool.
    pub fn new(fork_guard: ForkGuard) -> Self {
        Self { fork_guard, classes: Mutex::default(), last_ring: Mutex::default() }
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

    /// A zeroed buffer. `bytes` is a multiple of the page size, or a 64th of it.
    pub(super) fn take(&self, bytes: usize) -> Result<(NonNull<u8>, Lease)> {
        let mut classes = self.classes();
        let class_index = classes.iter().position(|class| class.slot_bytes == bytes).unwrap_or(classes.len());
        if class_index == classes.len() {
            classes.try_reserve(1)?;
            classes.push(SizeClass { slot_bytes: bytes, slabs: Vec::new(), open: Vec::new(), spare: None });
        }
        let class = &mut classes[class_index];
        let (slab_index, slots) = (class.open_slab()?, class.slots());
        let slab = &mut class.slabs[slab_index as usize];
        let pages = match &slab.pages {
            Some(pages) => pages,
            None => slab.pages.insert(Pages::new(bytes * slots, self.fork_guard)?),
        };
        let slot = slab.taken.trailing_ones();
        // SAFETY: an open slab has a free slot, which lies inside its pages.
        let buffer = unsafe { NonNull::new_unchecked(pages.map.as_mut_ptr().add(slot as usize * bytes)) };
        if slab.dirty & 1 << slot != 0 {
            // SAFETY: the slot is free, so nothing else uses it.
            unsafe { buffer.write_bytes(0, bytes) };
        }
        slab.taken |= 1 << slot;
        slab.dirty |= 1 << slot;
        if slab.taken.count_ones() as usize == slots {
            class.open.pop();
        }
        Ok((buffer, Lease { class: class_index as u32, slab: slab_index, slot }))
    }

    pub(super) fn give_back(&self, lease: Lease) {
        let class = &mut self.classes()[lease.class as usize];
        if class.slabs[lease.slab as usize].taken.count_ones() as usize == class.slots() {
            class.open.push(lease.slab);
        }
        let slab = &mut class.slabs[lease.slab as usize];
        slab.taken &= !(1 << lease.slot);
        if slab.taken != 0 {
            return;
        }
        if class.slot_bytes > SLAB_BYTES {
            class.unmap_if_empty(lease.slab);
        } else if let Some(former) = class.spare.replace(lease.slab).filter(|&former| former != lease.slab) {
            class.unmap_if_empty(former);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn no_fork_safety(_: *mut c_void, _: usize) -> c_int {
        0
    }

    #[test]
    fn buffers_are_distinct_and_zero_and_their_slabs_go_back_to_the_system() {
        let pool = PagePool::new(ForkGuard { keep: no_fork_safety, release: no_fork_safety });
        let page = crate::hw::page_size();
        for _ in 0..2 {
            let buffers: Vec<_> = (0..3 * SLAB_SLOTS).map(|_| pool.take(page).unwrap()).collect();
            for (buffer, _) in &buffers {
                assert!(buffer.addr().get().is_multiple_of(page));
                // SAFETY: the buffer is a page long, and ours.
                assert_eq!(unsafe { buffer.add(page - 1).replace(0xff) }, 0);
            }
            buffers.into_iter().for_each(|(_, lease)| pool.give_back(lease));
            assert_eq!(pool.classes()[0].slabs.iter().filter(|slab| slab.pages.is_some()).count(), 1);
        }
    }
}
