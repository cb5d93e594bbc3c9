//! The IP side of the emulated machine: netdevs, bonds and addresses, and the GID tables that follow them.
//!
//! All netdevs belong to one host and are connected to one switch, with no router.

mod shape;

use std::net::{IpAddr, Ipv6Addr};

pub use shape::{PortShape, TopologyEditor};
use zerocopy::FromZeros;

use crate::fabric::{
    Gid, GidKind, MAX_DEVICES, MAX_GIDS, MAX_PORTS, Name, Port, State, ipv4_of, is_multicast,
};

/// A netdev for each port, and a bond for each two ports.
const MAX_NETDEVS: usize = MAX_DEVICES * MAX_PORTS * 3 / 2;
/// How many addresses a netdev can have.
pub const MAX_ADDRESSES: usize = 128;
/// The interface index of `lo`, the only one that the real host has too.
pub const LOOPBACK_INDEX: u32 = 1;
/// Far from the real host's interface indexes.
const FIRST_INDEX: u32 = 1000;

/// Why a fabric cannot be given a shape, in words for its user.
pub type Refusal = String;

/// An address of a netdev, in the form of a GID.
#[derive(Clone, Copy, PartialEq, FromZeros)]
pub struct Address {
    gid: [u8; 16],
    /// The prefix length, counted over all 128 bits.
    prefix: u8,
}

/// The GID that stands for an IP address.
pub fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Address {
    /// `prefix` counts the bits of the address's own family.
    pub fn new(address: IpAddr, prefix: u8) -> Self {
        Self {
            gid: gid_of(address),
            prefix: prefix.saturating_add(if address.is_ipv4() { 96 } else { 0 }).min(128),
        }
    }

    /// The address without its prefix.
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    fn covers(&self, gid: [u8; 16]) -> bool {
        let difference = u128::from_be_bytes(self.gid) ^ u128::from_be_bytes(gid);
        difference.leading_zeros() >= self.prefix.into() && ipv4_of(gid).is_some() == self.ip().is_ipv4()
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.ip(), self.prefix - if self.ip().is_ipv4() { 96 } else { 0 })
    }
}

/// A netdev's place in [`Network`], from 1. Zero stands for none.
pub type NetdevId = u8;

/// The netdev of a port, or an active-backup bond of such netdevs.
#[derive(FromZeros)]
#[allow(missing_docs)]
pub struct Netdev {
    pub name: Name,
    pub index: u32,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub device: u8,
    /// Zero for a bond.
    pub port: u8,
    /// The bond that this is a slave of.
    pub bond: NetdevId,
    pub active_slave: NetdevId,
    /// The bond takes the MAC of its active slave (`fail_over_mac=active`).
    pub follows_mac: bool,
    /// Entries of the port's GID table that other network namespaces have.
    holes: [bool; MAX_GIDS],
    address_count: u8,
    addresses: [Address; MAX_ADDRESSES],
}

impl Netdev {
    /// Its addresses, in the order in which they were added.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses[..self.address_count.into()]
    }

    /// The address that it would send from, if `destination` is on one of its subnets.
    pub fn source_for(&self, destination: [u8; 16]) -> Option<[u8; 16]> {
        self.addresses().iter().find(|address| address.covers(destination)).map(|address| address.gid)
    }

    fn has(&self, gid: [u8; 16]) -> bool {
        self.addresses().iter().any(|address| address.gid == gid)
    }

    /// The `fe80::` address that its MAC gives.
    fn link_local(&self) -> Address {
        let [a, b, c, d, e, f] = self.mac;
        Address { gid: [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f], prefix: 64 }
    }
}

/// The netdevs of a fabric.
#[derive(FromZeros)]
pub struct Network {
    /// `net.ipv6.bindv6only`.
    pub bind_v6_only: bool,
    /// A hash of the shape that the fabric was created with.
    pub fingerprint: u64,
    count: u8,
    netdevs: [Netdev; MAX_NETDEVS],
}

impl std::ops::Index<NetdevId> for Network {
    type Output = Netdev;

    fn index(&self, id: NetdevId) -> &Netdev {
        &self.netdevs[usize::from(id) - 1]
    }
}

impl std::ops::IndexMut<NetdevId> for Network {
    fn index_mut(&mut self, id: NetdevId) -> &mut Netdev {
        &mut self.netdevs[usize::from(id) - 1]
    }
}

impl Network {
    /// Every netdev.
    pub fn iter(&self) -> impl Iterator<Item = (NetdevId, &Netdev)> {
        (1..).zip(&self.netdevs[..self.count.into()])
    }

