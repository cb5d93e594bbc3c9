//! The data path of a back end. Each queue is used under its lock, and all of these calls are inlined.

use ferroce_verbs_abi::{ibv_sge, ibv_wc};

use super::Nic;
use crate::Result;
use crate::heap::SlotsView;
use crate::queue::{Entry, Origin, Payload, Refusal, Request, SlotLedger, Sources};

/// Encodes send requests, for `ibv_post_send` and `ibv_wr_*` alike.
pub trait SendQueue<N: Nic>: Send {
    /// How far an unpublished list has got. It is kept in registers where it can be.
    type Batch: Copy + Send;

    /// Starts a list.
    fn begin(&self) -> Self::Batch;

    /// Writes one more request of a list, for which there is room, and notes its id in `ledger`.
    /// The NIC must not act on it yet. A refusal leaves `batch` as it was.
    fn write(
        &mut self,
        batch: &mut Self::Batch,
        ledger: &SlotsView<Entry<N::SendNote>>,
        request: Request<'_, N>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal>;

    /// Publishes a list of `count` requests, at least one, and rings the doorbell.
    fn ring(&mut self, batch: Self::Batch, count: u32, origin: &Origin<N>) -> Result<()>;

    /// Gives up a list.
    fn abandon(&mut self, _: Self::Batch) {}

    /// How many of the `published` requests have left the queue.
    #[inline(always)]
    fn retired(&self, origin: &Origin<N>, _published: u32) -> u32 {
        origin.send.retired()
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// Encodes the receives of a QP.
pub trait ReceiveQueue<N: Nic>: Send {
    /// Writes the request that has `ordinal` others before it. There is room, also for the SGEs.
    fn write(&mut self, ordinal: u32, id: u64, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal>;

    /// Publishes the first `count` requests since the last reset.
    fn ring(&mut self, count: u32, origin: &Origin<N>) -> Result<()>;

    /// How many of the `published` requests have left the queue.
    #[inline(always)]
    fn retired(&self, origin: &Origin<N>, _published: u32) -> u32 {
        origin.receive.retired()
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// Encodes the receives of an SRQ.
pub trait SharedQueue: Send {
    /// Writes a request into a free slot, and notes it in `slots`. There is room for the SGEs.
    fn write(&mut self, slots: &SlotLedger, id: u64, scatter: &[ibv_sge])
    -> std::result::Result<(), Refusal>;

    /// Publishes what was written.
    fn ring(&mut self);
}

/// What became of a CQE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Decoded {
    /// A request succeeded.
    Success,
    /// A request failed.
    Failure,
    /// It was the NIC's own business, and is dealt with.
    Internal,
    /// It answers no request of ours. Nothing has been changed.
    Unknown,
}

/// Whose a CQE is.
#[derive(Clone, Copy)]
pub struct Owner {
    /// The QP's number.
    pub qp: u32,
    /// For a receive: the slot that it took, if that was in an SRQ, and the key of that SRQ, if it is XRC.
    pub receive: Option<(u32, u32)>,
}

/// Decodes completions, for `ibv_poll_cq` and `ibv_start_poll` alike.
pub trait CompletionQueue<N: Nic>: Send {
    /// Names a CQE that has been written.
    type Cqe: Copy;

    /// The next CQE, behind the barrier that makes it safe to read.
    fn peek(&self) -> Option<Self::Cqe>;

    /// Fills every field of `completion`, and retires the request.
    fn decode(&self, cqe: Self::Cqe, sources: &Sources<N>, completion: &mut ibv_wc) -> Decoded;

    /// Does what [`Self::decode`] does for a success that needs no call, such as a copy. For any other CQE it
    /// returns false and retires nothing. Without calls, the polling loop keeps its state in registers.
    #[inline(always)]
    fn decode_plain(&self, _: Self::Cqe, _: &Sources<N>, _: &mut ibv_wc) -> bool {
        false
    }

    /// When the request completed, on the NIC's clock.
    #[inline(always)]
    fn timestamp(&self, _: Self::Cqe) -> u64 {
        0
    }

    /// Passes the CQE that [`Self::peek`] gave.
    fn advance(&mut self);

    /// Gives the CQEs that were passed back to the NIC.
    fn release(&mut self);

    /// Removes the waiting CQEs that `unwanted` picks.
    fn clean(&mut self, unwanted: impl FnMut(Owner) -> bool);
}

/// The side of a CQ that any thread may use while another polls.
pub trait Notifier: Send + Sync {
    /// Asks for an event at the next completion.
    fn arm(&self, solicited_only: bool) -> Result<()>;

    /// Notes that the program has read an event.
    fn event(&self) {}

    /// Converts a completion's timestamp to nanoseconds of the wall clock.
    fn wall_clock(&self, timestamp: u64) -> u64 {
        timestamp
    }
}
