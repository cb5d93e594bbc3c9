//! Gives a peer the time to flush that tearing down a QP on a card would.
//!
//! A program learns that its unsignaled requests have completed by posting a signaled one. MPICH has each rank do that
//! and then destroy its QPs, with no barrier in between. A card's teardown outlasts the other ranks' flushes. Ours takes
//! microseconds, so a rank that has to wait for a CPU would flush to a QP that is gone, and retry for seconds.

use super::Machine;
use crate::fabric::{QpState, Transport};
use crate::{Errno, Result};

/// The longest that one teardown waits.
const GRACE_NANOSECONDS: u64 = 100_000_000;
/// After waiting in vain, a process does not wait again for this long. It may have thousands of QPs.
const QUIET_NANOSECONDS: u64 = 10_000_000_000;

impl Machine {
    /// Call this before a command makes a QP stop answering. ERESTART asks for the command to be repeated after a pause.
    pub(super) fn let_peer_flush(&mut self, qpn: u32) -> Result<()> {
        let (now, slot) = (crate::now(), self.me.slot());
        let since = std::mem::take(&mut self.fabric.processes[slot].tearing_down_since);
        if now < self.host.local.no_grace_until || !self.peer_may_flush(qpn) {
            return Ok(());
        }
        if since != 0 && now - since > GRACE_NANOSECONDS {
            self.host.local.no_grace_until = now + QUIET_NANOSECONDS;
            return Ok(());
        }
        self.fabric.processes[slot].tearing_down_since = if since == 0 { now } else { since };
        Err(Errno::RESTART)
    }

    fn peer_may_flush(&self, qpn: u32) -> bool {
        let (fabric, qp) = (&*self.fabric, &self.fabric.qps[qpn]);
        let peer_qpn = qp.attributes.dest_qp_num;
        let Some((peer, owner)) = fabric.qps.get(peer_qpn).zip(fabric.qps.owner(peer_qpn)) else {
            return false;
        };
        // A strict card may still hold what a real one would have delivered by now.
        let is_held = fabric.settings.strict
            && peer.send.producer != peer.send.cursor.consumer
            && peer.retries.due == 0;
        [qp, peer].iter().all(|end| end.transport == Transport::Rc && end.state == QpState::ReadyToSend)
            && peer.attributes.dest_qp_num == qpn
            && (peer.send.last_was_unsignaled || is_held)
            && owner != self.me
            && fabric.processes[owner.slot()].tearing_down_since == 0
            && self.host.kernel.shared.is_alive(owner)
            // rdma_cm tells the peer of a disconnection.
            && !fabric.cm.ids.iter().any(|(_, id)| id.conn_param.qp_num == qpn)
    }
}
