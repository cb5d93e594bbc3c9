//! Access to memory that a device shares. It may change at any time, so no reference to it is ever made.

use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::copy::copy;
use super::{Row, Rows, Segment};

/// The smallest ring, and the largest [`Block`].
const BLOCK_MAX: usize = 64;

/// Memory of a power-of-two size in which every offset wraps, so that none can be out of bounds.
#[derive(Clone, Copy)]
pub struct Ring {
    base: NonNull<u8>,
    /// Wraps an offset, and rounds it down to a segment.
    mask: usize,
}

/// `N` aligned bytes of a ring.
#[derive(Clone, Copy)]
pub struct Block<const N: usize>(NonNull<u8>);

/// A block that moves round a ring, in steps of one size.
#[repr(C)]
pub struct Cursor<const N: usize> {
    /// Where it is. Only blocks of its ring may be put here.
    pub at: Block<N>,
    end: usize,
    stride: usize,
    first: Block<N>,
}

impl<const N: usize> Cursor<N> {
    /// The block a step behind one of this ring, unless that is past the ring's end.
    #[inline(always)]
    pub fn behind(&self, block: Block<N>) -> Option<Block<N>> {
        let next = block.0.as_ptr().wrapping_add(self.stride);
        // SAFETY: the address is above a block's, so it is not null.
        (next.addr() < self.end).then(|| Block(unsafe { NonNull::new_unchecked(next) }))
    }

    /// A cursor at a block of this ring, for which that ends after `count` steps at the latest.
    #[inline(always)]
    pub fn within(&self, at: Block<N>, count: usize) -> Self {
        Self { at, end: self.end.min(at.address().wrapping_add(count.wrapping_mul(self.stride))), ..*self }
    }

    /// Moves on, and returns whether that passed the ring's end.
    #[inline(always)]
    pub fn step(&mut self) -> bool {
        let next = self.behind(self.at);
        self.at = next.unwrap_or_else(|| {
            std::hint::cold_path();
            self.first
        });
        next.is_none()
    }
}

/// A doorbell record: 32-bit counters in memory that the device reads.
#[derive(Clone, Copy)]
pub struct Record(NonNull<[u32; 2]>);

// SAFETY: these point at memory that is shared with a device already. The queue locks order our accesses.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}
// SAFETY: as above.
unsafe impl<const N: usize> Send for Block<N> {}
// SAFETY: as above.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

#[repr(align(64))]
struct Unused(UnsafeCell<[u8; BLOCK_MAX]>);
// SAFETY: a queue without a ring has no capacity, so nothing is ever written here.
unsafe impl Sync for Unused {}
static UNUSED: Unused = Unused(UnsafeCell::new([0; BLOCK_MAX]));

impl Ring {
    /// The ring of `bytes` at `base`, rounded down to a power of two. With less than one block, it is the
    /// ring of a queue that does not exist.
    ///
    /// # Safety
    /// The memory must be aligned to 16 bytes, and stay mapped while the ring or any copy of it is used.
    pub(super) unsafe fn new(base: NonNull<u8>, bytes: usize) -> Self {
        if bytes < BLOCK_MAX { Self::absent() } else { Self { base, mask: (1 << bytes.ilog2()) - 16 } }
    }

    /// The ring of a queue that does not exist.
    pub fn absent() -> Self {
        Self { base: NonNull::from(&UNUSED.0).cast(), mask: BLOCK_MAX - 16 }
    }

