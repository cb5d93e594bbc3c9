//! `FERROCE_LOG=debug`. The data path has no test for it: the boundary installs other functions, which call these.

use std::fmt;
use std::net::Ipv6Addr;

use ferroce_verbs_abi::*;

use super::completion::{MOST_SGES, Wqe};
use super::names::{ACCESS, ATTRIBUTES, QP_TYPES, STATES, STATUSES, mtu_bytes};
use crate::device::{Device, Region};
use crate::ffi::dgid;
use crate::report::{Level, WqeFacts, enabled, log};

macro_rules! trace {
    ($device:expr, $($what:tt)+) => { log(Level::Debug, format_args!("{}: {}", $device.name, format_args!($($what)+))) };
}

/// Shows a send WQE that has been published.
pub(crate) fn send(device: &Device, qp: u32, facts: &WqeFacts, sges: impl Iterator<Item = ibv_sge>) {
    let mut list = [ibv_sge::default(); MOST_SGES];
    let count = list.iter_mut().zip(sges).map(|(place, sge)| *place = sge).count();
    let sges = &list[..count];
    trace!(
        device,
        "QP {qp:#x}: WQE {}{}",
        Wqe { facts, sges },
        if facts.is_signaled { ", signaled" } else { "" }
    );
}

/// Shows a receive that a QP, or else an SRQ, has taken.
pub fn receive(device: &Device, qp: Option<u32>, wr_id: u64, sges: &[ibv_sge]) {
    let request = Wqe { facts: &WqeFacts { wr_id, ..Default::default() }, sges };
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
pub(crate) fn region(device: &Device, region: &Region) {
    let (Region { lkey, rkey, .. }, access) = (region, ACCESS.bits("", region.access));
    trace!(device, "region of {region}: lkey {lkey:#x}, rkey {rkey:#x}, {access}");
}

/// Shows a new CQ.
pub(crate) fn cq(device: &Device, entries: u32) {
    trace!(device, "CQ of {entries} entries");
}

/// Shows a new QP.
pub(crate) fn qp(device: &Device, number: u32, kind: ibv_qp_type, sizes: &ibv_qp_cap) {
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
            (grh, Ipv6Addr::from(dgid(grh)).to_canonical());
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
pub(crate) fn address(device: &Device, address: &ibv_ah_attr) {
    trace!(device, "address: {}", path(address));
}

/// Shows a change of a QP that is about to be made.
pub(crate) fn change(device: &Device, number: u32, attributes: &ibv_qp_attr, mask: u32) {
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
