//! `ibv_post_recv` and `ibv_post_srq_recv`.

use ferroce_verbs_abi::{IBV_QPT_XRC_RECV, ibv_qp, ibv_qp_cap, ibv_recv_wr};

use super::post_send::{Refused, note_refused};
use super::send::{sges, some_sges};
use super::{Qp, Queues, Srq};
use crate::device::Device;
use crate::explain;
use crate::heap::SlotsView;
use crate::hw::{Aside, Held, QueueLock, align_function, by_now, rarely};
use crate::nic::{Nic, Pen, ReceiveQueue, Rung, Scatter, Shape, SharedQueue};
use crate::queue::{Api, Entry, Ordinary, Origin, Posting, Refusal, Window, expect};

/// The state behind a QP's receive lock.
#[repr(C)]
pub(crate) struct Receiver<N: Nic> {
    pub window: Window,
    most_sges: u32,
    /// rdma-core's tests hold every extended QP to the same refusals, also where the stock provider has none such.
    pub extended: bool,
    ledger: SlotsView<Entry<()>>,
    pub queue: N::ReceiveQueue,
}

impl<N: Nic> Receiver<N> {
    pub(super) fn new(
        queue: N::ReceiveQueue,
        ledger: SlotsView<Entry<()>>,
        sizes: &ibv_qp_cap,
        extended: bool,
    ) -> Self {
        Self {
            extended,
            window: Window::new(sizes.max_recv_wr),
            most_sges: sizes.max_recv_sge,
            ledger,
            queue,
        }
    }

    pub(super) fn reset(&mut self) {
        self.queue.reset();
        self.window.reset();
    }
}

/// A queue that takes receives, with its lock held.
trait Receiving {
    fn most_sges(&self) -> u32;
    fn is_extended(&self) -> bool {
        false
    }
    fn published(&self) -> u32;
    /// See [`SharedQueue::pen`].
    fn pen(&mut self, search: bool) -> impl Pen;
    /// Publishes the first `count` requests, of which some are new.
    fn publish(self, count: u32, unlock: impl FnOnce()) -> Rung;
}

/// In place of a number of SGEs that a path is for.
const ANY_COUNT: i32 = -1;

/// The buffers of a request that has `count` SGEs, unless they are for the general path.
///
/// # Safety
/// The request must be valid.
#[inline(always)]
unsafe fn scatter(wr: &ibv_recv_wr, count: i32, posting: Posting, most_sges: u32) -> Option<Scatter<'_>> {
    let bytes = |piece| Ordinary::new(piece, posting).map(Ordinary::bytes);
    // SAFETY: the caller's promise. Only Soft-RoCE has queues that take no SGEs, and it has no tuned paths.
    let (pieces, shape) = unsafe {
        match count {
            0 => (&[][..], Shape::Several),
            1 => {
                let pieces = some_sges(wr.sg_list, 1, 1)?;
                (pieces, Shape::Single(posting, bytes(&pieces[0])?))
            }
            2 => {
                expect(most_sges >= 2)?;
                let pieces = some_sges(wr.sg_list, 2, 2)?;
                (pieces, Shape::Pair(posting, [bytes(&pieces[0])?, bytes(&pieces[1])?]))
            }
            _ if posting == Posting::Alone => {
                (some_sges(wr.sg_list, wr.num_sge as usize, most_sges)?, Shape::Several)
            }
            _ => (sges(wr.sg_list, wr.num_sge as usize, most_sges).ok()?, Shape::Several),
        }
    };
    Some(Scatter { id: &wr.wr_id, pieces, shape })
}

/// A QP or an SRQ.
trait Target: Sized {
    type Nic: Nic;
    type State;

    fn lock(&self) -> &QueueLock<Self::State>;
    fn receiving<'a>(&'a self, state: &'a mut Self::State) -> impl Receiving;
    /// The device, and the QP.
    fn name(&self) -> (&Device, Option<&ibv_qp>);