    /// The ring's size.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.mask + 16
    }

    /// The block that holds `offset`.
    #[inline(always)]
    pub fn block<const N: usize>(self, offset: usize) -> Block<N> {
        const { assert!(N.is_power_of_two() && N <= BLOCK_MAX) };
        // SAFETY: the offset is wrapped and aligned, and a ring is a whole number of blocks.
        Block(unsafe { self.base.add(offset & !(N.max(16) - 16) & (self.mask | 16usize.saturating_sub(N))) })
    }

    /// Row `index` of those of `stride` bytes, with one load less than [`Self::block`] takes.
    ///
    /// # Safety
    /// The ring must have that row, and the stride be whole blocks.
    #[inline(always)]
    pub unsafe fn nth(&self, index: u32, stride: usize) -> Block<64> {
        // SAFETY: the caller's promise.
        Block(unsafe { self.base.add(index as usize * stride) }).settled()
    }

    /// The block that follows one of this ring.
    #[inline(always)]
    pub fn after(self, block: Block<64>) -> Block<64> {
        if self.offset_of(block) + 64 > self.mask {
            std::hint::cold_path();
            return Block(self.base);
        }
        // SAFETY: the ring goes on there.
        unsafe { block.at(64) }
    }

    /// A cursor at `offset`, whose `stride` is a power of two.
    pub fn cursor<const N: usize>(self, offset: usize, stride: usize) -> Cursor<N> {
        assert!(stride.is_multiple_of(N));
        let end = self.base.addr().get() + self.bytes();
        Cursor { at: self.block(offset), end, stride, first: self.block(offset % stride) }
    }

    /// Where a block of this ring is.
    #[inline(always)]
    pub fn offset_of<const N: usize>(self, block: Block<N>) -> usize {
        block.0.addr().get().wrapping_sub(self.base.addr().get())
    }

    /// Copies `bytes` to `offset`, continuing at the ring's start if they pass its end.
    #[inline(never)]
    pub fn write_bytes(self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            offset &= self.bytes() - 1;
            let (to_end, rest) = bytes.split_at(bytes.len().min(self.bytes() - offset));
            // SAFETY: these bytes end inside the ring, to which no slice refers.
            unsafe { copy(to_end.as_ptr(), self.base.add(offset).as_ptr(), to_end.len()) };
            (offset, bytes) = (0, rest);
        }
    }

    /// The `bytes` from one of this ring's blocks on, unless they pass its end. They are whole segments, and some.
    #[inline(always)]
    pub fn row<const N: usize>(self, first: Block<N>, bytes: usize) -> Option<Row> {
        let fits = (self.offset_of(first) + bytes).wrapping_sub(size_of::<Segment>()) <= self.mask;
        // SAFETY: they end inside the ring.
        fits.then(|| unsafe { Row::new(first.0, bytes) })
    }

    /// The ring as `count` rows of `stride` bytes. Both are powers of two, or zero where it is [`Self::absent`].
    pub fn rows(self, count: u32, stride: u32) -> Rows {
        let (count, stride) = (count.max(1), stride.max(size_of::<Segment>() as u32));
        assert!(
            count.is_power_of_two()
                && stride.is_power_of_two()
                && count as usize * stride as usize <= self.bytes()
        );
        // SAFETY: they are inside the ring, and as it is must not outlive its memory.
        unsafe { Rows::new(self.base, count, stride) }
    }

    /// Copies `length` bytes from `offset` to a buffer of the program's, or as many as the ring has from there.
    ///
    /// # Safety
    /// `to` must be writable for `length` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(self, offset: usize, to: *mut u8, length: usize) {
        let offset = offset & (self.mask | 15);
        // SAFETY: the source is inside the ring, and the caller vouches for the destination.
        unsafe { copy(self.base.add(offset).as_ptr(), to, length.min(self.bytes() - offset)) }
    }

    /// Zeroes the ring.
    pub fn clear(self) {
        // SAFETY: this is exactly the ring's memory.
        unsafe { self.base.write_bytes(0, self.bytes()) }
    }
}

impl<const N: usize> Block<N> {
    /// The same block, in one register.
    #[inline(always)]
    pub fn settled(self) -> Self {
        // SAFETY: the address comes out as it went in.
        Self(unsafe { NonNull::new_unchecked(super::settled(self.0.as_ptr()).cast_mut()) })
    }

    /// Where it is in memory.
    #[inline(always)]
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    /// Starts to bring what lies `distance` bytes further on into the cache. A doorbell's fence waits for every
    /// store before it, so a miss on a WQE costs its whole latency.
    #[inline(always)]
    pub fn prefetch(self, distance: usize) {
        super::prefetch(self.0.as_ptr().wrapping_add(distance));
    }

