//! Receive queues, of a QP and shared.

use std::collections::VecDeque;

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::{ibv_sge, ibv_srq_attr};

use super::{POINTER_ORDER, check_size};
use crate::Result;
use crate::device::Device;
use crate::hw::{DmaBuffer, Record, Ring, Row, Rows, Segment, barrier};
use crate::nic::{Nic, Pen, ReceiveQueue, Rung, Scatter, Shape, SharedQueue};
use crate::queue::{Origin, Refusal, SlotLedger};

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
}

/// Writes a WQE's data pointers, from `at` on.
#[inline(always)]
fn write_list(wqe: Row, at: usize, scatter: Scatter<'_>) -> std::result::Result<(), Refusal> {
    // To the NIC a length of zero means 2 GiB, so empty pieces are left out.
    let end = scatter.write(wqe, at, POINTER_ORDER)?;
    wqe.set(end, Segment::of(DataPointer { lkey: TERMINATOR_LKEY.into(), ..Default::default() }));
    Ok(())
}

/// Writes the [`SrqLink`] that starts a WQE. The rest of its segment is always zero.
#[inline(always)]
fn link(wqe: Row, next: u32) {
    wqe.set_first_word(next.to_be());
}

/// The receive queue of a QP.
pub struct Receives {
    pub wqes: Rows,
    pub record: Record,
}

impl<N: Nic> ReceiveQueue<N> for Receives {
    #[inline(always)]
    fn write(&mut self, ordinal: u32, scatter: Scatter<'_>) -> std::result::Result<(), Refusal> {
        write_list(self.wqes.at(ordinal), 0, scatter)
    }

    #[inline(always)]
    fn pen(&self) -> impl Pen + use<N> {
        let wqes = self.wqes;
        #[inline(always)]
        move |ordinal: u32, scatter: Scatter<'_>| write_list(wqes.at(ordinal), 0, scatter)
    }

    #[inline(always)]
    fn ring(&mut self, count: u32, _: &Origin<N>, unlock: impl FnOnce()) -> Rung {
        barrier::to_device();
        self.record.store(RECORD_RECEIVE, (count & 0xffff).to_be());
        unlock();
        Rung(0)
    }

    fn reset(&mut self) {
        self.record.store(RECORD_RECEIVE, 0);
    }
}

/// An SRQ: a list through the ring, in which each WQE names the slot of the next.
pub struct SharedReceives {
    wqes: Rows,
    record: Record,
    published: u32,
    /// The free slot to which the last request links: the NIC looks for the next one there.
    reserve: u32,
    /// Slots out of use. The kernel reads a WQE to resolve its page fault, so that slot rests here a while.
    resting: VecDeque<u16>,
    /// The WQEs, to read them back.
    pub ring: ReceiveRing,
}

impl SharedReceives {
    /// Links the first `in_use` of the ring's `slots` in a circle. The others rest.
    ///
    /// # Safety
    /// It may be used only while the buffers live, and with this ledger.
    pub unsafe fn new(
        [ring, record]: &[DmaBuffer; 2],
        stride: u32,
        in_use: u32,
        slots: u32,
    ) -> Result<(Self, SlotLedger)> {
        let bytes = (slots as usize * stride as usize).max(BLOCK_BYTES);
        // SAFETY: the caller keeps the buffers.
        let (ring, record) =
            unsafe { (ReceiveRing { ring: ring.ring(0, bytes), stride }, record.as_record()) };
        let resting = Vec::from(crate::heap::collect((in_use..slots).map(|slot| slot as u16))?).into();
        let (wqes, ledger) = (ring.ring.rows(slots, stride), SlotLedger::new(slots, in_use)?);
        (1..slots).for_each(|next| link(wqes.at(next - 1), if next == in_use { 0 } else { next }));
        Ok((Self { wqes, record, published: 0, reserve: 0, resting, ring }, ledger))
    }

    /// Posts anew the request in `slot`, which the NIC gave up on at a page fault.
    pub fn post_again(&mut self, ledger: &SlotLedger, slot: u16, id: u64) {
        let mut scatter = [ibv_sge::default(); MOST_SGES as usize];
        for (copy, sge) in scatter.iter_mut().zip(self.ring.list(slot.into(), 1).sges()) {
            *copy = ibv_sge { addr: sge.address.get(), length: sge.length.get(), lkey: sge.lkey.get() };
        }
        if let Some(rested) = self.resting.pop_front() {
            ledger.exchange(self.reserve, slot, rested);
            self.resting.push_back(slot);
        }
        ledger.release(slot.into());
        // It cannot be full: a slot has just come free.
        let ordinal = self.published;
        if self.pen(ledger, true)(ordinal, Scatter { id: &id, pieces: &scatter, shape: Shape::Any }).is_ok() {
            self.ring(self.published.wrapping_add(1));
        }
    }
}

impl SharedQueue for SharedReceives {
    #[inline(always)]
    fn published(&self) -> u32 {
        self.published
    }

    #[inline(always)]
    fn pen(&mut self, ledger: &SlotLedger, search: bool) -> impl Pen {
        if search {
            ledger.search(&mut self.reserve, true);
        }
        // SAFETY: the reserve is a slot of this SRQ.
        let (step, mut reserve, wqes) = (unsafe { ledger.stepper() }, self.reserve, self.wqes);
        #[inline(always)]
        move |_: u32, scatter: Scatter<'_>| {
            // A circle of one slot has only its reserve.
            let [(slot, entry), (next, _)] =
                step(reserve).filter(|[this, next]| this.0 != next.0).ok_or(Refusal::QueueFull)?;
            // SAFETY: each slot has a WQE, with room for an SGE.
            let wqe = unsafe {
                let wqe = scatter.nearest(&wqes, &self.wqes).at_unchecked(slot);
                std::hint::assert_unchecked(wqe.has(size_of::<SrqLink>()));
                wqe
            };
            link(wqe, next);
            write_list(wqe, size_of::<SrqLink>(), scatter)?;
            entry.occupy(*scatter.id);
            (reserve, self.reserve) = (next, next);
            Ok(())
        }
    }

    #[inline(always)]
    fn ring(&mut self, count: u32) {
        self.published = count;
        barrier::to_device();
        self.record.store(RECORD_RECEIVE, count.to_be());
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
