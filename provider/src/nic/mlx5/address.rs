//! Address vectors, which a datagram's WQE carries whole.

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use crate::Result;
use crate::device::{Device, FLOW_LABEL_MASK, Gid, GidKind, Link, udp_source_port};
use crate::ffi::dgid;
use crate::uverbs::DriverData;

pub fn create(device: &Device, pd: u32, wanted: &ibv_ah_attr) -> Result<(Option<u32>, AddressVector)> {
    let (route, roce) = (&wanted.grh, device.link(wanted.port_num)? == Link::Roce);
    let mut vector = AddressVector { rate_level: static_rate(wanted.static_rate) << 4, ..Default::default() };
    if wanted.is_global != 0 {
        let source = u32::from(route.sgid_index) << AV_GID_INDEX_SHIFT;
        vector
            .grh_gid_flow
            .set(if roce { 0 } else { AV_HAS_GRH } | source | route.flow_label & FLOW_LABEL_MASK);
        (vector.traffic_class, vector.hop_limit) = (route.traffic_class, route.hop_limit);
        vector.remote_gid = dgid(route);
    }
    if !roce {
        vector.rate_level |= wanted.sl & 0xf;
        vector.source_path_bits = wanted.src_path_bits & 0x7f;
        vector.remote_lid.set(wanted.dlid);
        return Ok((None, vector));
    }
    vector.rate_level |= (wanted.sl & 7) << 1;
    if Gid::query(&device.kernel, wanted.port_num, route.sgid_index.into())?.kind == GidKind::RoceV2 {
        vector.remote_lid.set(udp_source_port(route.flow_label));
    }
    let mut answer = mlx5_ib_create_ah_resp::default();
    let handle = device.kernel.create_ah(pd, wanted, DriverData::new(&(), &mut answer))?;
    vector.remote_mac = answer.dmac;
    Ok((Some(handle), vector))
}

/// The NIC knows the first nine rates, in `verbs.h`'s order from 7 up. Others round up to one of those.
fn static_rate(rate: u8) -> u8 {
    let known = match u32::from(rate) {
        rate @ IBV_RATE_2_5_GBPS..=IBV_RATE_120_GBPS => rate,
        IBV_RATE_14_GBPS => IBV_RATE_20_GBPS,
        IBV_RATE_25_GBPS | IBV_RATE_28_GBPS => IBV_RATE_30_GBPS,
        IBV_RATE_50_GBPS | IBV_RATE_56_GBPS => IBV_RATE_60_GBPS,
        IBV_RATE_100_GBPS | IBV_RATE_112_GBPS => IBV_RATE_120_GBPS,
        _ => return 0,
    };
    (known - IBV_RATE_2_5_GBPS) as u8 + 7
}
