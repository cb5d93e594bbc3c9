//! `ferroce fabric`: shows and changes a running fabric.

use std::env;
use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::net::Ipv6Addr;
use std::process::ExitCode;

use anyhow::{anyhow, bail};
use ferroce_emulator::fabric::daemon::{self, ADDRESS_VARIABLE};
use ferroce_emulator::fabric::network::{Address, Refusal};
use ferroce_emulator::fabric::{Counter, GidKind, State, mtu_bytes};
use ferroce_emulator::linux::explain_refusal;
use ferroce_emulator::{Errno, Kernel, Machine};
use macaddr::MacAddr6;
use serde::Serialize;

use crate::topology::parse_address;

#[derive(clap::Args)]
pub struct Args {
    /// The name that `ferroce run --fabric` was given; not needed under `ferroce run`
    #[arg(long, value_name = "NAME", global = true, value_parser = crate::launch::fabric_name)]
    fabric: Option<String>,
    /// Show it as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

/// A NETDEV may also be named by its port, as DEVICE or DEVICE:PORT.
#[derive(clap::Subcommand)]
enum Action {
    /// List devices, GIDs, netdevs and rdma_cm ids (the default)
    Show,
    /// Pull a port's cable, or plug it in again
    Link {
        netdev: String,
        #[arg(ignore_case = true)]
        state: Link,
    },
    /// Add or remove an IP address
    Address {
        #[arg(ignore_case = true)]
        edit: Edit,
        netdev: String,
        #[arg(value_name = "ADDRESS[/PREFIX]", value_parser = parse_address)]
        address: Address,
    },
    /// Set a netdev's MTU
    Mtu { netdev: String, bytes: u32 },
    /// Make another slave of a bond active
    Failover {
        bond: String,
        /// A slave, or `none`; by default the first other one that has a link
        slave: Option<String>,
    },
    /// Take a device away from its programs, for good
    Remove { device: String },
}

#[derive(clap::ValueEnum, Clone, PartialEq)]
enum Link {
    Up,
    Down,
}

#[derive(clap::ValueEnum, Clone)]
enum Edit {
    Add,
    #[value(aliases = ["del", "delete"])]
    Remove,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let address = match (&args.fabric, env::var(ADDRESS_VARIABLE)) {
        (Some(name), _) => daemon::Address::named(name),
        (None, Ok(inherited)) => daemon::Address(inherited),
        (None, Err(_)) => {
            bail!("name the fabric with --fabric NAME, or run this under `ferroce run --emulate`")
        }
    };
    let joined = Kernel::join(address).and_then(Kernel::lock);
    let mut machine = joined.map_err(|error| match &args.fabric {
        Some(name) if error == Errno::CONNREFUSED => anyhow!("you have no running fabric named {name:?}"),
        _ => anyhow!(explain_refusal(error)),
    })?;
    match args.action.unwrap_or(Action::Show) {
        Action::Show => {
            let view = View::of(machine.fabric());
            // A pager at the other end of the pipe must not hold up the fabric.
            drop(machine);
            let text = if args.json { serde_json::to_string_pretty(&view)? + "\n" } else { view.text()? };
            io::stdout().write_all(text.as_bytes())?;
        }
        change => apply(&mut machine, change).map_err(|refusal| anyhow!(refusal))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn apply(machine: &mut Machine, action: Action) -> Result<(), Refusal> {
    match action {
        Action::Show => {}
        Action::Link { netdev, state } => {
            let netdev = machine.fabric().netdev_named(&netdev)?;
            machine.hotplug().set_link(netdev, state == Link::Up)?;
        }
        Action::Address { edit, netdev, address } => {
            let netdev = machine.fabric().netdev_named(&netdev)?;
            match edit {
                Edit::Add => machine.hotplug().add_address(netdev, address)?,
                Edit::Remove => machine.hotplug().remove_address(netdev, address.ip())?,
            }
        }
        Action::Mtu { netdev, bytes } => {
            let netdev = machine.fabric().netdev_named(&netdev)?;
            machine.topology().set_mtu(netdev, bytes)?;
        }
        Action::Failover { bond: name, slave } => {
            let bond = machine.fabric().netdev_named(&name)?;
            let slave = match slave {
                Some(slave) if slave.eq_ignore_ascii_case("none") => None,
                Some(slave) => Some(machine.fabric().netdev_named(&slave)?),
                None => Some(
                    machine
                        .hotplug()
                        .standby_slave(bond)
                        .ok_or(format!("{name} has no other slave with a link"))?,
                ),
            };
            machine.hotplug().fail_over(bond, slave)?;
        }
        Action::Remove { device } => {
            let device = machine.fabric().device_named(&device)?;
            machine.hotplug().remove_device(device);
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct View {
    ports: Vec<PortView>,
    netdevs: Vec<NetdevView>,
    rdma_cm: Vec<IdView>,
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

impl View {
    fn of(fabric: &State) -> Self {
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
        Self { ports: ports.collect(), netdevs: netdevs.collect(), rdma_cm: ids.collect() }
    }

    fn text(&self) -> Result<String, std::fmt::Error> {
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
        Ok(text)
    }
}
