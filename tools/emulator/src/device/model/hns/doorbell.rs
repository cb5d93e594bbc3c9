//! What the NIC makes of the stores to a context's one doorbell register, and to a QP's own window.
//!
//! A provider never reads these registers, so we clear each doorbell that we have seen. When the calls of two
//! threads overlap, one may overwrite the other's doorbell before we look. What it said is then taken from the
//! queue's record, and from the call's arguments where no record has it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ferroce_kernel_abi::hns::*;

use super::{QpContext, SrqContext, extend};
use crate::device::DmaRead;
use crate::device::{Doorbells, Malformed};
use crate::fabric::{Armed, Cq, Qp, QpState, Srq, Transport};

const WQE_WORDS: usize = WQE_BYTES as usize / 8;

/// Clears the context's register if it holds this command for this queue, and gives the parameter.
fn take(doorbells: &dyn Doorbells, page: u64, command: u32, queue: u32) -> Option<u32> {
    /// Stock libhns leaves the bits above the command of an SRQ's doorbell as it found them on its stack.
    const KNOWN: u32 = 0xfff_ffff;
    let ours = |word: u64| (word as u32 & KNOWN == Doorbell::word(command, queue, 0) as u32).then_some(0);
    let register = &doorbells.registers(page + DOORBELL_OFFSET as u64, 1)[0];
    register.fetch_update(SeqCst, SeqCst, ours).ok().map(|word| (word >> 32) as u32)
}

fn unreadable(_: crate::Errno) -> Malformed {
    Malformed::new("ring or doorbell record", "cannot be read")
}

/// What tells the NIC of new send WQEs.
enum Rung {
    Doorbell { parameter: u32 },
    Direct([u64; WQE_WORDS]),
}

fn take_send(qpn: u32, qp: &Qp, doorbells: &dyn Doorbells) -> Result<Option<Rung>, Malformed> {
    let shared =
        take(doorbells, qp.send.doorbell, ring::SEND, qpn).map(|parameter| Rung::Doorbell { parameter });
    let window = match qp.nic.get::<QpContext>().window {
        0 => return Ok(shared),
        address => doorbells.registers(address, WQE_WORDS),
    };
    let first = window[0].swap(0, SeqCst);
    Ok(match first as u32 {
        0 => shared,
        word if word & control::direct(0, 0) != 0 => {
            Some(Rung::Direct(std::array::from_fn(
                |at| if at == 0 { first } else { window[at].load(Relaxed) },
            )))
        }
        word => {
            Malformed::expect("Doorbell.command_queue", word, Doorbell::word(ring::SEND, qpn, 0) as u32)?;
            Some(Rung::Doorbell { parameter: (first >> 32) as u32 })
        }
    })
}

pub(super) fn send(
    qpn: u32,
    qp: &mut Qp,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    if qp.send.record == 0 {
        return Ok(());
    }
    let rung = take_send(qpn, qp, doorbells)?;
    let counter: u32 = memory.get(qp.send.record).map_err(unreadable)?;
    let end = extend(qp.send.producer, counter);
    // Reading ahead, the NIC may be beyond the doorbell.
    if end.wrapping_sub(qp.send.cursor.consumer) as i32 > qp.send.ring.entries as i32 || counter > 0xffff {
        let problem = format!("is {counter:#x}: more than the ring's {} WQEs ahead", qp.send.ring.entries);
        return Err(Malformed::new("send record", problem));
    }
    match rung {
        _ if doorbells.may_be_overwritten() => {}
        None if end == qp.send.producer => {}
        None => {
            return Err(Malformed::new(
                "doorbell",
                format!("is missing, though the record went to {counter:#x}"),
            ));
        }
        Some(rung) => check_rung(qp, memory, &rung, end)?,
    }
    qp.send.producer = end;
    Ok(())
}

fn check_rung(qp: &Qp, memory: &dyn DmaRead, rung: &Rung, end: u32) -> Result<(), Malformed> {
    let read = |counter: u32| memory.get::<[u64; WQE_WORDS]>(qp.send.ring.entry(counter)).map_err(unreadable);
    let last = read(end.wrapping_sub(1))?;
    let level = match qp.transport {
        Transport::Ud => {
            let wqe: DatagramWqe = zerocopy::transmute!(last);
            (wqe.level_flow >> 20) as u8 & HIGHEST_LEVEL
        }
        _ => qp.path.service_level,
    };
    // A QP that has failed sends nothing, and may never have had a path.
    let (running, new) = (qp.state == QpState::ReadyToSend, end.wrapping_sub(qp.send.producer));
    match *rung {
        Rung::Direct(wqe) if wqe != last => {
            Err(Malformed::new("direct WQE", "differs from the last WQE in the ring"))
        }
        Rung::Direct(_) if new > 1 => Err(Malformed::new("direct WQE", format!("stands for {new} requests"))),
        Rung::Direct(wqe) if running => Malformed::expect(
            "control (fields of a direct WQE)",
            wqe[0] as u32 & control::DIRECT_FIELDS,
            control::direct(end as u16, level),
        ),
        Rung::Doorbell { parameter } if running => {
            Malformed::expect(
                "Doorbell.parameter",
                parameter,
                u32::from(level) << ring::LEVEL_SHIFT | end & 0xffff,
            )?;
            (1..=new).try_for_each(|back| {
                let fields = read(end.wrapping_sub(back))?[0] as u32 & control::DIRECT_FIELDS;
                Malformed::expect("control (fields of a direct WQE)", fields, 0)
            })
        }
        _ => Ok(()),
    }
}

pub(super) fn shared_receive(number: u32, srq: &mut Srq, doorbells: &dyn Doorbells) -> Result<(), Malformed> {
    if srq.queue.record != 0 {
        return Ok(());
    }
    let mut context: SrqContext = srq.nic.get();
    context.announced = context.announced.wrapping_add(doorbells.argument());
    srq.nic.set(context);
    let behind = context.announced.wrapping_sub(srq.queue.producer) as i32 > 0;
    match take(doorbells, srq.queue.doorbell, ring::SHARED_RECEIVE, number) {
        Some(parameter) => srq.queue.producer = extend(srq.queue.producer, parameter),
        None if !behind || doorbells.argument() == 0 => {}
        None if doorbells.may_be_overwritten() => srq.queue.producer = context.announced,
        None => return Err(Malformed::new("doorbell", "is missing")),
    }
    Ok(())
}

pub(super) fn arm(
    cqn: u32,
    cq: &mut Cq,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let index_mask = 2 * cq.ring.entries - 1;
    let (solicited_only, consumed) = match take(doorbells, cq.doorbell, ring::ARM, cqn) {
        Some(parameter) => (parameter & ring::SOLICITED != 0, parameter),
        None if doorbells.is_unprompted() => return Ok(()),
        None if doorbells.may_be_overwritten() => {
            (doorbells.argument() != 0, memory.get(cq.record).map_err(unreadable)?)
        }
        None => return Err(Malformed::new("CQ doorbell", "is missing, or names another CQ")),
    };
    cq.arm(if solicited_only { Armed::Solicited } else { Armed::Any }, consumed, index_mask);
    Ok(())
}
