//! The card: WQE and CQE codecs, the transport, and memory keys.
//!
//! It works on the records of a [`crate::fabric::State`], and makes no system call of its own to reach a program. A
//! [`Host`] gives it [`Dma`] and [`Interrupts`], and each doorbell comes with its [`Doorbells`].

mod dma;
mod engine;
mod host;
mod layout;
pub mod model;
mod work;

pub use dma::{Dma, DmaRead, Span};
pub use engine::{Engine, Posted, Prefetched};
pub use host::{Doorbells, Host, Interrupts, Pause, ResponderAccess, Step};
pub use layout::{Layout, RingLayout};
pub use work::*;

pub use crate::fabric::Cqe;
