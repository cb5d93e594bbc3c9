//! Memory that a NIC may reach.

use crate::abi::*;
use crate::handle::{Handle, supported};
use crate::{Pd, library};
use std::io;
use std::sync::Arc;

/// Local writes, and remote writes, reads and atomics.
pub const ALL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

/// A memory window.
pub type Mw = Handle<ibv_mw>;

/// Zeroed pages. A device may change them at any time, so they are only copied, never borrowed.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Pages>);

#[derive(Debug)]
struct Pages {
    address: usize,
    length: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.address as *mut _, self.length) };
    }
}

impl Buffer {
    /// Maps `length` bytes.
    pub fn new(length: usize) -> io::Result<Self> {
        Self::at_address(0, length)
    }

    /// Maps `length` bytes at an unused address, or anywhere if that is 0.
    pub fn at_address(address: usize, length: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | if address == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
        // SAFETY: a new mapping that replaces none.
        match unsafe {
            libc::mmap(address as *mut _, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(Arc::new(Pages { address: start as usize, length }))),
        }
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

    /// Copies bytes in.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let (source, mut bytes) = (self.at(offset, length), vec![0; length]);
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        // SAFETY: `at` checks the range.
        unsafe { source.copy_to(bytes.as_mut_ptr(), length) };
        bytes
    }
}

/// A piece of a region, as a request names it. Keep the region until the request has been polled.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sge(pub(crate) ibv_sge);

impl Sge {
    /// Any address, length and key.
    ///
    /// # Safety
    /// A provider itself reads inline data, and writes data that arrives inside a CQE.
    pub unsafe fn from_raw(raw: ibv_sge) -> Self {
        Self(raw)
    }

    /// The C form.
    #[inline(always)]
    pub fn raw(&self) -> ibv_sge {
        self.0
    }

    /// The same memory under another key.
    pub fn with_key(self, lkey: u32) -> Self {
        Self(ibv_sge { lkey, ..self.0 })
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// A registered [`Buffer`], to which it dereferences.
#[derive(Clone, Debug)]
pub struct Mr {
    /// The registration.
    pub handle: Handle<ibv_mr>,
    buffer: Buffer,
}

impl std::ops::Deref for Mr {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Mr {
    /// The C object.
    pub fn raw(&self) -> *mut ibv_mr {
        self.handle.raw()
    }

    /// The local key.
    pub fn lkey(&self) -> u32 {
        self.handle.get().lkey
    }

    /// The remote key.
    pub fn rkey(&self) -> u32 {
        self.handle.get().rkey
    }

    /// Names local bytes.
    #[inline]
    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        let addr = self.at(offset, length) as u64;
        Sge(ibv_sge { addr, length: length.try_into().expect("an SGE holds under 4 GiB"), lkey: self.lkey() })
    }

    /// Names a place for a peer. It may lie outside: the NIC checks that.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: (self.at(0, 0) as u64).wrapping_add(offset as u64), rkey: self.rkey() }
    }
}

impl Pd {
    /// `ibv_reg_mr`, for all of `buffer`.
    pub fn register(&self, buffer: &Buffer, access: u32) -> io::Result<Mr> {
        let verbs = library()?;
        // SAFETY: a constructor and its destructor. The region keeps the pages.
        let handle = unsafe {
            let raw = (verbs.ibv_reg_mr)(self.raw(), buffer.at(0, 0).cast(), buffer.size(), access);
            Handle::adopt(raw, verbs.ibv_dereg_mr, || vec![self.keep(), buffer.0.clone()])?
        };
        Ok(Mr { handle, buffer: buffer.clone() })
    }

    /// Maps and registers `length` bytes.
    pub fn register_new(&self, length: usize, access: u32) -> io::Result<Mr> {
        self.register(&Buffer::new(length)?, access)
    }

    /// `ibv_alloc_mw`.
    pub fn alloc_mw(&self, kind: ibv_mw_type) -> io::Result<Mw> {
        // SAFETY: a domain keeps its context. These are a constructor and its destructor.
        unsafe {
            let operations = &(*self.get().context).ops;
            let (alloc, dealloc) = (supported(operations.alloc_mw)?, supported(operations.dealloc_mw)?);
            Handle::adopt(alloc(self.raw(), kind), dealloc, || vec![self.keep()])
        }
    }
}

impl Mw {
    /// The window's key.
    pub fn rkey(&self) -> u32 {
        self.get().rkey
    }
}
