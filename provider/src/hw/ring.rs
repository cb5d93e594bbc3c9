//! Access to memory that a device shares. It may change at any time, so no reference to its bytes is ever made.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ptr::NonNull;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::copy::copy;
use super::{DmaBuffer, Segment};
use crate::{Error, Result};

/// The largest [`RingEntry`]. A shorter ring has this much memory all the same.
const MOST_ENTRY_BYTES: usize = 64;

/// Memory of a power-of-two size in which every offset wraps, so that none can be out of bounds.
#[derive(Clone)]
#[repr(C)]
pub struct Ring {
    base: NonNull<u8>,
    /// The size less one.
    mask: u32,
    _buffer: Option<DmaBuffer>,
}

/// `N` bytes of a ring, at a multiple of `N`.
#[derive(Clone, Copy)]
pub struct RingEntry<'a, const N: usize>(NonNull<u8>, PhantomData<&'a Ring>);

/// A WQE basic block: the unit in which a NIC reads a send queue.
pub type Wqebb<'a> = RingEntry<'a, 64>;

// SAFETY: the memory is shared with a device already, and is only ever copied as plain bytes.
unsafe impl Send for Ring {}
// SAFETY: see `Send`.
unsafe impl Sync for Ring {}

#[repr(align(64))]
struct Unused(UnsafeCell<[u8; MOST_ENTRY_BYTES]>);
// SAFETY: it is reached only as a ring.
unsafe impl Sync for Unused {}
static UNUSED: Unused = Unused(UnsafeCell::new([0; MOST_ENTRY_BYTES]));

impl DmaBuffer {
    /// The ring of `bytes` at `offset`. `bytes` is a power of two, or zero for a queue that does not exist.
    pub fn ring(&self, offset: usize, bytes: usize) -> Result<Ring> {
        if bytes == 0 {
            return Ok(Ring::absent());
        }
        let mask = u32::try_from(bytes - 1).ok().filter(|_| bytes.is_power_of_two());
        let base = self.range(offset, bytes.max(MOST_ENTRY_BYTES), size_of::<Segment>())?;
        Ok(Ring { base, mask: mask.ok_or(Error::BAD_ANSWER)?, _buffer: Some(self.clone()) })
    }

    /// The doorbell record whose counter is 32-bit word number `word`.
    pub fn record(&self, word: usize) -> Result<DoorbellRecord> {
        Ok(DoorbellRecord {
            counter: self.range(word.saturating_mul(4), 4, 4)?.cast(),
            _buffer: self.clone(),
        })
    }
}

impl Ring {
    /// The ring of a queue that does not exist. Such a queue has no credits, so nothing is posted here.
    pub fn absent() -> Self {
        Self { base: NonNull::from(&UNUSED.0).cast(), mask: MOST_ENTRY_BYTES as u32 - 1, _buffer: None }
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.base.addr().get() as u64
    }

    /// The ring's size.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.mask as usize + 1
    }

    /// The entry that holds `offset`.
    #[inline(always)]
    pub fn entry<const N: usize>(&self, offset: u32) -> RingEntry<'_, N> {
        const { assert!(N.is_power_of_two() && N <= MOST_ENTRY_BYTES) };
        // SAFETY: the offset is wrapped and aligned, and a ring's memory is a whole number of entries.
        RingEntry(unsafe { self.base.add((offset & !(N as u32 - 1) & self.mask) as usize) }, PhantomData)
    }

    /// Copies `bytes` to `offset`, continuing at the ring's start if they pass its end.
    #[inline(always)]
    pub fn write_bytes(&self, offset: u32, mut bytes: &[u8]) {
        let mut offset = (offset & self.mask) as usize;
        while !bytes.is_empty() {
            let (to_end, rest) = bytes.split_at(bytes.len().min(self.bytes() - offset));
            // SAFETY: these bytes end inside the ring, to which no slice refers.
            unsafe { copy(to_end.as_ptr(), self.base.add(offset).as_ptr(), to_end.len()) };
            (offset, bytes) = (0, rest);
        }
    }

    /// Copies `length` bytes from `offset` to `to`, or as many as the ring has from there.
    ///
    /// # Safety
    /// `to` must be writable for `length` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(&self, offset: u32, to: *mut u8, length: usize) {
        let offset = (offset & self.mask) as usize;
        // SAFETY: the source is inside the ring, and the caller vouches for the destination.
        unsafe { copy(self.base.add(offset).as_ptr(), to, length.min(self.bytes() - offset)) }
    }

    /// Zeroes the ring.
    pub fn clear(&self) {
        if self._buffer.is_some() {
            // SAFETY: this is exactly the ring's memory.
            unsafe { self.base.write_bytes(0, self.bytes()) }
        }
    }
}

