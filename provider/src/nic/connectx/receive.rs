//! Receive queues, of a QP and shared.

use std::collections::VecDeque;

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::{ibv_sge, ibv_srq_attr};

use super::{SEGMENT, Segments, data_pointer};
use crate::device::Device;
use crate::hw::{DmaBuffer, DoorbellRecord, Ring, Segment, barrier, heap};
use crate::nic::{ReceiveQueue, ReceiveWqes, Sges, SharedReceiveQueue};
use crate::queue::{SlotCursor, SrqSlots, SrqWrids};
use crate::report::check_size;
use crate::{Refusal, Result};

/// No ConnectX has receive WQEs of more than 1 KiB.
const MOST_SGES: u32 = 63;

/// A ring of receive WQEs of one size.
#[derive(Clone)]
#[repr(C)]
pub struct ReceiveRing {
    stride: u32,
    /// How many bytes of a WQE come before its scatter list.
    header: u32,
    ring: Ring,
}

#[inline(always)]
fn terminator() -> Segment {
    Segment::of(DataPointer { lkey: TERMINATOR_LKEY.into(), ..Default::default() })
}

impl ReceiveRing {
    /// The ring of a QP.
    pub fn new(ring: Ring, stride: u32) -> Self {
        Self { stride, header: 0, ring }
    }

    /// Writes the scatter list of the WQE at `index`, behind its `header`.
    #[inline(always)]
    fn write(&self, index: u32, header: u32, sges: impl Sges) {
        let (start, mut at) = (index.wrapping_mul(self.stride), header);
        // To the NIC a length of zero means 2 GiB, so empty pieces are left out.
        for sge in sges {
            if sge.length() == 0 {
                std::hint::cold_path();
                continue;
            }
            self.ring.entry::<16>(start.wrapping_add(at)).set(0, data_pointer(sge));
            at += SEGMENT;
        }
        if at < self.stride {
            self.ring.entry::<16>(start.wrapping_add(at)).set(0, terminator());
        }
    }

    /// Writes the [`SrqLink`] that starts a WQE of an SRQ. The rest of its segment is always zero.
    #[inline(always)]
    fn link(&self, slot: u32, next: u32) {
        self.ring.entry::<4>(slot.wrapping_mul(self.stride)).store(0, next.to_be());
    }
}

impl ReceiveWqes for ReceiveRing {
    #[inline(always)]
    fn sges(&self, index: u32) -> impl Iterator<Item = ibv_sge> {
        let wqe = Segments {
            ring: &self.ring,
            offset: index.wrapping_mul(self.stride),
            count: self.stride / SEGMENT,
        };
        wqe.skip(self.header / SEGMENT).sges()
    }
}

/// A receive queue's doorbell record has 16 bits.
#[inline(always)]
fn publish(dbrec: &DoorbellRecord, head: u32) {
    barrier::to_device();
    dbrec.store((head & 0xffff).to_be());
}

/// The receive queue of a QP.
#[repr(C)]
pub struct Rq {
    pub wqes: ReceiveRing,
    pub dbrec: DoorbellRecord,
}

impl ReceiveQueue for Rq {
    #[inline(always)]
    fn write_wqe(&mut self, index: u32, _: u64, sges: impl Sges) -> Result<(), Refusal> {
        self.wqes.write(index, 0, sges);
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, head: u32) {
        publish(&self.dbrec, head);
    }

    fn reset(&mut self) {
        self.dbrec.store(0);
    }
}

/// An SRQ: a list through the ring, in which each WQE names the slot of the next.
pub struct Srq {
    wqes: ReceiveRing,
    dbrec: DoorbellRecord,
    slots: SrqSlots,
    /// The free slot to which the last request links: the NIC looks for the next one there.
    reserved: u32,
    /// Slots out of use. The kernel reads a WQE to resolve its page fault, so that slot rests here a while.
    wait_queue: VecDeque<u16>,
}

impl Srq {
    /// For a ring of `slots` WQEs of `stride` bytes. The first `in_use` take requests, and the others wait.
    pub fn new(ring: &DmaBuffer, dbrec: &DmaBuffer, stride: u32, in_use: u32, slots: u32) -> Result<Self> {
        let wqes =
            ReceiveRing { stride, header: SEGMENT, ring: ring.ring(0, slots as usize * stride as usize)? };
        (1..slots).for_each(|next| wqes.link(next - 1, if next == in_use { 0 } else { next }));
        let wait_queue = Vec::from(heap::collect((in_use..slots).map(|slot| slot as u16))?).into();
        let mut slots = SrqSlots::new(slots, in_use)?;
        let mut cursor = slots.cursor();
        let reserved = slots.take(&mut cursor).unwrap_or(0);
        slots.commit(&mut cursor);
        Ok(Self { wqes, dbrec: dbrec.record(RECORD_RECEIVE)?, slots, reserved, wait_queue })
    }

    /// Puts the invalid lkey in every scatter entry of the first `slots`. ConnectX-3 reads them ahead of the doorbell.
    pub fn invalidate_scatter_entries(&self, slots: u32) {
        let ReceiveRing { stride, ref ring, .. } = self.wqes;
        let entries = (0..slots * stride).step_by(SEGMENT_BYTES).filter(|at| !at.is_multiple_of(stride));
        entries.for_each(|at| ring.entry::<16>(at).set(0, terminator()));
    }

    /// What its pollers need.
    pub fn shared(&self) -> (SrqWrids, ReceiveRing) {
        (self.slots.wrids.clone(), self.wqes.clone())
    }
}

impl SharedReceiveQueue for Srq {
    #[inline(always)]
    fn cursor(&self) -> SlotCursor {
        self.slots.cursor()
    }

    #[inline(always)]
    fn write_wqe(
        &mut self,
        cursor: &mut SlotCursor,
        _: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        let next = self.slots.take(cursor).ok_or(Refusal::QueueFull)?;
        let slot = std::mem::replace(&mut self.reserved, next);
        self.wqes.link(slot, next);
        self.wqes.write(slot, SEGMENT, sges);
        self.slots.set_wr_id(slot, wr_id);
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, cursor: &mut SlotCursor, head: u32) {
        self.slots.commit(cursor);
        publish(&self.dbrec, head);
    }

    fn replace_faulted(&mut self, slot: u32) -> u32 {
        let Some(rested) = self.wait_queue.pop_front() else { return slot };
        self.wait_queue.push_back(slot as u16);
        rested.into()
    }
}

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
    let stride = ((sizes.max_sge.max(1) + 1) * SEGMENT).next_power_of_two();
    Ok(((sizes.max_wr + 1).next_power_of_two(), stride))
}
