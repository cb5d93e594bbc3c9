//! Reads posted WQEs that are not yet at the head of their queue.

use super::Engine;
use crate::device::model::ReceiveQueue;
use crate::device::{Host, Receive, Wqe};
use crate::fabric::{Cursor, Qp, Srq};

impl<H: Host> Engine<'_, H> {
    /// How many sends and receives are posted to a QP of any process, counting the receives of its SRQ.
    pub fn count_posted(&mut self, qpn: u32) -> (usize, usize) {
        let (mut qp, memory) = (self.fabric.qps[qpn], self.memory_of_qp(qpn));
        let (model, entries, srq) = (self.model(qp.device), qp.send.ring.entries, qp.srq);
        let sends = std::iter::from_fn(|| {
            qp.send.cursor = model.next_send(qpn, &qp, memory.as_ref().ok()?)?.next;
            Some(())
        });
        let sends = sends.take(entries as usize).count();
        let receive = self.next_receive(qpn, srq).ok().and_then(|(receive, _)| receive);
        (sends, receive.map_or(0, |receive| receive.remaining as usize + 1))
    }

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
