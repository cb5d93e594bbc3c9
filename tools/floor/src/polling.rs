//! The floor's polling entry points.

use crate::memory::{align_function, from_device};
use crate::{Entry, FloorCq, Format};
use ferroce_verbs_abi::*;

pub(crate) fn install<F: Format, const SAFE: bool, const RECEIVE: bool>(
    operations: &mut ibv_context_ops,
    cq: &mut ibv_cq_ex,
) {
    macro_rules! reader {
        ($field:ident) => {{
            unsafe extern "C" fn read<F: Format, const RECEIVE: bool>(cq: *mut ibv_cq_ex) -> u32 {
                align_function();
                F::decode::<RECEIVE>((*cq.cast::<FloorCq>()).current).$field
            }
            Some(read::<F, RECEIVE>)
        }};
    }
    operations.poll_cq = Some(poll::<F, SAFE, RECEIVE>);
    operations.req_notify_cq = Some(arm::<F>);
    *cq = ibv_cq_ex {
        start_poll: Some(start::<F, SAFE, RECEIVE>),
        next_poll: Some(next::<F, SAFE, RECEIVE>),
        end_poll: Some(end::<F, SAFE>),
        read_opcode: reader!(opcode),
        read_byte_len: reader!(length),
        read_imm_data: reader!(immediate),
        read_qp_num: reader!(qpn),
        read_src_qp: reader!(source),
        read_wc_flags: reader!(flags),
        ..Default::default()
    };
}

/// Consumes the next CQE, and gives it with its request's number.
#[inline(always)]
unsafe fn take<F: Format, const SAFE: bool, const RECEIVE: bool>(
    cq: &mut FloorCq,
) -> Option<(*const u8, Entry, u64)> {
    let cqe = F::peek(&cq.ring)?;
    from_device();
    cq.ring.head = cq.ring.head.wrapping_add(1);
    let entry = F::decode::<RECEIVE>(cqe);
    let ring = &mut **cq.by_qpn.get_unchecked((entry.qpn - cq.first_qpn) as usize);
    if RECEIVE && entry.holds_data {
        F::scatter(cqe, ring.entry(entry.index));
    }
    let id = ring.id_place(entry.index).read();
    if SAFE {
        ring.retired = ring.retired.wrapping_add((entry.index.wrapping_sub(ring.retired) & ring.mask) + 1);
    }
    Some((cqe, entry, id))
}

#[inline(never)]
unsafe extern "C" fn poll<F: Format, const SAFE: bool, const RECEIVE: bool>(
    cq: *mut ibv_cq,
    room: i32,
    first: *mut ibv_wc,
) -> i32 {
    align_function();
    let (cq, mut count) = (&mut *cq.cast::<FloorCq>(), 0);
    cq.lock.enter::<SAFE>();
    while let Some((_, entry, id)) = take::<F, SAFE, RECEIVE>(cq) {
        let wc = &mut *first.add(count as usize);
        (wc.wr_id, wc.status, wc.opcode, wc.qp_num, wc.wc_flags) =
            (id, IBV_WC_SUCCESS, entry.opcode, entry.qpn, entry.flags);
        if RECEIVE {
            (wc.byte_len, wc.src_qp) = (entry.length, entry.source);
        }
        count += 1;
        if count == room {
            break;
        }
    }
    if count > 0 {
        F::publish_consumed(cq);
    }
    cq.lock.leave::<SAFE>();
    count
}

/// For a CQ that is expected to be empty.
pub(crate) unsafe extern "C" fn poll_empty<F: Format>(cq: *mut ibv_cq, room: i32, first: *mut ibv_wc) -> i32 {
    align_function();
    F::peek(&(*cq.cast::<FloorCq>()).ring).map_or(0, |_| poll::<F, false, false>(cq, room, first))
}

pub(crate) unsafe extern "C" fn start<F: Format, const SAFE: bool, const RECEIVE: bool>(
    cq: *mut ibv_cq_ex,
    _: *mut ibv_poll_cq_attr,
) -> i32 {
    align_function();
    (*cq.cast::<FloorCq>()).lock.enter::<SAFE>();
    let errno = next::<F, SAFE, RECEIVE>(cq);
    if errno != 0 {
        (*cq.cast::<FloorCq>()).lock.leave::<SAFE>();
    }
    errno
}

#[inline(always)]
unsafe extern "C" fn next<F: Format, const SAFE: bool, const RECEIVE: bool>(cq: *mut ibv_cq_ex) -> i32 {
    align_function();
    let cq = &mut *cq.cast::<FloorCq>();
    let Some((cqe, _, id)) = take::<F, SAFE, RECEIVE>(cq) else { return libc::ENOENT };
    (cq.current, cq.verbs.wr_id) = (cqe, id);
    0
}

unsafe extern "C" fn end<F: Format, const SAFE: bool>(cq: *mut ibv_cq_ex) {
    align_function();
    F::publish_consumed(&*cq.cast());
    (*cq.cast::<FloorCq>()).lock.leave::<SAFE>();
}

unsafe extern "C" fn arm<F: Format>(cq: *mut ibv_cq, _: i32) -> i32 {
    align_function();
    F::arm(&*cq.cast());
    0
}
