//! From IP addresses to a port, a path, and a queue pair's attributes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ferroce_kernel_abi::rdma_cm::{RDMA_PS_IPOIB, ib_user_path_rec, rdma_ucm_query_route_resp};
use ferroce_kernel_abi::uverbs::{self as abi, ib_uverbs_ah_attr, ib_uverbs_global_route, ib_uverbs_qp_attr};
use zerocopy::FromZeros;

use super::ConnectionManager;
use crate::fabric::cm::{CmEvent, CmEventType, IbCmState, Id, RdmaCmState, Route, SocketAddress, qp_type};
use crate::fabric::network::{LOOPBACK_INDEX, NetdevId};
use crate::fabric::{GidKind, Linux, QpState, State};
use crate::linux::uverbs::Mask;
use crate::{Errno, Result, require};

/// Linux's default TTL and IPv6 hop limit.
const HOP_LIMIT: u8 = 64;
const DEFAULT_PKEY: u16 = 0xffff;
/// `IB_SA_EQ`: a path's value is exactly the one given.
const EXACTLY: u8 = 2;
/// `RDMA_UDP_QKEY`.
const UDP_QKEY: u32 = 0x0123_4567;
/// The Q_Key of IPoIB's broadcast group, as OpenSM sets it up.
const IPOIB_QKEY: u32 = 0x0b1b;

impl Id {
    pub(super) fn qkey(&self) -> u32 {
        if u32::from(self.port_space) == RDMA_PS_IPOIB { IPOIB_QKEY } else { UDP_QKEY }
    }
}

impl State {
    /// The netdev that a link-local address's scope names. `lo` stands for any, because it is the only
    /// one that a program can look up on the real host.
    pub(super) fn netdev_of_scope(&self, scope: u32, gid: [u8; 16]) -> Option<NetdevId> {
        let by_index = self.network.find(|netdev| netdev.index == scope);
        if scope != LOOPBACK_INDEX {
            return by_index;
        }
        self.network.owner(gid).or(by_index).or(self.network.find(|netdev| netdev.bond == 0))
    }

    /// The port and GID that belong to an address of a netdev (`cma_acquire_dev_by_src_ip`).
    pub(super) fn acquire_port(&self, port_space: u16, netdev: NetdevId, gid: [u8; 16]) -> Result<Route> {
        let (device, number) = self.port_behind(netdev).ok_or(Errno::NODEV)?;
        let port = self.port_at((device, number));
        require(port.infiniband || u32::from(port_space) != RDMA_PS_IPOIB, Errno::INVAL)?;
        let index = port.gids.iter().position(|entry| match entry.kind {
            GidKind::InfiniBand => true,
            kind => kind == GidKind::RoceV2 && entry.address == gid,
        });
        let index = index.ok_or(Errno::NODEV)?;
        let (mac, source) = (self.network[netdev].mac, port.gids[index].address);
        Ok(Route {
            netdev,
            mac,
            device,
            port: number,
            source_index: index as u8,
            source,
            ..Route::new_zeroed()
        })
    }

    /// The port that has `gid`, if a packet from `from` would get there now.
    pub(super) fn reach(&self, from: (u8, u8), gid: [u8; 16]) -> Option<NetdevId> {
        let target = self.network.owner(gid).filter(|&target| self.has_carrier(target))?;
        let (source, far) = (self.port_at(from), self.port_at(self.port_behind(target)?));
        (source.up && source.infiniband == far.infiniband).then_some(target)
    }

    /// The netdev and source address that the routing table gives for a destination.
    fn look_up_route(&self, id: &Id, to: &SocketAddress) -> Result<(NetdevId, [u8; 16])> {
        let gid = to.gid();
        let on_link = |netdev: NetdevId| Some((netdev, self.network[netdev].source_for(gid)?));
        if id.bound_port().is_some() {
            let known = self.network.has_route(self.network[id.route.netdev].index, gid);
            return known.then_some((id.route.netdev, id.source.gid())).ok_or(Errno::NETUNREACH);
        }
        let found = match (self.network.owner(gid), to.scope()) {
            (Some(owner), _) => Some((owner, gid)),
            (None, Some(scope)) => self.netdev_of_scope(scope, gid).and_then(on_link),
            (None, None) => self.network.iter().find_map(|(netdev, _)| on_link(netdev)),
        };
        found.ok_or(Errno::NETUNREACH)
    }

    /// Whether packets on a route carry a GRH, and its hop limit.
    fn hop_limit(&self, route: &Route) -> Option<u8> {
        let port = self.port_at((route.device, route.port));
        if port.infiniband { port.grh_required.then_some(1) } else { Some(HOP_LIMIT) }
    }

