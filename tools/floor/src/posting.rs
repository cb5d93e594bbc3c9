//! The floor's send entry points.

use crate::guard::demand;
use crate::memory::{align_function, opaque};
use crate::{Data, FloorQp, Format, LastWqe, PartialWqe, Request};
use crate::{MIXED, RequestKind, data};
use ferroce_verbs_abi::*;
use std::ffi::c_void;
use std::hint::select_unpredictable;
use std::marker::PhantomData;
use std::slice::from_raw_parts;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32;

/// `ibv_post_send` and the `ibv_wr_*` table for one kind of request, if it has a floor.
pub(crate) fn entry_points<F: Format, const SAFE: bool>(
    request_kind: RequestKind,
) -> Option<(PostSend, ibv_qp_ex)> {
    use data::*;
    macro_rules! shapes {
        ($(($transport:ident, $opcode:ident, $data:ident),)*) => {
            match (request_kind.transport, request_kind.opcode, request_kind.data) {
                $(($transport, $opcode, $data) => Some(Sends::<F, SAFE, $transport, $opcode, $data>::entry_points()),)*
                _ => None,
            }
        };
    }
    shapes! {
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE, ONE),
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE, SEVERAL),
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, ONE),
        (IBV_QPT_RC, IBV_WR_SEND, ONE),
        (IBV_QPT_RC, IBV_WR_SEND, INLINE),
        (IBV_QPT_RC, IBV_WR_SEND_WITH_IMM, ONE),
        (IBV_QPT_RC, IBV_WR_RDMA_READ, ONE),
        (IBV_QPT_RC, MIXED, ANY),
        (IBV_QPT_UC, IBV_WR_SEND, ONE),
        (IBV_QPT_UD, IBV_WR_SEND, ONE),
    }
}

struct Sends<F, const SAFE: bool, const TRANSPORT: u32, const OPCODE: u32, const DATA: u8>(PhantomData<F>);

/// Defines `ibv_wr_*` functions that save their arguments for the data setter that follows. With mixed opcodes the
/// setter does not know the opcode, so they begin the WQE themselves.
macro_rules! operations {
    ($($name:ident $(is $opcode:ident)? ($($argument:ident: $type:ty $(=> $field:ident)?),*);)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            align_function();
            let qp = &mut *qp.cast::<FloorQp>();
            if OPCODE == MIXED {
                let request = Request { $(opcode: $opcode,)? $($($field: $argument,)?)* ..Self::named(qp, Request::default()) };
                qp.opened = Self::open(qp, &request);
            } else {
                $($(qp.request.$field = $argument;)?)*
            }
        }
    )*};
}