    /// Posts a list.
    ///
    /// # Safety
    /// `first` must start a valid list. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    unsafe fn post<const TUNED: bool>(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            if TUNED { self.receive_by_shape(first, refused) } else { self.receive_any(first, refused) }
        }
    }

    /// Takes the lock, which every function that it jumps to is given. It posts the commonest request itself.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn receive_by_shape(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: `post` was promised a valid list.
        unsafe {
            let Some(guard) = self.lock().lock_if_owner() else {
                rarely();
                return self.receive_any(first, refused);
            };
            let (state, held) = guard.keep();
            let count = self.receiving(state).published();
            if !first.next.is_null() {
                rarely();
                return match first.num_sge {
                    1 => self.receive_common::<1, false>(first, refused, held, count),
                    2 => self.receive_common::<2, false>(first, refused, held, count),
                    _ => self.receive_common::<ANY_COUNT, false>(first, refused, held, count),
                };
            }
            if first.num_sge != 1 {
                rarely();
                return match by_now(first.num_sge as usize) {
                    0 => self.receive_common::<0, true>(first, refused, held, count),
                    2 => self.receive_common::<2, true>(first, refused, held, count),
                    _ => self.receive_common::<ANY_COUNT, true>(first, refused, held, count),
                };
            }
            self.receive_shaped::<1, true>(first, refused, held, count)
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn receive_common<const SGES: i32, const ALONE: bool>(
        &self,
        wr: &ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
        held: Held,
        count: u32,
    ) -> i32 {
        align_function();
        // SAFETY: the caller keeps the lock, and was promised a valid list.
        unsafe { self.receive_shaped::<SGES, ALONE>(wr, refused, held, count) }
    }

    /// For requests that have so many `SGES`, and `count` others before the first. It makes no call unless it hands over,
    /// so it saves few registers.
    #[inline(always)]
    unsafe fn receive_shaped<const SGES: i32, const ALONE: bool>(
        &self,
        mut wr: &ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
        held: Held,
        mut count: u32,
    ) -> i32 {
        // SAFETY: the callers keep the lock, and were promised a valid list.
        unsafe {
            let (mut queue, refused) = (self.receiving(self.lock().kept()), Aside::new(refused));
            let (posting, most_sges) =
                (if ALONE { Posting::Alone } else { Posting::InList }, queue.most_sges());
            let mut write = queue.pen(false);
            while let Some(scatter) = scatter(wr, SGES, posting, most_sges)
                && write(count, scatter).is_ok()
            {
                count = count.wrapping_add(1);
                let Some(next) = wr.next.as_ref().filter(|_| !ALONE) else {
                    drop(write);
                    return queue.publish(count, self.lock().unlocker(held)).0;
                };
                wr = next;
                if SGES != ANY_COUNT && wr.num_sge != SGES {
                    rarely();
                    return self.receive_common::<ANY_COUNT, false>(wr, refused.take(), held, count);
                }
            }
            rarely();
            self.receive_rest(wr, refused.take(), held, count)
        }
    }

    #[inline(never)]
    unsafe fn receive_any(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        let (state, held) = self.lock().lock().keep();
        let count = self.receiving(state).published();
        // SAFETY: `post` was promised a valid list.
        unsafe { self.receive_rest(first, refused, held, count) }
    }

    /// Writes the requests from `wr` on, publishes the whole list, and unlocks.
    #[inline(never)]
    unsafe fn receive_rest(
        &self,
        wr: &ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
        held: Held,
        mut count: u32,
    ) -> i32 {
        // SAFETY: both callers keep the lock.
        let mut state = unsafe { self.lock().resume(held) };
        let (mut queue, mut next, mut errno) = (self.receiving(&mut state), Some(wr), 0);
        while let Some(wr) = next {
            // SAFETY: `post` was promised a valid list.
            let pieces = unsafe { sges(wr.sg_list, wr.num_sge as usize, queue.most_sges()) };
            let scatter = pieces.map(|pieces| Scatter { id: &wr.wr_id, pieces, shape: Shape::Any });
            match scatter.and_then(|scatter| queue.pen(true)(count, scatter)) {
                // SAFETY: as above.
                Ok(()) => (count, next) = (count.wrapping_add(1), unsafe { wr.next.as_ref() }),
                Err(refusal) => {
                    note_refused(wr, refused);
                    errno = match refusal {
                        Refusal::TooManySges if queue.is_extended() => libc::EINVAL,
                        _ => Self::Nic::errno(refusal, Api::PostReceive),
                    };
                    let (device, qp) = self.name();
                    explain::post::receive(device, qp, wr, queue.most_sges(), refusal);
                    break;
                }
            }
        }
        if count != queue.published() {
            queue.publish(count, || ());
        }
        errno
    }
}

impl<N: Nic> Receiving for (&mut Receiver<N>, &Origin<N>) {
    #[inline(always)]
    fn most_sges(&self) -> u32 {
        self.0.most_sges
    }

    fn is_extended(&self) -> bool {
        self.0.extended
    }

    #[inline(always)]
    fn published(&self) -> u32 {
        self.0.window.head
    }

