//! A userspace driver for RoCE NICs.
//!
//! [`verbs`] holds the objects that programs see, written once and generic over a [`nic::Nic`].
//!
//! Objects refer to their parents as `&'static`. Verbs makes a program destroy children first, and the
//! kernel refuses any other order, so a parent does outlive every such reference.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("ferroce has barriers for Linux on x86-64 and little-endian aarch64 only");

/// Builds a structure from the fields of the same name in its twin: the kernel's and `verbs.h`'s differ
/// only in order and integer width. Fields after the semicolon are given, and the rest are zero.
macro_rules! convert {
    ($from:expr => $to:ident { $($same:ident),*; $($other:ident: $value:expr,)* }) => {{
        #[allow(clippy::needless_update, clippy::redundant_field_names)]
        let converted = $to { $($same: $from.$same as _,)* $($other: $value,)* ..Default::default() };
        converted
    }};
}

pub mod address;
pub mod device;
pub mod explain;
pub mod heap;
pub mod hw;
pub mod nic;
pub mod queue;
pub mod settings;
pub mod uverbs;
pub mod verbs;

pub use explain::{Error, Result};
