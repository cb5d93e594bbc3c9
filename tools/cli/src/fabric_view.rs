//! What `ferroce fabric` shows, as text or as JSON.

use std::fmt::Write as _;
use std::net::Ipv6Addr;

use ferroce_emulator::Machine;
use ferroce_emulator::fabric::network::Address;
use ferroce_emulator::fabric::{Counter, GidKind, QpState, State, Transport, mtu_bytes};
use ferroce_emulator::linux::{QpReport, Stall};
use macaddr::MacAddr6;
use serde::Serialize;

#[derive(Serialize)]
pub struct View {
    ports: Vec<PortView>,
    netdevs: Vec<NetdevView>,
    rdma_cm: Vec<IdView>,
    qps: Vec<QpView>,
}

#[derive(Serialize)]
struct PortView {
    device: String,
    model: &'static str,
    port: u8,
    netdev: String,
    link_layer: &'static str,
    grh_required: bool,
    up: bool,
    mtu: u64,
    lid: u16,
    carried_bytes: u64,
    gids: Vec<GidView>,
}

#[derive(Serialize)]
struct GidView {
    index: usize,
    gid: Ipv6Addr,
    kind: &'static str,
    netdev: String,
}

#[derive(Serialize)]
struct NetdevView {
    name: String,
    mac: String,
    mtu: u32,
    addresses: Vec<String>,
    slaves: Vec<String>,
    active_slave: Option<String>,
}

#[derive(Serialize)]
struct IdView {
    state: &'static str,
    source: String,
    destination: Option<String>,
}

#[derive(Serialize)]
struct QpView {
    qpn: u32,
    device: String,
    /// None until the QP leaves RESET.
    port: Option<u8>,
    transport: &'static str,
    state: &'static str,
    pid: Option<u32>,
    command: Option<String>,
    peer: Option<PeerView>,
    waiting_sends: usize,
    waiting_receives: usize,
    /// The receives are those of this SRQ.
    srq: Option<u32>,
    stall: Option<&'static str>,
}

#[derive(Serialize)]
struct PeerView {
    qpn: u32,
    /// Its GID, or without a GRH its LID.
    address: String,
    /// None if there is no such QP.
    state: Option<&'static str>,
}

fn state_name(state: QpState) -> &'static str {
    match state {
        QpState::Reset => "RESET",
        QpState::Init => "INIT",
        QpState::ReadyToReceive => "RTR",
        QpState::ReadyToSend => "RTS",
        QpState::Drained => "SQD",
        QpState::SendError => "SQE",
        QpState::Error => "ERR",
    }
}

impl QpView {
    fn of(fabric: &State, QpReport { qpn, qp, owner, sends, receives, stall }: QpReport) -> Self {
        let (peer_qpn, path, (pid, command)) = (qp.attributes.dest_qp_num, qp.path, owner.unzip());
        let peer = (peer_qpn != 0).then(|| PeerView {
            qpn: peer_qpn,
            address: match path.global {
                true => Ipv6Addr::from(path.destination).to_canonical().to_string(),
                false => format!("LID {}", path.destination_lid),
            },
            state: fabric.qps.get(fabric.qp_named(peer_qpn)).map(|peer| state_name(peer.state)),
        });
        Self {
            qpn,
            device: fabric.device(qp.device).name.as_str().into(),
            port: Some(qp.attributes.port_num).filter(|&port| port != 0),
            transport: match qp.transport {
                Transport::Rc => "RC",
                Transport::Uc => "UC",
                Transport::Ud => "UD",
                Transport::XrcSend => "XRC_SEND",
                Transport::XrcReceive => "XRC_RECV",
            },
            state: state_name(qp.state),
            pid,
            command,
            peer,
            waiting_sends: sends,
            waiting_receives: receives,
            srq: Some(qp.srq).filter(|&srq| srq != 0),
            stall: stall.map(|stall| match stall {
                Stall::NoReceive => "the peer has no receive",
                Stall::NoAnswer => "the peer does not answer",
            }),
        }
    }
}

