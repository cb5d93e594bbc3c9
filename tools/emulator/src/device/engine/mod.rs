//! The transport: what a NIC does between a doorbell and a completion, for any model.
//!
//! There are no packets. The process that rang the doorbell checks both ends, copies the message and
//! writes both CQEs. Whoever sends therefore needs no help from the target. The fabric is locked for all but the copy of
//! a long read or a plain write. A strict [`Host`] decides when each request runs.

mod completion;
mod counters;
mod datagram;
mod doorbell;
mod keys;
mod null;
mod peek;
mod prefetch;
mod requester;
mod responder;

pub use doorbell::Posted;
pub use prefetch::Prefetched;

use super::Host;
use super::model::Model;
use crate::fabric::{Event, Interrupt, ProcessId, QpState, Subject};
use crate::report;

/// The cards of a fabric, as one process runs them.
pub struct Engine<'a, H: Host> {
    fabric: &'a mut H::Fabric,
    host: &'a mut H,
    me: ProcessId,
}

impl<'a, H: Host> Engine<'a, H> {
    /// The engine for the send queues and doorbells of the process `me`.
    ///
    /// # Safety
    /// Each ring and record that `fabric` names must be memory that its owner has given to the card, and each key must
    /// cover only memory that its owner lets the card use with that key's rights.
    #[inline(always)]
    pub unsafe fn new(fabric: &'a mut H::Fabric, host: &'a mut H, me: ProcessId) -> Self {
        Self { fabric, host, me }
    }

    fn interrupt(&mut self, process: ProcessId, interrupt: Interrupt) {
        self.host.interrupt(self.fabric, process, interrupt);
    }

    #[inline]
    fn await_copies(&mut self) {
        self.host.await_copies(self.fabric);
    }

    fn model(&self, device: u8) -> &'static dyn Model {
        self.fabric.device(device).model()
    }

    fn owns_qp(&self, qpn: u32) -> bool {
        self.fabric.qps.owner(qpn) == Some(self.me)
    }

    fn report_fault(&self, device: u8, queue: &str, number: u32, fault: impl std::fmt::Display) {
        report(format!("{}: {queue} {number:#x}: {fault}", self.fabric.device(device).name.as_str()));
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
            self.interrupt(holder, Interrupt::new(Subject::Qp, qpn, event));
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
            self.host.qp_failed(owner);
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
