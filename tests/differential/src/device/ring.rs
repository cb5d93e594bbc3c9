//! A send ring during one posting call: what it holds before, and the order in which it is written.

use super::stores::Raw;
use super::trap;
use crate::model::Family;
use crate::transcript::note;
use ferroce_emulator::probe::{Layout, RingLayout};
use ferroce_kernel_abi::mlx4::headroom;

/// mlx4 may fetch each block of a WQE on its own, and takes one as valid unless it starts with this.
pub const STAMP: [u8; 4] = [0xff; 4];
pub const BLOCK_BYTES: usize = 64;
/// The widest store that every architecture makes at once.
const WORD_BYTES: usize = 8;

pub struct SendRing {
    pub family: Family,
    layout: Layout,
    /// How far ahead each filled slot is, with what it held before and after.
    filled: Vec<(u32, Vec<u8>, Vec<u8>)>,
    /// The bytes that the current store may change, and which of them the device could already use.
    before: Vec<(u8, bool)>,
    /// An extended SGE has been written since the last WQE was published.
    loose_sges: bool,
    published_before: bool,
    /// The call posts only one request.
    alone: bool,
    /// An injected fault: each store to the first slot finds its owner bit turned already.
    pub publishes_early: bool,
}

fn slot(ring: &RingLayout, counter: u32) -> Raw {
    let start = ring.address as usize + ((counter % ring.entries) * ring.entry_bytes) as usize;
    Raw(start..start + ring.entry_bytes as usize)
}

impl SendRing {
    pub fn new(family: Family, layout: Layout, alone: bool) -> Self {
        Self {
            family,
            layout,
            filled: Vec::new(),
            before: Vec::new(),
            loose_sges: false,
            published_before: false,
            alone,
            publishes_early: false,
        }
    }

    /// The slot of the next WQE.
    pub fn next_slot(&self) -> Raw {
        slot(&self.layout.send, self.layout.send.next)
    }

    /// mlx5's send record.
    pub fn record(&self) -> Raw {
        Raw(self.layout.send.record as usize + 4..self.layout.send.record as usize + 8)
    }

    /// How many slots hold WQEs that the device has yet to take.
    fn waiting(&self) -> u32 {
        let ring = &self.layout.send;
        match self.family {
            // Stock leaves owner bits behind when a batch is aborted or the QP reset.
            Family::Hns => {
                let record = Raw(ring.record as usize..ring.record as usize + 2).read();
                u16::from_le_bytes([record[0], record[1]]).wrapping_sub(ring.next as u16).into()
            }
            _ => (0..ring.entries).take_while(|&ahead| self.is_published(ahead)).count() as u32,
        }
    }

    /// The counter of the WQE that is posted next.
    pub fn first_free(&self) -> u32 {
        self.layout.send.next.wrapping_add(self.waiting())
    }

    /// Overwrites every slot that is not waiting for the device, except for the marks that say so.
    ///
    /// Stock leaves unused fields as they were. With the same filler under both providers, those fields can be compared too.
    pub fn fill(&mut self, filler: u8) {
        let ring = &self.layout.send;
        let is_mark = |offset: usize| match self.family {
            Family::Mlx5 => false,
            // The size is kept too: it says how many blocks to stamp.
            Family::Mlx4 => offset % BLOCK_BYTES < STAMP.len() || offset == 7,
            Family::Hns => offset == 0,
        };
        for ahead in self.waiting()..ring.entries {
            let place = slot(ring, ring.next.wrapping_add(ahead));
            let old = place.read();
            place.change(|bytes| {
                (0..bytes.len()).filter(|&offset| !is_mark(offset)).for_each(|offset| bytes[offset] = filler)
            });
            self.filled.push((ahead, old, place.read()));
        }
        // The device has run all that was posted, and no provider reads these again.
        if self.layout.extended_sges.entries > 0 {
            Raw(self.layout.extended_sges.range()).change(|bytes| bytes.fill(filler));
        }
    }

    /// Puts back what the call did not touch: polling may still look at earlier requests.
    pub fn restore(&self) {
        for (ahead, old, filled) in &self.filled {
            let place = slot(&self.layout.send, self.layout.send.next.wrapping_add(*ahead));
            if !self.is_published(*ahead) {
                place.change(|bytes| {
                    for ((byte, old), filled) in bytes.iter_mut().zip(old).zip(filled) {
                        *byte = if byte == filled { *old } else { *byte };
                    }
                });
            }
        }
    }

