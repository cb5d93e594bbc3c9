//! A ring of CQEs that the NIC hands over by flipping an owner bit, as all hardware here does.

use std::marker::PhantomData;

use crate::Result;
use crate::hw::{DmaBuffer, Ring, RingEntry, barrier};

/// Where a NIC's CQEs have their owner bit. It is among the fields that CQEs of all sizes have.
pub trait CqeFormat {
    /// The offset of its byte in those fields.
    const OWNER_BYTE: usize;
    /// The bit, within that byte.
    const OWNER: u8;
    /// That byte in a new ring.
    const UNWRITTEN: u8 = 0;
    /// The bit, as the NIC writes it on the first lap.
    const FIRST_LAP: u8;

    /// The offset of the fields in an entry of `stride` bytes.
    fn fields_offset(stride: u32) -> u32;

    /// Whether an entry with this owner byte has ever been written, where its owner bit does not tell.
    #[inline(always)]
    fn is_written(_owner_byte: u8) -> bool {
        true
    }
}

/// Entries are named by the consumer index, which counts them and wraps.
#[repr(C)]
pub struct CqeRing<F> {
    stride: u32,
    fields_offset: u32,
    log_entries: u32,
    ring: Ring,
    format: PhantomData<F>,
}

impl<F: CqeFormat> CqeRing<F> {
    /// Lays `entries` of `stride` bytes, both powers of two, over `buffer`.
    pub fn new(buffer: DmaBuffer, entries: u32, stride: u32) -> Result<Self> {
        let (ring, fields_offset) =
            (buffer.ring(0, entries as usize * stride as usize)?, F::fields_offset(stride));
        let this = Self { stride, fields_offset, log_entries: entries.ilog2(), ring, format: PhantomData };
        if F::UNWRITTEN != 0 {
            (0..entries).for_each(|index| this.owner_byte(index).store(0, F::UNWRITTEN));
        }
        Ok(this)
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.ring.address()
    }

    /// How many entries the ring has.
    pub fn entries(&self) -> u32 {
        1 << self.log_entries
    }

    /// The size of an entry.
    #[inline(always)]
    pub fn stride(&self) -> u32 {
        self.stride
    }

    /// The ring, and where an entry starts in it.
    #[inline(always)]
    pub fn locate(&self, index: u32) -> (&Ring, u32) {
        (&self.ring, index.wrapping_mul(self.stride))
    }