    pub(super) fn address_vector(&self, route: &Route) -> ib_uverbs_ah_attr {
        let grh = self.hop_limit(route).map(|hop_limit| ib_uverbs_global_route {
            dgid: route.destination,
            flow_label: route.flow_label,
            sgid_index: route.source_index,
            hop_limit,
            traffic_class: route.traffic_class,
            reserved: 0,
        });
        ib_uverbs_ah_attr {
            is_global: grh.is_some().into(),
            grh: grh.unwrap_or_default(),
            dlid: route.destination_lid,
            port_num: route.port,
            ..Default::default()
        }
    }

    /// The local ACK timeout that covers a round trip and the peer's delay (`cm_ack_timeout`).
    pub(super) fn round_trip_timeout(&self, route: &Route) -> u8 {
        let delay = self.device(route.device).model().attributes().base.local_ca_ack_delay;
        let trip = route.packet_lifetime.saturating_add(1);
        trip.max(delay).saturating_add(u8::from(trip.abs_diff(delay) <= 1)).min(31)
    }

    pub(super) fn query_route(&self, id: &Id) -> rdma_ucm_query_route_resp {
        let (src_addr, dst_addr) = (zerocopy::transmute!(id.source), zerocopy::transmute!(id.destination));
        let mut response = rdma_ucm_query_route_resp { src_addr, dst_addr, ..Default::default() };
        let Some((device, port_num)) = id.bound_port() else { return response };
        let route = &id.route;
        let ends = ib_user_path_rec {
            sgid: route.source,
            dgid: route.destination,
            pkey: DEFAULT_PKEY,
            ..Default::default()
        };
        let path = ib_user_path_rec {
            dlid: route.destination_lid.to_be(),
            slid: self.port_at((device, port_num)).lid.to_be(),
            flow_label: route.flow_label.to_be(),
            reversible: 1,
            hop_limit: self.hop_limit(route).unwrap_or(0),
            traffic_class: route.traffic_class,
            mtu: route.mtu.into(),
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            packet_life_time: route.packet_lifetime,
            packet_life_time_selector: EXACTLY,
            ..ends
        };
        (response.num_paths, response.ib_route[0]) = if route.mtu == 0 { (0, ends) } else { (1, path) };
        response.node_guid = u64::from_ne_bytes(self.device(device).guid);
        (response.port_num, response.ibdev_index) = (port_num, device.into());
        response
    }

    /// The attributes that take the id's queue pair to `state` (`rdma_init_qp_attr`).
    pub(super) fn qp_attributes(&self, id: &Id, qp_state: u32) -> Result<ib_uverbs_qp_attr> {
        const INIT: u32 = QpState::Init as u32;
        const RTR: u32 = QpState::ReadyToReceive as u32;
        const RTS: u32 = QpState::ReadyToSend as u32;
        require(qp_state <= QpState::Error as u32, Errno::INVAL)?;
        let (qp_params, placed) = (&id.qp_params, Mask::PKEY_INDEX | Mask::PORT);
        let mut attributes = ib_uverbs_qp_attr { qp_state, port_num: id.route.port, ..Default::default() };
        let agreed = matches!(
            id.cm_state,
            IbCmState::ReqRcvd | IbCmState::RepSent | IbCmState::RepRcvd | IbCmState::Established
        );
        let (requester, responder) = (
            matches!(id.qp_type, qp_type::RC | qp_type::XRC_SEND),
            matches!(id.qp_type, qp_type::RC | qp_type::XRC_RECEIVE),
        );
        let only_if = |condition: bool, bits: Mask| if condition { bits } else { Mask::empty() };
        let mask = match qp_state {
            _ if id.is_datagram() => {
                attributes.qkey = id.qkey();
                placed | Mask::QKEY
            }
            _ if id.cm_state == IbCmState::None => placed | Mask::ACCESS,
            INIT if agreed || id.cm_state == IbCmState::ReqSent => {
                let reads = abi::IB_UVERBS_ACCESS_REMOTE_READ | abi::IB_UVERBS_ACCESS_REMOTE_ATOMIC;
                let reads = if qp_params.responder_resources == 0 { 0 } else { reads };
                attributes.qp_access_flags = abi::IB_UVERBS_ACCESS_REMOTE_WRITE | reads;
                placed | Mask::ACCESS
            }
            RTR if agreed => {
                (attributes.ah_attr, attributes.path_mtu) =
                    (self.address_vector(&id.route), id.route.mtu.into());
                (attributes.dest_qp_num, attributes.rq_psn) = (qp_params.remote_qp, id.receive_psn);
                attributes.max_dest_rd_atomic = qp_params.responder_resources;
                let path = Mask::ADDRESS | Mask::PATH_MTU | Mask::DESTINATION_QPN | Mask::RECEIVE_PSN;
                path | only_if(responder, Mask::RESPONDER_DEPTH | Mask::RNR_TIMER)
            }
            RTS if agreed => {
                (attributes.sq_psn, attributes.max_rd_atomic) =
                    (qp_params.send_psn, qp_params.initiator_depth);
                (attributes.retry_cnt, attributes.rnr_retry) = (qp_params.retries, qp_params.rnr_retries);
                attributes.timeout =
                    if id.ack_timeout_chosen { id.ack_timeout } else { self.round_trip_timeout(&id.route) };
                let retries = Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::READ_DEPTH;
                Mask::SEND_PSN | only_if(requester, retries) | only_if(requester || responder, Mask::TIMEOUT)
            }
            _ => return Err(Errno::INVAL),
        };
        Ok(ib_uverbs_qp_attr { qp_attr_mask: (Mask::STATE | mask).bits(), ..attributes })
    }
}

