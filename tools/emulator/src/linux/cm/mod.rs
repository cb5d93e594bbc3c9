//! `/dev/infiniband/rdma_cm`: what Linux's ucma.c, cma.c and cm.c do for librdmacm.
//!
//! Ids live in the fabric, so a message to a peer is a change to its record under the fabric's lock.
//! Events go to the owner's process, which queues them on its channel. Queue pairs are never touched
//! here: librdmacm moves them itself, with the attributes that it asks for.

mod address;
mod channel;
mod commands;
mod connection;
mod multicast;
mod route;

pub(super) use channel::{ChannelFile, Channels};

use super::host::ProcessHost;
use crate::fabric::cm::{CmEvent, CmEventType, Id, RdmaCmState};
use crate::fabric::network::NetdevId;
use crate::fabric::{ProcessId, State};

/// The connection manager, as one process runs it while it holds the fabric's lock.
pub(super) struct ConnectionManager<'a> {
    pub fabric: &'a mut State,
    pub host: &'a mut ProcessHost,
}

impl ConnectionManager<'_> {
    /// Closes the ids of a process that has died.
    pub fn release_process(&mut self, process: ProcessId) {
        for id in self.fabric.cm.ids.owned_by(process) {
            self.destroy_id(id);
        }
        self.fabric.cm.events.remove_all(process);
    }

    fn destroy_id(&mut self, id: u32) {
        self.notify_peer_of_destroy(id);
        self.release_port(id);
        self.fabric.cm.ids.remove(id);
    }

    /// Tells the ids of a bond if its MAC is no longer the one that they were bound with.
    pub fn bond_failed_over(&mut self, bond: NetdevId) {
        let mac = self.fabric.network[bond].mac;
        let stale = |id: &Id| id.bound_port().is_some() && id.route.netdev == bond && id.route.mac != mac;
        for id in self.fabric.cm.ids.select(stale) {
            self.queue_event(id, CmEvent::new(CmEventType::AddressChange));
        }
    }

    /// Tells the ids of a device that it is gone, and ends their connections.
    pub fn device_removed(&mut self, device: u8) {
        let affected = self.fabric.cm.ids.select(|id| id.bound_port().is_some_and(|place| place.0 == device));
        for &id in &affected {
            self.release_port(id);
            self.fabric.cm.ids[id].state = RdmaCmState::DeviceRemoval;
            self.queue_event(id, CmEvent::new(CmEventType::DeviceRemoval));
        }
        for id in affected {
            self.notify_peer_of_destroy(id);
            self.fabric.cm.ids[id].route.port = 0;
        }
    }
}
