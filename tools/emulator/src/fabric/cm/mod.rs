//! The records of rdma_cm. They are shared, so that a message to a peer is a change to its record.

mod address;
mod event;

pub use address::SocketAddress;
pub(crate) use event::{CmEvent, CmEventType};
use ferroce_kernel_abi::rdma_cm::{rdma_ucm_conn_param, rdma_ucm_ece};
use zerocopy::FromZeros;

use super::Table;
use super::network::NetdevId;

/// How many ids a fabric holds.
const MAX_IDS: usize = 1 << 17;

/// `enum rdma_cm_state`. A route is found at once, so there is no state for its query.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
pub(crate) enum RdmaCmState {
    Idle = 0,
    AddrQuery = 1,
    AddrResolved = 2,
    RouteResolved = 4,
    Connect = 5,
    Disconnect = 6,
    AddrBound = 7,
    Listen = 8,
    DeviceRemoval = 9,
}

/// `enum ib_cm_state`, for connections and for datagram services alike.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
pub(crate) enum IbCmState {
    /// Nothing was ever sent or received.
    None = 0,
    Idle,
    ReqSent,
    ReqRcvd,
    RepSent,
    RepRcvd,
    Established,
    DreqSent,
    DreqRcvd,
    TimeWait,
}

/// `enum ib_qp_type`.
pub(crate) mod qp_type {
    pub const ANY: u8 = 0;
    pub const RC: u8 = 2;
    pub const UC: u8 = 3;
    pub const UD: u8 = 4;
    pub const XRC_SEND: u8 = 9;
    pub const XRC_RECEIVE: u8 = 10;
}

/// The port that an id is bound to, and its path to the peer.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Route {
    pub(crate) netdev: NetdevId,
    /// The netdev's MAC at the time of binding.
    pub(crate) mac: [u8; 6],
    pub(crate) device: u8,
    /// Zero until the id has a device.
    pub(crate) port: u8,
    pub(crate) source_index: u8,
    pub(crate) source: [u8; 16],
    pub(crate) destination: [u8; 16],
    pub(crate) destination_lid: u16,
    /// As `enum ib_mtu`; zero until the route is resolved.
    pub(crate) mtu: u8,
    pub(crate) traffic_class: u8,
    pub(crate) packet_lifetime: u8,
    pub(crate) flow_label: u32,
}

/// The values from the REQ and the REP that this end's QP is given.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct QpParams {
    pub(crate) remote_qp: u32,
    pub(crate) send_psn: u32,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
}

/// An `rdma_cm_id`.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Id {
    /// The number of its event channel, in its owner's process.
    pub(crate) channel: u32,
    /// The program's `uid`. The id of an incoming request has none, and gets no events, until it is accepted.
    pub(crate) uid: u64,
    pub(crate) events_reported: u32,
    pub port_space: u16,
    pub(crate) qp_type: u8,
    pub(crate) state: RdmaCmState,
    pub source: SocketAddress,
    pub destination: SocketAddress,
    pub(crate) holds_port: bool,
    pub(crate) reuse_address: bool,
    pub(crate) family_only: bool,
    pub(crate) family_only_chosen: bool,
    pub(crate) type_of_service: u8,
    pub(crate) ack_timeout: u8,
    pub(crate) ack_timeout_chosen: bool,
    /// How many more requests may wait unread.
    pub(crate) backlog: u32,
    pub(crate) route: Route,

    pub(crate) cm_state: IbCmState,
    pub(crate) peer: u32,
    pub(crate) receive_psn: u32,
    pub(crate) qp_params: QpParams,
    /// The REQ or REP that was sent, kept for retransmission.
    pub(crate) conn_param: rdma_ucm_conn_param,
    pub(crate) ece: rdma_ucm_ece,
    /// The last message has reached the peer.
    pub(crate) delivered: bool,
    pub(crate) attempts: u8,
    /// How often its request has been delayed for a server that does not listen yet.
    pub(crate) delays: u8,
    /// When its timer runs out, on the clock of [`crate::now`], or 0.
    pub(crate) due: u64,
}

impl Id {
    pub(crate) fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    /// The device and port, once it has them.
    pub(crate) fn bound_port(&self) -> Option<(u8, u8)> {
        (self.route.port != 0).then_some((self.route.device, self.route.port))
    }

    /// "listening", "connecting" or "connected", if it is one of those.
    pub fn activity(&self) -> Option<&'static str> {
        match (self.state, self.cm_state) {
            (RdmaCmState::Listen, _) => Some("listening"),
            (RdmaCmState::Connect, IbCmState::Established) => Some("connected"),
            (RdmaCmState::Connect, IbCmState::Idle) => None,
            (RdmaCmState::Connect, _) => Some("connecting"),
            _ => None,
        }
    }
}

/// The connection manager's part of the fabric.
#[derive(FromZeros)]
pub struct Manager {
    /// Every id of every process.
    pub ids: Table<Id, MAX_IDS>,
    pub(crate) listeners: Table<u32, MAX_IDS>,
    /// Events on their way to their owners.
    pub(crate) events: Table<CmEvent, MAX_IDS>,
    /// For each port number, an upper bound on the ids that hold it in any port space. A zero saves a search.
    pub(crate) holders: [u32; 1 << 16],
    pub(crate) last_ephemeral_port: u16,
}
