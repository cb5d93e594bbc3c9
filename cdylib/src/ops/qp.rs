//! Queue pairs, and posting lists to them.

use std::ffi::c_int;
use std::mem::offset_of;

use ferroce_provider::ffi::{RecvWr, SendWr, Transport};
use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{BadWr, Context, Pd, Qp, QpBase, QpWanted};
use ferroce_provider::{Opcodes, Result, rarely, refuse};
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::cq::named_cq;
use super::{
    Doomed, attached, builder, data_path, install, install_for_cpu, ours, pointer, status, write_prefix,
};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: create_qp create_qp_ex open_qp modify_qp query_qp destroy_qp);
    install_for_cpu!(operations: post_send tuned_post_send, post_recv tuned_post_recv);
    install!(operations: attach_mcast detach_mcast modify_qp_rate_limit query_ece set_ece);
}

/// What both creating calls say.
///
/// # Safety
/// The program must name objects of this NIC.
unsafe fn basics<N: Nic>(wanted: &ibv_qp_init_attr, pd: Option<&'static Pd<N>>) -> QpWanted<N> {
    // SAFETY: the caller's promise.
    let (send_cq, receive_cq, srq) =
        unsafe { (named_cq(wanted.send_cq), named_cq(wanted.recv_cq), ours(wanted.srq)) };
    let ibv_qp_init_attr { qp_type: kind, cap: sizes, qp_context, .. } = *wanted;
    let signal_all = wanted.sq_sig_all != 0;
    QpWanted {
        kind,
        sizes,
        signal_all,
        flags: 0,
        declared: None,
        pd,
        xrcd: None,
        send_cq,
        receive_cq,
        srq,
        qp_context,
    }
}

fn create<N: Nic>(
    context: &'static Context<N>,
    wanted: QpWanted<N>,
    granted: &mut ibv_qp_cap,
) -> Result<&'static Qp<N>> {
    let (qp, sizes) = Qp::create(context, wanted)?;
    attached(qp, Qp::attach).inspect(|_| *granted = sizes)
}

unsafe extern "C" fn create_qp<N: Nic>(pd: &'static Pd<N>, wanted: &mut ibv_qp_init_attr) -> *const Qp<N> {
    // SAFETY: the program names objects of this context.
    pointer("create_qp", create(pd.context(), unsafe { basics(wanted, Some(pd)) }, &mut wanted.cap))
}

pub(super) unsafe extern "C" fn create_qp_ex<N: Nic>(
    context: &'static Open<N>,
    attributes: &mut ibv_qp_init_attr_ex,
) -> *const Qp<N> {
    let mask = attributes.comp_mask;
    let given = |bit: u32| mask & bit != 0;
    // SAFETY: the extended structure starts like the plain one, and the program names objects of this context.
    let wanted = unsafe {
        let pd = given(IBV_QP_INIT_ATTR_PD).then(|| ours(attributes.pd)).flatten();
        QpWanted {
            xrcd: given(IBV_QP_INIT_ATTR_XRCD).then(|| ours(attributes.xrcd)).flatten(),
            flags: if given(IBV_QP_INIT_ATTR_CREATE_FLAGS) { attributes.create_flags } else { 0 },
            declared: given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
                .then(|| Opcodes::from_send_ops(attributes.send_ops_flags)),
            ..basics(&*std::ptr::from_ref(attributes).cast(), pd)
        }
    };
    let declared = wanted.declared;
    let known = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let qp = context
        .only_known(EOPNOTSUPP, "ibv_qp_init_attr_ex.comp_mask", mask, known)
        .and_then(|()| builder::check_room(context.host, context.device, declared.unwrap_or_default()))
        .and_then(|()| create(context, wanted, &mut attributes.cap));
    if let (Ok(qp), Some(_)) = (qp, declared) {
        builder::add(context.host, qp);
    }
    pointer("create_qp_ex", qp)
}

