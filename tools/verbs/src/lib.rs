//! A small client of libibverbs, for ferroce's tools and tests.
//!
//! It loads `libibverbs.so.1` at run time, so `LD_LIBRARY_PATH` chooses the release and no
//! development package is needed. Objects are counted handles: each keeps what it was made from, and
//! the last clone destroys it. For calls that this crate does not wrap, invalid ones above all, every
//! object has `raw()`, and [`library`] and [`Context::extended`] give the C functions.
//!
//! Safe functions hand a provider only pointers that it may follow, and panic where they could not. They rely on the
//! provider to refuse all other bad arguments.
//!
//! ```no_run
//! use ferroce_verbs::{abi::*, *};
//! # fn main() -> std::io::Result<()> {
//! let context = Context::open_first()?;
//! let pd = context.alloc_pd()?;
//! let cq = context.create_cq(64, None)?;
//! let (a, b) = pd.connected_pair(&QpSpec::new(IBV_QPT_RC, &cq), &context.local_path(1)?)?;
//! let mr = pd.register_new(4096, ALL_ACCESS)?;
//! b.post_recv(&mut RecvWr::new(1, &[mr.sge(64, 8)]))?;
//! a.post_send(&mut SendWr::new(2, Op::Send, &[mr.sge(0, 8)]))?;
//! assert_eq!(cq.wait(2)?.len(), 2);
//! # Ok(()) }
//! ```

mod buffer;
mod builder;
mod completion;
mod connect;
mod context;
mod handle;
mod library;
mod memory;
mod queue;
mod request;

pub use buffer::Buffer;
pub use builder::*;
pub use completion::*;
pub use connect::*;
pub use context::*;
pub use ferroce_verbs_abi as abi;
pub use handle::{Handle, check};
pub use library::{Library, library, library_path, symbol};
pub use memory::*;
pub use queue::*;
pub use request::*;
