//! Pages that a NIC, or a provider in its place, may write at any time.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::sync::{Arc, Mutex, PoisonError};

/// Zeroed pages. A device may change them at any time, so they are only copied, never borrowed.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Pages>);

#[derive(Debug)]
struct Pages {
    address: usize,
    length: usize,
    was_registered: AtomicBool,
}

/// The addresses and lengths of dropped buffers that were once registered.
///
/// A request may be polled after its buffer has gone, and a provider then copies data from the CQE to the request's
/// address. So such a range is never unmapped, and only another buffer may get it.
static RETIRED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

impl Drop for Pages {
    fn drop(&mut self) {
        if *self.was_registered.get_mut() {
            discard(self);
            RETIRED.lock().unwrap_or_else(PoisonError::into_inner).push((self.address, self.length));
        } else {
            // SAFETY: the mapping is ours, and no request has named it.
            unsafe { libc::munmap(self.address as *mut _, self.length) };
        }
    }
}

/// Replaces pages with new zeroed ones, which frees their memory and undoes any `mprotect`.
fn discard(pages: &mut Pages) {
    let (start, flags) = (pages.address as *mut _, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: the mapping is ours, and nothing borrows it.
    let mapped = unsafe { libc::mmap(start, pages.length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert!(mapped == start, "cannot renew a buffer: {}", io::Error::last_os_error());
}

impl Pages {
    fn reuse(address: usize, length: usize) -> Option<Self> {
        let mut retired = RETIRED.lock().unwrap_or_else(PoisonError::into_inner);
        let index = retired.iter().rposition(|old| old.1 == length && (address == 0 || old.0 == address))?;
        let mut pages = Self { address: retired.swap_remove(index).0, length, was_registered: true.into() };
        discard(&mut pages);
        Some(pages)
    }

    fn map(address: usize, length: usize) -> io::Result<Self> {
        let placement = if address == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | placement;
        // SAFETY: a new mapping that replaces none.
        match unsafe {
            libc::mmap(address as *mut _, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { address: start as usize, length, was_registered: false.into() }),
        }
    }
}

impl Buffer {
    /// Maps `length` bytes.
    pub fn new(length: usize) -> io::Result<Self> {
        Self::at_address(0, length)
    }

    /// Maps `length` bytes at an unused address, or anywhere if that is 0.
    pub fn at_address(address: usize, length: usize) -> io::Result<Self> {
        let pages = Pages::reuse(address, length).map_or_else(|| Pages::map(address, length), Ok)?;
        Ok(Self(Arc::new(pages)))
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.length
    }

    /// The address of `length` bytes at `offset`. Panics unless they are inside.
    #[inline]
    pub fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.0.length), "outside the buffer");
        (self.0.address + offset) as *mut u8
    }

    /// Atomic, because clones of a buffer may be written on several threads.
    fn bytes(&self, offset: usize, length: usize) -> &[AtomicU8] {
        // SAFETY: `at` checks the range, and the pages live as long as `self`.
        unsafe { std::slice::from_raw_parts(self.at(offset, length).cast(), length) }
    }

    /// Copies bytes in.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (place, &byte) in self.bytes(offset, bytes.len()).iter().zip(bytes) {
            place.store(byte, Relaxed);
        }
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        fence(Acquire);
        self.bytes(offset, length).iter().map(|byte| byte.load(Relaxed)).collect()
    }

    /// Notes that requests may name the pages from now on. The result keeps them for a region.
    pub(crate) fn register(&self) -> Arc<dyn Send + Sync> {
        self.0.was_registered.store(true, Relaxed);
        self.0.clone()
    }
}
