//! `ibv_wr_*`. The calls run the encoder of `ibv_post_send`, so the two APIs cannot drift apart.
//!
//! Commonly the operation, or on UD and XRC the target, opens the WQE, and the data closes it. Otherwise the calls
//! fill in an `ibv_send_wr`, and the one that completes it takes the general path.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;

use ferroce_verbs_abi::*;

use super::send::{List, Reach, Sender, Takes, sges};
use super::{Qp, Queues};
use crate::hw::{Guard, Held, QueueLock};
use crate::nic::{DraftOf as Draft, Nic};
use crate::queue::{Api, Inline, Ordinary, Origin, Payload, Refusal, Transport};

/// What the current request waits for. It is one word, so that each call checks it and sets it once.
#[derive(Clone, Copy, PartialEq)]
struct Awaited(u32);

impl Awaited {
    const NOTHING: Self = Self(0);
    /// These three are for a request in [`Staged::wr`].
    const DATA: Self = Self(1 << 16);
    const TARGET: Self = Self(1 << 17);
    const BOTH: Self = Self(Self::DATA.0 | Self::TARGET.0);

    /// The data of the request in [`Staged::draft`]. Its `takes` are not nothing.
    #[inline(always)]
    fn for_draft(opcode: ibv_wr_opcode, takes: Takes) -> Self {
        Self(opcode << 8 | u32::from(takes.0))
    }

    #[inline(always)]
    fn takes(self) -> Takes {
        Takes(self.0 as u8)
    }

    fn drafted_opcode(self) -> Option<ibv_wr_opcode> {
        (self.takes() != Takes::NOTHING).then_some(self.0 >> 8)
    }
}

/// The list between `ibv_wr_start` and `ibv_wr_complete`, or one that `ibv_post_send` is handing over.
#[repr(C)]
pub(super) struct Staged<N: Nic> {
    awaited: Awaited,
    /// The errno of the first failure. A list with one is never published, so later requests may be written all the same.
    failure: i32,
    pub list: List<N>,
    held: Held,
    draft: MaybeUninit<Draft<N>>,
    wr: ibv_send_wr,
    /// What each request of this QP needs.
    needed: Awaited,
    /// Data that came before its target: so many SGEs, or one that points at inline bytes behind it.
    stashed: (u32, bool),
    stash: Box<[ibv_sge]>,
}

// SAFETY: the pointers in `wr` are used only by the thread that holds the lock, during one list.
unsafe impl<N: Nic> Send for Staged<N> {}

impl<N: Nic> Staged<N> {
    pub fn new(list: List<N>, transport: Transport, stash: Box<[ibv_sge]>) -> Self {
        let needed = if transport == Transport::Connected { Awaited::DATA } else { Awaited::BOTH };
        let ((held, wr, stashed), draft) = (Default::default(), MaybeUninit::uninit());
        Self { list, awaited: Awaited::NOTHING, needed, held, failure: 0, draft, wr, stashed, stash }
    }

