//! `ferroce fabric`: shows and changes a running fabric.

use std::env;
use std::io::{self, Write as _};
use std::process::ExitCode;

use anyhow::{anyhow, bail};
use ferroce_emulator::fabric::daemon::{self, ADDRESS_VARIABLE};
use ferroce_emulator::fabric::network::{Address, Refusal};
use ferroce_emulator::linux::explain_refusal;
use ferroce_emulator::{Errno, Kernel, Machine};

use crate::fabric_view::View;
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
    /// List devices, GIDs, netdevs, rdma_cm ids and QPs (the default)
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
            let view = View::of(&mut machine);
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
