//! Making a queue pair.

use std::ffi::c_void;
use std::ptr;

use ferroce_kernel_abi::uverbs::IB_UVERBS_QP_CREATE_SQ_SIG_ALL;
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::post_recv::Rq;
use super::qp::WorkQueue;
use super::sq::Sq;
use super::{Context, Cq, Pd, Qp, QpBase, Srq, Xrcd};
use crate::device::Object;
use crate::ffi::{Public, Transport};
use crate::hw::QueueLock;
use crate::hw::heap::{CacheAligned, Place};
use crate::nic::{NewQp, Nic, QpSpec};
use crate::queue::{Opcodes, WqHead};
use crate::report::{QpIdentity, WantedQueue};
use crate::uverbs::{CreateQp, Kind};
use crate::{Result, decline, explain, refuse};

/// `ibv_qp_init_attr_ex`, with its pointers followed and its `comp_mask` applied.
#[allow(missing_docs)]
pub struct QpWanted<N: Nic> {
    pub kind: ibv_qp_type,
    pub sizes: ibv_qp_cap,
    pub signal_all: bool,
    pub flags: u32,
    /// The operations for `ibv_wr_*`, if the program will use that API.
    pub declared: Option<Opcodes>,
    pub pd: Option<&'static Pd<N>>,
    pub xrcd: Option<&'static Xrcd<N>>,
    pub send_cq: Option<&'static Cq<N>>,
    pub receive_cq: Option<&'static Cq<N>>,
    pub srq: Option<&'static Srq<N>>,
    pub qp_context: *mut c_void,
}

impl<N: Nic> QpWanted<N> {
    /// Drops what has no meaning for this type of QP, and checks that the rest is there.
    fn settle(&mut self, context: &Context<N>) -> Result<Transport> {
        let (device, kind) = (context.device, self.kind);
        let (transport, sends, receives) = match kind {
            IBV_QPT_RC | IBV_QPT_UC => (Transport::Connected, true, true),
            IBV_QPT_UD => (Transport::Datagram, true, true),
            IBV_QPT_XRC_SEND => (Transport::Xrc, true, false),
            IBV_QPT_XRC_RECV => (Transport::Xrc, false, false),
            IBV_QPT_RAW_PACKET => {
                return Err(decline!(device, EOPNOTSUPP, "ferroce has no raw Ethernet QPs."));
            }
            IBV_QPT_DRIVER => {
                return Err(decline!(device, EOPNOTSUPP, "ferroce has no vendor-specific QPs, such as DC."));
            }
            _ => return Err(refuse!(device, EINVAL, "{kind} is not a type of QP.")),
        };
        let known = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_PCI_WRITE_END_PADDING;
        context.only_known(EOPNOTSUPP, "ibv_qp_init_attr_ex.create_flags", self.flags, known)?;
        if sends {
            self.xrcd = None;
        } else {
            (self.pd, self.send_cq, self.sizes) = (None, None, ibv_qp_cap::default());
        }
        if !receives {
            (self.receive_cq, self.srq) = (None, None);
        }
        if !receives || self.srq.is_some() {
            (self.sizes.max_recv_wr, self.sizes.max_recv_sge) = (0, 0);
        }
        let missing = [
            (sends && self.pd.is_none(), "pd"),
            (!sends && self.xrcd.is_none(), "xrcd"),
            (sends && self.send_cq.is_none(), "send_cq"),
            (receives && self.receive_cq.is_none(), "recv_cq"),
        ];
        match missing.iter().find(|(missing, _)| *missing) {
            Some((_, field)) => Err(refuse!(device, EINVAL, "this type of QP needs its {field}.")),
            None => Ok(transport),
        }
    }

    /// Checks that the QP will have every operation that the program declared.
    fn check_declared(&self, context: &Context<N>, available: Opcodes) -> Result<()> {
        match self.declared.unwrap_or_default().without(available) {
            Opcodes::NONE => Ok(()),
            _ => Err(decline!(
                context.device,
                EOPNOTSUPP,
                "send_ops_flags names an operation that this QP cannot have."
            )),
        }
    }
}

