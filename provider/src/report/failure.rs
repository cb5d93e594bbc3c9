//! The facts of a failure. They refer to no object, because the program may ask for the words after it has destroyed that.

use ferroce_verbs_abi::*;

use crate::device::Link;
use crate::{Error, Refusal};

#[derive(Clone, Copy)]
pub enum Failure {
    Send(RefusedSend),
    Receive(RefusedReceive),
    Completion(FailedCompletion),
    Verb(FailedVerb),
}

/// What does not change in a QP's life.
#[derive(Clone, Copy)]
pub struct QpIdentity {
    pub number: u32,
    pub handle: u32,
    pub qp_type: ibv_qp_type,
}

/// Why a send queue is full.
#[derive(Clone, Copy)]
pub enum Backlog {
    /// Only the list that was being posted is in it.
    Unpublished,
    /// It holds so many requests, and none is signaled.
    Unsignaled(u32),
    /// Polling will make room.
    Draining,
}

#[derive(Clone, Copy)]
pub struct RefusedSend {
    pub qpn: u32,
    pub qp_type: ibv_qp_type,
    pub state: ibv_qp_state,
    pub refusal: Refusal,
    pub wr_id: u64,
    pub opcode: ibv_wr_opcode,
    /// The request's count of SGEs or of inline bytes, if that is what was refused.
    pub size: i64,
    /// The QP's limit on that, or else on requests.
    pub limit: u32,
    pub backlog: Backlog,
}

/// What a receive was posted to.
#[derive(Clone, Copy)]
pub enum ReceiveQueue {
    Qp(u32),
    /// A QP that receives through an SRQ.
    QpWithSrq(u32),
    Srq,
}

#[derive(Clone, Copy)]
pub struct RefusedReceive {
    pub queue: ReceiveQueue,
    pub refusal: Refusal,
    pub wr_id: u64,
    pub num_sge: i32,
    pub max_sge: u32,
}

/// A work request as its WQE tells it, but for its SGEs.
#[derive(Clone, Copy, Default)]
pub struct WqeFacts {
    /// One of `IBV_WR_*`, or none for a receive.
    pub opcode: Option<ibv_wr_opcode>,
    pub wr_id: u64,
    pub is_signaled: bool,
    /// The peer's memory: its address and rkey.
    pub remote: Option<(u64, u32)>,
    /// How many bytes it holds itself, in place of SGEs.
    pub inline: Option<u32>,
}

/// The QP of an error completion.
#[derive(Clone, Copy)]
pub struct FailedQp {
    pub identity: QpIdentity,
    /// The protection domain that the request's lkeys were checked against.
    pub pd: Option<u32>,
    /// As the program gave them. Linux may put the route's hop limit in its place.
    pub hop_limit: u8,
    pub sgid_index: u8,
}

#[derive(Clone, Copy)]
pub struct FailedCompletion {
    pub qpn: u32,
    pub wr_id: u64,
    pub status: ibv_wc_status,
    pub vendor_err: u32,
    pub qp: Option<FailedQp>,
    pub wqe: Option<WqeFacts>,
    /// No send request came before it since the QP was reset.
    pub is_first: bool,
    /// The NIC succeeded, but left data in the CQE for a region that the CPU cannot reach.
    pub is_undeliverable: bool,
}

/// A control verb that failed with a bare errno.
#[derive(Clone, Copy)]
pub struct FailedVerb {
    /// Without its `ibv_`.
    pub name: &'static str,
    pub error: Error,
    pub attempt: Attempt,
}

/// What a control verb was asked to do.
#[derive(Clone, Copy)]
pub enum Attempt {
    /// `ring_bytes` is what the queue had to pin.
    CreateQueue {
        queue: WantedQueue,
        ring_bytes: Option<u64>,
    },
    Register {
        start: u64,
        length: u64,
        access: u32,
    },
    CreateAh(ibv_ah_attr),
    /// An address for `port` lacks its GRH. It is the one of an address handle, unless there is a `change`.
    OmitGrh {
        port: u8,
        link: Link,
        field: &'static str,
        change: Option<QpChange>,
    },
    /// `state` is the one that the QP is known to be in.
    ModifyQp {
        qp: QpIdentity,
        state: ibv_qp_state,
        attributes: ibv_qp_attr,
        mask: u32,
    },
    /// `object` is the `UVERBS_OBJECT_*` of a PD, a CQ or an SRQ.
    Destroy {
        object: u32,
        handle: u32,
    },
}

/// How the message about a change of a QP starts.
#[derive(Clone, Copy)]
pub struct QpChange {
    pub qpn: u32,
    pub new_state: Option<ibv_qp_state>,
}

#[derive(Clone, Copy)]
pub enum WantedQueue {
    Cq { entries: u32, vector: u32 },
    ResizedCq(u32),
    Qp(ibv_qp_cap),
    Srq(ibv_srq_attr),
}
