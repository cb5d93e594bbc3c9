//! Why a work request was refused.

use std::fmt::{self, Arguments, Display};

use ferroce_verbs_abi::*;

use super::log::{keeping_errno, tell};
use super::names::{OPCODES, QP_TYPES, STATES};
use super::text::count;
use super::{Level, QpFacts};
use crate::device::Device;
use crate::nic::{Nic, SendQueue};
use crate::queue::{Opcodes, Origin, Refusal, SendLimits};

/// What a send queue holds that is published and not yet retired.
#[derive(Clone, Copy, Default)]
pub struct Backlog {
    requests: u32,
    /// None of them will ever complete, so waiting does not help.
    is_stuck: bool,
}

impl Backlog {
    /// Looks through a queue, from the newest request to the first that is signaled.
    pub fn of<N: Nic>(queue: &N::SendQueue, origin: &Origin<N>, published: u32) -> Self {
        let requests = published.wrapping_sub(queue.retired(origin, published));
        let sent = N::sent_requests(queue, origin, published).take(requests as usize);
        let silent = || sent.take_while(|request| !request.signaled).count();
        Self { requests, is_stuck: !N::FREES_UNSIGNALED && requests != 0 && silent() == requests as usize }
    }
}

/// A send request that was refused.
#[allow(missing_docs)]
pub struct Send<'a> {
    pub qp: u32,
    pub facts: &'a QpFacts,
    pub limits: &'a SendLimits,
    pub request: &'a ibv_send_wr,
    /// The length of its payload.
    pub bytes: u64,
    /// Only for a full queue.
    pub backlog: Backlog,
}

fn state(device: &Device, facts: &QpFacts) -> impl Display + use<> {
    let mut state = None;
    keeping_errno(|| state = device.kernel.query_qp(facts.handle, IBV_QP_STATE).ok().map(|it| it.0.qp_state));
    fmt::from_fn(move |out| match state {
        Some(state) => write!(out, "it is in {}", STATES.of(state)),
        None => write!(out, "it is not ready"),
    })
}

/// Explains the refusal of a send request.
#[cold]
pub fn send(device: &Device, refused: &Send<'_>, refusal: Refusal) {
    let Send { qp, facts, limits, request, bytes, backlog } = *refused;
    let say = |level, why: Arguments<'_>| {
        let (name, opcode) = (&device.name, OPCODES.of(request.opcode));
        let numbered = if request.opcode < 16 { "" } else { "opcode " };
        tell(
            level,
            format_args!(
                "{name}: QP {qp:#x} cannot take {numbered}{opcode} (wr_id {:#x}): {why}.",
                request.wr_id
            ),
        );
    };
    let warn = |why: Arguments<'_>| say(Level::Warn, why);
    let full = format_args!("the send queue is full (max_send_wr is {})", limits.requests);
    match refusal {
        Refusal::NotReady => warn(format_args!("{}, and sends need RTS", state(device, facts))),
        Refusal::QueueFull if limits.requests == 0 => warn(format_args!("it was created with max_send_wr 0")),
        Refusal::QueueFull if backlog.requests == 0 => {
            warn(format_args!("{full}: this one list has more requests than that"));
        }
        Refusal::QueueFull if backlog.is_stuck => warn(format_args!(
            "{full}, and none of its {} is signaled, so it will never drain.\nSet IBV_SEND_SIGNALED on at least one \
             request in every {}, and poll for it",
            count(backlog.requests, "request"),
            limits.requests
        )),
        // Many programs post until they are refused.
        Refusal::QueueFull => say(Level::Info, format_args!("{full}. Poll the send CQ to make room")),
        Refusal::TooManySges => {
            warn(format_args!(
                "num_sge is {}, and the QP's max_send_sge is {}",
                request.num_sge, limits.sges
            ));
        }
        Refusal::InlineTooLong => warn(format_args!(
            "it has {} inline, and the QP's max_inline_data is {}",
            count(bytes, "byte"),
            limits.inline
        )),
        Refusal::Opcode if Opcodes::of_qp_type(facts.kind).has(request.opcode) => {
            warn(format_args!("the device lacks this operation, or send_ops_flags did not name it"));
        }
        Refusal::Opcode => warn(format_args!("{} QPs do not have this operation", QP_TYPES.of(facts.kind))),
        other => warn(format_args!("{}", other.rule())),
    }
}

/// Explains the refusal of a receive request, by a QP or else an SRQ, which takes `most_sges`.
#[cold]
pub fn receive(
    device: &Device,
    qp: Option<&ibv_qp>,
    request: &ibv_recv_wr,
    most_sges: u32,
    refusal: Refusal,
) {
    let queue = fmt::from_fn(|out| match qp {
        Some(qp) => write!(out, "QP {:#x}", qp.qp_num),
        None => write!(out, "an SRQ"),
    });
    let say = |level, why: Arguments<'_>| {
        tell(
            level,
            format_args!(
                "{}: {queue} cannot take a receive (wr_id {:#x}): {why}.",
                device.name, request.wr_id
            ),
        );
    };
    let (depth, width) = if qp.is_some() { ("max_recv_wr", "max_recv_sge") } else { ("max_wr", "max_sge") };
    match refusal {
        _ if qp.is_some_and(|qp| !qp.srq.is_null()) => {
            say(Level::Warn, format_args!("it receives through an SRQ. Use ibv_post_srq_recv"));
        }
        Refusal::NotReady => say(Level::Warn, format_args!("it is in RESET. Take it to INIT first")),
        // Programs fill a receive queue this way.
        Refusal::QueueFull => {
            say(
                Level::Info,
                format_args!("its queue is full. Poll for the receives in it, or raise {depth}"),
            );
        }
        Refusal::TooManySges => {
            say(Level::Warn, format_args!("num_sge is {}, and its {width} is {most_sges}", request.num_sge));
        }
        other => say(Level::Warn, format_args!("{}", other.rule())),
    }
}

/// Explains a post to a QP that was only opened.
#[cold]
pub fn no_queues(device: &Device, qp: u32) {
    tell(
        Level::Warn,
        format_args!("{}: QP {qp:#x} is an XRC target, and has no queue to post to.", device.name),
    );
}
