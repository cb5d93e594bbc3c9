//! The checks that every send request passes on its way to the encoder, whichever API it came through.

use std::slice;

use ferroce_verbs_abi::*;

use super::builder::Staged;
use crate::heap::SlotsView;
use crate::hw::opaque;
use crate::nic::{Closing, DraftOf as Draft, Nic, Rung, SendQueue, Span};
use crate::queue::{
    Entry, Opcodes, Ordinary, Origin, Payload, Posting, Refusal, Request, SendLimits, Transport, Window,
};

/// The kinds of data with which a request needs no further check.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Takes(pub u8);

impl Takes {
    pub const NOTHING: Self = Self(0);
    const GATHER: u8 = 1;
    const INLINE: u8 = 2;
    /// One SGE of eight bytes, as an atomic has.
    const OPERAND: u8 = 4;

    /// On a QP that supports the opcode.
    #[inline(always)]
    pub fn of(opcode: ibv_wr_opcode) -> Self {
        match opcode {
            _ if Opcodes::INLINE.has(opcode) => Self(Self::GATHER | Self::INLINE),
            _ if Opcodes::READ.has(opcode) => Self(Self::GATHER),
            _ if Opcodes::ATOMIC.has(opcode) => Self(Self::OPERAND),
            _ => Self::NOTHING,
        }
    }

    #[inline(always)]
    pub fn payload(self, payload: Payload<'_>) -> bool {
        let kinds = match payload {
            Payload::Inline(_) => Self::INLINE,
            // Or the compiler makes a branch of it.
            _ => opaque((Self::GATHER | (u8::from(payload.is_operand()) * Self::OPERAND)).into()) as u8,
        };
        self.0 & kinds != 0
    }
}

/// The highest opcode that a path takes. Told so, the compiler drops an encoder's branches for the others.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// Sends, writes and reads.
    Basic = IBV_WR_RDMA_READ as isize,
    /// Also atomics, and sends that invalidate a key.
    Transfers = IBV_WR_SEND_WITH_INV as isize,
}

/// The lowest opcode that a transport has.
#[inline(always)]
fn first_opcode(transport: Transport) -> ibv_wr_opcode {
    if transport == Transport::Datagram { IBV_WR_SEND } else { IBV_WR_RDMA_WRITE }
}

/// The state behind a QP's send lock. What every request needs comes first.
#[repr(C)]
pub(crate) struct Sender<N: Nic> {
    pub window: Window,
    /// How many opcodes in a row, from the transport's first, are basic and take SGEs, and take inline data.
    basic: [u32; 2],
    ledger: SlotsView<Entry<N::SendNote>>,
    pub queue: N::SendQueue,
    pub(super) staged: Staged<N>,
    pub(super) limits: SendLimits,
    /// By opcode. A queue that takes no SGEs has nothing here.
    takes: [Takes; Reach::Transfers as usize + 1],
    pub(super) transport: Transport,
}

/// Requests that are written but not yet published.
pub(super) struct List<N: Nic> {
    pub batch: <N::SendQueue as SendQueue<N>>::Batch,
    /// The ordinal of the next request.
    pub next: u32,
}

impl<N: Nic> Clone for List<N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<N: Nic> Copy for List<N> {}

/// The SGEs of a work request, if it has some and they are within `limit`. A negative count is not.
///
/// # Safety
/// `list` must be null or point at `count` SGEs.
#[inline(always)]
pub(super) unsafe fn some_sges<'a>(list: *const ibv_sge, count: usize, limit: u32) -> Option<&'a [ibv_sge]> {
    if count.wrapping_sub(1) >= limit as usize {
        return None;
    }
    // SAFETY: the caller's promise, and the count is within a 32-bit limit.
    unsafe {
        std::hint::assert_unchecked(count != 0 && count <= u32::MAX as usize);
        list.as_ref().map(|_| slice::from_raw_parts(list, count))
    }
}

/// The same for any number, with the rule that they break.
///
/// # Safety
/// As for [`some_sges`].
#[inline(always)]
pub(super) unsafe fn sges<'a>(
    list: *const ibv_sge,
    count: usize,
    limit: u32,
) -> Result<&'a [ibv_sge], Refusal> {
    // SAFETY: the caller's promise.
    if let Some(pieces) = unsafe { some_sges(list, count, limit) } {
        return Ok(pieces);
    }
    std::hint::cold_path();
    match count {
        0 => Ok(&[]),
        _ if count > limit as usize => Err(Refusal::TooManySges),
        _ => Err(Refusal::NullPointer),
    }
}

