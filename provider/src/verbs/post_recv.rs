//! `ibv_post_recv` and `ibv_post_srq_recv`. [`write_list`] takes any list, for a QP or an SRQ.

use std::hint::cold_path;
use std::iter::once;

use ferroce_verbs_abi::*;

use super::{BadWr, Qp, Srq};
use crate::ffi::{Load, RecvWr, Sge};
use crate::hw::{Guard, QueueLock, align_function, rarely};
use crate::nic::{Api, Nic, ReceiveQueue, Sges, SharedReceiveQueue, SrqPoster};
use crate::queue::{SlotCursor, WqCredits, WridTable};
use crate::report::{self, RefusedReceive};
use crate::{Refusal, Result, explain};

/// The state behind a QP's receive lock.
#[repr(C)]
pub(super) struct Rq<N: Nic> {
    credits: WqCredits,
    max_sge: u32,
    /// rdma-core's tests hold every extended QP to the same refusals, also where the stock provider has none such.
    pub is_extended: bool,
    wrids: WridTable,
    encoder: N::ReceiveQueue,
}

impl<N: Nic> Rq<N> {
    pub fn new(encoder: N::ReceiveQueue, wrids: WridTable, sizes: &ibv_qp_cap, is_extended: bool) -> Self {
        Self {
            credits: WqCredits::new(sizes.max_recv_wr),
            max_sge: sizes.max_recv_sge,
            is_extended,
            wrids,
            encoder,
        }
    }

    pub fn reset(&mut self) {
        self.encoder.reset();
        self.credits.reset();
    }
}

/// What takes receives: a QP or an SRQ.
trait Receiver {
    type Nic: Nic;
    /// What is behind its lock.
    type State;

    fn lock(&self) -> &QueueLock<Self::State>;

    /// Whether the queue is past its set-up, which earns no bias.
    fn is_in_use(&self, state: &Self::State) -> bool;

    fn max_sge(&self, state: &Self::State) -> u32;

    /// The producer index, and for an SRQ where to look for free slots.
    fn begin(&self, state: &Self::State) -> (u32, SlotCursor);

    /// Writes the WQE at producer index `index`, if there is room.
    fn write(
        &self,
        state: &mut Self::State,
        cursor: &mut SlotCursor,
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal>;

    /// Hands the WQEs before producer index `head` to the NIC.
    fn publish(&self, state: &mut Self::State, cursor: &mut SlotCursor, head: u32);

    /// Follows a post once the lock is released, and passes its `errno` on.
    #[inline(always)]
    fn after_post(&self, errno: i32) -> i32 {
        errno
    }

    /// Notes a refusal, and returns its errno.
    fn refuse(&self, state: &Self::State, wr: RecvWr<'_>, refusal: Refusal) -> i32;
}

/// Writes and publishes the requests from `wr` on, or only that one unless it is a `list`. At one that is refused it stops,
/// and returns that. With `one_sge` it also stops, with no refusal, at one that has not just one ordinary SGE.
#[inline(always)]
fn write_list<'a, R: Receiver>(
    queue: &R,
    state: &mut R::State,
    mut wr: RecvWr<'a>,
    list: bool,
    one_sge: bool,
) -> Result<(), (RecvWr<'a>, Option<Refusal>)> {
    let (first, mut cursor) = queue.begin(state);
    // A lone request is often filled in just before the call, and a list long before.
    let (mut index, load) = (first, if list { Load::Whole } else { Load::ByField });
    let refusal = loop {
        // Only Soft-RoCE has queues that take requests but no SGE.
        let written = if let Some(sge) = wr.only_sge()
            && let sge = Sge::load(sge, load)
            && sge.is_ordinary()
            && (R::Nic::POSTS_DIRECTLY || queue.max_sge(state) != 0)
        {
            queue.write(state, &mut cursor, index, wr.wr_id(), once(sge))
        } else if one_sge {
            break None;
        } else {
            match wr.sges(queue.max_sge(state)) {
                Ok(sges) => queue.write(state, &mut cursor, index, wr.wr_id(), Sge::load_all(sges, load)),
                Err(refusal) => Err(refusal),
            }
        };
        if let Err(refusal) = written {
            break Some(refusal);
        }
        index = index.wrapping_add(1);
        match wr.next() {
            Some(next) if list => wr = next,
            _ => {
                queue.publish(state, &mut cursor, index);
                return Ok(());
            }
        }
    };
    cold_path();
    if index != first {
        queue.publish(state, &mut cursor, index);
    }
    Err((wr, refusal))
}

/// Takes the lock to post. A thread that only fills a new queue is setting it up, and earns no bias.
#[inline(always)]
fn lock<R: Receiver>(queue: &R) -> Guard<'_, R::State> {
    let mut state = queue.lock().lock();
    if queue.is_in_use(&state) {
        state.count_turn();
    }
    state
}

