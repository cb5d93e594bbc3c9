//! The life of a completion queue, and which queues complete on it.

use std::mem::offset_of;
use std::ptr;

use ferroce_kernel_abi::uverbs::{
    IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN, IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION,
};
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::domain::Use;
use super::failure::Storm;
use super::{Context, Pd, Qp, Srq};
use crate::ffi::Public;
use crate::hw::QueueLock;
use crate::hw::heap::Place;
use crate::nic::{CompletionQueue, CqSpec, Cqe, Direction, NewCq, Nic, Notifier, Polled, ResizeCq};
use crate::queue::QueueTable;
use crate::report::WantedQueue;
use crate::uverbs::{CreateCq, Kind};
use crate::{Result, explain, refuse};

pub(super) const TIMESTAMPS: u32 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// A completion queue. It starts on a cache line, and the first two lines have all that a poll needs.
#[repr(C)]
pub struct Cq<N: Nic> {
    pub(super) lock: QueueLock<Poller<N>>,
    nic: N::Cq,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    parent: Option<Use<Pd<N>>>,
    pub(super) storm: Storm,
    /// What C has a pointer to. It is last, so that an [`ExtendedCq`](super::ExtendedCq) can go on behind it.
    pub public: Public<ibv_cq>,
}

/// The state behind a CQ's lock.
#[repr(C)]
pub(super) struct Poller<N: Nic> {
    /// The consumer index: how many CQEs have been taken.
    pub index: u32,
    /// The QPs that complete here, by number.
    pub qps: QueueTable<Qp<N>>,
    pub queue: N::CompletionQueue,
    /// The XRC SRQs that do, by what their CQEs know them by.
    pub xrc_srqs: QueueTable<Srq<N>>,
}

