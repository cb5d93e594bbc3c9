//! The kinds of entry in a GID table.

use core::fmt;
use core::net::IpAddr;

/// What a GID is for. Later kinds make the better choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// Greater for an entry that is more likely to reach a peer: RoCE v2, which routers pass, with IPv4 first and
/// link-local last.
pub fn preference(kind: GidKind, address: IpAddr, index: u32) -> impl Ord {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    (kind, !is_link_local, !address.is_loopback(), address.is_ipv4(), core::cmp::Reverse(index))
}
