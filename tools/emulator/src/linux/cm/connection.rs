//! The exchange of requests, replies and disconnections (InfiniBand's CM protocol, as in core/cm.c).
//!
//! A message is lost while either link is down. Those that want an answer are sent again, on Linux's
//! timers, and end in its errors.

use ferroce_kernel_abi::rdma_cm::{rdma_ucm_conn_param, rdma_ucm_ece, rdma_ucm_ud_param};
use zerocopy::FromZeros;

use super::ConnectionManager;
use crate::fabric::cm::{CmEvent, CmEventType, IbCmState, Id, QpParams, RdmaCmState, Route, qp_type};
use crate::{Errno, Result, require};

/// `enum ib_cm_rej_reason`.
pub(super) mod reason {
    pub const TIMEOUT: u8 = 4;
    pub const INVALID_SERVICE: u8 = 8;
    pub const CONSUMER: u8 = 28;
    pub const VENDOR_OPTION: u8 = 35;
}

/// `enum ib_cm_sidr_status`.
const SERVICE_UNSUPPORTED: u8 = 1;
const SERVICE_REJECTED: u8 = 2;

/// The private data that each message has room for, less rdma_cm's own 36 bytes in a request.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECT_DATA: u8 = 148;
const SERVICE_REQUEST_DATA: u8 = 180;
const SERVICE_REPLY_DATA: u8 = 136;

/// `CMA_CM_RESPONSE_TIMEOUT`.
const RESPONSE_TIMEOUT: u8 = 20;
/// `CMA_CM_MRA_SETTING`: the longer wait that a receiver asks for with an MRA.
const ACKNOWLEDGED_TIMEOUT: u8 = 24;
/// `CMA_MAX_CM_RETRIES`.
const RETRIES: u8 = 15;
/// How often, and for how many nanoseconds, a request is delayed for a server that is about to listen.
const MOST_DELAYS: u8 = 50;
const DELAY: u64 = 10_000_000;
/// How often it is delayed on a strict fabric for a server that has not even bound the port.
const STRICT_DELAYS: u8 = 10;

/// A time in the protocol's logarithmic unit, rounded as `cm_convert_to_ms` does.
fn nanoseconds(exponent: u8) -> u64 {
    1_000_000 << exponent.saturating_sub(8)
}

/// The QP type of the passive side, given that of the active side.
pub(super) fn peer_qp_type(kind: u8) -> u8 {
    if kind == qp_type::XRC_SEND { qp_type::XRC_RECEIVE } else { kind }
}

/// The program's parameters, cut to the widths of a REQ's or REP's fields. `room` is that for private data.
fn conn_param(given: &rdma_ucm_conn_param, room: u8) -> Result<rdma_ucm_conn_param> {
    require(given.private_data_len <= room, Errno::INVAL)?;
    let mut conn_param = rdma_ucm_conn_param {
        qp_num: given.qp_num & 0xff_ffff,
        qkey: 0,
        private_data_len: room,
        srq: (given.srq != 0).into(),
        flow_control: given.flow_control & 1,
        retry_count: given.retry_count.min(7),
        rnr_retry_count: given.rnr_retry_count.min(7),
        valid: 0,
        ..*given
    };
    conn_param.private_data[given.private_data_len.into()..].fill(0);
    Ok(conn_param)
}

impl Id {
    /// Sets our QP's parameters from the peer's REQ or REP. Gives the `conn_param` of the program's event.
    fn take_peer_params(&mut self, peer: &Id) -> rdma_ucm_conn_param {
        let conn_param = &peer.conn_param;
        let (responder_resources, initiator_depth) =
            (conn_param.initiator_depth, conn_param.responder_resources);
        self.qp_params = QpParams {
            remote_qp: conn_param.qp_num,
            send_psn: peer.receive_psn,
            responder_resources,
            initiator_depth,
            retries: self.qp_params.retries,
            rnr_retries: conn_param.rnr_retry_count,
        };
        rdma_ucm_conn_param { responder_resources, initiator_depth, ..*conn_param }
    }

