//! Address vectors, which a datagram's WQE carries whole. The kernel has no part in them.

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::ibv_ah_attr;

use crate::device::{Device, FLOW_LABEL_MASK, Gid, Link};
use crate::ffi::dgid;
use crate::{Error, Result};

/// The NIC has `verbs.h`'s rates in their order, but this much higher.
const RATE_OFFSET: u8 = 5;

/// Linux asks this of the address handles that it sees.
fn has_family(source: Gid, destination: [u8; 16]) -> bool {
    let destination = std::net::Ipv6Addr::from(destination).to_canonical();
    destination.is_multicast() || destination.is_ipv4() == source.address.to_canonical().is_ipv4()
}

pub fn create(device: &Device, pd: u32, wanted: &ibv_ah_attr) -> Result<AddressVector> {
    let (route, roce) = (&wanted.grh, device.link(wanted.port_num)? == Link::Roce);
    let mut vector = AddressVector {
        port_pd: (u32::from(wanted.port_num) << 24 | pd).into(),
        static_rate: if wanted.static_rate == 0 { 0 } else { wanted.static_rate.wrapping_add(RATE_OFFSET) },
        level_class_flow: (u32::from(wanted.sl) << if roce { 29 } else { 28 }).into(),
        ..Default::default()
    };
    if wanted.is_global != 0 {
        (vector.grh_path_bits, vector.gid_index) = (AV_HAS_GRH, route.sgid_index);
        (vector.hop_limit, vector.remote_gid) = (route.hop_limit, dgid(route));
        vector.level_class_flow |= u32::from(route.traffic_class) << 20 | route.flow_label & FLOW_LABEL_MASK;
    }
    if !roce {
        vector.grh_path_bits |= wanted.src_path_bits & !AV_HAS_GRH;
        vector.remote_lid.set(wanted.dlid);
        return Ok(vector);
    }
    // libibverbs reads the source GID itself, and fails on an empty one, but it may accept one of the wrong family.
    // The first table only tells whether that is worth a system call: a refusal rests on a fresh entry.
    let first = device.first_gids().get(wanted.port_num, route.sgid_index.into());
    let check = || {
        let source = Gid::query(&device.kernel, wanted.port_num, route.sgid_index.into())?;
        if has_family(source, vector.remote_gid) { Ok(()) } else { Err(Error(libc::EINVAL)) }
    };
    if !first.is_some_and(|source| has_family(source, vector.remote_gid)) {
        check()?;
    }
    let (mac, vlan) =
        device.library.resolve_neighbour(*wanted).map_err(|error| check().err().unwrap_or(error))?;
    vector.remote_mac = mac;
    if let Some(vlan) = vlan {
        vector.port_pd |= AV_HAS_VLAN;
        vector.vlan.set(u16::from(wanted.sl) << 13 | vlan);
    }
    Ok(vector)
}
