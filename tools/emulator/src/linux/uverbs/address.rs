//! Address handles, paths and multicast groups (core/verbs.c).

use ferroce_kernel_abi::uverbs::*;

use super::Call;
use crate::fabric::{GidKind, Membership, Path, QpState, Transport, ipv4_of, is_multicast};
use crate::linux::driver::Driver;
use crate::{Errno, Result, require};

/// The hop limit of the route that neighbour resolution finds. It replaces the program's.
const ROUTE_HOP_LIMIT: u8 = 64;

/// `rdma_check_ah_attr` and `rdma_fill_sgid_attr`.
pub(super) fn check(call: &Call, address: &ib_uverbs_qp_dest) -> Result<Path> {
    let (port, global) = (call.nic().port(address.port_num)?, address.is_global != 0);
    require(global || port.infiniband && !port.grh_required, Errno::INVAL)?;
    if global {
        // `rdma_get_gid_attr` in core/cache.c.
        require(usize::from(address.sgid_index) < call.nic().gid_count(port), Errno::INVAL)?;
        port.gid(address.sgid_index).ok_or(Errno::NODATA)?;
    }
    Ok(Path {
        port: address.port_num,
        global,
        source_index: address.sgid_index,
        destination: address.dgid,
        destination_lid: address.dlid,
        destination_mac: [0; 6],
        service_level: address.sl,
        traffic_class: address.traffic_class,
        hop_limit: address.hop_limit,
        flow_label: address.flow_label,
    })
}

/// `ib_resolve_eth_dmac`, and `rdma_addr_find_l2_eth_by_grh` in core/addr.c.
pub(super) fn resolve(call: &Call, mut path: Path) -> Result<Path> {
    let port = call.nic().port(path.port)?;
    if port.infiniband {
        return Ok(path);
    }
    let (source, to) = (port.gid(path.source_index).ok_or(Errno::NODATA)?, path.destination);
    path.destination_mac = if is_multicast(to) {
        match ipv4_of(to) {
            Some(_) => [0x01, 0x00, 0x5e, to[13] & 0x7f, to[14], to[15]],
            None => [0x33, 0x33, to[12], to[13], to[14], to[15]],
        }
    } else if source.kind == GidKind::RoceV1 && to.starts_with(&[0xfe, 0x80, 0, 0, 0, 0, 0, 0]) {
        [to[8] ^ 2, to[9], to[10], to[13], to[14], to[15]]
    } else {
        require(ipv4_of(source.address).is_some() == ipv4_of(to).is_some(), Errno::INVAL)?;
        require(call.machine.fabric.network.has_route(source.ifindex, to), Errno::NETUNREACH)?;
        path.hop_limit = ROUTE_HOP_LIMIT;
        call.machine.fabric.neighbour(to).ok_or(Errno::TIMEDOUT)?
    };
    Ok(path)
}

impl super::UverbsFile {
    /// The MAC of a peer, as the kernel's neighbour table would give it to libibverbs. A source that no
    /// interface has is EINVAL, and a peer that cannot be found EHOSTUNREACH.
    pub fn neighbour(&self, port_num: u8, sgid_index: u8, dgid: [u8; 16]) -> Result<[u8; 6]> {
        let address = ib_uverbs_qp_dest { port_num, sgid_index, dgid, is_global: 1, ..Default::default() };
        self.call(|call, _| {
            let path = check(call, &address).map_err(|_| Errno::INVAL)?;
            resolve(call, path).map(|path| path.destination_mac).map_err(|_| Errno::HOSTUNREACH)
        })
    }
}

pub(super) fn create_ah(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let ib_uverbs_create_ah { pd_handle, attr, .. } = call.arguments.request()?;
    call.nic().port(attr.port_num)?;
    call.parent(UVERBS_OBJECT_PD, pd_handle)?;
    let ib_uverbs_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = attr.grh;
    let ib_uverbs_ah_attr { dlid, sl, src_path_bits, static_rate, is_global, port_num, .. } = attr;
    #[rustfmt::skip]
    let address = ib_uverbs_qp_dest {
        dgid, flow_label, dlid, reserved: 0, sgid_index, hop_limit, traffic_class, sl, src_path_bits, static_rate,
        is_global, port_num,
    };
    let path = resolve(call, check(call, &address)?)?;
    driver.create_ah(call, &path)?;
    let ah_handle = call.insert(UVERBS_OBJECT_AH, 0);
    call.arguments.respond(ib_uverbs_create_ah_resp { ah_handle, driver_data: [] })
}

/// Reads an attach or a detach request, which have the same layout.
fn membership(call: &mut Call) -> Result<(u32, Membership)> {
    let ib_uverbs_attach_mcast { gid, qp_handle, mlid, .. } = call.arguments.request()?;
    Ok((qp_handle, Membership { group: gid, lid: mlid, qpn: call.number(UVERBS_OBJECT_QP, qp_handle)? }))
}

/// `ib_attach_mcast` and `is_valid_mcast_lid`.
pub(super) fn attach(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let (handle, wanted) = membership(call)?;
    if call.objects.get(UVERBS_OBJECT_QP, handle)?.groups.iter().any(|(joined, _)| *joined == wanted) {
        return Ok(());
    }
    require(call.model().attributes().base.max_mcast_grp > 0, Errno::OPNOTSUPP)?;
    let (qp, nic) = (&call.machine.fabric.qps[wanted.qpn], call.nic());
    let needs_lid = match qp.state {
        QpState::Reset => nic.ports[..nic.port_count.into()].iter().all(|port| port.infiniband),
        _ => nic.port(qp.attributes.port_num)?.infiniband,
    };
    let lid_fits = !needs_lid || (0xc000..0xffff).contains(&wanted.lid);
    require(is_multicast(wanted.group) && qp.transport == Transport::Ud && lid_fits, Errno::INVAL)?;
    let me = call.machine.me;
    let number = call.machine.fabric.memberships.insert(me, wanted)?;
    call.objects.get(UVERBS_OBJECT_QP, handle)?.groups.push((wanted, number));
    Ok(())
}

pub(super) fn detach(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let (handle, wanted) = membership(call)?;
    let groups = &mut call.objects.get(UVERBS_OBJECT_QP, handle)?.groups;
    let position = groups.iter().position(|(joined, _)| *joined == wanted).ok_or(Errno::INVAL)?;
    call.machine.fabric.memberships.remove(groups.swap_remove(position).1);
    Ok(())
}
