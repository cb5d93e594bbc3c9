//! `ibv_post_send`.
//!
//! Each transport has small tuned functions for the commonest lists. They hand over to a more general one at the
//! first thing that is out of their way. All return an errno, so that a hand-over is a jump.

use std::hint::assert_unchecked;

use ferroce_verbs_abi::*;

use super::send::{List, Reach, Sender, sges, some_sges};
use super::{Mr, Qp, Queues};
use crate::explain::post::Backlog;
use crate::hw::{Aside, Held, align_function, by_now, opaque, rarely, settled};
use crate::nic::{Nic, Rung, SendQueue};
use crate::queue::{Api, Inline, Ordinary, Origin, Payload, Posting, Refusal, SendLimits, Transport};
use crate::{Error, Result, explain, refuse};

/// Where to note the request that a failure is about.
pub(super) type Refused<'a, Wr> = Option<&'a mut *mut Wr>;

const CONNECTED: u8 = Transport::Connected as u8;
const DATAGRAM: u8 = Transport::Datagram as u8;
const XRC: u8 = Transport::Xrc as u8;

/// The common shapes of a request. One below these is one SGE, with that for its opcode.
const ONE_SGE: u8 = 16;
const SGES: u8 = 17;
const NO_DATA: u8 = 18;
const ONE_INLINE: u8 = 19;
/// One piece of inline data that fits the first block, on a connected QP.
const SHORT_INLINE: u8 = 20;
const INLINE_PIECES: u8 = 21;
/// Two that fit the first block, as a header and a short message do.
const INLINE_PAIR: u8 = 22;