impl<F: Format, const SAFE: bool, const TRANSPORT: u32, const OPCODE: u32, const DATA: u8>
    Sends<F, SAFE, TRANSPORT, OPCODE, DATA>
{
    const IS_INLINE: bool = DATA == data::INLINE;

    #[inline(always)]
    unsafe fn open(qp: &mut FloorQp, request: &Request) -> PartialWqe {
        demand(!SAFE || qp.sender.has_room(&qp.send, qp.send.head));
        let start = qp.send.head;
        qp.send.id_place(start).write(request.id);
        F::open::<TRANSPORT>(qp, start, request)
    }

    #[inline(always)]
    unsafe fn close(
        qp: &mut FloorQp,
        opened: PartialWqe,
        pieces: &[ibv_sge],
        (inline, scalar): (bool, bool),
    ) -> LastWqe {
        match DATA {
            _ if !SAFE => {}
            data::ANY | data::SEVERAL => demand(qp.sender.takes_count(pieces)),
            _ => demand(qp.sender.takes(&pieces[0], inline)),
        }
        F::close::<TRANSPORT>(qp, opened, Data { pieces, inline, scalar, mixed: OPCODE == MIXED })
    }

    /// Checks that a request is of the kind that this was compiled for, but for being signaled.
    #[inline(always)]
    fn check_shape(wr: &ibv_send_wr) {
        let flags = wr.send_flags & !IBV_SEND_SIGNALED;
        if DATA == data::ANY {
            demand(wr.opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD);
            return demand(flags & !IBV_SEND_INLINE == 0);
        }
        demand(wr.opcode == OPCODE);
        demand(flags == if Self::IS_INLINE { IBV_SEND_INLINE } else { 0 });
        demand(DATA == data::SEVERAL || wr.num_sge == 1);
    }

    unsafe extern "C" fn post_send(
        qp: *mut ibv_qp,
        first: *mut ibv_send_wr,
        _: *mut *mut ibv_send_wr,
    ) -> i32 {
        align_function();
        let qp = &mut *qp.cast::<FloorQp>();
        qp.sender.lock.enter::<SAFE>();
        if !(*first).next.is_null() {
            std::hint::cold_path();
            return Self::post_list(qp, &*first);
        }
        let only = Self::write_described(qp, &*first);
        Self::publish(qp, true, only);
        0
    }

    /// Not inlined, so that the loop keeps the queue's fields in registers.
    #[inline(never)]
    unsafe fn post_list(qp: &mut FloorQp, mut wr: &ibv_send_wr) -> i32 {
        align_function();
        loop {
            let last = Self::write_described(qp, wr);
            let Some(next) = wr.next.as_ref() else {
                Self::publish(qp, false, last);
                return opaque(0) as i32;
            };
            wr = next;
        }
    }

    #[inline(always)]
    unsafe fn publish(qp: &mut FloorQp, is_alone: bool, last: LastWqe) {
        F::ring(qp, is_alone, last);
        qp.sender.lock.leave::<SAFE>();
    }

    #[inline(always)]
    unsafe fn write_described(qp: &mut FloorQp, wr: &ibv_send_wr) -> LastWqe {
        if SAFE {
            Self::check_shape(wr);
        }
        let opcode = if OPCODE == MIXED { wr.opcode } else { OPCODE };
        std::hint::assert_unchecked(OPCODE != MIXED || opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD);
        let atomic = matches!(opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
        let request = Request {
            id: wr.wr_id,
            opcode,
            flags: wr.send_flags,
            word: wr.__bindgen_anon_1.imm_data,
            address: wr.wr.rdma.remote_addr,
            rkey: select_unpredictable(atomic, wr.wr.atomic.rkey, wr.wr.rdma.rkey),
            compare_add: wr.wr.atomic.compare_add,
            swap: wr.wr.atomic.swap,
            mixed: OPCODE == MIXED,
            remote_qpn: wr.wr.ud.remote_qpn,
        };
        let pieces = if matches!(DATA, data::ONE | data::INLINE) { 1 } else { wr.num_sge as usize };
        let inline = Self::IS_INLINE || DATA == data::ANY && wr.send_flags & IBV_SEND_INLINE != 0;
        let pieces = from_raw_parts(wr.sg_list, pieces);
        let opened = Self::open(qp, &request);
        Self::close(qp, opened, pieces, (inline, false))
    }

    fn entry_points() -> (PostSend, ibv_qp_ex) {
        let builder = ibv_qp_ex {
            wr_start: Some(Self::start),
            wr_complete: Some(Self::complete),
            wr_send: Some(Self::send),
            wr_send_imm: Some(Self::send_immediate),
            wr_rdma_write: Some(Self::rdma_write),
            wr_rdma_write_imm: Some(Self::write_immediate),
            wr_rdma_read: Some(Self::read),
            wr_atomic_cmp_swp: Some(Self::compare_swap),
            wr_atomic_fetch_add: Some(Self::fetch_add),
            wr_set_ud_addr: Some(Self::set_address),
            wr_set_sge: Some(Self::set_sge),
            wr_set_sge_list: Some(Self::set_sge_list),
            wr_set_inline_data: Some(Self::set_inline),
            ..Default::default()
        };
        (Self::post_send, builder)
    }

    operations! {
        send is IBV_WR_SEND ();
        send_immediate is IBV_WR_SEND_WITH_IMM (word: u32 => word);
        rdma_write is IBV_WR_RDMA_WRITE (rkey: u32 => rkey, address: u64 => address);
        write_immediate is IBV_WR_RDMA_WRITE_WITH_IMM (rkey: u32 => rkey, address: u64 => address, word: u32 => word);
        read is IBV_WR_RDMA_READ (rkey: u32 => rkey, address: u64 => address);
        compare_swap is IBV_WR_ATOMIC_CMP_AND_SWP (rkey: u32 => rkey, address: u64 => address, compare: u64 => compare_add, swap: u64 => swap);
        fetch_add is IBV_WR_ATOMIC_FETCH_AND_ADD (rkey: u32 => rkey, address: u64 => address, add: u64 => compare_add);
        set_address (_ah: *mut ibv_ah, qpn: u32 => remote_qpn, _qkey: u32);
    }

    /// Adds the `wr_id` and `wr_flags` that the program has stored in the QP.
    #[inline(always)]
    fn named(qp: &FloorQp, request: Request) -> Request {
        Request { id: qp.verbs.wr_id, flags: qp.verbs.wr_flags, opcode: OPCODE, mixed: false, ..request }
    }

    #[inline(always)]
    unsafe fn finish(qp: *mut ibv_qp_ex, pieces: &[ibv_sge], inline: bool, scalar: bool) {
        let qp = &mut *qp.cast::<FloorQp>();
        let opened = if OPCODE == MIXED { qp.opened } else { Self::open(qp, &Self::named(qp, qp.request)) };
        qp.last = Self::close(qp, opened, pieces, (inline, scalar));
    }

    unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
        align_function();
        Self::finish(qp, &[ibv_sge { addr, length, lkey }], false, true);
    }

    unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, pieces: *const ibv_sge) {
        align_function();
        Self::finish(qp, from_raw_parts(pieces, count), false, false);
    }

    unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, address: *mut c_void, length: usize) {
        align_function();
        Self::finish(qp, &[ibv_sge { addr: address as u64, length: length as u32, lkey: 0 }], true, false);
    }

    unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
        align_function();
        let qp = &mut *qp.cast::<FloorQp>();
        qp.sender.lock.enter::<SAFE>();
        qp.list_start = qp.send.head;
    }

    unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> i32 {
        align_function();
        let qp = &mut *qp.cast::<FloorQp>();
        Self::publish(qp, qp.last.start == qp.list_start, qp.last);
        0
    }
}
