//! The transport: what a NIC does between a doorbell and a completion, for any model.
//!
//! There are no packets. The process that rang the doorbell checks both ends, copies the message and
//! writes both CQEs. Whoever sends therefore needs no help from the target. The fabric is locked for all but the copy of
//! a long read or a plain write.

mod completion;
mod datagram;
mod keys;
mod null;
mod prefetch;
mod requester;
mod responder;
mod work;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

pub(crate) use completion::Delivery;
pub(crate) use prefetch::Prefetched;
pub use work::*;

use crate::fabric::{Event, Notice, ProcessId, QpState, Subject};
use crate::model::Model;
use crate::trace::{self, report};
use crate::{Kernel, Machine, Result};

/// What a call into the provider may have rung a doorbell for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Posted {
    /// Sends on the QP with this number.
    Send(u32),
    /// Receives on the QP with this number.
    Receive(u32),
    /// Receives on the SRQ with this `user_handle`.
    SharedReceive(u64),
    /// The arming of the CQ with this `user_handle`.
    Arm(u64),
}

/// Calls into the provider that have begun, above those that have not ended.
static CALLS: AtomicU64 = AtomicU64::new(0);
static EVER_OVERLAPPED: AtomicBool = AtomicBool::new(false);
const ONE_CALL: u64 = 1 << 32 | 1;

/// Spans one call into the provider, and tells whether another thread was in one at the same time.
///
/// A real NIC sees every store to a register. We look afterwards, and see the last. So when calls
/// overlap, a doorbell that is not there gets the benefit of the doubt. Otherwise it is missing.
pub struct Overlap {
    before: Option<u64>,
    /// Stands in for a doorbell that was overwritten and that no record repeats: how many receives the call
    /// gave an SRQ, or whether it armed a CQ for solicited completions only.
    pub argument: u32,
}

impl Overlap {
    /// For looking at queues with no regard to doorbells.
    pub const ASSUMED: Self = Self { before: None, argument: 0 };

    /// Call this just before the provider.
    pub fn begin() -> Self {
        Self { before: Some(CALLS.fetch_add(ONE_CALL, SeqCst)), argument: 0 }
    }

    /// Whether this is [`Self::ASSUMED`], so that there may have been no call at all.
    pub fn is_assumed(&self) -> bool {
        self.before.is_none()
    }

    /// Whether another call has overlapped this one so far. Ask after reading the registers.
    pub fn happened(&self) -> bool {
        let Some(before) = self.before else { return true };
        let happened = before as u32 != 0 || CALLS.load(SeqCst) != before.wrapping_add(ONE_CALL);
        if happened {
            EVER_OVERLAPPED.store(true, Relaxed);
        }
        happened
    }

    /// Whether registers may still hold parts of doorbells from calls that overlapped earlier.
    pub fn ever_happened(&self) -> bool {
        self.happened() || EVER_OVERLAPPED.load(Relaxed)
    }
}

impl Drop for Overlap {
    fn drop(&mut self) {
        if self.before.is_some() {
            CALLS.fetch_sub(1, SeqCst);
        }
    }
}

/// The CPU that we run on, plus one.
fn this_cpu() -> u32 {
    rustix::thread::sched_getcpu() as u32 + 1
}

impl Kernel {
    /// Runs the device after a call into the provider.
    pub fn notice(&'static self, posted: Posted, overlap: &Overlap) {
        trace::tell(|observer| observer.returned(posted));
        if matches!(posted, Posted::Receive(_) | Posted::SharedReceive(_))
            && !self.receive_doorbells.load(Relaxed)
        {
            // Either we see that the QP has failed, or whoever fails it sees our receive.
            fence(SeqCst);
            if !self.shared.seat(self.seat.load(Relaxed)).has_failed_qp.load(SeqCst) {
                return;
            }
        }
        let Ok(mut machine) = self.lock_beside_copies() else { return };
        machine.notice(posted, overlap);
        let seat = machine.me.seat();
        // A peer that wrote from this CPU may be spinning on its memory for our answer, as `ib_write_lat`
        // does. It cannot see the answer while we run, and we may be about to spin too.
        let written_from = &mut machine.fabric.processes[seat].written_from;
        if matches!(posted, Posted::Send(_)) && *written_from == this_cpu() {
            *written_from = 0;
            drop(machine);
            rustix::thread::sched_yield();
        }
    }

    /// Lets a device that [reads ahead](crate::fabric::Settings::read_ahead) do so.
    #[inline]
    pub fn read_ahead(&'static self) {
        if self.reads_ahead.load(Relaxed) {
            let _ = self.run_sends();
        }
    }

    fn run_sends(&'static self) -> Result<()> {
        let mut machine = self.lock()?;
        for qpn in machine.fabric.qps.owned_by(machine.me) {
            machine.notice(Posted::Send(qpn), &Overlap::ASSUMED);
        }
        Ok(())
    }

    /// Runs every queue of this process as if all its doorbells had been rung.
    pub fn run_all(&'static self) -> Result<()> {
        let mut machine = self.lock()?;
        for cqn in machine.fabric.cqs.owned_by(machine.me) {
            machine.notice_arming(cqn, &Overlap::ASSUMED);
        }
        for number in machine.fabric.srqs.owned_by(machine.me) {
            machine.notice_receive_doorbell(Posted::SharedReceive(0), number, &Overlap::ASSUMED);
        }
        for qpn in machine.fabric.qps.owned_by(machine.me) {
            machine.notice(Posted::Receive(qpn), &Overlap::ASSUMED);
            machine.notice(Posted::Send(qpn), &Overlap::ASSUMED);
        }
        Ok(())
    }
}

