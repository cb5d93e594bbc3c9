//! Writing CQEs.

use ferroce_kernel_abi::mlx4::{self, *};
use ferroce_kernel_abi::uverbs::IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
use zerocopy::IntoBytes;

use super::QpContext;
use crate::device::model::connectx::{cycles, syndromes};
use crate::device::{self, Completion, ImmOrInvalidate, NetworkHeader, Work};
use crate::fabric::{Cq, Qp, Transport};

pub(super) fn encode(cq: &Cq, qp: &Qp, completion: &Completion) -> device::Cqe {
    let xrc = qp.transport == Transport::XrcReceive;
    let mut cqe = mlx4::Cqe {
        qpn: (completion.qpn | if xrc { XRC_TARGET } else { 0 }).into(),
        wqe_counter: (completion.index as u16).into(),
        byte_count: completion.length.into(),
        ..Default::default()
    };
    let mut kind = match completion.work {
        Work::Sent { opcode } => cqe_kind::IS_SEND | opcode & cqe_kind::MASK,
        Work::Received { written, extra, origin, srq } => {
            let (kind, immediate) = match extra {
                ImmOrInvalidate::None => (cqe_kind::RECEIVED, qp.attributes.pkey_index.into()),
                ImmOrInvalidate::Immediate(value) if written => (cqe_kind::WRITE_IMMEDIATE, value),
                ImmOrInvalidate::Immediate(value) => (cqe_kind::RECEIVED_IMMEDIATE, value),
                ImmOrInvalidate::Invalidate(key) => (cqe_kind::RECEIVED_INVALIDATE, key),
            };
            cqe.immediate.set(immediate);
            // Only a datagram's buffer gets the header.
            let has_header = qp.transport == Transport::Ud && origin.header != NetworkHeader::None;
            cqe.source.set(if xrc { srq } else { origin.qpn } | if has_header { CQE_HAS_GRH } else { 0 });
            let level_shift = if QpContext::has(qp, QpContext::INFINIBAND) { 12 } else { 13 };
            cqe.level_vlan.set(u16::from(origin.service_level) << level_shift);
            cqe.source_lid.set(origin.lid);
            kind
        }
    };
    if cq.flags & IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION != 0 {
        let now = cycles();
        [cqe.level_vlan, cqe.source_lid, cqe.timestamp_low] =
            [32, 16, 0].map(|shift| ((now >> shift) as u16).into());
    }
    if let Some(failure) = completion.failure {
        [cqe.vendor_error, cqe.syndrome] = syndromes(failure);
        kind = kind & cqe_kind::IS_SEND | cqe_kind::ERROR;
    }
    finish(cq, cqe, kind)
}

/// The entry that tells the provider where the old ring of a resized CQ ends.
pub fn resized(cq: &Cq) -> device::Cqe {
    finish(cq, mlx4::Cqe::default(), cqe_kind::RESIZED)
}

/// Adds the owner bit. The fields are the second half of a 64-byte entry, and the start of any other.
fn finish(cq: &Cq, mut cqe: mlx4::Cqe, kind: u8) -> device::Cqe {
    let (mut bytes, first) = ([0; 128], if cq.ring.stride == 64 { 32 } else { 0 });
    cqe.owner_kind = kind | if cq.ring.odd_lap(cq.produced) { OWNER } else { 0 };
    bytes[first..][..size_of_val(&cqe)].copy_from_slice(cqe.as_bytes());
    device::Cqe { bytes, first: first as u8, owner: first as u8 + 31 }
}