    #[inline(always)]
    fn pen(&mut self, _: bool) -> impl Pen {
        let (Receiver { window, ledger, queue, .. }, origin) = self;
        let (entries, mut limit, mut pen) = (*ledger, window.limit(), queue.pen());
        #[inline(always)]
        move |ordinal: u32, scatter: Scatter<'_>| {
            if ordinal == limit {
                std::hint::cold_path();
                window.admit(ordinal, |published| queue.retired(origin, published))?;
                limit = window.limit();
            }
            scatter.nearest(&entries, ledger).at(ordinal).set_id(*scatter.id);
            if scatter.is_in_run() { pen(ordinal, scatter) } else { queue.write(ordinal, scatter) }
        }
    }

    #[inline(always)]
    fn publish(self, count: u32, unlock: impl FnOnce()) -> Rung {
        self.0.window.head = count;
        self.0.queue.ring(count, self.1, unlock)
    }
}

/// A QP that has queues.
#[repr(transparent)]
struct WithQueues<N: Nic>(Qp<N>);

impl<N: Nic> WithQueues<N> {
    #[inline(always)]
    fn of(qp: &Qp<N>) -> Option<&Self> {
        // SAFETY: the two types are the same memory.
        (qp.kind() != IBV_QPT_XRC_RECV).then(|| unsafe { &*std::ptr::from_ref(qp).cast() })
    }

    #[inline(always)]
    fn queues(&self) -> &Queues<N> {
        // SAFETY: whoever made it has checked.
        unsafe { self.0.queues.as_ref().unwrap_unchecked() }
    }
}

impl<N: Nic> Target for WithQueues<N> {
    type Nic = N;
    type State = Receiver<N>;

    #[inline(always)]
    fn lock(&self) -> &QueueLock<Receiver<N>> {
        &self.queues().receiver
    }

    #[inline(always)]
    fn receiving<'a>(&'a self, state: &'a mut Receiver<N>) -> impl Receiving {
        (state, &self.queues().origin)
    }

    fn name(&self) -> (&Device, Option<&ibv_qp>) {
        // SAFETY: the fields that an explanation reads do not change.
        (self.0.context.device, Some(unsafe { &(*self.0.public.get()).qp_base }))
    }
}

impl<N: Nic> Receiving for (&mut N::SharedQueue, &Srq<N>) {
    #[inline(always)]
    fn most_sges(&self) -> u32 {
        self.1.most_sges
    }

    #[inline(always)]
    fn published(&self) -> u32 {
        self.0.published()
    }

    #[inline(always)]
    fn pen(&mut self, search: bool) -> impl Pen {
        self.0.pen(&self.1.shared.slots, search)
    }

    #[inline(always)]
    fn publish(self, count: u32, unlock: impl FnOnce()) -> Rung {
        self.0.ring(count);
        unlock();
        Rung(0)
    }
}

impl<N: Nic> Target for Srq<N> {
    type Nic = N;
    type State = N::SharedQueue;

    #[inline(always)]
    fn lock(&self) -> &QueueLock<N::SharedQueue> {
        &self.shared.queue
    }

    #[inline(always)]
    fn receiving<'a>(&'a self, state: &'a mut N::SharedQueue) -> impl Receiving {
        (state, self)
    }

    fn name(&self) -> (&Device, Option<&ibv_qp>) {
        (self.context.device, None)
    }
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_recv`, which returns an errno. A failure leaves the request that it is about in `refused`;
    /// those before it are posted.
    ///
    /// # Safety
    /// `first` must be null or start a valid list. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn post_receive<const TUNED: bool>(
        &self,
        first: *mut ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
    ) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(first) = first.as_ref() else { return 0 };
            match WithQueues::of(self) {
                Some(qp) => qp.post::<TUNED>(first, refused),
                None => self.receive_without_queues(first, refused),
            }
        }
    }

    /// For an XRC receive QP, which has queues of no size unless it was only opened.
    #[cold]
    #[inline(never)]
    unsafe fn receive_without_queues(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: the two types are the same memory, and `post_receive` was promised a valid list.
        unsafe {
            match self.queues {
                Some(_) => (*std::ptr::from_ref(self).cast::<WithQueues<N>>()).receive_any(first, refused),
                None => self.no_queues(first, refused),
            }
        }
    }
}

impl<N: Nic> Srq<N> {
    /// `ibv_post_srq_recv`, with the rules of [`Qp::post_receive`].
    ///
    /// # Safety
    /// `first` must be null or start a valid list. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn post_receive<const TUNED: bool>(
        &self,
        first: *mut ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
    ) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { first.as_ref().map_or(0, |first| self.post::<TUNED>(first, refused)) }
    }
}
