//! Receive queues, of a QP and shared.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::{ibv_sge, ibv_srq_attr};

use super::{BUFFER, Hns, QUEUE_RECORD, check_not_zero, sge_segment};
use crate::hw::{DoorbellRecord, Register, Ring, Segment, barrier};
use crate::nic::{NewSrq, ReceiveQueue, ReceiveWqes, Sges, SharedReceiveQueue, SrqSpec};
use crate::queue::{SlotCursor, SrqSlots};
use crate::report::check_size;
use crate::uverbs::DriverData;
use crate::{Refusal, Result};

/// A ring of scatter lists of one size.
#[derive(Clone)]
#[repr(C)]
pub struct ReceiveRing {
    pub stride: u32,
    /// The length of the SGE that ends a short list. hip08 needs a marker; hip09 takes zeros up to the end.
    end: u32,
    pub ring: Ring,
}

impl ReceiveRing {
    pub fn new(nic: &Hns, ring: Ring, stride: u32) -> Self {
        Self { stride, end: if nic.is_hip08() { END_OF_LIST } else { 0 }, ring }
    }

    /// Writes the scatter list at `index`, also into any `copies`.
    #[inline(always)]
    fn write(&self, copies: Option<&Self>, index: u32, sges: impl Sges) {
        let mut at = 0;
        for sge in sges {
            if sge.length() == 0 {
                std::hint::cold_path();
                continue;
            }
            self.set(index, at, sge_segment(sge));
            if let Some(copies) = copies {
                copies.set(index, at, sge_segment(sge));
            }
            at += SGE_BYTES;
        }
        let end = Segment::new(self.end.into(), 0);
        if let Some(copies) = copies
            && at < copies.stride
        {
            copies.set(index, at, end);
        }
        while at < self.stride {
            self.set(index, at, end);
            if self.end != 0 {
                break;
            }
            at += SGE_BYTES;
        }
    }

    #[inline(always)]
    fn set(&self, index: u32, at: u32, segment: Segment) {
        self.ring.entry::<16>(index.wrapping_mul(self.stride) + at).set(0, segment);
    }
}

impl ReceiveWqes for ReceiveRing {
    #[inline(always)]
    fn sges(&self, index: u32) -> impl Iterator<Item = ibv_sge> {
        let start = index.wrapping_mul(self.stride);
        let sges =
            (0..self.stride / SGE_BYTES).map(move |place| read_sge(&self.ring, start + place * SGE_BYTES));
        sges.take_while(|sge| sge.length != self.end)
    }
}

/// The SGE at `offset`.
#[inline(always)]
pub fn read_sge(ring: &Ring, offset: u32) -> ibv_sge {
    let Sge { length, lkey, address } = ring.entry::<16>(offset).get(0);
    ibv_sge { addr: address, length, lkey }
}

/// The receive queue of a QP.
#[repr(C)]
pub struct Rq {
    pub wqes: ReceiveRing,
    /// With the QP's number, for a NIC that does not read the record.
    pub doorbell: Option<Box<(&'static Register<u64>, u32)>>,
    pub dbrec: DoorbellRecord,
    /// The NIC may put a short message over a WQE, and then these tell where it belongs.
    pub copies: Option<ReceiveRing>,
}

impl ReceiveQueue for Rq {
    #[inline(always)]
    fn write_wqe(&mut self, index: u32, _: u64, sges: impl Sges) -> Result<(), Refusal> {
        // Each arm gets a loop without the other's branches.
        match &self.copies {
            Some(copies) => self.wqes.write(Some(copies), index, sges),
            None => self.wqes.write(None, index, sges),
        }
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, head: u32) {
        barrier::to_device();
        self.dbrec.store(head & 0xffff);
        if let Some(&(doorbell, qpn)) = self.doorbell.as_deref() {
            std::hint::cold_path();
            doorbell.write(Doorbell::word(ring::RECEIVE, qpn, head & 0xffff));
        }
    }

