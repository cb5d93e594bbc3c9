//! Posted receives: what the card sees if it reads them early, and the faults that messages meet in them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use super::findings::{Finding, Mistake, Side, describe_receive};
use super::{Posting, Postings, StrictCard};
use crate::device::{Receive, Sge, Span};
use crate::fabric::strict::{BadMemory, ReceiveFault};
use crate::fabric::{Cursor, ProcessId, QpState, State};
use crate::linux::Machine;

/// A QP's own receive queue, or an SRQ.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ReceiveQueueId {
    Qp(u32),
    Srq(u32),
}

impl ReceiveQueueId {
    /// The queue that a QP receives from. `srq` is 0 for its own.
    pub fn of(qpn: u32, srq: u32) -> Self {
        if srq == 0 { Self::Qp(qpn) } else { Self::Srq(srq) }
    }

    /// Its cursor, and what tells it from the same queue before a reset. A QP in the reset state has neither.
    fn position(self, fabric: &State) -> Option<(Cursor, u64)> {
        match self {
            Self::Qp(qpn) => fabric
                .qps
                .get(qpn)
                .filter(|qp| qp.state != QpState::Reset)
                .map(|qp| (qp.receive.cursor, qp.started)),
            Self::Srq(number) => fabric.srqs.get(number).map(|srq| (srq.queue.cursor, 0)),
        }
    }
}

/// A receive as the card first saw it.
struct FetchedReceive {
    cursor: Cursor,
    wqe: Receive,
    posting: Option<Posting>,
    /// Each of its lkeys was that of a region.
    had_regions: bool,
    has_finding: bool,
}

impl FetchedReceive {
    fn sges(&self) -> &[Sge] {
        self.wqe.scatter.as_deref().unwrap_or_default()
    }
}

/// The receives of one queue, from the first that was unconsumed at the last post.
#[derive(Default)]
pub(super) struct FetchedReceives {
    started: u64,
    receives: VecDeque<FetchedReceive>,
}

impl Machine {
    fn peek_receive(&mut self, queue: ReceiveQueueId, cursor: Cursor) -> Option<Receive> {
        match queue {
            ReceiveQueueId::Qp(qpn) => self.engine().peek_receive(qpn, cursor),
            ReceiveQueueId::Srq(number) => self.engine().peek_shared_receive(number, cursor),
        }
    }

    /// Takes note of the receives that have been published since the last time, and reads some older ones again.
    ///
    /// A card may read a WQE and its SRQ link at any time between its post and its use, so they must not change.
    pub(super) fn fetch_receives(&mut self, queue: ReceiveQueueId, postings: Option<&Postings>) {
        let Some((mut end, older)) = self.strictly(|card| card.advance_receives(queue)).flatten() else {
            return;
        };
        for cursor in older.into_iter().flatten() {
            let wqe = self.peek_receive(queue, cursor);
            self.strictly(|card| card.compare_receive(queue, cursor, wqe));
        }
        while let Some(wqe) = self.peek_receive(queue, end).filter(|wqe| wqe.scatter.is_ok()) {
            let cursor = std::mem::replace(&mut end, wqe.next);
            let had_regions = wqe.scatter.iter().flatten().all(|sge| self.fabric.key(sge.key).is_some());
            let fetched = FetchedReceive { cursor, wqe, posting: None, had_regions, has_finding: false };
            self.strictly(|card| card.strict.receives.entry(queue).or_default().receives.push_back(fetched));
        }
        self.strictly(|card| {
            let with_data =
                card.strict.receives.get_mut(&queue)?.receives.iter_mut().filter_map(|receive| {
                    Some((Some(receive.sges().first()?.address), &mut receive.posting))
                });
            postings.map(|postings| postings.attach(with_data))
        });
    }
}

