//! `ibv_post_send`.
//!
//! Each transport has small functions for the commonest lists, picked when the QP is made. They hand over to
//! a more general one at the first thing that is out of their way.

use ferroce_verbs_abi::*;

use super::send::{List, Reach, Sender, sges};
use super::{Mr, Qp, Queues};
use crate::explain::post::Backlog;
use crate::hw::Held;
use crate::nic::Nic;
use crate::queue::{Api, Inline, Origin, Payload, Refusal, SendLimits, Transport};
use crate::{Error, Result, explain, refuse};

/// Where to note the request that a failure is about.
pub(super) type Refused<'a, Wr> = Option<&'a mut *mut Wr>;

/// Posts a list. It returns an errno, so that a hand-over is a jump.
type Path<N> = unsafe fn(&Qp<N>, &ibv_send_wr, Refused<'_, ibv_send_wr>) -> i32;

/// The common shapes of a request.
const ONE_SGE: usize = 0;
const ONE_INLINE: usize = 1;
const SGES: usize = 2;

/// The paths of a QP.
#[repr(C)]
pub(super) struct Paths<N: Nic> {
    /// For one request, by its shape.
    single: [Path<N>; 3],
    /// For a list that starts with a request of one SGE that is not inline.
    run: Path<N>,
    mixed: Path<N>,
}

#[inline(always)]
fn is_inline(wr: &ibv_send_wr) -> bool {
    wr.send_flags & IBV_SEND_INLINE != 0
}

impl<N: Nic> Paths<N> {
    /// For a QP of this transport, or for one without queues.
    pub fn new(transport: Option<Transport>) -> Self {
        match transport {
            Some(Transport::Connected) => Self::of::<{ Transport::Connected as u8 }>(),
            Some(Transport::Datagram) => Self::of::<{ Transport::Datagram as u8 }>(),
            Some(Transport::Xrc) => Self::of::<{ Transport::Xrc as u8 }>(),
            None => Self { single: [Qp::post_any; _], run: Qp::post_any, mixed: Qp::post_any },
        }
    }

    fn of<const T: u8>() -> Self {
        Self {
            single: [Qp::post_one::<T, ONE_SGE>, Qp::post_one::<T, ONE_INLINE>, Qp::post_one::<T, SGES>],
            run: Qp::post_list::<T, true>,
            mixed: Qp::post_list::<T, false>,
        }
    }

    #[inline(always)]
    fn pick(&self, first: &ibv_send_wr) -> Path<N> {
        match (first.next.is_null(), first.num_sge == 1, is_inline(first)) {
            (true, true, false) => self.single[ONE_SGE],
            (true, true, true) => self.single[ONE_INLINE],
            (true, false, false) => self.single[SGES],
            (false, true, false) => self.run,
            _ => self.mixed,
        }
    }
}

/// The data of a request.
///
/// # Safety
/// The request's SGEs, and any inline data that they name, must be valid.
#[inline(always)]
unsafe fn payload<'a>(wr: &'a ibv_send_wr, limits: &SendLimits) -> std::result::Result<Payload<'a>, Refusal> {
    // SAFETY: the caller's promise.
    unsafe {
        match sges(wr.sg_list, wr.num_sge as usize, limits.sges)? {
            pieces if !is_inline(wr) || pieces.is_empty() => Ok(Payload::Gather(pieces)),
            pieces => Inline::new(pieces, limits.inline).map(Payload::Inline),
        }
    }
}

