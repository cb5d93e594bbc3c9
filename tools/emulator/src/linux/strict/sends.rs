//! Send requests between their post and their completion: when each runs, and what is checked then.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::delays::{QueueDelays, RequestDelays};
use super::findings::{Finding, Mistake, Side, describe_send};
use super::{Posting, Postings, StrictCard};
use crate::device::{Doorbells, Request, Span, Step, Wqe};
use crate::fabric::strict::BadMemory;
use crate::fabric::{Cursor, ProcessId, Qp, QpState};
use crate::linux::Machine;
use crate::{Few, now};

/// How many requests of one QP the device thread runs before it lets others have the lock.
const BURST: u32 = 16;
/// A provider may fill in a WQE's first bytes for a BlueFlame copy or a direct WQE after it has published the WQE.
const DOORBELL_BYTES: usize = 8;

/// How far the card may run a send queue just now.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// Not at all, as on the program's threads.
    Still,
    /// Through this many of the requests that are due.
    Due(u32),
    /// To its end.
    CatchUp,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The program has not waited since it posted the request.
    Held,
    Scheduled,
    /// It has been carried out, and is not yet completed.
    Executed,
}

/// A request as the card first saw it.
struct FetchedSend {
    counter: u32,
    wqe: Wqe,
    posting: Option<Posting>,
    /// Where its buffers were, if all its lkeys were good.
    spans: Option<Few<Span>>,
    /// Its rkey was that of a region.
    had_remote_region: bool,
    /// The checksum of its source, and the count of DMA writes to this process when that was taken.
    checksum: Option<(u32, u64)>,
    delays: RequestDelays,
    stage: Stage,
    /// When its next stage begins.
    due: u64,
    has_finding: bool,
}

impl FetchedSend {
    fn request(&self) -> Option<&Request> {
        self.wqe.request.as_ref().ok()
    }
}

/// The uncompleted requests of one QP.
pub(super) struct FetchedSends {
    /// [`crate::fabric::Qp::started`].
    started: u64,
    /// Where the WQE after the last of `requests` will be.
    end: Cursor,
    requests: VecDeque<FetchedSend>,
    delays: QueueDelays,
    /// When the QP's latest timer expires.
    timer: u64,
    /// Memory is checked as it has been since this time, when the first request was due or was tried again.
    due_since: u64,
}

impl FetchedSends {
    /// Whether every request has been carried out.
    pub fn is_idle(&self) -> bool {
        self.requests.back().is_none_or(|last| last.stage == Stage::Executed)
    }

    /// Drops the requests before `cursor`, which have completed or been flushed.
    fn advance_to(&mut self, cursor: Cursor) {
        let is_behind = |counter: u32| (counter.wrapping_sub(cursor.consumer) as i32) < 0;
        while self.requests.pop_front_if(|first| is_behind(first.counter)).is_some() {}
        if self.requests.is_empty() {
            self.end = cursor;
        }
    }

    /// When the first request takes its next step. Its completion comes no later than the start of the second.
    fn next_due(&self) -> Option<u64> {
        let first = self.requests.front()?;
        let second = self.requests.get(1).filter(|_| first.stage == Stage::Executed);
        Some(second.map_or(first.due, |second| second.due.min(first.due)))
    }
}

/// A program may give up on such a QP, and release it and its regions in any order.
fn has_lost_its_peer(qp: &Qp) -> bool {
    qp.retries.unanswered > 0 || qp.retries.due == u64::MAX
}

/// For a look at doorbell records and owner bits that leaves the real registers to the thread that is writing them.
struct NoDoorbells;

impl Doorbells for NoDoorbells {
    fn registers(&self, _: u64, words: usize) -> &[AtomicU64] {
        static BLANK: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
        &BLANK[..words]
    }

    fn may_be_overwritten(&self) -> bool {
        true
    }
}

