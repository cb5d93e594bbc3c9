//! Receive queues, of a QP and shared.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::ibv_srq_attr;

use super::flush::State;
use super::{BUFFER, Hns, QUEUE_RECORD, SGE_ORDER, check_not_zero};
use crate::Result;
use crate::hw::{
    Block, DmaBuffer, MirroredRows, Record, Register, Ring, Row, Rows, Segment, barrier, opaque,
};
use crate::nic::{NewSrq, Pen, ReceiveQueue, Rung, Scatter, Shape, SharedQueue, SrqSpec, check_size};
use crate::queue::{Origin, Refusal, SlotLedger};
use crate::uverbs::DriverData;

/// A ring of scatter lists of one size.
#[derive(Clone, Copy)]
pub struct Lists {
    ring: Ring,
    pub stride: u32,
    /// The length of the SGE that ends a short list. hip08 needs a marker; hip09 takes zeros up to the end.
    pub end: u32,
}

impl Lists {
    pub fn new(nic: &Hns, ring: Ring, stride: u32) -> Self {
        Self { ring, stride, end: if nic.is_hip08() { END_OF_LIST } else { 0 } }
    }

    /// Lists of the same shape in another ring.
    #[inline(always)]
    pub fn in_ring(self, ring: Ring) -> Self {
        Self { ring, ..self }
    }

    /// Where list `index` is.
    #[inline(always)]
    pub fn place(self, index: u32) -> (Ring, usize) {
        (self.ring, index.wrapping_mul(self.stride) as usize)
    }

    /// The `count` lists, for the poster.
    pub fn rows(self, count: u32) -> Rows {
        self.ring.rows(count, self.stride)
    }

    /// The buffers of list `index`.
    #[inline(always)]
    pub fn sges(self, index: u32) -> impl Iterator<Item = Sge> {
        let (ring, start) = self.place(index);
        (0..(self.stride / SGE_BYTES) as usize)
            .map(move |position| ring.block::<16>(start + position * SGE_BYTES as usize).get::<Sge>(0))
            .take_while(move |sge| sge.length != self.end)
    }
}

/// Fills a list, which has room for any marker too. For `end`, see [`Lists`].
#[inline(always)]
fn write_list(list: Row, end: &u32, scatter: Scatter<'_>) -> std::result::Result<(), Refusal> {
    let mut at = scatter.write(list, 0, SGE_ORDER)?;
    list.set(at, Segment::new((*end).into(), 0));
    while list.has(at + SGE_BYTES as usize) && opaque(*end as usize) == 0 {
        at = opaque(at + SGE_BYTES as usize);
        list.set(at, Segment::ZERO);
    }
    Ok(())
}

/// The receive queue of a QP.
pub struct Receives {
    pub wqes: MirroredRows,
    pub end: u32,
    pub record: Record,
    /// For a NIC that does not read the record.
    pub doorbell: Option<Register>,
    pub state: State,
}

impl ReceiveQueue<Hns> for Receives {
    #[inline(always)]
    fn write(&mut self, ordinal: u32, scatter: Scatter<'_>) -> std::result::Result<(), Refusal> {
        write_list(self.wqes.at(ordinal), &self.end, scatter)
    }

    #[inline(always)]
    fn pen(&self) -> impl Pen + use<> {
        let (wqes, end) = (self.wqes, self.end);
        #[inline(always)]
        move |ordinal: u32, scatter: Scatter<'_>| write_list(wqes.at(ordinal), &end, scatter)
    }

    #[inline(always)]
    fn ring(&mut self, count: u32, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        barrier::to_device();
        self.record.store(0, count & 0xffff);
        if let Some(doorbell) = self.doorbell {
            std::hint::cold_path();
            // A poller holds each CQE against the record.
            barrier::to_device();
            doorbell.write64(Doorbell::word(ring::RECEIVE, origin.number, count & 0xffff));
        }
        self.state.after_post(&origin.nic.flusher, unlock)
    }

    fn reset(&mut self) {
        self.record.store(0, 0);
    }
}

/// What the decoder needs of an SRQ.
pub struct Srq {
    pub wqes: Lists,
    _buffers: [DmaBuffer; 3],
}

