//! How a verb fails.

use std::collections::TryReserveError;
use std::ffi::CStr;
use std::{fmt, io};

/// A failure, as the errno that the program gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Error(pub i32);

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An allocation failed.
    pub const NO_MEMORY: Self = Self(libc::ENOMEM);
    /// The kernel's answer makes no sense.
    pub const BAD_ANSWER: Self = Self(libc::EPROTO);
    /// The NIC lacks the feature.
    pub const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);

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
    #[allow(unsafe_code, reason = "the standard library would allocate")]
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = [0u8; 96];
        // SAFETY: the buffer has that many bytes.
        unsafe { libc::strerror_r(self.0, words.as_mut_ptr().cast(), words.len()) };
        let words = CStr::from_bytes_until_nul(&words).unwrap_or_default().to_str().unwrap_or_default();
        write!(out, "{words} (errno {})", self.0)
    }
}

/// The rule that a work request breaks. Each back end has its stock provider's errno for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Refusal {
    NotReady,
    QueueFull,
    TooManySges,
    InlineTooLong,
    InlineAboveMtu,
    Opcode,
    CannotInline,
    NullPointer,
    MessageTooLong,
    SgeTooLong,
    LargerThanWqe,
    AtomicOperand,
    WindowTooLong,
    Misordered,
}
