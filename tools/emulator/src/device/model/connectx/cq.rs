//! Arming CQs, and the codes of failures.

use ferroce_kernel_abi::connectx::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{record, unreadable};
use crate::Result;
use crate::device::DmaRead;
use crate::device::{Doorbells, Failure, Malformed};
use crate::fabric::{Armed, Cq};

/// What the NIC keeps of a CQ.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CqContext {
    /// The last arming request, or 0.
    arming: u32,
    /// [`Cq::events`] when it came.
    events: u32,
}

/// The syndrome, after the vendor's code. That is 0 where no real card's code is on record.
pub fn syndromes(failure: Failure) -> [u8; 2] {
    match failure {
        Failure::LocalLength => [0, syndrome::LOCAL_LENGTH],
        Failure::LocalOperation => [0, syndrome::LOCAL_QP_OPERATION],
        Failure::LocalProtection => [0x52, syndrome::LOCAL_PROTECTION],
        Failure::Flushed => [0xf9, syndrome::FLUSHED],
        Failure::WindowBind => [0, syndrome::WINDOW_BIND],
        Failure::LocalAccess => [0, syndrome::LOCAL_ACCESS],
        Failure::RemoteInvalidRequest => [0x8a, syndrome::REMOTE_INVALID_REQUEST],
        Failure::RemoteAccess => [0x88, syndrome::REMOTE_ACCESS],
        Failure::RemoteOperation => [0, syndrome::REMOTE_OPERATION],
        Failure::RetriesExceeded => [0x81, syndrome::RETRIES_EXCEEDED],
        Failure::RnrRetriesExceeded => [0, syndrome::RNR_RETRIES_EXCEEDED],
    }
}

pub fn unpolled(cq: &Cq, memory: &dyn DmaRead) -> Result<u32> {
    Ok(cq.produced.wrapping_sub(record(memory, cq.record, RECORD_CONSUMER)?) & LOW_24_BITS)
}

/// Acts on the request in a CQ's record. `rung` is the request that its doorbell held, if it was rung.
pub fn arm(
    cq: &mut Cq,
    rung: Option<u32>,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let request = record(memory, cq.record, RECORD_ARM).map_err(unreadable)?;
    let last: CqContext = cq.nic.get();
    match rung {
        // Without a doorbell, a record of 0 means that the CQ was never armed.
        None if request == 0 && doorbells.is_unprompted() => return Ok(()),
        _ if doorbells.may_be_overwritten() => {}
        None => return Err(Malformed::new("CQ doorbell", "is missing, or names another CQ")),
        Some(doorbell) => Malformed::expect("arming record", request, doorbell)?,
    }
    // Each event uses up a sequence number, and the NIC ignores a request that repeats the one used.
    let sequence = |request: u32| request >> ARM_SEQUENCE_SHIFT & 3;
    if cq.events != last.events && sequence(request) == sequence(last.arming) {
        return Ok(());
    }
    cq.nic.set(CqContext { arming: request, events: cq.events });
    cq.arm(if request & ARM_SOLICITED == 0 { Armed::Any } else { Armed::Solicited }, request, LOW_24_BITS);
    Ok(())
}
