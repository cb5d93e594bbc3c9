//! Receive queues, of a QP and shared.

use std::collections::VecDeque;

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::{ibv_sge, ibv_srq_attr};

use super::{check_size, data_pointer};
use crate::Result;
use crate::device::Device;
use crate::hw::{DmaBuffer, Record, Ring, barrier};
use crate::nic::{Nic, ReceiveQueue, SharedQueue};
use crate::queue::{FreeList, Origin, Refusal, SlotLedger};

/// A ring of receive WQEs of one size.
#[derive(Clone, Copy)]
pub struct ReceiveRing {
    pub ring: Ring,
    pub stride: u32,
}

impl ReceiveRing {
    /// The scatter list of WQE `index`, which starts with `skipped` other segments.
    #[inline(always)]
    pub fn list(self, index: u32, skipped: usize) -> SgeList {
        let start = index as usize * self.stride as usize + skipped * SEGMENT_BYTES;
        SgeList { ring: self.ring, start, bytes: self.stride as usize - skipped * SEGMENT_BYTES }
    }
}

/// The data pointers of a WQE.
#[derive(Clone, Copy)]
pub struct SgeList {
    pub ring: Ring,
    pub start: usize,
    pub bytes: usize,
}

impl SgeList {
    /// No pointer of ours is empty, so one that is ends the list.
    #[inline(always)]
    pub fn sges(self) -> impl Iterator<Item = DataPointer> {
        (0..self.bytes / SEGMENT_BYTES)
            .map(move |index| self.ring.block::<16>(self.start + index * SEGMENT_BYTES).get::<DataPointer>(0))
            .take_while(|sge| sge.length.get() != 0)
    }

    /// Fills the list, which has room for `pieces`.
    #[inline(always)]
    fn write(self, pieces: &[ibv_sge]) {
        let mut at = self.start;
        for piece in pieces {
            // To the NIC a length of zero means 2 GiB, so an empty piece is written over.
            let step = if piece.length != 0 { SEGMENT_BYTES } else { 0 };
            self.ring.block::<16>(at).put(0, data_pointer(piece));
            at += step;
        }
        if at - self.start != self.bytes {
            self.ring
                .block::<16>(at)
                .put(0, DataPointer { lkey: TERMINATOR_LKEY.into(), ..Default::default() });
        }
    }
}

/// The receive queue of a QP.
pub struct Receives {
    pub ring: ReceiveRing,
    pub record: Record,
    /// The number of WQEs, less one. They may be too few to fill the smallest [`Ring`].
    pub mask: u32,
}

impl<N: Nic> ReceiveQueue<N> for Receives {
    #[inline(always)]
    fn write(&mut self, ordinal: u32, _: u64, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal> {
        self.ring.list(ordinal & self.mask, 0).write(scatter);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, count: u32, _: &Origin<N>) -> Result<()> {
        barrier::to_device();
        self.record.store(RECORD_RECEIVE, (count & 0xffff).to_be());
        Ok(())
    }

    fn reset(&mut self) {
        self.record.store(RECORD_RECEIVE, 0);
    }
}

/// An SRQ: a list through the ring, in which each WQE names the slot of the next.
pub struct SharedReceives {
    pub ring: ReceiveRing,
    record: Record,
    posted: u32,
    slots: FreeList,
    /// Slots out of use. The kernel reads a WQE to resolve its page fault, so that slot rests here a while.
    resting: VecDeque<u16>,
}

impl SharedReceives {
    /// Links the first `in_use` of the ring's `slots` in a circle. The others rest.
    ///
    /// # Safety
    /// It may be used only while the buffers live.
    pub unsafe fn new([ring, record]: &[DmaBuffer; 2], stride: u32, in_use: u32, slots: u32) -> Result<Self> {
        let bytes = (slots as usize * stride as usize).max(BLOCK_BYTES);
        // SAFETY: the caller keeps the buffers.
        let (ring, record) =
            unsafe { (ReceiveRing { ring: ring.ring(0, bytes), stride }, record.as_record()) };
        let resting = Vec::from(crate::heap::collect((in_use..slots).map(|slot| slot as u16))?).into();
        let queue = Self { ring, record, posted: 0, slots: FreeList::new(in_use, slots)?, resting };
        (1..slots).for_each(|next| queue.link(next as u16 - 1, if next == in_use { 0 } else { next as u16 }));
        Ok(queue)
    }

    #[inline(always)]
    fn link(&self, slot: u16, next: u16) {
        let segment = self.ring.ring.block::<16>(usize::from(slot) * self.ring.stride as usize);
        segment.put(0, SrqLink { next: next.into(), ..Default::default() });
    }

    /// Posts anew the request in `slot`, which the NIC gave up on at a page fault.
    pub fn post_again(&mut self, ledger: &SlotLedger, slot: u16, id: u64) {
        let mut scatter = [ibv_sge::default(); MOST_SGES as usize];
        for (copy, sge) in scatter.iter_mut().zip(self.ring.list(slot.into(), 1).sges()) {
            *copy = ibv_sge { addr: sge.address.get(), length: sge.length.get(), lkey: sge.lkey.get() };
        }
        if let Some(rested) = self.resting.pop_front() {
            self.slots.exchange(slot, rested);
            self.resting.push_back(slot);
        }
        ledger.release(slot.into());
        // It cannot be full: a slot has just come free.
        if self.write(ledger, id, &scatter).is_ok() {
            self.ring();
        }
    }
}

impl SharedQueue for SharedReceives {
    #[inline(always)]
    fn write(
        &mut self,
        ledger: &SlotLedger,
        id: u64,
        scatter: &[ibv_sge],
    ) -> std::result::Result<(), Refusal> {
        let slot = self.slots.current();
        let next = self.slots.advance(ledger).ok_or(Refusal::QueueFull)?;
        self.link(slot, next);
        self.ring.list(slot.into(), 1).write(scatter);
        ledger.occupy(slot.into(), id);
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self) {
        barrier::to_device();
        self.record.store(RECORD_RECEIVE, self.posted.to_be());
    }
}

/// No ConnectX has receive WQEs of more than 1 KiB.
const MOST_SGES: u32 = 63;

/// Checks an SRQ's sizes against the device's limits, and returns how many slots it needs and their size.
pub fn check_srq_sizes(
    device: &Device,
    sizes: &ibv_srq_attr,
    most_requests: u32,
    most_sges: u32,
) -> Result<(u32, u32)> {
    // A link has 16 bits.
    check_size(device, "an SRQ's max_wr", sizes.max_wr, most_requests.min(u16::MAX.into()))?;
    check_size(device, "an SRQ's max_sge", sizes.max_sge, most_sges.min(MOST_SGES))?;
    let stride = ((sizes.max_sge.max(1) + 1) * SEGMENT_BYTES as u32).next_power_of_two();
    Ok(((sizes.max_wr + 1).next_power_of_two(), stride))
}
