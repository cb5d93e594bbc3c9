//! Writing CQEs.

use ferroce_kernel_abi::mlx5::{self, *};
use zerocopy::IntoBytes;

use super::QueueContext;
use crate::device::model::connectx::{cycles, syndromes};
use crate::device::{self, Completion, ImmOrInvalidate, NetworkHeader, PacketSource, Work};
use crate::fabric::{Cq, Qp, Srq, Transport};

/// In `kind_owner`: the message was solicited, or the request failed. No provider reads it.
const SOLICITED: u8 = 2;

/// `create_user_qp` and `configure_requester_scat_cqe` in qp.c.
pub(super) fn room(qp: &Qp, cq: &Cq, receiving: bool) -> usize {
    let flags = qp.nic.get::<QueueContext>().flags;
    let applies = match qp.transport {
        Transport::Rc if !receiving => {
            qp.attributes.sq_sig_all != 0 || flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0
        }
        Transport::Rc | Transport::Uc => receiving,
        _ => false,
    };
    if applies && flags & MLX5_QP_FLAG_SCATTER_CQE != 0 { cq.ring.stride as usize / 2 } else { 0 }
}

pub(super) fn encode(cq: &Cq, qp: &Qp, srq: Option<&Srq>, completion: &Completion) -> device::Cqe {
    let named_by = srq.filter(|srq| srq.xrc_domain != 0).map_or(qp.nic, |srq| srq.nic);
    let user_index = named_by.get::<QueueContext>().user_index;
    let mut cqe = mlx5::Cqe { wqe_counter: (completion.index as u16).into(), ..Default::default() };
    let (opcode, srq_number) = match completion.work {
        Work::Sent { opcode } => (opcode, 0),
        Work::Received { srq, .. } => (0, srq),
    };
    cqe.opcode_qpn.set(u32::from(opcode) << 24 | completion.qpn);
    cqe.user_index.set(if user_index == LOW_24_BITS { srq_number } else { user_index });
    if let Some(failure) = completion.failure {
        cqe.timestamp.set(u16::from_be_bytes(syndromes(failure)).into());
        let kind = if matches!(completion.work, Work::Sent { .. }) {
            cqe_kind::SEND_ERROR
        } else {
            cqe_kind::RECEIVE_ERROR
        };
        return finish(cq, cqe, kind << 4 | SOLICITED, &[]);
    }
    cqe.byte_count.set(completion.length);
    cqe.timestamp.set(cycles());
    let Work::Received { written, extra, origin, .. } = completion.work else {
        return finish(cq, cqe, cqe_kind::SENT << 4, completion.data);
    };
    let (kind, immediate) = match extra {
        ImmOrInvalidate::None => (cqe_kind::RECEIVED, qp.attributes.pkey_index.into()),
        ImmOrInvalidate::Immediate(value) if written => (cqe_kind::WRITE_IMMEDIATE, value),
        ImmOrInvalidate::Immediate(value) => (cqe_kind::RECEIVED_IMMEDIATE, value),
        ImmOrInvalidate::Invalidate(key) => (cqe_kind::RECEIVED_INVALIDATE, key),
    };
    cqe.immediate.set(immediate);
    cqe.source_lid.set(origin.lid);
    // Only a datagram's buffer gets the header.
    let has_header = qp.transport == Transport::Ud && origin.header != NetworkHeader::None;
    cqe.flags_source_qpn.set(u32::from(has_header) << 28 | level_or_header(&origin) << 24 | origin.qpn);
    finish(cq, cqe, kind << 4 | if completion.solicited { SOLICITED } else { 0 }, completion.data)
}

/// `handle_responder` in cq.c. A RoCE packet, which has no LID, gives the kind of its network header in
/// the place of the service level. UCX reads `wc.sl` to find the destination in a datagram's header.
fn level_or_header(origin: &PacketSource) -> u32 {
    match origin.header {
        _ if origin.lid != 0 => u32::from(origin.service_level & 0xf),
        NetworkHeader::None | NetworkHeader::Grh => 0,
        NetworkHeader::Ipv6 => 1,
        NetworkHeader::Ipv4 => 2,
    }
}

/// The entry that tells the provider where the old ring of a resized CQ ends.
pub fn resized(cq: &Cq) -> device::Cqe {
    finish(cq, mlx5::Cqe::default(), cqe_kind::RESIZED << 4, &[])
}

/// Adds the owner bit and the data, and puts the 64 bytes at the end of an entry.
fn finish(cq: &Cq, mut cqe: mlx5::Cqe, kind: u8, data: &[u8]) -> device::Cqe {
    let (mut bytes, size) = ([0; 128], cq.ring.stride as usize);
    let own_part = size - size_of::<mlx5::Cqe>();
    let (holds, first) = match data.len() {
        0 => (0, own_part),
        1..=32 => (CQE_HOLDS_32, own_part),
        _ => (CQE_HOLDS_64, 0),
    };
    cqe.kind_owner = kind | holds | if cq.ring.odd_lap(cq.produced) { CQE_OWNER } else { 0 };
    bytes[own_part..size].copy_from_slice(cqe.as_bytes());
    bytes[first..][..data.len()].copy_from_slice(data);
    device::Cqe { bytes, first: first as u8, owner: size as u8 - 1 }
}