impl<const N: usize> RingEntry<'_, N> {
    /// Keeps its address in one register. The compiler would keep the ring's base and the offset in two, and a quick
    /// path would then have to save some on the stack, which costs a lone post or poll a tenth of its time.
    #[inline(always)]
    pub fn in_register(self) -> Self {
        let mut address = self.0.as_ptr().expose_provenance();
        // SAFETY: the assembly is empty, so the address stays what it was.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags));
            Self(NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address)), PhantomData)
        }
    }

    /// Starts to bring what lies `distance` bytes further on into the cache. A doorbell's fence waits for every
    /// store before it, so a miss on a WQE costs its whole latency.
    #[inline(always)]
    pub fn prefetch(self, distance: u32) {
        super::prefetch(self.0.as_ptr().wrapping_add(distance as usize));
    }

    /// Stores the segment that holds byte `at`, with one instruction.
    #[inline(always)]
    pub fn set(self, at: usize, segment: Segment) {
        debug_assert!(at < N && at.is_multiple_of(size_of::<Segment>()));
        // SAFETY: `field` checks the bounds and the alignment.
        unsafe { self.field::<Segment>(at & (N - size_of::<Segment>())).write_volatile(segment) }
    }

    /// Stores a layout of whole segments at `at`.
    #[inline(always)]
    pub fn put<T: IntoBytes + Immutable>(self, at: usize, layout: T) {
        const { assert!(size_of::<T>().is_multiple_of(size_of::<Segment>())) };
        for (index, [low, high]) in layout.as_bytes().as_chunks::<8>().0.as_chunks().0.iter().enumerate() {
            self.set(at + index * 16, Segment::new(u64::from_ne_bytes(*low), u64::from_ne_bytes(*high)));
        }
    }

    /// Stores one integer with one instruction.
    #[inline(always)]
    pub fn store<T: IntoBytes + Into<u64>>(self, at: usize, value: T) {
        // SAFETY: `field` checks the bounds and the alignment.
        unsafe { self.field::<T>(at).write_volatile(value) }
    }

    /// Loads one integer with one instruction, afresh at each call.
    #[inline(always)]
    pub fn load<T: FromBytes + Into<u64>>(self, at: usize) -> T {
        // SAFETY: `field` checks the bounds and the alignment, and any bytes make a `T`.
        unsafe { self.field::<T>(at).read_volatile() }
    }

    /// A copy of a layout that the device has finished with. Only the fields that are used get loaded.
    #[inline(always)]
    pub fn get<T: FromBytes>(self, at: usize) -> T {
        // SAFETY: `field` checks the bounds and the alignment, and any bytes make a `T`.
        unsafe { self.field::<T>(at).read() }
    }

    /// Loads 16 bytes from any offset. Right after a store, that is quick only if one store wrote all of them.
    #[inline(always)]
    pub fn segment(self, at: usize) -> Segment {
        // SAFETY: `field` checks the bounds.
        unsafe { self.field::<[u8; 16]>(at).cast::<Segment>().read_unaligned() }.in_register()
    }

    /// Copies `bytes` to `at`, or as many as the entry has room for from there.
    #[inline(always)]
    pub fn write_bytes(self, at: usize, bytes: &[u8]) {
        let at = at.min(N);
        // SAFETY: the destination is inside the entry, to which no slice refers.
        unsafe { copy(bytes.as_ptr(), self.0.add(at).as_ptr(), bytes.len().min(N - at)) }
    }

    /// With constant offsets, as on the data path, this check costs nothing.
    #[inline(always)]
    fn field<T>(self, at: usize) -> NonNull<T> {
        const { assert!(size_of::<T>() <= N && align_of::<T>() <= size_of::<Segment>()) };
        assert!(at <= N - size_of::<T>() && at.is_multiple_of(align_of::<T>()));
        // SAFETY: the field is inside the entry.
        unsafe { self.0.add(at).cast() }
    }
}

