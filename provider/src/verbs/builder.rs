//! `ibv_wr_*`. The calls fill in an `ibv_send_wr`, and the one that completes it runs the encoder of
//! `ibv_post_send`, so the two APIs cannot drift apart.

use std::ffi::c_void;
use std::slice;

use ferroce_verbs_abi::*;

use super::Qp;
use super::send::{List, Reach, Sender, sges};
use crate::hw::{Guard, Held, QueueLock};
use crate::nic::{Nic, SendQueue};
use crate::queue::{Api, Inline, Origin, Payload, Refusal, Transport};
use crate::{Error, Result};

/// Bits of [`Staged::awaited`].
const DATA: u8 = 1;
const TARGET: u8 = 2;

/// The list between `ibv_wr_start` and `ibv_wr_complete`, or one that `ibv_post_send` is handing over.
#[repr(C)]
pub(super) struct Staged<N: Nic> {
    pub list: List<N>,
    /// The setters that the request in `wr` still waits for.
    awaited: u8,
    /// Those that each request of this QP needs.
    needed: u8,
    held: Held,
    /// The first failure. A list with one is never published, so later requests may be written all the same.
    failure: Option<Error>,
    pub wr: ibv_send_wr,
    /// Data that came before its target: so many SGEs, or one that points at inline bytes behind it.
    stashed: (usize, bool),
    stash: Box<[ibv_sge]>,
}

// SAFETY: the pointers in `wr` are used only by the thread that holds the lock, during one list.
unsafe impl<N: Nic> Send for Staged<N> {}

