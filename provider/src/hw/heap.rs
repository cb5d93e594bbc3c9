//! Allocation that fails with ENOMEM. The process is someone else's, so it is not ours to abort.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use ferroce_verbs_abi::ibv_context;
use triomphe::Arc;
use zerocopy::FromZeros;

use crate::{Error, Result};

/// The size of a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// A value that shares no cache line with another. `CachePadded` rounds up to two lines, which is too much for the
/// parts of a QP.
#[repr(align(64))]
pub(crate) struct CacheAligned<T>(pub T);

impl<T> Deref for CacheAligned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Memory for an object whose address the kernel must know before the object exists. It is from `malloc`, because
/// [`free`] does not know its size.
pub struct Place<T>(NonNull<T>);

impl<T> Place<T> {
    /// Allocates the memory.
    pub fn new() -> Result<Self> {
        Self::aligned(align_of::<T>().max(size_of::<usize>()), 0)
    }

    /// Allocates it at the start of a cache line, followed by `trailer` zero bytes.
    pub(crate) fn with_trailer(trailer: u16) -> Result<Self> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        let place = Self::aligned(CACHE_LINE, trailer.into())?;
        // SAFETY: the allocation has these bytes behind the object.
        unsafe { place.0.add(1).cast::<u8>().write_bytes(0, trailer.into()) };
        Ok(place)
    }

    fn aligned(alignment: usize, trailer: usize) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: the alignment is a power of two, and a multiple of a pointer's size.
        let failed = unsafe { libc::posix_memalign(&mut memory, alignment, size_of::<T>() + trailer) } != 0;
        // C hands the object back as a bare address.
        memory.expose_provenance();
        NonNull::new(memory.cast()).filter(|_| !failed).map(Self).ok_or(Error::NO_MEMORY)
    }

    /// Sets the first field of the `ibv_cq` or `ibv_srq` at `offset`. The kernel may name the object in an event as
    /// soon as it exists, and libibverbs then looks there for the context.
    pub(crate) fn in_context(self, offset: usize, context: *mut ibv_context) -> Self {
        assert!(offset < size_of::<T>() && offset + size_of::<usize>() <= size_of::<T>());
        // SAFETY: the field is inside the memory, which is ours.
        unsafe { self.0.byte_add(offset).cast::<*mut ibv_context>().write_unaligned(context) };
        self
    }

    /// Where the object will be.
    pub(crate) fn address(&self) -> u64 {
        self.0.addr().get() as u64
    }

    /// Moves the object in, where it stays until [`free`].
    pub fn fill(self, value: T) -> &'static T {
        let place = ManuallyDrop::new(self).0;
        // SAFETY: the memory has the size and the alignment of a `T`, and is not freed now.
        unsafe {
            place.write(value);
            place.as_ref()
        }
    }
}

impl<T> Drop for Place<T> {
    fn drop(&mut self) {
        // SAFETY: `aligned` allocated it.
        unsafe { libc::free(self.0.as_ptr().cast()) }
    }
}

/// Drops an object that [`Place::fill`] returned.
///
/// # Safety
/// Nothing may use the object again.
pub unsafe fn free<T>(object: *const T) {
    let object = ptr::with_exposed_provenance_mut::<T>(object.addr());
    // SAFETY: the object is in a place, and the caller gives up the last reference to it.
    unsafe { Place(NonNull::new_unchecked(object)).0.drop_in_place() }
}

/// `Box::new`.
pub fn boxed<T>(value: T) -> Result<Box<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: the layout is not empty.
    let memory =
        NonNull::new(unsafe { alloc::alloc(Layout::new::<T>()) }).ok_or(Error::NO_MEMORY)?.cast::<T>();
    // SAFETY: the global allocator has just returned this memory, for this layout.
    unsafe {
        memory.write(value);
        Ok(Box::from_raw(memory.as_ptr()))
    }
}

/// `Arc::new`.
pub(crate) fn shared<T>(value: T) -> Result<Arc<T>> {
    Arc::try_new(value).map_err(|_| Error::NO_MEMORY)
}

/// A zeroed slice. Pages that are never touched cost no memory.
pub(crate) fn zeroed<T: FromZeros>(count: usize) -> Result<Box<[T]>> {
    <[T]>::new_box_zeroed_with_elems(count).map_err(|_| Error::NO_MEMORY)
}

/// Collects items whose number is known.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Box<[T]>> {
    let mut all = Vec::new();
    all.try_reserve_exact(items.len())?;
    all.extend(items);
    Ok(all.into_boxed_slice())
}
