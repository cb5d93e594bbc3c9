//! The data path of a back end. Each queue is used under its lock, and all of these calls are inlined.

use ferroce_verbs_abi::{ibv_sge, ibv_wc, ibv_wr_opcode};

use super::Nic;
use crate::Result;
use crate::heap::SlotsView;
use crate::hw::{Row, Segment, opaque};
use crate::queue::{
    Entry, Opcodes, Ordinary, Origin, Payload, Plain, Posting, Refusal, Request, SlotLedger, Sources, Target,
    Transport,
};

/// A request that [`SendQueue::open`] has started.
pub struct Closing<Draft> {
    /// What the encoder has made of it so far.
    pub draft: Draft,
    /// A constant wherever an encoder is inlined.
    pub transport: Transport,
    /// Likewise.
    pub posting: Posting,
    /// A constant: the encoder must take any data. Otherwise it may refuse what is [`Refusal::Uncommon`].
    pub thorough: bool,
    /// The request's opcode, unless that came with an earlier call.
    pub opcode: Option<ibv_wr_opcode>,
    /// It is an atomic, and its data is not the one SGE of eight bytes. Only a thorough closing has such.
    pub odd_atomic: bool,
}

impl<Draft> Closing<Draft> {
    /// For data that needs no further check.
    #[inline(always)]
    pub fn new(draft: Draft, transport: Transport, posting: Posting) -> Self {
        Self { draft, transport, posting, thorough: false, opcode: None, odd_atomic: false }
    }

    /// The same for a request that is at hand.
    #[inline(always)]
    pub fn of<N: Nic>(request: Request<'_, N>, draft: Draft) -> Self {
        Self { opcode: Some(request.opcode()), ..Self::new(draft, request.transport, request.posting) }
    }

    /// For the general path and the SGEs of a mixed list, which may be any data.
    #[inline(always)]
    pub fn checked(self, opcode: ibv_wr_opcode, payload: Payload<'_>) -> Self {
        Self { thorough: true, odd_atomic: Opcodes::ATOMIC.has(opcode) && !payload.is_operand(), ..self }
    }
}

/// The errno of a post that has been rung, or 0.
#[derive(Clone, Copy)]
pub struct Rung(pub i32);

impl Rung {
    /// Success, from a function that is not inlined. Were it a constant, the caller would return it itself, and so
    /// could not end with a jump.
    #[inline(always)]
    pub fn out_of_line() -> Self {
        Self(opaque(0) as i32)
    }
}

/// The requests of a list.
#[derive(Clone, Copy)]
pub struct Span {
    /// How many there are: at least one.
    pub count: u32,
    /// The ordinal behind the last.
    pub end: u32,
    /// A constant: how they were all posted.
    pub posting: Posting,
}

impl Span {
    /// A list of just the request with this ordinal.
    #[inline(always)]
    pub fn only(ordinal: u32) -> Self {
        Self { count: 1, end: ordinal.wrapping_add(1), posting: Posting::Alone }
    }
}

/// What a NIC keeps of a request between its operation and its data.
pub type DraftOf<N> = <<N as Nic>::SendQueue as SendQueue<N>>::Draft;

/// Encodes send requests, for `ibv_post_send` and `ibv_wr_*` alike. A request takes a step for each call
/// that `ibv_wr_*` gives it in. The NIC must not act on one that is [`Posting::Revocable`] before [`Self::ring`].
pub trait SendQueue<N: Nic>: Send {
    /// How far an unpublished list has got. It is kept in registers where it can be.
    type Batch: Copy + Send;
    /// A request without its data.
    type Draft: Copy + Send;

    /// Starts a list.
    fn begin(&self) -> Self::Batch;

    /// Whether `batch` will do for [`Self::begin`]'s.
    fn is_at_start(&self, batch: &Self::Batch) -> bool;

    /// How much inline data fits the first block of a connected QP's send or write, or 0 if there are no tuned paths.
    #[inline(always)]
    fn short_inline(_: ibv_wr_opcode) -> usize {
        0
    }

    /// Writes what it can of one more request, for which there is room, and notes its id in `ledger`.
    fn open(
        &mut self,
        batch: Self::Batch,
        ledger: &SlotsView<Entry<N::SendNote>>,
        request: Request<'_, N>,
    ) -> std::result::Result<Self::Draft, Refusal>;

