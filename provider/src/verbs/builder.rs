//! `ibv_wr_*`. The calls run the encoder of `ibv_post_send`, so the two APIs cannot drift apart.
//!
//! The operation opens a WQE, and its data and any target go straight into that, in either order.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use ferroce_verbs_abi::*;

use super::Qp;
use super::send::{List, Sender, Takes, sges, some_sges};
use crate::hw::{Guard, Held, QueueLock, opaque};
use crate::nic::{Closing, DraftOf as Draft, Nic, SendQueue};
use crate::queue::{
    Api, Inline, Opcodes, Ordinary, Origin, Payload, Posting, Refusal, Request, Target, Transport,
};

/// What the current request waits for. It is one word, so that each call checks it and sets it once. Its lowest bits
/// are what the request [`Takes`], and its upper half is the opcode.
#[derive(Clone, Copy)]
struct Awaited(u32);

impl Awaited {
    const NOTHING: Self = Self(0);
    /// With what it takes.
    const DATA: u32 = 0xff;
    /// Part of that: the request's id is in [`Staged::id`].
    const NAMED: u32 = 0x40;
    const ADDRESS: u32 = 1 << 8;
    const SRQ: u32 = 1 << 9;
    /// A call was refused, so the list waits only for its end.
    const END: u32 = 1 << 10;

    #[inline(always)]
    fn complete(opcode: ibv_wr_opcode) -> Self {
        Self(opcode << 16)
    }

    #[inline(always)]
    fn opened(opcode: ibv_wr_opcode, takes: Takes, transport: Transport) -> Self {
        let target = match transport {
            Transport::Connected => 0,
            Transport::Datagram => Self::ADDRESS,
            Transport::Xrc => Self::SRQ,
        };
        let any_data = 0x80;
        Self(Self::complete(opcode).0 | target | any_data | u32::from(takes.0))
    }

    #[inline(always)]
    fn has(self, parts: u32) -> bool {
        self.0 & parts != 0
    }

    /// All of the word is stored, because a load of it has to wait for any narrower store to reach the cache.
    #[inline(always)]
    fn without(self, parts: u32) -> Self {
        Self(opaque((self.0 & !parts) as usize) as u32)
    }

    #[inline(always)]
    fn is_idle(self) -> bool {
        !self.has(0xffff)
    }

    #[inline(always)]
    fn takes(self) -> Takes {
        Takes(self.0 as u8)
    }

    fn opcode(self) -> ibv_wr_opcode {
        self.0 >> 16
    }
}

/// The list between `ibv_wr_start` and `ibv_wr_complete`, or one that `ibv_post_send` is handing over.
#[repr(C)]
pub(super) struct Staged<N: Nic> {
    awaited: Awaited,
    pub list: List<N>,
    held: Held,
    draft: MaybeUninit<Draft<N>>,
    /// The `wr_id` of a request that needs a target, or took the general path. The program has set the next one by
    /// the time that a setter is missed.
    id: u64,
    /// The errno of the refusal, if there was one.
    failure: i32,
}

impl<N: Nic> Staged<N> {
    pub fn new(list: List<N>) -> Self {
        let (awaited, draft) = (Awaited::NOTHING, MaybeUninit::uninit());
        Self { list, awaited, held: Held::default(), failure: 0, draft, id: 0 }
    }
}

/// A QP whose send lock this thread keeps, from `ibv_wr_start` on.
pub struct Builder<'a, N: Nic> {
    qp: &'a Qp<N>,
    origin: &'a Origin<N>,
    sender: &'a mut Sender<N>,
}

impl<N: Nic> Qp<N> {
    /// `ibv_wr_start`.
    ///
    /// # Safety
    /// The QP must have been created, and not opened.
    #[inline(always)]
    pub unsafe fn start_list(&self) {
        #[inline(never)]
        fn without_bias<N: Nic>(lock: &QueueLock<Sender<N>>) {
            start(lock.lock());
        }
        #[inline(always)]
        fn start<N: Nic>(sender: Guard<'_, Sender<N>>) {
            let (sender, held) = sender.keep();
            sender.staged.held = held;
            // Commonly the last list has left it so. A copy would make each list wait for the stores of that one.
            if !sender.is_at_start(&sender.staged.list) {
                std::hint::cold_path();
                sender.staged.list = sender.begin();
            }
        }
        // SAFETY: the caller's promise.
        let lock = &unsafe { self.queues.as_ref().unwrap_unchecked() }.sender;
        lock.lock_if_owner().map_or_else(|| without_bias(lock), start);
    }

