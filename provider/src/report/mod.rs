//! Where explanations go: standard error, and each thread's last one.
//!
//! A mistake that the driver finds itself on the control path is put into words on the spot, by
//! [`refuse!`](crate::refuse) or [`decline!`](crate::decline). Any other failure is noted as a plain [`Failure`], which
//! `explain` puts into words if its cause is new or the program asks.

mod causes;
mod failure;
pub(crate) mod last;
mod log;
mod text;

pub(crate) use causes::Causes;
pub(crate) use failure::*;
pub(crate) use log::tell;
pub use log::{HELD_BACK_VARIABLE, Level, enabled, log, report, report_on};
pub(crate) use text::{Text, count, list, size};

/// Explains a mistake at once, and gives its [`Error`](crate::Error): `refuse!(device, EINVAL, "format", ...)`.
#[macro_export]
macro_rules! refuse {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::report::report_on(&$device, $crate::report::Level::Warn, format_args!($($why)+));
        $crate::Error($errno)
    }};
}

/// As [`refuse!`], for what libraries provoke on purpose to find limits: the explanation is held back.
#[macro_export]
macro_rules! decline {
    ($device:expr, $errno:expr, $($why:tt)+) => {{
        $crate::report::report_on(&$device, $crate::report::Level::Info, format_args!($($why)+));
        $crate::Error($errno)
    }};
}

/// Refuses a size above a cap. Libraries find the caps this way, so the explanation is held back.
pub(crate) fn check_size(
    device: &crate::Device,
    field: impl std::fmt::Display,
    wanted: u32,
    most: u32,
) -> crate::Result<()> {
    if wanted > most {
        return Err(decline!(
            device,
            libc::EINVAL,
            "{field} is too large: it is {wanted}, and the maximum is {most}."
        ));
    }
    Ok(())
}