    /// Keeps data until its target is known. The program may reuse its own copy at once.
    fn stash(&mut self, payload: Payload<'_>) {
        self.awaited = Awaited::TARGET;
        let pieces = match payload {
            Payload::Gather(pieces) => pieces,
            Payload::Single(piece) => slice::from_ref(piece.sge()),
            Payload::Inline(inline) => {
                let start = self.stash[1..].as_mut_ptr().cast::<u8>();
                inline.pieces().fold(start, |end, piece| {
                    // SAFETY: the stash has room for the QP's inline limit behind its first SGE.
                    unsafe {
                        end.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                        end.add(piece.len())
                    }
                });
                self.stash[0] = ibv_sge { addr: start as u64, length: inline.length(), lkey: 0 };
                return self.stashed = (1, true);
            }
        };
        self.stash[..pieces.len()].copy_from_slice(pieces);
        self.stashed = (pieces.len() as u32, false);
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
            (sender.staged.list, sender.staged.held) = (sender.begin(), held);
        }
        // SAFETY: the caller's promise.
        let lock = &unsafe { self.queues.as_ref().unwrap_unchecked() }.sender;
        lock.lock_if_owner().map_or_else(|| without_bias(lock), start);
    }

    /// Whether the QP supports an operation, and it is one that moves data.
    pub fn is_common(&self, opcode: ibv_wr_opcode) -> bool {
        let takes = |queues: &Queues<N>| queues.sender.lock().takes(opcode, Reach::Transfers);
        self.queues.as_ref().is_some_and(|queues| takes(queues) != Takes::NOTHING)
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

    /// Fills in a request with the QP's `wr_id` and `wr_flags`, and whatever `operands` adds.
    #[inline(always)]
    fn describe(
        qp: &Qp<N>,
        wr: &mut ibv_send_wr,
        opcode: ibv_wr_opcode,
        operands: impl FnOnce(&mut ibv_send_wr),
    ) {
        let public = qp.public.get();
        // SAFETY: the program sets these two between calls, on this thread.
        (wr.wr_id, wr.send_flags, wr.opcode) = unsafe { ((*public).wr_id, (*public).wr_flags, opcode) };
        operands(wr);
    }

    /// Opens the WQE of a request that `takes` something.
    #[inline(always)]
    fn open(self, transport: Transport, wr: &ibv_send_wr, takes: Takes) -> Option<()> {
        let (sender, awaited) = (self.sender, Awaited::for_draft(wr.opcode, takes));
        // SAFETY: `builder` was promised that the handles given to it are valid.
        let draft = unsafe { sender.open(self.origin, transport, sender.staged.list, wr) }.ok()?;
        (sender.staged.draft, sender.staged.awaited) = (MaybeUninit::new(draft), awaited);
        Some(())
    }

    /// Starts a request on a connected QP for which the opcode [`Qp::is_common`].
    #[inline(always)]
    pub fn connected_operation(self, opcode: ibv_wr_opcode, operands: impl Fn(&mut ibv_send_wr) + Copy) {
        let (qp, mut wr) = (self.qp, ibv_send_wr::default());
        Self::describe(qp, &mut wr, opcode, operands);
        if self.sender.staged.awaited != Awaited::NOTHING
            || self.open(Transport::Connected, &wr, Takes::of(opcode)).is_none()
        {
            Self::operation_apart(qp, opcode, operands);
        }
    }

    /// Starts a request on any QP.
    #[inline(always)]
    pub fn operation(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        if self.sender.staged.awaited != Awaited::NOTHING {
            return Self::operation_apart(self.qp, opcode, operands);
        }
        self.stage(opcode, operands);
    }

    #[inline(always)]
    fn stage(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        Self::describe(self.qp, &mut self.sender.staged.wr, opcode, operands);
        self.sender.staged.awaited = self.sender.staged.needed;
    }

    #[cold]
    #[inline(never)]
    fn operation_apart(qp: &Qp<N>, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        Self::finish_without_data(qp);
        Self::again(qp).stage(opcode, operands);
    }

    /// A request that takes no setter, and so is complete at once.
    #[inline(never)]
    pub fn operation_without_data(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        let qp = self.qp;
        self.operation(opcode, operands);
        Self::again(qp).sender.staged.awaited = Awaited::DATA;
        Self::finish_without_data(qp);
    }

    /// The same for a bind or an invalidation on a connected QP.
    #[inline(always)]
    pub fn connected_key_change(self, opcode: ibv_wr_opcode, operands: impl Fn(&mut ibv_send_wr) + Copy) {
        let (sender, mut wr) = (&mut *self.sender, ibv_send_wr::default());
        Self::describe(self.qp, &mut wr, opcode, operands);
        if sender.staged.awaited == Awaited::NOTHING
            // SAFETY: `builder` was promised that the handles given to it are valid.
            && unsafe { sender.change_key(self.origin, None, &wr) }.is_ok()
        {
            return;
        }
        std::hint::cold_path();
        self.operation_without_data(opcode, operands);
    }

    /// Ends any request for which the program set no data: it has none.
    #[inline(never)]
    fn finish_without_data(qp: &Qp<N>) {
        match Self::again(qp).sender.staged.awaited {
            Awaited::NOTHING => {}
            Awaited::TARGET | Awaited::BOTH => Self::fail(qp, Refusal::Misordered, 0),
            _ => Self::set_data(qp, Payload::Gather(&[])),
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(qp: &Qp<N>, refusal: Refusal, bytes: u64) {
        let Builder { sender, origin, .. } = Self::again(qp);
        if let Some(opcode) = sender.staged.awaited.drafted_opcode() {
            Self::describe(qp, &mut sender.staged.wr, opcode, |_| {});
        }
        if sender.staged.failure == 0 {
            sender.staged.failure =
                qp.explain(sender, origin, &sender.staged.wr, bytes, refusal, Api::Builder).0;
        }
        sender.staged.awaited = Awaited::NOTHING;
    }

    /// Closes the open WQE with its data, if all is as it commonly is.
    #[inline(always)]
    fn set_common_data(self, transport: Transport, payload: Payload<'_>) -> Option<()> {
        let sender = self.sender;
        if !sender.staged.awaited.takes().payload(payload, Reach::Transfers) {
            return None;
        }
        // SAFETY: only a draft takes any data.
        let draft = unsafe { sender.staged.draft.assume_init() };
        sender.close(transport, None, (draft, None), payload).ok()?;
        sender.staged.awaited = Awaited::NOTHING;
        Some(())
    }

    #[inline(never)]
    fn set_data(qp: &Qp<N>, payload: Payload<'_>) {
        let Builder { sender, origin, .. } = Self::again(qp);
        let (awaited, wr) = (sender.staged.awaited, sender.staged.wr);
        // SAFETY: there is a draft while it awaits data, and `builder` was promised that the handles are valid.
        let outcome = unsafe {
            match awaited.drafted_opcode() {
                Some(opcode) => sender.complete_draft(sender.staged.draft.assume_init(), opcode, payload),
                None if awaited == Awaited::DATA => sender.append(origin, &wr, payload),
                None if awaited == Awaited::BOTH => return sender.staged.stash(payload),
                None => Err(Refusal::Misordered),
            }
        };
        match outcome {
            Ok(()) => sender.staged.awaited = Awaited::NOTHING,
            Err(refusal) => Self::fail(qp, refusal, payload.bytes()),
        }
    }

    /// `ibv_wr_set_ud_addr` and `ibv_wr_set_xrc_srqn`: `set` writes the target into the request. With the QP's
    /// `transport`, that opens the WQE.
    #[inline(always)]
    pub fn set_target(self, transport: Option<Transport>, set: impl Fn(&mut ibv_send_wr)) {
        let (qp, staged) = (self.qp, &mut self.sender.staged);
        if let (Some(transport), Awaited::BOTH) = (transport, staged.awaited) {
            let mut wr = ibv_send_wr { wr_id: staged.wr.wr_id, ..Default::default() };
            (wr.opcode, wr.send_flags, wr.__bindgen_anon_1, wr.wr) =
                (staged.wr.opcode, staged.wr.send_flags, staged.wr.__bindgen_anon_1, staged.wr.wr);
            set(&mut wr);
            let takes = self.sender.takes(wr.opcode, Reach::Basic);
            if takes != Takes::NOTHING && self.open(transport, &wr, takes).is_some() {
                return;
            }
        }
        set(&mut Self::again(qp).sender.staged.wr);
        Self::note_target(qp);
    }

    #[cold]
    #[inline(never)]
    fn note_target(qp: &Qp<N>) {
        let staged = &mut Self::again(qp).sender.staged;
        match staged.awaited {
            Awaited::BOTH => return staged.awaited = Awaited::DATA,
            Awaited::TARGET => staged.awaited = Awaited::DATA,
            // A bind or an invalidation is complete already, and needs no target.
            Awaited::NOTHING if matches!(staged.wr.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) => return,
            _ => return Self::fail(qp, Refusal::Misordered, 0),
        }
        let (stash, (count, inline)) = (std::mem::take(&mut staged.stash), staged.stashed);
        let pieces = &stash[..count as usize];
        // SAFETY: an inline stash points at its own bytes.
        let inline = inline.then(|| unsafe { Inline::new(pieces, u32::MAX) }.ok()).flatten();
        Self::set_data(qp, inline.map_or(Payload::Gather(pieces), Payload::Inline));
        Self::again(qp).sender.staged.stash = stash;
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
        if let (Some(transport), Some(piece)) = (transport, Ordinary::new(&piece))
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
            if let (Some(transport), Ok(pieces)) = (transport, sges(list, count, self.sender.limits.sges))
                && self.set_common_data(transport, Payload::Gather(pieces)).is_some()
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
            Err(refusal) => {
                sender.staged.wr.num_sge = count.try_into().unwrap_or(i32::MAX);
                Self::fail(qp, refusal, 0);
            }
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
        let (qp, piece) = (self.qp, [ibv_sge { addr: addr as u64, length: length as u32, lkey: 0 }]);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(transport) = transport
                && length.wrapping_sub(1) < self.sender.limits.inline as usize
                && self
                    .set_common_data(transport, Payload::Inline(Inline::summed(&piece, length as u32)))
                    .is_some()
            {
                return;
            }
            uncommon(qp, addr, length);
        }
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
        if staged.awaited != Awaited::NOTHING || staged.failure != 0 {
            return Self::complete_irregular(self.qp);
        }
        let (list, unlock) = (staged.list, self.unlocker());
        self.sender.publish(self.origin, list, unlock).0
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
unsafe fn inline_pieces(pieces: &[ibv_data_buf], limit: u32) -> std::result::Result<Inline<'_>, u64> {
    let bytes = pieces.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.length as u64));
    if bytes > limit.into() {
        return Err(bytes);
    }
    // SAFETY: with lengths below 4 GiB, the two structures are the same bytes on a little-endian CPU.
    Ok(unsafe { Inline::summed(slice::from_raw_parts(pieces.as_ptr().cast(), pieces.len()), bytes as u32) })
}
