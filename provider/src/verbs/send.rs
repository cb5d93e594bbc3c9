//! `ibv_post_send`, and the checks that every send request passes on its way to the encoder.

use std::slice;

use ferroce_verbs_abi::*;

use super::builder::Staged;
use super::{Mr, Qp};
use crate::heap::{self, SlotsView};
use crate::nic::{Nic, SendQueue};
use crate::queue::{
    Api, Entry, Inline, Opcodes, Origin, Payload, Refusal, Request, SendLimits, Transport, Window,
};
use crate::{Error, Result, explain, refuse};

/// The state behind a QP's send lock.
#[repr(C)]
pub(crate) struct Sender<N: Nic> {
    pub window: Window,
    pub(super) limits: SendLimits,
    pub(super) transport: Transport,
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
        Self { window: Window::new(limits.requests), limits, transport, ledger, queue, staged }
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

    /// Adds a request to a list: `wr`, or without one the request that `ibv_wr_*` has staged.
    ///
    /// # Safety
    /// As for [`Request::new`].
    #[inline(always)]
    pub(super) unsafe fn append(
        &mut self,
        origin: &Origin<N>,
        list: &mut List<N>,
        transport: Transport,
        wr: Option<&ibv_send_wr>,
        payload: Payload<'_>,
    ) -> std::result::Result<(), Refusal> {
        let wr = wr.unwrap_or(&self.staged.wr);
        if !self.limits.opcodes.has(wr.opcode) {
            return Err(Refusal::Opcode);
        }
        if matches!(payload, Payload::Inline(_)) && !Opcodes::INLINE.has(wr.opcode) {
            return Err(Refusal::CannotInline);
        }
        let published = self.window.head;
        self.window.admit(list.next, || self.queue.retired(origin, published))?;
        // SAFETY: the caller's promise.
        let request = unsafe { Request::new(wr, transport, list.next) };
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

    /// Adds a request of `ibv_post_send`, with the data that it names.
    ///
    /// # Safety
    /// The pointers in `wr` must be valid.
    #[inline(always)]
    unsafe fn append_posted(
        &mut self,
        origin: &Origin<N>,
        list: &mut List<N>,
        transport: Transport,
        wr: &ibv_send_wr,
    ) -> std::result::Result<(), Refusal> {
        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        // SAFETY: the caller's promise covers the SGEs, the inline data and the handles.
        unsafe {
            // One SGE is by far the commonest shape. Told so, the compiler drops the encoder's loops.
            if wr.num_sge == 1 && !inline {
                let one = sges(wr.sg_list, 1, self.limits.sges)?;
                return self.append(origin, list, transport, Some(wr), Payload::Gather(one));
            }
            let pieces = sges(wr.sg_list, wr.num_sge as usize, self.limits.sges)?;
            if inline && !pieces.is_empty() {
                let data = Inline::new(pieces, self.limits.inline)?;
                self.append(origin, list, transport, Some(wr), Payload::Inline(data))
            } else {
                self.append(origin, list, transport, Some(wr), Payload::Gather(pieces))
            }
        }
    }
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_send`. A failure leaves the request that it is about in `refused`; those before it are posted.
    ///
    /// # Safety
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        first: *mut ibv_send_wr,
        refused: Option<&mut *mut ibv_send_wr>,
    ) -> Result<()> {
        let Some(queues) = &self.queues else { return Err(self.no_queues(first, refused)) };
        let (sender, origin) = (&mut *queues.sender.lock(), &queues.origin);
        // SAFETY: the caller's promise.
        unsafe {
            match sender.transport {
                Transport::Connected => self.post_list(sender, origin, Transport::Connected, first, refused),
                Transport::Datagram => self.post_list(sender, origin, Transport::Datagram, first, refused),
                Transport::Xrc => self.post_list(sender, origin, Transport::Xrc, first, refused),
            }
        }
    }

    #[inline(always)]
    unsafe fn post_list(
        &self,
        sender: &mut Sender<N>,
        origin: &Origin<N>,
        transport: Transport,
        mut next: *mut ibv_send_wr,
        refused: Option<&mut *mut ibv_send_wr>,
    ) -> Result<()> {
        let mut list = sender.begin();
        // SAFETY: the list is valid, as `post_send` was promised.
        while let Some(wr) = unsafe { next.as_ref() } {
            // SAFETY: as above.
            if let Err(refusal) = unsafe { sender.append_posted(origin, &mut list, transport, wr) } {
                // SAFETY: as above.
                return Err(unsafe { self.stop_at(sender, origin, list, wr, refusal, refused) });
            }
            next = wr.next;
        }
        sender.publish(origin, list)
    }

    #[cold]
    #[inline(never)]
    unsafe fn stop_at(
        &self,
        sender: &mut Sender<N>,
        origin: &Origin<N>,
        list: List<N>,
        wr: &ibv_send_wr,
        refusal: Refusal,
        refused: Option<&mut *mut ibv_send_wr>,
    ) -> Error {
        if let Some(refused) = refused {
            *refused = std::ptr::from_ref(wr).cast_mut();
        }
        // SAFETY: the list is valid, as `post_send` was promised.
        let pieces = unsafe { sges(wr.sg_list, wr.num_sge as usize, sender.limits.sges) }.unwrap_or_default();
        let error = self.explain(&sender.limits, wr, Payload::Gather(pieces).bytes(), refusal, Api::PostSend);
        sender.publish(origin, list).err().unwrap_or(error)
    }

    #[cold]
    pub(super) fn explain(
        &self,
        limits: &SendLimits,
        wr: &ibv_send_wr,
        bytes: u64,
        refusal: Refusal,
        api: Api,
    ) -> Error {
        explain::post::send(
            self.context.device,
            self.number,
            limits,
            wr,
            bytes,
            refusal,
            N::errno(refusal, api),
        )
    }

    #[cold]
    #[inline(never)]
    pub(super) fn no_queues<Wr>(&self, first: *mut Wr, refused: Option<&mut *mut Wr>) -> Error {
        if let Some(refused) = refused {
            *refused = first;
        }
        refuse!(
            self.context.device,
            libc::EINVAL,
            "QP {:#x} is an XRC target, and has no queue to post to.",
            self.number
        )
    }

    /// `ibv_bind_mw`: binds a window of type 1, under its next key.
    ///
    /// # Safety
    /// The region in `bind` must be null or one of this NIC's.
    pub unsafe fn bind_window(&self, window: &mut ibv_mw, bind: &ibv_mw_bind) -> Result<()> {
        if bind.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 {
            return Err(refuse!(
                self.context.device,
                libc::EINVAL,
                "a window of type 1 cannot be zero-based."
            ));
        }
        // SAFETY: the caller's promise.
        unsafe { bind.bind_info.mr.cast::<Mr<N>>().as_ref() }.map(Mr::check_bindable).transpose()?;
        let rkey = window.rkey & !0xff | window.rkey.wrapping_add(1) & 0xff;
        let mut wr = convert!(bind => ibv_send_wr { wr_id, send_flags; opcode: IBV_WR_BIND_MW, });
        wr.__bindgen_anon_2.bind_mw =
            ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw: window, rkey, bind_info: bind.bind_info };
        // SAFETY: the list is one request, whose window and region are live.
        unsafe { self.post_send(&mut wr, None) }?;
        window.rkey = rkey;
        Ok(())
    }
}
