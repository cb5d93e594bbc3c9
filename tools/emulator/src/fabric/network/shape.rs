//! Giving a fabric its ports, bonds and addresses. [`TopologyEditor::update_gids`] comes after these.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use super::{Address, FIRST_INDEX, LOOPBACK_INDEX, MAX_ADDRESSES, NetdevId, Refusal};
use crate::Errno;
use crate::fabric::{GidKind, MAX_PORTS, ModelFacts, Name, State, is_multicast, mtu_bytes};

/// The headers that RoCE puts round a payload (`iboe_get_mtu` in include/rdma/ib_addr.h).
const ROCE_HEADERS: u32 = 96;
const LOOPBACK_MTU: u32 = 65536;
/// `IFNAMSIZ`, less its terminator.
const MAX_NETDEV_NAME: usize = 15;

/// What is fixed about a port once it exists.
#[derive(Default)]
#[allow(missing_docs)]
pub struct PortShape {
    /// By default `lo` for the fabric's first port, then `eth1` or `ib1` and so on.
    pub netdev: Option<String>,
    pub mac: Option<[u8; 6]>,
    pub infiniband: bool,
    pub grh_required: bool,
}

fn ensure(condition: bool, refusal: impl FnOnce() -> Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal()) }
}

/// A name that can be a directory in sysfs and a word in a command.
fn checked_name(name: &str, longest: usize) -> Result<Name, Refusal> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let fits =
        plain && name.len() <= longest && name.starts_with(|first: char| first.is_ascii_alphanumeric());
    let refusal = || format!("{name:?} is not a name of 1 to {longest} ASCII letters, digits and `_-.`");
    Name::new(name).ok().filter(|_| fits).ok_or_else(refusal)
}

impl State {
    /// A device that is present, by name.
    pub fn device_named(&self, name: &str) -> Result<u8, Refusal> {
        let found = self.devices().find(|(_, device)| device.name.as_str() == name).map(|(index, _)| index);
        let names: Vec<_> = self.devices().map(|(_, device)| device.name.as_str()).collect();
        found.ok_or_else(|| format!("no device is named {name:?}; the fabric has [{}]", names.join(", ")))
    }

    /// A netdev by its own name, or by that of its port: `DEVICE` or `DEVICE:PORT`.
    pub fn netdev_named(&self, name: &str) -> Result<NetdevId, Refusal> {
        let (device, port) = name.split_once(':').unwrap_or((name, "1"));
        let place = self.device_named(device).ok().zip(port.parse().ok().filter(|&port: &u8| port != 0));
        let found = self
            .network
            .find(|netdev| netdev.name.as_str() == name || Some((netdev.device, netdev.port)) == place);
        let names: Vec<_> = self.network.iter().map(|(_, netdev)| netdev.name.as_str()).collect();
        found.ok_or_else(|| {
            format!("no netdev or port is named {name:?}; the fabric has [{}]", names.join(", "))
        })
    }
}

/// A fabric whose devices, ports and addresses may be changed, but not its queues and keys.
pub struct TopologyEditor<'a>(&'a mut State);

impl Deref for TopologyEditor<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.0
    }
}

impl<'a> TopologyEditor<'a> {
    /// Borrows a fabric's topology.
    pub fn of(fabric: &'a mut State) -> Self {
        Self(fabric)
    }

    /// Adds a device that has no port yet, named `PREFIX_N`, and gives its index.
    pub(crate) fn insert_device(
        &mut self,
        model: ModelFacts,
        prefix: &str,
        first_ordinal: usize,
    ) -> crate::Result<u8> {
        let is_unused = |device: &crate::fabric::Device| !device.present && device.port_count == 0;
        let index = self.devices.iter().position(is_unused).ok_or(Errno::NOSPC)?;
        // An earlier device may have been given the name that is next.
        let mut names = (first_ordinal..).map(|ordinal| format!("{prefix}_{ordinal}"));
        let name = Name::new(&names.find(|name| self.device_named(name).is_err()).unwrap_or_default())?;
        let device = &mut self.0.devices[index];
        (device.model, device.name, device.present) = (model, name, true);
        device.guid = [0x02, 0xfe, 0x0c, 0xff, 0xfe, 0, index as u8, 0];
        Ok(index as u8)
    }

    /// Brings the GID tables up to date with the addresses. It raises no event.
    pub fn update_gids(&mut self) {
        self.0.update_gids();
    }

    /// Sets `net.ipv6.bindv6only`.
    pub fn set_bind_v6_only(&mut self, value: bool) {
        self.0.network.bind_v6_only = value;
    }

