//! Allocation that fails with ENOMEM. The process is someone else's, so it is not ours to abort.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use zerocopy::FromZeros;

use crate::{Error, Result};

/// The size of a cache line.
pub const LINE: usize = 64;

/// A value that shares no cache line with another. It is for the parts of a QP, of which there may be very many:
/// `CachePadded` rounds up to two lines.
#[repr(align(64))]
pub struct OwnLines<T>(pub T);

impl<T> Deref for OwnLines<T> {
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

    /// The same from the start of a cache line, with `behind` more bytes for the caller to fill.
    pub(crate) fn on_line(behind: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= LINE) };
        Self::aligned(LINE, behind)
    }

    fn aligned(alignment: usize, behind: usize) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: the alignment is a power of two, and a multiple of a pointer's size.
        let failed = unsafe { libc::posix_memalign(&mut memory, alignment, size_of::<T>() + behind) } != 0;
        NonNull::new(memory.cast()).filter(|_| !failed).map(Self).ok_or(Error::NO_MEMORY)
    }

    /// Sets the first field of the `ibv_cq` or `ibv_srq` at `offset`. The kernel may name the object in an event as
    /// soon as it exists, and libibverbs then looks there for the context.
    pub(crate) fn in_context(self, offset: usize, context: *mut ferroce_verbs_abi::ibv_context) -> Self {
        assert!(offset + size_of::<usize>() <= size_of::<T>());
        // SAFETY: the field is inside the memory, which is ours.
        unsafe {
            self.0.byte_add(offset).cast::<*mut ferroce_verbs_abi::ibv_context>().write_unaligned(context)
        };
        self
    }

    /// Where the object will be.
    pub fn address(&self) -> u64 {
        self.0.expose_provenance().get() as u64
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
    // SAFETY: the object is in a place, and the caller gives up the last reference to it.
    unsafe { Place(NonNull::new_unchecked(object.cast_mut())).0.drop_in_place() }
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

/// Zeroed memory that its owner has no use for. It is handed out in whole cache lines.
#[derive(Default)]
pub struct Spare {
    next: *mut u8,
    lines: usize,
}

impl Spare {
    /// The whole lines among the `bytes` that end at `end`, which is the end of a line.
    ///
    /// # Safety
    /// They must be zero, have no other use, and outlive all [`Slots`] that are put in them.
    pub unsafe fn before(end: *mut u8, bytes: usize) -> Self {
        Self { next: end.wrapping_sub(bytes / LINE * LINE), lines: bytes / LINE }
    }

    /// Passes some of the lines that arrays of these `sizes` would leave over. The spare memory of all QPs starts
    /// at the same place in a page, so they would otherwise compete for a few sets of the cache.
    pub fn stagger(&mut self, sizes: [usize; 2]) {
        let fit = |left: usize, bytes: usize| left.checked_sub(bytes.div_ceil(LINE)).unwrap_or(left);
        let choices = sizes.into_iter().fold(self.lines, fit) + 1;
        let random = (self.next.addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        self.take(random as usize % choices * LINE);
    }

    fn take(&mut self, bytes: usize) -> Option<NonNull<u8>> {
        let (taken, lines) = (self.next, bytes.div_ceil(LINE));
        (self.lines, self.next) = (self.lines.checked_sub(lines)?, taken.wrapping_add(lines * LINE));
        NonNull::new(taken)
    }
}

/// An array that any index fits, because the index wraps round its power-of-two length.
pub struct Slots<T>(SlotsView<T>);

/// Where the elements of [`Slots`] are.
#[derive(Clone, Copy, PartialEq)]
enum Home {
    Heap,
    Spare,
    /// In [`NO_SLOTS`].
    Nowhere,
}

/// The one element of every array that was asked to have none. Queues without room write nothing here.
static NO_SLOTS: OwnLines<[AtomicU64; LINE / 8]> = OwnLines([const { AtomicU64::new(0) }; LINE / 8]);

/// A second way to reach the elements of [`Slots`], for a thread that should not touch the owner's cache line.
pub struct SlotsView<T> {
    first: NonNull<T>,
    mask: u32,
    home: Home,
}

impl<T> Clone for SlotsView<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SlotsView<T> {}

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
        Self::within(&mut Spare::default(), count)
    }

    /// The same in `spare` memory, if that has room.
    pub fn within(spare: &mut Spare, count: u32) -> Result<Self>
    where
        T: FromZeros,
    {
        const { assert!(size_of::<T>() <= LINE) };
        let length = count.checked_next_power_of_two().ok_or(Error::NO_MEMORY)?;
        let (first, home) = if count == 0 {
            (NonNull::from(&NO_SLOTS).cast(), Home::Nowhere)
        } else if let Some(first) = spare.take(length as usize * size_of::<T>()) {
            (first.cast(), Home::Spare)
        } else {
            (NonNull::from(Box::leak(zeroed::<T>(length as usize)?)).cast(), Home::Heap)
        };
        Ok(Self(SlotsView { first, mask: length - 1, home }))
    }

    /// # Safety
    /// Nothing else may use the elements meanwhile.
    pub unsafe fn zero(&self)
    where
        T: FromZeros,
    {
        if self.home != Home::Nowhere {
            // SAFETY: the array has this many elements, and zero is a value of theirs.
            unsafe { self.0.first.write_bytes(0, self.0.mask as usize + 1) }
        }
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

    /// All the elements.
    #[inline(always)]
    pub fn all(&self) -> &[T] {
        // SAFETY: the array has this many.
        unsafe { std::slice::from_raw_parts(self.first.as_ptr(), self.mask as usize + 1) }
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
        if self.home == Home::Heap {
            // SAFETY: `within` leaked a box of this length.
            drop(unsafe { Box::from_raw(all.as_ptr()) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_take_spare_memory_while_it_lasts_and_staggering_displaces_none() {
        let mut memory = zeroed::<u8>(64 << 12).unwrap();
        let mut starts = std::collections::HashSet::new();
        for page in memory.chunks_mut(1 << 12) {
            let end = page.as_mut_ptr_range().end.map_addr(|end| end / LINE * LINE);
            // SAFETY: the page outlives the arrays.
            let mut spare = unsafe { Spare::before(end, 2048) };
            spare.stagger([512, 1024]);
            let arrays = [64, 128, 0, 128].map(|count| Slots::<u64>::within(&mut spare, count).unwrap());
            let [first, second, ..] = arrays.each_ref().map(|array| array.first.addr().get());
            assert!(
                arrays.each_ref().map(|array| array.home)
                    == [Home::Spare, Home::Spare, Home::Nowhere, Home::Heap]
            );
            assert!(end.addr() - 2048 <= first && first + 512 <= second && second + 1024 <= end.addr());
            starts.insert(end.addr() - first);
        }
        assert!(starts.len() > 4);
    }
}
