//! The data path under `FERROCE_LOG=debug`. These functions take the place of the plain ones, which so need no test.

use std::ffi::c_int;
use std::{ptr, slice};

use ferroce_provider::Device;
use ferroce_provider::explain::trace;
use ferroce_provider::nic::Nic;
use ferroce_provider::report::{Level, enabled};
use ferroce_provider::verbs::{BadWr, Cq, ExtendedCq, Qp, QpBase, Srq};
use ferroce_verbs_abi::*;

use super::cq::CqPointer;
use super::memory::c_array;
use super::{assign, install};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    if enabled(Level::Debug) {
        install!(operations: post_send post_recv post_srq_recv poll_cq create_qp_ex create_cq_ex);
    }
}

/// Also traces `ibv_wr_complete`, on a QP that has it.
unsafe extern "C" fn create_qp_ex<N: Nic>(
    context: &'static Open<N>,
    attributes: &mut ibv_qp_init_attr_ex,
) -> *const Qp<N> {
    // SAFETY: the program's own call, passed on. It gives a new QP or null.
    let qp = unsafe { super::qp::create_qp_ex(context, attributes).as_ref() };
    if let Some(qp) = qp.filter(|_| attributes.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0) {
        let public = qp.base.public.get();
        assign!(public: wr_complete = wr_complete::<N>,);
    }
    qp.map_or(ptr::null(), ptr::from_ref)
}

/// Also traces `ibv_start_poll` and `ibv_next_poll`.
unsafe extern "C" fn create_cq_ex<N: Nic>(
    context: &'static Open<N>,
    wanted: &ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the program's own call, passed on.
    let public = unsafe { super::cq::create_cq_ex(context, wanted) };
    if !public.is_null() {
        assign!(public: start_poll = start_poll::<N>, next_poll = next_poll::<N>,);
    }
    public
}

unsafe extern "C" fn post_send<N: Nic>(
    qp: &QpBase<N>,
    first: Option<&ibv_send_wr>,
    bad_wr: BadWr<'_, ibv_send_wr>,
) -> c_int {
    // SAFETY: the program's own call, passed on.
    let outcome = unsafe { super::qp::post_send::<N>(qp, first, bad_wr) };
    qp.with_queues().inspect(|qp| qp.trace_sends());
    outcome
}

unsafe extern "C" fn wr_complete<N: Nic>(qp: &Qp<N>) -> c_int {
    // SAFETY: verbs allows this call only inside a batch.
    let outcome = unsafe { qp.complete_batch() };
    qp.trace_sends();
    outcome
}

/// Runs `post` on a list of receives, and shows those that it took.
///
/// # Safety
/// `first` must start a valid list.
unsafe fn receives(
    (device, qp): (&Device, Option<u32>),
    first: Option<&ibv_recv_wr>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
    post: &dyn Fn(&mut *mut ibv_recv_wr) -> c_int,
) -> c_int {
    let (mut next, mut end) = (first.map_or(ptr::null(), ptr::from_ref), ptr::null_mut());
    let outcome = post(&mut end);
    while next != end {
        // SAFETY: the request was accepted, so it and its SGEs are valid.
        let (wr, scatter) = unsafe { (&*next, &*c_array((*next).sg_list, (*next).num_sge as usize)) };
        trace::receive(device, qp, wr.wr_id, scatter);
        next = wr.next;
    }
    if let (Some(bad_wr), false) = (bad_wr, end.is_null()) {
        *bad_wr = end;
    }
    outcome
}

unsafe extern "C" fn post_recv<N: Nic>(
    qp: &QpBase<N>,
    first: Option<&ibv_recv_wr>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> c_int {
    // SAFETY: the program's own call, passed on.
    unsafe {
        let queue = (qp.context.device, Some(qp.qp_num()));
        receives(queue, first, bad_wr, &|end| super::qp::post_recv::<N>(qp, first, Some(end)))
    }
}

unsafe extern "C" fn post_srq_recv<N: Nic>(
    srq: &Srq<N>,
    first: Option<&ibv_recv_wr>,
    bad_wr: BadWr<'_, ibv_recv_wr>,
) -> c_int {
    // SAFETY: the program's own call, passed on.
    unsafe {
        receives((srq.context.device, None), first, bad_wr, &|end| {
            super::srq::post_srq_recv::<N>(srq, first, Some(end))
        })
    }
}

unsafe extern "C" fn poll_cq<N: Nic>(cq: CqPointer<Cq<N>>, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the program's own call, passed on.
    let count = unsafe { super::cq::poll_cq::<N>(cq, room, completions) };
    if count > 0 {
        // SAFETY: that many have been filled in.
        let filled = unsafe { slice::from_raw_parts(completions, count as usize) };
        filled.iter().for_each(|completion| trace::completion(cq.context.device, completion));
    }
    count
}

fn stepped<N: Nic>(cq: CqPointer<ExtendedCq<N>>, outcome: c_int) -> c_int {
    if outcome == 0 {
        // SAFETY: a step that succeeds leaves this thread inside the poll.
        trace::completion(cq.cq.context.device, &unsafe { cq.current() }.wc);
    }
    outcome
}

extern "C" fn start_poll<N: Nic>(cq: CqPointer<ExtendedCq<N>>, options: Option<&ibv_poll_cq_attr>) -> c_int {
    // SAFETY: the general path runs on any CPU.
    stepped(cq, unsafe { super::cq::start_poll::<N>(cq, options) })
}

unsafe extern "C" fn next_poll<N: Nic>(cq: CqPointer<ExtendedCq<N>>) -> c_int {
    // SAFETY: the program's own call, passed on.
    stepped(cq, unsafe { super::cq::next_poll::<N>(cq) })
}
