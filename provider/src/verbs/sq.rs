//! The send queue, as both posting APIs use it: its limits, a batch's beginning and end, and its refusals.

use ferroce_verbs_abi::*;

use super::Qp;
use super::builder::Staged;
use crate::ffi::Transport;
use crate::hw::{Guard, heap};
use crate::nic::{self, Api, Nic, SendQueue, WqeReader};
use crate::queue::{Opcodes, WqCredits};
use crate::report::{Backlog, RefusedSend};
use crate::{Error, Refusal, Result, explain};

/// Requests that are written but not yet published.
pub(super) type Batch<N> = nic::Batch<<<N as Nic>::SendQueue as SendQueue<<N as Nic>::Address>>::Position>;

/// The state behind a QP's send lock. What every request needs comes first.
#[repr(C)]
pub(super) struct Sq<N: Nic> {
    credits: WqCredits,
    /// The opcodes below this may take the quick paths of `ibv_post_send`. For UD they start at the sends.
    pub quick_opcodes: u32,
    pub max_inline: u32,
    pub encoder: N::SendQueue,
    pub staged: Staged<N>,
    pub max_sge: u32,
    pub opcodes: Opcodes,
    /// The producer index up to which a full queue was searched for a signaled request, and the one behind the last found.
    searched: u32,
    signaled: u32,
    /// The producer index up to which `FERROCE_LOG=debug` has shown the requests.
    traced: u32,
}

impl<N: Nic> Sq<N> {
    pub fn new(encoder: N::SendQueue, sizes: &ibv_qp_cap, transport: Transport, opcodes: Opcodes) -> Self {
        let is_quick = |&opcode: &u32| {
            sizes.max_send_sge != 0
                && (opcodes.has(opcode) || transport == Transport::Datagram && opcode < IBV_WR_SEND)
        };
        Self {
            credits: WqCredits::new(sizes.max_send_wr),
            quick_opcodes: (0..=IBV_WR_RDMA_READ).take_while(is_quick).count() as u32,
            max_inline: sizes.max_inline_data,
            staged: Staged::new(Batch::<N> { first: 0, next: 0, position: encoder.position() }),
            encoder,
            max_sge: sizes.max_send_sge,
            opcodes,
            searched: 0,
            signaled: 0,
            traced: 0,
        }
    }

    pub fn reset(&mut self) {
        self.encoder.reset();
        self.credits.reset();
        (self.searched, self.signaled, self.traced) = (0, 0, 0);
        // A batch that is open goes on from the start of the ring.
        self.staged.batch = Batch::<N> { first: 0, next: 0, position: self.encoder.position() };
    }

    /// Checks that the queue has the operation, and that it can have its data inline if it does.
    #[inline(always)]
    pub fn check_opcode(&self, opcode: ibv_wr_opcode, is_inline: bool) -> Result<(), Refusal> {
        match () {
            _ if !self.opcodes.has(opcode) => Err(Refusal::Opcode),
            _ if is_inline && !Opcodes::INLINE.has(opcode) => Err(Refusal::CannotInline),
            _ => Ok(()),
        }
    }
}

/// What the explanation of a refusal needs of the request.
pub(super) struct Refused {
    pub refusal: Refusal,
    pub wr_id: u64,
    pub opcode: ibv_wr_opcode,
    /// Its count of SGEs or of inline bytes, if that is what was refused.
    pub size: i64,
}

impl<N: Nic> Qp<N> {
    /// How many send requests have left the queue.
    #[inline(always)]
    fn sends_retired(&self, encoder: &N::SendQueue) -> u32 {
        encoder
            .outstanding()
            .map_or_else(|| self.sq_tail.get(), |outstanding| self.sq.head.get().wrapping_sub(outstanding))
    }

