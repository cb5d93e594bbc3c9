//! A port's GID table.

use std::fmt;
use std::net::Ipv6Addr;

pub use ferroce_kernel_abi::gid::GidKind;
use ferroce_kernel_abi::gid::preference;
use ferroce_kernel_abi::uverbs::{
    IB_UVERBS_GID_TYPE_ROCE_V1, IB_UVERBS_GID_TYPE_ROCE_V2, ib_uverbs_gid_entry,
};

use crate::Result;
use crate::hw::heap;
use crate::uverbs::Kernel;

/// The flow label has 20 bits.
pub const FLOW_LABEL_MASK: u32 = 0xf_ffff;
/// RoCE v2 takes its UDP source ports from here up.
const FIRST_UDP_PORT: u16 = 0xc000;

/// An entry of a port's GID table. Entries move when addresses change, so no packet is ever built from a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u32,
    pub address: Ipv6Addr,
    pub kind: GidKind,
    pub netdev_index: u32,
}

impl From<&ib_uverbs_gid_entry> for Gid {
    fn from(entry: &ib_uverbs_gid_entry) -> Self {
        let kind = match entry.gid_type {
            IB_UVERBS_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IB_UVERBS_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        let octets: [u8; 16] = zerocopy::transmute!(entry.gid);
        Self { index: entry.gid_index, address: octets.into(), kind, netdev_index: entry.netdev_ifindex }
    }
}

impl Gid {
    /// Reads one entry. An empty one is ENODATA.
    pub fn query(kernel: &Kernel, port: u8, index: u32) -> Result<Self> {
        kernel.query_gid(port, index).map(|entry| Self::from(&entry))
    }

    /// The entry most likely to reach a peer.
    pub fn best(table: impl Iterator<Item = Self>) -> Option<Self> {
        table.max_by_key(|gid| preference(gid.kind, gid.address.to_canonical(), gid.index))
    }

    /// Whether it has the family and the scope of `peer`.
    pub fn suits(&self, peer: Ipv6Addr) -> bool {
        let class = |ip: Ipv6Addr| (ip.to_ipv4_mapped().is_some(), ip.is_unicast_link_local());
        !peer.is_unspecified() && class(self.address) == class(peer)
    }

    /// Whether the two differ at most in their place.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.address, self.kind) == (other.address, other.kind)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({}, {})", self.index, self.address.to_canonical(), self.kind)
    }
}

/// The entries that were in use at one time, on all ports of a device.
#[derive(Default)]
pub struct GidTable(Box<[ib_uverbs_gid_entry]>);

impl GidTable {
    /// One system call, unless the device has hundreds of addresses.
    pub fn read(kernel: &Kernel) -> Result<Self> {
        let with_room = |room| {
            let mut entries = heap::zeroed(room)?;
            let count = kernel.query_gid_table(&mut entries)?;
            heap::collect(entries.iter().take(count).copied()).map(Self)
        };
        // An attribute's length has 16 bits.
        with_room(128).or_else(|_| with_room(usize::from(u16::MAX) / size_of::<ib_uverbs_gid_entry>()))
    }

    /// Those of one port.
    pub fn of_port(&self, port: u8) -> impl Iterator<Item = Gid> + Clone {
        self.0.iter().filter(move |entry| entry.port_num == port.into()).map(Gid::from)
    }

    /// One entry, if it was in use.
    pub fn get(&self, port: u8, index: u32) -> Option<Gid> {
        self.0.iter().find(|entry| (entry.gid_index, entry.port_num) == (index, port.into())).map(Gid::from)
    }
}

/// The UDP source port of a RoCE v2 flow. Without a flow label it is random, to spread flows over paths.
pub fn udp_source_port(flow_label: u32) -> u16 {
    use std::hash::{BuildHasher, RandomState};
    let entropy = match flow_label & FLOW_LABEL_MASK {
        0 => RandomState::new().hash_one(()) as u32,
        label => label ^ label >> 14,
    };
    FIRST_UDP_PORT | entropy as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_gid_is_routable_roce_v2() {
        let table =
            ["fe80::1", "2001:db8::1", "::ffff:192.0.2.1", "::ffff:192.0.2.2"].iter().flat_map(|address| {
                [GidKind::RoceV1, GidKind::RoceV2].map(|kind| (address.parse().unwrap(), kind))
            });
        let table =
            table.zip(0..).map(|((address, kind), index)| Gid { index, address, kind, netdev_index: 1 });
        let best = |entries| Gid::best(table.clone().take(entries)).map(|gid| gid.to_string());
        assert_eq!(best(8).unwrap(), "5 (192.0.2.1, RoCE v2)");
        assert_eq!(best(4).unwrap(), "3 (2001:db8::1, RoCE v2)");
        assert_eq!(best(1).unwrap(), "0 (fe80::1, RoCE v1)");
        assert_eq!(best(0), None);
    }

    #[test]
    fn a_flow_label_folds_into_the_udp_port_range() {
        assert_eq!(udp_source_port(0x0_0001), 0xc001);
        assert_eq!(udp_source_port(0xf_ffff), 0xffc0);
        assert!(udp_source_port(0) >= FIRST_UDP_PORT);
    }
}
