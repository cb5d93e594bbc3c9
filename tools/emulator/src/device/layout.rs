//! Where a QP's rings, records and doorbells are, for tests and the benchmark.

use crate::fabric::{Ring, State, WorkQueue};

/// A ring, and how far the device has got in it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RingLayout {
    pub address: u64,
    pub entries: u32,
    pub entry_bytes: u32,
    /// The doorbell record, or 0.
    pub record: u64,
    /// The device's view of the page that has the ring's doorbell, or 0.
    pub doorbell: u64,
    /// The counter of the entry that the device takes or writes next.
    pub next: u32,
    /// The number of its QP, SRQ or CQ.
    pub number: u32,
}

/// Where everything of one QP is.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Layout {
    /// Its send queue.
    pub send: RingLayout,
    /// Its receive queue or SRQ.
    pub receive: RingLayout,
    /// The CQs of those two.
    pub completions: [RingLayout; 2],
    /// hns: the extended SGEs.
    pub extended_sges: RingLayout,
    /// hns: an SRQ's queue of indexes.
    pub srq_indexes: RingLayout,
    /// The device's view of the page that takes whole WQEs, if that is not the doorbell's.
    pub push_page: u64,
}

impl RingLayout {
    /// A ring that has no record and no doorbell.
    pub fn bare(ring: Ring) -> Self {
        Self { address: ring.address, entries: ring.entries, entry_bytes: ring.stride, ..Self::default() }
    }

    fn of(queue: &WorkQueue, number: u32) -> Self {
        Self {
            record: queue.record,
            doorbell: queue.doorbell,
            next: queue.cursor.consumer,
            number,
            ..Self::bare(queue.ring)
        }
    }

    /// The addresses of the whole ring.
    pub fn range(&self) -> std::ops::Range<usize> {
        self.address as usize..self.address as usize + self.entries as usize * self.entry_bytes as usize
    }
}

impl Layout {
    /// The layout of the QP that programs know by this number.
    pub fn of(fabric: &State, qpn: u32) -> Option<Self> {
        let qpn = fabric.qp_named(qpn);
        let qp = fabric.qps.get(qpn)?;
        let srq = fabric.srqs.get(qp.srq);
        let completions = [qp.send_cq, qp.receive_cq].map(|number| {
            fabric.cqs.get(number).map_or_else(RingLayout::default, |cq| RingLayout {
                record: cq.record,
                doorbell: cq.doorbell,
                next: cq.produced,
                number,
                ..RingLayout::bare(cq.ring)
            })
        });
        let receive = srq.map_or(RingLayout::of(&qp.receive, qpn), |srq| RingLayout::of(&srq.queue, qp.srq));
        let mut layout =
            Layout { send: RingLayout::of(&qp.send, qpn), receive, completions, ..Layout::default() };
        fabric.device(qp.device).model().complete_layout(qp, srq, &mut layout);
        Some(layout)
    }
}
