//! The objects that programs see, written once for all NICs.
//!
//! Each starts with its structure from `verbs.h`, so the C boundary only casts. A `destroy` method that
//! succeeds leaves the object for the boundary to free.

mod ah;
mod buffer;
mod builder;
mod capabilities;
mod context;
mod cq;
mod dma_handle;
mod domain;
mod memory;
mod poll;
mod post_send;
mod public;
mod qp;
mod qp_create;
mod receive;
mod send;
mod session;
mod srq;

pub use ah::Ah;
pub use buffer::Buffer;
pub use builder::Builder;
pub use context::Context;
pub use cq::Cq;
pub use dma_handle::Dmah;
pub use domain::{Pd, Td, Xrcd};
pub use memory::{Dm, Mr, Mw};
pub use public::Public;
pub use qp::{Qp, Queues};
pub use qp_create::QpWanted;
pub use srq::Srq;