impl Machine {
    /// Takes note of the WQEs that have been published since the last time.
    pub(super) fn fetch_sends(&mut self, qpn: u32, postings: Option<&Postings>) {
        let Some(mut cursor) = self.strictly(|card| card.sends(qpn).map(|sends| sends.end)).flatten() else {
            return;
        };
        while let Some(wqe) = self.engine().peek_send(qpn, cursor) {
            cursor = wqe.next;
            self.strictly(|card| card.hold_send(qpn, wqe));
        }
        self.strictly(|card| {
            let with_data = card.sends(qpn)?.requests.iter_mut().filter_map(|send| {
                let request = send.wqe.request.as_ref().ok().filter(|request| request.length() > 0)?;
                Some((request.sges().next().map(|sge| sge.address), &mut send.posting))
            });
            postings.map(|postings| postings.attach(with_data))
        });
    }

    /// Runs a send queue whose timer has expired.
    pub(in crate::linux) fn run_due_sends(&mut self, qpn: u32) {
        let running = self.fabric.qps.get(qpn).filter(|qp| qp.state == QpState::ReadyToSend);
        let may_look =
            running.is_some_and(|qp| self.fabric.device(qp.device).model().identity().looks_past_doorbells);
        if may_look && self.strictly(|card| card.strict.delays.other.bool()) == Some(true) {
            self.engine().read_send_doorbell(qpn, &NoDoorbells);
            self.fetch_sends(qpn, None);
        }
        self.run_sends_at(qpn, Pace::Due(BURST));
    }

    /// Runs what a QP has posted without further delay, before a command changes or destroys the QP. On a real card
    /// such a command takes longer than the requests do.
    pub(in crate::linux) fn catch_up(&mut self, qpn: u32) {
        if self.host.local.strict.is_some() {
            self.run_sends_at(qpn, Pace::CatchUp);
        }
    }

    /// [`Self::catch_up`] for each QP of this process that completes its sends on this CQ.
    pub(in crate::linux) fn catch_up_on_cq(&mut self, cqn: u32) {
        let qpns = self.strictly(|card| Vec::from_iter(card.strict.sends.keys().copied()));
        for qpn in qpns.into_iter().flatten() {
            if self.fabric.qps[qpn].send_cq == cqn {
                self.catch_up(qpn);
            }
        }
    }

    fn run_sends_at(&mut self, qpn: u32, pace: Pace) {
        self.strictly(|card| card.strict.pace = pace);
        self.engine().run_send_queue(qpn);
        self.strictly(|card| {
            card.strict.pace = Pace::Still;
            card.sends(qpn);
        });
    }
}

