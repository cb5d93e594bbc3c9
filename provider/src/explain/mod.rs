//! Why a call or a completion failed. All of the work here is on the failing path, and none of it can abort.
//!
//! A mistake that the driver finds itself is explained on the spot, by [`refuse!`](crate::refuse) or
//! [`decline!`](crate::decline). Where the kernel answers with a bare errno, the verb asks one of these modules
//! for the cause, and [`conclude`] speaks for whatever is left.

mod census;
pub mod completion;
pub mod event;
mod last;
pub mod limits;
mod log;
pub mod memory;
mod names;
pub mod path;
pub mod post;
mod text;
pub mod trace;
pub mod transition;

use std::collections::TryReserveError;
use std::ffi::CStr;
use std::{fmt, io};

pub use census::{Census, Listed, Object, QpFacts, Region, in_use};
pub use last::{adopt, last_explanation};
pub use log::{HELD_BACK_VARIABLE, Level, enabled, log, report};
pub use text::size;

/// A failure, as the errno that the program gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub i32);

/// The result of a verb.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An allocation failed.
    pub const NO_MEMORY: Self = Self(libc::ENOMEM);
    /// The kernel's answer makes no sense.
    pub const BAD_ANSWER: Self = Self(libc::EPROTO);

    /// The errno of an outcome, or zero.
    #[inline(always)]
    pub fn code(outcome: Result<()>) -> i32 {
        outcome.map_or_else(|error| error.0, |()| 0)
    }

    /// The error of the system call that has just failed.
    pub fn last() -> Self {
        io::Error::last_os_error().into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EINVAL))
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::NO_MEMORY
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = [0u8; 96];
        // SAFETY: the buffer has that many bytes. The standard library would allocate.
        unsafe { libc::strerror_r(self.0, words.as_mut_ptr().cast(), words.len()) };
        let words = CStr::from_bytes_until_nul(&words).unwrap_or_default().to_str().unwrap_or_default();
        write!(out, "{words} (errno {})", self.0)
    }
}

/// Explains a mistake at once, and gives its [`Error`]: `refuse!(device, EINVAL, "format", ...)`.
#[macro_export]
macro_rules! refuse {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::explain::report_on(&$device, $crate::explain::Level::Warn, format_args!($($why)+));
        $crate::Error($errno)
    }};
}

/// As [`refuse!`], for what libraries provoke on purpose to find limits: the explanation is held back.
#[macro_export]
macro_rules! decline {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::explain::report_on(&$device, $crate::explain::Level::Info, format_args!($($why)+));
        $crate::Error($errno)
    }};
}

/// As [`report`], behind the device's name.
#[cold]
#[inline(never)]
pub fn report_on(device: &crate::device::Device, level: Level, why: fmt::Arguments<'_>) {
    report(level, format_args!("{}: {why}", device.name));
}

/// Whether a failure is still worth looking into. Of a device that is gone, nothing can be learnt.
fn is_open(error: Error) -> bool {
    error != Error(libc::EIO) && !last::is_explained()
}

/// Ends a control verb, named without its `ibv_`. A failure that has no explanation yet gets a general one.
pub fn conclude(verb: &str, outcome: Result<Option<*const ()>>) {
    if let Err(error) = outcome
        && !last::is_explained()
    {
        explain_errno(verb, error);
    }
    last::settle();
    if enabled(Level::Debug) {
        match outcome {
            Ok(Some(object)) => log(Level::Debug, format_args!("ibv_{verb} = {object:p}")),
            Ok(None) => log(Level::Debug, format_args!("ibv_{verb} = 0")),
            Err(error) => log(Level::Debug, format_args!("ibv_{verb} fails: {error}")),
        }
    }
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
