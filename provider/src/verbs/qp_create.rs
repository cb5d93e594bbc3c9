//! Making a queue pair.

use std::ffi::c_void;
use std::ptr;

use ferroce_kernel_abi::uverbs::IB_UVERBS_QP_CREATE_SQ_SIG_ALL;
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::receive::Receiver;
use super::send::Sender;
use super::{Context, Cq, Pd, Public, Qp, Queues, Srq, Xrcd};
use crate::explain::limits::Queue;
use crate::explain::{self, QpFacts};
use crate::heap::{self, OwnLines, Place};
use crate::hw::QueueLock;
use crate::nic::{NewQp, Nic, QpSpec};
use crate::queue::{Ledger, Opcodes, Origin, SendLimits, Transport};
use crate::uverbs::CreateQp;
use crate::{Result, decline, refuse};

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
        let new: NewQp<N> = context
            .nic
            .create_qp(QpSpec {
                command,
                sizes: wanted.sizes,
                transport,
                declared,
                signal_all,
                pd: pd.map(|pd| pd.nic).unwrap_or_default(),
                thread_domain: pd.and_then(Pd::thread_domain),
                memory: pd.map_or(context.device.memory(), Pd::memory),
            })
            .map_err(|error| explain::limits::refused(context.device, Queue::Qp(wanted.sizes), error))?;
        explain::trace::qp(context.device, new.created.number, kind, &new.created.sizes);
        let facts = QpFacts::new(context.device, &command, &new.created);
        let (sizes, number, handle) = (new.created.sizes, new.created.number, new.created.object.handle());
        let limits = SendLimits {
            requests: sizes.max_send_wr,
            sges: sizes.max_send_sge,
            inline: sizes.max_inline_data,
            opcodes,
        };
        let (mut spare, (sends, receives)) = (new.spare, new.ledger_places);
        spare.stagger([Ledger::<()>::bytes(receives), Ledger::<N::SendNote>::bytes(sends)]);
        let (receive, mut send) = (Ledger::new(&mut spare, receives)?, Ledger::new(&mut spare, sends)?);
        if signal_all && N::SIGNALS_ALL_IN_ORDER {
            send.reach = 0;
        }

        // SAFETY: the views and the ledgers go into one object, and are dropped together.
        let views = unsafe { (send.entries.view(), receive.entries.view()) };
        let queues = Queues {
            sender: OwnLines(QueueLock::new(Sender::new(new.send, views.0, transport, limits))),
            receiver: OwnLines(QueueLock::new(Receiver::new(
                new.receive,
                views.1,
                &sizes,
                declared.is_some(),
            ))),
            origin: Origin {
                send,
                receive,
                known_receives: 0.into(),
                shared: srq.map(|srq| &srq.shared),
                number,
                nic: new.qp,
                facts,
            },
            sizes,
            cqs: [send_cq, receive_cq.filter(|&cq| !send_cq.is_some_and(|send_cq| ptr::eq(cq, send_cq)))],
            _parent: pd.and_then(Pd::hold),
        };
        queues.open(IBV_QPS_RESET);
        let public_cq = |cq: Option<&Cq<N>>| cq.map_or(ptr::null_mut(), |cq| cq.public().cast());
        let public = ibv_qp {
            qp_context: wanted.qp_context,
            pd: pd.map_or(ptr::null_mut(), Pd::as_ptr),
            send_cq: public_cq(send_cq),
            recv_cq: public_cq(receive_cq),
            srq: srq.map_or(ptr::null_mut(), Srq::as_ptr),
            handle,
            qp_num: number,
            state: IBV_QPS_RESET,
            qp_type: kind,
            ..Default::default()
        };
        let this = place.fill(Self::new(context, public, Some(queues)));
        let attach = |queues: &'static Queues<N>| queues.cqs().try_for_each(|cq| cq.attach(&queues.origin));
        if let Some(Err(error)) = this.queues.as_ref().map(attach) {
            drop(new.created.object);
            this.detach();
            // SAFETY: no CQ knows the QP any more, and the program never did.
            unsafe { heap::free(this) };
            return Err(error);
        }
        new.created.object.keep();
        Ok((this, sizes))
    }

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
        let public = convert!(wanted => ibv_qp { qp_context, qp_num; qp_type: IBV_QPT_XRC_RECV, handle: handle, state: IBV_QPS_UNKNOWN, });
        Ok(place.fill(Self::new(context, public, None)))
    }

    fn new(context: &'static Context<N>, public: ibv_qp, queues: Option<Queues<N>>) -> Self {
        let qp_base = ibv_qp { context: context.as_ptr(), ..public };
        Self {
            public: Public::new(ibv_qp_ex { qp_base, ..Default::default() }),
            tail: Public::new(0),
            context,
            number: public.qp_num,
            queues,
        }
    }
}
