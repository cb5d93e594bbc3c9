//! Reads a peer's posted receives several at a time, as a NIC does. It saves a system call a message.

use super::Receive;
use crate::Machine;
use crate::memory::{Memory, Snapshot, Span};
use crate::model::ReceiveQueue;

const PREFETCH_BYTES: u64 = 1024;

/// Receives of the QP that this process last sent to. A posted receive cannot change until it completes.
pub(crate) struct Prefetched {
    /// The QP, when it started, and its cursor, as they are while nobody else has used its queue.
    valid_for: (u32, u64, u32),
    snapshot: Snapshot,
}

impl Machine {
    /// The next receive of another process's QP, if that has its own queue with a doorbell record.
    pub(super) fn prefetched_receive(&mut self, qpn: u32) -> Option<(Receive, Memory)> {
        if self.owns_qp(qpn) || self.fabric.qps[qpn].receive.ring.entries == 0 {
            return None;
        }
        let memory = self.memory_of_qp(qpn).ok()?;
        let qp = &self.fabric.qps[qpn];
        let (model, queue) = (self.model(qp.device), &qp.receive);
        let read = |snapshot: Snapshot| {
            let receive =
                snapshot.with(|memory| model.next_receive(ReceiveQueue::Own(qp), memory)).ok()??;
            Some((receive, snapshot))
        };
        let known = self
            .local
            .prefetched
            .take()
            .filter(|known| known.valid_for == (qpn, qp.started, queue.cursor.taken));
        let (receive, snapshot) = known.and_then(|known| read(known.snapshot)).or_else(|| {
            let address = queue.ring.entry(queue.cursor.taken);
            let length = (queue.ring.address + queue.ring.bytes() - address).min(PREFETCH_BYTES) as usize;
            let record = Some(Span { address: queue.record, length: 4 }).filter(|_| queue.record != 0)?;
            read(Snapshot::take(memory, record, Span { address, length }).ok()?)
        })?;
        self.local.prefetched =
            Some(Prefetched { valid_for: (qpn, qp.started, receive.next.taken), snapshot });
        Some((receive, memory))
    }
}
