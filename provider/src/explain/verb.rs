//! Why a control verb failed, where the kernel answered with a bare errno.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Moment, explain_noted, in_use, limits, memory, path, transition};
use crate::device::Device;
use crate::report::{Attempt, Causes, FailedVerb, Failure, Level, enabled, last, log, report};
use crate::{Error, Result};

/// Notes what the verb that this thread is in was attempting, unless its failure is explained already.
#[cold]
pub fn failed(device: &Device, attempt: Attempt, error: Error) -> Error {
    // Of a device that is gone, nothing can be learnt.
    if error != Error(libc::EIO) && !last::is_pending() {
        let verb = FailedVerb { name: "", error, attempt };
        last::note(device, |noted| noted.failure = Some(Failure::Verb(verb)));
        last::set_pending(true);
    }
    error
}

/// Ends a control verb, named without its `ibv_`. A failure that has no explanation yet gets a general one.
pub fn conclude(name: &'static str, outcome: Result<Option<*const ()>>) {
    match outcome {
        Err(_) if last::is_pending() => conclude_attempt(name),
        Err(error) => explain_errno(name, error),
        Ok(_) => {}
    }
    last::set_pending(false);
    if enabled(Level::Debug) {
        match outcome {
            Ok(Some(object)) => log(Level::Debug, format_args!("ibv_{name} = {object:p}")),
            Ok(None) => log(Level::Debug, format_args!("ibv_{name} = 0")),
            Err(error) => log(Level::Debug, format_args!("ibv_{name} fails: {error}")),
        }
    }
}

#[cold]
fn conclude_attempt(name: &'static str) {
    /// By kind of attempt, so that one which keeps failing with new numbers leaves room for the others.
    static CAUSES: [Causes<32>; 6] = [const { Causes::new() }; 6];
    let device = last::with_noted(|noted| {
        let Some(Failure::Verb(verb)) = &mut noted.failure else { return None };
        verb.name = name;
        let mut key = DefaultHasher::new();
        (name, verb.error).hash(&mut key);
        let kind = hash_cause(&verb.attempt, &mut key);
        noted.device.clone().filter(|_| CAUSES[kind].wants(key.finish()))
    });
    if let Some(Some(weak)) = device {
        weak.with(|device| device.map(|device| explain_noted(device, Moment::AtOnce)));
    }
}

/// Hashes what tells one cause from another, and returns the kind of attempt.
fn hash_cause(attempt: &Attempt, key: &mut DefaultHasher) -> usize {
    match attempt {
        Attempt::CreateQueue { queue, .. } => {
            limits::hash_cause(queue, key);
            0
        }
        Attempt::Register { start, length, access } => {
            (access, *length == 0, length >> 40 != 0, start.checked_add(*length).is_none()).hash(key);
            1
        }
        Attempt::CreateAh(address) => {
            path::hash_cause(address, key);
            2
        }
        Attempt::OmitGrh { port, field, change, .. } => {
            (port, field, change.map(|change| change.new_state)).hash(key);
            3
        }
        Attempt::ModifyQp { qp, state, attributes, mask } => {
            (qp.qp_type, state, mask).hash(key);
            transition::hash_cause(attributes, *mask, key);
            4
        }
        Attempt::Destroy { .. } => 5,
    }
}

/// Looks for the cause. Each explainer reports what it finds, after which the failure counts as explained.
pub(super) fn explain(device: &Device, verb: &FailedVerb, moment: Moment) {
    let FailedVerb { name, error, .. } = *verb;
    last::set_pending(false);
    match &verb.attempt {
        Attempt::CreateQueue { queue, ring_bytes } => limits::explain(device, queue, *ring_bytes, error),
        Attempt::Register { start, length, access } => {
            memory::explain(device, *start, *length, *access, error)
        }
        Attempt::CreateAh(address) => path::explain(device, None, address, error),
        Attempt::OmitGrh { port, link, field, change } => path::no_grh(device, *change, field, *port, *link),
        Attempt::ModifyQp { qp, state, attributes, mask } => {
            transition::explain(device, (*qp, *state), (attributes, *mask), error, moment)
        }
        Attempt::Destroy { object, handle } => in_use::explain(device, *object, *handle, error),
    }
    if !last::is_pending() {
        explain_errno(name, error);
    }
    last::set_pending(false);
}

#[cold]
fn explain_errno(verb: &str, error: Error) {
    let (level, meaning) = match (verb, error.0) {
        (_, libc::EIO) => {
            (Level::Warn, "The device has been removed or reset, or its firmware refused: see dmesg.")
        }
        (_, libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => {
            (Level::Info, "The device, or its kernel driver, does not have this.")
        }
        ("alloc_dm", _) => (Level::Info, "max_dm_size bounds what all programs together can have."),
        ("reg_dmabuf_mr", _) => (Level::Info, "fd must be a dma-buf, and the range must lie inside it."),
        (_, libc::ENOMEM) => {
            (Level::Warn, "The process, the kernel or the NIC has run out of memory or objects.")
        }
        (_, libc::EMFILE) => (Level::Warn, "Raise the limit on open files: ulimit -n."),
        ("query_port", libc::EINVAL) => (Level::Info, "There is no such port. Ports count from 1."),
        ("destroy_qp", libc::EBUSY) => (Level::Info, "Detach the QP from its multicast groups first."),
        ("dereg_mr", libc::EBUSY | libc::EINVAL) => {
            (Level::Warn, "A memory window may still be bound to it.")
        }
        ("resize_cq", libc::EINVAL) => {
            (Level::Warn, "More completions may be waiting than the new size holds. Poll them first.")
        }
        ("modify_qp_rate_limit", libc::EINVAL) => {
            (Level::Warn, "packet_pacing_caps must have this type of QP and this rate, and the QP be in RTS.")
        }
        ("free_dm", libc::EBUSY) => (Level::Info, "Deregister the regions on this device memory first."),
        ("close_xrcd", libc::EBUSY) => (Level::Info, "Destroy the domain's QPs and SRQs first."),
        ("attach_mcast", libc::EINVAL) => {
            (Level::Warn, "It needs a UD QP, a multicast GID, and on InfiniBand a LID from 0xc000 to 0xfffe.")
        }
        ("detach_mcast", libc::EINVAL) => (Level::Warn, "The QP is not attached with this GID and LID."),
        ("create_qp" | "create_qp_ex" | "create_srq" | "create_srq_ex", _) => {
            (Level::Info, "Each size is within the device's limit, but they may be too large together.")
        }
        _ => (Level::Warn, "The kernel gave no reason, and ferroce found none. dmesg may have one."),
    };
    report(level, format_args!("ibv_{verb} failed: {error}. {meaning}"));
}