    fn reset(&mut self) {
        self.dbrec.store(0);
    }
}

/// An SRQ: WQEs in any free slots, and a ring of the slots' numbers in the order of posting.
pub struct Srq {
    wqes: ReceiveRing,
    index_queue: Ring,
    slots: SrqSlots,
    dbrec: DoorbellRecord,
    /// For a NIC that does not read the record.
    doorbell: Option<&'static Register<u64>>,
    srqn: u32,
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
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        let slot = self.slots.take(cursor).ok_or(Refusal::QueueFull)?;
        self.wqes.write(None, slot, sges);
        self.index_queue.entry::<4>(index.wrapping_mul(4)).store(0, slot);
        self.slots.set_wr_id(slot, wr_id);
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, cursor: &mut SlotCursor, head: u32) {
        self.slots.commit(cursor);
        barrier::to_device();
        match self.doorbell {
            Some(doorbell) => doorbell.write(Doorbell::word(ring::SHARED_RECEIVE, self.srqn, head & 0xffff)),
            None => self.dbrec.store(head & 0xffff),
        }
    }
}

pub fn create_srq(nic: &'static Hns, SrqSpec { command, sizes, memory }: SrqSpec) -> Result<NewSrq<Hns>> {
    let (device, marker) = (nic.device, u32::from(nic.is_hip08()));
    // An old driver makes a ring for one more request than it is asked for, and keeps that entry unused.
    let spare = u32::from(nic.has_old_kernel());
    check_not_zero(device, "an SRQ's max_sge", sizes.max_sge)?;
    check_size(device, "an SRQ's max_sge", sizes.max_sge, nic.limits.max_srq_sge.min(128))?;
    check_size(
        device,
        "an SRQ's max_wr",
        sizes.max_wr,
        nic.limits.max_srq_wr.min(1 << 15).saturating_sub(spare),
    )?;
    // From four entries on, both ways of rounding give the same ring for one request less.
    let slots = (sizes.max_wr + spare).max(1 + 3 * spare).next_power_of_two();
    let sges = (sizes.max_sge + marker).next_power_of_two();

    let new_ring = |bytes: u32| memory.pages(bytes as usize, BUFFER)?.ring(0, bytes as usize);
    let wqes = ReceiveRing::new(nic, new_ring(slots * sges * SGE_BYTES)?, sges * SGE_BYTES);
    let (index_queue, dbrec) = (new_ring(slots * 4)?, memory.record(QUEUE_RECORD, BUFFER)?.record(0)?);
    let free_slots = SrqSlots::new(slots, slots - spare)?;
    let request = hns_roce_ib_create_srq {
        buf_addr: wqes.ring.address(),
        que_addr: index_queue.address(),
        db_addr: dbrec.address(),
        req_cap_flags: HNS_ROCE_SRQ_CAP_RECORD_DB,
        reserved: 0,
    };
    let mut answer = hns_roce_ib_create_srq_resp::default();
    let max_wr = if spare == 0 { sizes.max_wr.max(1) } else { slots - 1 };
    let asked = ibv_srq_attr { max_wr, max_sge: sges, srq_limit: 0 };
    let mut created = command.submit(asked, DriverData::new(&request, &mut answer))?;
    let max_sge = (sges - marker).min(nic.limits.max_srq_sge);
    created.sizes = ibv_srq_attr { max_wr: slots - spare, max_sge, srq_limit: 0 };

    let doorbell = (answer.cap_flags & HNS_ROCE_RSP_SRQ_CAP_RECORD_DB == 0).then_some(&nic.doorbell);
    let (srqn, wrids) = (answer.srqn, free_slots.wrids.clone());
    let encoder = Srq { wqes: wqes.clone(), index_queue, slots: free_slots, dbrec, doorbell, srqn };
    Ok(NewSrq { created, key: srqn, wrids, wqes, encoder })
}