impl Wqebb<'_> {
    /// Loads all four segments.
    #[inline(always)]
    pub fn segments(self) -> [Segment; 4] {
        [self.segment(0), self.segment(16), self.segment(32), self.segment(48)]
    }
}

/// A ring of atomics that a poster and a poller share. No device uses it.
pub struct SharedArray<T>(Ring, PhantomData<T>);

impl<T> Clone for SharedArray<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: FromBytes + Sync> SharedArray<T> {
    /// How much memory [`Self::new`] takes for `count` elements.
    pub fn bytes(count: u32) -> usize {
        ((count as usize).next_power_of_two() * size_of::<T>()).max(MOST_ENTRY_BYTES)
    }

    /// At least `count` elements, at `offset` in `buffer`. Nothing else should use those bytes.
    pub fn new(buffer: &DmaBuffer, offset: usize, count: u32) -> Result<Self> {
        Ok(Self(buffer.ring(offset, Self::bytes(count))?, PhantomData))
    }

    /// At least `count` zeroed elements on the heap.
    pub fn on_heap(count: u32) -> Result<Self> {
        Self::new(&DmaBuffer::on_heap(Self::bytes(count))?, 0, count)
    }

    /// The element at `index`, modulo the length.
    #[inline(always)]
    pub fn at(&self, index: u32) -> &T {
        const { assert!(size_of::<T>().is_power_of_two() && size_of::<T>() <= size_of::<Segment>()) };
        let offset = index.wrapping_mul(size_of::<T>() as u32) & self.0.mask;
        // SAFETY: the element is inside the ring and aligned, and any bytes make a `T`.
        unsafe { self.0.base.add(offset as usize).cast().as_ref() }
    }

    /// The number of elements.
    pub fn length(&self) -> u32 {
        (self.0.bytes() / size_of::<T>()) as u32
    }
}

/// A 32-bit counter in memory, which the device reads.
#[derive(Clone)]
pub struct DoorbellRecord {
    counter: NonNull<u32>,
    _buffer: DmaBuffer,
}

// SAFETY: the word is shared with a device already, and each access is a single volatile one.
unsafe impl Send for DoorbellRecord {}
// SAFETY: see `Send`.
unsafe impl Sync for DoorbellRecord {}

impl DoorbellRecord {
    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.counter.addr().get() as u64
    }

    /// Stores a value that is in the device's byte order already.
    #[inline(always)]
    pub fn store(&self, value: u32) {
        // SAFETY: the word is inside the buffer, which `self` keeps.
        unsafe { self.counter.write_volatile(value) }
    }

    /// Loads the value, in the device's byte order.
    #[inline(always)]
    pub fn load(&self) -> u32 {
        // SAFETY: the word is inside the buffer, which `self` keeps.
        unsafe { self.counter.read_volatile() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_of_every_length_land_from_every_offset_and_nowhere_else() {
        let payload: Vec<u8> = (1..=128).collect();
        for (offset, length) in (0..128).flat_map(|offset| (0..=128).map(move |length| (offset, length))) {
            let buffer = DmaBuffer::on_heap(256).unwrap();
            buffer.ring(64, 128).unwrap().write_bytes(offset as u32 + 128, &payload[..length]);

            let (mut expected, whole) = ([0u8; 256], buffer.ring(0, 256).unwrap());
            (0..length).for_each(|index| expected[64 + (offset + index) % 128] = payload[index]);
            let found = [0, 64, 128, 192].map(|at| whole.entry::<64>(at).get::<[u8; 64]>(0));
            assert_eq!(found.as_flattened(), expected, "{length} bytes at {offset}");
        }
    }

    #[test]
    fn a_ring_lies_inside_its_buffer_and_keeps_it() {
        let buffer = DmaBuffer::on_heap(256).unwrap();
        for (offset, bytes) in [(0, 512), (208, 64), (8, 64), (0, 192), (usize::MAX - 15, 64)] {
            assert!(buffer.ring(offset, bytes).is_err(), "{bytes} bytes at {offset}");
        }
        assert!(buffer.record(64).is_err());
        let ring = buffer.ring(128, 128).unwrap();
        drop(buffer);
        ring.entry::<8>(u32::MAX).store(0, 7u64);
        assert_eq!(ring.entry::<64>(64).load::<u64>(56), 7);
    }
}