impl Machine {
    fn model(&self, device: u8) -> &'static dyn Model {
        self.fabric.device(device).model()
    }

    fn owns_qp(&self, qpn: u32) -> bool {
        self.fabric.qps.owner(qpn) == Some(self.me)
    }

    fn complain(&self, device: u8, queue: &str, number: u32, fault: impl std::fmt::Display) {
        report(format!("{}: {queue} {number:#x}: {fault}", self.fabric.device(device).name.as_str()));
    }

    fn notice(&mut self, posted: Posted, overlap: &Overlap) {
        match posted {
            Posted::Send(qpn) if self.owns_qp(qpn) => {
                self.notice_send_doorbell(qpn, overlap);
                self.run_send_queue(qpn);
            }
            Posted::Receive(qpn) if self.owns_qp(qpn) => {
                let model = self.model(self.fabric.qps[qpn].device);
                self.notice_receive_doorbell(posted, qpn, overlap);
                if model.identity().flushes_by_itself {
                    self.flush(qpn);
                }
            }
            Posted::SharedReceive(user_handle) => {
                if let Some(number) = self.local.listeners.number(Subject::Srq, user_handle) {
                    self.notice_receive_doorbell(posted, number, overlap);
                }
            }
            Posted::Arm(user_handle) => {
                if let Some(cqn) = self.local.listeners.number(Subject::Cq, user_handle) {
                    self.notice_arming(cqn, overlap);
                }
            }
            Posted::Send(_) | Posted::Receive(_) => {}
        }
    }

    fn notice_send_doorbell(&mut self, qpn: u32, overlap: &Overlap) {
        let (device, Ok(memory)) = (self.fabric.qps[qpn].device, self.memory(self.me)) else { return };
        if let Err(fault) = self.model(device).send_doorbell(qpn, &mut self.fabric.qps[qpn], &memory, overlap)
        {
            self.complain(device, "QP", qpn, format!("the send queue stalls: {fault}"));
        }
    }

    /// `number` is that of the QP or the SRQ.
    fn notice_receive_doorbell(&mut self, posted: Posted, number: u32, overlap: &Overlap) {
        let (device, queue) = match posted {
            Posted::SharedReceive(_) => (self.fabric.srqs[number].device, "SRQ"),
            _ => (self.fabric.qps[number].device, "QP"),
        };
        if let Err(fault) = self.model(device).receive_doorbell(&mut self.fabric, posted, number, overlap) {
            self.complain(device, queue, number, format!("the receives go unseen: {fault}"));
        }
    }

    fn notice_arming(&mut self, cqn: u32, overlap: &Overlap) {
        let (device, Ok(memory)) = (self.fabric.cqs[cqn].device, self.memory(self.me)) else { return };
        let events = self.fabric.cqs[cqn].events;
        if let Err(fault) = self.model(device).cq_doorbell(cqn, &mut self.fabric.cqs[cqn], &memory, overlap) {
            self.complain(device, "CQ", cqn, format!("not armed: {fault}"));
        }
        if self.fabric.cqs[cqn].events != events {
            self.notify(self.me, Notice::new(Subject::Completion, cqn, Event::CqError));
        }
    }

    /// Gives an asynchronous event of a QP to every process that holds it.
    pub fn raise(&mut self, qpn: u32, event: Event) {
        let mut holders = Vec::from_iter(self.fabric.qps.owner(qpn));
        if holders == [ProcessId::FABRIC] {
            holders.clear();
            for share in self.fabric.shares.select(|share| share.is_qp && share.number == qpn) {
                holders.extend(self.fabric.shares.owner(share).filter(|holder| !holders.contains(holder)));
            }
        }
        for holder in holders {
            self.notify(holder, Notice::new(Subject::Qp, qpn, event));
        }
    }

    /// Moves a QP to a state on the kernel's command.
    pub fn change_state(&mut self, qpn: u32, state: QpState) {
        self.set_state(qpn, state);
        self.flush(qpn);
        self.run_send_queue(qpn);
    }

    fn set_state(&mut self, qpn: u32, state: QpState) {
        self.await_copies();
        let before = std::mem::replace(&mut self.fabric.qps[qpn].state, state);
        if state != QpState::Error || before == state {
            return;
        }
        if let Some(owner) = self.fabric.qps.owner(qpn).filter(|&owner| owner != ProcessId::FABRIC) {
            self.kernel.shared.seat(owner.seat()).has_failed_qp.store(true, SeqCst);
            fence(SeqCst);
        }
        if self.fabric.qps[qpn].srq != 0 {
            self.raise(qpn, Event::LastWqeReached);
        }
    }

    /// Moves a QP to the error state on the device's own account, as a fault or a lost link does.
    pub fn fail(&mut self, qpn: u32, event: Option<Event>) {
        if let Some(event) = event {
            self.raise(qpn, event);
        }
        self.set_state(qpn, QpState::Error);
        // Where the NIC does not flush, its driver does so on the interrupt that brings an event.
        if event.is_some() || self.model(self.fabric.qps[qpn].device).identity().flushes_by_itself {
            self.flush(qpn);
        }
    }
}