    /// Sets [`super::Network::fingerprint`].
    pub fn set_fingerprint(&mut self, value: u64) {
        self.0.network.fingerprint = value;
    }

    /// Replaces the name that Linux would give a device.
    pub fn rename_device(&mut self, device: u8, name: &str) -> Result<(), Refusal> {
        ensure(self.device_named(name).ok().is_none_or(|other| other == device), || {
            format!("two devices are named {name}")
        })?;
        self.0.devices[usize::from(device)].name = checked_name(name, 32)?;
        Ok(())
    }

    fn add_netdev(&mut self, name: &str, mac: [u8; 6]) -> Result<NetdevId, Refusal> {
        let network = &mut self.0.network;
        ensure(network.find(|other| other.name.as_str() == name).is_none(), || {
            format!("two netdevs are named {name}")
        })?;
        let id = network.count + 1;
        let netdev = &mut network[id];
        netdev.name = checked_name(name, MAX_NETDEV_NAME)?;
        netdev.index = if name == "lo" { LOOPBACK_INDEX } else { FIRST_INDEX + u32::from(id) };
        (netdev.mac, netdev.mtu) = (mac, LOOPBACK_MTU);
        (netdev.addresses[0], netdev.address_count) = (netdev.link_local(), 1);
        network.count = id;
        Ok(id)
    }

    /// Gives a device its next port, which is up and has only a link-local address.
    pub fn add_port(&mut self, device: u8, shape: &PortShape) -> Result<NetdevId, Refusal> {
        let (model, guid) = (self.device(device).model, self.device(device).guid);
        let (number, ordinal) = (self.device(device).port_count + 1, self.network.count);
        let most = usize::from(model.max_ports).min(MAX_PORTS);
        ensure(usize::from(number) <= most, || {
            format!("a {} has at most {most} port(s)", model.name.as_str())
        })?;
        ensure(!shape.infiniband || model.infiniband_gids > 0, || {
            format!("a {} has no InfiniBand mode", model.name.as_str())
        })?;
        ensure(shape.infiniband || !shape.grh_required, || {
            "only an InfiniBand port has a choice: RoCE always needs a GRH".into()
        })?;
        let mac = shape.mac.unwrap_or([0x02, 0xfe, 0x0c, 0, device, number]);
        ensure(mac[0] & 1 == 0 && mac != [0; 6], || "a port's MAC cannot be zero or multicast".into())?;
        ensure(self.network.find(|other| other.mac == mac).is_none(), || "two ports have this MAC".into())?;
        let usual = match ordinal {
            0 => "lo".to_owned(),
            _ => format!("{}{ordinal}", if shape.infiniband { "ib" } else { "eth" }),
        };
        let id = self.add_netdev(shape.netdev.as_ref().unwrap_or(&usual), mac)?;
        (self.0.network[id].device, self.0.network[id].port) = (device, number);

        let port = self.0.port_at_mut((device, number));
        (port.up, port.mtu, port.mac) = (true, 5, mac);
        (port.infiniband, port.grh_required) = (shape.infiniband, shape.grh_required);
        if shape.infiniband {
            let address = 0xfe80 << 112 | u128::from(u64::from_be_bytes(guid) + u64::from(number) - 1);
            (port.lid, port.gids[0].address, port.gids[0].kind) =
                (id.into(), address.to_be_bytes(), GidKind::InfiniBand);
            self.0.network[id].mtu = 4096;
        }
        self.0.devices[usize::from(device)].port_count = number;
        Ok(id)
    }

    /// Gives the fabric's Nth netdev the address 127.0.0.N, and the first also `::1`.
    pub fn add_loopback_addresses(&mut self, id: NetdevId) -> Result<(), Refusal> {
        let ordinal =
            (1..=255).find(|&last| self.network.owner(super::gid_of([127, 0, 0, last].into())).is_none());
        self.add_address(id, Address::new(Ipv4Addr::new(127, 0, 0, ordinal.unwrap_or(1)).into(), 8))?;
        if self.network.owner(Ipv6Addr::LOCALHOST.octets()).is_none() {
            self.add_address(id, Address::new(Ipv6Addr::LOCALHOST.into(), 128))?;
        }
        Ok(())
    }

    /// Keeps entries of a port's GID table empty, which is how those of other network namespaces appear.
    pub fn add_gid_holes(
        &mut self,
        id: NetdevId,
        indexes: impl IntoIterator<Item = usize>,
    ) -> Result<(), Refusal> {
        let place = (self.network[id].device, self.network[id].port);
        ensure(!self.port_at(place).infiniband, || "an InfiniBand port's GID is always at index 0".into())?;
        let length = self.device(place.0).gid_count(self.port_at(place));
        indexes.into_iter().try_for_each(|index| {
            ensure(index < length, || format!("the GID table has only {length} entries"))?;
            self.0.network[id].holes[index] = true;
            Ok(())
        })
    }

