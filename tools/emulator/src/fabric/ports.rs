//! Devices, their ports and GID tables, and which ports can reach each other.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::FromZeros;

use super::State;
use super::counters::Counters;
use crate::{Errno, Result};

/// How many devices a fabric can have.
pub const MAX_DEVICES: usize = 16;
/// How many ports a device can have.
pub const MAX_PORTS: usize = 2;
/// The longest GID table of any model.
pub const MAX_GIDS: usize = 256;

/// A short name, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
pub struct Name([u8; 32]);

impl Name {
    /// Fails on a name of more than 32 bytes.
    pub fn new(text: &str) -> Result<Self> {
        let mut name = Self::new_zeroed();
        name.0.get_mut(..text.len()).ok_or(Errno::NAMETOOLONG)?.copy_from_slice(text.as_bytes());
        Ok(name)
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

/// The protocol that a GID table entry selects.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum GidKind {
    Empty = 0,
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// An entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[allow(missing_docs)]
pub struct Gid {
    pub address: [u8; 16],
    pub kind: GidKind,
    pub netdev: Name,
    pub ifindex: u32,
}

/// The IPv4 address that a GID stands for, if any.
#[inline]
pub fn ipv4_of(gid: [u8; 16]) -> Option<Ipv4Addr> {
    Ipv6Addr::from(gid).to_ipv4_mapped()
}

/// Whether a GID names a multicast group (`rdma_is_multicast_addr` in include/rdma/ib_addr.h).
pub fn is_multicast(gid: [u8; 16]) -> bool {
    gid[0] == 0xff || ipv4_of(gid).is_some_and(|address| address.is_multicast())
}

/// One port of a device.
#[derive(FromZeros)]
#[allow(missing_docs)]
pub struct Port {
    pub infiniband: bool,
    pub up: bool,
    /// An InfiniBand port that reports `IBV_QPF_GRH_REQUIRED`.
    pub grh_required: bool,
    /// The active MTU, as `enum ib_mtu`.
    pub mtu: u8,
    pub lid: u16,
    pub mac: [u8; 6],
    pub gids: [Gid; MAX_GIDS],
    pub(super) counters: Counters,
}

/// The bytes in an `enum ib_mtu`.
pub fn mtu_bytes(mtu: u8) -> u64 {
    128 << mtu.min(5)
}

impl Port {
    /// The entry at `index`, unless it is empty.
    pub fn gid(&self, index: u8) -> Option<&Gid> {
        Some(&self.gids[usize::from(index)]).filter(|gid| gid.kind != GidKind::Empty)
    }
}

/// What the fabric has to know of a device's model.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct ModelFacts {
    /// Its place in the list of models.
    pub index: u8,
    pub name: Name,
    pub max_ports: u8,
    pub roce_gids: usize,
    pub infiniband_gids: usize,
    /// Bits that its driver adds to the number of an XRC receive QP.
    pub xrc_target_mark: u32,
}

/// One NIC.
#[derive(FromZeros)]
#[allow(missing_docs)]
pub struct Device {
    pub present: bool,
    pub(crate) model: ModelFacts,
    pub name: Name,
    pub guid: [u8; 8],
    pub port_count: u8,
    pub ports: [Port; MAX_PORTS],
}

impl Device {
    /// A port by its number, which starts at 1.
    #[inline(always)]
    pub fn port(&self, number: u8) -> Result<&Port> {
        self.ports[..self.port_count.into()].get(usize::from(number).wrapping_sub(1)).ok_or(Errno::INVAL)
    }

    /// The length of a port's GID table.
    pub fn gid_count(&self, port: &Port) -> usize {
        if port.infiniband { self.model.infiniband_gids } else { self.model.roce_gids }
    }
}

/// Where a packet goes, and what its headers hold.
#[derive(Clone, Copy, Debug, FromZeros)]
#[allow(missing_docs)]
pub struct Path {
    pub port: u8,
    /// There is a GRH, as there always is on RoCE.
    pub global: bool,
    pub source_index: u8,
    pub destination: [u8; 16],
    pub destination_lid: u16,
    pub destination_mac: [u8; 6],
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

impl State {
    /// The devices that are present, with their indexes.
    pub fn devices(&self) -> impl Iterator<Item = (u8, &Device)> {
        (0..).zip(&self.devices).filter(|(_, device)| device.present)
    }

    /// A device by its index.
    #[inline(always)]
    pub fn device(&self, index: u8) -> &Device {
        &self.devices[usize::from(index)]
    }

    /// The MAC of the Ethernet port that answers neighbour resolution for `address`.
    pub fn neighbour(&self, address: [u8; 16]) -> Option<[u8; 6]> {
        let mut ports = self.devices().flat_map(|(_, device)| &device.ports[..device.port_count.into()]);
        let has_it = |gid: &Gid| gid.kind != GidKind::Empty && gid.address == address;
        ports.find(|port| port.up && !port.infiniband && port.gids.iter().any(has_it)).map(|port| port.mac)
    }

    /// The two ports, if packets on `path` from device `from` can get to port `to` at all.
    #[inline(always)]
    pub fn link(&self, from: u8, path: &Path, to: (u8, u8)) -> Option<(&Port, &Port)> {
        let live = |device: u8, port| {
            Some(self.device(device)).filter(|device| device.present)?.port(port).ok().filter(|port| port.up)
        };
        let (source, target) = (live(from, path.port)?, live(to.0, to.1)?);
        let headed = if path.global { source.gid(path.source_index).is_some() } else { source.infiniband };
        (headed && source.infiniband == target.infiniband).then_some((source, target))
    }

    /// The RoCE version of packets on `path` from device `from`, if they have a GRH.
    #[inline(always)]
    pub fn version(&self, from: u8, path: &Path) -> Option<GidKind> {
        let port = self.device(from).port(path.port).ok().filter(|port| path.global && !port.infiniband)?;
        Some(port.gid(path.source_index)?.kind)
    }

    /// The largest payload of a packet on `path` from device `from`, if port `to` is its destination.
    #[inline(always)]
    pub fn route(&self, from: u8, path: &Path, to: (u8, u8)) -> Option<u64> {
        let (source, target) = self.link(from, path, to)?;
        let kind = source.gids[usize::from(path.source_index)].kind;
        let by_gid =
            !path.global || target.gids.iter().any(|gid| gid.address == path.destination && gid.kind == kind);
        let by_lid = !target.infiniband || target.lid == path.destination_lid;
        (by_gid && by_lid).then(|| mtu_bytes(source.mtu.min(target.mtu)))
    }
}
