//! The checks that every send request passes on its way to the encoder, whichever API it came through.

use std::slice;

use ferroce_verbs_abi::*;

use super::builder::Staged;
use crate::Result;
use crate::heap::{self, SlotsView};
use crate::nic::{Nic, SendQueue};
use crate::queue::{Entry, Opcodes, Origin, Payload, Refusal, Request, SendLimits, Transport, Window};

/// Bits of [`Sender::common`]. A queue that takes no SGEs has neither.
const GATHER: u8 = 1;
const INLINE: u8 = 2;

/// The highest opcode that a path takes. Told so, the compiler drops an encoder's branches for the others.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// Sends, writes and reads.
    Basic = IBV_WR_RDMA_READ as isize,
    /// Also atomics, and sends that invalidate a key.
    Transfers = IBV_WR_SEND_WITH_INV as isize,
}

/// The state behind a QP's send lock.
#[repr(C)]
pub(crate) struct Sender<N: Nic> {
    pub window: Window,
    /// By opcode: the kinds of payload with which it needs no further check.
    common: [u8; 16],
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
        let bit = |bit: u8, opcodes: Opcodes, opcode: u32| {
            if limits.sges != 0 && limits.opcodes.has(opcode) && opcodes.has(opcode) { bit } else { 0 }
        };
        let transfers = Opcodes::INLINE.and(Opcodes::READ).and(Opcodes::ATOMIC);
        let common = std::array::from_fn(|opcode| {
            bit(GATHER, transfers, opcode as u32) | bit(INLINE, Opcodes::INLINE, opcode as u32)
        });
        Self { window: Window::new(limits.requests), common, limits, transport, ledger, queue, staged }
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

    /// Adds a request of a common kind to a list: the one given, or else the staged request to the staged list.
    /// Anything else is left to [`Self::append`], so that the callers of this make no calls and save few registers.
    /// One SGE is always within the limit.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn append_common(
        &mut self,
        origin: &Origin<N>,
        transport: Transport,
        given: Option<(&mut List<N>, &ibv_send_wr)>,
        payload: Payload<'_>,
        reach: Reach,
    ) -> bool {
        let Self { window, common, ledger, queue, staged, .. } = self;
        let (list, wr) = given.unwrap_or((&mut staged.list, &staged.wr));
        let kind = if matches!(payload, Payload::Gather(_)) { GATHER } else { INLINE };
        if common[..=reach as usize].get(wr.opcode as usize).is_none_or(|kinds| kinds & kind == 0) {
            return false;
        }
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, transport, list.next, true) };
        list.push(window, queue, ledger, origin, request, payload).is_ok()
    }

    /// Adds any request to the staged list, or says which rule it breaks. Without `wr`, it is the staged request.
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
        let Self { window, limits, transport, ledger, queue, staged, .. } = self;
        let wr = wr.unwrap_or(&staged.wr);
        if !limits.opcodes.has(wr.opcode) {
            return Err(Refusal::Opcode);
        }
        if matches!(payload, Payload::Inline(_)) && !Opcodes::INLINE.has(wr.opcode) {
            return Err(Refusal::CannotInline);
        }
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, *transport, staged.list.next, false) };
        staged.list.push(window, queue, ledger, origin, request, payload)
    }

    /// Hands a list to the NIC.
    #[inline(always)]
    pub(super) fn publish(&mut self, origin: &Origin<N>, list: List<N>) -> Result<()> {
        match list.next.wrapping_sub(self.window.head) {
            0 => Ok(()),
            count => self.publish_counted(origin, list, count),
        }
    }

    /// The same for a list that is known to have `count` requests, at least one.
    #[inline(always)]
    pub(super) fn publish_counted(&mut self, origin: &Origin<N>, list: List<N>, count: u32) -> Result<()> {
        self.window.head = list.next;
        self.queue.ring(list.batch, count, origin)
    }
}

impl<N: Nic> List<N> {
    #[inline(always)]
    fn push(
        &mut self,
        window: &mut Window,
        queue: &mut N::SendQueue,
        ledger: &SlotsView<Entry<N::SendNote>>,
        origin: &Origin<N>,
        request: Request<'_, N>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        window.admit(request.ordinal, |published| queue.retired(origin, published))?;
        queue.write(&mut self.batch, ledger, request, payload)?;
        self.next = request.ordinal.wrapping_add(1);
        Ok(())
    }
}
