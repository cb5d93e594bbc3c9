//! The checks that every send request passes on its way to the encoder, whichever API it came through.

use std::slice;

use ferroce_verbs_abi::*;

use super::builder::Staged;
use crate::Result;
use crate::heap::{self, SlotsView};
use crate::nic::{Nic, SendQueue};
use crate::queue::{Entry, Opcodes, Origin, Payload, Refusal, Request, SendLimits, Transport, Window};

/// The operations that move data.
const COMMON: Opcodes = Opcodes::INLINE.and(Opcodes::READ).and(Opcodes::ATOMIC);

/// The state behind a QP's send lock.
#[repr(C)]
pub(crate) struct Sender<N: Nic> {
    pub window: Window,
    /// Those of the queue's operations that are common, and those that can be inline.
    common_gather: Opcodes,
    common_inline: Opcodes,
    pub(super) limits: SendLimits,
    transport: Transport,
    ledger: SlotsView<Entry<N::SendNote>>,
    pub queue: N::SendQueue,
    pub(super) staged: Staged<N>,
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
    match count {
        0 => Ok(&[]),
        _ if count > limit as usize => Err(Refusal::TooManySges),
        _ if list.is_null() => Err(Refusal::NullPointer),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(list, count) }),
    }
}

impl<N: Nic> Sender<N> {
    pub(super) fn new(
        queue: N::SendQueue,
        ledger: SlotsView<Entry<N::SendNote>>,
        transport: Transport,
        limits: SendLimits,
        stash: Box<[ibv_sge]>,
    ) -> Self {
        let staged = Staged::new(List { batch: queue.begin(), next: 0 }, transport, stash);
        let (common_gather, common_inline) =
            (limits.opcodes.among(COMMON), limits.opcodes.among(Opcodes::INLINE));
        Self {
            window: Window::new(limits.requests),
            common_gather,
            common_inline,
            limits,
            transport,
            ledger,
            queue,
            staged,
        }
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

    /// Adds a request of a common kind to a list: `wr`, or without one the request that `ibv_wr_*` has staged.
    /// Anything else is left to [`Self::append`], so that the callers of this make no calls and save no registers.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn append_common(
        &mut self,
        origin: &Origin<N>,
        list: &mut List<N>,
        transport: Transport,
        wr: Option<&ibv_send_wr>,
        payload: Payload<'_>,
    ) -> bool {
        let opcode = wr.unwrap_or(&self.staged.wr).opcode;
        let (here, anywhere) = match payload {
            Payload::Gather(_) => (self.common_gather, COMMON),
            Payload::Inline(_) => (self.common_inline, Opcodes::INLINE),
        };
        if !here.has(opcode) {
            return false;
        }
        // SAFETY: `new` made the one set part of the other. The encoder's branches for the rest then fall away.
        unsafe { std::hint::assert_unchecked(anywhere.has(opcode)) };
        // SAFETY: the caller's promise.
        unsafe { self.encode(origin, list, transport, wr, payload) }.is_ok()
    }

    /// Adds any request to a list, or says which rule it breaks.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(never)]
    pub(super) unsafe fn append(
        &mut self,
        origin: &Origin<N>,
        wr: Option<&ibv_send_wr>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        let opcode = wr.unwrap_or(&self.staged.wr).opcode;
        if !self.limits.opcodes.has(opcode) {
            return Err(Refusal::Opcode);
        }
        if matches!(payload, Payload::Inline(_)) && !Opcodes::INLINE.has(opcode) {
            return Err(Refusal::CannotInline);
        }
        let mut list = self.staged.list;
        // SAFETY: the caller's promise.
        unsafe { self.encode(origin, &mut list, self.transport, wr, payload) }
            .map(|()| self.staged.list = list)
    }

    #[inline(always)]
    unsafe fn encode(
        &mut self,
        origin: &Origin<N>,
        list: &mut List<N>,
        transport: Transport,
        wr: Option<&ibv_send_wr>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        // SAFETY: both callers were promised this.
        let request = unsafe { Request::new(wr.unwrap_or(&self.staged.wr), transport, list.next) };
        let published = self.window.head;
        self.window.admit(list.next, || self.queue.retired(origin, published))?;
        self.queue.write(&mut list.batch, &self.ledger, request, payload)?;
        list.next = list.next.wrapping_add(1);
        Ok(())
    }

    /// Hands a list to the NIC.
    #[inline(always)]
    pub(super) fn publish(&mut self, origin: &Origin<N>, list: List<N>) -> Result<()> {
        match list.next.wrapping_sub(std::mem::replace(&mut self.window.head, list.next)) {
            0 => Ok(()),
            count => self.queue.ring(list.batch, count, origin),
        }
    }
}
