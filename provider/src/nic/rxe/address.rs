//! Address handles.

use std::net::{IpAddr, Ipv6Addr};

use ferroce_kernel_abi::rxe::*;
use ferroce_verbs_abi::ibv_ah_attr;

use crate::Result;
use crate::device::{Device, Gid};
use crate::ffi::dgid;
use crate::uverbs::{DriverData, Kind};

/// From Linux 5.16 a WQE names its address by number. Before that it carries all of it.
pub struct Address {
    pub number: u32,
    pub vector: AddressVector,
}

fn socket_address(gid: Ipv6Addr) -> SocketAddress {
    match gid.to_canonical() {
        IpAddr::V4(ip) => {
            SocketAddress { family: libc::AF_INET as u16, ipv4: ip.octets(), ..Default::default() }
        }
        IpAddr::V6(ip) => {
            SocketAddress { family: libc::AF_INET6 as u16, ipv6: ip.octets(), ..Default::default() }
        }
    }
}

fn whole_vector(device: &Device, wanted: &ibv_ah_attr) -> Result<AddressVector> {
    let remote_gid = dgid(&wanted.grh);
    let ipv4 = Ipv6Addr::from(remote_gid).to_ipv4_mapped().is_some();
    Ok(convert!(wanted.grh => AddressVector {
        flow_label, hop_limit, traffic_class;
        port: wanted.port_num,
        network: if ipv4 { RXE_NETWORK_TYPE_IPV4 } else { RXE_NETWORK_TYPE_IPV6 } as u8,
        remote_mac: device.library.resolve_neighbour(*wanted)?.0,
        remote_gid: remote_gid,
        gid_index: wanted.grh.sgid_index,
        source: socket_address(Gid::query(&device.kernel, wanted.port_num, wanted.grh.sgid_index.into())?.address),
        destination: socket_address(remote_gid.into()),
    }))
}

pub fn create(device: &'static Device, pd: u32, wanted: &ibv_ah_attr) -> Result<(Option<u32>, Address)> {
    let mut answer = rxe_create_ah_resp::default();
    let object =
        device.kernel.own(Kind::AH, device.kernel.create_ah(pd, wanted, DriverData::new(&(), &mut answer))?);
    let vector = if answer.ah_num == 0 { whole_vector(device, wanted)? } else { AddressVector::default() };
    Ok((Some(object.keep()), Address { number: answer.ah_num, vector }))
}
