//! The rules for addresses, and the GID table that they refer to.

use std::fmt;
use std::net::Ipv6Addr;

use ferroce_kernel_abi::uverbs::{
    IB_UVERBS_GID_TYPE_ROCE_V1, IB_UVERBS_GID_TYPE_ROCE_V2, ib_uverbs_gid_entry,
};
use ferroce_verbs_abi::{IBV_QP_ALT_PATH, IBV_QP_AV, ibv_ah_attr, ibv_global_route, ibv_qp_attr};
use libc::EINVAL;

use crate::device::{Device, Link};
use crate::{Result, refuse};

/// The flow label has 20 bits.
pub const FLOW_LABEL_MASK: u32 = 0xf_ffff;
/// RoCE v2 takes its UDP source ports from here up.
const FIRST_UDP_PORT: u16 = 0xc000;

/// What a GID is for. Later kinds make the better choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// An entry of a port's GID table. Entries move when addresses change, so none is ever cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Gid {
    pub index: u32,
    pub address: Ipv6Addr,
    pub kind: GidKind,
    pub netdev_index: u32,
}

impl Gid {
    /// Reads one entry. An empty one is ENODATA.
    pub fn query(device: &Device, port: u8, index: u32) -> Result<Self> {
        let ib_uverbs_gid_entry { gid, gid_type, netdev_ifindex, .. } =
            device.kernel.query_gid(port, index)?;
        let kind = match gid_type {
            IB_UVERBS_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IB_UVERBS_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        let octets: [u8; 16] = zerocopy::transmute!(gid);
        Ok(Self { index, address: octets.into(), kind, netdev_index: netdev_ifindex })
    }

    /// The entries of a port that are in use.
    pub fn table(device: &Device, port: u8) -> impl Iterator<Item = Self> {
        let length = device.kernel.query_port(port).map_or(0, |port| port.gid_tbl_len as u32);
        (0..length).filter_map(move |index| Self::query(device, port, index).ok())
    }

    /// The entry most likely to reach a peer: RoCE v2, which routers pass, with IPv4 first and link-local last.
    pub fn best(table: impl Iterator<Item = Self>) -> Option<Self> {
        table.max_by_key(|gid| {
            let routable = !gid.address.is_unicast_link_local();
            (gid.kind, routable, gid.address.to_ipv4_mapped().is_some(), std::cmp::Reverse(gid.index))
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(out, "{} ({}, {kind})", self.index, self.address.to_canonical())
    }
}

/// The destination GID of a GRH.
pub fn destination(route: &ibv_global_route) -> [u8; 16] {
    // SAFETY: both members of the union are 16 plain bytes.
    unsafe { route.dgid.raw }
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

/// Refuses an address that lacks the GRH that its port needs. `field` is the address's name in the call.
pub fn require_grh(
    device: &Device,
    subject: fmt::Arguments<'_>,
    field: &str,
    address: &ibv_ah_attr,
) -> Result<()> {
    if address.is_global != 0 {
        return Ok(());
    }
    let port = address.port_num;
    let needs = match device.link(port)? {
        Link::InfiniBand => return Ok(()),
        Link::Roce => "is RoCE, where every address needs one",
        Link::InfiniBandWithGrh => "requires one (IBV_QPF_GRH_REQUIRED)",
    };
    let advice = fmt::from_fn(|out| match Gid::best(Gid::table(device, port)) {
        Some(gid) => {
            write!(out, "GID index {gid} would work: pass -g {} to the rdma-core examples.", gid.index)
        }
        None => write!(out, "The port has no GID yet: give its network interface an IP address."),
    });
    Err(refuse!(
        device,
        EINVAL,
        "{subject}: the address has no GRH, and port {port} {needs}. Set {field}.is_global = 1, \
         with grh.dgid and grh.sgid_index. {advice}"
    ))
}

/// Checks the addresses that a change of QP `qp` sets.
pub fn check_paths(device: &Device, qp: u32, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
    if mask & IBV_QP_AV != 0 {
        require_grh(
            device,
            format_args!("QP {qp:#x} cannot take this path"),
            "ah_attr",
            &attributes.ah_attr,
        )?;
    }
    if mask & IBV_QP_ALT_PATH != 0 {
        let alternate = &attributes.alt_ah_attr;
        let subject = format_args!("QP {qp:#x} cannot take an alternate path");
        let port = alternate.port_num.max(1);
        if device.link(port)? == Link::Roce {
            return Err(refuse!(
                device,
                EINVAL,
                "{subject}: port {port} is RoCE, and RoCE has none. Leave IBV_QP_ALT_PATH out of attr_mask."
            ));
        }
        require_grh(device, subject, "alt_ah_attr", alternate)?;
    }
    Ok(())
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
