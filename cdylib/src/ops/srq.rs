//! Shared receive queues.

use std::ffi::c_int;

use ferroce_provider::ffi::RecvWr;
use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{BadWr, Pd, Srq};
use ferroce_provider::{decline, refuse};
use ferroce_verbs_abi::*;

use super::cq::named_cq;
use super::{Doomed, attached, data_path, install, install_for_cpu, ours, pointer, status};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: create_srq create_srq_ex get_srq_num modify_srq query_srq destroy_srq);
    install_for_cpu!(operations: post_srq_recv tuned_post_srq_recv);
}

extern "C" fn create_srq<N: Nic>(pd: &'static Pd<N>, wanted: &mut ibv_srq_init_attr) -> *const Srq<N> {
    pointer("create_srq", Srq::create(pd, wanted.srq_context, &mut wanted.attr, None))
}

unsafe extern "C" fn create_srq_ex<N: Nic>(
    context: &Open<N>,
    wanted: &mut ibv_srq_init_attr_ex,
) -> *const Srq<N> {
    let (device, mask) = (context.device, wanted.comp_mask);
    let given = |bit: u32| mask & bit != 0;
    // SAFETY: the program names objects of this context.
    let (pd, xrcd, cq) = unsafe {
        (
            given(IBV_SRQ_INIT_ATTR_PD).then(|| ours(wanted.pd)).flatten(),
            given(IBV_SRQ_INIT_ATTR_XRCD).then(|| ours(wanted.xrcd)).flatten(),
            given(IBV_SRQ_INIT_ATTR_CQ).then(|| named_cq(wanted.cq)).flatten(),
        )
    };
    let kind = if given(IBV_SRQ_INIT_ATTR_TYPE) { wanted.srq_type } else { IBV_SRQT_BASIC };
    let known = context.only_known(
        libc::EOPNOTSUPP,
        "ibv_srq_init_attr_ex.comp_mask",
        mask,
        IBV_SRQ_INIT_ATTR_RESERVED - 1,
    );
    pointer(
        "create_srq_ex",
        known.and_then(|()| match (kind, pd, xrcd.zip(cq)) {
            (IBV_SRQT_TM, ..) => Err(decline!(device, libc::EOPNOTSUPP, "ferroce has no tag matching.")),
            (IBV_SRQT_BASIC, Some(pd), _) => Srq::create(pd, wanted.srq_context, &mut wanted.attr, None),
            (IBV_SRQT_XRC, Some(pd), xrc @ Some(_)) => {
                Srq::create(pd, wanted.srq_context, &mut wanted.attr, xrc)
                    .and_then(|srq| attached(srq, Srq::attach))
            }
            _ => Err(refuse!(
                device,
                libc::EINVAL,
                "an SRQ needs a known srq_type and its pd; one for XRC, its xrcd and cq too."
            )),
        }),
    )
}

extern "C" fn get_srq_num<N: Nic>(srq: &Srq<N>, answer: &mut u32) -> c_int {
    status("get_srq_num", srq.number().map(|number| *answer = number))
}

extern "C" fn modify_srq<N: Nic>(srq: &Srq<N>, change: &ibv_srq_attr, mask: u32) -> c_int {
    status("modify_srq", srq.modify(change, mask))
}

extern "C" fn query_srq<N: Nic>(srq: &Srq<N>, answer: &mut ibv_srq_attr) -> c_int {
    status("query_srq", srq.query().map(|attributes| *answer = attributes))
}

extern "C" fn destroy_srq<N: Nic>(srq: Doomed<Srq<N>>) -> c_int {
    srq.after("destroy_srq", Srq::destroy)
}

data_path! {
    fn post_srq_recv or tuned_post_srq_recv(srq: &Srq<N>, first: Option<&ibv_recv_wr>, bad_wr: BadWr<'_, ibv_recv_wr>) {
        let Some(first) = first else { return 0 };
        // SAFETY: the program passes a valid list, and `for_cpu` has picked this function.
        unsafe {
            let first = RecvWr::new(first);
            if TUNED { srq.post_recv_tuned(first, bad_wr) } else { srq.post_recv(first, bad_wr) }
        }
    }
}