    /// Gives the open request of a UD or XRC QP its target. If it is revocable, it may have its data already.
    fn aim(&mut self, batch: &mut Self::Batch, draft: Self::Draft, target: Target<'_, N>);

    /// Gives the open request its data, and adds it to the list. A refusal leaves `batch` as it was.
    fn close(
        &mut self,
        batch: &mut Self::Batch,
        request: Closing<Self::Draft>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal>;

    /// Both steps for a bind or an invalidation, which has no data.
    #[inline(always)]
    fn change_key(
        &mut self,
        batch: &mut Self::Batch,
        ledger: &SlotsView<Entry<N::SendNote>>,
        request: Request<'_, N>,
    ) -> std::result::Result<(), Refusal> {
        let draft = self.open(*batch, ledger, request)?;
        self.close(batch, Closing { thorough: true, ..Closing::of(request, draft) }, Payload::Gather(&[]))
    }

    /// Publishes a list, rings the doorbell, and then calls `unlock`. A rare case that needs a call takes `unlock`
    /// with it: nothing is left to do afterwards, so the common case saves no registers.
    fn ring(&mut self, batch: Self::Batch, span: Span, origin: &Origin<N>, unlock: impl FnOnce()) -> Rung;

    /// All steps for a list of one send, write or read of a connected QP. A refusal does not call `unlock`.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<N::SendNote>>,
        (request, piece): (Request<'_, N>, Ordinary<'_>),
        origin: &Origin<N>,
        unlock: impl FnOnce(),
    ) -> std::result::Result<Rung, Refusal> {
        let mut batch = self.begin();
        let draft = self.open(batch, ledger, request)?;
        self.close(&mut batch, Closing::of(request, draft), Payload::Single(piece))?;
        Ok(self.ring(batch, Span::only(request.ordinal), origin, unlock))
    }

    /// How many of the `published` requests have left the queue.
    #[inline(always)]
    fn retired(&self, origin: &Origin<N>, _published: u32) -> u32 {
        origin.send.retired()
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// A receive request. There is room for its buffers.
#[derive(Clone, Copy)]
pub struct Scatter<'a> {
    /// Its `wr_id`, which takes no register until it is needed.
    pub id: &'a u64,
    /// Some may be empty.
    pub pieces: &'a [ibv_sge],
    /// A constant wherever an encoder is inlined.
    pub shape: Shape,
}

/// What a path expects of a receive's buffers.
#[derive(Clone, Copy)]
pub enum Shape {
    /// There is one, which is not empty and has these bytes.
    Single(Posting, Segment),
    /// Likewise for two.
    Pair(Posting, [Segment; 2]),
    /// There are any number. Any that is empty is [`Refusal::Uncommon`].
    Several,
    /// This is the general path.
    Any,
}

impl Scatter<'_> {
    /// Whether it is in a common list, whose loop has registers to spare.
    #[inline(always)]
    pub fn is_in_run(self) -> bool {
        matches!(self.shape, Shape::Single(Posting::InList, _) | Shape::Pair(Posting::InList, _))
    }

    /// Of two equal values: the one in registers if so, and else the one in memory.
    #[inline(always)]
    pub fn nearest<'a, T>(self, in_registers: &'a T, in_memory: &'a T) -> &'a T {
        if self.is_in_run() { in_registers } else { in_memory }
    }

    /// Stores each SGE that is not empty, with its bytes in the NIC's `order`, from `at` on. Returns where they end.
    #[inline(always)]
    pub fn write(self, row: Row, at: usize, order: [u8; 16]) -> std::result::Result<usize, Refusal> {
        #[inline(always)]
        fn put(row: Row, at: usize, sge: Segment) -> std::result::Result<usize, Refusal> {
            row.set(at, sge).map(|()| at + size_of::<Segment>()).ok_or(Refusal::TooManySges)
        }
        match self.shape {
            Shape::Single(_, sge) => put(row, at, sge.pick(order)),
            Shape::Pair(_, [first, second]) => {
                // One test then serves both.
                let end = put(row, at + size_of::<Segment>(), second.pick(order))?;
                put(row, at, first.pick(order)).map(|_| end)
            }
            Shape::Several if self.pieces.is_empty() => Ok(at),
            Shape::Several => row.set_sges(at, self.pieces, order).ok_or(Refusal::Uncommon),
            Shape::Any => self
                .pieces
                .iter()
                .filter(|piece| piece.length != 0)
                .try_fold(at, |at, piece| put(row, at, Segment::of_sge(piece).pick(order))),
        }
    }
}

/// Encodes the receives of a QP.
pub trait ReceiveQueue<N: Nic>: Send {
    /// Writes the request that has `ordinal` others before it, for which there is room.
    fn write(&mut self, ordinal: u32, scatter: Scatter<'_>) -> std::result::Result<(), Refusal>;

    /// What does the same in a tuned path, with all that it needs in registers.
    #[inline(always)]
    fn pen(&self) -> impl Pen + use<Self, N> {
        |_: u32, _: Scatter<'_>| Err(Refusal::Uncommon)
    }

    /// Publishes the first `count` requests since the last reset, and calls `unlock` as [`SendQueue::ring`] does.
    fn ring(&mut self, count: u32, origin: &Origin<N>, unlock: impl FnOnce()) -> Rung;

    /// How many of the `published` requests have left the queue.
    #[inline(always)]
    fn retired(&self, origin: &Origin<N>, _published: u32) -> u32 {
        origin.receive.retired()
    }

    /// Follows the QP to RESET.
    fn reset(&mut self);
}

/// Writes the receive that has so many others before it.
pub trait Pen: FnMut(u32, Scatter<'_>) -> std::result::Result<(), Refusal> {}

impl<T: FnMut(u32, Scatter<'_>) -> std::result::Result<(), Refusal>> Pen for T {}

/// Encodes the receives of an SRQ.
pub trait SharedQueue: Send {
    /// How many requests it has taken.
    fn published(&self) -> u32;

    /// What writes requests into free slots and notes them in `slots`. Each call
    /// gets the next ordinal, and finds the queue full if the likeliest slot is not free. If it may `search`, which takes
    /// a call, that is so for the first only if no slot is. It keeps what it needs in registers.
    fn pen(&mut self, slots: &SlotLedger, search: bool) -> impl Pen;

    /// Publishes the first `count` requests.
    fn ring(&mut self, count: u32);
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

/// The request that a CQE is about.
pub enum Subject {
    /// The one at this place of the send queue.
    Send(u32),
    /// The oldest receive.
    Receive,
}

/// Decodes completions, for `ibv_poll_cq` and `ibv_start_poll` alike.
pub trait CompletionQueue<N: Nic>: Send {
    /// Names a CQE that has been written.
    type Cqe: Copy;

    /// The next CQE, behind the barrier that makes it safe to read.
    fn peek(&self) -> Option<Self::Cqe>;

    /// Whether there may be one. This has no barrier.
    #[inline(always)]
    fn has_more(&self) -> bool {
        true
    }

    /// Fills every field of `completion`, and retires the request.
    fn decode(&self, cqe: Self::Cqe, sources: &Sources<N>, completion: &mut ibv_wc) -> Decoded;

    /// The QP number in a CQE, and what of that QP it is about, for a NIC that needs to look those up.
    #[inline(always)]
    fn subject(_: Self::Cqe) -> (u32, Subject) {
        (0, Subject::Receive)
    }

    /// What [`Self::peek`] gives, with the marks that [`Self::is`] goes by.
    #[inline(always)]
    fn peek_marked(&self) -> Option<(Self::Cqe, u32)> {
        self.peek().map(|cqe| (cqe, 0))
    }

    /// Whether a CQE with these marks is of a kind that has a tuned path of its own.
    #[inline(always)]
    fn is(_: Plain, _marks: u32) -> bool {
        false
    }

    /// Does what [`Self::decode`] does for a CQE that [`Self::is`] of this kind, if that needs no call. Otherwise it
    /// returns false and retires nothing. Without calls, a loop keeps its state in registers.
    #[inline(always)]
    fn decode_plain(&self, _: Plain, _: Self::Cqe, _: &Sources<N>, _: &mut ibv_wc) -> bool {
        false
    }

    /// For such a loop, over at most `count` CQEs from `first` on: what gives the CQE behind each, if that is written and
    /// of this kind, unless the ring ends first.
    #[inline(always)]
    fn follower(
        &self,
        _: Plain,
        _first: Self::Cqe,
        _count: usize,
    ) -> impl Fn(Self::Cqe) -> Option<Self::Cqe> {
        |_| None
    }

    /// Passes the `count` CQEs before one that [`Self::follower`] led to.
    #[inline(always)]
    fn skip_to(&mut self, _: Self::Cqe, _count: u32) {}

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
