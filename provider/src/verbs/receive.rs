//! `ibv_post_recv` and `ibv_post_srq_recv`.

use ferroce_verbs_abi::{ibv_qp, ibv_qp_cap, ibv_recv_wr, ibv_sge};

use super::post_send::{Refused, note_refused};
use super::send::sges;
use super::{Qp, Queues, Srq};
use crate::device::Device;
use crate::heap::SlotsView;
use crate::hw::{Held, QueueLock};
use crate::nic::{Nic, ReceiveQueue, SharedQueue};
use crate::queue::{Api, Entry, Origin, Refusal, Window};
use crate::{Error, Result, explain};

/// The state behind a QP's receive lock.
pub(crate) struct Receiver<N: Nic> {
    pub window: Window,
    /// How many requests are written. Between calls, that is how many are published.
    written: u32,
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
            written: 0,
            most_sges: sizes.max_recv_sge,
            ledger,
            queue,
        }
    }

    pub(super) fn reset(&mut self) {
        self.queue.reset();
        self.window.reset();
        self.written = 0;
    }
}

/// A queue that takes receives, with its lock held.
trait Receiving {
    fn most_sges(&self) -> u32;
    fn is_extended(&self) -> bool {
        false
    }
    fn write(&mut self, wr: &ibv_recv_wr, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal>;
    /// Publishes what was written, which is something.
    fn publish(&mut self) -> Result<()>;

    /// # Safety
    /// `wr` must be valid, and have `count` SGEs.
    #[inline(always)]
    unsafe fn write_request(&mut self, wr: &ibv_recv_wr, count: i32) -> std::result::Result<(), Refusal> {
        // SAFETY: the caller's promise.
        self.write(wr, unsafe { sges(wr.sg_list, count as usize, self.most_sges()) }?)
    }

    /// Writes the requests from `wr` on, or as far as they have `one_sge`. Returns the first that it does not take.
    ///
    /// # Safety
    /// `wr` must start a valid list.
    #[inline(always)]
    unsafe fn write_list<'a>(
        &mut self,
        mut wr: &'a ibv_recv_wr,
        one_sge: bool,
    ) -> Option<(&'a ibv_recv_wr, Refusal)> {
        loop {
            if one_sge && wr.num_sge != 1 {
                return Some((wr, Refusal::TooManySges));
            }
            // SAFETY: the caller's promise.
            if let Err(refusal) = unsafe { self.write_request(wr, wr.num_sge) } {
                return Some((wr, refusal));
            }
            // SAFETY: the caller's promise.
            wr = unsafe { wr.next.as_ref() }?;
        }
    }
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
    /// `first` must start a valid list.
    #[inline(always)]
    unsafe fn post(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            match (first.num_sge, first.next.is_null()) {
                (1, true) => self.post_common::<true, true>(first, refused),
                (1, false) => self.post_common::<true, false>(first, refused),
                _ => self.post_common::<false, false>(first, refused),
            }
        }
    }

    /// Makes no call unless it hands over, so it saves few registers.
    #[inline(never)]
    unsafe fn post_common<const ONE_SGE: bool, const ALONE: bool>(
        &self,
        first: &ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
    ) -> i32 {
        // SAFETY: `post` was promised a valid list.
        unsafe {
            let Some(mut state) = self.lock().lock_if_owner() else {
                return self.post_without_bias(first, refused);
            };
            let mut queue = self.receiving(&mut state);
            let stop = if ALONE {
                queue.write_request(first, 1).err().map(|_| first)
            } else {
                queue.write_list(first, ONE_SGE).map(|(wr, _)| wr)
            };
            let Some(stop) = stop else { return Error::code(queue.publish()) };
            drop(queue);
            self.post_rest(stop, refused, first, state.keep().1)
        }
    }

    #[inline(never)]
    unsafe fn post_without_bias(&self, first: &ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: `post` was promised a valid list.
        unsafe { self.post_rest(first, refused, first, self.lock().lock().keep().1) }
    }

    /// Writes the requests from `next` on, publishes all from `first` on, and unlocks.
    #[inline(never)]
    unsafe fn post_rest(
        &self,
        next: &ibv_recv_wr,
        refused: Refused<'_, ibv_recv_wr>,
        first: &ibv_recv_wr,
        held: Held,
    ) -> i32 {
        // SAFETY: both callers keep the lock.
        let mut state = unsafe { self.lock().resume(held) };
        let mut queue = self.receiving(&mut state);
        // SAFETY: `post` was promised a valid list.
        let Some((wr, refusal)) = (unsafe { queue.write_list(next, false) }) else {
            return Error::code(queue.publish());
        };
        note_refused(wr, refused);
        let published = if std::ptr::eq(wr, first) { Ok(()) } else { queue.publish() };
        let errno = match refusal {
            Refusal::TooManySges if queue.is_extended() => libc::EINVAL,
            _ => Self::Nic::errno(refusal, Api::PostReceive),
        };
        let (device, qp) = self.name();
        explain::post::receive(device, qp, wr, queue.most_sges(), refusal);
        Error::code(published.and(Err(Error(errno))))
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
    fn write(&mut self, wr: &ibv_recv_wr, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal> {
        let (Receiver { window, ledger, queue, written, .. }, origin) = self;
        let ordinal = *written;
        window.admit(ordinal, |published| queue.retired(origin, published))?;
        ledger.at(ordinal).set_id(wr.wr_id);
        queue.write(ordinal, wr.wr_id, scatter)?;
        *written = ordinal.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) -> Result<()> {
        self.0.window.head = self.0.written;
        self.0.queue.ring(self.0.written, self.1)
    }
}

/// A QP that has queues.
#[repr(transparent)]
struct WithQueues<N: Nic>(Qp<N>);

impl<N: Nic> WithQueues<N> {
    #[inline(always)]
    fn of(qp: &Qp<N>) -> Option<&Self> {
        // SAFETY: the two types are the same memory.
        qp.queues.is_some().then(|| unsafe { &*std::ptr::from_ref(qp).cast() })
    }

    #[inline(always)]
    fn queues(&self) -> &Queues<N> {
        // SAFETY: `of` has checked.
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
    fn write(&mut self, wr: &ibv_recv_wr, scatter: &[ibv_sge]) -> std::result::Result<(), Refusal> {
        self.0.write(&self.1.shared.slots, wr.wr_id, scatter)
    }

    #[inline(always)]
    fn publish(&mut self) -> Result<()> {
        self.0.ring();
        Ok(())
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
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_receive(&self, first: *mut ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            match (first.as_ref(), WithQueues::of(self)) {
                (Some(first), Some(qp)) => qp.post(first, refused),
                (Some(first), None) => self.no_queues(first, refused),
                (None, _) => 0,
            }
        }
    }
}

impl<N: Nic> Srq<N> {
    /// `ibv_post_srq_recv`, with the rules of [`Qp::post_receive`].
    ///
    /// # Safety
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_receive(&self, first: *mut ibv_recv_wr, refused: Refused<'_, ibv_recv_wr>) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { first.as_ref().map_or(0, |first| self.post(first, refused)) }
    }
}
