//! Reads a peer's posted receives several at a time, as a NIC does. It saves a system call a message.

use super::Engine;
use crate::device::model::ReceiveQueue;
use crate::device::{DmaRead, Host, Receive, Span};
use crate::{Errno, Result};

const PREFETCH_BYTES: u64 = 1024;

/// Receives of the QP that this process last sent to. A posted receive cannot change until it completes.
pub struct Prefetched {
    /// The QP, when it started, and its cursor, as they are while nobody else has used its queue.
    valid_for: (u32, u64, u32),
    snapshot: Snapshot,
}

/// A doorbell record, and a stretch of its ring that was read after it. Any other address gives EFAULT.
struct Snapshot {
    parts: [(u64, Vec<u8>); 2],
}

impl Snapshot {
    fn take(memory: &dyn DmaRead, record: Span, ring: Span) -> Result<Self> {
        let mut parts = [record, ring].map(|span| (span.address, vec![0; span.length]));
        memory.read_in_order(&mut parts.each_mut().map(|(address, bytes)| (*address, &mut bytes[..])))?;
        Ok(Self { parts })
    }
}

impl DmaRead for Snapshot {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let mut parts = self.parts.iter();
        let found = parts
            .find_map(|(start, part)| part.get(address.checked_sub(*start)? as usize..)?.get(..bytes.len()));
        bytes.copy_from_slice(found.ok_or(Errno::FAULT)?);
        Ok(())
    }
}

impl<H: Host> Engine<'_, H> {
    /// The next receive of another process's QP, if that has its own queue with a doorbell record.
    pub(super) fn prefetched_receive(&mut self, qpn: u32) -> Option<(Receive, H::Memory)> {
        if self.owns_qp(qpn) || self.fabric.qps[qpn].receive.ring.entries == 0 {
            return None;
        }
        let memory = self.memory_of_qp(qpn).ok()?;
        let qp = &self.fabric.qps[qpn];
        let (model, queue) = (self.model(qp.device), &qp.receive);
        let read = |snapshot: Snapshot| {
            let receive = model.next_receive(ReceiveQueue::Own(qp), &snapshot).ok()??;
            Some((receive, snapshot))
        };
        let known = self
            .host
            .prefetched()?
            .take()
            .filter(|known| known.valid_for == (qpn, qp.started, queue.cursor.consumer));
        let (receive, snapshot) = known.and_then(|known| read(known.snapshot)).or_else(|| {
            let address = queue.ring.entry(queue.cursor.consumer);
            let length = (queue.ring.address + queue.ring.bytes() - address).min(PREFETCH_BYTES) as usize;
            let record = Some(Span { address: queue.record, length: 4 }).filter(|_| queue.record != 0)?;
            read(Snapshot::take(&memory, record, Span { address, length }).ok()?)
        })?;
        *self.host.prefetched()? =
            Some(Prefetched { valid_for: (qpn, qp.started, receive.next.consumer), snapshot });
        Some((receive, memory))
    }
}
