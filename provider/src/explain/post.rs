//! Why a work request was refused.

use ferroce_verbs_abi::ibv_send_wr;

use crate::device::Device;
use crate::queue::{Refusal, SendLimits};
use crate::{Error, decline, refuse};

/// Explains the refusal of a send request. `bytes` is the length of its payload.
#[cold]
pub fn send(
    device: &Device,
    qp: u32,
    limits: &SendLimits,
    request: &ibv_send_wr,
    bytes: u64,
    refusal: Refusal,
    errno: i32,
) -> Error {
    let opcode = request.opcode;
    let subject = format_args!("QP {qp:#x} cannot take send request {:#x}", request.wr_id);
    match refusal {
        Refusal::NotReady => refuse!(device, errno, "{subject}: the QP is not in RTS yet."),
        Refusal::QueueFull => {
            decline!(
                device,
                errno,
                "{subject}: all {} entries of its send queue are in use.",
                limits.requests
            )
        }
        Refusal::TooManySges => {
            refuse!(
                device,
                errno,
                "{subject}: it has {} SGEs, and max_send_sge is {}.",
                request.num_sge,
                limits.sges
            )
        }
        Refusal::InlineTooLong => {
            refuse!(
                device,
                errno,
                "{subject}: it has {bytes} bytes inline, and max_inline_data is {}.",
                limits.inline
            )
        }
        Refusal::Opcode => refuse!(device, errno, "{subject}: this QP does not support opcode {opcode}."),
        other => refuse!(device, errno, "{subject}: {}.", other.rule()),
    }
}

/// Explains the refusal of a receive request, by QP `qp` or else an SRQ, which takes `most_sges`.
#[cold]
pub fn receive(
    device: &Device,
    qp: Option<u32>,
    sges: i32,
    most_sges: u32,
    refusal: Refusal,
    errno: i32,
) -> Error {
    let queue = std::fmt::from_fn(|out| match qp {
        Some(qp) => write!(out, "QP {qp:#x}"),
        None => write!(out, "the SRQ"),
    });
    match refusal {
        Refusal::NotReady => refuse!(device, errno, "{queue} cannot take a receive: it is in RESET."),
        Refusal::QueueFull => decline!(device, errno, "{queue} cannot take a receive: its queue is full."),
        Refusal::TooManySges => {
            refuse!(device, errno, "{queue} cannot take a receive of {sges} SGEs: its limit is {most_sges}.")
        }
        other => refuse!(device, errno, "{queue} cannot take a receive: {}.", other.rule()),
    }
}