    #[inline(always)]
    fn part<const N: usize>(&self, index: u32, offset: u32) -> RingEntry<'_, N> {
        self.ring.entry(index.wrapping_mul(self.stride).wrapping_add(offset))
    }

    fn owner_byte(&self, index: u32) -> RingEntry<'_, 1> {
        self.part(index, self.fields_offset + F::OWNER_BYTE as u32)
    }

    /// The owner bit that the NIC gives an entry on the lap of `index`.
    #[inline(always)]
    fn owner_bit(&self, index: u32) -> u8 {
        (index.wrapping_shr(self.log_entries) as u8).wrapping_mul(F::OWNER) & F::OWNER ^ F::FIRST_LAP
    }

    #[inline(always)]
    fn is_ours(&self, index: u32, owner_byte: u8) -> bool {
        (owner_byte ^ self.owner_bit(index)) & F::OWNER == 0 && F::is_written(owner_byte)
    }

    /// The `N` bytes of an entry's fields and its owner byte, if the NIC has written it on this lap.
    #[inline(always)]
    pub fn get<const N: usize>(&self, index: u32) -> Option<(RingEntry<'_, N>, u8)> {
        let fields = self.part(index, self.fields_offset).in_register();
        let owner_byte = fields.load(F::OWNER_BYTE);
        self.is_ours(index, owner_byte).then(|| {
            barrier::from_device();
            (fields, owner_byte)
        })
    }

    /// How many entries the NIC has written from `first` on. They may then be read.
    pub fn waiting(&self, first: u32) -> u32 {
        let indexes = (0..self.entries()).map(|ahead| first.wrapping_add(ahead));
        let count = indexes.take_while(|&index| self.is_ours(index, self.owner_byte(index).load(0))).count();
        barrier::from_device();
        count as u32
    }

    /// Copies entry `from` of `source` to `to` here, with the owner bit of its new lap.
    fn copy_entry(&self, to: u32, source: &Self, from: u32) {
        for offset in (0..self.stride).step_by(8) {
            self.part::<8>(to, offset).store(0, source.part::<8>(from, offset).load::<u64>(0));
        }
        let byte: u8 = self.owner_byte(to).load(0);
        self.owner_byte(to).store(0, byte & !F::OWNER | self.owner_bit(to));
    }

    /// Removes the entries from `first` on that `unwanted` picks, and returns how many. The others keep their order and
    /// move towards the NIC's end, so the consumer index has to advance by that number.
    pub fn remove(&self, first: u32, unwanted: &mut dyn FnMut(u32) -> bool) -> u32 {
        let mut removed = 0;
        for index in (0..self.waiting(first)).rev().map(|ahead| first.wrapping_add(ahead)) {
            if unwanted(index) {
                removed += 1;
            } else if removed != 0 {
                self.copy_entry(index.wrapping_add(removed), self, index);
            }
        }
        // The moves must be done before the NIC may reuse the places that they read.
        barrier::from_device();
        barrier::to_device();
        removed
    }

    /// Goes over to the ring that the NIC writes after a resize. The NIC ends the old ring with an entry whose owner byte
    /// `is_marker`; those before it move up by one to take its place. Returns false if there is no marker.
    pub fn move_to(&mut self, resized: Self, consumer_index: &mut u32, is_marker: fn(u8) -> bool) -> bool {
        let first = *consumer_index;
        let waiting = (0..self.waiting(first)).map(|ahead| first.wrapping_add(ahead));
        let marker = waiting.clone().position(|index| is_marker(self.owner_byte(index).load(0)));
        for index in waiting.take(marker.unwrap_or(usize::MAX)) {
            resized.copy_entry(index.wrapping_add(1), self, index);
        }
        (*self, *consumer_index) = (resized, first.wrapping_add(1));
        marker.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Format;

    impl CqeFormat for Format {
        const OWNER_BYTE: usize = 0;
        const OWNER: u8 = 0x80;
        const FIRST_LAP: u8 = 0x80;

        fn fields_offset(_: u32) -> u32 {
            0
        }
    }

    /// No test with a device gets this far.
    #[test]
    fn removal_moves_whole_entries_across_the_wrap_of_the_index() {
        let starts = (0..8).flat_map(|back| [(1 << 24) - back, 0u32.wrapping_sub(back)]);
        for (start, stride) in starts.flat_map(|start| [(start, 32), (start, 64)]) {
            let ring = CqeRing::<Format>::new(DmaBuffer::on_heap(8 * 64).unwrap(), 8, stride).unwrap();
            let tag = |index| ring.part::<8>(index, stride - 8).load::<u64>(0);
            // Seven entries, and one of the lap before.
            for (ahead, index) in (0..7).chain([-1]).map(|ahead| (ahead, start.wrapping_add_signed(ahead))) {
                ring.owner_byte(index).store(0, ring.owner_bit(index));
                ring.part::<8>(index, stride - 8).store(0, ahead as u64);
            }
            assert_eq!(ring.remove(start, &mut |index| tag(index) % 2 == 1), 3);
            let indexes = (3..).map(|ahead| start.wrapping_add(ahead));
            let kept = Vec::from_iter(indexes.take_while(|&index| ring.get::<32>(index).is_some()).map(tag));
            assert_eq!(kept, [0, 2, 4, 6], "from {start:#x}, {stride} bytes each");
        }
    }
}