    /// Whether the QP supports an operation, and if that moves data, takes any.
    #[inline(never)]
    pub fn is_common(&self, opcode: ibv_wr_opcode) -> bool {
        let is_common = |sender: Guard<'_, Sender<N>>| {
            sender.limits.opcodes.has(opcode)
                && (Opcodes::WINDOW.has(opcode) || sender.takes(opcode) != Takes::NOTHING)
        };
        self.queues.as_ref().is_some_and(|queues| is_common(queues.sender.lock()))
    }

    /// The list that [`Self::start_list`] began.
    ///
    /// # Safety
    /// This thread must have started a list on this QP, which was created and not opened, and not ended it.
    /// Pointers given to the builder must be valid.
    #[inline(always)]
    pub unsafe fn builder(&self) -> Builder<'_, N> {
        // SAFETY: the caller's promise.
        unsafe {
            let queues = self.queues.as_ref().unwrap_unchecked();
            Builder { qp: self, origin: &queues.origin, sender: queues.sender.kept() }
        }
    }
}

impl<N: Nic> Builder<'_, N> {
    /// Another builder of the same list, for a function that was passed only the QP, to keep a jump to it cheap.
    #[inline(always)]
    fn again(qp: &Qp<N>) -> Builder<'_, N> {
        // SAFETY: the caller is a builder of this QP, and has no further use for its own references.
        unsafe { qp.builder() }
    }

    /// A request with the QP's `wr_id` and `wr_flags`, and whatever `operands` adds.
    #[inline(always)]
    fn describe(qp: &Qp<N>, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) -> ibv_send_wr {
        // SAFETY: the program sets these two between calls, on this thread.
        let (wr_id, send_flags) = unsafe { ((*qp.public.get()).wr_id, (*qp.public.get()).wr_flags) };
        let mut wr = ibv_send_wr { wr_id, send_flags, opcode, ..Default::default() };
        operands(&mut wr);
        wr
    }

    /// Opens the WQE of a request that the queue supports, and has admitted.
    #[inline(always)]
    fn open(self, transport: Transport, wr: &ibv_send_wr, takes: Takes) -> Result<(), Refusal> {
        let (list, awaited) = (self.sender.staged.list, Awaited::opened(wr.opcode, takes, transport));
        // SAFETY: an operation that moves data has no handles.
        let request = unsafe { Request::new(wr, transport, Posting::Revocable, list.next) };
        let (draft, staged) = (self.sender.open(list, request)?, &mut self.sender.staged);
        (staged.draft, staged.awaited) = (MaybeUninit::new(draft), awaited);
        if transport != Transport::Connected {
            staged.id = wr.wr_id;
        }
        Ok(())
    }

    /// Starts a request for which the opcode [`Qp::is_common`], or on a connected QP makes a bind or an invalidation.
    /// If it has no room, or is not in its turn, it does nothing.
    #[inline(always)]
    pub fn common_operation(
        self,
        transport: Transport,
        opcode: ibv_wr_opcode,
        operands: impl FnOnce(&mut ibv_send_wr),
    ) -> Option<()> {
        if !self.sender.staged.awaited.is_idle() {
            std::hint::cold_path();
            return None;
        }
        self.sender.admit(self.origin, self.sender.staged.list.next).ok()?;
        let (qp, wr) = (self.qp, Self::describe(self.qp, opcode, operands));
        let outcome = if Opcodes::WINDOW.has(opcode) {
            // SAFETY: `builder` was promised that the handles given to it are valid.
            unsafe { self.sender.change_key((transport, Posting::Revocable), None, &wr) }
        } else {
            self.open(transport, &wr, Takes::of(opcode))
        };
        if let Err(refusal) = outcome {
            Self::again(qp).sender.staged.awaited = Awaited::complete(opcode);
            Self::fail(qp, refusal, 0);
        }
        Some(())
    }

    /// Starts any request on any QP.
    #[inline(always)]
    pub fn operation(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        Self::any_operation(self.qp, &Self::describe(self.qp, opcode, operands));
    }

    #[inline(never)]
    fn any_operation(qp: &Qp<N>, wr: &ibv_send_wr) {
        Self::finish_without_data(qp);
        let (this, no_data) = (Self::again(qp), Payload::Gather(&[]));
        if this.sender.staged.awaited.has(Awaited::END) {
            return;
        }
        this.sender.staged.awaited = Awaited::complete(wr.opcode);
        let outcome = if Takes::of(wr.opcode) == Takes::NOTHING {
            // It has no setter, and so is complete at once.
            // SAFETY: `builder` was promised that the handles given to it are valid.
            unsafe { this.sender.append(this.origin, Posting::Revocable, wr, no_data) }
        } else {
            let (transport, takes) = (this.sender.transport, this.sender.takes(wr.opcode));
            this.sender
                .check(wr.opcode, no_data)
                .and_then(|()| this.sender.admit(this.origin, this.sender.staged.list.next))
                .and_then(|()| this.open(transport, wr, takes))
                .map(|()| {
                    let staged = &mut Self::again(qp).sender.staged;
                    (staged.id, staged.awaited.0) = (wr.wr_id, staged.awaited.0 | Awaited::NAMED);
                })
        };
        outcome.unwrap_or_else(|refusal| Self::fail(qp, refusal, 0));
    }

    /// Ends any request for which the program set no data: it has none.
    #[inline(always)]
    fn finish_without_data(qp: &Qp<N>) {
        match Self::again(qp).sender.staged.awaited {
            awaited if awaited.has(Awaited::ADDRESS | Awaited::SRQ) => Self::fail(qp, Refusal::Misordered, 0),
            awaited if awaited.has(Awaited::DATA) => Self::set_data(qp, Payload::Gather(&[])),
            _ => {}
        }
    }

    /// Fails the list, unless it has failed already. `size` is the request's count of SGEs, or of bytes.
    #[cold]
    #[inline(never)]
    fn fail(qp: &Qp<N>, refusal: Refusal, size: u64) {
        let Builder { sender, origin, .. } = Self::again(qp);
        let awaited = std::mem::replace(&mut sender.staged.awaited, Awaited(Awaited::END));
        if !awaited.has(Awaited::END) {
            let mut wr =
                Self::describe(qp, awaited.opcode(), |wr| wr.num_sge = size.try_into().unwrap_or(i32::MAX));
            if awaited.has(Awaited::ADDRESS | Awaited::SRQ | Awaited::NAMED) {
                wr.wr_id = sender.staged.id;
            }
            sender.staged.failure = qp.explain(sender, origin, &wr, size, refusal, Api::Builder).0;
        }
    }

    /// Closes the open WQE with its data. With no `transport` that may be any data, and else what the request takes.
    #[inline(always)]
    fn close(self, transport: Option<Transport>, payload: Payload<'_>) -> Result<(), Refusal> {
        let Sender { queue, staged: Staged { list, awaited, draft, .. }, transport: own, .. } = self.sender;
        // SAFETY: both callers have found that a request awaits data, and so has a draft.
        let draft = unsafe { draft.assume_init() };
        let closing = Closing::new(draft, transport.unwrap_or(*own), Posting::Revocable);
        let closing = if transport.is_some() { closing } else { closing.checked(awaited.opcode(), payload) };
        queue.close(&mut list.batch, closing, payload)?;
        list.next = list.next.wrapping_add(1);
        *awaited = if transport == Some(Transport::Connected) {
            Awaited::NOTHING
        } else {
            awaited.without(Awaited::DATA)
        };
        Ok(())
    }

    /// Does that if all is as it commonly is.
    #[inline(always)]
    fn set_common_data(self, transport: Transport, payload: Payload<'_>) -> Option<()> {
        self.sender.staged.awaited.takes().payload(payload).then_some(())?;
        self.close(Some(transport), payload).ok()
    }

    #[inline(never)]
    fn set_data(qp: &Qp<N>, payload: Payload<'_>) {
        let this = Self::again(qp);
        let outcome = match this.sender.staged.awaited {
            awaited if !awaited.has(Awaited::DATA) => Err(Refusal::Misordered),
            awaited => this.sender.check(awaited.opcode(), payload).and_then(|()| this.close(None, payload)),
        };
        outcome.unwrap_or_else(|refusal| Self::fail(qp, refusal, payload.bytes()));
    }

    /// `ibv_wr_set_ud_addr` and `ibv_wr_set_xrc_srqn`.
    #[inline(always)]
    pub fn set_target(self, target: Result<Target<'_, N>, Refusal>) {
        #[cold]
        #[inline(never)]
        fn unwanted<N: Nic>(qp: &Qp<N>) {
            // A bind or an invalidation is complete already, and needs no target.
            if !Opcodes::WINDOW.has(Builder::again(qp).sender.staged.awaited.opcode()) {
                Builder::fail(qp, Refusal::Misordered, 0);
            }
        }
        let Sender { queue, staged, .. } = self.sender;
        let part = if let Ok(Target::Srq(_)) = target { Awaited::SRQ } else { Awaited::ADDRESS };
        match target {
            _ if !staged.awaited.has(part) => unwanted(self.qp),
            Ok(target) => {
                staged.awaited = staged.awaited.without(part);
                // SAFETY: a request that awaits its target has a draft.
                queue.aim(&mut staged.list.batch, unsafe { staged.draft.assume_init() }, target);
            }
            Err(refusal) => Self::fail(self.qp, refusal, 0),
        }
    }

    /// `ibv_wr_set_sge`. In each setter, the QP's `transport` allows the common path.
    #[inline(always)]
    pub fn set_sge(self, transport: Option<Transport>, lkey: u32, addr: u64, length: u32) {
        #[cold]
        #[inline(never)]
        fn uncommon<N: Nic>(qp: &Qp<N>, lkey: u32, addr: u64, length: u32) {
            // SAFETY: the list is this one SGE.
            unsafe { Builder::set_any_gather(qp, 1, &ibv_sge { addr, length, lkey }) }
        }
        let (qp, piece) = (self.qp, ibv_sge { addr, length, lkey });
        if let (Some(transport), Some(piece)) = (transport, Ordinary::new(&piece, Posting::Revocable))
            && self.set_common_data(transport, Payload::Single(piece)).is_some()
        {
            return;
        }
        uncommon(qp, lkey, addr, length);
    }

    /// `ibv_wr_set_sge_list`.
    ///
    /// # Safety
    /// `list` must be null or point at `count` SGEs.
    #[inline(always)]
    pub unsafe fn set_gather(self, transport: Option<Transport>, count: usize, list: *const ibv_sge) {
        let qp = self.qp;
        // SAFETY: the caller's promise.
        unsafe {
            if let (Some(transport), Some(pieces)) =
                (transport, some_sges(list, count, self.sender.limits.sges))
                && self.set_common_data(transport, Payload::Gather(pieces)).is_some()
            {
                return;
            }
            if let Some(transport) = transport
                && count == 0
                && Self::again(qp).set_common_data(transport, Payload::Gather(&[])).is_some()
            {
                return;
            }
            Self::set_any_gather(qp, count, list);
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn set_any_gather(qp: &Qp<N>, count: usize, list: *const ibv_sge) {
        let sender = Self::again(qp).sender;
        // SAFETY: both callers were promised a valid list.
        match unsafe { sges(list, count, sender.limits.sges) } {
            Ok(pieces) => Self::set_data(qp, Payload::Gather(pieces)),
            Err(refusal) => Self::fail(qp, refusal, count as u64),
        }
    }

    /// `ibv_wr_set_inline_data`.
    ///
    /// # Safety
    /// The bytes must be readable.
    #[inline(always)]
    pub unsafe fn set_inline(self, transport: Option<Transport>, addr: *mut c_void, length: usize) {
        #[cold]
        #[inline(never)]
        unsafe fn uncommon<N: Nic>(qp: &Qp<N>, addr: *mut c_void, length: usize) {
            // SAFETY: the caller's promise.
            unsafe { Builder::set_any_inline(qp, &[ibv_data_buf { addr, length }]) }
        }
        let qp = self.qp;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(transport) = transport
                && let Some(inline) = Inline::single(addr as u64, length, self.sender.limits.inline)
                && self.set_common_data(transport, Payload::Inline(inline)).is_some()
            {
                return;
            }
            uncommon(qp, addr, length);
        }
    }

    /// The same on a connected QP, if the data fits the first block of its WQE. Otherwise it does nothing.
    ///
    /// # Safety
    /// The bytes must be readable.
    #[inline(always)]
    pub unsafe fn set_short_inline(self, addr: *mut c_void, length: usize) -> Option<()> {
        (length <= N::SendQueue::short_inline(IBV_WR_SEND)).then_some(())?;
        // SAFETY: the caller's promise.
        let inline = unsafe { Inline::short_single(addr as u64, length, self.sender.limits.inline) }?;
        self.set_common_data(Transport::Connected, Payload::Inline(inline))
    }

    /// The same for two pieces.
    ///
    /// # Safety
    /// Each must be readable.
    #[inline(always)]
    pub unsafe fn set_short_pair(self, pair: &[ibv_data_buf; 2]) -> Option<()> {
        // So their sum cannot wrap.
        (pair[0].length | pair[1].length < 64).then_some(())?;
        // SAFETY: the caller's promise, and as in `inline_pieces`.
        let inline = unsafe { Inline::short_pair(&*pair.as_ptr().cast(), self.sender.limits.inline) }?;
        self.set_common_data(Transport::Connected, Payload::Inline(inline))
    }

    /// `ibv_wr_set_inline_data_list`.
    ///
    /// # Safety
    /// Each piece must be readable memory.
    #[inline(always)]
    pub unsafe fn set_inline_list(self, transport: Option<Transport>, pieces: &[ibv_data_buf]) {
        let qp = self.qp;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(transport) = transport
                && let Ok(inline) = inline_pieces(pieces, self.sender.limits.inline)
                && self.set_common_data(transport, Payload::Inline(inline)).is_some()
            {
                return;
            }
            Self::set_any_inline(qp, pieces);
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn set_any_inline(qp: &Qp<N>, pieces: &[ibv_data_buf]) {
        // SAFETY: both callers were promised readable pieces.
        match unsafe { inline_pieces(pieces, Self::again(qp).sender.limits.inline) } {
            Ok(inline) => Self::set_data(qp, Payload::Inline(inline)),
            Err(bytes) => Self::fail(qp, Refusal::InlineTooLong, bytes),
        }
    }

    /// Refuses the current request.
    pub fn refuse(self, refusal: Refusal) {
        Self::fail(self.qp, refusal, 0);
    }

    /// `ibv_wr_complete`: publishes all of the list, or none. It returns an errno.
    #[inline(always)]
    pub fn complete(self) -> i32 {
        let staged = &self.sender.staged;
        if !staged.awaited.is_idle() {
            return Self::complete_irregular(self.qp);
        }
        let (list, unlock) = (staged.list, self.unlocker());
        self.sender.publish(self.origin, (list, Posting::Revocable), unlock).0
    }

    #[cold]
    #[inline(never)]
    fn complete_irregular(qp: &Qp<N>) -> i32 {
        Self::finish_without_data(qp);
        let this = Self::again(qp);
        match this.sender.staged.failure {
            0 => this.complete(),
            errno => {
                this.abort();
                errno
            }
        }
    }

    /// `ibv_wr_abort`.
    #[inline(always)]
    pub fn abort(self) {
        (self.sender.staged.awaited, self.sender.staged.failure) = (Awaited::NOTHING, 0);
        self.unlocker()();
    }
}

impl<'a, N: Nic> Builder<'a, N> {
    #[inline(always)]
    fn unlocker(&self) -> impl FnOnce() + use<'a, N> {
        // SAFETY: a builder's QP has queues, and `start_list` kept their lock and noted how.
        unsafe { self.qp.queues.as_ref().unwrap_unchecked().sender.unlocker(self.sender.staged.held) }
    }
}

/// The pieces as inline data, or their length if that is over `limit`.
///
/// # Safety
/// Each piece must be readable memory.
#[inline(always)]
unsafe fn inline_pieces(pieces: &[ibv_data_buf], limit: u32) -> Result<Inline<'_>, u64> {
    let bytes = pieces.iter().fold(0usize, |sum, piece| opaque(sum.saturating_add(piece.length))) as u64;
    if bytes > limit.into() {
        return Err(bytes);
    }
    // SAFETY: with lengths below 4 GiB, the two structures are the same bytes on a little-endian CPU.
    Ok(unsafe { Inline::summed(slice::from_raw_parts(pieces.as_ptr().cast(), pieces.len()), bytes as u32) })
}
