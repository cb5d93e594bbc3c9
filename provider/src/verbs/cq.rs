//! The life of a completion queue, and which queues complete on it.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferroce_kernel_abi::uverbs::{
    IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN, IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION,
};
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::domain::Use;
use super::public::await_acknowledgements;
use super::{Context, Pd, Public};
use crate::explain::{self, limits::Queue};
use crate::heap::{self, Place};
use crate::hw::{Held, QueueLock, this_thread};
use crate::nic::{CompletionQueue, CqSpec, NewCq, Nic, Notifier, ResizeCq};
use crate::queue::{Origin, Shared, Sources, Table};
use crate::uverbs::{CreateCq, Kind};
use crate::{Result, refuse};

const TIMESTAMPS: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// A completion queue, as C has it. Our [`State`] lies in front of it, so that an extended CQ can go on behind it
/// and a plain one need not.
#[repr(transparent)]
pub struct Cq<N: Nic>(Public<ibv_cq>, PhantomData<State<N>>);

/// What we keep of a CQ. It starts on a cache line, and the first two lines have all that a plain poll needs.
#[repr(C)]
pub struct State<N: Nic> {
    pub(super) polling: Polling<N>,
    pub(super) nic: N::Cq,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    parent: Option<Use<Pd<N>>>,
}

/// The allocation of a plain CQ.
#[repr(C)]
struct Plain<N: Nic> {
    state: State<N>,
    cq: Cq<N>,
}

/// What an extended CQ has in place of its `ibv_cq`.
#[repr(C)]
struct Extended {
    public: ibv_cq_ex,
    session: Session,
}

/// What lasts from `ibv_start_poll` to `ibv_end_poll`. It is behind the CQ's lock.
#[repr(C)]
pub(super) struct Session {
    /// The completion that the `ibv_wc_read_*` calls are about.
    pub current: ibv_wc,
    /// The program has asked for timestamps.
    pub is_stamped: bool,
    pub timestamp: u64,
    pub held: Held,
}

impl<N: Nic> Deref for Cq<N> {
    type Target = State<N>;

    #[inline(always)]
    fn deref(&self) -> &State<N> {
        // SAFETY: every CQ is part of a `Plain`.
        unsafe { &(*self.whole()).state }
    }
}

#[repr(C)]
pub(super) struct Polling<N: Nic> {
    /// The thread that is between `ibv_start_poll` and `ibv_end_poll`, or zero.
    pub thread: AtomicUsize,
    pub poller: QueueLock<Poller<N>>,
}

/// The state behind a CQ's lock.
#[repr(C)]
pub(super) struct Poller<N: Nic> {
    pub sources: Sources<N>,
    pub queue: N::CompletionQueue,
}

impl<N: Nic> Cq<N> {
    const OFFSET: usize = offset_of!(Plain<N>, cq);

    /// Its `ibv_cq_ex`, to which the boundary adds the functions. A plain CQ has only the `ibv_cq` of that.
    #[inline(always)]
    pub fn public(&self) -> *mut ibv_cq_ex {
        // The reference covers the `ibv_cq` alone. `create` has exposed the whole allocation.
        ptr::with_exposed_provenance_mut(self.0.get().addr())
    }

    #[inline(always)]
    fn whole(&self) -> *const Plain<N> {
        self.public().wrapping_byte_sub(Self::OFFSET).cast()
    }

