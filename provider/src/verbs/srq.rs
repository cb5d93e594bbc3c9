//! Shared receive queues.

use crossbeam_utils::CachePadded;
use ferroce_verbs_abi::*;

use super::domain::Use;
use super::{Context, Cq, Pd, Xrcd};
use crate::device::{Object, Registration};
use crate::ffi::{Load, Public, Sge};
use crate::hw::QueueLock;
use crate::hw::heap::Place;
use crate::nic::{ModifySrq, NewSrq, Nic, ReceiveWqes, SharedReceiveQueue, SrqPoster, SrqSpec};
use crate::queue::SrqWrids;
use crate::report::WantedQueue;
use crate::uverbs::{CreateSrq, Kind};
use crate::{Result, refuse};

/// No SRQ that can meet a page fault takes more.
const MOST_SGES: usize = 64;

/// A shared receive queue.
#[repr(C)]
pub struct Srq<N: Nic> {
    pub(super) public: Public<ibv_srq>,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    pub(super) max_sge: u32,
    pub(super) pd: u32,
    pub(super) wrids: SrqWrids,
    pub(super) wqes: N::ReceiveWqes,
    xrc: Option<Xrc<N>>,
    _parent: Option<Use<Pd<N>>>,
    _registration: Registration,
    pub(super) poster: CachePadded<QueueLock<SrqPoster<N>>>,
}

struct Xrc<N: Nic> {
    cq: &'static Cq<N>,
    /// What senders name it by, and what its CQEs do.
    number: u32,
    key: u32,
}

impl<N: Nic> Srq<N> {
    /// `ibv_create_srq` and `ibv_create_srq_ex`. `sizes` become those that were granted.
    /// [`Self::attach`] must follow.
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
        let NewSrq { created, key, wrids, wqes, encoder } = context
            .nic
            .create_srq(SrqSpec { command, sizes: *sizes, memory: pd.memory() })
            .map_err(|error| context.queue_refused(WantedQueue::Srq(*sizes), error))?;
        *sizes = created.sizes;

        let handle = created.object.keep();
        let public =
            ibv_srq { context: context.as_ptr(), srq_context, pd: pd.as_ptr(), handle, ..Default::default() };
        let object = Object::Srq { pd: pd.handle(), cq: xrc.map(|(_, cq)| cq.handle()) };
        Ok(place.fill(Self {
            public: Public::new(public),
            context,
            max_sge: sizes.max_sge,
            pd: pd.handle(),
            wrids,
            wqes,
            xrc: xrc.map(|(_, cq)| Xrc { cq, number: created.number, key }),
            _parent: pd.hold(),
            _registration: context.device.registry.add(object),
            poster: CachePadded::new(QueueLock::new(SrqPoster { head: 0, encoder })),
        }))
    }

    /// Lets a new XRC SRQ complete on its CQ. If that fails, the SRQ is destroyed, and left for the boundary to free.
    pub fn attach(&'static self) -> Result<()> {
        self.xrc.as_ref().map_or(Ok(()), |xrc| xrc.cq.attach_xrc(xrc.key, self)).inspect_err(|_| {
            let _ = self.context.device.kernel.destroy_queue(Kind::SRQ, self.handle());
        })
    }

    pub(super) fn handle(&self) -> u32 {
        self.public.handle()
    }

    /// Posts the request in `slot` anew, after the NIC has given up on it at a page fault.
    #[cold]
    #[inline(never)]
    pub(super) fn post_again(&self, slot: u32, wr_id: u64) {
        let mut sges = [ibv_sge::default(); MOST_SGES];
        let count = sges.iter_mut().zip(self.wqes.sges(slot)).map(|(copy, sge)| *copy = sge).count();
        let SrqPoster { head, encoder } = &mut *self.poster.lock();
        self.wrids.forget(slot);
        self.wrids.free(encoder.replace_faulted(slot));
        let sges = Sge::load_all(&sges[..count], Load::Whole);
        // It cannot be full: a slot has just come free.
        let mut cursor = encoder.cursor();
        if encoder.write_wqe(&mut cursor, *head, wr_id, sges).is_ok() {
            *head = head.wrapping_add(1);
            encoder.ring_doorbell(&mut cursor, *head);
        }
    }

    /// `ibv_get_srq_num`.
    pub fn number(&self) -> Result<u32> {
        let basic = || refuse!(self.context.device, libc::EOPNOTSUPP, "only an XRC SRQ has a number.");
        self.xrc.as_ref().map(|xrc| xrc.number).ok_or_else(basic)
    }

    /// `ibv_modify_srq`.
    pub fn modify(&self, change: &ibv_srq_attr, mask: u32) -> Result<()> {
        let (kernel, handle) = (&self.named_context().device.kernel, self.handle());
        self.named_context().nic.modify_srq(ModifySrq { kernel, handle, change, mask }, &self.poster)
    }

    /// `ibv_query_srq`.
    pub fn query(&self) -> Result<ibv_srq_attr> {
        let sizes = self.named_context().device.kernel.query_srq(self.handle())?;
        // The kernel counts an SGE that the back end keeps for itself.
        Ok(ibv_srq_attr { max_sge: sizes.max_sge.min(self.max_sge), ..sizes })
    }

    /// `ibv_destroy_srq`.
    pub fn destroy(&self) -> Result<()> {
        let (context, handle) = (self.named_context(), self.handle());
        let given = context.device.kernel.destroy_queue(Kind::SRQ, handle);
        let given = given.map_err(|error| context.destroy_refused(Kind::SRQ, handle, error))?;
        self.xrc.as_ref().inspect(|xrc| xrc.cq.detach_xrc(xrc.key, self));
        given.inspect(|&events| self.public.await_async_events(events));
        Ok(())
    }
}