unsafe extern "C" fn open_qp<N: Nic>(
    context: &'static Open<N>,
    wanted: &ibv_qp_open_attr,
) -> *const QpBase<N> {
    let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the program names a domain of this context.
    let xrcd = (wanted.comp_mask & needed == needed).then(|| unsafe { ours(wanted.xrcd) }).flatten();
    let incomplete = || refuse!(context.device, EINVAL, "ibv_open_qp needs qp_num, xrcd and qp_type.");
    let known = context.only_known(
        EOPNOTSUPP,
        "ibv_qp_open_attr.comp_mask",
        wanted.comp_mask,
        IBV_QP_OPEN_ATTR_RESERVED - 1,
    );
    pointer("open_qp", known.and_then(|()| QpBase::open(context, xrcd.ok_or_else(incomplete)?, wanted)))
}

extern "C" fn modify_qp<N: Nic>(qp: &QpBase<N>, attributes: &ibv_qp_attr, mask: u32) -> c_int {
    status("modify_qp", qp.modify(attributes, mask))
}

unsafe extern "C" fn query_qp<N: Nic>(
    qp: &QpBase<N>,
    attributes: *mut ibv_qp_attr,
    mask: u32,
    creation: &mut ibv_qp_init_attr,
) -> c_int {
    status(
        "query_qp",
        qp.query(mask).map(|answer| {
            // SAFETY: every program's structure has this much. The kernel does not report the rest.
            unsafe { write_prefix(attributes, offset_of!(ibv_qp_attr, rate_limit), &answer.0) };
            *creation = answer.1;
        }),
    )
}

extern "C" fn destroy_qp<N: Nic>(qp: Doomed<QpBase<N>>) -> c_int {
    qp.after_with("destroy_qp", QpBase::destroy, QpBase::free)
}

data_path! {
    fn post_send or tuned_post_send(qp: &QpBase<N>, first: Option<&ibv_send_wr>, bad_wr: BadWr<'_, ibv_send_wr>) {
        let Some(first) = first else { return 0 };
        // SAFETY: the program passes a list that is valid for this QP, and `for_cpu` has picked this function.
        unsafe {
            if TUNED && let Some(qp) = qp.connected() {
                return qp.post_send_connected(SendWr::new(first, Transport::Connected), bad_wr);
            }
            rarely();
            let Some(qp) = qp.with_queues() else { return qp.refuse_without_queues(first, bad_wr) };
            let first = SendWr::new(first, qp.transport());
            if TUNED { qp.post_send_unconnected(first, bad_wr) } else { qp.post_send(first, bad_wr) }
        }
    }

    fn post_recv or tuned_post_recv(qp: &QpBase<N>, first: Option<&ibv_recv_wr>, bad_wr: BadWr<'_, ibv_recv_wr>) {
        let Some(first) = first else { return 0 };
        let Some(qp) = qp.with_queues() else { return qp.refuse_without_queues(first, bad_wr) };
        // SAFETY: the program passes a valid list, and `for_cpu` has picked this function.
        unsafe {
            let first = RecvWr::new(first);
            if TUNED { qp.post_recv_tuned(first, bad_wr) } else { qp.post_recv(first, bad_wr) }
        }
    }
}

extern "C" fn attach_mcast<N: Nic>(qp: &QpBase<N>, gid: &[u8; 16], lid: u16) -> c_int {
    status("attach_mcast", qp.set_multicast(*gid, lid, true))
}

extern "C" fn detach_mcast<N: Nic>(qp: &QpBase<N>, gid: &[u8; 16], lid: u16) -> c_int {
    status("detach_mcast", qp.set_multicast(*gid, lid, false))
}

extern "C" fn modify_qp_rate_limit<N: Nic>(qp: &QpBase<N>, limit: &ibv_qp_rate_limit_attr) -> c_int {
    status("modify_qp_rate_limit", qp.limit_rate(limit))
}

extern "C" fn query_ece<N: Nic>(qp: &QpBase<N>, answer: &mut ibv_ece) -> c_int {
    status("query_ece", qp.query_ece().map(|options| *answer = options))
}

extern "C" fn set_ece<N: Nic>(qp: &QpBase<N>, options: &ibv_ece) -> c_int {
    status("set_ece", qp.set_ece(options))
}
