//! A queue pair's states and attributes.

use ferroce_verbs_abi::*;

use super::domain::Use;
use super::public::await_acknowledgements;
use super::receive::Receiver;
use super::send::Sender;
use super::{Context, Cq, Pd, Public};
use crate::heap::OwnLines;
use crate::hw::QueueLock;
use crate::nic::{Nic, SendQueue, UNSUPPORTED};
use crate::queue::Origin;
use crate::uverbs::{Kind, ModifyQp};
use crate::{Result, address, explain};

/// A queue pair.
#[repr(C)]
pub struct Qp<N: Nic> {
    /// The boundary adds the functions of `ibv_wr_*`.
    pub public: Public<ibv_qp_ex>,
    /// Room for the `comp_mask` of libibverbs' `verbs_qp`. Only its commands use the rest, and we call none.
    pub(super) tail: Public<u64>,
    /// The context that it belongs to.
    pub context: &'static Context<N>,
    pub(super) number: u32,
    /// A QP that was only opened, in an XRC domain, has none.
    pub(super) queues: Option<Queues<N>>,
}

/// The two work queues of a QP. Senders, receivers and pollers each have their own cache lines.
#[repr(C)]
pub struct Queues<N: Nic> {
    pub(crate) sender: OwnLines<QueueLock<Sender<N>>>,
    pub(crate) receiver: OwnLines<QueueLock<Receiver<N>>>,
    pub(crate) origin: Origin<N>,
    pub(super) sizes: ibv_qp_cap,
    /// The CQs that it completes on, each once.
    pub(super) cqs: [Option<&'static Cq<N>>; 2],
    pub(super) _parent: Option<Use<Pd<N>>>,
}

impl<N: Nic> Qp<N> {
    /// Its type, which is in the cache line that a caller has just read. All but `IBV_QPT_XRC_RECV` have queues.
    #[inline(always)]
    pub(super) fn kind(&self) -> ibv_qp_type {
        // SAFETY: the field does not change.
        unsafe { (*self.public.get()).qp_base.qp_type }
    }
}

impl<N: Nic> Queues<N> {
    pub(super) fn cqs(&self) -> impl Iterator<Item = &'static Cq<N>> {
        self.cqs.into_iter().flatten()
    }

    /// Follows the QP to a new state.
    fn enter(&self, state: ibv_qp_state) {
        if state == IBV_QPS_RESET {
            // With its CQEs gone, no poller touches the ledgers.
            self.cqs().for_each(|cq| cq.clean(&self.origin));
            let sender = &mut *self.sender.lock();
            sender.queue.reset();
            sender.window.reset();
            // SAFETY: the sender is locked, and the CQs are clean.
            unsafe { self.origin.send.clear() };
            self.receiver.lock().reset();
            self.origin.receive.retire(0);
            self.origin.known_receives.store(0, std::sync::atomic::Ordering::Relaxed);
        }
        self.open(state);
    }

    /// Opens the queues that take requests in `state`.
    pub(super) fn open(&self, state: ibv_qp_state) {
        let (receives, sends) = N::takes_requests(state);
        if receives {
            let receiver = &mut *self.receiver.lock();
            if state != IBV_QPS_RESET || !receiver.extended {
                receiver.window.open();
            }
        }
        if sends {
            self.sender.lock().window.open();
        }
    }
}

impl<N: Nic> Qp<N> {
    /// The context that the program's structure names, which gets the kernel commands.
    fn named_context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        let device = self.named_context().device;
        explain::trace::change(device, self.number, attributes, mask);
        address::check_paths(device, self.number, attributes, mask)?;
        let change = ModifyQp { kernel: &device.kernel, handle: self.public.handle(), attributes, mask };
        let refused = |error| {
            // SAFETY: libibverbs writes the state only after this call, and the rest does not change.
            explain::transition::refused(device, unsafe { &(*self.public.get()).qp_base }, &change, error)
        };
        let Some(queues) = &self.queues else { return change.submit(Default::default()).map_err(refused) };
        queues.origin.facts.follow(attributes, mask);
        self.named_context().nic.modify_qp(queues, &change).map_err(refused)?;
        if let Some(state) = change.new_state() {
            queues.enter(state);
        }
        Ok(())
    }

    /// `ibv_query_qp`.
    pub fn query(&self, mask: u32) -> Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (mut attributes, signal_all) =
            self.named_context().device.kernel.query_qp(self.public.handle(), mask)?;
        // The kernel knows the rings, but not how we divide them.
        if let Some(queues) = &self.queues {
            attributes.cap = queues.sizes;
        }
        // SAFETY: these fields do not change after creation, but for the program's own pointer.
        let public = unsafe { &(*self.public.get()).qp_base };
        let creation = convert!(public => ibv_qp_init_attr {
            qp_context, send_cq, recv_cq, srq, qp_type;
            cap: attributes.cap,
            sq_sig_all: signal_all.into(),
        });
        Ok((attributes, creation))
    }

    /// `ibv_attach_mcast` and `ibv_detach_mcast`.
    pub fn set_multicast(&self, gid: [u8; 16], lid: u16, member: bool) -> Result<()> {
        self.named_context().if_supported(
            "multicast",
            self.named_context().device.kernel.set_multicast(self.public.handle(), gid, lid, member),
        )
    }

    /// `ibv_modify_qp_rate_limit`.
    pub fn limit_rate(&self, limit: &ibv_qp_rate_limit_attr) -> Result<()> {
        self.named_context().only_known(
            libc::EINVAL,
            "ibv_qp_rate_limit_attr.comp_mask",
            limit.comp_mask,
            0,
        )?;
        self.named_context().if_supported(
            "rate limit for this QP",
            self.named_context().nic.limit_rate(self.public.handle(), limit),
        )
    }

    fn with_ece<T>(&self, work: impl FnOnce(&N, &N::Qp) -> Result<T>) -> Result<T> {
        let outcome = self
            .queues
            .as_ref()
            .map_or(Err(UNSUPPORTED), |queues| work(&self.named_context().nic, &queues.origin.nic));
        self.named_context().if_supported("enhanced connection establishment", outcome)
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

    pub(super) fn detach(&self) {
        if let Some(queues) = &self.queues {
            queues.cqs().for_each(|cq| cq.detach(&queues.origin));
        }
    }

    /// `ibv_destroy_qp`.
    pub fn destroy(&self) -> Result<()> {
        let given = self.named_context().device.kernel.destroy_queue(Kind::QP, self.public.handle())?;
        self.detach();
        if let (Some(given), qp) = (given, self.public.get().cast::<ibv_qp>()) {
            // SAFETY: these are the fields of a live QP.
            unsafe {
                await_acknowledgements(
                    &raw mut (*qp).mutex,
                    &raw mut (*qp).cond,
                    &raw const (*qp).events_completed,
                    given,
                );
            }
        }
        Ok(())
    }
}
