//! Writing CQEs.

use ferroce_kernel_abi::hns::{self, *};
use zerocopy::IntoBytes;

use super::QpContext;
use crate::device::{self, Completion, Failure, ImmOrInvalidate, NetworkHeader, Work};
use crate::fabric::{Cq, Qp, Transport};

/// `QPC_CQEIE`, which `modify_qp_init_to_rtr` in hns_roce_hw_v2.c sets.
pub(super) fn room(qp: &Qp, cq: &Cq) -> usize {
    let agreed = qp.nic.get::<QpContext>().config & HNS_ROCE_CQE_INLINE_FLAGS != 0;
    let applies = matches!(qp.transport, Transport::Rc | Transport::XrcReceive);
    if agreed && applies { cq.ring.stride as usize - size_of::<hns::Cqe>() } else { 0 }
}

/// `QPC_RQIE`, which `modify_qp_init_to_rtr` in hns_roce_hw_v2.c sets.
pub(super) fn room_in_receive(qp: &Qp) -> usize {
    let agreed = qp.nic.get::<QpContext>().config & HNS_ROCE_RQ_INLINE_FLAGS != 0;
    if agreed && qp.transport == Transport::Rc { qp.receive.ring.stride as usize } else { 0 }
}

fn status(failure: Failure) -> u8 {
    match failure {
        Failure::LocalLength => status::LOCAL_LENGTH,
        Failure::LocalOperation => status::LOCAL_QP_OPERATION,
        Failure::LocalProtection => status::LOCAL_PROTECTION,
        Failure::Flushed => status::FLUSHED,
        Failure::WindowBind => status::KEY_OPERATION,
        Failure::LocalAccess => status::LOCAL_ACCESS,
        Failure::RemoteInvalidRequest => status::REMOTE_INVALID_REQUEST,
        Failure::RemoteAccess => status::REMOTE_ACCESS,
        Failure::RemoteOperation => status::REMOTE_OPERATION,
        Failure::RetriesExceeded => status::RETRIES_EXCEEDED,
        Failure::RnrRetriesExceeded => status::RNR_RETRIES_EXCEEDED,
    }
}

pub(super) fn encode(cq: &Cq, qp: &Qp, completion: &Completion) -> device::Cqe {
    let mut cqe = hns::Cqe {
        status: completion.failure.map_or(status::SUCCESS, status),
        wqe_index: completion.index as u16,
        detail_qpn: completion.qpn,
        byte_count: completion.length,
        ..Default::default()
    };
    match completion.work {
        Work::Sent { opcode } => {
            (cqe.kind, cqe.wqe_index) = (opcode, (completion.index % qp.send.ring.entries) as u16)
        }
        Work::Received { written, extra, origin, srq } => {
            (cqe.kind, cqe.immediate) = match extra {
                ImmOrInvalidate::None => (cqe_kind::RECEIVED, 0),
                ImmOrInvalidate::Immediate(value) if written => (cqe_kind::WRITE_IMMEDIATE, value),
                ImmOrInvalidate::Immediate(value) => (cqe_kind::RECEIVED_IMMEDIATE, value),
                ImmOrInvalidate::Invalidate(key) => (cqe_kind::RECEIVED_INVALIDATE, key),
            };
            cqe.kind |= cqe_kind::IS_RECEIVE;
            cqe.srq_flags = if qp.transport == Transport::XrcReceive { srq } else { 0 };
            let sent = !written && completion.failure.is_none();
            if !completion.data.is_empty() {
                cqe.srq_flags |= CQE_HOLDS_DATA & 1 << 24;
            } else if sent && (1..=room_in_receive(qp)).contains(&(completion.length as usize)) {
                cqe.kind |= cqe_kind::DATA_IN_WQE;
            }
            if qp.transport == Transport::Ud {
                cqe.packet_vlan = match origin.header {
                    NetworkHeader::Ipv4 => packet::IPV4,
                    NetworkHeader::Ipv6 => packet::IPV6,
                    NetworkHeader::Grh | NetworkHeader::None => packet::ROCE_V1,
                };
                let level = u32::from(origin.service_level & HIGHEST_LEVEL);
                (cqe.source, cqe.source_mac) = (CQE_HAS_GRH | level << 24 | origin.qpn, origin.mac);
            }
        }
    }
    cqe.kind |= if cq.ring.odd_lap(cq.produced) { 0 } else { cqe_kind::OWNER };
    let mut bytes = [0; 128];
    bytes[..size_of_val(&cqe)].copy_from_slice(cqe.as_bytes());
    bytes[size_of_val(&cqe)..][..completion.data.len()].copy_from_slice(completion.data);
    device::Cqe { bytes, first: 0, owner: 0 }
}
