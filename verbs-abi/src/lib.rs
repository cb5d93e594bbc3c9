//! The types and constants of `infiniband/verbs.h`, as of rdma-core 65.
//!
//! Older releases have a prefix of each structure, except `verbs_context`, which grows at its front.
#![no_std]

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