impl StrictCard<'_> {
    /// The requests of one of this process's QPs, brought up to date with its cursor.
    fn sends(&mut self, qpn: u32) -> Option<&mut FetchedSends> {
        let qp = self.fabric.qps.get(qpn).filter(|_| self.fabric.qps.owner(qpn) == Some(self.host.me))?;
        let sends = self.strict.sends.entry(qpn).or_insert_with(|| FetchedSends {
            started: qp.started,
            end: qp.send.cursor,
            requests: VecDeque::new(),
            delays: self.strict.delays.for_queue(),
            timer: 0,
            due_since: 0,
        });
        if std::mem::replace(&mut sends.started, qp.started) != qp.started || qp.state == QpState::Reset {
            sends.requests.clear();
        }
        sends.advance_to(qp.send.cursor);
        Some(sends)
    }

    /// Where a request's buffers are, if all its lkeys are good.
    fn spans(&self, qpn: u32, request: &Request) -> Option<Few<Span>> {
        request.sges().map(|sge| self.fabric.send_span(qpn, sge, request.operation.has_response())).collect()
    }

    fn hold_send(&mut self, qpn: u32, wqe: Wqe) {
        let request = wqe.request.as_ref().ok();
        let spans = request.and_then(|request| self.spans(qpn, request));
        let source =
            spans.as_ref().filter(|_| request.is_some_and(|request| !request.operation.has_response()));
        let writes = self.fabric.processes[self.host.me.slot()].strict.dma_writes.count;
        let checksum = source.and_then(|spans| self.checksum(spans)).map(|sum| (sum, writes));
        let remote_key = request.and_then(|request| self.fabric.key(request.operation.remote()?.rkey));
        let had_remote_region = remote_key.is_some_and(|key| !key.is_window());

        let Some(sends) = self.sends(qpn) else { return };
        let was_held = sends.requests.back().is_some_and(|last| last.stage == Stage::Held);
        let (counter, delays) = (std::mem::replace(&mut sends.end, wqe.next).consumer, sends.delays.next());
        sends.requests.push_back(FetchedSend {
            counter,
            wqe,
            posting: None,
            spans,
            had_remote_region,
            checksum,
            delays,
            stage: Stage::Held,
            due: now() + delays.hold,
            has_finding: false,
        });
        if !was_held && !self.strict.held.contains(&qpn) {
            self.strict.held.push(qpn);
        }
        self.host.kernel.holds_requests.store(true, Relaxed);
    }

    /// The program is waiting, so the card starts on what it has held back.
    pub(super) fn release_held_sends(&mut self) {
        self.host.kernel.holds_requests.store(false, Relaxed);
        let now = now();
        for qpn in std::mem::take(&mut self.strict.held) {
            self.release_sends(qpn, now);
        }
    }

    /// Starts on what is held back of one QP.
    pub fn release_sends(&mut self, qpn: u32, now: u64) {
        let Some(sends) = self.sends(qpn) else { return };
        for send in sends.requests.iter_mut().rev().take_while(|send| send.stage == Stage::Held) {
            (send.stage, send.due) = (Stage::Scheduled, send.due.min(now + send.delays.start));
        }
        self.set_timer(qpn, now);
    }

    /// Has the device thread come back for a QP's next step, unless an earlier timer will bring it.
    fn set_timer(&mut self, qpn: u32, now: u64) {
        let Some(sends) = self.strict.sends.get_mut(&qpn) else { return };
        let Some(due) = sends.next_due().map(|due| due.max(now + 1)) else { return };
        if sends.timer <= now || due < sends.timer {
            sends.timer = due;
            if self.host.local.timers.add(due, qpn) && !matches!(self.strict.pace, Pace::Due(_)) {
                self.host.kernel.own_slot().wake();
            }
        }
    }

    /// See [`crate::device::Host::next_step`].
    pub fn next_step(&mut self, qpn: u32, wqe: &Wqe) -> Step {
        let (now, pace, is_retry) = (now(), self.strict.pace, self.fabric.qps[qpn].retries.due != 0);
        let Some(sends) = self.sends(qpn) else { return Step::Wait };
        if sends.requests.is_empty() {
            // A card that reads ahead has found it by its owner bit.
            self.hold_send(qpn, wqe.clone());
            return self.next_step(qpn, wqe);
        }
        let is_due = sends.next_due().is_some_and(|due| due <= now);
        if !(pace == Pace::CatchUp || is_due && matches!(pace, Pace::Due(1..))) {
            self.set_timer(qpn, now);
            return Step::Wait;
        }
        let first = &sends.requests[0];
        if first.stage == Stage::Executed {
            return Step::Complete;
        }
        sends.due_since = if is_retry { now } else { first.due.min(now) };
        if let Pace::Due(left) = &mut self.strict.pace {
            *left -= 1;
        }
        if let Some(mistake) = self.check_first(qpn, wqe) {
            self.report_send(qpn, 0, mistake);
        }
        Step::Execute
    }

    /// See [`crate::device::Host::delays_completion`].
    pub fn delay_completion(&mut self, qpn: u32) -> bool {
        let now = now();
        let Some(sends) = self.strict.sends.get_mut(&qpn).filter(|_| self.strict.pace != Pace::CatchUp)
        else {
            return false;
        };
        let Some(first) = sends.requests.front_mut() else { return false };
        (first.stage, first.due) = (Stage::Executed, now + first.delays.completion);
        let waits = sends.next_due().is_some_and(|due| due > now);
        if waits {
            self.set_timer(qpn, now);
        }
        waits
    }

    /// See [`FetchedSends::due_since`].
    pub(super) fn due_since(&self, qpn: u32) -> u64 {
        self.strict.sends.get(&qpn).map_or_else(now, |sends| sends.due_since)
    }

    /// Holds the first request of a queue, which is about to be carried out, against what was fetched.
    fn check_first(&mut self, qpn: u32, wqe: &Wqe) -> Option<Mistake> {
        let (me, since) = (self.host.me, self.due_since(qpn));
        let first = self.strict.sends.get(&qpn)?.requests.front()?;
        if (first.wqe.opcode, &first.wqe.bytes[DOORBELL_BYTES..])
            != (wqe.opcode, &wqe.bytes[DOORBELL_BYTES..])
        {
            return Some(Mistake::WqeChanged);
        }
        let (request, was_located, checksum) =
            (wqe.request.as_ref().ok()?, first.spans.is_some(), first.checksum);
        let Some(spans) = self.spans(qpn, request) else {
            let is_mistake = was_located && !has_lost_its_peer(&self.fabric.qps[qpn]);
            return is_mistake.then_some(Mistake::Memory(Side::Local, BadMemory::Deregistered));
        };
        for (sge, &span) in request.sges().zip(&spans) {
            if let Some(bad) = self.check_memory(me, sge.key, span, request.operation.has_response(), since) {
                return Some(Mistake::Memory(Side::Local, bad));
            }
        }
        let (before, writes) = checksum?;
        let has_changed = self.checksum(&spans)? != before;
        // A fenced send may be meant to carry what an earlier read has fetched.
        let by_card = |span: &Span| {
            self.fabric.processes[me.slot()].strict.dma_writes.may_have_hit(span.range(), writes)
        };
        (has_changed && !spans.iter().any(by_card)).then_some(Mistake::SourceChanged)
    }

    /// Checks the responder's memory for the first request of a queue.
    pub(super) fn check_remote(
        &mut self,
        qpn: u32,
        owner: ProcessId,
        rkey: u32,
        span: Option<Span>,
        writing: bool,
    ) {
        let had_region = || Some(self.strict.sends.get(&qpn)?.requests.front()?.had_remote_region);
        let bad = match span {
            Some(span) => self.check_memory(owner, rkey, span, writing, self.due_since(qpn)),
            None => (had_region() == Some(true) && self.fabric.key(rkey).is_none())
                .then_some(BadMemory::Deregistered),
        };
        if let Some(bad) = bad {
            self.report_send(qpn, 0, Mistake::Memory(Side::Remote, bad));
        }
    }

    /// Reports the requests that still need a region which is being deregistered.
    pub(super) fn check_sends_without(&mut self, lkey: u32) {
        let busy = self.strict.sends.iter().filter(|(_, sends)| !sends.is_idle());
        for qpn in busy.map(|(&qpn, _)| qpn).collect::<Vec<_>>() {
            let qp = &self.fabric.qps[qpn];
            let is_moving = qp.state == QpState::ReadyToSend && !has_lost_its_peer(qp);
            let Some(sends) = self.sends(qpn).filter(|_| is_moving) else { continue };
            let needs_it = |send: &FetchedSend| {
                send.stage != Stage::Executed
                    && send.spans.is_some()
                    && send.request().is_some_and(|request| request.sges().any(|sge| sge.key == lkey))
            };
            if let Some(position) = sends.requests.iter().position(needs_it) {
                self.report_send(qpn, position, Mistake::Memory(Side::Local, BadMemory::Deregistered));
            }
        }
    }

    /// Whether a card would have pinned all buffers of the first request of a queue.
    pub(super) fn has_pinned_buffers(&self, qpn: u32) -> bool {
        let first = self.strict.sends.get(&qpn).and_then(|sends| sends.requests.front()?.request());
        first.is_some_and(|request| request.sges().all(|sge| self.fabric.owner_of_pinned(sge.key).is_some()))
    }

    pub(super) fn report_send(&mut self, qpn: u32, position: usize, mistake: Mistake) {
        // A card that has been removed carries nothing out, so the program may free what its requests name.
        if !self.fabric.device(self.fabric.qps[qpn].device).present {
            return;
        }
        let send = self.strict.sends.get_mut(&qpn).and_then(|sends| sends.requests.get_mut(position));
        let Some(send) = send.filter(|send| !send.has_finding) else { return };
        send.has_finding = true;
        let request = describe_send(&send.wqe, send.posting.as_ref());
        let (device, posting) = (self.fabric.qps[qpn].device, send.posting.clone());
        self.report(Finding { device, queue: ("QP", qpn), mistake, request, posting });
    }
}
