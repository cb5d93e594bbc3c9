//! Writing CQEs, raising their events, and flushing.

use std::sync::atomic::{Ordering, compiler_fence};

use ferroce_kernel_abi::uverbs::IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
use zerocopy::FromZeros;

use super::Engine;
use crate::device::model::ReceiveQueue;
use crate::device::{Completion, Failure, Host, ImmOrInvalidate, PacketSource, Pause, Receive, Work, Wqe};
use crate::fabric::{
    Armed, Cq, CqeJournal, Cursor, Event, Interrupt, QpState, QueueKind, QueuedCqe, Subject,
};
use crate::{Errno, Result};

impl Cq {
    /// Arms the CQ. The event comes at once if a fitting entry has come since the last event and lies beyond
    /// `consumer`, of which the doorbell has the bits in `mask`.
    pub fn arm(&mut self, armed: Armed, consumer: u32, mask: u32) {
        let unseen =
            (self.produced.wrapping_sub(consumer) & mask).min(self.produced.wrapping_sub(self.notified));
        let solicited_unseen = self.solicited != 0 && self.produced.wrapping_sub(self.solicited) < unseen;
        if armed == Armed::Any && unseen > 0 || solicited_unseen {
            self.fire();
        } else if armed > self.armed {
            self.armed = armed;
        }
    }

    fn fire(&mut self) {
        (self.armed, self.notified, self.events) = (Armed::No, self.produced, self.events.wrapping_add(1));
    }
}

impl Completion<'_> {
    /// A successful receive of nothing, from nobody.
    pub(super) fn of_receive(qpn: u32, srq: u32, receive: &Receive) -> Self {
        let work = Work::Received {
            written: false,
            extra: ImmOrInvalidate::None,
            origin: PacketSource::default(),
            srq,
        };
        Self { qpn, work, index: receive.index, failure: None, length: 0, solicited: false, data: &[] }
    }
}

