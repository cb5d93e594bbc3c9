//! Why a queue could not be made: the device's caps, and the limit on locked memory.

use std::fmt::{Arguments, Display};

use ferroce_verbs_abi::*;

use super::text::{Text, size};
use super::{Error, Result, is_open};
use crate::device::Device;
use crate::hw::page_size;
use crate::{decline, refuse};

const CAP_IPC_LOCK: u32 = 14;

/// A queue that was asked for.
#[allow(missing_docs)]
pub enum Queue {
    Cq {
        entries: u32,
        vector: u32,
    },
    /// A CQ that is to have this many entries.
    Resized(u32),
    Qp(ibv_qp_cap),
    Srq(ibv_srq_attr),
}

/// Refuses a size above a cap. Libraries find the caps this way, so the explanation is held back.
pub fn check_size(device: &Device, field: impl Display, wanted: u32, most: u32) -> Result<()> {
    if wanted > most {
        return Err(decline!(
            device,
            libc::EINVAL,
            "{field} is too large: it is {wanted}, and the maximum is {most}."
        ));
    }
    Ok(())
}

/// Explains why a queue could not be made or resized.
#[cold]
pub fn refused(device: &Device, queue: Queue, error: Error) -> Error {
    let ring_bytes = device.take_last_ring();
    let (true, Ok(limits)) = (is_open(error), device.kernel.query_device(Default::default())) else {
        return error;
    };
    // SAFETY: the field is set once, while the device is being opened.
    let (limits, vectors) = (limits.base, unsafe { (*device.public.get()).num_comp_vectors } as u32);
    let (object, fields): (_, &[_]) = match queue {
        Queue::Cq { entries, vector } => {
            ("a CQ", &[("cqe", entries, limits.max_cqe), ("comp_vector", vector, vectors.saturating_sub(1))])
        }
        Queue::Resized(entries) => ("a resized CQ", &[("cqe", entries, limits.max_cqe)]),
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
    error
}

/// Explains `error`, if pinning `bytes` and perhaps `slack` more would pass the limit.
pub(super) fn locked_memory(device: &Device, subject: Arguments<'_>, bytes: u64, slack: u64, error: Error) {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the structure is ours.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    let (limit, status) = (limit.rlim_cur, Text::<4096>::read("/proc/self/status"));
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