/// The `common` methods leave anything unusual to the general ones, so that their callers make no calls and save
/// few registers. They give no reason, and one SGE is always within their limit.
impl<N: Nic> Sender<N> {
    pub(super) fn new(
        queue: N::SendQueue,
        ledger: SlotsView<Entry<N::SendNote>>,
        transport: Transport,
        limits: SendLimits,
    ) -> Self {
        let staged = Staged::new(List { batch: queue.begin(), next: 0 });
        let is_supported = |opcode| limits.sges != 0 && limits.opcodes.has(opcode);
        let takes = std::array::from_fn(|opcode| opcode as u32)
            .map(|opcode| if is_supported(opcode) { Takes::of(opcode) } else { Takes::NOTHING });
        let basic = [Takes::GATHER, Takes::INLINE].map(|kind| {
            let candidates = &takes[first_opcode(transport) as usize..=Reach::Basic as usize];
            candidates.iter().take_while(|takes| takes.0 & kind != 0).count() as u32
        });
        Self { window: Window::new(limits.requests), basic, takes, limits, transport, ledger, queue, staged }
    }

    #[inline(always)]
    pub(super) fn begin(&self) -> List<N> {
        List { batch: self.queue.begin(), next: self.window.head }
    }

    /// Whether a list is as good as one just begun.
    #[inline(always)]
    pub(super) fn is_at_start(&self, list: &List<N>) -> bool {
        list.next == self.window.head && self.queue.is_at_start(&list.batch)
    }

    #[inline(always)]
    pub(super) fn takes(&self, opcode: ibv_wr_opcode) -> Takes {
        self.takes.get(opcode as usize).copied().unwrap_or(Takes::NOTHING)
    }

    /// Whether a request is within `reach`, and needs no further check.
    #[inline(always)]
    fn is_common(
        &self,
        transport: Transport,
        opcode: ibv_wr_opcode,
        payload: Payload<'_>,
        reach: Reach,
    ) -> bool {
        if let Reach::Transfers = reach {
            return self.takes(opcode).payload(payload);
        }
        self.is_basic(transport, opcode, matches!(payload, Payload::Inline(_)))
    }

    #[inline(always)]
    fn is_basic(&self, transport: Transport, opcode: ibv_wr_opcode, is_inline: bool) -> bool {
        let is_basic = opcode.wrapping_sub(first_opcode(transport)) < self.basic[usize::from(is_inline)];
        if is_basic {
            // SAFETY: `new` counted no further.
            unsafe { std::hint::assert_unchecked(opcode <= Reach::Basic as u32) };
        }
        is_basic
    }

    /// Checks that there is room for the request that has `ordinal` others before it.
    #[inline(always)]
    pub(super) fn admit(&mut self, origin: &Origin<N>, ordinal: u32) -> Result<(), Refusal> {
        self.window.admit(ordinal, |published| self.queue.retired(origin, published))
    }

    /// Starts the next request of a list, which is admitted. The queue must support its opcode, which changes no key.
    #[inline(always)]
    pub(super) fn open(&mut self, list: List<N>, request: Request<'_, N>) -> Result<Draft<N>, Refusal> {
        self.queue.open(list.batch, &self.ledger, request)
    }

    /// Opens a request that is admitted, and gives it its target and its data. For `thorough`, see [`Closing::checked`].
    #[inline(always)]
    fn write(
        &mut self,
        list: &mut List<N>,
        (request, payload): (Request<'_, N>, Payload<'_>),
        thorough: bool,
    ) -> Result<(), Refusal> {
        let draft = self.open(*list, request)?;
        // To load it again costs less than to save a register for it.
        let mut batch = if request.posting == Posting::Alone { self.queue.begin() } else { list.batch };
        if let Some(target) = request.target()? {
            self.queue.aim(&mut batch, draft, target);
        }
        let closing = Closing::of(request, draft);
        self.queue.close(
            &mut batch,
            if thorough { closing.checked(request.opcode(), payload) } else { closing },
            payload,
        )?;
        *list = List { batch, next: request.ordinal.wrapping_add(1) };
        Ok(())
    }