/// Ends a post that [`write_list`] has made. It unlocks, and returns an errno.
#[inline(always)]
fn finish<R: Receiver>(
    queue: &R,
    state: Guard<'_, R::State>,
    outcome: Result<(), (RecvWr<'_>, Option<Refusal>)>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    #[inline(never)]
    fn refuse<R: Receiver>(
        queue: &R,
        mut state: Guard<'_, R::State>,
        wr: RecvWr<'_>,
        bad_wr: BadWr<'_, ibv_recv_wr>,
        refusal: Refusal,
    ) -> i32 {
        if let Some(bad_wr) = bad_wr {
            *bad_wr = wr.as_ptr();
        }
        let errno = queue.refuse(&state, wr, refusal);
        state.count_turn();
        drop(state);
        queue.after_post(errno)
    }
    if let Err((wr, Some(refusal))) = outcome {
        return refuse(queue, state, wr, bad_wr, refusal);
    }
    drop(state);
    queue.after_post(0)
}

/// Posts any list, and returns an errno.
#[inline(always)]
fn post_list<R: Receiver>(queue: &R, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
    let mut state = lock(queue);
    let outcome = write_list(queue, &mut state, first, true, false);
    finish(queue, state, outcome, bad_wr)
}

/// [`write_list`] in tuned code. As `state` is an argument, the compiler knows that no store to a ring changes it.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn write_tuned<'a, R: Receiver, const LIST: bool>(
    queue: &R,
    state: &mut R::State,
    wr: RecvWr<'a>,
) -> Result<(), (RecvWr<'a>, Option<Refusal>)> {
    write_list(queue, state, wr, LIST, !LIST)
}

/// [`post_list`] for a CPU that runs tuned code. The quick path is for a lone request of one SGE, by the thread that has
/// the lock's bias.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_tuned<R: Receiver>(queue: &R, wr: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
    match queue.lock().lock_if_owner() {
        Some(mut state) if wr.next().is_none() => match write_tuned::<R, false>(queue, &mut state, wr) {
            Err((_, None)) => receive_list_tuned(queue, state, wr, bad_wr),
            outcome => finish(queue, state, outcome, bad_wr),
        },
        Some(state) => receive_list_tuned(queue, state, wr, bad_wr),
        None => {
            rarely();
            post_without_bias(queue, wr, bad_wr)
        }
    }
}

#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_without_bias<R: Receiver>(queue: &R, wr: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
    receive_list_tuned(queue, lock(queue), wr, bad_wr)
}

