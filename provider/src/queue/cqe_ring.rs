//! A ring of CQEs that the NIC hands over by flipping an owner bit, as all hardware here does.

use std::marker::PhantomData;

use crate::hw::{Block, Cursor, DmaBuffer, Ring, barrier};

/// Where a NIC's CQEs have their owner bit.
pub trait CqeFormat {
    /// The bit, within its byte.
    const OWNER: u8;

    /// The offset of that byte in an entry of `stride` bytes.
    fn owner_offset(stride: usize) -> usize;

    /// Whether an entry with this byte is one that the NIC wrote on an odd lap, or on an even one.
    fn is_written(byte: u8, odd_lap: bool) -> bool;
}

/// The ring and the count of entries consumed. Entries are named by that count, which wraps.
pub struct CqeRing<F> {
    ring: Ring,
    consumed: u32,
    /// Worked out from `consumed` ahead of the next poll: where its owner byte is, and whether its lap is odd.
    next: Cursor,
    odd_lap: bool,
    entries: u32,
    stride: u32,
    owner_offset: u32,
    buffer: DmaBuffer,
    format: PhantomData<F>,
}

impl<F: CqeFormat> CqeRing<F> {
    /// Lays `entries` of `stride` bytes, both powers of two, over `buffer`. `unwritten` is the owner byte of an
    /// entry that the NIC has never written.
    pub fn new(buffer: DmaBuffer, entries: u32, stride: u32, unwritten: u8) -> Self {
        // SAFETY: the ring is kept together with its buffer.
        let ring = unsafe { buffer.ring(0, entries as usize * stride as usize) };
        let owner_offset = F::owner_offset(stride as usize) as u32;
        let this = Self {
            ring,
            consumed: 0,
            next: ring.cursor(owner_offset as usize),
            odd_lap: false,
            entries,
            stride,
            owner_offset,
            buffer,
            format: PhantomData,
        };
        if unwritten != 0 {
            (0..entries).for_each(|index| this.owner_byte(index).store(0, unwritten));
        }
        this
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    /// How many entries the ring has.
    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// The size of an entry.
    #[inline(always)]
    pub fn stride(&self) -> u32 {
        self.stride
    }

    /// The consumer index.
    #[inline(always)]
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    /// The `N` bytes that hold `offset` in an entry.
    #[inline(always)]
    pub fn part<const N: usize>(&self, index: u32, offset: u32) -> Block<N> {
        self.ring.block(index.wrapping_mul(self.stride).wrapping_add(offset) as usize)
    }

    /// Where `offset` in an entry is.
    #[inline(always)]
    pub fn place(&self, index: u32, offset: u32) -> (Ring, usize) {
        (self.ring, index.wrapping_mul(self.stride).wrapping_add(offset) as usize)
    }

    /// The `N` bytes of an entry that hold its owner bit, and with it the fields that all sizes have.
    #[inline(always)]
    pub fn fields<const N: usize>(&self, index: u32) -> Block<N> {
        self.part(index, self.owner_offset)
    }

    #[inline(always)]
    fn owner_byte(&self, index: u32) -> Block<1> {
        self.fields(index)
    }

    /// Whether the NIC has written an entry. If it has, the entry may be read.
    #[inline(always)]
    fn is_ready(owner_byte: u8, odd_lap: bool) -> bool {
        let ready = F::is_written(owner_byte, odd_lap);
        if ready {
            barrier::from_device();
        }
        ready
    }

    /// The index of the next entry, if the NIC has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<u32> {
        Self::is_ready(self.next.block::<1>().load(0), self.odd_lap).then_some(self.consumed)
    }

    /// The [`Self::fields`] of the next entry, if the NIC has written it.
    #[inline(always)]
    pub fn peek_fields<const N: usize>(&self) -> Option<Block<N>> {
        Self::is_ready(self.next.block::<1>().load(0), self.odd_lap).then_some(self.next.block())
    }

    /// Passes the next entry.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        if self.next.step(self.stride as usize) {
            self.odd_lap = !self.odd_lap;
        }
    }

    fn seek(&mut self, index: u32) {
        let (ring, offset) = self.place(index, self.owner_offset);
        (self.consumed, self.next, self.odd_lap) = (index, ring.cursor(offset), index & self.entries != 0);
    }

    fn ready(&self) -> impl Iterator<Item = u32> {
        (0..self.entries)
            .map(|ahead| self.consumed.wrapping_add(ahead))
            .take_while(|&index| Self::is_ready(self.owner_byte(index).load(0), index & self.entries != 0))
    }

    /// How many entries the NIC has written and we have not passed.
    pub fn waiting(&self) -> u32 {
        self.ready().count() as u32
    }

    /// Copies entry `from` of `source` to `to` here, with the owner bit of its new lap.
    fn copy_entry(&self, to: u32, source: &Self, from: u32) {
        for offset in (0..self.stride).step_by(8) {
            self.part::<8>(to, offset).store(0, source.part::<8>(from, offset).load::<u64>(0));
        }
        let byte = self.owner_byte(to).load::<u8>(0);
        if !F::is_written(byte, to & self.entries != 0) {
            self.owner_byte(to).store(0, byte ^ F::OWNER);
        }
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
