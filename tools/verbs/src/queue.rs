//! Queue pairs and shared receive queues.

use crate::abi::*;
use crate::context::extended_operations;
use crate::handle::{Handle, assert_same_device, check, field, supported};
use crate::{Binding, Cq, List, Pd, PostError, RecvWr, SendWr, Xrcd, library};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

/// A shared receive queue.
pub type Srq = Handle<ibv_srq>;

/// A queue pair. It dereferences to its [`Handle`].
#[derive(Clone, Debug)]
pub struct Qp {
    /// The C object's owner.
    pub handle: Handle<ibv_qp>,
    /// The sizes that the provider granted.
    pub cap: ibv_qp_cap,
}

impl std::ops::Deref for Qp {
    type Target = Handle<ibv_qp>;

    #[inline(always)]
    fn deref(&self) -> &Handle<ibv_qp> {
        &self.handle
    }
}

/// What `ibv_create_qp` and `ibv_create_qp_ex` take.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct QpSpec {
    pub kind: ibv_qp_type,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: Option<Srq>,
    pub xrcd: Option<Xrcd>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    /// `IBV_QP_EX_WITH_*`. With any of them, the QP has the `ibv_wr_*` API.
    pub send_ops: u32,
    /// `IBV_QP_CREATE_*`.
    pub create_flags: u32,
}

impl QpSpec {
    /// 64 requests of one SGE each way, on one CQ.
    pub fn new(kind: ibv_qp_type, cq: &Cq) -> Self {
        let cap = ibv_qp_cap {
            max_send_wr: 64,
            max_recv_wr: 64,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (send_cq, recv_cq) = (cq.clone(), cq.clone());
        Self {
            kind,
            send_cq,
            recv_cq,
            srq: None,
            xrcd: None,
            cap,
            signal_all: false,
            send_ops: 0,
            create_flags: 0,
        }
    }

    /// Asks for the `ibv_wr_*` API, with every operation that all NICs have for this kind of QP.
    pub fn with_builder(mut self) -> Self {
        let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        self.send_ops |= match self.kind {
            IBV_QPT_UD => sends,
            IBV_QPT_UC => sends | writes,
            _ => sends | writes | atomics | IBV_QP_EX_WITH_RDMA_READ,
        };
        self
    }
}

impl Pd {
    /// `ibv_create_qp`, or `ibv_create_qp_ex` if the specification needs it.
    pub fn create_qp(&self, spec: &QpSpec) -> io::Result<Qp> {
        let verbs = library()?;
        let cqs = [field!(spec.send_cq, context), field!(spec.recv_cq, context)];
        let srq = spec.srq.as_ref().map(|srq| field!(srq, context));
        for context in cqs.into_iter().chain(srq).chain(spec.xrcd.as_ref().map(|xrcd| field!(xrcd, context)))
        {
            // SAFETY: handles keep their contexts open.
            unsafe { assert_same_device(field!(self, context), context) };
        }
        let owner = if spec.xrcd.is_some() { IBV_QP_INIT_ATTR_XRCD } else { IBV_QP_INIT_ATTR_PD };
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: spec.send_cq.raw(),
            recv_cq: spec.recv_cq.raw(),
            srq: spec.srq.as_ref().map_or(null_mut(), Handle::raw),
            cap: spec.cap,
            qp_type: spec.kind,
            sq_sig_all: spec.signal_all.into(),
            comp_mask: owner
                + u32::from(spec.send_ops != 0) * IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
                + u32::from(spec.create_flags != 0) * IBV_QP_INIT_ATTR_CREATE_FLAGS,
            pd: self.raw(),
            xrcd: spec.xrcd.as_ref().map_or(null_mut(), Handle::raw),
            create_flags: spec.create_flags,
            send_ops_flags: spec.send_ops.into(),
            ..Default::default()
        };
        // SAFETY: constructors and their destructor. The extended attributes start with the plain ones.
        let handle = unsafe {
            let raw = if attributes.comp_mask == IBV_QP_INIT_ATTR_PD {
                (verbs.ibv_create_qp)(self.raw(), (&raw mut attributes).cast())
            } else {
                supported(self.extended().create_qp_ex)?(field!(self, context), &mut attributes)
            };
            Handle::adopt(raw, verbs.ibv_destroy_qp, || vec![Arc::new(spec.clone()), self.keep()])?
        };
        Ok(Qp { handle, cap: attributes.cap })
    }

    /// `ibv_create_srq`.
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> io::Result<Srq> {
        let (verbs, attr) = (library()?, ibv_srq_attr { max_wr, max_sge, srq_limit: 0 });
        // SAFETY: a constructor and its destructor.
        unsafe {
            let raw =
                (verbs.ibv_create_srq)(self.raw(), &mut ibv_srq_init_attr { srq_context: null_mut(), attr });
            Handle::adopt(raw, verbs.ibv_destroy_srq, || vec![self.keep()])
        }
    }

