//! Address handles.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::ibv_ah_attr;

use super::Hns;
use super::encode::Level;
use crate::device::{FLOW_LABEL_MASK, Gid, GidKind, udp_source_port};
use crate::ffi::dgid;
use crate::uverbs::{DriverData, Kind};
use crate::{Result, decline, refuse};

pub struct Address {
    /// With all but the request's own fields filled in.
    pub wqe: DatagramWqe,
    pub level: Level,
}

pub fn create(
    nic: &Hns,
    (pd, pd_number): (u32, u32),
    wanted: &ibv_ah_attr,
) -> Result<(Option<u32>, Address)> {
    let (device, route) = (nic.device, &wanted.grh);
    if nic.is_hip08() {
        return Err(decline!(device, libc::EOPNOTSUPP, "hip08 has only RC QPs, and so no address handles."));
    }
    let is_v2 = Gid::query(&device.kernel, wanted.port_num, route.sgid_index.into())?.kind == GidKind::RoceV2;
    let mut answer = hns_roce_ib_create_ah_resp::default();
    let created = device.kernel.create_ah(pd, wanted, DriverData::new(&(), &mut answer));
    let answer = in_linux_layout(answer);
    let level = if answer.tc_mode == LEVEL_FROM_DSCP { answer.priority } else { wanted.sl };
    let checked = check_level(nic, level);
    let object = device.kernel.own(Kind::AH, created?);
    checked?;
    // Linux 6.1 does not tell the MAC.
    let remote_mac =
        if answer.dmac == [0; 6] { device.library.resolve_neighbour(*wanted)?.0 } else { answer.dmac };
    let template = DatagramWqe {
        sges_pd: pd_number & LOW_24_BITS,
        source_port: u32::from(udp_source_port(route.flow_label)) << 16,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class >> if is_v2 { 2 } else { 0 },
        level_flow: u32::from(level) << 20 | route.flow_label & FLOW_LABEL_MASK,
        remote_mac,
        gid_index: route.sgid_index.into(),
        remote_gid: dgid(route),
        ..Default::default()
    };
    Ok((Some(object.keep()), Address { wqe: template, level: Level::new(level.into()) }))
}

/// Before it had a reset page, openEuler's driver answered with `priority` and `tc_mode` first, and no MAC.
/// No NIC's address ends in four zero bytes, so that tells the two layouts apart.
fn in_linux_layout(answer: hns_roce_ib_create_ah_resp) -> hns_roce_ib_create_ah_resp {
    match answer {
        hns_roce_ib_create_ah_resp { dmac: [priority, tc_mode, 0, 0, 0, 0], priority: 0, tc_mode: 0 } => {
            hns_roce_ib_create_ah_resp { dmac: [0; 6], priority, tc_mode }
        }
        _ => answer,
    }
}

/// Refuses a service level that a doorbell has no room for.
pub fn check_level(nic: &Hns, level: u8) -> Result<()> {
    match level {
        ..=HIGHEST_LEVEL => Ok(()),
        _ => Err(refuse!(
            nic.device,
            libc::EINVAL,
            "ah_attr.sl is {level}, and the highest is {HIGHEST_LEVEL}."
        )),
    }
}
