//! Why a work request was refused.

use std::fmt::{self, Arguments};

use super::names::{OPCODES, QP_TYPES, STATES};
use super::{Moment, explain_noted};
use crate::Refusal;
use crate::device::Device;
use crate::queue::Opcodes;
use crate::report::{
    Backlog, Causes, Failure, Level, ReceiveQueue, RefusedReceive, RefusedSend, count, last, tell,
};

/// By [`Refusal`].
type RefusalCauses = [Causes<8>; 16];

/// Notes the refusal of a send request, and explains it if its cause is new.
#[inline(always)]
pub fn send_refused(device: &Device, send: RefusedSend) {
    static CAUSES: RefusalCauses = [const { Causes::new() }; _];
    let key = match (send.refusal, send.backlog) {
        (Refusal::NotReady, _) => send.state,
        (Refusal::Opcode, _) => send.opcode,
        (_, Backlog::Draining) => 0,
        (_, Backlog::Unsignaled(_)) => 1,
        (_, Backlog::Unpublished) => 2 + u32::from(send.limit == 0),
    };
    last::note(device, |noted| noted.failure = Some(Failure::Send(send)));
    if CAUSES[send.refusal as usize].wants(key.into()) {
        explain_noted(device, Moment::AtOnce);
    }
}

/// Notes the refusal of a receive request, and explains it if its cause is new.
#[inline(always)]
pub fn receive_refused(device: &Device, receive: RefusedReceive) {
    static CAUSES: RefusalCauses = [const { Causes::new() }; _];
    let key = match receive.queue {
        ReceiveQueue::Qp(_) => 0,
        ReceiveQueue::QpWithSrq(_) => 1,
        ReceiveQueue::Srq => 2,
    };
    last::note(device, |noted| noted.failure = Some(Failure::Receive(receive)));
    if CAUSES[receive.refusal as usize].wants(key) {
        explain_noted(device, Moment::AtOnce);
    }
}

/// The rule, in a user's words.
fn rule(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::NotReady => "the QP's state does not allow it yet",
        Refusal::QueueFull => "the queue is full",
        Refusal::TooManySges => "it has more SGEs than the queue takes",
        Refusal::InlineTooLong => "its inline data is longer than max_inline_data",
        Refusal::InlineAboveMtu => "its inline data is longer than path_mtu, which this device cannot send",
        Refusal::Opcode => "this QP does not support the operation",
        Refusal::CannotInline => "only SEND and RDMA WRITE can have inline data",
        Refusal::NullPointer => "its SGE list, address handle or memory window is NULL",
        Refusal::MessageTooLong => "its SGEs add up to 4 GiB or more",
        Refusal::SgeTooLong => "one of its SGEs is 2 GiB or longer",
        Refusal::LargerThanWqe => "it is larger than the operations in the QP's send_ops_flags left room for",
        Refusal::AtomicOperand => {
            "an atomic needs one SGE of 8 bytes, and a remote address that is a multiple of 8"
        }
        Refusal::WindowTooLong => "a memory window cannot be longer than 2 GiB",
        Refusal::Misordered => {
            "each ibv_wr_* operation needs its own data and, on UD and XRC, its own target"
        }
    }
}

pub(super) fn explain_send(device: &Device, send: &RefusedSend) {
    let RefusedSend { qpn, qp_type, state, refusal, wr_id, opcode, size, limit, backlog } = *send;
    let say = |level, why: Arguments<'_>| {
        let (name, numbered) = (&device.name, if opcode < 16 { "" } else { "opcode " });
        let opcode = OPCODES.of(opcode);
        tell(
            level,
            format_args!("{name}: QP {qpn:#x} cannot take {numbered}{opcode} (wr_id {wr_id:#x}): {why}."),
        );
    };
    let warn = |why: Arguments<'_>| say(Level::Warn, why);
    let full = format_args!("the send queue is full (max_send_wr is {limit})");
    match (refusal, backlog) {
        (Refusal::NotReady, _) => warn(format_args!("it is in {}, and sends need RTS", STATES.of(state))),
        (Refusal::QueueFull, _) if limit == 0 => warn(format_args!("it was created with max_send_wr 0")),
        (Refusal::QueueFull, Backlog::Unpublished) => {
            warn(format_args!("{full}: this one list has more requests than that"));
        }
        (Refusal::QueueFull, Backlog::Unsignaled(requests)) => warn(format_args!(
            "{full}, and none of its {} is signaled, so it will never drain.\nSet IBV_SEND_SIGNALED on at least one \
             request in every {limit}, and poll for it",
            count(requests, "request"),
        )),
        // Many programs post until they are refused.
        (Refusal::QueueFull, _) => say(Level::Info, format_args!("{full}. Poll the send CQ to make room")),
        (Refusal::TooManySges, _) => {
            warn(format_args!("num_sge is {size}, and the QP's max_send_sge is {limit}"))
        }
        (Refusal::InlineTooLong, _) => warn(format_args!(
            "it has {} inline, and the QP's max_inline_data is {limit}",
            count(size as u64, "byte"),
        )),
        (Refusal::Opcode, _) if Opcodes::of_qp_type(qp_type).has(opcode) => {
            warn(format_args!("the device lacks this operation, or send_ops_flags did not name it"));
        }
        (Refusal::Opcode, _) => warn(format_args!("{} QPs do not have this operation", QP_TYPES.of(qp_type))),
        (other, _) => warn(format_args!("{}", rule(other))),
    }
}

pub(super) fn explain_receive(device: &Device, receive: &RefusedReceive) {
    let RefusedReceive { queue, refusal, wr_id, num_sge, max_sge } = *receive;
    let name = fmt::from_fn(|out| match queue {
        ReceiveQueue::Qp(qpn) | ReceiveQueue::QpWithSrq(qpn) => write!(out, "QP {qpn:#x}"),
        ReceiveQueue::Srq => write!(out, "an SRQ"),
    });
    let say = |level, why: Arguments<'_>| {
        tell(level, format_args!("{}: {name} cannot take a receive (wr_id {wr_id:#x}): {why}.", device.name));
    };
    let (depth, width) = match queue {
        ReceiveQueue::Qp(_) => ("max_recv_wr", "max_recv_sge"),
        ReceiveQueue::Srq => ("max_wr", "max_sge"),
        ReceiveQueue::QpWithSrq(_) => {
            return say(Level::Warn, format_args!("it receives through an SRQ. Use ibv_post_srq_recv"));
        }
    };
    match refusal {
        Refusal::NotReady => say(Level::Warn, format_args!("it is in RESET. Take it to INIT first")),
        // Programs fill a receive queue this way.
        Refusal::QueueFull => {
            say(
                Level::Info,
                format_args!("its queue is full. Poll for the receives in it, or raise {depth}"),
            );
        }
        Refusal::TooManySges => {
            say(Level::Warn, format_args!("num_sge is {num_sge}, and its {width} is {max_sge}"))
        }
        other => say(Level::Warn, format_args!("{}", rule(other))),
    }
}
