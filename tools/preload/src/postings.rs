//! Reads from a program's calls what a strict card's findings say of each request: its `wr_id` and its call site.

use std::cell::RefCell;
use std::ffi::c_int;
use std::iter::successors;

use ferroce_emulator::Few;
use ferroce_emulator::linux::strict::WorkRequest;
use ferroce_verbs_abi::{IBV_SEND_INLINE, ibv_qp_ex, ibv_recv_wr, ibv_send_wr, ibv_sge};

thread_local! {
    /// The requests that this thread has built since `ibv_wr_start`, each with its QP.
    static BUILT: RefCell<Vec<(*const ibv_qp_ex, WorkRequest)>> = const { RefCell::new(Vec::new()) };
}

/// The requests of a list that a post has accepted.
///
/// # Safety
/// `first` and `bad` must be the arguments of a post that gave `result`.
unsafe fn accepted<'a, T: 'a>(
    first: *const T,
    bad: *const *const T,
    result: c_int,
    next: fn(&T) -> *const T,
) -> impl Iterator<Item = &'a T> {
    // SAFETY: the provider has just walked the same list, and has set `bad` if it failed.
    unsafe {
        let refused = if result == 0 { None } else { bad.as_ref().copied() };
        successors(first.as_ref(), move |&wr| next(wr).as_ref())
            .take_while(move |&wr| Some(std::ptr::from_ref(wr)) != refused)
    }
}

/// The address of the first byte in a list of SGEs, if there is one.
///
/// # Safety
/// The list must have `count` SGEs.
pub unsafe fn first_address(list: *const ibv_sge, count: usize) -> Option<u64> {
    // SAFETY: the caller vouches for the list.
    (0..count).map(|index| unsafe { &*list.add(index) }).find(|sge| sge.length > 0).map(|sge| sge.addr)
}

/// # Safety
/// The arguments must be those of an `ibv_post_recv` or `ibv_post_srq_recv` that gave `result`.
pub unsafe fn accepted_receives<'a>(
    first: usize,
    bad: usize,
    result: c_int,
) -> impl Iterator<Item = &'a ibv_recv_wr> {
    // SAFETY: the caller vouches for them.
    unsafe { accepted(first as *const ibv_recv_wr, bad as _, result, |wr| wr.next) }
}

/// # Safety
/// The arguments must be those of an `ibv_post_recv` or `ibv_post_srq_recv` that gave `result`.
pub unsafe fn of_receives(first: usize, bad: usize, result: c_int) -> Few<WorkRequest> {
    // SAFETY: the caller vouches for the list, and the provider has accepted these SGEs.
    unsafe {
        let describe = |wr: &ibv_recv_wr| {
            let address = first_address(wr.sg_list, wr.num_sge.max(0) as usize)?;
            Some(WorkRequest { wr_id: wr.wr_id, address: Some(address) })
        };
        accepted_receives(first, bad, result).filter_map(describe).collect()
    }
}

/// # Safety
/// The arguments must be those of an `ibv_post_send` that gave `result`.
pub unsafe fn of_sends(first: usize, bad: usize, result: c_int) -> Few<WorkRequest> {
    use ferroce_verbs_abi::{IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ, IBV_WR_SEND_WITH_INV};
    // SAFETY: the caller vouches for the list, and the provider has accepted the SGEs of the opcodes that have data.
    unsafe {
        let describe = |wr: &ibv_send_wr| {
            let has_response = (IBV_WR_RDMA_READ..=IBV_WR_ATOMIC_FETCH_AND_ADD).contains(&wr.opcode);
            (wr.opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_SEND_WITH_INV).then_some(())?;
            let address = first_address(wr.sg_list, wr.num_sge.max(0) as usize)?;
            let is_inline = wr.send_flags & IBV_SEND_INLINE != 0 && !has_response;
            Some(WorkRequest { wr_id: wr.wr_id, address: (!is_inline).then_some(address) })
        };
        accepted(first as *const ibv_send_wr, bad as _, result, |wr| wr.next).filter_map(describe).collect()
    }
}

/// Notes that the request being built on `qp` has got its data. Inline data has no `address`.
///
/// # Safety
/// This thread must be between `ibv_wr_start` and `ibv_wr_complete` on `qp`.
pub unsafe fn note_built(qp: *const ibv_qp_ex, address: Option<u64>) {
    // SAFETY: the caller vouches for the QP.
    let request = WorkRequest { wr_id: unsafe { (*qp).wr_id }, address };
    let _ = BUILT.try_with(|built| built.borrow_mut().push((qp, request)));
}

/// Takes what this thread has built on `qp`.
pub fn take_built(qp: *const ibv_qp_ex) -> Few<WorkRequest> {
    let take = |built: &RefCell<Vec<_>>| {
        built.borrow_mut().extract_if(.., |(on, _)| *on == qp).map(|(_, request)| request).collect()
    };
    BUILT.try_with(take).unwrap_or_default()
}
