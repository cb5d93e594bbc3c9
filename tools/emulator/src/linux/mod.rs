//! The kernel's part of the emulator, inside one process: uverbs, rdma_cm, sysfs and the NICs' drivers.
//!
//! It is also the [`crate::device::Host`] of the card. [`Kernel`] is the process's place on a fabric, and a
//! [`Machine`] is that fabric while it is locked.

pub mod checkers;
mod cm;
mod counters;
pub mod descriptors;
mod direct;
mod doorbells;
mod driver;
pub mod events;
mod host;
mod hotplug;
mod inspect;
mod kernel;
mod machine;
mod memory;
pub mod netlink;
mod pages;
mod peers;
pub mod probe;
mod stack;
pub mod strict;
pub mod sysfs;
mod teardown;
mod threads;
mod timers;
pub mod trace;
pub mod uverbs;

pub use doorbells::{ProviderCall, Touched};
pub use hotplug::Hotplug;
pub use inspect::{QpReport, Stall};
pub use kernel::{Kernel, NULL_NIC_VARIABLE, explain_refusal};
pub use machine::Machine;
pub use memory::ProcessMemory;
pub use threads::spawn;
