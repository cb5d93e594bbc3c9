//! A queue pair's parts, states and attributes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use ferroce_verbs_abi::*;

use super::domain::Use;
use super::post_recv::Rq;
use super::sq::Sq;
use super::{Context, Cq, Pd, Srq, address};
use crate::device::Registration;
use crate::ffi::{Public, Transport};
use crate::hw::QueueLock;
use crate::hw::heap::CacheAligned;
use crate::nic::Nic;
use crate::queue::{WqHead, WqTail};
use crate::report::{Attempt, QpIdentity};
use crate::uverbs::{Kind, ModifyQp};
use crate::{Error, Result, explain};

/// What C knows as a QP. One that was only opened, in an XRC domain, has no more than this.
#[repr(C)]
pub struct QpBase<N: Nic> {
    /// The boundary adds the functions of `ibv_wr_*`.
    pub public: Public<ibv_qp_ex>,
    /// Room for the `comp_mask` of libibverbs' `verbs_qp`. Only its commands use the rest, and we call none.
    pub(super) _comp_mask: Public<u64>,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    pub(super) identity: QpIdentity,
    pub(super) has_queues: bool,
}

/// The poster's end of a work queue.
#[repr(C)]
pub(super) struct WorkQueue<T> {
    pub head: WqHead,
    pub lock: QueueLock<T>,
}

/// A queue pair. Senders, receivers and pollers each have their own cache lines.
#[repr(C)]
pub struct Qp<N: Nic> {
    /// What C knows of it.
    pub base: QpBase<N>,
    /// The CQs that it completes on, each once.
    pub(super) cqs: [Option<&'static Cq<N>>; 2],
    pub(super) _registration: Registration,
    pub(super) _parent: Option<Use<Pd<N>>>,
    pub(super) pd: Option<u32>,

    pub(super) sq: CacheAligned<WorkQueue<Sq<N>>>,
    pub(super) rq: CacheAligned<WorkQueue<Rq<N>>>,

    pub(super) sq_tail: WqTail<N::SendWrid>,
    pub(super) sizes: ibv_qp_cap,
    /// The program knows why the QP has stopped, so its flushes are no news.
    pub(super) is_explained: AtomicBool,
    /// This driver has moved it to the error state.
    pub(super) is_flushed: AtomicBool,
    /// Those of its path, as the program gave them.
    pub(super) hop_limit: AtomicU8,
    pub(super) sgid_index: AtomicU8,
    pub(super) rq_tail: WqTail,
    pub(super) srq: Option<&'static Srq<N>>,
    pub(super) nic: N::Qp,
}

impl<N: Nic> Qp<N> {
    /// How its requests are addressed.
    #[inline(always)]
    pub fn transport(&self) -> Transport {
        match self.base.public.qp_type() {
            IBV_QPT_UD => Transport::Datagram,
            IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => Transport::Xrc,
            _ => Transport::Connected,
        }
    }

    pub(super) fn cqs(&self) -> impl Iterator<Item = &'static Cq<N>> + use<N> {
        self.cqs.into_iter().flatten()
    }

    fn modify(&self, nic: &N, change: &ModifyQp<'_>) -> Result<()> {
        // The change may flush requests before it returns.
        if let Some(state) = change.new_state() {
            self.is_explained.store(state == IBV_QPS_ERR, Relaxed);
        }
        if N::FLUSHES_ON_REQUEST && change.new_state() == Some(IBV_QPS_ERR) {
            self.move_to_error(nic, change)?;
        } else {
            nic.modify_qp(&self.nic, change, &|update| {
                self.sq.lock.with_state(|sq| update(&mut sq.encoder))
            })?;
        }
        if change.mask & IBV_QP_AV != 0 {
            self.hop_limit.store(change.attributes.ah_attr.grh.hop_limit, Relaxed);
            self.sgid_index.store(change.attributes.ah_attr.grh.sgid_index, Relaxed);
        }
        match change.new_state() {
            Some(IBV_QPS_RESET) => self.reset(),
            Some(state) => self.open_queues(state),
            None => {}
        }
        Ok(())
    }

