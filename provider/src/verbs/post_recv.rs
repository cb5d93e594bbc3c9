//! `ibv_post_recv` and `ibv_post_srq_recv`. [`post_list`] takes any list, for a QP or an SRQ.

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
    /// What is behind its lock.
    type State;

    fn lock(&self) -> &QueueLock<Self::State>;

    /// Whether a request has ever left the queue. Until then it is being set up, which earns no bias.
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
    fn publish(&self, state: &mut Self::State, head: u32);

    /// Follows a post once the lock is released, and passes its `errno` on.
    #[inline(always)]
    fn after_post(&self, errno: i32) -> i32 {
        errno
    }

    /// Notes a refusal, and returns its errno.
    fn refuse(&self, state: &Self::State, wr: RecvWr<'_>, refusal: Refusal) -> i32;
}

/// Posts the requests from `wr` on, and returns an errno. A quick path that hands over gives its `guard`, and the
/// producer `index` of `wr`.
#[inline(always)]
fn post_list<R: Receiver>(
    queue: &R,
    guard: Option<Guard<'_, R::State>>,
    index: u32,
    mut wr: RecvWr<'_>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    let is_handed_over = guard.is_some();
    let mut state = guard.unwrap_or_else(
        #[inline(always)]
        || {
            let mut state = queue.lock().lock();
            if queue.is_in_use(&state) {
                state.count_turn();
            }
            state
        },
    );
    let ((first, mut cursor), max_sge) = (queue.begin(&state), queue.max_sge(&state));
    let (mut index, load) = (if is_handed_over { index } else { first }, |sge| Sge::load(sge, Load::Whole));
    let errno = loop {
        let written = match wr.sges(max_sge) {
            Ok([sge]) => queue.write(&mut state, &mut cursor, index, wr.wr_id(), once(load(sge))),
            Ok(sges) => queue.write(&mut state, &mut cursor, index, wr.wr_id(), sges.iter().map(load)),
            Err(refusal) => Err(refusal),
        };
        if let Err(refusal) = written {
            state.count_turn();
            bad_wr.into_iter().for_each(|bad_wr| *bad_wr = wr.as_ptr());
            break queue.refuse(&state, wr, refusal);
        }
        index = index.wrapping_add(1);
        let Some(next) = wr.next() else { break 0 };
        wr = next;
    };
    if index == first {
        return errno;
    }
    queue.publish(&mut state, index);
    drop(state);
    queue.after_post(errno)
}

#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_list_tuned<R: Receiver>(
    queue: &R,
    guard: Option<Guard<'_, R::State>>,
    index: u32,
    wr: RecvWr<'_>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    align_function();
    post_list(queue, guard, index, wr, bad_wr)
}

/// The quick paths, for requests of one SGE by the thread that has the lock's bias.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_tuned<R: Receiver>(queue: &R, wr: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
    match queue.lock().lock_if_owner() {
        Some(state) if wr.next().is_none() => post_quickly::<R, false>(queue, state, wr, bad_wr),
        Some(state) => post_apart(queue, state, wr, bad_wr),
        None => {
            rarely();
            post_list_tuned(queue, None, 0, wr, bad_wr)
        }
    }
}

/// Keeps the loop in a function of its own, so that a lone request need not save registers for it.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_apart<R: Receiver>(
    queue: &R,
    state: Guard<'_, R::State>,
    wr: RecvWr<'_>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    align_function();
    post_quickly::<R, true>(queue, state, wr, bad_wr)
}

#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn post_quickly<R: Receiver, const LIST: bool>(
    queue: &R,
    mut state: Guard<'_, R::State>,
    wr: RecvWr<'_>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> i32 {
    if let Some((rest, index)) = write_quickly::<R, LIST>(queue, &mut state, wr) {
        rarely();
        return post_list_tuned(queue, Some(state), index, rest, bad_wr);
    }
    drop(state);
    queue.after_post(0)
}

/// Writes and publishes a lone request or a `LIST`. At a request that is unusual or would be refused, it returns that and
/// its producer index. As `state` is an argument, the compiler knows that no store to a ring changes it.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
fn write_quickly<'a, R: Receiver, const LIST: bool>(
    queue: &R,
    state: &mut R::State,
    mut wr: RecvWr<'a>,
) -> Option<(RecvWr<'a>, u32)> {
    let (mut index, mut cursor) = queue.begin(state);
    // Only Soft-RoCE has queues that take requests but no SGE, and it has no tuned paths.
    while let Some(sge) = wr.only_sge()
        && let sge = Sge::load(sge, if LIST { Load::Whole } else { Load::ByField })
        && sge.is_ordinary()
        && queue.write(state, &mut cursor, index, wr.wr_id(), once(sge)).is_ok()
    {
        index = index.wrapping_add(1);
        match wr.next() {
            Some(next) if LIST => wr = next,
            _ => {
                queue.publish(state, index);
                return None;
            }
        }
    }
    rarely();
    Some((wr, index))
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_recv`, which returns an errno. A failure leaves the request that it is about in `bad_wr`, and those
    /// before it are posted.
    #[inline(always)]
    pub fn post_recv(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_list(self, None, 0, first, bad_wr)
    }

    /// [`Self::post_recv`] for a CPU that runs tuned code.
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
    type State = Rq<N>;

    #[inline(always)]
    fn lock(&self) -> &QueueLock<Rq<N>> {
        &self.rq.lock
    }

    #[inline(always)]
    fn is_in_use(&self, rq: &Rq<N>) -> bool {
        self.receives_retired(&rq.encoder) != 0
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
    fn publish(&self, rq: &mut Rq<N>, head: u32) {
        self.rq.head.set(head);
        rq.encoder.ring_doorbell(head);
    }

    #[inline(always)]
    fn after_post(&self, errno: i32) -> i32 {
        self.flush_if_failed(errno)
    }

    #[inline(never)]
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
        post_list(self, None, 0, first, bad_wr)
    }

    /// [`Self::post_recv`] for a CPU that runs tuned code.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn post_recv_tuned(&self, first: RecvWr<'_>, bad_wr: BadWr<'_, ibv_recv_wr>) -> i32 {
        post_tuned(self, first, bad_wr)
    }
}

impl<N: Nic> Receiver for Srq<N> {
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
    fn publish(&self, poster: &mut SrqPoster<N>, head: u32) {
        poster.head = head;
        poster.encoder.ring_doorbell(head);
    }

    #[inline(never)]
    fn refuse(&self, _: &SrqPoster<N>, wr: RecvWr<'_>, refusal: Refusal) -> i32 {
        let (queue, wr_id, num_sge) = (report::ReceiveQueue::Srq, wr.wr_id(), wr.num_sge());
        explain::post::receive_refused(
            self.context.device,
            RefusedReceive { queue, refusal, wr_id, num_sge, max_sge: self.max_sge },
        );
        N::errno(refusal, Api::PostReceive)
    }
}