    /// Makes an active-backup bond, whose first slave is active and gives it its MAC and MTU.
    pub fn add_bond(
        &mut self,
        name: &str,
        slaves: &[NetdevId],
        follows_mac: bool,
    ) -> Result<NetdevId, Refusal> {
        ensure(slaves.len() >= 2, || "a bond needs at least two slaves".into())?;
        for (position, &slave) in slaves.iter().enumerate() {
            let (netdev, name) = (&self.network[slave], self.network[slave].name.as_str());
            let ethernet = netdev.port != 0 && !self.port_at((netdev.device, netdev.port)).infiniband;
            ensure(ethernet, || format!("{name} is not an Ethernet port"))?;
            ensure(netdev.bond == 0 && !slaves[..position].contains(&slave), || {
                format!("{name} is already a slave")
            })?;
            ensure(netdev.address_count == 1, || format!("{name} has addresses, which belong on its bond"))?;
        }
        let id = self.add_netdev(name, self.network[slaves[0]].mac)?;
        (self.0.network[id].active_slave, self.0.network[id].follows_mac) = (slaves[0], follows_mac);
        for &slave in slaves {
            (self.0.network[slave].bond, self.0.network[slave].address_count) = (id, 0);
        }
        self.set_mtu(id, self.network[slaves[0]].mtu).map(|()| id)
    }

    fn ensure_no_slave(&self, id: NetdevId) -> Result<(), Refusal> {
        let (name, bond) = (self.network[id].name.as_str(), self.network[id].bond);
        ensure(bond == 0, || {
            format!("{name} is a slave: change {} instead", self.network[bond].name.as_str())
        })
    }

    /// Gives a netdev an address that no other has.
    pub fn add_address(&mut self, id: NetdevId, address: Address) -> Result<(), Refusal> {
        self.ensure_no_slave(id)?;
        let ip = address.ip();
        ensure(!ip.is_unspecified() && !is_multicast(address.gid), || {
            format!("{ip} is not the address of one host")
        })?;
        if let Some(owner) = self.network.owner(address.gid) {
            return Err(format!("{} already has {ip}", self.network[owner].name.as_str()));
        }
        let netdev = &mut self.0.network[id];
        let free = netdev.addresses.get_mut(usize::from(netdev.address_count));
        *free.ok_or_else(|| format!("a netdev has at most {MAX_ADDRESSES} addresses"))? = address;
        netdev.address_count += 1;
        Ok(())
    }

    /// Takes an address from a netdev.
    pub fn remove_address(&mut self, id: NetdevId, ip: IpAddr) -> Result<(), Refusal> {
        let netdev = &mut self.0.network[id];
        let position = netdev.addresses().iter().position(|address| address.gid == super::gid_of(ip));
        netdev.addresses[position.ok_or_else(|| format!("{} does not have {ip}", netdev.name.as_str()))?..]
            .rotate_left(1);
        netdev.address_count -= 1;
        Ok(())
    }

    /// Sets a netdev's MTU. Its ports take the largest InfiniBand MTU that fits in that.
    pub fn set_mtu(&mut self, id: NetdevId, mtu: u32) -> Result<(), Refusal> {
        self.ensure_no_slave(id)?;
        let members = if self.network[id].port == 0 { self.network.slaves(id) } else { vec![id] };
        let place =
            |state: &Self, member: NetdevId| (state.network[member].device, state.network[member].port);
        let infiniband = self.port_at(place(self, members[0])).infiniband;
        let headers = if infiniband { 0 } else { ROCE_HEADERS };
        let fitting = (1..=5).rev().find(|&code| mtu_bytes(code) + u64::from(headers) <= mtu.into());
        let exact = |&code: &u8| if infiniband { mtu_bytes(code) == mtu.into() } else { mtu <= LOOPBACK_MTU };
        let code = fitting.filter(exact).ok_or_else(|| match infiniband {
            true => format!("an InfiniBand MTU is 256, 512, 1024, 2048 or 4096, not {mtu}"),
            false => format!(
                "a netdev that carries RoCE has an MTU of {} to {LOOPBACK_MTU}, not {mtu}",
                256 + headers
            ),
        })?;
        self.0.network[id].mtu = mtu;
        for member in members {
            let port = place(self, member);
            self.0.network[member].mtu = mtu;
            self.0.port_at_mut(port).mtu = code;
        }
        Ok(())
    }
}
