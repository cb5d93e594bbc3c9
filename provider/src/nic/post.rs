//! The posting half of a back end. Each queue is used under its lock, and all of these calls are inlined.

use ferroce_verbs_abi::*;

use crate::ffi::{Destination, Load, SendWr, Sge, Transport};
use crate::queue::SlotCursor;
use crate::{Refusal, Result};

/// The call that a request came through. Stock providers give different errors for the same mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// `ibv_post_send`.
    PostSend,
    /// `ibv_wr_*`.
    Builder,
    /// `ibv_post_recv` and `ibv_post_srq_recv`.
    PostReceive,
}

/// Send requests that are written but not yet published: one list, or one `ibv_wr_*` batch.
#[derive(Clone, Copy)]
pub struct Batch<P> {
    /// The producer index of the first request.
    pub first: u32,
    /// The producer index of the request that is being written, or is next.
    pub next: u32,
    /// How far the encoder has got.
    pub position: P,
}

impl<P> Batch<P> {
    /// How many requests it has.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.next.wrapping_sub(self.first)
    }
}

/// How many rows a table of templates has: one for each opcode with each set of its three lowest `IBV_SEND_*` flags.
/// Real traffic mixes them, so a table is quicker than branches.
pub const TEMPLATE_ROWS: usize = 16 * 8;

/// A send request whose opcode the queue supports. Pass it only to inlined functions: once it is in memory, the
/// compiler no longer knows its constants.
pub struct Request<'a, A> {
    pub wr: SendWr<'a, A>,
    /// This and the flags are loaded once: after each store to a ring, the compiler would load them again.
    pub opcode: ibv_wr_opcode,
    pub flags: u32,
    pub load: Load,
}

impl<'a, A> Request<'a, A> {
    #[inline(always)]
    pub fn new(wr: SendWr<'a, A>, load: Load) -> Self {
        Self { wr, opcode: wr.opcode(), flags: wr.flags(), load }
    }

    /// Its row in a table of templates, if it had these `flags`.
    #[inline(always)]
    pub fn template_row(&self, flags: u32) -> usize {
        self.opcode as usize % 16 * 8 + flags as usize % 8
    }

    #[inline(always)]
    pub fn kind(&self) -> WqeKind {
        WqeKind::new(self.wr.transport(), self.opcode)
    }

    /// Immediate data or the key for the peer to invalidate, as a big-endian word.
    #[inline(always)]
    pub fn big_endian_immediate(&self) -> u32 {
        let word = self.wr.immediate();
        if self.opcode == IBV_WR_SEND_WITH_INV { word.to_be() } else { word }
    }
}

/// What the data of a WQE depends on. The quick paths give constants, which removes the other cases from an encoder.
#[derive(Clone, Copy)]
pub struct WqeKind {
    pub transport: Transport,
    pub is_atomic: bool,
}

impl WqeKind {
    #[inline(always)]
    pub fn new(transport: Transport, opcode: ibv_wr_opcode) -> Self {
        Self {
            transport,
            is_atomic: matches!(opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD),
        }
    }
}

/// The SGEs of a request, within the queue's limit. Some may be empty.
pub trait Sges: ExactSizeIterator<Item = Sge> + Clone {}

impl<T: ExactSizeIterator<Item = Sge> + Clone> Sges for T {}

/// The encoder of send WQEs, for `ibv_post_send` and `ibv_wr_*` alike. `A` is what an address handle holds.
///
/// A request takes these steps: [`Self::begin_wqe`]; its data and any destination, in either order; [`Self::end_wqe`].
/// The NIC acts on none of a batch before [`Self::ring_doorbell`], so a batch or a WQE that is given up needs no undoing.
pub trait SendQueue<A>: Send {
    /// How far the encoder has got in a batch.
    type Position: Copy + Send;
    /// The part of an unfinished WQE that is not in the ring yet.
    type Wqe: Copy + Default + Send;

    /// Where a new batch starts.
    fn position(&self) -> Self::Position;

    /// Starts the WQE of a request for which there is room, and notes its `wr_id`.
    fn begin_wqe(
        &mut self,
        batch: &Batch<Self::Position>,
        wqe: &mut Self::Wqe,
        request: &Request<'_, A>,
    ) -> Result<(), Refusal>;

    /// Gives the WQE of a UD or XRC QP its destination.
    fn set_destination(&mut self, batch: &Batch<Self::Position>, wqe: &mut Self::Wqe, to: Destination<'_, A>);

    /// Gives it registered memory for its data.
    fn set_sges(
        &mut self,
        batch: &Batch<Self::Position>,
        wqe: &mut Self::Wqe,
        kind: WqeKind,
        sges: impl Sges,
    ) -> Result<(), Refusal>;

    /// How much inline data the first WQEBB of a connected QP's WQE has room for.
    fn short_inline_room(wqe: &Self::Wqe) -> u32;

    /// Copies its data into it. The `pieces` add up to `length`, which is within the queue's limit.
    fn set_inline_data<'a>(
        &mut self,
        batch: &Batch<Self::Position>,
        wqe: &mut Self::Wqe,
        transport: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal>;

    /// Finishes the WQE, and returns the position behind it.
    fn end_wqe(&mut self, batch: &Batch<Self::Position>, wqe: Self::Wqe) -> Self::Position;

    /// Takes all steps for an operation that has no data, such as a bind or a local invalidation.
    #[inline(always)]
    fn write_without_data(
        &mut self,
        batch: &Batch<Self::Position>,
        request: &Request<'_, A>,
    ) -> Result<Self::Position, Refusal> {
        let mut wqe = Self::Wqe::default();
        self.begin_wqe(batch, &mut wqe, request)?;
        if let Some(destination) = request.wr.destination()? {
            self.set_destination(batch, &mut wqe, destination);
        }
        Ok(self.end_wqe(batch, wqe))
    }

    /// Hands a batch that is not empty to the NIC.
    fn ring_doorbell(&mut self, batch: &Batch<Self::Position>) -> Result<()>;

    /// [`Self::ring_doorbell`], if that needs no call. To wait for a shared register's lock does, and so does the kernel.
    /// Otherwise it does nothing.
    #[inline(always)]
    fn try_ring_doorbell(&mut self, _: &Batch<Self::Position>) -> Option<()> {
        None
    }

    /// How many requests are in the queue, where that does not follow from the CQEs that were polled.
    #[inline(always)]
    fn outstanding(&self) -> Option<u32> {
        None
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// The encoder of a QP's receive WQEs.
pub trait ReceiveQueue: Send {
    /// Writes the receive WQE at producer index `index`, for which there is room.
    fn write_wqe(&mut self, index: u32, wr_id: u64, sges: impl Sges) -> Result<(), Refusal>;

    /// Hands the WQEs before producer index `head` to the NIC.
    fn ring_doorbell(&mut self, head: u32);

    /// See [`SendQueue::outstanding`].
    #[inline(always)]
    fn outstanding(&self) -> Option<u32> {
        None
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// The encoder of an SRQ's WQEs.
pub trait SharedReceiveQueue: Send {
    /// Starts a list.
    fn cursor(&self) -> SlotCursor;

    /// Writes the receive WQE at producer index `index` into the next free slot, if there is one.
    fn write_wqe(
        &mut self,
        cursor: &mut SlotCursor,
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal>;

    /// Hands the WQEs before producer index `head` to the NIC.
    fn ring_doorbell(&mut self, cursor: &mut SlotCursor, head: u32);

    /// The NIC has given up on the WQE in `slot` at a page fault. Returns the slot to free for it.
    fn replace_faulted(&mut self, slot: u32) -> u32 {
        slot
    }
}