    /// Stores a segment with one instruction.
    #[inline(always)]
    pub fn set(self, at: usize, segment: Segment) {
        // SAFETY: `field` checks the bounds and the alignment.
        unsafe { self.field::<Segment>(at).write_volatile(segment) }
    }

    /// Stores a layout at `at`, in order. Whole segments are stored 16 bytes at a time, as BlueFlame loads them.
    #[inline(always)]
    pub fn put<T: IntoBytes + Immutable>(self, at: usize, layout: T) {
        const { assert!(size_of::<T>().is_multiple_of(8)) };
        let words = layout.as_bytes().as_chunks::<8>().0;
        if size_of::<T>().is_multiple_of(16) && at.is_multiple_of(16) {
            for (index, [low, high]) in words.as_chunks::<2>().0.iter().enumerate() {
                self.set(at + index * 16, Segment::new(u64::from_ne_bytes(*low), u64::from_ne_bytes(*high)));
            }
        } else {
            words
                .iter()
                .enumerate()
                .for_each(|(index, word)| self.store(at + index * 8, u64::from_ne_bytes(*word)));
        }
    }

    /// Sixteen bytes from any offset in a block that the device has finished with.
    #[inline(always)]
    pub fn window(self, at: usize) -> Segment {
        // SAFETY: `field` checks the bounds.
        unsafe { self.field::<[u8; 16]>(at).cast::<Segment>().read_unaligned() }.settled()
    }

    /// Stores one integer with one instruction.
    #[inline(always)]
    pub fn store<T: IntoBytes + Into<u64>>(self, at: usize, value: T) {
        // SAFETY: `field` checks the bounds and the alignment.
        unsafe { self.field::<T>(at).write_volatile(value) }
    }

    /// Sets `bits` in a word that the device is not reading.
    #[inline(always)]
    pub fn set_bits(self, at: usize, bits: u32) {
        self.store(at, self.load::<u32>(at) | bits);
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
        // SAFETY: as for `load`.
        unsafe { self.field::<T>(at).read() }
    }

    /// Copies `length` bytes from `at` to a buffer of the program's, or as many as the block has from there.
    ///
    /// # Safety
    /// `to` must be writable for `length` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(self, at: usize, to: *mut u8, length: usize) {
        let at = at.min(N);
        // SAFETY: the source is inside the block, and the caller vouches for the destination.
        unsafe { copy(self.0.add(at).as_ptr(), to, length.min(N - at)) }
    }

    /// Copies `bytes` to `at`, or as many as the block has room for from there.
    #[inline(always)]
    pub fn write_bytes(self, at: usize, bytes: &[u8]) {
        let at = at.min(N);
        // SAFETY: the destination is inside the block, to which no slice refers.
        unsafe { copy(bytes.as_ptr(), self.0.add(at).as_ptr(), bytes.len().min(N - at)) }
    }

    /// With constant offsets, as on the data path, this check costs nothing.
    #[inline(always)]
    fn field<T>(self, at: usize) -> NonNull<T> {
        assert!(at + size_of::<T>() <= N && at.is_multiple_of(align_of::<T>()));
        // SAFETY: the field is inside the block.
        unsafe { self.0.add(at).cast() }
    }
}

impl Block<16> {
    /// The block that it is in, and its offset there.
    ///
    /// # Safety
    /// The ring must be aligned to a block.
    #[inline(always)]
    pub unsafe fn in_block(self) -> (Block<64>, usize) {
        let address = self.0.expose_provenance().get();
        // SAFETY: the caller's promise.
        (
            Block(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(address & !63)) }),
            address & (64 - 16),
        )
    }

    /// The next segment.
    ///
    /// # Safety
    /// It must be inside the ring.
    #[inline(always)]
    pub unsafe fn next(self) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { self.0.add(16) })
    }
}

