//! The checks that every send request passes on its way to the encoder, whichever API it came through.

use std::slice;

use ferroce_verbs_abi::*;

use super::builder::Staged;
use crate::Result;
use crate::heap::{self, SlotsView};
use crate::hw::opaque;
use crate::nic::{Closing, DraftOf as Draft, Nic, Rung, SendQueue, Span};
use crate::queue::{
    Entry, Opcodes, Ordinary, Origin, Payload, Refusal, Request, SendLimits, Transport, Window,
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
    pub fn payload(self, payload: Payload<'_>, reach: Reach) -> bool {
        let has = |kind: u8| self.0 & kind != 0;
        match (payload, reach) {
            (Payload::Inline(_), _) => has(Self::INLINE),
            (_, Reach::Basic) => has(Self::GATHER),
            (_, Reach::Transfers) if has(Self::GATHER) => true,
            // Or the compiler merges the tests, and the common case takes a branch.
            (_, Reach::Transfers) => {
                std::hint::cold_path();
                opaque(self.0.into()) as u8 & Self::OPERAND != 0 && payload.is_operand()
            }
        }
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

/// The state behind a QP's send lock. What every request needs comes first.
#[repr(C)]
pub(crate) struct Sender<N: Nic> {
    pub window: Window,
    /// By opcode. A queue that takes no SGEs has nothing here.
    takes: [Takes; 16],
    ledger: SlotsView<Entry<N::SendNote>>,
    pub queue: N::SendQueue,
    pub(super) limits: SendLimits,
    pub(super) staged: Staged<N>,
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

/// The SGEs of a work request, if they are within `limit`. A negative count is not.
///
/// # Safety
/// `list` must be null or point at `count` SGEs.
#[inline(always)]
pub(super) unsafe fn sges<'a>(
    list: *const ibv_sge,
    count: usize,
    limit: u32,
) -> std::result::Result<&'a [ibv_sge], Refusal> {
    if count.wrapping_sub(1) < limit as usize && !list.is_null() {
        // SAFETY: the caller's promise.
        return Ok(unsafe { slice::from_raw_parts(list, count) });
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
        stash: Box<[ibv_sge]>,
    ) -> Self {
        let staged = Staged::new(List { batch: queue.begin(), next: 0 }, transport, stash);
        let is_supported = |opcode| limits.sges != 0 && limits.opcodes.has(opcode);
        let takes = std::array::from_fn(|opcode| opcode as u32)
            .map(|opcode| if is_supported(opcode) { Takes::of(opcode) } else { Takes::NOTHING });
        Self { window: Window::new(limits.requests), takes, limits, transport, ledger, queue, staged }
    }

    /// Room for the data of a request whose target `ibv_wr_*` gives only afterwards.
    pub(super) fn stash(
        transport: Transport,
        has_builder: bool,
        limits: &SendLimits,
    ) -> Result<Box<[ibv_sge]>> {
        let needed = (limits.sges as usize).max(1 + (limits.inline as usize).div_ceil(size_of::<ibv_sge>()));
        let count = if has_builder && transport != Transport::Connected { needed } else { 0 };
        heap::collect(std::iter::repeat_n(ibv_sge::default(), count))
    }

    #[inline(always)]
    pub(super) fn begin(&self) -> List<N> {
        List { batch: self.queue.begin(), next: self.window.head }
    }

    #[inline(always)]
    pub(super) fn takes(&self, opcode: ibv_wr_opcode, reach: Reach) -> Takes {
        self.takes[..=reach as usize].get(opcode as usize).copied().unwrap_or(Takes::NOTHING)
    }

    #[inline(always)]
    fn admit(&mut self, origin: &Origin<N>, ordinal: u32) -> std::result::Result<(), Refusal> {
        self.window.admit(ordinal, |published| self.queue.retired(origin, published))
    }

    /// Starts the next request of a list. The queue must support its opcode, which changes no key.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn open(
        &mut self,
        origin: &Origin<N>,
        transport: Transport,
        list: List<N>,
        wr: &ibv_send_wr,
    ) -> std::result::Result<Draft<N>, Refusal> {
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, transport, list.next) };
        self.admit(origin, list.next)?;
        self.queue.open(list.batch, &self.ledger, request)
    }

    /// Ends the request that [`Self::open`] started, in the list given or else the staged one. Without the request's
    /// `opcode`, its data must be such as it [`Takes`].
    #[inline(always)]
    pub(super) fn close(
        &mut self,
        transport: Transport,
        list: Option<&mut List<N>>,
        (draft, opcode): (Draft<N>, Option<ibv_wr_opcode>),
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        let List { batch, next } = list.unwrap_or(&mut self.staged.list);
        let odd_atomic = opcode.is_some_and(|opcode| Opcodes::ATOMIC.has(opcode) && !payload.is_operand());
        let request = Closing { draft, transport, ordinal: *next, thorough: opcode.is_some(), odd_atomic };
        self.queue.close(batch, request, payload)?;
        *next = next.wrapping_add(1);
        Ok(())
    }

    /// Adds a request to a list.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn append_common(
        &mut self,
        origin: &Origin<N>,
        transport: Transport,
        list: &mut List<N>,
        (wr, payload): (&ibv_send_wr, Payload<'_>),
        reach: Reach,
    ) -> Option<()> {
        self.takes(wr.opcode, reach).payload(payload, reach).then_some(())?;
        // SAFETY: the caller's promise.
        let draft = unsafe { self.open(origin, transport, *list, wr) }.ok()?;
        self.close(transport, Some(list), (draft, None), payload).ok()
    }

    /// Posts a list of one send, write or read of one SGE, and calls `unlock`. Or it does neither.
    ///
    /// # Safety
    /// As for [`Request::new`], and the request's SGE must be valid.
    #[inline(always)]
    pub(super) unsafe fn post_common(
        &mut self,
        origin: &Origin<N>,
        (transport, wr): (Transport, &ibv_send_wr),
        unlock: impl FnOnce(),
    ) -> Option<Rung> {
        let ordinal = self.window.head;
        // SAFETY: the caller's promise.
        let (request, piece) =
            unsafe { (Request::new(wr, transport, ordinal), Ordinary::new(wr.sg_list.as_ref()?)?) };
        self.takes(wr.opcode, Reach::Basic).payload(Payload::Single(piece), Reach::Basic).then_some(())?;
        self.admit(origin, ordinal).ok()?;
        self.window.head = ordinal.wrapping_add(1);
        let rung = self.queue.post_alone(&self.ledger, (request, piece), origin, unlock);
        rung.inspect_err(|_| self.window.head = ordinal).ok()
    }

    /// Adds a bind or an invalidation to the list given, or else the staged one.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn change_key(
        &mut self,
        origin: &Origin<N>,
        list: Option<&mut List<N>>,
        wr: &ibv_send_wr,
    ) -> std::result::Result<(), Refusal> {
        let ordinal = list.as_ref().map_or(self.staged.list.next, |list| list.next);
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, self.transport, ordinal) };
        self.check(wr.opcode, Payload::Gather(&[]))?;
        self.admit(origin, ordinal)?;
        let list = list.unwrap_or(&mut self.staged.list);
        self.queue.change_key(&mut list.batch, &self.ledger, request)?;
        list.next = ordinal.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn check(&self, opcode: ibv_wr_opcode, payload: Payload<'_>) -> std::result::Result<(), Refusal> {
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
        wr: &ibv_send_wr,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        self.check(wr.opcode, payload)?;
        // SAFETY: the caller's promise.
        unsafe {
            if Opcodes::WINDOW.has(wr.opcode) {
                return self.change_key(origin, None, wr);
            }
            let draft = self.open(origin, self.transport, self.staged.list, wr)?;
            self.complete_draft(draft, wr.opcode, payload)
        }
    }

    /// Gives any data to the open request of the staged list, or says which rule that breaks.
    #[inline(never)]
    pub(super) fn complete_draft(
        &mut self,
        draft: Draft<N>,
        opcode: ibv_wr_opcode,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        self.check(opcode, payload)?;
        self.close(self.transport, None, (draft, Some(opcode)), payload)
    }

    /// Hands a list to the NIC, and calls `unlock` once the queue is no longer needed.
    #[inline(always)]
    pub(super) fn publish(&mut self, origin: &Origin<N>, list: List<N>, unlock: impl FnOnce()) -> Rung {
        match list.next.wrapping_sub(self.window.head) {
            0 => {
                unlock();
                Rung(0)
            }
            count => self.publish_counted(origin, list, count, unlock),
        }
    }

    /// The same for a list that is known to have `count` requests, at least one.
    #[inline(always)]
    pub(super) fn publish_counted(
        &mut self,
        origin: &Origin<N>,
        list: List<N>,
        count: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        self.window.head = list.next;
        self.queue.ring(list.batch, Span { count, end: list.next }, origin, unlock)
    }
}