/// An SRQ: WQEs in any free slots, and a ring of the slots' numbers in the order of posting.
pub struct SharedReceives {
    wqes: Rows,
    end: u32,
    /// The start of that ring, and the number of its entries less one.
    order: (Block<64>, u32),
    published: u32,
    /// The slot that was chosen last.
    last: u32,
    /// An old driver keeps an entry unused. So that slot stays free until the next request.
    keeps_reserve: bool,
    record: Record,
    /// For a NIC that does not read the record.
    doorbell: Option<Register>,
    number: u32,
}

impl SharedQueue for SharedReceives {
    #[inline(always)]
    fn published(&self) -> u32 {
        self.published
    }

    #[inline(always)]
    fn pen(&mut self, ledger: &SlotLedger, search: bool) -> impl Pen {
        if search {
            ledger.search(&mut self.last, self.keeps_reserve);
        }
        // SAFETY: the last slot is one of this SRQ.
        let (step, mut last, wqes, order) = (unsafe { ledger.stepper() }, self.last, self.wqes, self.order);
        #[inline(always)]
        move |ordinal: u32, scatter: Scatter<'_>| {
            let [this, next] = step(last).ok_or(Refusal::QueueFull)?;
            let (slot, entry) = if self.keeps_reserve {
                std::hint::cold_path();
                // Apart, or its registers would be saved for every request.
                matches!(scatter.shape, Shape::Any).then_some(this).ok_or(Refusal::Uncommon)?
            } else {
                next
            };
            let (order, mask) = scatter.nearest(&order, &self.order);
            // SAFETY: each slot has a WQE. The mask keeps the place inside the ring of slots.
            let wqe = unsafe {
                order.at::<4>((ordinal & mask) as usize * size_of_val(&slot)).store(0, slot);
                scatter.nearest(&wqes, &self.wqes).at_unchecked(slot)
            };
            write_list(wqe, &self.end, scatter)?;
            (last, self.last) = (next.0, next.0);
            entry.occupy(*scatter.id);
            Ok(())
        }
    }

    #[inline(always)]
    fn ring(&mut self, count: u32) {
        self.published = count;
        barrier::to_device();
        match self.doorbell {
            Some(doorbell) => {
                doorbell.write64(Doorbell::word(ring::SHARED_RECEIVE, self.number, count & 0xffff))
            }
            None => self.record.store(0, count & 0xffff),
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

    let bytes = [slots * sges * SGE_BYTES, slots * 4].map(|bytes| bytes.max(64) as usize);
    let buffers = [
        memory.pages(bytes[0], BUFFER)?,
        memory.pages(bytes[1], BUFFER)?,
        memory.record(QUEUE_RECORD, BUFFER)?,
    ];
    let ledger = SlotLedger::new(slots, slots)?;
    let request = hns_roce_ib_create_srq {
        buf_addr: buffers[0].address(),
        que_addr: buffers[1].address(),
        db_addr: buffers[2].address(),
        req_cap_flags: HNS_ROCE_SRQ_CAP_RECORD_DB,
        reserved: 0,
    };
    let mut answer = hns_roce_ib_create_srq_resp::default();
    let max_wr = if spare == 0 { sizes.max_wr.max(1) } else { slots - 1 };
    let asked = ibv_srq_attr { max_wr, max_sge: sges, srq_limit: 0 };
    let mut created = command.submit(asked, DriverData::new(&request, &mut answer))?;
    let max_sge = (sges - marker).min(nic.limits.max_srq_sge);
    created.sizes = ibv_srq_attr { max_wr: slots - spare, max_sge, srq_limit: 0 };

    // SAFETY: the two halves of the SRQ are dropped together, and one of them keeps the buffers.
    let (wqes, order, record) =
        unsafe { (buffers[0].ring(0, bytes[0]), buffers[1].ring(0, bytes[1]), buffers[2].as_record()) };
    let (wqes, number) = (Lists::new(nic, wqes, sges * SGE_BYTES), answer.srqn);
    let doorbell = (answer.cap_flags & HNS_ROCE_RSP_SRQ_CAP_RECORD_DB == 0).then_some(nic.doorbell);
    let queue = SharedReceives {
        wqes: wqes.rows(slots),
        end: wqes.end,
        order: (order.block(0), slots - 1),
        published: 0,
        last: if spare == 0 { slots - 1 } else { 0 },
        keeps_reserve: spare != 0,
        record,
        doorbell,
        number,
    };
    Ok(NewSrq { created, key: number, slots: ledger, queue, srq: Srq { wqes, _buffers: buffers } })
}
