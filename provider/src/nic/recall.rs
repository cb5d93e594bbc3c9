//! Reading requests back from the rings, to explain a failure or to trace. The data path keeps nothing for this.
//!
//! A poster may be reusing the place meanwhile. That can spoil a message, but [`Ring`](crate::hw::Ring) keeps
//! every read in bounds.

use ferroce_verbs_abi::*;

use super::{CompletionQueue, Nic};
use crate::queue::Origin;

/// No NIC has more in one request.
const MOST_SGES: usize = 64;

/// A work request as its WQE tells it, whatever the NIC.
#[derive(Clone)]
pub struct Wqe {
    /// One of `IBV_WR_*`, or none for a receive.
    pub opcode: Option<ibv_wr_opcode>,
    /// The program's name for it.
    pub id: u64,
    /// It asks for a completion.
    pub signaled: bool,
    /// The peer's memory: its address and rkey.
    pub remote: Option<(u64, u32)>,
    /// How many bytes it holds itself, in place of SGEs.
    pub inline: Option<u32>,
    /// No send request came before it since the QP was reset. Set for one that failed.
    pub is_first: bool,
    sges: [ibv_sge; MOST_SGES],
    count: usize,
}

impl Wqe {
    /// A request that has no data yet.
    pub fn new(opcode: Option<ibv_wr_opcode>, id: u64) -> Self {
        let sges = [ibv_sge::default(); MOST_SGES];
        Self { opcode, id, signaled: false, remote: None, inline: None, is_first: false, sges, count: 0 }
    }

    /// Gives it local buffers.
    pub fn with_sges(mut self, sges: impl IntoIterator<Item = ibv_sge>) -> Self {
        self.count = self.sges.iter_mut().zip(sges).map(|(place, sge)| *place = sge).count();
        self
    }

    /// Its local buffers.
    pub fn sges(&self) -> &[ibv_sge] {
        &self.sges[..self.count]
    }

    /// The length of its data.
    pub fn bytes(&self) -> u64 {
        self.inline.map_or_else(|| self.sges().iter().map(|sge| u64::from(sge.length)).sum(), u64::from)
    }
}

/// The CQE of a back end.
pub type CqeOf<N> = <<N as Nic>::CompletionQueue as CompletionQueue<N>>::Cqe;

/// The reading half of a back end. Without these methods, explanations say less.
pub trait Recall: Sized {
    /// Whether a request that asks for no completion leaves its queue all the same.
    const FREES_UNSIGNALED: bool = false;

    /// The request that `completion` says has failed. It has just been decoded from `cqe`, and retired.
    fn failed_request(
        _: &Self::CompletionQueue,
        _cqe: CqeOf<Self>,
        _: &Origin<Self>,
        _: &ibv_wc,
    ) -> Option<Wqe>
    where
        Self: Nic,
    {
        None
    }

    /// The send requests from the newest back, of which there have been `published` since the last reset.
    /// The caller takes no more than the queue holds.
    fn sent_requests(_: &Self::SendQueue, _: &Origin<Self>, _published: u32) -> impl Iterator<Item = Wqe>
    where
        Self: Nic,
    {
        std::iter::empty()
    }
}