impl ConnectionManager<'_> {
    pub(super) fn resolve_address(
        &mut self,
        number: u32,
        from: Option<SocketAddress>,
        mut to: SocketAddress,
        timeout_ms: u32,
    ) -> Result<()> {
        if self.fabric.cm.ids[number].state != RdmaCmState::AddrBound {
            self.bind(number, from.unwrap_or(to.wildcard()))?;
        }
        let mut id = self.fabric.cm.ids[number];
        require(id.source.same_family(&to), Errno::INVAL)?;
        if self.fabric.is_wildcard(&to) {
            // A wildcard destination means this host.
            let loopback: IpAddr =
                if to.ip().is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            to = SocketAddress::new(
                if id.bound_port().is_some() { id.source.ip() } else { loopback },
                to.port(),
                0,
            );
        }
        let (netdev, source) = self.fabric.look_up_route(&id, &to)?;
        id.destination = to;
        if self.fabric.network.owner(to.gid()).is_none() && !to.ip().is_multicast() {
            // Nobody answers neighbour resolution.
            self.fabric.cm.ids[number] = Id { state: RdmaCmState::AddrQuery, ..id };
            self.start_timer(number, u64::from(timeout_ms) * 1_000_000);
            return Ok(());
        }
        let route = if id.bound_port().is_some() {
            Ok(id.route)
        } else {
            self.fabric.acquire_port(id.port_space, netdev, source)
        };
        match route {
            Ok(route) => {
                let far =
                    self.fabric.network.owner(to.gid()).and_then(|owner| self.fabric.port_behind(owner));
                let far = far.map(|place| self.fabric.port_at(place)).filter(|port| port.infiniband);
                let (destination, destination_lid) =
                    far.map_or((to.gid(), 0), |port| (port.gids[0].address, port.lid));
                id.source = id.source.moved_to(source, id.source.scope().or(to.scope()).unwrap_or(0));
                let route = Route { destination, destination_lid, ..route };
                self.fabric.cm.ids[number] = Id { state: RdmaCmState::AddrResolved, route, ..id };
                self.queue_event(number, CmEvent::new(CmEventType::AddressResolved));
            }
            Err(error) => self.queue_event(number, CmEvent::new(CmEventType::AddressError).failed(error)),
        }
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, number: u32, timeout_ms: u32) -> Result<()> {
        let mut id = self.fabric.cm.ids[number];
        require(timeout_ms != 0 && id.state == RdmaCmState::AddrResolved, Errno::INVAL)?;
        let place = (id.route.device, id.route.port);
        let port = self.fabric.port_at(place);
        if port.infiniband && self.fabric.reach(place, id.destination.gid()).is_none() {
            // The subnet administrator cannot be asked, or knows of no path.
            self.queue_event(number, CmEvent::new(CmEventType::RouteError).failed(Errno::TIMEDOUT));
            return Ok(());
        }
        // `CMA_IBOE_PACKET_LIFETIME` was 18 up to Linux 6.1, as OpenSM's still is.
        let usual = if port.infiniband || self.fabric.settings.linux <= Linux::V6_1 { 18 } else { 16 };
        let chosen = id.ack_timeout.checked_sub(1).filter(|_| !port.infiniband);
        (id.route.mtu, id.route.packet_lifetime) = (port.mtu, chosen.unwrap_or(usual));
        id.route.traffic_class = id.type_of_service;
        if !port.infiniband {
            // `cma_get_roce_udp_flow_label`.
            id.route.flow_label =
                (u32::from(id.source.port()) * 31 + u32::from(id.destination.port())) & 0xf_ffff;
        }
        self.fabric.cm.ids[number] = Id { state: RdmaCmState::RouteResolved, ..id };
        self.queue_event(number, CmEvent::new(CmEventType::RouteResolved));
        Ok(())
    }
}