    /// # Safety
    /// The CQ must be extended. This thread must hold its lock, and have no other reference to the session.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn session(&self) -> &mut Session {
        // SAFETY: the caller's promise.
        unsafe { &mut (*self.public().cast::<Extended>()).session }
    }

    /// Frees a CQ that has been destroyed.
    ///
    /// # Safety
    /// Nothing may use it again.
    pub unsafe fn free(this: *const Self) {
        // SAFETY: the caller's promise.
        unsafe { heap::free((*this).whole()) }
    }

    /// `ibv_create_cq`, or if `extended` `ibv_create_cq_ex`. `channel` is the file of the completion channel.
    pub fn create(
        context: &'static Context<N>,
        wanted: &ibv_cq_init_attr_ex,
        channel: Option<i32>,
        parent: Option<&'static Pd<N>>,
        extended: bool,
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

        let behind = if extended { size_of::<Extended>() - size_of::<ibv_cq>() } else { 0 };
        let place = Place::on_line(behind)?.in_context(Self::OFFSET, context.as_ptr());
        let fields = wanted.wc_flags as u32;
        let bit = |wanted: u32, flag: u32| if wanted != 0 { flag } else { 0 };
        let command = CreateCq {
            kernel: &context.device.kernel,
            user_handle: place.address() + Self::OFFSET as u64,
            channel,
            vector: wanted.comp_vector,
            events: context.events(),
            flags: bit(fields & TIMESTAMPS, IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION)
                | bit(flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN),
        };
        let sources = Sources { qps: Table::default(), xrc_srqs: Table::default() };
        let memory = parent.map_or(context.device.memory(), Pd::memory);
        let NewCq { object, entries, cq, queue } =
            context.nic.create_cq(CqSpec { command, entries, fields, memory }).map_err(|error| {
                let queue = Queue::Cq { entries, vector: wanted.comp_vector };
                explain::limits::refused(context.device, queue, error)
            })?;
        explain::trace::cq(context.device, entries);

        let handle = object.keep();
        let polling =
            Polling { thread: AtomicUsize::new(0), poller: QueueLock::new(Poller { sources, queue }) };
        let state = State { polling, nic: cq, context, parent: parent.and_then(Pd::hold) };
        let public = ibv_cq { context: context.as_ptr(), handle, cqe: entries as i32, ..Default::default() };
        let this = &place.fill(Plain { state, cq: Self(Public::new(public), PhantomData) }).cq;
        // SAFETY: the place has these bytes, and all of them are integers, flags or optional functions.
        unsafe { this.public().byte_add(size_of::<ibv_cq>()).cast::<u8>().write_bytes(0, behind) };
        if extended {
            // SAFETY: it has a session, and no thread knows of it yet.
            unsafe { this.session() }.is_stamped = fields & TIMESTAMPS != 0;
        }
        Ok(this)
    }

    pub(super) fn handle(&self) -> u32 {
        self.0.handle()
    }

    /// The context that the program's structure names, which gets the kernel commands.
    fn named_context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.0.context() }
    }

    fn check_size(context: &Context<N>, entries: i32) -> Result<u32> {
        match entries {
            1.. => Ok(entries as u32),
            _ => Err(refuse!(context.device, EINVAL, "a CQ needs at least one entry, not {entries}.")),
        }
    }

    /// Runs `work` under the CQ's lock, which this thread may hold already from `ibv_start_poll`.
    fn with_poller<T>(&self, work: impl FnOnce(&mut Poller<N>) -> T) -> T {
        // Relaxed: only this thread can have stored its own name.
        let mut guard =
            (self.polling.thread.load(Relaxed) != this_thread()).then(|| self.polling.poller.lock());
        // SAFETY: without a guard this thread keeps the lock, and is in no other call on this CQ.
        work(guard.as_deref_mut().unwrap_or_else(|| unsafe { self.polling.poller.kept() }))
    }

    /// `ibv_resize_cq`. Completions that are waiting stay.
    pub fn resize(&self, entries: i32) -> Result<()> {
        let entries = Self::check_size(self.context, entries)?;
        self.with_poller(|Poller { queue, .. }| {
            let memory =
                self.parent.as_ref().map_or(self.context.device.memory(), |parent| parent.0.memory());
            let resize = ResizeCq { handle: self.handle(), cq: &self.nic, queue, entries, memory };
            let entries = self
                .context
                .if_supported("resizing of CQs", self.named_context().nic.resize_cq(resize))
                .map_err(|error| {
                    explain::limits::refused(self.context.device, Queue::Resized(entries), error)
                })?;
            // SAFETY: the field is the provider's to set, and the lock keeps two resizes apart.
            unsafe { (*self.0.get()).cqe = entries as i32 };
            Ok(())
        })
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

    /// `ibv_destroy_cq`.
    pub fn destroy(&self) -> Result<()> {
        let device = self.named_context().device;
        let in_use = |error| explain::in_use(device, Kind::CQ, self.handle(), error);
        if let Some(given) = device.kernel.destroy_cq(self.handle()).map_err(in_use)? {
            let cq = self.0.get();
            // SAFETY: these are the fields of a live CQ.
            unsafe {
                let (mutex, cond) = (&raw mut (*cq).mutex, &raw mut (*cq).cond);
                await_acknowledgements(
                    mutex,
                    cond,
                    &raw const (*cq).comp_events_completed,
                    given.comp_events_reported,
                );
                await_acknowledgements(
                    mutex,
                    cond,
                    &raw const (*cq).async_events_completed,
                    given.async_events_reported,
                );
            }
        }
        Ok(())
    }

    /// Lets a QP complete here.
    pub(super) fn attach(&self, origin: &'static Origin<N>) -> Result<()> {
        self.with_poller(|poller| {
            // The kernel may reuse a number before the thread that destroyed its QP gets to `detach`.
            if let Some(former) = poller.sources.qps.get(origin.number) {
                poller.clean(former);
            }
            poller.sources.qps.insert(origin)
        })
    }

    /// Removes the completions of a QP that was reset.
    pub(super) fn clean(&self, origin: &Origin<N>) {
        self.with_poller(|poller| poller.clean(origin));
    }

    /// Forgets a QP that was destroyed, and its completions.
    pub(super) fn detach(&self, origin: &Origin<N>) {
        self.with_poller(|poller| {
            if poller.sources.qps.get(origin.number).is_some_and(|known| ptr::eq(known, origin)) {
                poller.clean(origin);
                poller.sources.qps.remove(origin.number);
            }
        });
    }

    /// Lets an XRC SRQ complete here.
    pub(super) fn attach_xrc(&self, srq: &'static Shared<N>) -> Result<()> {
        let key = srq.key;
        self.with_poller(|poller| {
            if poller.sources.xrc_srqs.get(key).is_some() {
                poller.clean_xrc(key);
            }
            poller.sources.xrc_srqs.insert(srq)
        })
    }

    /// Forgets an XRC SRQ that was destroyed, and its completions.
    pub(super) fn detach_xrc(&self, srq: &Shared<N>) {
        let key = srq.key;
        self.with_poller(|poller| {
            if poller.sources.xrc_srqs.get(key).is_some_and(|known| ptr::eq(known, srq)) {
                poller.clean_xrc(key);
                poller.sources.xrc_srqs.remove(key);
            }
        });
    }
}

impl<N: Nic> Poller<N> {
    #[inline(never)]
    fn clean(&mut self, origin: &Origin<N>) {
        self.queue.clean(|owner| {
            let unwanted = owner.qp == origin.number;
            if let (true, Some(srq), Some((slot, _))) = (unwanted, origin.shared, owner.receive) {
                srq.slots.release(slot);
            }
            unwanted
        });
    }

    #[inline(never)]
    fn clean_xrc(&mut self, key: u32) {
        let qps = &self.sources.qps;
        self.queue
            .clean(|owner| qps.get(owner.qp).is_none() && owner.receive.is_some_and(|(_, srq)| srq == key));
    }
}