impl<N: Nic> Cq<N> {
    /// `ibv_create_cq`. `channel` is the file of the completion channel.
    pub fn create(
        context: &'static Context<N>,
        entries: u32,
        channel: Option<i32>,
        vector: u32,
    ) -> Result<&'static Self> {
        let wanted = ibv_cq_init_attr_ex { cqe: entries, comp_vector: vector, ..Default::default() };
        Self::with_trailer(context, &wanted, channel, None, 0)
    }

    /// Makes a CQ that is followed by `trailer` zero bytes.
    pub(super) fn with_trailer(
        context: &'static Context<N>,
        wanted: &ibv_cq_init_attr_ex,
        channel: Option<i32>,
        parent: Option<&'static Pd<N>>,
        trailer: u16,
    ) -> Result<&'static Self> {
        let masks = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
        context.only_known(EINVAL, "ibv_cq_init_attr_ex.comp_mask", wanted.comp_mask, masks)?;
        let flags = if wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { wanted.flags } else { 0 };
        let known = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
        context.only_known(EINVAL, "ibv_cq_init_attr_ex.flags", flags, known)?;
        context.only_known(
            EOPNOTSUPP,
            "ibv_cq_init_attr_ex.wc_flags",
            wanted.wc_flags,
            N::COMPLETION_FIELDS,
        )?;
        if wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 && !parent.is_some_and(Pd::is_parent) {
            return Err(refuse!(
                context.device,
                EINVAL,
                "a CQ's parent_domain must come from ibv_alloc_parent_domain."
            ));
        }
        let entries = Self::check_size(context, wanted.cqe as i32)?;

        let place = Place::with_trailer(trailer)?.in_context(offset_of!(Self, public), context.as_ptr());
        let fields = wanted.wc_flags as u32;
        let bit = |wanted: u32, flag: u32| if wanted != 0 { flag } else { 0 };
        let command = CreateCq {
            kernel: &context.device.kernel,
            user_handle: place.address() + offset_of!(Self, public) as u64,
            channel,
            vector: wanted.comp_vector,
            events: context.events(),
            flags: bit(fields & TIMESTAMPS, IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION)
                | bit(flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN),
        };
        let memory = parent.map_or(context.device.memory(), Pd::memory);
        let NewCq { object, entries, cq, queue } =
            context.nic.create_cq(CqSpec { command, entries, fields, memory }).map_err(|error| {
                context.queue_refused(WantedQueue::Cq { entries, vector: wanted.comp_vector }, error)
            })?;
        explain::trace::cq(context.device, entries);

        let poller = Poller { index: 0, qps: QueueTable::default(), queue, xrc_srqs: QueueTable::default() };
        let public = ibv_cq {
            context: context.as_ptr(),
            handle: object.keep(),
            cqe: entries as i32,
            ..Default::default()
        };
        let (lock, public) = (QueueLock::new(poller), Public::new(public));
        Ok(place.fill(Self {
            lock,
            nic: cq,
            context,
            parent: parent.and_then(Pd::hold),
            storm: Storm::default(),
            public,
        }))
    }

    pub(super) fn handle(&self) -> u32 {
        self.public.handle()
    }

    fn check_size(context: &Context<N>, entries: i32) -> Result<u32> {
        match entries {
            1.. => Ok(entries as u32),
            _ => Err(refuse!(context.device, EINVAL, "a CQ needs at least one entry, not {entries}.")),
        }
    }

    /// `ibv_resize_cq`. Completions that are waiting stay.
    pub fn resize(&self, entries: i32) -> Result<()> {
        let (context, entries) = (self.context, Self::check_size(self.context, entries)?);
        let memory = self.parent.as_ref().map_or(context.device.memory(), |parent| parent.0.memory());
        let outcome = self.lock.with_state(|Poller { queue, index: consumer_index, .. }| {
            let resize = ResizeCq { handle: self.handle(), queue, consumer_index, entries, memory };
            self.named_context().nic.resize_cq(resize).map(|room| self.public.set_entries(room as i32))
        });
        let outcome = context.if_supported("resizing of CQs", outcome);
        outcome.map_err(|error| context.queue_refused(WantedQueue::ResizedCq(entries), error))
    }

    /// `ibv_modify_cq`.
    pub fn modify(&self, change: &ibv_modify_cq_attr) -> Result<()> {
        self.context.only_known(
            EINVAL,
            "ibv_modify_cq_attr.attr_mask",
            change.attr_mask,
            IBV_CQ_ATTR_MODERATE,
        )?;
        self.context.if_supported(
            "CQ moderation",
            self.named_context().device.kernel.modify_cq(self.handle(), change),
        )
    }

    /// `ibv_req_notify_cq`.
    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.nic.arm(solicited_only)
    }

    /// Called by `ibv_get_cq_event`.
    pub fn event(&self) {
        self.nic.event();
    }

    /// Converts a completion's timestamp to nanoseconds of the wall clock.
    pub fn wall_clock(&self, timestamp: u64) -> u64 {
        self.nic.wall_clock(timestamp)
    }

    /// `ibv_destroy_cq`.
    pub fn destroy(&self) -> Result<()> {
        let (context, handle) = (self.named_context(), self.handle());
        let given = context.device.kernel.destroy_cq(handle);
        if let Some(given) = given.map_err(|error| context.destroy_refused(Kind::CQ, handle, error))? {
            self.public.await_completion_events(given.comp_events_reported);
            self.public.await_async_events(given.async_events_reported);
        }
        Ok(())
    }

    /// Lets a QP complete here.
    pub(super) fn attach(&self, qp: &'static Qp<N>) -> Result<()> {
        self.lock.with_state(|poller| {
            // The kernel may reuse a number before the thread that destroyed its QP gets to `detach`.
            if let Some(former) = poller.qps.get(qp.base.qp_num()) {
                poller.clean(former);
            }
            poller.qps.insert(qp.base.qp_num(), qp)
        })
    }

    /// Removes the completions of a QP that was reset.
    pub(super) fn clean(&self, qp: &Qp<N>) {
        self.lock.with_state(|poller| poller.clean(qp));
    }

    /// Forgets a QP that was destroyed, and its completions.
    pub(super) fn detach(&self, qp: &Qp<N>) {
        self.lock.with_state(|poller| {
            if poller.qps.get(qp.base.qp_num()).is_some_and(|known| ptr::eq(known, qp)) {
                poller.clean(qp);
                poller.qps.remove(qp.base.qp_num());
            }
        });
    }

    /// Lets an XRC SRQ complete here.
    pub(super) fn attach_xrc(&self, key: u32, srq: &'static Srq<N>) -> Result<()> {
        self.lock.with_state(|poller| {
            if poller.xrc_srqs.get(key).is_some() {
                poller.clean_xrc(key);
            }
            poller.xrc_srqs.insert(key, srq)
        })
    }

    /// Forgets an XRC SRQ that was destroyed, and its completions.
    pub(super) fn detach_xrc(&self, key: u32, srq: &Srq<N>) {
        self.lock.with_state(|poller| {
            if poller.xrc_srqs.get(key).is_some_and(|known| ptr::eq(known, srq)) {
                poller.clean_xrc(key);
                poller.xrc_srqs.remove(key);
            }
        });
    }
}

/// A CQE of back end `N`.
pub(super) type CqeOf<'a, N> = <<N as Nic>::CompletionQueue as CompletionQueue<N>>::Cqe<'a>;

impl<N: Nic> Poller<N> {
    /// Gives the CQEs that have been taken back to the NIC.
    #[inline(always)]
    pub fn release(&self) {
        self.queue.release(self.index);
    }

    /// Removes the waiting CQEs that `unwanted` picks.
    fn remove(&mut self, unwanted: &dyn Fn(&Self, CqeOf<'_, N>) -> bool) {
        let mut picks =
            |index| matches!(self.queue.get(index), Some(Polled::Cqe(cqe)) if unwanted(self, cqe));
        let removed = self.queue.remove(self.index, &mut picks);
        if removed != 0 {
            self.index = self.index.wrapping_add(removed);
            self.release();
        }
    }

    fn clean(&mut self, qp: &Qp<N>) {
        self.remove(&|_, cqe| {
            let (is_unwanted, slot) = (cqe.qpn() == qp.base.qp_num(), cqe.wqe_index(Direction::Receive));
            if let (true, Some(Direction::Receive), Some(srq)) = (is_unwanted, cqe.direction(), qp.srq) {
                srq.wrids.find(slot).inspect(|_| srq.wrids.free(slot));
            }
            is_unwanted
        });
    }

    fn clean_xrc(&mut self, key: u32) {
        self.remove(&|poller, cqe| {
            poller.qps.get(cqe.qpn()).is_none()
                && cqe.direction() == Some(Direction::Receive)
                && cqe.xrc_srq() == key
        });
    }
}
