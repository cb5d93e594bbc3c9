//! Buffers that the kernel pins for the device: from the context's pages, or from the program's allocator.

use std::ffi::c_void;
use std::ptr::NonNull;

use ferroce_verbs_abi::ibv_pd;

use super::pool::Lease;
use super::{PagePool, Record, Ring, page_size};
use crate::{Error, Result};

/// `IBV_ALLOCATOR_USE_DEFAULT`: the program leaves this buffer to us.
const USE_DEFAULT: usize = usize::MAX;
const RECORD_BYTES: usize = 8;

/// The allocation callbacks of a parent domain.
pub struct Allocator {
    /// The parent domain, as the callbacks know it.
    pub domain: *mut ibv_pd,
    /// The program's own argument.
    pub argument: *mut c_void,
    /// Takes the size, the alignment and the [`Purpose`].
    pub alloc: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    /// Takes the buffer and the [`Purpose`].
    pub free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
}

/// Tells an [`Allocator`] what a buffer is for: the driver's id, above 32 bits that the driver defines.
#[derive(Clone, Copy)]
pub struct Purpose(pub u64);

/// Where an object's buffers come from.
#[derive(Clone, Copy)]
pub struct DmaSource {
    /// The context's pages.
    pub pool: &'static PagePool,
    /// Asked first, if there is one.
    pub allocator: Option<&'static Allocator>,
}

/// Zeroed memory for a device to use. It must outlive the kernel object that it was given to.
pub struct DmaBuffer {
    start: NonNull<u8>,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Pool(&'static PagePool, Lease),
    Program(&'static Allocator, Purpose),
}

// SAFETY: the buffer is plain memory, and verbs lets any thread call a parent domain's allocator.
unsafe impl Send for DmaBuffer {}
// SAFETY: as above.
unsafe impl Sync for DmaBuffer {}

impl DmaSource {
    /// Whole pages for `bytes` of rings.
    pub fn pages(self, bytes: usize, purpose: Purpose) -> Result<DmaBuffer> {
        let bytes = bytes.max(1).next_multiple_of(page_size());
        self.pool.note_ring(bytes);
        self.buffer(bytes, page_size(), bytes, purpose)
    }

    /// A doorbell record. Those from the pool have a cache line each.
    pub fn record(self, purpose: Purpose) -> Result<DmaBuffer> {
        self.buffer(RECORD_BYTES, RECORD_BYTES, page_size() / 64, purpose)
    }

    fn buffer(
        self,
        bytes: usize,
        alignment: usize,
        slot_bytes: usize,
        purpose: Purpose,
    ) -> Result<DmaBuffer> {
        if let Some(allocator) = self.allocator {
            // SAFETY: the program gave us this callback for this use.
            let given = unsafe {
                (allocator.alloc)(allocator.domain, allocator.argument, bytes, alignment, purpose.0)
            };
            if given.addr() != USE_DEFAULT {
                let start = NonNull::new(given.cast::<u8>()).ok_or(Error::NO_MEMORY)?;
                if !given.addr().is_multiple_of(alignment) {
                    drop(DmaBuffer { start, bytes, owner: Owner::Program(allocator, purpose) });
                    return Err(Error(libc::EINVAL));
                }
                // SAFETY: the callback returned `bytes` of memory.
                unsafe { start.write_bytes(0, bytes) };
                return Ok(DmaBuffer { start, bytes, owner: Owner::Program(allocator, purpose) });
            }
        }
        let (start, lease) = self.pool.take(slot_bytes)?;
        Ok(DmaBuffer { start, bytes, owner: Owner::Pool(self.pool, lease) })
    }
}

impl DmaBuffer {
    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    /// The ring of `bytes` at `offset`.
    ///
    /// # Safety
    /// It may be used only while `self` lives.
    pub unsafe fn ring(&self, offset: usize, bytes: usize) -> Ring {
        assert!(offset + bytes <= self.bytes && offset.is_multiple_of(16));
        // SAFETY: the range is inside the buffer, which the caller keeps.
        unsafe { Ring::new(self.start.add(offset), bytes) }
    }

    /// The buffer as a doorbell record.
    ///
    /// # Safety
    /// It may be used only while `self` lives.
    pub unsafe fn as_record(&self) -> Record {
        // SAFETY: no buffer is smaller than a record, and the caller keeps this one.
        unsafe { Record::new(self.start) }
    }
}

impl Drop for DmaBuffer {
    fn drop(&mut self) {
        match self.owner {
            Owner::Pool(pool, lease) => pool.give_back(lease),
            // SAFETY: the buffer came from this allocator, for this purpose.
            Owner::Program(allocator, purpose) => unsafe {
                (allocator.free)(allocator.domain, allocator.argument, self.start.as_ptr().cast(), purpose.0);
            },
        }
    }
}
