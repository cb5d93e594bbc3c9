//! The floor's receive entry points.

use crate::guard::demand;
use crate::memory::{align_function, opaque};
use crate::{FloorQp, Format};
use ferroce_verbs_abi::*;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::slice::from_raw_parts;

/// In place of a number of SGEs.
const ANY: usize = usize::MAX;

/// For receives that have so many `sges`.
pub(crate) fn install<F: Format, const SAFE: bool>(operations: &mut ibv_context_ops, sges: u8) {
    match sges {
        0 => install_shape::<F, SAFE, 0>(operations),
        1 => install_shape::<F, SAFE, 1>(operations),
        2 => install_shape::<F, SAFE, 2>(operations),
        _ => install_shape::<F, SAFE, ANY>(operations),
    }
}

fn install_shape<F: Format, const SAFE: bool, const SGES: usize>(operations: &mut ibv_context_ops) {
    operations.post_recv = Some(Shape::<F, SAFE, false, SGES>::post);
    operations.post_srq_recv = Some(Shape::<F, SAFE, true, SGES>::post);
}

struct Shape<F, const SAFE: bool, const SRQ: bool, const SGES: usize>(PhantomData<F>);

impl<F: Format, const SAFE: bool, const SRQ: bool, const SGES: usize> Shape<F, SAFE, SRQ, SGES> {
    #[inline(always)]
    unsafe fn write(qp: &mut FloorQp, head: u32, wr: &ibv_recv_wr) -> u32 {
        let pieces = from_raw_parts(wr.sg_list, if SGES == ANY { wr.num_sge as usize } else { SGES });
        if SAFE {
            demand(if SGES == ANY { qp.receiver.takes_count(pieces) } else { wr.num_sge as usize == SGES });
            demand(SGES != 1 || qp.receiver.takes(&pieces[0], false));
            demand(qp.receiver.has_room(&qp.receive, head));
        }
        qp.receive.id_place(head).write(wr.wr_id);
        if SGES == 2 {
            F::receive::<SRQ, true>(qp, head, pieces)
        } else {
            F::receive::<SRQ, false>(qp, head, pieces)
        }
        head.wrapping_add(1)
    }

    #[inline(always)]
    unsafe fn publish(qp: &mut FloorQp, head: u32) {
        qp.receive.head = head;
        F::publish_receives::<SRQ>(qp);
        qp.receiver.lock.leave::<SAFE>();
    }

    /// Apart, it keeps the queue's fields in registers.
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
