//! A ring of CQEs that the NIC hands over by flipping an owner bit, as all hardware here does.

use std::marker::PhantomData;

use crate::hw::{Block, Cursor, DmaBuffer, Ring, barrier};

/// A kind of CQE. Wherever a decoder is inlined, this is a constant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plain {
    /// A send's success, with no data in it.
    Sent,
    /// Likewise a receive's.
    Received,
    /// Any that is written.
    Any,
}

impl Plain {
    /// The kind that is `number as u8`: a function's generic parameter cannot be an enumeration.
    #[inline(always)]
    pub const fn numbered(number: u8) -> Self {
        [Self::Sent, Self::Received, Self::Any][number as usize]
    }
}

/// Where a NIC's CQEs have their owner bit. It is in a block of `N` bytes, with the fields that all sizes have.
pub trait CqeFormat<const N: usize> {
    /// The offset of its byte in that block.
    const OWNER_BYTE: usize;
    /// The bit, within that byte.
    const OWNER: u8;
    /// The bit, as the NIC writes it on the first lap.
    const FIRST_LAP: u8;

    /// The offset of that block in an entry of `stride` bytes.
    fn fields_offset(stride: u32) -> u32;

    /// Loads the owner bit's byte afresh, with any above it that [`Self::is`] needs.
    #[inline(always)]
    fn marks(fields: Block<N>) -> u32 {
        fields.load::<u8>(Self::OWNER_BYTE).into()
    }

    /// Whether an entry with these marks is of a kind, and has its owner bit clear.
    fn is(kind: Plain, marks: u32) -> bool;
}

/// The ring and the count of entries consumed. Entries are named by that count, which wraps.
#[repr(C)]
pub struct CqeRing<F, const N: usize> {
    /// Worked out from `consumed` ahead of the next poll: where its fields are, and the owner bit of its lap.
    next: Cursor<N>,
    lap: u8,
    stride: u16,
    consumed: u32,
    ring: Ring,
    buffer: DmaBuffer,
    format: PhantomData<F>,
}

