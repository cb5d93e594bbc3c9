//! `FERROCE_LOG=debug`. The data path has no test for it: the boundary installs other functions, which call these.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_verbs_abi::*;

use super::names::{ACCESS, ATTRIBUTES, QP_TYPES, STATES, STATUSES, mtu_bytes};
use super::{Level, Region, enabled, log};
use crate::address::destination;
use crate::device::Device;
use crate::nic::{Nic, Wqe};
use crate::verbs::Queues;

macro_rules! trace {
    ($device:expr, $($what:tt)+) => { log(Level::Debug, format_args!("{}: {}", $device.name, format_args!($($what)+))) };
}

/// Shows the WQEs that have been published since the last call, as the ring has them.
pub fn sent<N: Nic>(device: &Device, queues: &Queues<N>) {
    let (sender, origin) = (queues.sender.lock(), &queues.origin);
    let published = sender.window.head;
    let new =
        published.wrapping_sub(origin.facts.traced.swap(published, Relaxed)).min(sender.window.capacity());
    let mut requests = Vec::new();
    if requests.try_reserve_exact(new as usize).is_ok() {
        requests.extend(N::sent_requests(&sender.queue, origin, published).take(new as usize));
    }
    for request in requests.iter().rev() {
        trace!(
            device,
            "QP {:#x}: WQE {request}{}",
            origin.number,
            if request.signaled { ", signaled" } else { "" }
        );
    }
}

/// Shows a receive that a QP, or else an SRQ, has taken.
pub fn receive(device: &Device, qp: Option<u32>, id: u64, scatter: &[ibv_sge]) {
    let request = Wqe::new(None, id).with_sges(scatter.iter().copied());
    match qp {
        Some(qp) => trace!(device, "QP {qp:#x}: WQE {request}"),
        None => trace!(device, "SRQ: WQE {request}"),
    }
}

/// Shows a completion.
pub fn completion(device: &Device, completion: &ibv_wc) {
    let ibv_wc { qp_num, wr_id, status, opcode, byte_len, wc_flags, vendor_err, .. } = *completion;
    let rest = fmt::from_fn(|out| {
        let name = match opcode {
            _ if status != IBV_WC_SUCCESS => return write!(out, "vendor code {vendor_err:#x}"),
            IBV_WC_SEND => "SEND",
            IBV_WC_RDMA_WRITE => "RDMA_WRITE",
            IBV_WC_RDMA_READ => "RDMA_READ",
            IBV_WC_COMP_SWAP => "COMP_SWAP",
            IBV_WC_FETCH_ADD => "FETCH_ADD",
            IBV_WC_BIND_MW => "BIND_MW",
            IBV_WC_LOCAL_INV => "LOCAL_INV",
            IBV_WC_RECV => "RECV",
            IBV_WC_RECV_RDMA_WITH_IMM => "RECV_RDMA_WITH_IMM",
            other => return write!(out, "opcode {other}"),
        };
        write!(out, "{name}, byte_len {byte_len}, wc_flags {wc_flags:#x}")
    });
    trace!(device, "QP {qp_num:#x}: CQE (wr_id {wr_id:#x}) {}, {rest}", STATUSES.of(status));
}

/// Shows a new region.
pub fn region(device: &Device, region: &Region) {
    let (Region { lkey, rkey, .. }, access) = (region, ACCESS.bits("", region.access));
    trace!(device, "region of {region}: lkey {lkey:#x}, rkey {rkey:#x}, {access}");
}

/// Shows a new CQ.
pub fn cq(device: &Device, entries: u32) {
    trace!(device, "CQ of {entries} entries");
}

/// Shows a new QP.
pub fn qp(device: &Device, number: u32, kind: ibv_qp_type, sizes: &ibv_qp_cap) {
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = sizes;
    trace!(
        device,
        "{} QP {number:#x}: max_send_wr {max_send_wr}, max_recv_wr {max_recv_wr}, max_send_sge {max_send_sge}, \
         max_recv_sge {max_recv_sge}, max_inline_data {max_inline_data}",
        QP_TYPES.of(kind)
    );
}

fn path(address: &ibv_ah_attr) -> impl fmt::Display {
    fmt::from_fn(|out| {
        let ibv_ah_attr { port_num, dlid, sl, grh, is_global, .. } = address;
        write!(out, "port {port_num}, dlid {dlid:#x}, sl {sl}")?;
        let (ibv_global_route { sgid_index, hop_limit, traffic_class, .. }, to) =
            (grh, Ipv6Addr::from(destination(grh)).to_canonical());
        match is_global {
            0 => write!(out, ", no GRH"),
            _ => write!(
                out,
                ", GID index {sgid_index} to {to}, hop limit {hop_limit}, traffic class {traffic_class}"
            ),
        }
    })
}

/// Shows the address that a handle is asked for.
pub fn address(device: &Device, address: &ibv_ah_attr) {
    trace!(device, "address: {}", path(address));
}

/// Shows a change of a QP that is about to be made.
pub fn change(device: &Device, number: u32, attributes: &ibv_qp_attr, mask: u32) {
    if !enabled(Level::Debug) {
        return;
    }
    let values = fmt::from_fn(|out| {
        let given: [(u32, &str, &dyn fmt::Display); 6] = [
            (IBV_QP_STATE, "to", &STATES.of(attributes.qp_state)),
            (IBV_QP_AV, "on", &path(&attributes.ah_attr)),
            (IBV_QP_PATH_MTU, "path_mtu", &mtu_bytes(attributes.path_mtu)),
            (IBV_QP_DEST_QPN, "peer QP", &format_args!("{:#x}", attributes.dest_qp_num)),
            (IBV_QP_RQ_PSN, "rq_psn", &format_args!("{:#x}", attributes.rq_psn)),
            (IBV_QP_SQ_PSN, "sq_psn", &format_args!("{:#x}", attributes.sq_psn)),
        ];
        given
            .iter()
            .filter(|it| mask & it.0 != 0)
            .try_for_each(|(_, name, value)| write!(out, "{name} {value}, "))
    });
    trace!(device, "QP {number:#x}: {values}attr_mask {}", ATTRIBUTES.bits("", mask));
}
