//! Unreliable datagrams: multicast, and the network header that a receive starts with.

use super::Engine;
use super::requester::Message;
use super::responder::{Nak, Target};
use crate::device::{Datagram, Failure, Host, ImmOrInvalidate, NetworkHeader, Operation, PacketSource, Span};
use crate::fabric::{GidKind, Path, Port, Qp, State, Transport, ipv4_of, mtu_bytes};

const MULTICAST_QPN: u32 = 0xff_ffff;
/// A request with this bit in its Q_Key uses the QP's own.
const OWN_QKEY: u32 = 1 << 31;
const HEADER_BYTES: usize = 40;
/// The base and datagram transport headers, and the checksum.
const TRANSPORT_BYTES: u64 = 12 + 8 + 4;
const UDP_BYTES: u64 = 8;
const NEXT_HEADER_UDP: u8 = 17;
const NEXT_HEADER_BTH: u8 = 0x1b;

impl<H: Host> Engine<'_, H> {
    /// What a receiver learns of the sender of a packet on `path`.
    #[inline(always)]
    pub(super) fn origin(&self, qpn: u32, path: &Path) -> Option<PacketSource> {
        let port = self.fabric.device(self.fabric.qps[qpn].device).port(path.port).ok()?;
        let source = &port.gids[usize::from(path.source_index)];
        let header = match source.kind {
            _ if !path.global => NetworkHeader::None,
            GidKind::RoceV2 if ipv4_of(source.address).is_some() => NetworkHeader::Ipv4,
            GidKind::RoceV2 => NetworkHeader::Ipv6,
            _ => NetworkHeader::Grh,
        };
        Some(PacketSource { qpn, lid: port.lid, mac: port.mac, service_level: path.service_level, header })
    }

    pub(super) fn send_datagram(&mut self, message: &Message, datagram: Datagram) -> Result<(), Failure> {
        let (fabric, qp) = (&**self.fabric, &self.fabric.qps[message.qpn]);
        let Ok(port) = fabric.device(qp.device).port(qp.attributes.port_num) else { return Ok(()) };
        if message.length > mtu_bytes(5) {
            return Err(Failure::LocalLength);
        }
        let is_v2 = port.gids[usize::from(datagram.path.source_index)].kind == GidKind::RoceV2;
        let dscp_shift = if is_v2 && self.model(qp.device).takes_dscp() { 2 } else { 0 };
        let path = Path {
            port: qp.attributes.port_num,
            traffic_class: datagram.path.traffic_class << dscp_shift,
            global: datagram.path.global || !port.infiniband,
            ..datagram.path
        };
        let qkey = if datagram.qkey & OWN_QKEY == 0 { datagram.qkey } else { qp.attributes.qkey };
        let Some(origin) = self.origin(message.qpn, &path) else { return Ok(()) };
        let listens = |peer: &Qp| {
            peer.transport == Transport::Ud && peer.state.receives() && peer.attributes.qkey == qkey
        };
        let place = |peer: &Qp| (peer.device, peer.attributes.port_num);

        let mut receivers = Vec::new();
        if datagram.qpn == MULTICAST_QPN {
            let blocks_own = qp.create_flags
                & ferroce_kernel_abi::uverbs::IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK
                != 0;
            for (_, member) in
                fabric.memberships.iter().filter(|(_, member)| member.group == path.destination)
            {
                let peer = &fabric.qps[member.qpn];
                let fits = fabric
                    .link(qp.device, &path, place(peer))
                    .is_some_and(|(from, to)| message.length <= mtu_bytes(from.mtu.min(to.mtu)));
                if fits
                    && listens(peer)
                    && !(blocks_own && member.qpn == message.qpn)
                    && !receivers.contains(&member.qpn)
                {
                    receivers.push(member.qpn);
                }
            }
        } else if let Some(peer) = fabric.qps.get(datagram.qpn).filter(|peer| listens(peer)) {
            let arrives =
                fabric.route(qp.device, &path, place(peer)).is_some_and(|mtu| message.length <= mtu);
            let addressed = || {
                port.infiniband
                    || fabric
                        .device(peer.device)
                        .port(place(peer).1)
                        .is_ok_and(|to| answers(fabric, to, &path))
            };
            receivers.extend((arrives && addressed()).then_some(datagram.qpn));
        }

        let Operation::Send(extra) = message.request.operation else { return Err(Failure::LocalOperation) };
        let payload = message.length.next_multiple_of(4)
            + TRANSPORT_BYTES
            + if extra == ImmOrInvalidate::None { 0 } else { 4 };
        let header =
            network_header(origin.header, port.gids[usize::from(path.source_index)].address, &path, payload);
        for qpn in receivers {
            self.count_arrival(message, qpn);
            let target = Target { qpn, srq: self.fabric.qps[qpn].srq, origin };
            if let Err(Nak::Failed(Failure::LocalProtection)) =
                self.receive(message, target, extra, &[Span::of(&header)])
            {
                return Err(Failure::LocalProtection);
            }
        }
        Ok(())
    }
}

/// Whether a frame on `path` has a MAC that reaches `port`. Ports that share an address share its MAC.
fn answers(fabric: &State, port: &Port, path: &Path) -> bool {
    port.mac == path.destination_mac || fabric.neighbour(path.destination) == Some(path.destination_mac)
}

/// The first 40 bytes of a received datagram. An IPv4 header takes the last 20 of them.
fn network_header(kind: NetworkHeader, source: [u8; 16], path: &Path, payload: u64) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    match kind {
        NetworkHeader::None => {}
        NetworkHeader::Ipv4 => {
            const DO_NOT_FRAGMENT: u8 = 0x40;
            let [high, low] = ((20 + UDP_BYTES + payload) as u16).to_be_bytes();
            let fixed = [
                0x45,
                path.traffic_class,
                high,
                low,
                0,
                0,
                DO_NOT_FRAGMENT,
                0,
                path.hop_limit,
                NEXT_HEADER_UDP,
                0,
                0,
            ];
            header[20..].copy_from_slice(&[&fixed, &source[12..], &path.destination[12..]].concat());
            let sum: u32 =
                header[20..].chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
            let folded = (sum & 0xffff) + (sum >> 16);
            header[30..32].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
        }
        NetworkHeader::Grh | NetworkHeader::Ipv6 => {
            let (length, next) = if kind == NetworkHeader::Grh {
                (payload, NEXT_HEADER_BTH)
            } else {
                (payload + UDP_BYTES, NEXT_HEADER_UDP)
            };
            let first =
                (6 << 28 | u32::from(path.traffic_class) << 20 | path.flow_label & 0xf_ffff).to_be_bytes();
            let parts: [&[u8]; 5] =
                [&first, &(length as u16).to_be_bytes(), &[next, path.hop_limit], &source, &path.destination];
            header.copy_from_slice(&parts.concat());
        }
    }
    header
}