impl Block<1> {
    /// The two things that [`Block::tagged`] made it of.
    ///
    /// # Safety
    /// It must come from there.
    #[inline(always)]
    pub unsafe fn untagged(self) -> (Block<64>, usize) {
        let tag = self.address() % 64;
        // SAFETY: the caller's promise.
        (Block(unsafe { NonNull::new_unchecked(self.0.as_ptr().map_addr(|address| address & !63)) }), tag)
    }
}

impl Block<64> {
    /// The block and a number, in one word: one store and one load less than two would take.
    ///
    /// # Safety
    /// The number must be below 64, and the ring aligned to that.
    #[inline(always)]
    pub unsafe fn tagged(self, tag: usize) -> Block<1> {
        // SAFETY: the caller's promise.
        unsafe {
            std::hint::assert_unchecked(self.address().is_multiple_of(64) && tag < 64);
            self.at(tag)
        }
    }

    /// One of its segments, from which [`Block::in_block`] finds it again.
    ///
    /// # Safety
    /// The ring must be aligned to a block, and `offset` be that of a segment in one.
    #[inline(always)]
    pub unsafe fn segment(self, offset: usize) -> Block<16> {
        // SAFETY: the caller's promise. As numbers, the compiler can take the two apart again.
        unsafe {
            let address = self.0.expose_provenance().get();
            std::hint::assert_unchecked(address & 63 == 0);
            Block(NonNull::new_unchecked(ptr::with_exposed_provenance_mut(address | offset & (64 - 16))))
        }
    }

    /// What lies `offset` bytes on, with no wrapping.
    ///
    /// # Safety
    /// That must be inside the ring, and a multiple of `N`.
    #[inline(always)]
    pub unsafe fn at<const N: usize>(self, offset: usize) -> Block<N> {
        // SAFETY: the caller's promise.
        Block(unsafe { self.0.add(offset) })
    }

    /// Its first `bytes`.
    ///
    /// # Safety
    /// They must be whole segments, and from one to all.
    #[inline(always)]
    pub unsafe fn row(self, bytes: usize) -> Row {
        // SAFETY: the caller's promise.
        unsafe { Row::new(self.0, bytes) }
    }

    /// Loads a segment. That is quick only if one store wrote it, or none lately.
    #[inline(always)]
    pub fn segment_at(self, at: usize) -> Segment {
        // SAFETY: `field` checks the bounds and the alignment.
        unsafe { self.field::<Segment>(at).read_volatile() }
    }

    /// The same for all four.
    #[inline(always)]
    pub fn segments(self) -> [Segment; 4] {
        [self.segment_at(0), self.segment_at(16), self.segment_at(32), self.segment_at(48)]
    }
}

impl Record {
    /// # Safety
    /// The words that are used must be aligned, and stay mapped while the record or any copy of it is used.
    pub(super) unsafe fn new(address: NonNull<u8>) -> Self {
        Self(address.cast())
    }

    /// Stores one of the two words, which is in the device's byte order already.
    #[inline(always)]
    pub fn store(self, word: usize, value: u32) {
        // SAFETY: the word is inside the record.
        unsafe { self.0.cast::<u32>().add(word & 1).write_volatile(value) }
    }

    /// Loads one of the two words.
    #[inline(always)]
    pub fn load(self, word: usize) -> u32 {
        // SAFETY: the word is inside the record.
        unsafe { self.0.cast::<u32>().add(word & 1).read_volatile() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_of_every_length_land_from_every_offset_and_nowhere_else() {
        let payload: Vec<u8> = (1..=128).collect();
        for (offset, length) in (0..128).flat_map(|offset| (0..=128).map(move |length| (offset, length))) {
            let mut memory = [0u128; 16];
            // SAFETY: the ring is the middle half of `memory`, which outlives it.
            let ring = unsafe { Ring::new(NonNull::from(&mut memory).cast().add(64), 128) };
            ring.write_bytes(offset + 128, &payload[..length]);

            let mut expected = [0u8; 256];
            (0..length).for_each(|index| expected[64 + (offset + index) % 128] = payload[index]);
            assert_eq!(memory.as_bytes(), expected, "{length} bytes at {offset}");
        }
    }
}