    /// Keeps the parameters of the REQ or REP that is about to be sent.
    fn set_conn_param(&mut self, conn_param: rdma_ucm_conn_param, ece: rdma_ucm_ece) {
        (self.qp_params.responder_resources, self.qp_params.initiator_depth) =
            (conn_param.responder_resources, conn_param.initiator_depth);
        (self.conn_param, self.ece) =
            (conn_param, rdma_ucm_ece { vendor_id: ece.vendor_id & 0xff_ffff, ..ece });
    }

    /// The private data of a SIDR REQ or REP, for the program's event.
    fn sidr_data(&self) -> rdma_ucm_ud_param {
        let rdma_ucm_conn_param { private_data, private_data_len, .. } = self.conn_param;
        rdma_ucm_ud_param { private_data, private_data_len, ..Default::default() }
    }
}

/// An id's starting PSN. Any value will do, as long as the two directions differ and a program cannot count on zero.
pub(super) fn first_psn() -> u32 {
    (crate::now().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32
}

impl ConnectionManager<'_> {
    fn id(&mut self, number: u32) -> &mut Id {
        &mut self.fabric.cm.ids[number]
    }

    fn set_cm_state(&mut self, number: u32, cm_state: IbCmState) {
        let id = self.id(number);
        (id.cm_state, id.due, id.attempts, id.delivered) = (cm_state, 0, 0, false);
        if cm_state == IbCmState::TimeWait {
            let wait = self.fabric.round_trip_timeout(&self.fabric.cm.ids[number].route);
            self.start_timer(number, nanoseconds(wait));
        }
    }

    /// Whether a message between this id and its peer's port would arrive now.
    fn link_is_up(&self, id: &Id) -> bool {
        let far = id.bound_port().and_then(|place| self.fabric.reach(place, id.destination.gid()));
        far.is_some() && self.fabric.port_behind(id.route.netdev) == id.bound_port()
    }

    /// The peer, if it still exists and a message would get to it.
    fn reachable_peer(&self, number: u32) -> Option<u32> {
        let id = &self.fabric.cm.ids[number];
        self.fabric
            .cm
            .ids
            .get(id.peer)
            .filter(|peer| peer.peer == number && self.link_is_up(id))
            .map(|_| id.peer)
    }

    /// Queues an event that a CM message causes. Linux drops those that come after a disconnection or a removal.
    fn queue_protocol_event(&mut self, number: u32, event: CmEvent) {
        if self.id(number).state == RdmaCmState::Connect {
            self.queue_event(number, event);
        }
    }

    pub(super) fn connect(
        &mut self,
        number: u32,
        given: &rdma_ucm_conn_param,
        ece: rdma_ucm_ece,
    ) -> Result<()> {
        let id = self.id(number);
        require(id.state == RdmaCmState::RouteResolved, Errno::INVAL)?;
        id.set_conn_param(
            conn_param(given, if id.is_datagram() { SERVICE_REQUEST_DATA } else { REQUEST_DATA })?,
            ece,
        );
        (id.state, id.qp_params.retries) = (RdmaCmState::Connect, id.conn_param.retry_count);
        self.set_cm_state(number, IbCmState::ReqSent);
        self.transmit(number);
        Ok(())
    }

    /// Sends, or sends again, the message whose answer the id is waiting for.
    fn transmit(&mut self, number: u32) {
        let Id { cm_state, delivered, delays, .. } = *self.id(number);
        if cm_state == IbCmState::ReqSent && !delivered && delays < MOST_DELAYS && self.is_early(number) {
            self.id(number).delays += 1;
            return self.start_timer(number, DELAY);
        }
        let delivered = delivered
            || match cm_state {
                IbCmState::ReqSent => self.deliver_request(number),
                IbCmState::RepSent => self.deliver_reply(number),
                _ => self.deliver_disconnection(number),
            };
        let id = self.id(number);
        if id.cm_state == cm_state {
            let acknowledged = delivered && cm_state != IbCmState::DreqSent && !id.is_datagram();
            (id.delivered, id.attempts) = (delivered, id.attempts + 1);
            self.start_timer(
                number,
                nanoseconds(if acknowledged { ACKNOWLEDGED_TIMEOUT } else { RESPONSE_TIMEOUT }),
            );
        }
    }

    /// Whether a request's port is bound, but not yet listened on. qperf tells its client the port in between,
    /// and counts on the time that a real request takes. A strict card's delays can hold perftest's server back from
    /// even binding.
    fn is_early(&self, number: u32) -> bool {
        let (ids, client) = (&self.fabric.cm.ids, &self.fabric.cm.ids[number]);
        let on_port =
            |id: &Id| id.port_space == client.port_space && id.source.port() == client.destination.port();
        let may_yet_bind = self.fabric.settings.strict && client.delays < STRICT_DELAYS;
        self.fabric.cm.listeners.iter().all(|(_, &listener)| !on_port(&ids[listener]))
            && (may_yet_bind || ids.iter().any(|(_, id)| id.state == RdmaCmState::AddrBound && on_port(id)))
    }

    fn deliver_request(&mut self, number: u32) -> bool {
        let (client, fabric) = (self.fabric.cm.ids[number], &*self.fabric);
        let netdev = fabric.network.owner(client.destination.gid()).filter(|_| self.link_is_up(&client));
        let arrival = netdev
            .and_then(|netdev| fabric.acquire_port(client.port_space, netdev, client.destination.gid()).ok());
        let Some(arrival) = arrival else { return false };
        let listener = match fabric.find_listener(&client, arrival.device) {
            Ok(listener) => listener,
            Err(port_is_served) => {
                let status = match (client.is_datagram(), port_is_served) {
                    (true, false) => SERVICE_UNSUPPORTED,
                    (true, true) => SERVICE_REJECTED,
                    (false, false) => reason::INVALID_SERVICE,
                    (false, true) => reason::CONSUMER,
                };
                self.receive_rejection(number, status, &[]);
                return true;
            }
        };
        let route = Route {
            destination: client.route.source,
            destination_lid: fabric.port_at((client.route.device, client.route.port)).lid,
            mtu: client.route.mtu,
            traffic_class: client.route.traffic_class,
            packet_lifetime: client.route.packet_lifetime,
            flow_label: client.route.flow_label,
            ..arrival
        };
        let mut server = Id {
            channel: fabric.cm.ids[listener].channel,
            port_space: client.port_space,
            qp_type: peer_qp_type(client.qp_type),
            state: RdmaCmState::Connect,
            source: client.destination,
            destination: client.source,
            route,
            cm_state: IbCmState::ReqRcvd,
            peer: number,
            receive_psn: first_psn(),
            qp_params: client.qp_params,
            ..Id::new_zeroed()
        };
        let (qp_params, event) =
            (server.take_peer_params(&client), CmEvent::new(CmEventType::ConnectRequest).ece(client.ece));
        let event =
            if client.is_datagram() { event.with(&client.sidr_data()) } else { event.with(&qp_params) };
        // Beyond the backlog Linux drops a request, and the sender's next attempt may find room.
        let cm = &mut self.fabric.cm;
        let owner = cm.ids.owner(listener).filter(|_| cm.ids[listener].backlog > 0);
        let Some(Ok(created)) = owner.map(|owner| cm.ids.insert(owner, server)) else { return false };
        (cm.ids[number].peer, cm.ids[listener].backlog) = (created, cm.ids[listener].backlog - 1);
        self.queue_event(listener, event.about(created));
        true
    }

    /// Accepts a REQ; or, without parameters, a REP.
    pub(super) fn accept(
        &mut self,
        number: u32,
        given: Option<&rdma_ucm_conn_param>,
        ece: rdma_ucm_ece,
    ) -> Result<()> {
        require(self.id(number).state == RdmaCmState::Connect, Errno::INVAL)?;
        let accepted = match given {
            _ if self.id(number).is_datagram() => {
                self.send_sidr_reply(number, given.unwrap_or(&Default::default()), ece)
            }
            Some(given) => self.reply(number, given, ece),
            None => self.send_rtu(number),
        };
        if accepted.is_err() {
            let _ = self.reject(number, reason::CONSUMER, &[]);
        }
        accepted
    }

    fn send_sidr_reply(&mut self, number: u32, given: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Result<()> {
        require(self.id(number).cm_state == IbCmState::ReqRcvd, Errno::INVAL)?;
        self.id(number).set_conn_param(conn_param(given, SERVICE_REPLY_DATA)?, ece);
        self.set_cm_state(number, IbCmState::Idle);
        if let Some(client) = self.peer_in(number, &[IbCmState::ReqSent]) {
            let server = *self.id(number);
            let ah_attr = self.fabric.address_vector(&self.fabric.cm.ids[client].route);
            let service = rdma_ucm_ud_param {
                qp_num: server.conn_param.qp_num,
                qkey: server.qkey(),
                ah_attr,
                ..server.sidr_data()
            };
            self.set_cm_state(client, IbCmState::Idle);
            self.queue_protocol_event(client, CmEvent::new(CmEventType::Established).with(&service));
        }
        Ok(())
    }

    /// The peer, if a message would get to it and find it in one of these states.
    fn peer_in(&self, number: u32, states: &[IbCmState]) -> Option<u32> {
        self.reachable_peer(number).filter(|&peer| states.contains(&self.fabric.cm.ids[peer].cm_state))
    }

    fn reply(&mut self, number: u32, given: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Result<()> {
        require(self.id(number).cm_state == IbCmState::ReqRcvd, Errno::INVAL)?;
        self.id(number)
            .set_conn_param(rdma_ucm_conn_param { retry_count: 0, ..conn_param(given, REPLY_DATA)? }, ece);
        self.set_cm_state(number, IbCmState::RepSent);
        self.transmit(number);
        Ok(())
    }

    fn deliver_reply(&mut self, number: u32) -> bool {
        let Some(client) = self.peer_in(number, &[IbCmState::ReqSent]) else { return false };
        let server = *self.id(number);
        let qp_params = self.id(client).take_peer_params(&server);
        self.set_cm_state(client, IbCmState::RepRcvd);
        self.queue_protocol_event(
            client,
            CmEvent::new(CmEventType::ConnectResponse).with(&qp_params).ece(server.ece),
        );
        true
    }

    /// Sends the RTU.
    fn send_rtu(&mut self, number: u32) -> Result<()> {
        require(self.id(number).cm_state == IbCmState::RepRcvd, Errno::INVAL)?;
        self.set_cm_state(number, IbCmState::Established);
        self.peer_in(number, &[IbCmState::RepSent]).map_or(Ok(()), |server| self.establish(server))
    }

    /// Establishes the passive side, on an RTU or on `rdma_notify`.
    pub(super) fn establish(&mut self, number: u32) -> Result<()> {
        require(self.id(number).cm_state != IbCmState::Established, Errno::ISCONN)?;
        require(self.id(number).cm_state == IbCmState::RepSent, Errno::INVAL)?;
        self.set_cm_state(number, IbCmState::Established);
        self.queue_protocol_event(number, CmEvent::new(CmEventType::Established));
        Ok(())
    }

    pub(super) fn reject(&mut self, number: u32, reason: u8, data: &[u8]) -> Result<()> {
        use IbCmState::*;
        let id = *self.id(number);
        let (status, room, allowed) = match id.is_datagram() {
            true => (SERVICE_REJECTED, SERVICE_REPLY_DATA, id.cm_state == ReqRcvd),
            false => (reason, REJECT_DATA, matches!(id.cm_state, ReqSent | ReqRcvd | RepSent | RepRcvd)),
        };
        require(allowed && data.len() <= room.into(), Errno::INVAL)?;
        self.set_cm_state(number, Idle);
        if let Some(peer) = self.peer_in(number, &[ReqSent, ReqRcvd, RepSent, RepRcvd, Established]) {
            self.receive_rejection(peer, status, data);
        }
        Ok(())
    }

    fn receive_rejection(&mut self, number: u32, status: u8, data: &[u8]) {
        let mut private_data = [0; 256];
        private_data[..data.len()].copy_from_slice(data);
        let event = if self.id(number).is_datagram() {
            let data = rdma_ucm_ud_param {
                private_data,
                private_data_len: SERVICE_REPLY_DATA,
                ..Default::default()
            };
            CmEvent::new(CmEventType::Unreachable).with(&data)
        } else {
            let data =
                rdma_ucm_conn_param { private_data, private_data_len: REJECT_DATA, ..Default::default() };
            CmEvent::new(CmEventType::Rejected).with(&data)
        };
        self.set_cm_state(number, IbCmState::Idle);
        self.queue_protocol_event(number, event.status(status.into()));
    }

    /// Sends a DREQ, or answers the peer's with a DREP. In any other state it does nothing.
    pub(super) fn disconnect(&mut self, number: u32) -> Result<()> {
        match self.id(number).cm_state {
            IbCmState::None => return Err(Errno::INVAL),
            IbCmState::Established => {
                self.set_cm_state(number, IbCmState::DreqSent);
                self.transmit(number);
            }
            IbCmState::DreqRcvd => {
                self.set_cm_state(number, IbCmState::TimeWait);
                if let Some(peer) = self.peer_in(number, &[IbCmState::DreqSent, IbCmState::DreqRcvd]) {
                    self.end(peer, IbCmState::TimeWait, CmEvent::new(CmEventType::Disconnected));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn deliver_disconnection(&mut self, number: u32) -> bool {
        use IbCmState::*;
        if let Some(peer) = self.peer_in(number, &[RepSent, Established, DreqSent]) {
            self.end(peer, DreqRcvd, CmEvent::new(CmEventType::Disconnected));
            return true;
        }
        // The peer's kernel answers for an id that it no longer has.
        let answered = self.link_is_up(&self.fabric.cm.ids[number]);
        if answered {
            self.end(number, TimeWait, CmEvent::new(CmEventType::Disconnected));
        }
        answered
    }

    /// Queues an id's DISCONNECTED event, unless it has had one.
    fn end(&mut self, number: u32, cm_state: IbCmState, event: CmEvent) {
        self.set_cm_state(number, cm_state);
        if self.id(number).state == RdmaCmState::Connect {
            self.id(number).state = RdmaCmState::Disconnect;
            self.queue_event(number, event);
        }
    }

    /// Tells the peer of an id that is being destroyed (`cm_destroy_id`).
    pub(super) fn notify_peer_of_destroy(&mut self, number: u32) {
        let Id { cm_state, qp_type: kind, .. } = *self.id(number);
        let _ = match cm_state {
            IbCmState::ReqSent => self.reject(number, reason::TIMEOUT, &[]),
            IbCmState::Established if kind == qp_type::XRC_RECEIVE => Ok(()),
            IbCmState::Established | IbCmState::DreqRcvd => self.disconnect(number),
            _ => self.reject(number, reason::CONSUMER, &[]),
        };
        let id = self.id(number);
        (id.cm_state, id.peer, id.due) = (IbCmState::Idle, 0, 0);
    }

    /// An id's timer has run out.
    pub(super) fn expire(&mut self, number: u32) {
        let Id { state, cm_state, attempts, .. } = *self.id(number);
        self.id(number).due = 0;
        let timed_out = |kind| CmEvent::new(kind).failed(Errno::TIMEDOUT);
        match cm_state {
            IbCmState::None => {
                self.id(number).state = RdmaCmState::AddrBound;
                self.queue_event(number, timed_out(CmEventType::AddressError));
            }
            IbCmState::TimeWait => {
                self.set_cm_state(number, IbCmState::Idle);
                if state == RdmaCmState::Disconnect {
                    self.queue_event(number, CmEvent::new(CmEventType::TimeWaitExit));
                }
            }
            _ if attempts <= RETRIES => self.transmit(number),
            IbCmState::DreqSent => {
                self.end(number, IbCmState::TimeWait, timed_out(CmEventType::Disconnected))
            }
            _ => {
                self.set_cm_state(number, IbCmState::Idle);
                self.queue_protocol_event(number, timed_out(CmEventType::Unreachable));
            }
        }
    }
}