#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn receive_list_tuned<R: Receiver>(
    queue: &R,
    mut state: Guard<'_, R::State>,
    wr: RecvWr<'_>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    align_function();
    let outcome = write_tuned::<R, true>(queue, &mut state, wr);
    finish(queue, state, outcome, bad_wr)
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_recv`, which returns an errno. A failure leaves the request that it is about in `bad_wr`, and those
    /// before it are posted.
    #[inline(always)]
    pub fn post_recv(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_list(self, first, bad_wr)
    }

    /// [`Self::post_recv`] for a CPU that runs tuned code.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn post_recv_tuned(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_tuned(self, first, bad_wr)
    }

    /// How many receives have left the queue.
    #[inline(always)]
    fn receives_retired(&self, encoder: &N::ReceiveQueue) -> u32 {
        encoder
            .outstanding()
            .map_or_else(|| self.rq_tail.get(), |outstanding| self.rq.head.get().wrapping_sub(outstanding))
    }
}

impl<N: Nic> Receiver for Qp<N> {
    type Nic = N;
    type State = Rq<N>;

    #[inline(always)]
    fn lock(&self) -> &QueueLock<Rq<N>> {
        &self.rq.lock
    }

    #[inline(always)]
    fn is_in_use(&self, rq: &Rq<N>) -> bool {
        rq.credits.is_in_use(self.rq.head.get(), || self.receives_retired(&rq.encoder))
    }

    #[inline(always)]
    fn max_sge(&self, rq: &Rq<N>) -> u32 {
        rq.max_sge
    }

    #[inline(always)]
    fn begin(&self, _: &Rq<N>) -> (u32, SlotCursor) {
        (self.rq.head.get(), SlotCursor::default())
    }

    #[inline(always)]
    fn write(
        &self,
        rq: &mut Rq<N>,
        _: &mut SlotCursor,
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        rq.credits.admit(
            index,
            &self.rq.head,
            #[inline(always)]
            || self.receives_retired(&rq.encoder),
        )?;
        rq.wrids.at(index).set(wr_id);
        rq.encoder.write_wqe(index, wr_id, sges)
    }

    #[inline(always)]
    fn publish(&self, rq: &mut Rq<N>, _: &mut SlotCursor, head: u32) {
        self.rq.head.set(head);
        rq.encoder.ring_doorbell(head);
    }

    #[inline(always)]
    fn after_post(&self, errno: i32) -> i32 {
        self.flush_if_failed(errno)
    }

    #[inline(always)]
    fn refuse(&self, rq: &Rq<N>, wr: RecvWr<'_>, refusal: Refusal) -> i32 {
        let queue =
            if self.srq.is_some() { report::ReceiveQueue::QpWithSrq } else { report::ReceiveQueue::Qp };
        let (queue, wr_id, num_sge) = (queue(self.base.qp_num()), wr.wr_id(), wr.num_sge());
        let refused = RefusedReceive { queue, refusal, wr_id, num_sge, max_sge: rq.max_sge };
        explain::post::receive_refused(self.base.context.device, refused);
        if refusal == Refusal::TooManySges && rq.is_extended {
            libc::EINVAL
        } else {
            N::errno(refusal, Api::PostReceive)
        }
    }
}

impl<N: Nic> Srq<N> {
    /// `ibv_post_srq_recv`, with the rules of [`Qp::post_recv`].
    #[inline(always)]
    pub fn post_recv(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_list(self, first, bad_wr)
    }

    /// [`Self::post_recv`] for a CPU that runs tuned code.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn post_recv_tuned(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_tuned(self, first, bad_wr)
    }
}

impl<N: Nic> Receiver for Srq<N> {
    type Nic = N;
    type State = SrqPoster<N>;

    #[inline(always)]
    fn lock(&self) -> &QueueLock<SrqPoster<N>> {
        &self.poster
    }

    /// A program has few SRQs, so their set-up costs few barriers.
    #[inline(always)]
    fn is_in_use(&self, _: &SrqPoster<N>) -> bool {
        true
    }

    #[inline(always)]
    fn max_sge(&self, _: &SrqPoster<N>) -> u32 {
        self.max_sge
    }

    #[inline(always)]
    fn begin(&self, poster: &SrqPoster<N>) -> (u32, SlotCursor) {
        (poster.head, poster.encoder.cursor())
    }

    #[inline(always)]
    fn write(
        &self,
        poster: &mut SrqPoster<N>,
        cursor: &mut SlotCursor,
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        poster.encoder.write_wqe(cursor, index, wr_id, sges)
    }

    #[inline(always)]
    fn publish(&self, poster: &mut SrqPoster<N>, cursor: &mut SlotCursor, head: u32) {
        poster.head = head;
        poster.encoder.ring_doorbell(cursor, head);
    }

    #[inline(always)]
    fn refuse(&self, _: &SrqPoster<N>, wr: RecvWr<'_>, refusal: Refusal) -> i32 {
        let (queue, wr_id, num_sge) = (report::ReceiveQueue::Srq, wr.wr_id(), wr.num_sge());
        explain::post::receive_refused(
            self.context.device,
            RefusedReceive { queue, refusal, wr_id, num_sge, max_sge: self.max_sge },
        );
        N::errno(refusal, Api::PostReceive)
    }
}
