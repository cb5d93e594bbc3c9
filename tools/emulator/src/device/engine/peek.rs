//! Reads posted WQEs that are not yet at the head of their queue.

use super::Engine;
use crate::device::model::ReceiveQueue;
use crate::device::{Host, Receive, Wqe};
use crate::fabric::{Cursor, Qp, Srq};

impl<H: Host> Engine<'_, H> {
    /// The WQE at `cursor` in the send queue of one of this process's QPs, if one is posted there.
    pub fn peek_send(&mut self, qpn: u32, cursor: Cursor) -> Option<Wqe> {
        let mut qp = *self.fabric.qps.get(qpn).filter(|qp| qp.send.ring.entries > 0 && self.owns_qp(qpn))?;
        qp.send.cursor = cursor;
        self.model(qp.device).next_send(qpn, &qp, &self.host.memory(self.me).ok()?)
    }

    /// The WQE at `cursor` in the receive queue of one of this process's QPs, if one is posted there.
    pub fn peek_receive(&mut self, qpn: u32, cursor: Cursor) -> Option<Receive> {
        let mut qp: Qp =
            *self.fabric.qps.get(qpn).filter(|qp| qp.receive.ring.entries > 0 && self.owns_qp(qpn))?;
        qp.receive.cursor = cursor;
        self.model(qp.device).next_receive(ReceiveQueue::Own(&qp), &self.host.memory(self.me).ok()?).ok()?
    }

    /// The WQE at `cursor` in one of this process's SRQs, if one is posted there.
    pub fn peek_shared_receive(&mut self, number: u32, cursor: Cursor) -> Option<Receive> {
        let mut srq: Srq =
            *self.fabric.srqs.get(number).filter(|_| self.fabric.srqs.owner(number) == Some(self.me))?;
        srq.queue.cursor = cursor;
        self.model(srq.device)
            .next_receive(ReceiveQueue::Shared(&srq), &self.host.memory(self.me).ok()?)
            .ok()?
    }
}