    /// The first netdev that satisfies `wanted`.
    pub fn find(&self, wanted: impl Fn(&Netdev) -> bool) -> Option<NetdevId> {
        self.iter().find(|(_, netdev)| wanted(netdev)).map(|(id, _)| id)
    }

    /// The netdev that has this address.
    pub fn owner(&self, gid: [u8; 16]) -> Option<NetdevId> {
        self.find(|netdev| netdev.has(gid))
    }

    /// Whether the routing table takes a packet that must leave by the interface with this index.
    pub fn has_route(&self, interface: u32, to: [u8; 16]) -> bool {
        let on_link = |netdev: &Netdev| netdev.index == interface && netdev.source_for(to).is_some();
        // IPv4 takes a destination without a route to be on that link.
        ipv4_of(to).is_some() || is_multicast(to) || self.owner(to).or(self.find(on_link)).is_some()
    }

    /// The slaves of a bond.
    pub fn slaves(&self, bond: NetdevId) -> Vec<NetdevId> {
        self.iter().filter(|(_, netdev)| netdev.bond == bond).map(|(id, _)| id).collect()
    }
}

impl State {
    /// The device and port that carry a netdev's traffic now.
    pub fn port_behind(&self, id: NetdevId) -> Option<(u8, u8)> {
        let netdev = &self.network[id];
        match (netdev.port, netdev.active_slave) {
            (0, 0) => None,
            (0, slave) => self.port_behind(slave),
            (port, _) => self.device(netdev.device).present.then_some((netdev.device, port)),
        }
    }

    /// Whether a netdev has a link.
    pub fn has_carrier(&self, id: NetdevId) -> bool {
        self.port_behind(id).is_some_and(|place| self.port_at(place).up)
    }

    /// A port that is known to exist.
    pub fn port_at(&self, (device, port): (u8, u8)) -> &Port {
        &self.device(device).ports[usize::from(port) - 1]
    }

    pub(crate) fn port_at_mut(&mut self, (device, port): (u8, u8)) -> &mut Port {
        &mut self.devices[usize::from(device)].ports[usize::from(port) - 1]
    }

    /// What core/roce_gid_mgmt.c puts in the table of a netdev's port, in its order. A slave has the
    /// default GID of its bond, and the bond's addresses only while it is active.
    fn wanted_gids(&self, id: NetdevId) -> Vec<Gid> {
        let bond = self.network[id].bond;
        let upper = &self.network[if bond == 0 { id } else { bond }];
        let default = upper.link_local().gid;
        let serves = bond == 0 || upper.active_slave == id;
        let mut addresses: Vec<_> = upper
            .addresses()
            .iter()
            .map(|address| address.gid)
            .filter(|&gid| serves && gid != default)
            .collect();
        addresses.sort_by_key(|&gid| ipv4_of(gid).is_none());
        let entries = |address| {
            [GidKind::RoceV1, GidKind::RoceV2].map(|kind| Gid {
                address,
                kind,
                netdev: upper.name,
                ifindex: upper.index,
            })
        };
        [default].into_iter().chain(addresses).flat_map(entries).collect()
    }

    /// Brings each Ethernet port's GIDs and MAC up to date. Gives the port of each entry that changed.
    ///
    /// An entry that stays keeps its index, and a new one takes the first that is free (core/cache.c).
    pub(crate) fn update_gids(&mut self) -> Vec<(u8, u8)> {
        let mut changes = Vec::new();
        for id in 1..=self.network.count {
            let &Netdev { device, port: number, holes, bond, .. } = &self.network[id];
            if number == 0 || self.port_at((device, number)).infiniband {
                continue;
            }
            let (wanted, mac) = (self.wanted_gids(id), self.network[if bond == 0 { id } else { bond }].mac);
            let length = self.device(device).gid_count(self.port_at((device, number)));
            let port = self.port_at_mut((device, number));
            port.mac = mac;
            let table = &mut port.gids[..length];
            for stale in table.iter_mut().filter(|gid| gid.kind != GidKind::Empty && !wanted.contains(gid)) {
                stale.zero();
                changes.push((device, number));
            }
            for gid in wanted {
                let free = (0..length).find(|&index| table[index].kind == GidKind::Empty && !holes[index]);
                if let Some(index) = free.filter(|_| !table.contains(&gid)) {
                    table[index] = gid;
                    changes.push((device, number));
                }
            }
        }
        changes
    }
}
