//! Shared receive queues.

use crossbeam_utils::CachePadded;
use ferroce_verbs_abi::*;

use super::domain::Use;
use super::public::await_acknowledgements;
use super::{Context, Cq, Pd, Public, Xrcd};
use crate::explain::{self, Listed, Object, limits::Queue};
use crate::heap::{self, Place};
use crate::hw::QueueLock;
use crate::nic::{ModifySrq, NewSrq, Nic, SrqSpec};
use crate::queue::Shared;
use crate::uverbs::{CreateSrq, Kind};
use crate::{Result, refuse};

/// A shared receive queue.
#[repr(C)]
pub struct Srq<N: Nic> {
    public: Public<ibv_srq>,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    pub(super) most_sges: u32,
    xrc: Option<Xrc<N>>,
    pub(super) shared: Shared<N>,
    _parent: Option<Use<Pd<N>>>,
    _listed: Listed,
}

struct Xrc<N: Nic> {
    cq: &'static Cq<N>,
    number: u32,
}

impl<N: Nic> Srq<N> {
    /// `ibv_create_srq` and `ibv_create_srq_ex`. `sizes` become those that were granted.
    pub fn create(
        pd: &'static Pd<N>,
        srq_context: *mut std::ffi::c_void,
        sizes: &mut ibv_srq_attr,
        xrc: Option<(&Xrcd<N>, &'static Cq<N>)>,
    ) -> Result<&'static Self> {
        let (context, place) = (pd.context(), Place::new()?.in_context(0, pd.context().as_ptr()));
        let command = CreateSrq {
            kernel: &context.device.kernel,
            user_handle: place.address(),
            pd: pd.handle(),
            xrc: xrc.map(|(domain, cq)| (domain.handle, cq.handle())),
            events: context.events(),
        };
        let new: NewSrq<N> = context
            .nic
            .create_srq(SrqSpec { command, sizes: *sizes, memory: pd.memory() })
            .map_err(|error| explain::limits::refused(context.device, Queue::Srq(*sizes), error))?;

        let NewSrq { created, key, slots, queue, srq } = new;
        let handle = created.object.handle();
        let public =
            ibv_srq { context: context.as_ptr(), srq_context, pd: pd.as_ptr(), handle, ..Default::default() };
        let this = place.fill(Self {
            public: Public::new(public),
            context,
            most_sges: created.sizes.max_sge,
            xrc: xrc.map(|(_, cq)| Xrc { cq, number: created.number }),
            shared: Shared { key, slots, nic: srq, queue: CachePadded::new(QueueLock::new(queue)) },
            _parent: pd.hold(),
            _listed: context.device.census.add(Object::Srq {
                handle,
                pd: pd.handle(),
                cq: xrc.map(|(_, cq)| cq.handle()),
            }),
        });
        if let Some(Err(error)) = xrc.map(|(_, cq)| cq.attach_xrc(&this.shared)) {
            drop(created.object);
            // SAFETY: nothing has learnt of the SRQ.
            unsafe { heap::free(this) };
            return Err(error);
        }
        created.object.keep();
        *sizes = created.sizes;
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_srq {
        self.public.get()
    }

    pub(super) fn handle(&self) -> u32 {
        self.public.handle()
    }

    /// The context that the program's structure names, which gets the kernel commands.
    fn named_context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
    }

    /// `ibv_get_srq_num`.
    pub fn number(&self) -> Result<u32> {
        let basic = || refuse!(self.context.device, libc::EOPNOTSUPP, "only an XRC SRQ has a number.");
        self.xrc.as_ref().map(|xrc| xrc.number).ok_or_else(basic)
    }

    /// `ibv_modify_srq`.
    pub fn modify(&self, change: &ibv_srq_attr, mask: u32) -> Result<()> {
        let (kernel, handle) = (&self.named_context().device.kernel, self.handle());
        self.named_context().nic.modify_srq(ModifySrq { kernel, handle, shared: &self.shared, change, mask })
    }

    /// `ibv_query_srq`.
    pub fn query(&self) -> Result<ibv_srq_attr> {
        let sizes = self.named_context().device.kernel.query_srq(self.handle())?;
        // The kernel counts an SGE that the back end keeps for itself.
        Ok(ibv_srq_attr { max_sge: sizes.max_sge.min(self.most_sges), ..sizes })
    }

    /// `ibv_destroy_srq`.
    pub fn destroy(&self) -> Result<()> {
        let device = self.named_context().device;
        let in_use = |error| explain::in_use(device, Kind::SRQ, self.handle(), error);
        let given = device.kernel.destroy_queue(Kind::SRQ, self.handle()).map_err(in_use)?;
        if let Some(Xrc { cq, .. }) = self.xrc {
            cq.detach_xrc(&self.shared);
        }
        if let (Some(given), srq) = (given, self.public.get()) {
            // SAFETY: these are the fields of a live SRQ.
            unsafe {
                await_acknowledgements(
                    &raw mut (*srq).mutex,
                    &raw mut (*srq).cond,
                    &raw const (*srq).events_completed,
                    given,
                );
            }
        }
        Ok(())
    }
}
