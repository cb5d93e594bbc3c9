//! A userspace driver for RoCE NICs.
//!
//! [`verbs`] holds the objects that programs see, written once and generic over a [`nic::Nic`]. Each module below uses
//! only those that are declared before it.
//!
//! Objects refer to their parents as `&'static`. Verbs makes a program destroy children first, and the
//! kernel refuses any other order, so a parent does outlive every such reference.

#![deny(unsafe_code)]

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

mod error;

#[allow(unsafe_code, reason = "the boundary to the hardware")]
mod hw;

#[allow(unsafe_code, reason = "the boundary to C")]
pub mod ffi;

#[allow(unsafe_code, reason = "the boundary to the kernel")]
mod uverbs;

mod device;

pub mod report;

mod queue;

pub mod nic;

pub mod explain;

pub mod verbs;

pub use device::Device;
pub use error::{Error, Refusal, Result};
pub use hw::{
    Allocator, ForkGuard, QueueLock, align_function, enable_bias, heap, map_inlined, rarely, runs_tuned_code,
};
pub use queue::Opcodes;
pub use uverbs::{Backing, Kernel};
