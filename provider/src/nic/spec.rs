//! What a back end is asked to make, and what it hands back.
//!
//! In what it hands back the kernel object comes first: dropped on a later failure, it is destroyed
//! before the memory that it uses.

use ferroce_verbs_abi::{ibv_qp_cap, ibv_srq_attr};

use super::Nic;
use crate::ffi::Transport;
use crate::hw::DmaSource;
use crate::queue::{Opcodes, SrqWrids, WqTail};
use crate::uverbs::{CreateCq, CreateQp, CreateSrq, CreatedQp, CreatedSrq, Kernel, Owned};

/// A CQ to make.
pub struct CqSpec {
    /// The command to submit.
    pub command: CreateCq,
    /// The least number of entries; not zero.
    pub entries: u32,
    /// The `IBV_WC_EX_WITH_*` fields that the program will read.
    pub fields: u32,
    /// Where its buffers come from.
    pub memory: DmaSource,
}

/// A CQ.
pub struct NewCq<N: Nic> {
    pub object: Owned,
    /// How many completions it has room for.
    pub entries: u32,
    pub cq: N::Cq,
    pub queue: N::CompletionQueue,
}

/// A CQ to resize.
pub struct ResizeCq<'a, N: Nic> {
    pub handle: u32,
    pub queue: &'a mut N::CompletionQueue,
    pub consumer_index: &'a mut u32,
    pub entries: u32,
    pub memory: DmaSource,
}

/// A QP to make.
pub struct QpSpec<'a, N: Nic> {
    /// The command to submit.
    pub command: CreateQp,
    /// The least sizes. Those of a queue that the QP does not have are zero.
    pub sizes: ibv_qp_cap,
    /// How its requests are addressed.
    pub transport: Transport,
    /// The operations that the program named for `ibv_wr_*`, if it will use that API.
    pub declared: Option<Opcodes>,
    /// Whether every send request gets a completion.
    pub signal_all: bool,
    /// The thread domain that it belongs to.
    pub thread_domain: Option<&'a N::ThreadDomain>,
    /// Where its buffers come from.
    pub memory: DmaSource,
}

/// A QP.
pub struct NewQp<N: Nic> {
    /// With the sizes that the program is to be told, which are also the limits that posting keeps to.
    pub created: CreatedQp,
    pub sq: N::SendQueue,
    pub rq: N::ReceiveQueue,
    pub sq_tail: WqTail<N::SendWrid>,
    pub rq_tail: WqTail,
    pub qp: N::Qp,
}

/// An SRQ to make.
pub struct SrqSpec {
    /// The command to submit.
    pub command: CreateSrq,
    /// The least sizes.
    pub sizes: ibv_srq_attr,
    /// Where its buffers come from.
    pub memory: DmaSource,
}

/// An SRQ.
pub struct NewSrq<N: Nic> {
    /// With the sizes that the program is to be told.
    pub created: CreatedSrq,
    /// For an XRC SRQ: what its CQEs know it by.
    pub key: u32,
    pub wrids: SrqWrids,
    pub wqes: N::ReceiveWqes,
    pub encoder: N::SharedReceiveQueue,
}

/// The state behind an SRQ's lock.
pub struct SrqPoster<N: Nic> {
    /// The producer index: how many requests have been published.
    pub head: u32,
    pub encoder: N::SharedReceiveQueue,
}

/// A change of an SRQ.
pub struct ModifySrq<'a> {
    pub kernel: &'a Kernel,
    pub handle: u32,
    pub change: &'a ibv_srq_attr,
    pub mask: u32,
}