    /// Takes the send lock to post. A thread that only fills a new queue is setting it up, and earns no bias.
    #[inline(always)]
    pub(super) fn lock_sq(&self) -> Guard<'_, Sq<N>> {
        if let Some(sq) = self.sq.lock.lock_if_owner() {
            return sq;
        }
        let mut sq = self.sq.lock.lock();
        if sq.credits.is_in_use(self.sq.head.get(), || self.sends_retired(&sq.encoder)) {
            sq.count_turn();
        }
        sq
    }

    #[inline(always)]
    pub(super) fn begin_batch(&self, sq: &Sq<N>) -> Batch<N> {
        let head = self.sq.head.get();
        Batch::<N> { first: head, next: head, position: sq.encoder.position() }
    }

    /// Checks that the QP takes sends, and has room for the one at producer index `index`.
    #[inline(always)]
    pub(super) fn admit(&self, sq: &mut Sq<N>, index: u32) -> Result<(), Refusal> {
        sq.credits.admit(
            index,
            &self.sq.head,
            #[inline(always)]
            || self.sends_retired(&sq.encoder),
        )
    }

    /// Hands a batch that is not empty to the NIC, and unlocks. It returns an errno.
    #[inline(always)]
    pub(super) fn publish(&self, mut sq: Guard<'_, Sq<N>>, batch: &Batch<N>) -> i32 {
        self.sq.head.set(batch.next);
        let errno = Error::code(sq.encoder.ring_doorbell(batch));
        drop(sq);
        self.flush_if_failed(errno)
    }

    /// [`Self::publish`] up to the unlock, if that needs no call. Otherwise the batch is still to be published.
    #[inline(always)]
    pub(super) fn try_publish(&self, sq: &mut Sq<N>, batch: &Batch<N>) -> Option<()> {
        self.sq.head.set(batch.next);
        sq.encoder.try_ring_doorbell(batch)
    }

    /// Notes a refusal, and returns its errno.
    #[inline(always)]
    pub(super) fn refuse_send(
        &self,
        sq: &mut Sq<N>,
        Refused { refusal, wr_id, opcode, size }: Refused,
        api: Api,
    ) -> i32 {
        let (limit, backlog) = match refusal {
            Refusal::TooManySges => (sq.max_sge, Backlog::Draining),
            Refusal::InlineTooLong => (sq.max_inline, Backlog::Draining),
            Refusal::QueueFull => (sq.credits.capacity(), self.backlog(sq)),
            _ => (0, Backlog::Draining),
        };
        let (qp, state) = (self.base.identity, self.base.public.state());
        let refused = RefusedSend {
            qpn: qp.number,
            qp_type: qp.qp_type,
            state,
            refusal,
            wr_id,
            opcode,
            size,
            limit,
            backlog,
        };
        explain::post::send_refused(self.base.context.device, refused);
        N::errno(refusal, api)
    }

    /// Whether a full queue will drain. No WQE is looked at twice, so on average this takes constant time.
    #[inline(always)]
    fn backlog(&self, sq: &mut Sq<N>) -> Backlog {
        let (head, tail) = (self.sq.head.get(), self.sends_retired(&sq.encoder));
        let outstanding = head.wrapping_sub(tail);
        let has_signaled = |sq: &Sq<N>| head.wrapping_sub(sq.signaled) < outstanding;
        if !has_signaled(sq) && sq.searched != head {
            self.search_signaled(sq, head, outstanding);
        }
        match outstanding {
            0 => Backlog::Unpublished,
            // A queue that keeps its own count frees the slots of unsignaled requests too.
            _ if has_signaled(sq) || sq.encoder.outstanding().is_some() => Backlog::Draining,
            _ => Backlog::Unsignaled(outstanding),
        }
    }

    #[inline(never)]
    fn search_signaled(&self, sq: &mut Sq<N>, head: u32, outstanding: u32) {
        let new = head.wrapping_sub(std::mem::replace(&mut sq.searched, head)).min(outstanding);
        let is_signaled =
            |index| self.nic.send(&self.sq_tail.wrids, index).is_none_or(|(wqe, _)| wqe.is_signaled);
        if let Some(back) = self.nic.sent_before(head).take(new as usize).position(is_signaled) {
            sq.signaled = head.wrapping_sub(back as u32);
        }
    }

    /// For `FERROCE_LOG=debug`: shows the WQEs that have been published since the last call, as the ring has them.
    pub fn trace_sends(&self) {
        let (mut sq, head) = (self.sq.lock.lock(), self.sq.head.get());
        let new = head.wrapping_sub(std::mem::replace(&mut sq.traced, head)).min(sq.credits.capacity());
        let mut indexes = self.nic.sent_before(head);
        let indexes = heap::collect((0..new).map(|_| indexes.next())).unwrap_or_default();
        for (wqe, sges) in
            indexes.iter().rev().filter_map(|&index| self.nic.send(&self.sq_tail.wrids, index?))
        {
            explain::trace::send(self.base.context.device, self.base.qp_num(), &wqe, sges);
        }
    }
}