impl<N: Nic> Sender<N> {
    /// Adds a request of this `shape` to a list, if it is of a common kind.
    ///
    /// # Safety
    /// The request must be valid.
    #[inline(always)]
    unsafe fn append_shaped(
        &mut self,
        origin: &Origin<N>,
        transport: Transport,
        list: &mut List<N>,
        wr: &ibv_send_wr,
        shape: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let payload = match (shape, wr.sg_list.as_ref().map(std::slice::from_ref)) {
                (SGES, _) => sges(wr.sg_list, wr.num_sge as usize, self.limits.sges).map(Payload::Gather),
                (ONE_SGE, Some(piece)) => Ok(Payload::Gather(piece)),
                (_, Some(piece)) => Inline::new(piece, self.limits.inline).map(Payload::Inline),
                (_, None) => return false,
            };
            let Ok(payload) = payload else { return false };
            self.append_common(origin, transport, Some((list, wr)), payload, Reach::Basic)
        }
    }
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_send`, which returns an errno. A failure leaves the request that it is about in `refused`;
    /// those before it are posted.
    ///
    /// # Safety
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_send(&self, first: *mut ibv_send_wr, refused: Refused<'_, ibv_send_wr>) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { first.as_ref().map_or(0, |first| self.send_paths.pick(first)(self, first, refused)) }
    }

    unsafe fn post_one<const TRANSPORT: u8, const SHAPE: usize>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
    ) -> i32 {
        // SAFETY: only a QP with queues has this path, and `post_send` was promised a valid request.
        unsafe {
            let queues = self.queues.as_ref().unwrap_unchecked();
            if let Some(mut sender) = queues.sender.lock_if_owner() {
                let mut list = sender.begin();
                if sender.append_shaped(&queues.origin, Transport::numbered(TRANSPORT), &mut list, wr, SHAPE)
                {
                    return Error::code(sender.publish_counted(&queues.origin, list, 1));
                }
            }
            self.post_list::<TRANSPORT, false>(wr, refused)
        }
    }

    /// As a `RUN`, takes only requests of one SGE that are not inline.
    #[inline(never)]
    unsafe fn post_list<const TRANSPORT: u8, const RUN: bool>(
        &self,
        mut wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
    ) -> i32 {
        // SAFETY: only a QP with queues has this path, and `post_send` was promised a valid list.
        unsafe {
            let Queues { sender, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let Some(mut sender) = sender.lock_if_owner() else { return self.post_any(wr, refused) };
            let (transport, mut list) = (Transport::numbered(TRANSPORT), sender.begin());
            loop {
                let appended = match payload(wr, &sender.limits) {
                    _ if RUN => {
                        wr.num_sge == 1
                            && !is_inline(wr)
                            && sender.append_shaped(origin, transport, &mut list, wr, ONE_SGE)
                    }
                    Ok(gather @ Payload::Gather(_)) => sender.append_common(
                        origin,
                        transport,
                        Some((&mut list, wr)),
                        gather,
                        Reach::Transfers,
                    ),
                    Ok(inline @ Payload::Inline(_)) => sender.append_common(
                        origin,
                        transport,
                        Some((&mut list, wr)),
                        inline,
                        Reach::Transfers,
                    ),
                    Err(_) => false,
                };
                if !appended {
                    sender.staged.list = list;
                    return self.post_rest(wr, refused, sender.keep().1);
                }
                match wr.next.as_ref() {
                    Some(next) => wr = next,
                    None => return Error::code(sender.publish(origin, list)),
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn post_any(&self, first: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>) -> i32 {
        let Some(queues) = &self.queues else { return self.no_queues(first, refused) };
        let (sender, held) = queues.sender.lock().keep();
        sender.staged.list = sender.begin();
        // SAFETY: the lock is kept, and the list is begun.
        unsafe { self.post_rest(first, refused, held) }
    }

    /// Adds the requests from `wr` on to the staged list, publishes it and unlocks.
    #[inline(never)]
    unsafe fn post_rest(&self, mut wr: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>, held: Held) -> i32 {
        // SAFETY: both callers keep the lock of a QP with queues, and were promised a valid list.
        unsafe {
            let queues = self.queues.as_ref().unwrap_unchecked();
            let mut sender = queues.sender.resume(held);
            let refusal = loop {
                let payload = payload(wr, &sender.limits);
                if let Err(refusal) =
                    payload.and_then(|payload| sender.append(&queues.origin, Some(wr), payload))
                {
                    note_refused(wr, refused);
                    break Some(refusal);
                }
                match wr.next.as_ref() {
                    Some(next) => wr = next,
                    None => break None,
                }
            };
            let list = sender.staged.list;
            let published = sender.publish(&queues.origin, list);
            let Some(refusal) = refusal else { return Error::code(published) };
            let pieces = sges(wr.sg_list, wr.num_sge as usize, sender.limits.sges).unwrap_or_default();
            let bytes = Payload::Gather(pieces).bytes();
            Error::code(published.and(Err(self.explain(
                &sender,
                &queues.origin,
                wr,
                bytes,
                refusal,
                Api::PostSend,
            ))))
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn explain(
        &self,
        sender: &Sender<N>,
        origin: &Origin<N>,
        request: &ibv_send_wr,
        bytes: u64,
        refusal: Refusal,
        api: Api,
    ) -> Error {
        let backlog = match refusal {
            Refusal::QueueFull => Backlog::of(&sender.queue, origin, sender.window.head),
            _ => Backlog::default(),
        };
        let (qp, facts, limits) = (self.number, &origin.facts, &sender.limits);
        let refused = explain::post::Send { qp, facts, limits, request, bytes, backlog };
        explain::post::send(self.context.device, &refused, refusal);
        Error(N::errno(refusal, api))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn no_queues<Wr>(&self, first: &Wr, refused: Refused<'_, Wr>) -> i32 {
        note_refused(first, refused);
        explain::post::no_queues(self.context.device, self.number);
        libc::EINVAL
    }

    /// For `FERROCE_LOG=debug`: shows what has been posted since the last call.
    pub fn trace_sends(&self) {
        self.queues.as_ref().inspect(|queues| explain::trace::sent(self.context.device, queues));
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
        match unsafe { self.post_send(&mut wr, None) } {
            0 => window.rkey = rkey,
            errno => {
                explain::adopt();
                return Err(Error(errno));
            }
        }
        Ok(())
    }
}

pub(super) fn note_refused<Wr>(wr: &Wr, refused: Refused<'_, Wr>) {
    if let Some(refused) = refused {
        *refused = std::ptr::from_ref(wr).cast_mut();
    }
}
