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

use ferroce_kernel_abi::rdma_cm::{rdma_ucm_conn_param, rdma_ucm_ece};
use zerocopy::FromZeros;

pub use address::SocketAddress;
pub use channel::ChannelFile;
pub(crate) use channel::Channels;

use crate::Machine;
use crate::fabric::{ProcessId, Table};
use crate::network::NetdevId;
use channel::{Kind, Report};

/// How many ids a fabric holds.
const MAX_IDS: usize = 1 << 17;

/// `enum rdma_cm_state`. A route is found at once, so there is no state for its query.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
enum Stage {
    Idle = 0,
    Bound,
    Listening,
    Resolving,
    Resolved,
    Routed,
    Connecting,
    Disconnected,
    DeviceRemoved,
}

/// `enum ib_cm_state`, for connections and for datagram services alike.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
enum Exchange {
    /// Nothing was ever sent or received.
    None = 0,
    Idle,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
}

/// `enum ib_qp_type`.
mod qp_type {
    pub const ANY: u8 = 0;
    pub const RC: u8 = 2;
    pub const UD: u8 = 4;
    pub const XRC_SEND: u8 = 9;
    pub const XRC_RECEIVE: u8 = 10;
}

/// The port that an id is bound to, and the way from it to the peer.
#[derive(Clone, Copy, FromZeros)]
struct Route {
    netdev: NetdevId,
    /// The netdev's MAC at the time of binding.
    mac: [u8; 6],
    device: u8,
    /// Zero until the id has a device.
    port: u8,
    source_index: u8,
    source: [u8; 16],
    destination: [u8; 16],
    destination_lid: u16,
    /// As `enum ib_mtu`; zero until the route is resolved.
    mtu: u8,
    traffic_class: u8,
    packet_lifetime: u8,
    flow_label: u32,
}

/// What the two ends have agreed, as this end's queue pair needs it.
#[derive(Clone, Copy, FromZeros)]
struct Terms {
    remote_qp: u32,
    send_psn: u32,
    responder_resources: u8,
    initiator_depth: u8,
    retries: u8,
    rnr_retries: u8,
}

/// An `rdma_cm_id`.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Id {
    /// In its owner's process.
    channel: u32,
    /// The program's name for it. A request's id has none, and gets no events, until it is accepted.
    uid: u64,
    events_reported: u32,
    pub port_space: u16,
    qp_type: u8,
    stage: Stage,
    pub source: SocketAddress,
    pub destination: SocketAddress,
    holds_port: bool,
    reuse_address: bool,
    family_only: bool,
    family_only_chosen: bool,
    type_of_service: u8,
    ack_timeout: u8,
    ack_timeout_chosen: bool,
    /// How many more requests may wait unread.
    backlog: u32,
    route: Route,

    exchange: Exchange,
    peer: u32,
    receive_psn: u32,
    terms: Terms,
    /// The request or reply that was sent, kept for retransmission.
    offer: rdma_ucm_conn_param,
    ece: rdma_ucm_ece,
    /// The last message has reached the peer.
    delivered: bool,
    attempts: u8,
    /// How often its request has been delayed for a server that does not listen yet.
    delays: u8,
    /// When its timer runs out, on the clock of [`crate::now`], or 0.
    due: u64,
}

impl Id {
    fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    /// The device and port, once it has them.
    fn place(&self) -> Option<(u8, u8)> {
        (self.route.port != 0).then_some((self.route.device, self.route.port))
    }

    /// What it is doing, in a word, unless that is nothing yet or any more.
    pub fn activity(&self) -> Option<&'static str> {
        match (self.stage, self.exchange) {
            (Stage::Listening, _) => Some("listening"),
            (Stage::Connecting, Exchange::Established) => Some("connected"),
            (Stage::Connecting, Exchange::Idle) => None,
            (Stage::Connecting, _) => Some("connecting"),
            _ => None,
        }
    }
}

/// The connection manager's part of the fabric.
#[derive(FromZeros)]
pub struct Manager {
    /// Every id of every process.
    pub ids: Table<Id, MAX_IDS>,
    listeners: Table<u32, MAX_IDS>,
    /// Events on their way to their owners.
    reports: Table<Report, MAX_IDS>,
    /// For each port number, at least how many ids hold it in any port space. It spares most searches.
    holders: [u32; 1 << 16],
    last_ephemeral_port: u16,
}

impl Machine {
    /// Closes the ids of a process that has died.
    pub(crate) fn cm_release(&mut self, process: ProcessId) {
        for id in self.fabric.cm.ids.owned_by(process) {
            self.destroy_id(id);
        }
        self.fabric.cm.reports.remove_all(process);
    }

    fn destroy_id(&mut self, id: u32) {
        self.abandon(id);
        self.release_port(id);
        self.fabric.cm.ids.remove(id);
    }

    /// Tells the ids of a bond if its MAC is no longer the one that they were bound with.
    pub(crate) fn cm_bond_failed_over(&mut self, bond: NetdevId) {
        let mac = self.fabric.network[bond].mac;
        let stale = |id: &Id| id.place().is_some() && id.route.netdev == bond && id.route.mac != mac;
        for id in self.fabric.cm.ids.select(stale) {
            self.cm_report(id, Report::new(Kind::AddressChange));
        }
    }

    /// Tells the ids of a device that it is gone, and ends their connections.
    pub(crate) fn cm_device_removed(&mut self, device: u8) {
        let affected = self.fabric.cm.ids.select(|id| id.place().is_some_and(|place| place.0 == device));
        for &id in &affected {
            self.release_port(id);
            self.fabric.cm.ids[id].stage = Stage::DeviceRemoved;
            self.cm_report(id, Report::new(Kind::DeviceRemoval));
        }
        for id in affected {
            self.abandon(id);
            self.fabric.cm.ids[id].route.port = 0;
        }
    }
}
