//! Why a queue could not be made: the device's caps, and the limit on locked memory.

use std::fmt::Arguments;
use std::hash::{Hash, Hasher};

use crate::device::Device;
use crate::hw::page_size;
use crate::report::{Text, WantedQueue as Queue, check_size, size};
use crate::{Error, ffi, refuse};

const CAP_IPC_LOCK: u32 = 14;

/// Sizes of one magnitude count as one cause.
pub fn hash_cause(queue: &Queue, key: &mut impl Hasher) {
    let sizes = match *queue {
        Queue::Cq { entries, vector } => [entries, vector, 0, 0],
        Queue::ResizedCq(entries) => [entries, 0, 0, 0],
        Queue::Qp(sizes) => [sizes.max_send_wr, sizes.max_recv_wr, sizes.max_send_sge, sizes.max_recv_sge],
        Queue::Srq(sizes) => [sizes.max_wr, sizes.max_sge, sizes.srq_limit, 0],
    };
    sizes.map(|size| size.checked_ilog2()).hash(key);
}

/// Explains why a queue could not be made or resized.
pub fn explain(device: &Device, queue: &Queue, ring_bytes: Option<u64>, error: Error) {
    let Ok(limits) = device.kernel.query_device(Default::default()) else { return };
    let (limits, vectors) = (limits.base, device.library.context.completion_vectors() as u32);
    let (object, fields): (_, &[_]) = match *queue {
        Queue::Cq { entries, vector } => {
            ("a CQ", &[("cqe", entries, limits.max_cqe), ("comp_vector", vector, vectors.saturating_sub(1))])
        }
        Queue::ResizedCq(entries) => ("a resized CQ", &[("cqe", entries, limits.max_cqe)]),
        Queue::Qp(sizes) => (
            "a QP",
            &[
                ("max_send_wr", sizes.max_send_wr, limits.max_qp_wr),
                ("max_recv_wr", sizes.max_recv_wr, limits.max_qp_wr),
                ("max_send_sge", sizes.max_send_sge, limits.max_sge),
                ("max_recv_sge", sizes.max_recv_sge, limits.max_sge),
            ],
        ),
        Queue::Srq(sizes) => (
            "an SRQ",
            &[
                ("max_wr", sizes.max_wr, limits.max_srq_wr),
                ("max_sge", sizes.max_sge, limits.max_srq_sge),
                ("srq_limit", sizes.srq_limit, limits.max_srq_wr),
            ],
        ),
    };
    let check = |&(field, value, most)| check_size(device, format_args!("{object}'s {field}"), value, most);
    if let (Ok(()), Some(bytes)) = (fields.iter().try_for_each(check), ring_bytes) {
        // Its doorbell record may need a page of its own.
        locked_memory(device, format_args!("cannot create {object}"), bytes, page_size() as u64, error);
    }
}

/// Explains `error`, if pinning `bytes` and perhaps `slack` more would pass the limit.
pub(super) fn locked_memory(device: &Device, subject: Arguments<'_>, bytes: u64, slack: u64, error: Error) {
    let (limit, status) = (ffi::locked_memory_limit(), Text::<4096>::read("/proc/self/status"));
    let field = |name, radix| {
        let value = status.as_str().lines().find_map(|line| line.strip_prefix(name))?;
        u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
    };
    let pinned = field("VmPin:", 10).map(|kibibytes| kibibytes << 10);
    let passes = pinned.unwrap_or(0).saturating_add(bytes).saturating_add(slack) > limit;
    if !(error.0 == libc::ENOMEM && passes || error.0 == libc::EPERM && limit == 0) {
        return;
    }
    let already = std::fmt::from_fn(|out| {
        pinned.map_or(Ok(()), |pinned| write!(out, ", with {} already pinned", size(pinned)))?;
        if field("CapEff:", 16).is_some_and(|all| all >> CAP_IPC_LOCK & 1 != 0) {
            write!(out, " (CAP_IPC_LOCK lifts it, but not inside a user namespace)")?;
        }
        Ok(())
    });
    refuse!(
        device,
        error.0,
        "{subject}: that pins {}{}, and the locked-memory limit is {}{already}.\nRaise it: `ulimit -l unlimited`, \
         memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity for a service, or `docker run --ulimit memlock=-1`.",
        size(bytes),
        if slack == 0 { "" } else { " and a doorbell page" },
        size(limit)
    );
}
