//! Memory regions and windows.

use crate::abi::*;
use crate::handle::{Handle, field, supported};
use crate::{Buffer, Pd, library};
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Local writes, and remote writes, reads and atomics.
pub const ALL_ACCESS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

/// A memory window.
pub type Mw = Handle<ibv_mw>;

/// A piece of a region, as a request names it.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sge<'a>(pub(crate) ibv_sge, PhantomData<&'a Mr>);

impl Sge<'_> {
    /// Any address, length and key.
    ///
    /// # Safety
    /// Until each request that names it has been polled, the provider may read the range (inline data) and write it
    /// (data inside a CQE).
    pub unsafe fn from_raw(raw: ibv_sge) -> Self {
        Self(raw, PhantomData)
    }

    /// The C form.
    #[inline(always)]
    pub fn raw(&self) -> ibv_sge {
        self.0
    }

    /// This range with another lkey.
    pub fn with_key(self, lkey: u32) -> Self {
        Self(ibv_sge { lkey, ..self.0 }, PhantomData)
    }

    /// Ends the borrow of the region. Once that has gone the NIC refuses the key, and the pages stay mapped.
    pub fn detach(self) -> Sge<'static> {
        Sge(self.0, PhantomData)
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
        field!(self.handle, lkey)
    }

    /// The remote key.
    pub fn rkey(&self) -> u32 {
        field!(self.handle, rkey)
    }

    /// Names local bytes.
    #[inline]
    pub fn sge(&self, offset: usize, length: usize) -> Sge<'_> {
        let addr = self.at(offset, length) as u64;
        let length = length.try_into().expect("an SGE holds under 4 GiB");
        Sge(ibv_sge { addr, length, lkey: self.lkey() }, PhantomData)
    }

    /// `count` SGEs of about equal length that make up `length` bytes at `offset`.
    pub fn sges(&self, offset: usize, length: usize, count: usize) -> Vec<Sge<'_>> {
        let cut = |index: usize| length * index / count;
        (0..count).map(|index| self.sge(offset + cut(index), cut(index + 1) - cut(index))).collect()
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
            Handle::adopt(raw, verbs.ibv_dereg_mr, || vec![self.keep(), buffer.register()])?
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
            let operations = &(*field!(self, context)).ops;
            let (alloc, dealloc) = (supported(operations.alloc_mw)?, supported(operations.dealloc_mw)?);
            Handle::adopt(alloc(self.raw(), kind), dealloc, || vec![self.keep()])
        }
    }
}

impl Mw {
    /// The window's key.
    pub fn rkey(&self) -> u32 {
        // SAFETY: a live window. The load is atomic because another thread may be binding it.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.raw()).rkey) }.load(Relaxed)
    }
}