impl<N: Nic> Staged<N> {
    pub fn new(list: List<N>, transport: Transport, stash: Box<[ibv_sge]>) -> Self {
        let needed = if transport == Transport::Connected { DATA } else { DATA | TARGET };
        let (held, wr) = Default::default();
        Self { list, awaited: 0, needed, held, failure: None, wr, stashed: (0, false), stash }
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
    /// Starts a request with the QP's `wr_id` and `wr_flags`, and whatever `operands` adds.
    #[inline(always)]
    pub fn operation(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        if self.sender.staged.awaited != 0 {
            return Self::operation_after_unfinished(self.qp, opcode, operands);
        }
        let (staged, public) = (&mut self.sender.staged, self.qp.public.get());
        // SAFETY: the program sets these two between calls, on this thread.
        (staged.wr.wr_id, staged.wr.send_flags) = unsafe { ((*public).wr_id, (*public).wr_flags) };
        (staged.wr.opcode, staged.awaited) = (opcode, staged.needed);
        operands(&mut staged.wr);
    }

    #[cold]
    #[inline(never)]
    fn operation_after_unfinished(
        qp: &Qp<N>,
        opcode: ibv_wr_opcode,
        operands: impl FnOnce(&mut ibv_send_wr),
    ) {
        Self::finish_without_data(qp);
        // SAFETY: as in `finish_without_data`.
        unsafe { qp.builder() }.operation(opcode, operands);
    }

    /// A request that takes no setter, and so is complete at once.
    pub fn operation_without_data(self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        let qp = self.qp;
        self.operation(opcode, operands);
        // SAFETY: as in `finish_without_data`.
        unsafe { qp.builder() }.sender.staged.awaited = DATA;
        Self::finish_without_data(qp);
    }

    /// Ends a request for which the program set no data: it has none.
    #[inline(never)]
    fn finish_without_data(qp: &Qp<N>) {
        // SAFETY: the caller is a builder of this QP, and has no further use for its own references.
        let mut this = unsafe { qp.builder() };
        match std::mem::take(&mut this.sender.staged.awaited) {
            DATA => this.append(Payload::Gather(&[])),
            _ => Self::fail(qp, Refusal::Misordered, 0),
        }
    }

    fn append(&mut self, payload: Payload<'_>) {
        // SAFETY: `builder` was promised that the handles given to it are valid.
        if let Err(refusal) = unsafe { self.sender.append(self.origin, None, payload) } {
            Self::fail(self.qp, refusal, payload.bytes());
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(qp: &Qp<N>, refusal: Refusal, bytes: u64) {
        // SAFETY: as in `finish_without_data`.
        let Builder { sender, origin, .. } = unsafe { qp.builder() };
        let explain = || qp.explain(sender, origin, &sender.staged.wr, bytes, refusal, Api::Builder);
        (sender.staged.failure, sender.staged.awaited) =
            (Some(sender.staged.failure.unwrap_or_else(explain)), 0);
    }

    /// Ends the request with its data, if all is as it commonly is.
    #[inline(always)]
    fn set_common_data(self, transport: Transport, payload: Payload<'_>, reach: Reach) -> bool {
        let last_setter = self.sender.staged.awaited == DATA;
        // SAFETY: `builder` was promised that the handles given to it are valid.
        let done =
            last_setter && unsafe { self.sender.append_common(self.origin, transport, None, payload, reach) };
        if done {
            self.sender.staged.awaited = 0;
        }
        done
    }

    fn set_data(mut self, payload: Payload<'_>) {
        if self.sender.staged.awaited != DATA {
            return Self::stash(self.qp, payload);
        }
        self.sender.staged.awaited = 0;
        self.append(payload);
    }

    /// Keeps data until its target is known. The program may reuse its own copy at once.
    #[inline(never)]
    fn stash(qp: &Qp<N>, payload: Payload<'_>) {
        // SAFETY: as in `finish_without_data`.
        let staged = &mut unsafe { qp.builder() }.sender.staged;
        if staged.awaited != DATA | TARGET {
            return Self::fail(qp, Refusal::Misordered, 0);
        }
        staged.awaited = TARGET;
        staged.stashed = match payload {
            Payload::Gather(pieces) => {
                staged.stash[..pieces.len()].copy_from_slice(pieces);
                (pieces.len(), false)
            }
            Payload::Inline(inline) => {
                let start = staged.stash[1..].as_mut_ptr().cast::<u8>();
                inline.pieces().fold(start, |end, piece| {
                    // SAFETY: the stash has room for the QP's inline limit behind its first SGE.
                    unsafe {
                        end.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                        end.add(piece.len())
                    }
                });
                staged.stash[0] = ibv_sge { addr: start as u64, length: inline.length(), lkey: 0 };
                (1, true)
            }
        };
    }

    /// `ibv_wr_set_ud_addr` and `ibv_wr_set_xrc_srqn`: `set` writes the target into the request.
    #[inline(always)]
    pub fn set_target(self, set: impl FnOnce(&mut ibv_send_wr)) {
        let staged = &mut self.sender.staged;
        set(&mut staged.wr);
        if staged.awaited == DATA | TARGET {
            staged.awaited = DATA;
        } else {
            Self::append_stashed(self.qp);
        }
    }

    #[inline(never)]
    fn append_stashed(qp: &Qp<N>) {
        // SAFETY: as in `finish_without_data`.
        let mut this = unsafe { qp.builder() };
        let staged = &mut this.sender.staged;
        match std::mem::take(&mut staged.awaited) {
            TARGET => {}
            // A bind or an invalidation is complete already, and needs no target.
            0 if matches!(staged.wr.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) => return,
            _ => return Self::fail(qp, Refusal::Misordered, 0),
        }
        let (stash, (count, inline)) = (std::mem::take(&mut staged.stash), staged.stashed);
        // SAFETY: an inline stash points at its own bytes.
        let inline = inline.then(|| unsafe { Inline::new(&stash[..count], u32::MAX) }.ok()).flatten();
        this.append(inline.map_or(Payload::Gather(&stash[..count]), Payload::Inline));
        this.sender.staged.stash = stash;
    }

    /// `ibv_wr_set_sge`.
    #[inline(always)]
    pub fn set_sge<const TRANSPORT: u8>(self, lkey: u32, addr: u64, length: u32) {
        #[inline(never)]
        fn uncommon<N: Nic, const TRANSPORT: u8>(qp: &Qp<N>, lkey: u32, addr: u64, length: u32) {
            let piece = [ibv_sge { addr, length, lkey }];
            // SAFETY: as in `finish_without_data`. The list is this one SGE.
            unsafe {
                if !qp.builder().set_common_data(
                    Transport::numbered(TRANSPORT),
                    Payload::Gather(&piece),
                    Reach::Transfers,
                ) {
                    Builder::set_any_gather(qp, 1, &ibv_sge { addr, length, lkey });
                }
            }
        }
        let (qp, piece) = (self.qp, [ibv_sge { addr, length, lkey }]);
        if !self.set_common_data(Transport::numbered(TRANSPORT), Payload::Gather(&piece), Reach::Basic) {
            uncommon::<N, TRANSPORT>(qp, lkey, addr, length);
        }
    }

    /// `ibv_wr_set_sge_list`.
    ///
    /// # Safety
    /// `list` must be null or point at `count` SGEs.
    #[inline(always)]
    pub unsafe fn set_gather(self, transport: Transport, count: usize, list: *const ibv_sge) {
        let (qp, most) = (self.qp, self.sender.limits.sges);
        // SAFETY: the caller's promise.
        unsafe {
            if !sges(list, count, most).is_ok_and(|pieces| {
                self.set_common_data(transport, Payload::Gather(pieces), Reach::Transfers)
            }) {
                Self::set_any_gather(qp, count, list);
            }
        }
    }

    #[inline(never)]
    unsafe fn set_any_gather(qp: &Qp<N>, count: usize, list: *const ibv_sge) {
        // SAFETY: as in `finish_without_data`.
        let this = unsafe { qp.builder() };
        // SAFETY: both callers were promised a valid list.
        match unsafe { sges(list, count, this.sender.limits.sges) } {
            Ok(pieces) => this.set_data(Payload::Gather(pieces)),
            Err(refusal) => {
                this.sender.staged.wr.num_sge = count.try_into().unwrap_or(i32::MAX);
                Self::fail(qp, refusal, 0);
            }
        }
    }

    /// `ibv_wr_set_inline_data`.
    ///
    /// # Safety
    /// The bytes must be readable.
    #[inline(always)]
    pub unsafe fn set_inline(self, transport: Transport, addr: *mut c_void, length: usize) {
        #[inline(never)]
        unsafe fn uncommon<N: Nic>(qp: &Qp<N>, addr: *mut c_void, length: usize) {
            // SAFETY: as in `finish_without_data`, and the caller's promise.
            unsafe { Builder::set_any_inline(qp, &[ibv_data_buf { addr, length }]) }
        }
        let (qp, most) = (self.qp, self.sender.limits.inline);
        let piece = [ibv_sge { addr: addr as u64, length: length as u32, lkey: 0 }];
        // SAFETY: the caller's promise.
        unsafe {
            let inline = Payload::Inline(Inline::summed(&piece, length as u32));
            if length > most as usize || !self.set_common_data(transport, inline, Reach::Basic) {
                uncommon(qp, addr, length);
            }
        }
    }

    /// `ibv_wr_set_inline_data_list`.
    ///
    /// # Safety
    /// Each piece must be readable memory.
    #[inline(always)]
    pub unsafe fn set_inline_list(self, transport: Transport, pieces: &[ibv_data_buf]) {
        let (qp, most) = (self.qp, self.sender.limits.inline);
        // SAFETY: the caller's promise.
        unsafe {
            if !inline_pieces(pieces, most).is_ok_and(|inline| {
                self.set_common_data(transport, Payload::Inline(inline), Reach::Transfers)
            }) {
                Self::set_any_inline(qp, pieces);
            }
        }
    }

    #[inline(never)]
    unsafe fn set_any_inline(qp: &Qp<N>, pieces: &[ibv_data_buf]) {
        // SAFETY: as in `finish_without_data`.
        let this = unsafe { qp.builder() };
        // SAFETY: both callers were promised readable pieces.
        match unsafe { inline_pieces(pieces, this.sender.limits.inline) } {
            Ok(inline) => this.set_data(Payload::Inline(inline)),
            Err(bytes) => Self::fail(qp, Refusal::InlineTooLong, bytes),
        }
    }

    /// Refuses the current request.
    pub fn refuse(self, refusal: Refusal) {
        Self::fail(self.qp, refusal, 0);
    }

    /// `ibv_wr_complete`: publishes all of the list, or none.
    #[inline(always)]
    pub fn complete(self) -> Result<()> {
        if self.sender.staged.awaited != 0 || self.sender.staged.failure.is_some() {
            return Self::complete_irregular(self.qp);
        }
        let outcome = self.sender.publish(self.origin, self.sender.staged.list);
        self.unlock();
        outcome
    }

    #[cold]
    #[inline(never)]
    fn complete_irregular(qp: &Qp<N>) -> Result<()> {
        // SAFETY: as in `finish_without_data`.
        let builder = || unsafe { qp.builder() };
        if builder().sender.staged.awaited != 0 {
            Self::finish_without_data(qp);
        }
        let Some(error) = builder().sender.staged.failure else { return builder().complete() };
        builder().abort();
        Err(error)
    }

    /// `ibv_wr_abort`.
    #[inline(never)]
    pub fn abort(self) {
        (self.sender.staged.awaited, self.sender.staged.failure) = (0, None);
        self.sender.queue.abandon(self.sender.staged.list.batch);
        self.unlock();
    }

    #[inline(always)]
    fn unlock(self) {
        let held = self.sender.staged.held;
        // SAFETY: a builder's QP has queues, and `start_list` kept their lock and noted how.
        drop(unsafe { self.qp.queues.as_ref().unwrap_unchecked().sender.resume(held) });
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