impl<N: Nic> Qp<N> {
    /// `ibv_create_qp` and `ibv_create_qp_ex`. Also returns the sizes that were granted.
    /// [`Self::attach`] must follow.
    pub fn create(
        context: &'static Context<N>,
        mut wanted: QpWanted<N>,
    ) -> Result<(&'static Self, ibv_qp_cap)> {
        let transport = wanted.settle(context)?;
        // An `ibv_send_wr` has no fields for these, so only a QP that declares them for `ibv_wr_*` has them.
        let undeclared = Opcodes::PERSISTENT.without(wanted.declared.unwrap_or_default());
        let opcodes =
            Opcodes::of_qp_type(wanted.kind).without(context.nic.missing_operations()).without(undeclared);
        wanted.check_declared(context, opcodes)?;
        let QpWanted { kind, pd, send_cq, receive_cq, srq, signal_all, declared, .. } = wanted;

        let place = Place::new()?;
        let command = CreateQp {
            kernel: &context.device.kernel,
            user_handle: place.address(),
            kind,
            pd: pd.map(|pd| pd.handle()),
            xrcd: wanted.xrcd.map(|xrcd| xrcd.handle),
            send_cq: send_cq.map(|cq| cq.handle()),
            receive_cq: receive_cq.map(|cq| cq.handle()),
            srq: srq.map(|srq| srq.handle()),
            flags: wanted.flags | if signal_all { IB_UVERBS_QP_CREATE_SQ_SIG_ALL } else { 0 },
            events: context.events(),
        };
        let NewQp { created, sq, rq, sq_tail, rq_tail, qp: nic } = context
            .nic
            .create_qp(QpSpec {
                command,
                sizes: wanted.sizes,
                transport,
                declared,
                signal_all,
                thread_domain: pd.and_then(Pd::thread_domain),
                memory: pd.map_or(context.device.memory(), Pd::memory),
            })
            .map_err(|error| context.queue_refused(WantedQueue::Qp(wanted.sizes), error))?;
        let (sizes, number, handle) = (created.sizes, created.number, created.object.keep());
        explain::trace::qp(context.device, number, kind, &sizes);

        let public_cq = |cq: Option<&Cq<N>>| cq.map_or(ptr::null_mut(), |cq| cq.public.get());
        let public = ibv_qp {
            qp_context: wanted.qp_context,
            pd: pd.map_or(ptr::null_mut(), Pd::as_ptr),
            send_cq: public_cq(send_cq),
            recv_cq: public_cq(receive_cq),
            srq: srq.map_or(ptr::null_mut(), |srq| srq.public.get()),
            handle,
            qp_num: number,
            state: IBV_QPS_RESET,
            qp_type: kind,
            ..Default::default()
        };
        let queues =
            [command.send_cq.zip(Some(sizes.max_send_wr)), command.receive_cq.zip(Some(sizes.max_recv_wr))];
        let object = Object::Qp { handle, number, pd: command.pd, srq: command.srq, queues };
        let this = place.fill(Self {
            base: QpBase::new(context, public, true),
            cqs: [send_cq, receive_cq.filter(|&cq| !send_cq.is_some_and(|send_cq| ptr::eq(cq, send_cq)))],
            _registration: context.device.registry.add(object),
            _parent: pd.and_then(Pd::hold),
            pd: command.pd,
            sq: work_queue(Sq::new(sq, &sizes, transport, opcodes)),
            rq: work_queue(Rq::new(rq, rq_tail.wrids.clone(), &sizes, declared.is_some())),
            sq_tail,
            sizes,
            is_explained: false.into(),
            is_flushed: false.into(),
            hop_limit: 0.into(),
            sgid_index: 0.into(),
            rq_tail,
            srq,
            nic,
        });
        this.open_queues(IBV_QPS_RESET);
        Ok((this, sizes))
    }

    /// Lets a new QP complete on its CQs. If that fails, the QP is destroyed, and left for the boundary to free.
    pub fn attach(&'static self) -> Result<()> {
        self.cqs().try_for_each(|cq| cq.attach(self)).inspect_err(|_| {
            let _ = self.base.context.device.kernel.destroy_queue(Kind::QP, self.base.identity.handle);
            self.base.detach();
        })
    }
}

fn work_queue<T>(state: T) -> CacheAligned<WorkQueue<T>> {
    CacheAligned(WorkQueue { head: WqHead::default(), lock: QueueLock::new(state) })
}

impl<N: Nic> QpBase<N> {
    /// `ibv_open_qp`.
    pub fn open(
        context: &'static Context<N>,
        xrcd: &Xrcd<N>,
        wanted: &ibv_qp_open_attr,
    ) -> Result<&'static Self> {
        let place = Place::new()?;
        let handle =
            context.device.kernel.open_qp(place.address(), xrcd.handle, wanted.qp_num, wanted.qp_type)?;
        // Linux opens no other type.
        let public = convert!(wanted => ibv_qp {
            qp_context, qp_num;
            qp_type: IBV_QPT_XRC_RECV,
            handle: handle,
            state: IBV_QPS_UNKNOWN,
        });
        Ok(place.fill(Self::new(context, public, false)))
    }

    fn new(context: &'static Context<N>, public: ibv_qp, has_queues: bool) -> Self {
        let qp_base = ibv_qp { context: context.as_ptr(), ..public };
        Self {
            public: Public::new(ibv_qp_ex { qp_base, ..Default::default() }),
            _comp_mask: Public::new(0),
            context,
            identity: QpIdentity { number: public.qp_num, handle: public.handle, qp_type: public.qp_type },
            has_queues,
        }
    }
}