    pub fn guard(&self, on: bool) {
        for range in [self.layout.send.range(), self.layout.extended_sges.range()] {
            if !range.is_empty() {
                trap::guard(range, on);
            }
        }
    }

    /// Whether the device may take the slot that is this far ahead of where the call began.
    fn is_published(&self, ahead: u32) -> bool {
        let ring = &self.layout.send;
        let counter = ring.next.wrapping_add(ahead);
        let (owner, odd_lap) = (slot(ring, counter).read()[0] & 0x80 != 0, counter & ring.entries != 0);
        match self.family {
            Family::Mlx5 => {
                let record = self.record().read();
                u32::from(u16::from_be_bytes([record[2], record[3]]).wrapping_sub(ring.next as u16)) > ahead
            }
            Family::Mlx4 => owner == odd_lap,
            Family::Hns => owner != odd_lap,
        }
    }

    pub fn has_published(&self) -> bool {
        self.is_published(0)
    }

    /// How far ahead an address of the ring is, and its offset in its slot.
    fn locate(&self, address: usize) -> (u32, usize) {
        let ring = &self.layout.send;
        let (offset, stride) = (address - ring.address as usize, ring.entry_bytes as usize);
        (((offset / stride) as u32).wrapping_sub(ring.next) % ring.entries, offset % stride)
    }

    /// Whether the device may already have read the byte at `address` for the request that is being posted.
    fn is_final(&self, address: usize) -> bool {
        let (ahead, offset) = self.locate(address);
        let block = address / BLOCK_BYTES * BLOCK_BYTES;
        match self.family {
            // For BlueFlame and direct WQEs, stock too adds the doorbell's fields to a published WQE.
            Family::Mlx4 if offset < 7 => false,
            Family::Hns if offset < 4 => false,
            Family::Mlx4 if offset >= BLOCK_BYTES && offset % BLOCK_BYTES >= STAMP.len() => {
                let behind = ahead.checked_sub(headroom(self.layout.send.entry_bytes));
                let in_reach = behind.is_none_or(|behind| self.is_published(behind));
                in_reach && Raw(block..block + STAMP.len()).read() != STAMP || self.is_published(ahead)
            }
            _ => self.is_published(ahead),
        }
    }

    fn is_near(&self, address: usize) -> bool {
        let page = address / trap::PAGE_BYTES;
        let holds = |range: std::ops::Range<usize>| {
            (range.start / trap::PAGE_BYTES..range.end.div_ceil(trap::PAGE_BYTES)).contains(&page)
        };
        holds(self.layout.send.range()) || holds(self.layout.extended_sges.range())
    }

    /// A store is about to go to `address`. False if that is in none of the ring's pages.
    pub fn before_store(&mut self, address: usize) -> bool {
        let ring = self.layout.send.range();
        self.loose_sges |= self.layout.extended_sges.range().contains(&address);
        if ring.contains(&address) {
            if self.publishes_early && self.locate(address).0 == 0 && !self.has_published() {
                self.next_slot().change(|wqe| wqe[0] ^= 0x80);
            }
            let bytes = Raw::reach(address).read().into_iter().zip(address..ring.end);
            self.before = bytes.map(|(byte, address)| (byte, self.is_final(address))).collect();
            self.published_before = self.is_published(self.locate(address).0);
        }
        self.is_near(address)
    }

    pub fn after_store(&mut self, address: usize) -> bool {
        if self.layout.send.range().contains(&address) {
            let ((ahead, offset), now) = (self.locate(address), Raw::reach(address).read());
            let changed =
                || self.before.iter().zip(&now).enumerate().filter(|(_, ((old, _), new))| old != *new);
            if changed().any(|(_, ((_, was_final), _))| *was_final) {
                note!("violation: byte {offset} of a WQE was written after the device could take it");
            }
            if !self.published_before && self.is_published(ahead) {
                if changed().any(|(index, _)| index >= WORD_BYTES) {
                    note!("violation: a WQE was published by a store that is not atomic");
                }
                self.loose_sges = false;
            }
        }
        self.is_near(address)
    }

    pub fn check_end_of_call(&self) {
        // In a list, the extended SGEs may belong to a later request that was refused.
        if self.loose_sges && self.alone && self.has_published() {
            note!("violation: an extended SGE was written after its WQE was published");
        }
    }
}
