//! Netdevs and routes: the machine's, or an emulated fabric's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::survey::attribute;

/// The argument of `--to`.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The netdev behind the `%` of a link-local address.
    pub scope: Option<String>,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().trim_start_matches('[').trim_end_matches(']');
        let (address, scope) =
            text.split_once('%').map_or((text, None), |(address, scope)| (address, Some(scope)));
        let address: IpAddr = address.parse().ok().context(
            "give an IP address or a GID, such as 192.0.2.7. Looking up a name would send a packet",
        )?;
        let peer = Self { address: address.to_canonical(), scope: scope.map(String::from) };
        ensure!(
            !peer.address.is_unspecified() && !peer.address.is_multicast(),
            "that is not the address of one host"
        );
        ensure!(scope.is_none() || is_link_local(peer.address), "only a link-local address takes a %netdev");
        Ok(peer)
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Netdev {
    pub name: String,
    pub mtu: u32,
    /// Empty unless it is a bond.
    pub slaves: Vec<String>,
    pub active_slave: Option<String>,
}

/// The part of `ferroce fabric --json` that is about netdevs.
#[derive(Deserialize)]
pub struct Fabric {
    netdevs: Vec<FabricNetdev>,
}

#[derive(Deserialize)]
struct FabricNetdev {
    #[serde(flatten)]
    netdev: Netdev,
    addresses: Vec<String>,
}

pub enum Network {
    Host,
    Fabric(Fabric),
}

impl Network {
    pub fn netdev(&self, name: &str) -> Option<Netdev> {
        if let Self::Fabric(fabric) = self {
            return fabric.netdevs.iter().map(|it| &it.netdev).find(|netdev| netdev.name == name).cloned();
        }
        let read = |file: &str| attribute(Path::new("/sys/class/net").join(name).join(file));
        Some(Netdev {
            name: name.into(),
            mtu: read("mtu").parse().ok()?,
            slaves: read("bonding/slaves").split_whitespace().map(String::from).collect(),
            active_slave: Some(read("bonding/active_slave")).filter(|slave| !slave.is_empty()),
        })
    }

    /// The address that the routing table sends to `peer` from.
    pub fn source_for(&self, peer: IpAddr) -> Result<IpAddr> {
        if let Self::Fabric(fabric) = self {
            let subnets =
                fabric.netdevs.iter().flat_map(|it| &it.addresses).filter_map(|it| it.parse::<IpNet>().ok());
            let best = subnets
                .rev()
                .filter(|net| net.contains(&peer))
                .max_by_key(|net| (net.addr() == peer, net.prefix_len()));
            return best
                .map(|net| net.addr())
                .context("it is on no subnet of the fabric, which has no router");
        }
        // Connecting a datagram socket only looks the route up.
        const ROCE_PORT: u16 = 4791;
        let any: IpAddr =
            if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((peer, ROCE_PORT))?;
        Ok(socket.local_addr()?.ip())
    }
}