    /// Adds a request that is admitted to a list.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn append_common(
        &mut self,
        (transport, posting): (Transport, Posting),
        list: &mut List<N>,
        (wr, payload): (&ibv_send_wr, Payload<'_>),
        reach: Reach,
    ) -> Option<()> {
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, transport, posting, list.next) };
        self.is_common(transport, wr.opcode, payload, reach).then_some(())?;
        // In a mixed list an SGE may be empty, or pass the ring's end.
        let thorough = matches!((reach, payload), (Reach::Transfers, Payload::Gather(_)));
        self.write(list, (request.known_basic(matches!(reach, Reach::Basic)), payload), thorough).ok()
    }

    /// Posts a list of one send, write or read of one SGE to a connected QP, and calls `unlock`. Or it does neither.
    ///
    /// # Safety
    /// As for [`Request::new`], and the request's SGE must be valid.
    #[inline(always)]
    pub(super) unsafe fn post_common(
        &mut self,
        origin: &Origin<N>,
        wr: &ibv_send_wr,
        unlock: impl FnOnce(),
    ) -> Option<Rung> {
        let (ordinal, transport) = (self.window.head, Transport::Connected);
        self.is_basic(transport, wr.opcode, false).then_some(())?;
        self.admit(origin, ordinal).ok()?;
        // SAFETY: the caller's promise.
        let (request, piece) = unsafe {
            (
                Request::new(wr, transport, Posting::Alone, ordinal).known_basic(true),
                Ordinary::new(wr.sg_list.as_ref()?, Posting::Alone)?,
            )
        };
        self.window.head = ordinal.wrapping_add(1);
        let rung = self.queue.post_alone(&self.ledger, (request, piece), origin, unlock);
        rung.inspect_err(|_| self.window.head = ordinal).ok()
    }

    /// Adds a bind or an invalidation, which is checked and admitted, to the list given or else the staged one.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn change_key(
        &mut self,
        (transport, posting): (Transport, Posting),
        list: Option<&mut List<N>>,
        wr: &ibv_send_wr,
    ) -> Result<(), Refusal> {
        let List { batch, next } = list.unwrap_or(&mut self.staged.list);
        // SAFETY: the caller's promise.
        self.queue.change_key(batch, &self.ledger, unsafe { Request::new(wr, transport, posting, *next) })?;
        *next = next.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check(&self, opcode: ibv_wr_opcode, payload: Payload<'_>) -> Result<(), Refusal> {
        match payload {
            _ if !self.limits.opcodes.has(opcode) => Err(Refusal::Opcode),
            Payload::Inline(_) if !Opcodes::INLINE.has(opcode) => Err(Refusal::CannotInline),
            _ => Ok(()),
        }
    }

    /// Adds any request to the staged list, or says which rule it breaks.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(never)]
    pub(super) unsafe fn append(
        &mut self,
        origin: &Origin<N>,
        posting: Posting,
        wr: &ibv_send_wr,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        self.check(wr.opcode, payload)?;
        let mut list = self.staged.list;
        self.admit(origin, list.next)?;
        // SAFETY: the caller's promise.
        unsafe {
            if Opcodes::WINDOW.has(wr.opcode) {
                return self.change_key((self.transport, posting), None, wr);
            }
            let request = Request::new(wr, self.transport, posting, list.next);
            self.write(&mut list, (request, payload), true).map(|()| self.staged.list = list)
        }
    }

    /// Hands a list to the NIC, and calls `unlock` once the queue is no longer needed.
    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        origin: &Origin<N>,
        (list, posting): (List<N>, Posting),
        unlock: impl FnOnce(),
    ) -> Rung {
        match list.next.wrapping_sub(self.window.head) {
            0 => {
                std::hint::cold_path();
                unlock();
                Rung(0)
            }
            count => self.publish_counted(origin, (list, posting), count, unlock),
        }
    }

    /// The same for a list of one request. Its ordinal is loaded afresh, which frees a register until now.
    #[inline(always)]
    pub(super) fn publish_one(&mut self, origin: &Origin<N>, list: List<N>, unlock: impl FnOnce()) -> Rung {
        let list = List { next: self.window.head.wrapping_add(1), ..list };
        self.publish_counted(origin, (list, Posting::Alone), 1, unlock)
    }

    /// The same for a list that is known to have `count` requests, at least one.
    #[inline(always)]
    pub(super) fn publish_counted(
        &mut self,
        origin: &Origin<N>,
        (list, posting): (List<N>, Posting),
        count: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        self.window.head = list.next;
        self.queue.ring(list.batch, Span { count, end: list.next, posting }, origin, unlock)
    }
}
