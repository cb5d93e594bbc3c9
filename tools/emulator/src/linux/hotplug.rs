//! Changes to a fabric whose programs are running, each with the events that Linux sends.

use std::net::IpAddr;

use super::cm::ConnectionManager;
use super::host::ProcessHost;
use crate::device::Interrupts;
use crate::fabric::network::{Address, NetdevId, Refusal, TopologyEditor};
use crate::fabric::{Counter, Event, Interrupt, State, Subject};

/// A locked fabric, for changing its links, addresses and devices.
pub struct Hotplug<'a> {
    pub(super) fabric: &'a mut State,
    pub(super) host: &'a mut ProcessHost,
}

impl Hotplug<'_> {
    fn cm(&mut self) -> ConnectionManager<'_> {
        ConnectionManager { fabric: self.fabric, host: self.host }
    }

    /// Gives every open context of a device an event of a port, or with port 0 of the device itself.
    fn broadcast(&mut self, device: u8, port: u8, event: Event) {
        let active = self.fabric.processes.iter().filter(|process| process.active);
        let interrupt = Interrupt { subject: Subject::Device, event, port, number: device.into() };
        for process in active.map(|process| process.id).collect::<Vec<_>>() {
            self.host.interrupt(self.fabric, process, interrupt);
        }
    }

    /// Gives a netdev an address, and its port the GIDs.
    pub fn add_address(&mut self, id: NetdevId, address: Address) -> Result<(), Refusal> {
        TopologyEditor::of(self.fabric).add_address(id, address).map(|()| self.announce_gids())
    }

    /// Takes an address from a netdev, and the GIDs from its port.
    pub fn remove_address(&mut self, id: NetdevId, ip: IpAddr) -> Result<(), Refusal> {
        TopologyEditor::of(self.fabric).remove_address(id, ip).map(|()| self.announce_gids())
    }

    /// Updates the GID tables after a change of addresses, with an event for each entry.
    fn announce_gids(&mut self) {
        for (device, port) in self.fabric.update_gids() {
            self.broadcast(device, port, Event::GidChange);
        }
    }

    /// Plugs or pulls a port's cable. Its addresses stay, and its bond fails over if it has to.
    pub fn set_link(&mut self, id: NetdevId, up: bool) -> Result<(), Refusal> {
        let netdev = &self.fabric.network[id];
        let (name, bond) = (netdev.name.as_str(), netdev.bond);
        if netdev.port == 0 {
            return Err(format!("{name} is a bond: change the links of its slaves"));
        }
        let place = self.fabric.port_behind(id).ok_or_else(|| format!("the device of {name} was removed"))?;
        if std::mem::replace(&mut self.fabric.port_at_mut(place).up, up) != up {
            self.fabric.port_at_mut(place).counters_for(self.host.me).add(Counter::LinkDowned, (!up).into());
            self.broadcast(place.0, place.1, if up { Event::PortActive } else { Event::PortError });
            self.monitor(bond);
        }
        Ok(())
    }

    /// What the bonding driver's link monitor does.
    fn monitor(&mut self, bond: NetdevId) {
        if bond != 0 && !self.fabric.has_carrier(bond) {
            self.activate_slave(bond, self.standby_slave(bond));
        }
    }

    /// The slave that a bond would fail over to.
    pub fn standby_slave(&self, bond: NetdevId) -> Option<NetdevId> {
        let active = self.fabric.network[bond].active_slave;
        self.fabric
            .network
            .slaves(bond)
            .into_iter()
            .find(|&slave| slave != active && self.fabric.has_carrier(slave))
    }

    /// Makes another slave active, or none.
    pub fn fail_over(&mut self, bond: NetdevId, slave: Option<NetdevId>) -> Result<(), Refusal> {
        let name = |id: NetdevId| self.fabric.network[id].name.as_str();
        match slave {
            _ if self.fabric.network[bond].port != 0 => Err(format!("{} is not a bond", name(bond))),
            Some(slave) if self.fabric.network[slave].bond != bond => {
                Err(format!("{} is not a slave of {}", name(slave), name(bond)))
            }
            Some(slave) if !self.fabric.has_carrier(slave) => Err(format!("{} has no link", name(slave))),
            _ => {
                self.activate_slave(bond, slave);
                Ok(())
            }
        }
    }

    fn activate_slave(&mut self, bond: NetdevId, slave: Option<NetdevId>) {
        let network = &mut self.fabric.network;
        network[bond].active_slave = slave.unwrap_or(0);
        if let Some(slave) = slave.filter(|_| network[bond].follows_mac) {
            network[bond].mac = network[slave].mac;
        }
        self.announce_gids();
        self.cm().bond_failed_over(bond);
    }

    /// Takes a device away from its programs, as unbinding its driver does. Its netdevs stay.
    pub fn remove_device(&mut self, device: u8) {
        self.cm().device_removed(device);
        self.broadcast(device, 0, Event::DeviceFatal);
        self.fabric.devices[usize::from(device)].present = false;
        let netdevs =
            self.fabric.network.iter().filter(|(_, netdev)| netdev.port != 0 && netdev.device == device);
        for bond in netdevs.map(|(_, netdev)| netdev.bond).collect::<Vec<_>>() {
            self.monitor(bond);
        }
    }
}
