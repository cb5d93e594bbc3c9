//! The exchange of requests, replies and disconnections (InfiniBand's CM protocol, as in core/cm.c).
//!
//! A message is lost while either link is down. Those that want an answer are sent again, on Linux's
//! timers, and end in its errors.

use ferroce_kernel_abi::rdma_cm::{rdma_ucm_conn_param, rdma_ucm_ece, rdma_ucm_ud_param};
use zerocopy::FromZeros;

use super::ConnectionManager;
use crate::fabric::cm::{Exchange, Id, Kind, Report, Route, Stage, Terms, qp_type};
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

/// `CMA_CM_RESPONSE_TIMEOUT`; and `CMA_CM_MRA_SETTING`, the longer wait that a receiver asks for.
const RESPONSE_TIMEOUT: u8 = 20;
const ACKNOWLEDGED_TIMEOUT: u8 = 24;
/// `CMA_MAX_CM_RETRIES`.
const RETRIES: u8 = 15;
/// How often, and for how many nanoseconds, a request is delayed for a server that is about to listen.
const MOST_DELAYS: u8 = 50;
const DELAY: u64 = 10_000_000;

/// A time in the protocol's logarithmic unit, rounded as `cm_convert_to_ms` does.
fn nanoseconds(exponent: u8) -> u64 {
    1_000_000 << exponent.saturating_sub(8)
}

/// The type of queue pair that answers one of this type.
pub(super) fn counterpart(kind: u8) -> u8 {
    if kind == qp_type::XRC_SEND { qp_type::XRC_RECEIVE } else { kind }
}