impl std::fmt::Display for QpView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { qpn, device, transport, state, .. } = self;
        let port = self.port.map_or(String::new(), |port| format!(":{port}"));
        write!(f, "QP {qpn:#x} {device}{port} {transport} {state}, ")?;
        match self.pid.zip(self.command.as_ref()) {
            Some((pid, command)) => write!(f, "pid {pid} ({})", command.escape_debug())?,
            None => write!(f, "in another PID namespace")?,
        }
        if let Some(PeerView { qpn, address, state }) = &self.peer {
            write!(f, ", peer {qpn:#x} at {address} ({})", state.unwrap_or("no such QP"))?;
        }
        let stall = self.stall.map_or(String::new(), |stall| format!(" ({stall})"));
        let srq = self.srq.map_or(String::new(), |srq| format!(" on SRQ {srq:#x}"));
        write!(
            f,
            ", sends waiting {}{stall}, receives waiting {}{srq}",
            self.waiting_sends, self.waiting_receives
        )
    }
}

impl View {
    pub fn of(machine: &mut Machine) -> Self {
        let (reports, fabric) = (machine.report_qps(), machine.fabric());
        let qps = reports.into_iter().map(|report| QpView::of(fabric, report)).collect();
        let name = |id| fabric.network[id].name.as_str().to_owned();
        let ports = fabric.network.iter().filter(|(_, netdev)| netdev.port != 0).filter_map(|(id, _)| {
            let place = fabric.port_behind(id)?;
            let (device, port) = (fabric.device(place.0), fabric.port_at(place));
            let gids = port.gids.iter().enumerate().filter_map(|(index, gid)| {
                let kind = match gid.kind {
                    GidKind::Empty => return None,
                    GidKind::InfiniBand => "InfiniBand",
                    GidKind::RoceV1 => "RoCE v1",
                    GidKind::RoceV2 => "RoCE v2",
                };
                Some(GidView { index, gid: gid.address.into(), kind, netdev: gid.netdev.as_str().into() })
            });
            Some(PortView {
                device: device.name.as_str().into(),
                model: device.model().identity().name,
                port: place.1,
                netdev: name(id),
                link_layer: if port.infiniband { "InfiniBand" } else { "Ethernet" },
                grh_required: port.grh_required || !port.infiniband,
                up: port.up,
                mtu: mtu_bytes(port.mtu),
                lid: port.lid,
                carried_bytes: port.counter(Counter::CarriedBytes),
                gids: gids.collect(),
            })
        });
        let netdevs = fabric.network.iter().map(|(id, netdev)| NetdevView {
            name: name(id),
            mac: MacAddr6::from(netdev.mac).to_string().to_lowercase(),
            mtu: netdev.mtu,
            addresses: netdev.addresses().iter().map(Address::to_string).collect(),
            slaves: fabric.network.slaves(id).into_iter().map(name).collect(),
            active_slave: (netdev.active_slave != 0).then(|| name(netdev.active_slave)),
        });
        let ids = fabric.cm.ids.iter().filter_map(|(_, id)| {
            let state = id.activity()?;
            let destination = (state != "listening").then(|| id.destination.to_string());
            Some(IdView { state, source: id.source.to_string(), destination })
        });
        Self { ports: ports.collect(), netdevs: netdevs.collect(), rdma_cm: ids.collect(), qps }
    }

    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        for view in &self.ports {
            let PortView {
                device, model, port, netdev, link_layer, grh_required, up, mtu, lid, gids, ..
            } = view;
            let state = if *up { "up" } else { "down" };
            write!(text, "{device}:{port} ({model}) {link_layer}, {state}, MTU {mtu}, netdev {netdev}")?;
            if *lid != 0 {
                write!(text, ", LID {lid}{}", if *grh_required { ", GRH required" } else { "" })?;
            }
            writeln!(text, ", {} bytes carried", view.carried_bytes)?;
            for GidView { index, gid, kind, netdev } in gids {
                writeln!(text, "{}", format!("  GID {index:<3} {gid:<28} {kind} {netdev}").trim_end())?;
            }
        }
        for NetdevView { name, mac, mtu, addresses, slaves, active_slave } in &self.netdevs {
            write!(text, "{name} {mac}, MTU {mtu}")?;
            if !slaves.is_empty() {
                write!(
                    text,
                    ", bond of {}, active {}",
                    slaves.join(" "),
                    active_slave.as_deref().unwrap_or("none")
                )?;
            }
            writeln!(text)?;
            addresses.iter().try_for_each(|address| writeln!(text, "  {address}"))?;
        }
        for IdView { state, source, destination } in &self.rdma_cm {
            let peer = destination.as_ref().map_or(String::new(), |destination| format!(" to {destination}"));
            writeln!(text, "rdma_cm {source} {state}{peer}")?;
        }
        self.qps.iter().try_for_each(|qp| writeln!(text, "{qp}"))?;
        Ok(text)
    }
}