    fn reset(&self) {
        // With its CQEs gone, no poller touches the tails.
        self.cqs().for_each(|cq| cq.clean(self));
        self.sq.lock.with_state(|sq| {
            sq.reset();
            self.sq.head.reset();
            self.sq_tail.reset();
        });
        self.rq.lock.with_state(|rq| {
            rq.reset();
            self.rq.head.reset();
            self.rq_tail.reset();
        });
        self.is_flushed.store(false, Relaxed);
        self.open_queues(IBV_QPS_RESET);
    }

    /// Opens the queues that take requests in `state`. That needs no lock, so it may happen inside a batch.
    pub(super) fn open_queues(&self, state: ibv_qp_state) {
        let (receives, sends) = N::takes_requests(state);
        if receives && (state != IBV_QPS_RESET || !self.rq.lock.lock().is_extended) {
            self.rq.head.open();
        }
        if sends {
            self.sq.head.open();
        }
    }
}

impl<N: Nic> QpBase<N> {
    /// Its number.
    #[inline(always)]
    pub fn qp_num(&self) -> u32 {
        self.identity.number
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let (Context { device, nic }, state) = (self.named_context(), self.public.state());
        let change = ModifyQp { kernel: &device.kernel, handle: self.public.handle(), attributes, mask };
        explain::trace::change(device, self.qp_num(), attributes, mask);
        address::check_paths(device, self.qp_num(), &change)?;
        let outcome = match self.with_queues() {
            Some(qp) => qp.modify(nic, &change),
            None => change.submit(Default::default()),
        };
        outcome.map_err(|error| {
            let attempt = Attempt::ModifyQp { qp: self.identity, state, attributes: *attributes, mask };
            explain::verb::failed(device, attempt, error)
        })
    }

    /// `ibv_query_qp`.
    pub fn query(&self, mask: u32) -> Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let public = &self.public;
        let (mut attributes, signal_all) =
            self.named_context().device.kernel.query_qp(public.handle(), mask)?;
        // The kernel knows the rings, but not how we divide them.
        if let Some(qp) = self.with_queues() {
            attributes.cap = qp.sizes;
        }
        let creation = ibv_qp_init_attr {
            qp_context: public.qp_context(),
            send_cq: public.send_cq(),
            recv_cq: public.recv_cq(),
            srq: public.srq(),
            qp_type: public.qp_type(),
            cap: attributes.cap,
            sq_sig_all: signal_all.into(),
        };
        Ok((attributes, creation))
    }

    /// `ibv_attach_mcast` and `ibv_detach_mcast`.
    pub fn set_multicast(&self, gid: [u8; 16], lid: u16, member: bool) -> Result<()> {
        let context = self.named_context();
        context.if_supported(
            "multicast",
            context.device.kernel.set_multicast(self.public.handle(), gid, lid, member),
        )
    }

    /// `ibv_modify_qp_rate_limit`.
    pub fn limit_rate(&self, limit: &ibv_qp_rate_limit_attr) -> Result<()> {
        let context = self.named_context();
        context.only_known(libc::EINVAL, "ibv_qp_rate_limit_attr.comp_mask", limit.comp_mask, 0)?;
        context.if_supported("rate limit for this QP", context.nic.limit_rate(self.public.handle(), limit))
    }

    fn with_ece<T>(&self, work: impl FnOnce(&N, &N::Qp) -> Result<T>) -> Result<T> {
        let context = self.named_context();
        let outcome = self.with_queues().map_or(Err(Error::UNSUPPORTED), |qp| work(&context.nic, &qp.nic));
        context.if_supported("enhanced connection establishment", outcome)
    }

    /// `ibv_query_ece`.
    pub fn query_ece(&self) -> Result<ibv_ece> {
        self.with_ece(N::query_ece)
    }

    /// `ibv_set_ece`.
    pub fn set_ece(&self, options: &ibv_ece) -> Result<()> {
        self.named_context().only_known(libc::EINVAL, "ibv_ece.comp_mask", options.comp_mask, 0)?;
        self.with_ece(|nic, qp| nic.set_ece(qp, options))
    }

    /// `ibv_destroy_qp`.
    pub fn destroy(&self) -> Result<()> {
        let given = self.named_context().device.kernel.destroy_queue(Kind::QP, self.public.handle())?;
        self.detach();
        given.inspect(|&events| self.public.await_async_events(events));
        Ok(())
    }

    pub(super) fn detach(&self) {
        self.with_queues().inspect(|qp| qp.cqs().for_each(|cq| cq.detach(qp)));
    }
}
