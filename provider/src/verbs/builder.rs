//! `ibv_wr_*`. The calls fill in an `ibv_send_wr`, and the one that completes it runs the encoder of
//! `ibv_post_send`, so the two APIs cannot drift apart.

use std::slice;

use ferroce_verbs_abi::*;

use super::Qp;
use super::send::{List, Sender, sges};
use crate::hw::Held;
use crate::nic::{Nic, SendQueue};
use crate::queue::{Api, Inline, Origin, Payload, Refusal, Transport};
use crate::{Error, Result};

/// Bits of [`Staged::awaited`].
const DATA: u8 = 1;
const TARGET: u8 = 2;

/// The list between `ibv_wr_start` and `ibv_wr_complete`.
#[repr(C)]
pub(super) struct Staged<N: Nic> {
    list: List<N>,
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
    #[inline(always)]
    pub fn start_list(&self) {
        if let Some(queues) = &self.queues {
            let (sender, held) = queues.sender.lock().keep();
            (sender.staged.list, sender.staged.held) = (sender.begin(), held);
        }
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
            DATA => this.append(this.sender.transport, Payload::Gather(&[])),
            _ => Self::fail(qp, Refusal::Misordered, 0),
        }
    }

    #[inline(always)]
    fn append(&mut self, transport: Transport, payload: Payload<'_>) {
        let mut list = self.sender.staged.list;
        // SAFETY: `builder` was promised that the handles given to it are valid.
        match unsafe { self.sender.append(self.origin, &mut list, transport, None, payload) } {
            Ok(()) => self.sender.staged.list = list,
            Err(refusal) => Self::fail(self.qp, refusal, payload.bytes()),
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(qp: &Qp<N>, refusal: Refusal, bytes: u64) {
        // SAFETY: as in `finish_without_data`.
        let Sender { staged, limits, .. } = unsafe { qp.builder() }.sender;
        staged.awaited = 0;
        staged.failure.get_or_insert_with(|| qp.explain(limits, &staged.wr, bytes, refusal, Api::Builder));
    }

    #[inline(always)]
    fn set_data(mut self, transport: Transport, payload: Payload<'_>) {
        if self.sender.staged.awaited == DATA {
            self.sender.staged.awaited = 0;
            self.append(transport, payload);
        } else {
            Self::stash(self.qp, payload);
        }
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
        this.append(this.sender.transport, inline.map_or(Payload::Gather(&stash[..count]), Payload::Inline));
        this.sender.staged.stash = stash;
    }

    /// `ibv_wr_set_sge` and `ibv_wr_set_sge_list`.
    ///
    /// # Safety
    /// `list` must be null or point at `count` SGEs.
    #[inline(always)]
    pub unsafe fn set_gather(self, transport: Transport, list: *const ibv_sge, count: usize) {
        // SAFETY: the caller's promise.
        match unsafe { sges(list, count, self.sender.limits.sges) } {
            Ok(pieces) => self.set_data(transport, Payload::Gather(pieces)),
            Err(refusal) => {
                self.sender.staged.wr.num_sge = count.try_into().unwrap_or(i32::MAX);
                Self::fail(self.qp, refusal, 0);
            }
        }
    }

    /// `ibv_wr_set_inline_data` and `ibv_wr_set_inline_data_list`.
    ///
    /// # Safety
    /// Each piece must be readable memory.
    #[inline(always)]
    pub unsafe fn set_inline(self, transport: Transport, pieces: &[ibv_data_buf]) {
        let bytes = pieces.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.length as u64));
        if bytes > self.sender.limits.inline.into() {
            return Self::fail(self.qp, Refusal::InlineTooLong, bytes);
        }
        // SAFETY: with lengths below 4 GiB, the two structures are the same bytes on a little-endian CPU.
        let pieces = unsafe { slice::from_raw_parts(pieces.as_ptr().cast::<ibv_sge>(), pieces.len()) };
        // SAFETY: the caller's promise.
        match unsafe { Inline::new(pieces, u32::MAX) } {
            Ok(inline) => self.set_data(transport, Payload::Inline(inline)),
            Err(refusal) => Self::fail(self.qp, refusal, bytes),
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
        unsafe { self.qp.queues.as_ref().unwrap_unchecked().sender.release(held) }
    }
}
