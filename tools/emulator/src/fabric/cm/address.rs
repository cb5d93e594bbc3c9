//! The socket address of an rdma_cm id.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::fabric::network::gid_of;
use crate::{Errno, Result, require};

const INET: u16 = libc::AF_INET as u16;
const INET6: u16 = libc::AF_INET6 as u16;

/// A `sockaddr_in6`, or a `sockaddr_in` in its first bytes, or zeros.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SocketAddress {
    family: u16,
    pub(crate) port: U16,
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl SocketAddress {
    /// Reads an address in a command, without the bytes that its family does not use.
    pub(crate) fn parse(raw: [u32; 7]) -> Result<Self> {
        let raw: Self = zerocopy::transmute!(raw);
        require(matches!(raw.family, INET | INET6), Errno::INVAL)?;
        Ok(Self::new(raw.ip(), raw.port(), raw.scope))
    }

    pub(crate) fn new(ip: IpAddr, port: u16, scope: u32) -> Self {
        let blank = Self { port: port.into(), ..Self::new_zeroed() };
        match ip {
            IpAddr::V4(ip) => Self { family: INET, ipv4: ip.octets(), ..blank },
            IpAddr::V6(ip) => Self { family: INET6, ipv6: ip.octets(), scope, ..blank },
        }
    }

    /// The wildcard address of this one's family, with port 0.
    pub(crate) fn wildcard(&self) -> Self {
        Self { family: self.family, ..Self::new_zeroed() }
    }

    pub(crate) fn ip(&self) -> IpAddr {
        if self.family == INET6 { self.ipv6.into() } else { self.ipv4.into() }
    }

    pub(crate) fn gid(&self) -> [u8; 16] {
        gid_of(self.ip())
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.get()
    }

    pub(crate) fn same_family(&self, other: &Self) -> bool {
        self.family == other.family
    }

    /// The interface index of a link-local address.
    pub(crate) fn scope(&self) -> Option<u32> {
        Ipv6Addr::from(self.ipv6).is_unicast_link_local().then_some(self.scope)
    }

    /// This port number, with the IP address that a GID stands for.
    pub(crate) fn moved_to(&self, gid: [u8; 16], scope: u32) -> Self {
        Self::new(Ipv6Addr::from(gid).to_canonical(), self.port(), scope)
    }
}

impl std::fmt::Display for SocketAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        SocketAddr::new(self.ip(), self.port()).fmt(f)
    }
}