impl StrictCard<'_> {
    /// Drops the receives that have been consumed. Gives the place after the last one, and some places to read again.
    fn advance_receives(&mut self, queue: ReceiveQueueId) -> Option<(Cursor, [Option<Cursor>; 3])> {
        let (cursor, started) = queue.position(self.fabric)?;
        let fetched = self.strict.receives.entry(queue).or_default();
        let receives = &mut fetched.receives;
        if std::mem::replace(&mut fetched.started, started) != started {
            receives.clear();
        }
        let consumed =
            receives.front().map_or(0, |first| cursor.consumer.wrapping_sub(first.cursor.consumer) as usize);
        // The link that the card followed, as late as it could, must be the one that was there from the start.
        let last_consumed = consumed.checked_sub(1).and_then(|last| receives.get(last));
        if let Some(relinked) = last_consumed.filter(|last| last.wqe.next.link != cursor.link) {
            let counter = relinked.cursor.consumer;
            self.report_receive(queue, counter, Mistake::WqeChanged);
            self.strict.receives.get_mut(&queue)?.receives.clear();
            return Some((cursor, [None; 3]));
        }
        receives.drain(..consumed.min(receives.len()));
        let Some(last) = receives.back() else { return Some((cursor, [None; 3])) };
        let any = &receives[self.strict.delays.other.usize(..receives.len())];
        Some((last.wqe.next, [&receives[0], any, last].map(|receive| Some(receive.cursor))))
    }

    fn receive_at(&mut self, queue: ReceiveQueueId, counter: u32) -> Option<&mut FetchedReceive> {
        let receives = &mut self.strict.receives.get_mut(&queue)?.receives;
        receives.get_mut(counter.wrapping_sub(receives.front()?.cursor.consumer) as usize)
    }

    fn compare_receive(&mut self, queue: ReceiveQueueId, cursor: Cursor, wqe: Option<Receive>) {
        let Some(fetched) = self.receive_at(queue, cursor.consumer) else { return };
        if wqe.is_none_or(|wqe| (wqe.index, &wqe.bytes) != (fetched.wqe.index, &fetched.wqe.bytes)) {
            self.report_receive(queue, cursor.consumer, Mistake::WqeChanged);
        }
    }

    /// Checks the buffers that a message is about to fill, and leaves any fault for their owner to report.
    pub(super) fn check_receive(
        &mut self,
        since: u64,
        owner: ProcessId,
        queue: ReceiveQueueId,
        sges: &[Sge],
        filled: Option<&[Span]>,
    ) {
        let bad = filled.map_or(Some(BadMemory::Deregistered), |spans| {
            sges.iter()
                .zip(spans)
                .find_map(|(sge, &span)| self.check_memory(owner, sge.key, span, true, since))
        });
        if let Some(memory) = bad {
            self.leave_receive_fault(owner, queue, memory);
        }
    }

    /// Has the owner of a queue report on its next receive.
    pub(super) fn leave_receive_fault(&mut self, owner: ProcessId, queue: ReceiveQueueId, memory: BadMemory) {
        let Some((cursor, _)) = queue.position(self.fabric) else { return };
        let (qpn, srq) = match queue {
            ReceiveQueueId::Qp(qpn) => (qpn, 0),
            ReceiveQueueId::Srq(number) => (0, number),
        };
        let shared = &mut self.fabric.processes[owner.slot()].strict;
        if let Some(place) = shared.receive_faults.get_mut(shared.receive_fault_count) {
            *place = ReceiveFault { qpn, srq, counter: cursor.consumer, memory };
            shared.receive_fault_count += 1;
        }
        let slot = self.host.kernel.shared.slot(owner.slot());
        slot.has_receive_fault.store(true, Relaxed);
        slot.wake();
    }

    /// Reports what [`Self::leave_receive_fault`] has left for this process.
    #[inline]
    pub fn report_receive_faults(&mut self) {
        let slot = self.host.kernel.own_slot();
        if !slot.has_receive_fault.load(Relaxed) {
            return;
        }
        let shared = &mut self.fabric.processes[self.host.me.slot()].strict;
        let (faults, count) = (shared.receive_faults, std::mem::take(&mut shared.receive_fault_count));
        for &ReceiveFault { qpn, srq, counter, memory } in &faults[..count] {
            let queue = ReceiveQueueId::of(qpn, srq);
            if memory != BadMemory::Deregistered || self.has_lost_a_region(queue, counter) {
                self.report_receive(queue, counter, Mistake::Memory(Side::Local, memory));
            }
        }
        // Only now, so that a thread which polls the receive's completion waits for the report.
        slot.has_receive_fault.store(false, Relaxed);
    }

    fn has_lost_a_region(&mut self, queue: ReceiveQueueId, counter: u32) -> bool {
        let receive = self.receive_at(queue, counter).filter(|receive| receive.had_regions);
        let sges = receive.map_or(Vec::new(), |receive| receive.sges().to_vec());
        sges.iter().any(|sge| self.fabric.key(sge.key).is_none())
    }

    fn report_receive(&mut self, queue: ReceiveQueueId, counter: u32, mistake: Mistake) {
        let (device, name) = match queue {
            ReceiveQueueId::Qp(qpn) => (self.fabric.qps[qpn].device, ("QP", qpn)),
            ReceiveQueueId::Srq(number) => (self.fabric.srqs[number].device, ("SRQ", number)),
        };
        let mut receive = self.receive_at(queue, counter);
        if receive.as_mut().is_some_and(|receive| std::mem::replace(&mut receive.has_finding, true)) {
            return;
        }
        let receive = receive.as_deref();
        let posting = receive.and_then(|receive| receive.posting.clone());
        let request = describe_receive(receive.map_or(&[], FetchedReceive::sges), posting.as_ref());
        self.report(Finding { device, queue: name, mistake, request, posting });
    }
}
