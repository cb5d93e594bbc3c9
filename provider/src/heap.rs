//! Allocation that fails with ENOMEM. The process is someone else's, so it is not ours to abort.

use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;

use zerocopy::FromZeros;

use crate::{Error, Result};

/// Memory for an object whose address the kernel must know before the object exists.
pub struct Place<T>(Box<MaybeUninit<T>>);

impl<T> Place<T> {
    /// Allocates the memory.
    pub fn new() -> Result<Self> {
        const { assert!(size_of::<T>() > 0) };
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc(Layout::new::<T>()) }).ok_or(Error::NO_MEMORY)?;
        // SAFETY: the global allocator has just returned this memory, for this layout.
        Ok(Self(unsafe { Box::from_raw(memory.as_ptr().cast()) }))
    }

    /// Allocates a CQ or an SRQ, with its first field set. The kernel may name the object in an event as soon as
    /// it exists, and libibverbs then looks there for the context.
    pub(crate) fn in_context(context: *mut ferroce_verbs_abi::ibv_context) -> Result<Self> {
        const { assert!(align_of::<T>() >= size_of::<usize>()) };
        let mut place = Self::new()?;
        // SAFETY: the memory is ours, and with that alignment it is at least a pointer long.
        unsafe { place.0.as_mut_ptr().cast::<*mut ferroce_verbs_abi::ibv_context>().write(context) };
        Ok(place)
    }

    /// Where the object will be.
    pub fn address(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    /// Moves the object in.
    pub fn boxed(self, value: T) -> Box<T> {
        Box::write(self.0, value)
    }

    /// Moves the object in, where it stays until [`free`].
    pub fn fill(self, value: T) -> &'static T {
        Box::leak(self.boxed(value))
    }
}

/// Drops an object that [`Place::fill`] returned.
///
/// # Safety
/// Nothing may use the object again.
pub unsafe fn free<T>(object: *const T) {
    // SAFETY: `fill` leaked this box, and the caller gives up the last reference to it.
    drop(unsafe { Box::from_raw(object.cast_mut()) });
}

/// A zeroed slice. Pages that are never touched cost no memory.
pub fn zeroed<T: FromZeros>(count: usize) -> Result<Box<[T]>> {
    <[T]>::new_box_zeroed_with_elems(count).map_err(|_| Error::NO_MEMORY)
}

/// Collects items whose number is known.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Box<[T]>> {
    let mut all = Vec::new();
    all.try_reserve_exact(items.len())?;
    all.extend(items);
    Ok(all.into_boxed_slice())
}

/// An array that any index fits, because the index wraps round its power-of-two length.
pub struct Slots<T>(SlotsView<T>);

/// A second way to reach the elements of [`Slots`], for a thread that should not touch the owner's cache line.
pub struct SlotsView<T> {
    first: NonNull<T>,
    mask: u32,
}

// SAFETY: a view gives out only shared references to its elements.
unsafe impl<T: Sync> Send for SlotsView<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for SlotsView<T> {}

impl<T> Slots<T> {
    /// At least `count` zeroed elements.
    pub fn new(count: u32) -> Result<Self>
    where
        T: FromZeros,
    {
        let count = count.checked_next_power_of_two().ok_or(Error::NO_MEMORY)?;
        let first = NonNull::from(Box::leak(zeroed::<T>(count as usize)?)).cast();
        Ok(Self(SlotsView { first, mask: count - 1 }))
    }

    /// # Safety
    /// Nothing else may use the elements meanwhile.
    pub unsafe fn zero(&self)
    where
        T: FromZeros,
    {
        // SAFETY: the allocation has this many elements, and zero is a value of theirs.
        unsafe { self.0.first.write_bytes(0, self.0.mask as usize + 1) }
    }

    /// # Safety
    /// The view may not be used after `self` is dropped.
    pub unsafe fn view(&self) -> SlotsView<T> {
        SlotsView { ..self.0 }
    }
}

impl<T> SlotsView<T> {
    /// The element at `index`, modulo the length.
    #[inline(always)]
    pub fn at(&self, index: u32) -> &T {
        // SAFETY: the mask keeps the index inside the allocation, which outlives its views.
        unsafe { self.first.add((index & self.mask) as usize).as_ref() }
    }

    /// The length less one.
    #[inline(always)]
    pub fn mask(&self) -> u32 {
        self.mask
    }
}

impl<T> Deref for Slots<T> {
    type Target = SlotsView<T>;

    #[inline(always)]
    fn deref(&self) -> &SlotsView<T> {
        &self.0
    }
}

impl<T> Drop for Slots<T> {
    fn drop(&mut self) {
        let all = NonNull::slice_from_raw_parts(self.0.first, self.0.mask as usize + 1);
        // SAFETY: `new` leaked a box of this length.
        drop(unsafe { Box::from_raw(all.as_ptr()) });
    }
}
