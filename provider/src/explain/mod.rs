//! Why a call or a completion failed. All of the work here is on the failing path.

pub mod completion;
mod log;
pub mod post;

use std::collections::TryReserveError;
use std::{fmt, io};

pub use log::{Level, log, report};

/// A failure, as the errno that the program gets. Its explanation has been given where it was found.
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
        io::Error::from_raw_os_error(self.0).fmt(out)
    }
}

/// Explains a mistake at once, and gives its [`Error`]: `refuse!(device, EINVAL, "format", ...)`.
#[macro_export]
macro_rules! refuse {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::explain::report($crate::explain::Level::Warn, &$device.name, format_args!($($why)+));
        $crate::Error($errno)
    }};
}

/// As [`refuse!`], for what libraries provoke on purpose to find limits: the explanation is held back.
#[macro_export]
macro_rules! decline {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::explain::report($crate::explain::Level::Info, &$device.name, format_args!($($why)+));
        $crate::Error($errno)
    }};
}