    /// `ibv_create_srq_ex`, for an XRC target.
    pub fn create_xrc_srq(&self, xrcd: &Xrcd, cq: &Cq, max_wr: u32, max_sge: u32) -> io::Result<Srq> {
        let (create, destroy) = (supported(self.extended().create_srq_ex)?, library()?.ibv_destroy_srq);
        for context in [field!(xrcd, context), field!(cq, context)] {
            // SAFETY: handles keep their contexts open.
            unsafe { assert_same_device(field!(self, context), context) };
        }
        let mut attributes = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr, max_sge, srq_limit: 0 },
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd: self.raw(),
            xrcd: xrcd.raw(),
            cq: cq.raw(),
            ..Default::default()
        };
        let parents = || vec![cq.keep(), xrcd.keep(), self.keep()];
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt(create(field!(self, context), &mut attributes), destroy, parents) }
    }
}

/// Calls one of the three posting operations, as verbs.h does.
macro_rules! post {
    ($queue:expr, $operation:ident, $list:expr) => {{
        let (first, mut bad) = ($list.head(), null_mut());
        // SAFETY: libibverbs fills in every operation, and a request borrows what it points to.
        let code = unsafe {
            (*(*$queue.raw()).context).ops.$operation.unwrap_unchecked()($queue.raw(), first.cast(), &mut bad)
        };
        PostError::check(code, first, bad.cast())
    }};
}

impl Qp {
    /// The QP number.
    pub fn number(&self) -> u32 {
        field!(self, qp_num)
    }

    /// Its `IBV_QPT_*` type.
    pub fn kind(&self) -> ibv_qp_type {
        field!(self, qp_type)
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, attributes: &ibv_qp_attr, mask: u32) -> io::Result<()> {
        // SAFETY: a live QP.
        check(unsafe { (library()?.ibv_modify_qp)(self.raw(), &mut { *attributes }, mask) })
    }

    /// Moves to a state that needs no attributes, such as reset or error.
    pub fn set_state(&self, qp_state: ibv_qp_state) -> io::Result<()> {
        self.modify(&ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    /// `ibv_query_qp`.
    pub fn query(&self, mask: u32) -> io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (mut now, mut initial) = Default::default();
        // SAFETY: a live QP, and writable results.
        check(unsafe { (library()?.ibv_query_qp)(self.raw(), &mut now, mask, &mut initial) })?;
        Ok((now, initial))
    }

    /// `ibv_post_send`.
    #[inline(always)]
    pub fn post_send<'l, 'w: 'l>(&self, list: impl Into<List<'l, SendWr<'w>>>) -> Result<(), PostError> {
        let list = list.into();
        list.requests().iter().for_each(|request| request.assert_fits(self));
        post!(self, post_send, list)
    }

    /// `ibv_post_recv`.
    #[inline(always)]
    pub fn post_recv<'l, 'w: 'l>(&self, list: impl Into<List<'l, RecvWr<'w>>>) -> Result<(), PostError> {
        let list = list.into();
        post!(self, post_recv, list)
    }

    /// `ibv_bind_mw`, for a window of type 1. The provider chooses its new key.
    pub fn bind_mw(&self, wr_id: u64, send_flags: u32, binding: &Binding) -> io::Result<()> {
        binding.assert_fits(self);
        let mut request = ibv_mw_bind { wr_id, send_flags, bind_info: binding.info() };
        // SAFETY: live objects.
        check(unsafe {
            supported((*field!(self, context)).ops.bind_mw)?(self.raw(), binding.window.raw(), &mut request)
        })
    }
}

impl Srq {
    /// `ibv_post_srq_recv`.
    #[inline(always)]
    pub fn post_recv<'l, 'w: 'l>(&self, list: impl Into<List<'l, RecvWr<'w>>>) -> Result<(), PostError> {
        let list = list.into();
        post!(self, post_srq_recv, list)
    }

    /// `ibv_query_srq`.
    pub fn query(&self) -> io::Result<ibv_srq_attr> {
        let mut attributes = ibv_srq_attr::default();
        // SAFETY: a live queue, and a writable result.
        check(unsafe { (library()?.ibv_query_srq)(self.raw(), &mut attributes) }).map(|()| attributes)
    }

    /// `ibv_modify_srq`.
    pub fn modify(&self, mut attributes: ibv_srq_attr, mask: u32) -> io::Result<()> {
        // SAFETY: a live queue.
        check(unsafe { (library()?.ibv_modify_srq)(self.raw(), &mut attributes, mask) })
    }

    /// `ibv_get_srq_num`.
    pub fn number(&self) -> io::Result<u32> {
        let mut number = 0;
        // SAFETY: a live queue, which keeps its context, and a writable result.
        check(unsafe {
            supported(extended_operations(field!(self, context)).get_srq_num)?(self.raw(), &mut number)
        })?;
        Ok(number)
    }
}
