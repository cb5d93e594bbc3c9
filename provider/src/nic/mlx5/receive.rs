//! Receive queues, of a QP and shared.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::{ibv_sge, ibv_srq_attr};
use libc::EINVAL;

use super::decode::SgeList;
use super::encode::data_pointer;
use super::{Mlx5, RECORD, SRQ_RING};
use crate::hw::{DmaBuffer, Record, Ring, barrier};
use crate::nic::{NewSrq, ReceiveQueue, SharedQueue, SrqSpec};
use crate::queue::{FreeList, Origin, Refusal, SlotLedger};
use crate::uverbs::DriverData;
use crate::{Result, decline};

/// The user index that means "none".
pub const NO_USER_INDEX: u32 = 0xff_ffff;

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
        SgeList { ring: self.ring, start, count: self.stride as usize / SEGMENT_BYTES - skipped }
    }
}

impl SgeList {
    /// Fills the list, which has room for `pieces`.
    #[inline(always)]
    fn write(self, pieces: &[ibv_sge]) {
        let segment = |index: usize| self.ring.block::<16>(self.start + index * SEGMENT_BYTES);
        let mut count = 0;
        // To the NIC, a length of zero means 2 GiB.
        for piece in pieces.iter().filter(|piece| piece.length != 0) {
            segment(count).put(0, data_pointer(piece));
            count += 1;
        }
        if count < self.count {
            segment(count).put(0, DataPointer { lkey: TERMINATOR_LKEY.into(), ..Default::default() });
        }
    }
}

/// The receive queue of a QP.
pub struct Receives {
    pub ring: ReceiveRing,
    pub record: Record,
}

impl ReceiveQueue<Mlx5> for Receives {
    #[inline(always)]
    fn write(&mut self, ordinal: u32, _: u64, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal> {
        self.ring.list(ordinal, 0).write(scatter);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, count: u32, _: &Origin<Mlx5>) -> Result<()> {
        barrier::to_device();
        self.record.store(RECORD_RECEIVE, (count & 0xffff).to_be());
        Ok(())
    }

    fn reset(&mut self) {
        self.record.store(RECORD_RECEIVE, 0);
    }
}

/// What the decoder needs of an SRQ.
pub struct Srq {
    ring: ReceiveRing,
    _buffers: [DmaBuffer; 2],
}

impl Srq {
    #[inline(always)]
    pub fn scatter_list(&self, slot: u32) -> SgeList {
        self.ring.list(slot, 1)
    }
}

/// An SRQ: a list through the ring, in which each WQE names the slot of the next.
pub struct SharedReceives {
    ring: ReceiveRing,
    record: Record,
    posted: u32,
    slots: FreeList,
    /// Slots out of use. The kernel reads a WQE to resolve its page fault, so that slot rests here a while.
    resting: VecDeque<u16>,
}

impl SharedReceives {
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
/// A link has 16 bits.
const MOST_SLOTS: u32 = 1 << 16;

pub fn create_srq(nic: &'static Mlx5, SrqSpec { command, sizes, memory }: SrqSpec) -> Result<NewSrq<Mlx5>> {
    let (device, ibv_srq_attr { max_wr, max_sge, .. }) = (nic.device, sizes);
    let most_slots = nic.limits.max_srq_recv_wr.min(MOST_SLOTS);
    let most_sges =
        (u32::from(nic.limits.max_rq_desc_sz) / SEGMENT_BYTES as u32).saturating_sub(1).min(MOST_SGES);
    if max_wr >= most_slots {
        return Err(decline!(
            device,
            EINVAL,
            "an SRQ's max_wr is {max_wr}, and the most is {}.",
            most_slots.saturating_sub(1)
        ));
    }
    if max_sge > most_sges {
        return Err(decline!(device, EINVAL, "an SRQ's max_sge is {max_sge}, and the most is {most_sges}."));
    }
    let stride = ((max_sge.max(1) + 1) * SEGMENT_BYTES as u32).next_power_of_two();
    let in_use = (max_wr + 1).next_power_of_two();
    let slots = if 2 * max_wr < most_slots { (2 * max_wr + 1).next_power_of_two() } else { in_use };
    let bytes = slots as usize * stride as usize;

    let buffers = [memory.pages(bytes, SRQ_RING)?, memory.record(RECORD)?];
    // SAFETY: the two halves of the SRQ are dropped together, and one of them keeps the buffers.
    let (ring, record) =
        unsafe { (ReceiveRing { ring: buffers[0].ring(0, bytes.max(64)), stride }, buffers[1].as_record()) };
    let resting = Vec::from(crate::heap::collect((in_use..slots).map(|slot| slot as u16))?).into();
    let queue = SharedReceives { ring, record, posted: 0, slots: FreeList::new(in_use, slots)?, resting };
    (1..slots).for_each(|next| queue.link(next as u16 - 1, if next == in_use { 0 } else { next as u16 }));

    let indexed = command.xrc.is_some() && nic.limits.cqe_version != 0;
    let uidx = match command.xrc {
        None => 0,
        Some(_) if indexed => nic.xrc_srqs.fetch_add(1, Relaxed) % NO_USER_INDEX,
        Some(_) => NO_USER_INDEX,
    };
    let request = mlx5_ib_create_srq {
        buf_addr: buffers[0].address(),
        db_addr: buffers[1].address(),
        uidx,
        ..Default::default()
    };
    let mut answer = mlx5_ib_create_srq_resp::default();
    let max_sge = stride / SEGMENT_BYTES as u32 - 1;
    let mut created = command.submit(
        ibv_srq_attr { max_wr: slots - 1, max_sge, ..sizes },
        DriverData::new(&request, &mut answer),
    )?;
    created.sizes = ibv_srq_attr { max_wr: in_use - 1, max_sge, ..sizes };
    let key = if indexed { uidx } else { answer.srqn };
    Ok(NewSrq { created, key, slots, queue, srq: Srq { ring, _buffers: buffers } })
}
