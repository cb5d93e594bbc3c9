//! The floor's receive entry points.

use crate::guard::demand;
use crate::memory::{align_function, opaque};
use crate::{FloorQp, Format};
use ferroce_verbs_abi::*;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::slice::from_raw_parts;

/// Installs the entry points for receives of exactly one SGE, or else of any number.
pub(crate) fn install<F: Format, const SAFE: bool>(operations: &mut ibv_context_ops, one_sge: bool) {
    if one_sge {
        operations.post_recv = Some(Receives::<F, SAFE, false, true>::post);
        operations.post_srq_recv = Some(Receives::<F, SAFE, true, true>::post);
    } else {
        operations.post_recv = Some(Receives::<F, SAFE, false, false>::post);
        operations.post_srq_recv = Some(Receives::<F, SAFE, true, false>::post);
    }
}

struct Receives<F, const SAFE: bool, const SRQ: bool, const ONE_SGE: bool>(PhantomData<F>);

impl<F: Format, const SAFE: bool, const SRQ: bool, const ONE_SGE: bool> Receives<F, SAFE, SRQ, ONE_SGE> {
    #[inline(always)]
    unsafe fn write(qp: &mut FloorQp, head: u32, wr: &ibv_recv_wr) -> u32 {
        let pieces = from_raw_parts(wr.sg_list, if ONE_SGE { 1 } else { wr.num_sge as usize });
        if SAFE {
            demand(if ONE_SGE { wr.num_sge == 1 } else { qp.receiver.takes_count(pieces) });
            demand(!ONE_SGE || qp.receiver.takes(&pieces[0], false));
            demand(qp.receiver.has_room(&qp.receive, head));
        }
        qp.receive.id_place(head).write(wr.wr_id);
        F::receive::<SRQ>(qp, head, pieces);
        head.wrapping_add(1)
    }

    #[inline(always)]
    unsafe fn publish(qp: &mut FloorQp, head: u32) {
        qp.receive.head = head;
        F::publish_receives::<SRQ>(qp);
        qp.receiver.lock.leave::<SAFE>();
    }

    /// Not inlined, so that the loop keeps the queue's fields in registers.
    #[inline(never)]
    unsafe fn post_list(qp: &mut FloorQp, first: &ibv_recv_wr) -> i32 {
        align_function();
        let list = std::iter::successors(Some(first), |wr| wr.next.as_ref());
        let head = list.fold(qp.receive.head, |head, wr| Self::write(qp, head, wr));
        Self::publish(qp, head);
        opaque(0) as i32
    }

    unsafe extern "C" fn post<Queue>(
        queue: *mut Queue,
        first: *mut ibv_recv_wr,
        _: *mut *mut ibv_recv_wr,
    ) -> i32 {
        align_function();
        let qp = &mut *queue.byte_sub(if SRQ { offset_of!(FloorQp, srq) } else { 0 }).cast::<FloorQp>();
        qp.receiver.lock.enter::<SAFE>();
        if !(*first).next.is_null() {
            std::hint::cold_path();
            return Self::post_list(qp, &*first);
        }
        let head = Self::write(qp, qp.receive.head, &*first);
        Self::publish(qp, head);
        0
    }
}