/// What a message keeps of the program's parameters.
fn offer(given: &rdma_ucm_conn_param, room: u8) -> Result<rdma_ucm_conn_param> {
    require(given.private_data_len <= room, Errno::INVAL)?;
    let mut offer = rdma_ucm_conn_param {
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
    offer.private_data[given.private_data_len.into()..].fill(0);
    Ok(offer)
}

impl Id {
    /// Takes on what the peer's request or reply says, and gives it as the program sees it.
    fn agree(&mut self, peer: &Id) -> rdma_ucm_conn_param {
        let offer = &peer.offer;
        let (responder_resources, initiator_depth) = (offer.initiator_depth, offer.responder_resources);
        self.terms = Terms {
            remote_qp: offer.qp_num,
            send_psn: peer.receive_psn,
            responder_resources,
            initiator_depth,
            retries: self.terms.retries,
            rnr_retries: offer.rnr_retry_count,
        };
        rdma_ucm_conn_param { responder_resources, initiator_depth, ..*offer }
    }

    /// Notes the request or reply that is about to be sent.
    fn propose(&mut self, offer: rdma_ucm_conn_param, ece: rdma_ucm_ece) {
        (self.terms.responder_resources, self.terms.initiator_depth) =
            (offer.responder_resources, offer.initiator_depth);
        (self.offer, self.ece) = (offer, rdma_ucm_ece { vendor_id: ece.vendor_id & 0xff_ffff, ..ece });
    }

    /// The private data of a datagram service's request or reply, as the program sees it.
    fn service_data(&self) -> rdma_ucm_ud_param {
        let rdma_ucm_conn_param { private_data, private_data_len, .. } = self.offer;
        rdma_ucm_ud_param { private_data, private_data_len, ..Default::default() }
    }
}

/// Any value will do, as long as the two directions differ and a program cannot count on zero.
pub(super) fn first_psn() -> u32 {
    (crate::now().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32
}

impl ConnectionManager<'_> {
    fn id(&mut self, number: u32) -> &mut Id {
        &mut self.fabric.cm.ids[number]
    }

    fn pass_to(&mut self, number: u32, exchange: Exchange) {
        let id = self.id(number);
        (id.exchange, id.due, id.attempts, id.delivered) = (exchange, 0, 0, false);
        if exchange == Exchange::TimeWait {
            let wait = self.fabric.round_trip_timeout(&self.fabric.cm.ids[number].route);
            self.start_timer(number, nanoseconds(wait));
        }
    }

    /// Whether a message between this id and its peer's port would arrive now.
    fn link_is_up(&self, id: &Id) -> bool {
        let far = id.place().and_then(|place| self.fabric.reach(place, id.destination.gid()));
        far.is_some() && self.fabric.port_behind(id.route.netdev) == id.place()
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

    /// An event of the protocol. Linux drops those that come after a disconnection or a removal.
    fn tell(&mut self, number: u32, report: Report) {
        if self.id(number).stage == Stage::Connecting {
            self.queue_event(number, report);
        }
    }

    pub(super) fn connect(
        &mut self,
        number: u32,
        given: &rdma_ucm_conn_param,
        ece: rdma_ucm_ece,
    ) -> Result<()> {
        let id = self.id(number);
        require(id.stage == Stage::Routed, Errno::INVAL)?;
        id.propose(offer(given, if id.is_datagram() { SERVICE_REQUEST_DATA } else { REQUEST_DATA })?, ece);
        (id.stage, id.terms.retries) = (Stage::Connecting, id.offer.retry_count);
        self.pass_to(number, Exchange::RequestSent);
        self.transmit(number);
        Ok(())
    }

    /// Sends, or sends again, the message whose answer the id is waiting for.
    fn transmit(&mut self, number: u32) {
        let Id { exchange, delivered, delays, .. } = *self.id(number);
        if exchange == Exchange::RequestSent && !delivered && delays < MOST_DELAYS && self.is_early(number) {
            self.id(number).delays += 1;
            return self.start_timer(number, DELAY);
        }
        let delivered = delivered
            || match exchange {
                Exchange::RequestSent => self.deliver_request(number),
                Exchange::ReplySent => self.deliver_reply(number),
                _ => self.deliver_disconnection(number),
            };
        let id = self.id(number);
        if id.exchange == exchange {
            let acknowledged = delivered && exchange != Exchange::DisconnectSent && !id.is_datagram();
            (id.delivered, id.attempts) = (delivered, id.attempts + 1);
            self.start_timer(
                number,
                nanoseconds(if acknowledged { ACKNOWLEDGED_TIMEOUT } else { RESPONSE_TIMEOUT }),
            );
        }
    }

    /// Whether a request's port is bound, but not yet listened on. qperf tells its client the port in between,
    /// and counts on the time that a real request takes.
    fn is_early(&self, number: u32) -> bool {
        let (ids, client) = (&self.fabric.cm.ids, &self.fabric.cm.ids[number]);
        let on_port =
            |id: &Id| id.port_space == client.port_space && id.source.port() == client.destination.port();
        self.fabric.cm.listeners.iter().all(|(_, &listener)| !on_port(&ids[listener]))
            && ids.iter().any(|(_, id)| id.stage == Stage::Bound && on_port(id))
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
            qp_type: counterpart(client.qp_type),
            stage: Stage::Connecting,
            source: client.destination,
            destination: client.source,
            route,
            exchange: Exchange::RequestReceived,
            peer: number,
            receive_psn: first_psn(),
            terms: client.terms,
            ..Id::new_zeroed()
        };
        let (terms, report) = (server.agree(&client), Report::new(Kind::ConnectRequest).ece(client.ece));
        let report =
            if client.is_datagram() { report.with(&client.service_data()) } else { report.with(&terms) };
        // Beyond the backlog Linux drops a request, and the sender's next attempt may find room.
        let cm = &mut self.fabric.cm;
        let owner = cm.ids.owner(listener).filter(|_| cm.ids[listener].backlog > 0);
        let Some(Ok(created)) = owner.map(|owner| cm.ids.insert(owner, server)) else { return false };
        (cm.ids[number].peer, cm.ids[listener].backlog) = (created, cm.ids[listener].backlog - 1);
        self.queue_event(listener, report.about(created));
        true
    }

    /// Accepts a request; or with no parameters, a reply.
    pub(super) fn accept(
        &mut self,
        number: u32,
        given: Option<&rdma_ucm_conn_param>,
        ece: rdma_ucm_ece,
    ) -> Result<()> {
        require(self.id(number).stage == Stage::Connecting, Errno::INVAL)?;
        let accepted = match given {
            _ if self.id(number).is_datagram() => {
                self.offer_service(number, given.unwrap_or(&Default::default()), ece)
            }
            Some(given) => self.reply(number, given, ece),
            None => self.confirm(number),
        };
        if accepted.is_err() {
            let _ = self.reject(number, reason::CONSUMER, &[]);
        }
        accepted
    }

    fn offer_service(&mut self, number: u32, given: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Result<()> {
        require(self.id(number).exchange == Exchange::RequestReceived, Errno::INVAL)?;
        self.id(number).propose(offer(given, SERVICE_REPLY_DATA)?, ece);
        self.pass_to(number, Exchange::Idle);
        if let Some(client) = self.peer_in(number, &[Exchange::RequestSent]) {
            let server = *self.id(number);
            let ah_attr = self.fabric.address_vector(&self.fabric.cm.ids[client].route);
            let service = rdma_ucm_ud_param {
                qp_num: server.offer.qp_num,
                qkey: server.qkey(),
                ah_attr,
                ..server.service_data()
            };
            self.pass_to(client, Exchange::Idle);
            self.tell(client, Report::new(Kind::Established).with(&service));
        }
        Ok(())
    }

    /// The peer, if a message would get to it and find it in one of these states.
    fn peer_in(&self, number: u32, states: &[Exchange]) -> Option<u32> {
        self.reachable_peer(number).filter(|&peer| states.contains(&self.fabric.cm.ids[peer].exchange))
    }

    fn reply(&mut self, number: u32, given: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Result<()> {
        require(self.id(number).exchange == Exchange::RequestReceived, Errno::INVAL)?;
        self.id(number).propose(rdma_ucm_conn_param { retry_count: 0, ..offer(given, REPLY_DATA)? }, ece);
        self.pass_to(number, Exchange::ReplySent);
        self.transmit(number);
        Ok(())
    }

    fn deliver_reply(&mut self, number: u32) -> bool {
        let Some(client) = self.peer_in(number, &[Exchange::RequestSent]) else { return false };
        let server = *self.id(number);
        let terms = self.id(client).agree(&server);
        self.pass_to(client, Exchange::ReplyReceived);
        self.tell(client, Report::new(Kind::ConnectResponse).with(&terms).ece(server.ece));
        true
    }

    /// Sends "ready to use".
    fn confirm(&mut self, number: u32) -> Result<()> {
        require(self.id(number).exchange == Exchange::ReplyReceived, Errno::INVAL)?;
        self.pass_to(number, Exchange::Established);
        self.peer_in(number, &[Exchange::ReplySent]).map_or(Ok(()), |server| self.establish(server))
    }

    /// The passive end learns that the connection is in use.
    pub(super) fn establish(&mut self, number: u32) -> Result<()> {
        require(self.id(number).exchange != Exchange::Established, Errno::ISCONN)?;
        require(self.id(number).exchange == Exchange::ReplySent, Errno::INVAL)?;
        self.pass_to(number, Exchange::Established);
        self.tell(number, Report::new(Kind::Established));
        Ok(())
    }

    pub(super) fn reject(&mut self, number: u32, reason: u8, data: &[u8]) -> Result<()> {
        use Exchange::*;
        let id = *self.id(number);
        let (status, room, allowed) = match id.is_datagram() {
            true => (SERVICE_REJECTED, SERVICE_REPLY_DATA, id.exchange == RequestReceived),
            false => (
                reason,
                REJECT_DATA,
                matches!(id.exchange, RequestSent | RequestReceived | ReplySent | ReplyReceived),
            ),
        };
        require(allowed && data.len() <= room.into(), Errno::INVAL)?;
        self.pass_to(number, Idle);
        if let Some(peer) =
            self.peer_in(number, &[RequestSent, RequestReceived, ReplySent, ReplyReceived, Established])
        {
            self.receive_rejection(peer, status, data);
        }
        Ok(())
    }

    fn receive_rejection(&mut self, number: u32, status: u8, data: &[u8]) {
        let mut private_data = [0; 256];
        private_data[..data.len()].copy_from_slice(data);
        let report = if self.id(number).is_datagram() {
            let data = rdma_ucm_ud_param {
                private_data,
                private_data_len: SERVICE_REPLY_DATA,
                ..Default::default()
            };
            Report::new(Kind::Unreachable).with(&data)
        } else {
            let data =
                rdma_ucm_conn_param { private_data, private_data_len: REJECT_DATA, ..Default::default() };
            Report::new(Kind::Rejected).with(&data)
        };
        self.pass_to(number, Exchange::Idle);
        self.tell(number, report.status(status.into()));
    }

    /// Asks the peer to disconnect, or answers its request to. At any other time it does nothing.
    pub(super) fn disconnect(&mut self, number: u32) -> Result<()> {
        match self.id(number).exchange {
            Exchange::None => return Err(Errno::INVAL),
            Exchange::Established => {
                self.pass_to(number, Exchange::DisconnectSent);
                self.transmit(number);
            }
            Exchange::DisconnectReceived => {
                self.pass_to(number, Exchange::TimeWait);
                if let Some(peer) =
                    self.peer_in(number, &[Exchange::DisconnectSent, Exchange::DisconnectReceived])
                {
                    self.end(peer, Exchange::TimeWait, Report::new(Kind::Disconnected));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn deliver_disconnection(&mut self, number: u32) -> bool {
        use Exchange::*;
        if let Some(peer) = self.peer_in(number, &[ReplySent, Established, DisconnectSent]) {
            self.end(peer, DisconnectReceived, Report::new(Kind::Disconnected));
            return true;
        }
        // The peer's kernel answers for an id that it no longer has.
        let answered = self.link_is_up(&self.fabric.cm.ids[number]);
        if answered {
            self.end(number, TimeWait, Report::new(Kind::Disconnected));
        }
        answered
    }

    /// Gives an id its one disconnection event.
    fn end(&mut self, number: u32, exchange: Exchange, report: Report) {
        self.pass_to(number, exchange);
        if self.id(number).stage == Stage::Connecting {
            self.id(number).stage = Stage::Disconnected;
            self.queue_event(number, report);
        }
    }

    /// Tells the peer of an id that is being destroyed (`cm_destroy_id`).
    pub(super) fn abandon(&mut self, number: u32) {
        let Id { exchange, qp_type: kind, .. } = *self.id(number);
        let _ = match exchange {
            Exchange::RequestSent => self.reject(number, reason::TIMEOUT, &[]),
            Exchange::Established if kind == qp_type::XRC_RECEIVE => Ok(()),
            Exchange::Established | Exchange::DisconnectReceived => self.disconnect(number),
            _ => self.reject(number, reason::CONSUMER, &[]),
        };
        let id = self.id(number);
        (id.exchange, id.peer, id.due) = (Exchange::Idle, 0, 0);
    }

    /// An id's timer has run out.
    pub(super) fn expire(&mut self, number: u32) {
        let Id { stage, exchange, attempts, .. } = *self.id(number);
        self.id(number).due = 0;
        let timed_out = |kind| Report::new(kind).failed(Errno::TIMEDOUT);
        match exchange {
            Exchange::None => {
                self.id(number).stage = Stage::Bound;
                self.queue_event(number, timed_out(Kind::AddressError));
            }
            Exchange::TimeWait => {
                self.pass_to(number, Exchange::Idle);
                if stage == Stage::Disconnected {
                    self.queue_event(number, Report::new(Kind::TimeWaitExit));
                }
            }
            _ if attempts <= RETRIES => self.transmit(number),
            Exchange::DisconnectSent => self.end(number, Exchange::TimeWait, timed_out(Kind::Disconnected)),
            _ => {
                self.pass_to(number, Exchange::Idle);
                self.tell(number, timed_out(Kind::Unreachable));
            }
        }
    }
}