#[inline(always)]
fn is_inline(wr: &ibv_send_wr) -> bool {
    wr.send_flags & IBV_SEND_INLINE != 0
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
    /// Adds a request to a list, if it moves data and breaks no rule.
    ///
    /// # Safety
    /// The request must be valid.
    #[inline(always)]
    unsafe fn append_transfer(
        &mut self,
        origin: &Origin<N>,
        transport: Transport,
        list: &mut List<N>,
        wr: &ibv_send_wr,
    ) -> Option<()> {
        self.admit(origin, list.next).ok()?;
        let (way, reach) = ((transport, Posting::InList), Reach::Transfers);
        // SAFETY: the caller's promise.
        unsafe {
            // Each kind of data has its own copy of the encoder, which would otherwise ask for the kind again and again.
            match sges(wr.sg_list, wr.num_sge as usize, self.limits.sges).ok()? {
                pieces if !is_inline(wr) || pieces.is_empty() => {
                    self.append_common(way, list, (wr, Payload::Gather(pieces)), reach)
                }
                [piece] if transport == Transport::Connected && piece.length != 0 => {
                    let inline = Inline::single(piece.addr, piece.length as usize, self.limits.inline)?;
                    self.append_common(way, list, (wr, Payload::Inline(inline)), reach)
                }
                pieces => {
                    let inline = Inline::new(pieces, self.limits.inline).ok()?;
                    self.append_common(way, list, (wr, Payload::Inline(inline)), reach)
                }
            }
        }
    }

    /// Adds a request of this `shape` to a list, if it is of a common kind.
    ///
    /// # Safety
    /// The request must be valid.
    #[inline(always)]
    unsafe fn append_shaped(
        &mut self,
        origin: &Origin<N>,
        (transport, posting): (u8, Posting),
        list: &mut List<N>,
        wr: &ibv_send_wr,
        shape: u8,
    ) -> Option<()> {
        let reach = if shape < ONE_SGE { Reach::Transfers } else { Reach::Basic };
        // First, while few registers are taken.
        self.admit(origin, list.next).ok()?;
        let inline_flag = if shape == ONE_INLINE { IBV_SEND_INLINE } else { 0 };
        (posting == Posting::Alone || wr.send_flags ^ inline_flag < IBV_SEND_INLINE).then_some(())?;
        // SAFETY: the caller's promise.
        unsafe {
            let payload = match shape {
                SGES => Payload::Gather(some_sges(wr.sg_list, wr.num_sge as usize, self.limits.sges)?),
                NO_DATA => Payload::Gather(&[]),
                INLINE_PIECES => {
                    let pieces = some_sges(wr.sg_list, wr.num_sge as usize, self.limits.sges)?;
                    Payload::Inline(Inline::new(pieces, self.limits.inline).ok()?)
                }
                INLINE_PAIR => {
                    let pieces = some_sges(wr.sg_list, 2, self.limits.sges)?;
                    Payload::Inline(Inline::short_pair(pieces.try_into().ok()?, self.limits.inline)?)
                }
                ONE_INLINE | SHORT_INLINE => {
                    let piece = wr.sg_list.as_ref()?;
                    let (address, length, limit) = (piece.addr, piece.length as usize, self.limits.inline);
                    Payload::Inline(match shape {
                        SHORT_INLINE => Inline::short_single(address, length, limit)?,
                        _ => Inline::single(address, length, limit)?,
                    })
                }
                _ => Payload::Single(Ordinary::new(wr.sg_list.as_ref()?, posting)?),
            };
            self.append_common((Transport::numbered(transport), posting), list, (wr, payload), reach)
        }
    }
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_send`, which returns an errno. A failure leaves the request that it is about in `refused`;
    /// those before it are posted.
    ///
    /// # Safety
    /// `first` must be null or start a valid list. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn post_send<const TUNED: bool>(
        &self,
        first: *mut ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
    ) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(first) = first.as_ref() else { return 0 };
            if TUNED { self.post_by_type(first, refused) } else { self.post_any(first, refused) }
        }
    }

    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_by_type(&self, first: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>) -> i32 {
        // SAFETY: as promised to `post_send`, and QPs of these types have queues.
        unsafe {
            match self.kind() {
                // No QP has a type below these.
                ..=IBV_QPT_UC => self.post_by_shape::<CONNECTED>(first, refused),
                kind => {
                    rarely();
                    match kind {
                        IBV_QPT_UD => self.post_targeted::<DATAGRAM>(first, refused),
                        IBV_QPT_XRC_SEND => self.post_targeted::<XRC>(first, refused),
                        _ => self.post_any(first, refused),
                    }
                }
            }
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_targeted<const T: u8>(
        &self,
        first: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
    ) -> i32 {
        align_function();
        // SAFETY: as promised to `post_send`.
        unsafe { self.post_by_shape::<T>(first, refused) }
    }

    /// Takes the lock, which every function that it jumps to is given. It posts the commonest request itself.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_by_shape<const T: u8>(&self, wr: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>) -> i32 {
        // SAFETY: only a QP with queues comes here, and `post_send` was promised a valid list.
        unsafe {
            let Queues { sender: lock, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let Some(guard) = lock.lock_if_owner() else {
                rarely();
                return self.post_without_bias::<T>(wr, refused);
            };
            let (sender, held) = guard.keep();
            if !wr.next.is_null() {
                rarely();
                return match T {
                    CONNECTED if is_inline(wr) => self.post_run::<CONNECTED, ONE_INLINE>(wr, refused, held),
                    CONNECTED if wr.num_sge != 1 => self.post_run::<CONNECTED, SGES>(wr, refused, held),
                    _ => self.post_run::<T, ONE_SGE>(wr, refused, held),
                };
            }
            if is_inline(wr) {
                rarely();
                return self.post_inline::<T>(wr, refused, held);
            }
            if wr.num_sge != 1 {
                rarely();
                if T != CONNECTED || opaque(wr.num_sge as usize) != 0 {
                    return self.post_one::<T, SGES>(wr, refused, held);
                }
                if wr.opcode <= Reach::Basic as u32 {
                    return self.post_one::<CONNECTED, NO_DATA>(wr, refused, held);
                }
            } else if T != CONNECTED {
                return self.post_shaped::<T, ONE_SGE>(wr, refused, held);
            } else if let Some(Rung(errno)) = sender.post_common(origin, wr, lock.unlocker(held)) {
                return errno;
            }
            rarely();
            self.post_by_opcode(wr, refused, held)
        }
    }

    /// It chooses before any of those functions saves registers.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_inline<const T: u8>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        // SAFETY: as promised to `post_send`.
        unsafe {
            let is_short = |count: usize| {
                let length =
                    |pieces: &[ibv_sge]| pieces.iter().map(|piece| piece.length as usize).sum::<usize>();
                T == CONNECTED
                    && some_sges(wr.sg_list, count, 2)
                        .is_some_and(|pieces| length(pieces) <= N::SendQueue::short_inline(wr.opcode))
            };
            match (wr.num_sge, T) {
                (1, _) if is_short(1) => self.post_one::<CONNECTED, SHORT_INLINE>(wr, refused, held),
                (1, _) => self.post_one::<T, ONE_INLINE>(wr, refused, held),
                (2, _) if is_short(2) => self.post_one::<CONNECTED, INLINE_PAIR>(wr, refused, held),
                (_, CONNECTED) => self.post_one::<CONNECTED, INLINE_PIECES>(wr, refused, held),
                (_, DATAGRAM) => self.post_one::<DATAGRAM, INLINE_PIECES>(wr, refused, held),
                _ => self.post_unshaped::<T>(wr, refused, held),
            }
        }
    }

    /// Comparisons, because a jump through a table takes as long as a call.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_by_opcode(&self, wr: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>, held: Held) -> i32 {
        let is = |opcode: ibv_wr_opcode| by_now(wr.opcode as usize) == opcode as usize;
        // SAFETY: as promised to `post_send`.
        unsafe {
            if is(IBV_WR_ATOMIC_FETCH_AND_ADD) {
                self.post_one::<CONNECTED, { IBV_WR_ATOMIC_FETCH_AND_ADD as u8 }>(wr, refused, held)
            } else if is(IBV_WR_ATOMIC_CMP_AND_SWP) {
                self.post_one::<CONNECTED, { IBV_WR_ATOMIC_CMP_AND_SWP as u8 }>(wr, refused, held)
            } else if is(IBV_WR_SEND_WITH_INV) {
                self.post_one::<CONNECTED, { IBV_WR_SEND_WITH_INV as u8 }>(wr, refused, held)
            } else if is(IBV_WR_BIND_MW) {
                self.post_key_change::<IBV_WR_BIND_MW>(wr, refused, held)
            } else if is(IBV_WR_LOCAL_INV) {
                self.post_key_change::<IBV_WR_LOCAL_INV>(wr, refused, held)
            } else {
                self.post_unshaped::<CONNECTED>(wr, refused, held)
            }
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_one<const T: u8, const SHAPE: u8>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        align_function();
        // SAFETY: the caller keeps the lock, was promised a valid request, and has compared its opcode or count of pieces.
        unsafe { self.post_shaped::<T, SHAPE>(wr, refused, held) }
    }

    #[inline(always)]
    unsafe fn post_shaped<const T: u8, const SHAPE: u8>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        // SAFETY: as promised to `post_one`.
        unsafe {
            assert_unchecked(SHAPE >= ONE_SGE || wr.opcode == SHAPE.into());
            self.post_alone::<T>(
                (wr, refused, held),
                #[inline(always)]
                |sender, origin, list| {
                    (SHAPE >= ONE_SGE || wr.num_sge == 1).then_some(())?;
                    sender.append_shaped(origin, (T, Posting::Alone), list, wr, SHAPE)
                },
            )
        }
    }

    /// Lets `append` make a list of one request, publishes that and unlocks. If it does not, a more general path takes over.
    #[inline(always)]
    unsafe fn post_alone<const T: u8>(
        &self,
        (wr, refused, held): (&ibv_send_wr, Refused<'_, ibv_send_wr>, Held),
        append: impl FnOnce(&mut Sender<N>, &Origin<N>, &mut List<N>) -> Option<()>,
    ) -> i32 {
        let (wr, refused) = (Aside::new(wr), Aside::new(refused));
        // SAFETY: the callers keep the lock of a QP with queues, and were promised a valid request.
        unsafe {
            let Queues { sender: lock, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let sender = lock.kept();
            let mut list = sender.begin();
            match append(sender, origin, &mut list) {
                Some(()) => {
                    let Queues { sender: lock, origin, .. } = self.queues_afresh();
                    lock.kept().publish_one(origin, list, lock.unlocker(held)).0
                }
                None => self.post_unshaped::<T>(wr.take(), refused.take(), held),
            }
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_key_change<const OPCODE: u32>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        align_function();
        // SAFETY: as for `post_one`.
        unsafe {
            assert_unchecked(wr.opcode == OPCODE);
            self.post_alone::<CONNECTED>(
                (wr, refused, held),
                #[inline(always)]
                |sender, origin, list| {
                    (wr.num_sge == 0).then_some(())?;
                    sender.check(OPCODE, Payload::Gather(&[])).ok()?;
                    sender.admit(origin, list.next).ok()?;
                    sender.change_key((Transport::Connected, Posting::Alone), Some(list), wr).ok()
                },
            )
        }
    }

    /// Takes requests of one shape from a list of several.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_run<const T: u8, const SHAPE: u8>(
        &self,
        mut wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        align_function();
        // SAFETY: the caller keeps the lock of a QP with queues, and was promised a valid list.
        unsafe {
            let Queues { sender: lock, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let (sender, refused) = (lock.kept(), Aside::new(refused));
            let mut list = sender.begin();
            while (SHAPE == SGES || wr.num_sge == 1)
                && sender.append_shaped(origin, (T, Posting::InList), &mut list, wr, SHAPE).is_some()
            {
                let Some(next) = wr.next.as_ref() else {
                    let Queues { sender: lock, origin, .. } = self.queues_afresh();
                    let sender = lock.kept();
                    let count = list.next.wrapping_sub(sender.window.head);
                    assert_unchecked(count > 1);
                    return sender
                        .publish_counted(origin, (list, Posting::InList), count, lock.unlocker(held))
                        .0;
                };
                // Or the compiler keeps several multiples of the ordinal, each in a register.
                (wr, list.next) = (next, opaque(list.next as usize) as u32);
            }
            rarely();
            sender.staged.list = list;
            self.post_mixed::<T>(wr, refused.take(), held)
        }
    }

    /// Does what [`Self::post_rest`] does, as far as the requests move data and break no rule.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn post_mixed<const T: u8>(
        &self,
        mut wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        align_function();
        // SAFETY: the callers keep the lock of a QP with queues, and were promised a valid list.
        unsafe {
            let Queues { sender: lock, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let (sender, transport, refused) = (lock.kept(), Transport::numbered(T), Aside::new(refused));
            let mut list = sender.staged.list;
            while sender.append_transfer(origin, transport, &mut list, wr).is_some() {
                let Some(next) = wr.next.as_ref() else {
                    let Queues { sender: lock, origin, .. } = self.queues_afresh();
                    return lock.kept().publish(origin, (list, Posting::InList), lock.unlocker(held)).0;
                };
                wr = next;
            }
            rarely();
            sender.staged.list = list;
            self.post_rest(wr, refused.take(), held)
        }
    }

    /// For a request of no common shape.
    #[cold]
    #[inline(never)]
    unsafe fn post_unshaped<const T: u8>(
        &self,
        wr: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
        held: Held,
    ) -> i32 {
        // SAFETY: only tuned functions that keep the lock come here, and they were promised a valid request.
        unsafe {
            let sender = self.queues.as_ref().unwrap_unchecked().sender.kept();
            sender.staged.list = sender.begin();
            self.post_mixed::<T>(wr, refused, held)
        }
    }

    /// For a thread without the lock's bias, as where several share the queue.
    #[inline(never)]
    unsafe fn post_without_bias<const T: u8>(
        &self,
        first: &ibv_send_wr,
        refused: Refused<'_, ibv_send_wr>,
    ) -> i32 {
        // SAFETY: only tuned functions of a QP with queues come here, and they were promised a valid list.
        unsafe {
            self.post_mixed::<T>(first, refused, Self::begin_staged(self.queues.as_ref().unwrap_unchecked()))
        }
    }

    /// Its queues, by way of an address that the compiler has not seen. It would otherwise work out those of their parts at
    /// the start of a function, and keep each in a register.
    #[inline(always)]
    unsafe fn queues_afresh(&self) -> &Queues<N> {
        // SAFETY: the pointer comes out as it went in, and only a QP with queues comes here.
        unsafe { (*settled(self)).queues.as_ref().unwrap_unchecked() }
    }

    /// Takes and keeps the lock, and begins the staged list.
    #[inline(always)]
    fn begin_staged(queues: &Queues<N>) -> Held {
        let (sender, held) = queues.sender.lock().keep();
        sender.staged.list = sender.begin();
        held
    }

    #[inline(never)]
    unsafe fn post_any(&self, first: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>) -> i32 {
        let Some(queues) = &self.queues else { return self.no_queues(first, refused) };
        // SAFETY: the lock is kept, and the list is begun.
        unsafe { self.post_rest(first, refused, Self::begin_staged(queues)) }
    }

    /// Adds the requests from `wr` on to the staged list, publishes it and unlocks.
    #[inline(never)]
    unsafe fn post_rest(&self, mut wr: &ibv_send_wr, refused: Refused<'_, ibv_send_wr>, held: Held) -> i32 {
        // SAFETY: the callers keep the lock of a QP with queues, and were promised a valid list.
        unsafe {
            let Queues { sender, origin, .. } = self.queues.as_ref().unwrap_unchecked();
            let mut sender = sender.resume(held);
            let refusal = loop {
                let payload = payload(wr, &sender.limits);
                if let Err(refusal) =
                    payload.and_then(|payload| sender.append(origin, Posting::InList, wr, payload))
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
            let published = sender.publish(origin, (list, Posting::InList), || ()).0;
            let Some(refusal) = refusal else { return published };
            let pieces = sges(wr.sg_list, wr.num_sge as usize, sender.limits.sges).unwrap_or_default();
            let bytes = Payload::Gather(pieces).bytes();
            let Error(errno) = self.explain(&sender, origin, wr, bytes, refusal, Api::PostSend);
            if published == 0 { errno } else { published }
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
        match unsafe { self.post_send::<false>(&mut wr, None) } {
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
