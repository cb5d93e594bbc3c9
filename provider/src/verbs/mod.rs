//! The objects that programs see, written once for all NICs.
//!
//! Each holds its structure from `verbs.h`, so the C boundary only casts. A `destroy` method that succeeds leaves the
//! object for the boundary to free. `docs/architecture.md` follows a post and a poll through these files.

mod address;
#[allow(unsafe_code, reason = "the boundary to C")]
mod boundary;
mod buffer;
mod builder;
mod capabilities;
mod context;
mod cq;
mod decode;
mod device_memory;
mod dma_handle;
mod domain;
mod failure;
mod flush;
mod memory;
mod poll;
mod post_recv;
mod post_send;
mod qp;
mod qp_create;
#[allow(unsafe_code, reason = "it stores to buffers that the program posted")]
mod scatter;
mod session;
mod sq;
mod srq;

pub use address::Ah;
pub use boundary::ExtendedCq;
pub use buffer::Buffer;
pub use builder::Builder;
pub use context::Context;
pub use cq::Cq;
pub use device_memory::Dm;
pub use dma_handle::Dmah;
pub use domain::{Pd, Td, Xrcd};
pub use memory::{Mr, Mw};
pub use qp::{Qp, QpBase};
pub use qp_create::QpWanted;
pub use session::Session;
pub use srq::Srq;

/// Where a posting verb names the request that it refused. Some programs pass NULL.
pub type BadWr<'a, Wr> = Option<&'a mut *mut Wr>;
