//! What the card does when a doorbell may have been rung.

use super::Engine;
use crate::device::{Doorbells, Host};
use crate::fabric::{Event, Interrupt, Qp, QpState, Subject};

/// The queue that a doorbell may have been rung for, by its number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Posted {
    /// The send queue of a QP.
    Send(u32),
    /// The receive queue of a QP.
    Receive(u32),
    /// An SRQ.
    SharedReceive(u32),
    /// A CQ, to arm it.
    Arm(u32),
}

impl<H: Host> Engine<'_, H> {
    /// Reads the doorbell of one of this process's queues, and runs what it announces.
    #[inline]
    pub fn doorbell(&mut self, posted: Posted, doorbells: &dyn Doorbells) {
        match posted {
            Posted::Send(qpn) => {
                self.read_send_doorbell(qpn, doorbells);
                self.run_send_queue(qpn);
            }
            Posted::Receive(qpn) if self.owns_qp(qpn) => self.flush_if_automatic(qpn),
            Posted::SharedReceive(number) if self.fabric.srqs.owner(number) == Some(self.me) => {
                self.read_srq_doorbell(number, doorbells);
            }
            Posted::Arm(cqn) if self.fabric.cqs.owner(cqn) == Some(self.me) => {
                self.read_cq_doorbell(cqn, doorbells)
            }
            _ => {}
        }
    }

    /// Learns how far the send queue of one of this process's QPs is posted, and runs nothing.
    pub fn read_send_doorbell(&mut self, qpn: u32, doorbells: &dyn Doorbells) {
        let (true, Ok(memory)) = (self.owns_qp(qpn), self.host.memory(self.me)) else { return };
        let Qp { device, state, .. } = self.fabric.qps[qpn];
        // The provider clears the record only after the reset.
        if state == QpState::Reset && doorbells.is_unprompted() {
            return;
        }
        if let Err(fault) =
            self.model(device).send_doorbell(qpn, &mut self.fabric.qps[qpn], &memory, doorbells)
        {
            self.report_fault(device, "QP", qpn, format!("the send queue stalls: {fault}"));
        }
    }

    pub(super) fn read_srq_doorbell(&mut self, number: u32, doorbells: &dyn Doorbells) {
        let device = self.fabric.srqs[number].device;
        if let Err(fault) = self.model(device).srq_doorbell(number, &mut self.fabric.srqs[number], doorbells)
        {
            self.report_fault(device, "SRQ", number, format!("the receives go unseen: {fault}"));
        }
    }

    fn read_cq_doorbell(&mut self, cqn: u32, doorbells: &dyn Doorbells) {
        let (device, Ok(memory)) = (self.fabric.cqs[cqn].device, self.host.memory(self.me)) else { return };
        let events = self.fabric.cqs[cqn].events;
        if let Err(fault) = self.model(device).cq_doorbell(cqn, &mut self.fabric.cqs[cqn], &memory, doorbells)
        {
            self.report_fault(device, "CQ", cqn, format!("not armed: {fault}"));
        }
        if self.fabric.cqs[cqn].events != events {
            self.interrupt(self.me, Interrupt::new(Subject::Completion, cqn, Event::CqError));
        }
    }
}