impl<F: CqeFormat<N>, const N: usize> CqeRing<F, N> {
    /// Lays `entries` of `stride` bytes, both powers of two, over `buffer`. `unwritten` is the owner byte of an
    /// entry that the NIC has never written.
    pub fn new(buffer: DmaBuffer, entries: u32, stride: u32, unwritten: u8) -> Self {
        // SAFETY: the ring is kept together with its buffer.
        let ring = unsafe { buffer.ring(0, entries as usize * stride as usize) };
        let next = ring.cursor(F::fields_offset(stride) as usize, stride as usize);
        let this = Self {
            ring,
            consumed: 0,
            next,
            lap: F::FIRST_LAP,
            stride: stride as u16,
            buffer,
            format: PhantomData,
        };
        if unwritten != 0 {
            (0..entries).for_each(|index| this.fields(index).store(F::OWNER_BYTE, unwritten));
        }
        this
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    /// How many entries the ring has.
    pub fn entries(&self) -> u32 {
        (self.ring.bytes() >> self.stride.trailing_zeros()) as u32
    }

    /// The size of an entry.
    #[inline(always)]
    pub fn stride(&self) -> u32 {
        self.stride.into()
    }

    /// The consumer index.
    #[inline(always)]
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    /// The `M` bytes that hold `offset` in an entry.
    #[inline(always)]
    pub fn part<const M: usize>(&self, index: u32, offset: u32) -> Block<M> {
        self.ring.block(index.wrapping_mul(self.stride()).wrapping_add(offset) as usize)
    }

    /// Where an entry's fields are, for reaching the data that lies beside them.
    #[inline(always)]
    pub fn place(&self, fields: Block<N>) -> (Ring, usize) {
        (self.ring, self.ring.offset_of(fields))
    }

    /// The block of an entry that holds its owner bit.
    #[inline(always)]
    pub fn fields(&self, index: u32) -> Block<N> {
        self.part(index, F::fields_offset(self.stride()))
    }

    fn lap_of(&self, index: u32) -> u8 {
        if index & self.entries() == 0 { F::FIRST_LAP } else { F::FIRST_LAP ^ F::OWNER }
    }

    /// Whether an entry that [`Self::peek`] gave is of this kind.
    #[inline(always)]
    pub fn is(kind: Plain, fields: Block<N>) -> bool {
        F::is(kind, F::marks(fields) & !u32::from(F::OWNER))
    }

    /// An entry and its marks, if the NIC has written it on this lap and it is of this kind. It may then be read.
    #[inline(always)]
    fn if_ready(kind: Plain, fields: Block<N>, lap: u8) -> Option<(Block<N>, u32)> {
        let marks = F::marks(fields) ^ u32::from(lap);
        F::is(kind, marks).then(|| {
            barrier::from_device();
            (fields, marks)
        })
    }

    /// The next entry and its marks, if the NIC has written it.
    #[inline(always)]
    pub fn peek_marked(&self) -> Option<(Block<N>, u32)> {
        Self::if_ready(Plain::Any, self.next.at, self.lap)
    }

    /// The same without the marks.
    #[inline(always)]
    pub fn peek(&self) -> Option<Block<N>> {
        self.peek_marked().map(|(fields, _)| fields)
    }

    /// Whether that would give one.
    #[inline(always)]
    pub fn has_more(&self) -> bool {
        F::is(Plain::Any, F::marks(self.next.at) ^ u32::from(self.lap))
    }

    /// Does what [`crate::nic::CompletionQueue::follower`] asks.
    #[inline(always)]
    pub fn follower(
        &self,
        kind: Plain,
        first: Block<N>,
        count: usize,
    ) -> impl Fn(Block<N>) -> Option<Block<N>> + use<F, N> {
        let (cursor, lap) = (self.next.within(first, count), self.lap);
        #[inline(always)]
        move |fields| Self::if_ready(kind, cursor.behind(fields)?, lap).map(|(fields, _)| fields)
    }

    /// Makes an entry that is `count` ahead on this lap the next one.
    #[inline(always)]
    pub fn skip_to(&mut self, fields: Block<N>, count: u32) {
        (self.next.at, self.consumed) = (fields, self.consumed.wrapping_add(count));
    }

    /// Passes the next entry.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        if self.next.step() {
            self.lap ^= F::OWNER;
        }
    }

    fn seek(&mut self, index: u32) {
        (self.consumed, self.next.at, self.lap) = (index, self.fields(index), self.lap_of(index));
    }

    fn ready(&self) -> impl Iterator<Item = u32> {
        (0..self.entries())
            .map(|ahead| self.consumed.wrapping_add(ahead))
            .take_while(|&index| Self::if_ready(Plain::Any, self.fields(index), self.lap_of(index)).is_some())
    }

    /// How many entries the NIC has written and we have not passed.
    pub fn waiting(&self) -> u32 {
        self.ready().count() as u32
    }

    /// Copies entry `from` of `source` to `to` here, with the owner bit of its new lap.
    fn copy_entry(&self, to: u32, source: &Self, from: u32) {
        for offset in (0..self.stride()).step_by(8) {
            self.part::<8>(to, offset).store(0, source.part::<8>(from, offset).load::<u64>(0));
        }
        let byte: u8 = self.fields(to).load(F::OWNER_BYTE);
        self.fields(to).store(F::OWNER_BYTE, byte & !F::OWNER | self.lap_of(to));
    }

    /// Removes the entries that `unwanted` picks, and keeps the order of the others. They move towards the
    /// NIC's end, so the freed places are at ours: the caller publishes the new consumer index, if any was removed.
    pub fn remove(&mut self, mut unwanted: impl FnMut(&Self, u32) -> bool) -> bool {
        let mut removed = 0;
        for index in (0..self.waiting()).rev().map(|ahead| self.consumed.wrapping_add(ahead)) {
            if unwanted(self, index) {
                removed += 1;
            } else if removed != 0 {
                self.copy_entry(index.wrapping_add(removed), self, index);
            }
        }
        self.seek(self.consumed.wrapping_add(removed));
        // The moves must be done before the NIC may reuse the places that they read.
        barrier::from_device();
        barrier::to_device();
        removed != 0
    }

    /// Goes over to the ring that the NIC writes after a resize. The NIC ends the old ring with a marker
    /// entry; those before it move up by one to take its place. Returns false if there is no marker.
    pub fn move_to(&mut self, mut resized: Self, is_marker: impl Fn(&Self, u32) -> bool) -> bool {
        let marker = self.ready().position(|index| is_marker(self, index));
        for index in self.ready().take(marker.unwrap_or(usize::MAX)) {
            resized.copy_entry(index.wrapping_add(1), self, index);
        }
        resized.seek(self.consumed.wrapping_add(1));
        *self = resized;
        marker.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{c_int, c_void};

    use super::*;
    use crate::hw::{DmaSource, ForkGuard, PagePool, Purpose};

    struct Format;

    impl CqeFormat<32> for Format {
        const OWNER_BYTE: usize = 0;
        const OWNER: u8 = 0x80;
        const FIRST_LAP: u8 = 0x80;

        fn fields_offset(_: u32) -> u32 {
            0
        }

        fn is(kind: Plain, marks: u32) -> bool {
            kind == Plain::Any && marks & 0x80 == 0
        }
    }

    extern "C" fn no_fork_safety(_: *mut c_void, _: usize) -> c_int {
        0
    }

    /// No test with a device gets this far.
    #[test]
    fn removal_moves_whole_entries_across_the_wrap_of_the_index() {
        let pool =
            Box::leak(Box::new(PagePool::new(ForkGuard { keep: no_fork_safety, release: no_fork_safety })));
        let starts = (0..8).flat_map(|back| [(1 << 24) - back, 0u32.wrapping_sub(back)]);
        for (start, stride) in starts.flat_map(|start| [(start, 32), (start, 64)]) {
            let buffer = DmaSource { pool, allocator: None }.pages(8 * 64, Purpose(0)).unwrap();
            let mut ring = CqeRing::<Format, 32>::new(buffer, 8, stride, 0);
            let tag = |ring: &CqeRing<_, 32>, index| ring.part::<8>(index, stride - 8).load::<u64>(0);
            // Seven entries, and one of the lap before.
            for (ahead, index) in (0..7).chain([-1]).map(|ahead| (ahead, start.wrapping_add_signed(ahead))) {
                ring.fields(index).store(0, ring.lap_of(index));
                ring.part::<8>(index, stride - 8).store(0, ahead as u64);
            }
            ring.seek(start);
            assert!(ring.remove(|ring, index| tag(ring, index) % 2 == 1));
            assert_eq!(ring.consumed(), start.wrapping_add(3));
            let mut kept = Vec::new();
            while ring.peek().is_some() {
                kept.push(tag(&ring, ring.consumed()));
                ring.advance();
            }
            assert_eq!(kept, [0, 2, 4, 6], "from {start:#x}, {stride} bytes each");
        }
    }
}