impl<H: Host> Engine<'_, H> {
    /// The memory of a QP's owner.
    #[inline(always)]
    pub(super) fn memory_of_qp(&mut self, qpn: u32) -> Result<H::Memory> {
        self.host.memory(self.fabric.qps.owner(qpn).ok_or(Errno::SRCH)?)
    }

    #[inline(always)]
    pub(super) fn next_send(&mut self, qpn: u32) -> Option<Wqe> {
        let qp = self.fabric.qps.get(qpn).filter(|qp| qp.send.ring.entries > 0)?;
        let (model, memory) = (self.model(qp.device), self.memory_of_qp(qpn).ok()?);
        model.next_send(qpn, &self.fabric.qps[qpn], &memory)
    }

    /// The next receive of a QP's own queue, or of an SRQ, and the memory that it is in.
    pub(super) fn next_receive(&mut self, qpn: u32, srq: u32) -> Result<(Option<Receive>, H::Memory)> {
        let owner = if srq == 0 { self.fabric.qps.owner(qpn) } else { self.fabric.srqs.owner(srq) };
        let (memory, qp) = (self.host.memory(owner.ok_or(Errno::SRCH)?)?, &self.fabric.qps[qpn]);
        let queue = match srq {
            0 if qp.receive.ring.entries == 0 => return Ok((None, memory)),
            0 => ReceiveQueue::Own(qp),
            _ => ReceiveQueue::Shared(&self.fabric.srqs[srq]),
        };
        Ok((self.model(qp.device).next_receive(queue, &memory)?, memory))
    }

    /// Consumes the WQE at the head of a send queue, with a CQE if it failed or asked for one.
    pub(super) fn complete_send(&mut self, qpn: u32, wqe: &Wqe, failure: Option<Failure>, data: &[u8]) {
        let qp = &mut self.fabric.qps[qpn];
        let (index, cq, request) = (qp.send.cursor.consumer, qp.send_cq, wqe.request.as_ref().ok());
        self.host.send_wqe_done(qpn, index, &wqe.bytes);
        // A store would take the line from the cache of any peer that reads it.
        if qp.retries.due != 0 {
            qp.retries = FromZeros::new_zeroed();
        }
        qp.send.last_was_unsignaled = failure.is_none() && request.is_some_and(|request| !request.signaled);
        if qp.send.last_was_unsignaled {
            qp.send.cursor = wqe.next;
            return;
        }
        let (work, length) =
            (Work::Sent { opcode: wqe.opcode }, request.map_or(0, |request| request.length() as u32));
        let completion = Completion { qpn, work, index, failure, length, solicited: false, data };
        self.complete(cq, (QueueKind::Send, qpn, wqe.next), &completion);
    }

    /// The CQ that a receive completes on.
    pub(super) fn receive_cq(&self, qpn: u32, srq: u32) -> u32 {
        self.fabric
            .srqs
            .get(srq)
            .map(|srq| srq.cq)
            .filter(|&cq| cq != 0)
            .unwrap_or(self.fabric.qps[qpn].receive_cq)
    }

    /// Consumes a receive.
    pub(super) fn complete_receive(&mut self, srq: u32, receive: &Receive, completion: &Completion) {
        let qpn = completion.qpn;
        self.host.receive_wqe_done(qpn, receive.index, &receive.bytes);
        let (source, queue) = if srq == 0 { (QueueKind::Receive, qpn) } else { (QueueKind::Srq, srq) };
        self.complete(self.receive_cq(qpn, srq), (source, queue, receive.next), completion);
        if let Some(owner) =
            self.fabric.srqs.owner(srq).filter(|_| receive.remaining < self.fabric.srqs[srq].limit)
        {
            self.fabric.srqs[srq].limit = 0;
            self.interrupt(owner, Interrupt::new(Subject::Srq, srq, Event::SrqLimitReached));
        }
    }

    fn complete(
        &mut self,
        cqn: u32,
        (source, queue, cursor): (QueueKind, u32, Cursor),
        completion: &Completion,
    ) {
        if let Some(failure) = completion.failure {
            self.count_error(completion, failure);
        }
        if !self.has_room(cqn) {
            self.advance(source, queue, cursor);
            if self.fabric.qps[completion.qpn].state != QpState::Error {
                self.raise(completion.qpn, Event::QpFatal);
                self.set_state(completion.qpn, QpState::Error);
            }
            return;
        }
        let cq = &self.fabric.cqs[cqn];
        let srq = matches!(source, QueueKind::Srq).then(|| &self.fabric.srqs[queue]);
        let cqe = self.model(cq.device).encode(cq, &self.fabric.qps[completion.qpn], srq, completion);
        let (counter, solicited) = (cq.produced, completion.solicited || completion.failure.is_some());
        let (slot, inbox_index) = (self.me.slot(), self.inbox_index(cqn));
        let (by_inbox, inbox_index) = (inbox_index.is_some(), inbox_index.unwrap_or(0));
        let journal = &mut self.fabric.processes[slot].journal;
        *journal = CqeJournal {
            pending: false,
            source,
            queue,
            cursor,
            cq: cqn,
            counter,
            solicited,
            by_inbox,
            inbox_index,
            cqe,
        };
        compiler_fence(Ordering::SeqCst);
        journal.pending = true;
        compiler_fence(Ordering::SeqCst);
        self.deliver(slot);
    }

    /// Where a CQE goes in the inbox of the CQ's owner, if that is a peer whose inbox takes one.
    fn inbox_index(&self, cqn: u32) -> Option<u32> {
        let owner = self.fabric.cqs.owner(cqn).filter(|&owner| owner != self.me)?;
        // Where entries may be overwritten, a queued CQE could land on a later one.
        (self.fabric.cqs[cqn].flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN == 0).then_some(())?;
        self.host.inbox_index(owner)
    }

    /// Whether a CQ can take another entry. If it has just overrun, its owner is told.
    fn has_room(&mut self, cqn: u32) -> bool {
        let Some(owner) = self.fabric.cqs.owner(cqn).filter(|_| !self.fabric.cqs[cqn].overrun) else {
            return false;
        };
        let cq = &self.fabric.cqs[cqn];
        if cq.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0
            || cq.produced.wrapping_sub(cq.consumed) < cq.ring.entries
        {
            return true;
        }
        let cq = *cq;
        let Ok(unpolled) =
            self.host.memory(owner).and_then(|memory| self.model(cq.device).unpolled(&cq, &memory))
        else {
            return false;
        };
        self.fabric.cqs[cqn].consumed = cq.produced.wrapping_sub(unpolled);
        if unpolled >= cq.ring.entries {
            self.fabric.cqs[cqn].overrun = true;
            self.report_fault(
                cq.device,
                "CQ",
                cqn,
                format!("overrun: all {} entries wait to be polled", cq.ring.entries),
            );
            self.interrupt(owner, Interrupt::new(Subject::Cq, cqn, Event::CqError));
        }
        unpolled < cq.ring.entries
    }

    fn advance(&mut self, source: QueueKind, queue: u32, cursor: Cursor) {
        match source {
            QueueKind::Send => self.fabric.qps[queue].send.cursor = cursor,
            QueueKind::Receive => self.fabric.qps[queue].receive.cursor = cursor,
            QueueKind::Srq => self.fabric.srqs[queue].queue.cursor = cursor,
        }
    }

    /// Carries out what a process's journal records. Doing so twice does no harm.
    fn deliver(&mut self, slot: usize) {
        let CqeJournal { source, queue, cursor, cq: cqn, counter, solicited, by_inbox, inbox_index, .. } =
            self.fabric.processes[slot].journal;
        self.advance(source, queue, cursor);
        let cq = &mut self.fabric.cqs[cqn];
        cq.produced = counter.wrapping_add(1);
        if solicited {
            cq.solicited = cq.produced;
        }
        let fires = cq.armed == Armed::Any || cq.armed == Armed::Solicited && solicited;
        let (address, size) = (cq.ring.entry(counter), cq.ring.stride as usize);
        if let Some(owner) = self.fabric.cqs.owner(cqn) {
            let cqe = &self.fabric.processes[slot].journal.cqe;
            if by_inbox {
                // SAFETY: it is the CQ's next entry, and a journal is replayed before anything else is done.
                unsafe { self.host.put_in_inbox(owner, inbox_index, QueuedCqe { address, size, cqe: *cqe }) };
            } else if let Ok(memory) = self.host.memory(owner) {
                // SAFETY: it is the CQ's next entry. If the write fails, the owner is dying and does not miss it.
                let _ = unsafe {
                    match self.host.is_strict() {
                        false => cqe.write(&memory, address, size),
                        true => cqe
                            .write_slowly(&memory, address, size, || self.host.pause(Pause::BeforeOwnerByte)),
                    }
                };
            }
            if fires {
                self.interrupt(owner, Interrupt::new(Subject::Completion, cqn, Event::CqError));
                self.fabric.cqs[cqn].fire();
            }
        }
        compiler_fence(Ordering::SeqCst);
        self.fabric.processes[slot].journal.pending = false;
    }

    /// Completes what a process left half done when it died with the lock.
    pub fn recover(&mut self) {
        if let Some(slot) = self.fabric.processes.iter().position(|process| process.journal.pending) {
            self.deliver(slot);
        }
        for qpn in self.fabric.qps.select(|qp| qp.state == QpState::Error) {
            self.fail(qpn, None);
        }
    }

    /// Flushes a failed QP, on a NIC that does so unasked.
    pub(super) fn flush_if_automatic(&mut self, qpn: u32) {
        if self.model(self.fabric.qps[qpn].device).identity().flushes_by_itself {
            self.flush(qpn);
        }
    }

    /// Completes as flushed whatever a failed QP holds.
    pub(super) fn flush(&mut self, qpn: u32) {
        let (state, device) = (self.fabric.qps[qpn].state, self.fabric.qps[qpn].device);
        if !matches!(state, QpState::Error | QpState::SendError) {
            return;
        }
        let mut receives = if state == QpState::Error { u32::MAX } else { 0 };
        if !self.model(device).identity().flushes_by_itself {
            // `hns_roce_modify_qp` in hns_roce_qp.c samples the records, and the NIC then flushes only that far.
            let first = self.next_receive(qpn, 0).ok().and_then(|(receive, _)| receive);
            receives = receives.min(first.map_or(0, |receive| receive.remaining + 1));
            if self.host.is_strict() {
                self.host.pause(Pause::BeforeFlush);
            }
        }
        while let Some(wqe) = self.next_send(qpn) {
            self.complete_send(qpn, &wqe, Some(Failure::Flushed), &[]);
        }
        for _ in 0..receives {
            let Ok((Some(receive), _)) = self.next_receive(qpn, 0) else { break };
            let flushed =
                Completion { failure: Some(Failure::Flushed), ..Completion::of_receive(qpn, 0, &receive) };
            self.complete_receive(0, &receive, &flushed);
        }
    }
}
