//! The `ibv_wr_*` calls, which go through pointers in the QP itself.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use ferroce_provider::device::Device;
use ferroce_provider::hw::{align_function, rarely, runs_tuned_code};
use ferroce_provider::nic::Nic;
use ferroce_provider::queue::{Opcodes, Refusal, Target, Transport};
use ferroce_provider::verbs::{Builder, Qp};
use ferroce_provider::{Result, decline};
use ferroce_verbs_abi::*;

use super::assign;
use crate::host::{Host, QP_IS_EXTENDED};

const CONNECTED: u8 = Transport::Connected as u8;

/// Refuses operations whose pointer would lie on top of an older libibverbs' own field.
pub fn check_room(host: &Host, device: &Device, declared: Opcodes) -> Result<()> {
    let places = [
        (IBV_WR_ATOMIC_WRITE, offset_of!(ibv_qp_ex, wr_atomic_write)),
        (IBV_WR_FLUSH, offset_of!(ibv_qp_ex, wr_flush)),
    ];
    if places.iter().any(|&(opcode, offset)| declared.has(opcode) && offset >= host.qp_mask_offset) {
        return Err(decline!(
            device,
            libc::EOPNOTSUPP,
            "this libibverbs is too old for an operation in send_ops_flags."
        ));
    }
    Ok(())
}

/// Makes a new QP an extended one.
pub fn add<N: Nic>(host: &Host, qp: &Qp<N>, kind: ibv_qp_type) {
    let public = qp.public.get();
    assign! { public:
        wr_start = start::<N>,
        wr_complete = complete::<N>,
        wr_abort = abort::<N>,
        wr_send_tso = send_tso::<N>,
        wr_atomic_write = atomic_write::<N>,
        wr_flush = flush::<N>,
    }
    general_operations::add::<N>(public);
    general_setters::add::<N, 0>(public);
    match kind {
        _ if !N::POSTS_DIRECTLY || !runs_tuned_code() => {}
        IBV_QPT_UD => tune::<N, { Transport::Datagram as u8 }>(qp),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => tune::<N, { Transport::Xrc as u8 }>(qp),
        _ => tune::<N, CONNECTED>(qp),
    }
    // SAFETY: the QP has room for `verbs_qp`'s mask in any release.
    unsafe { public.byte_add(host.qp_mask_offset).cast::<u64>().write(QP_IS_EXTENDED.into()) };
}

fn tune<N: Nic, const TRANSPORT: u8>(qp: &Qp<N>) {
    tuned_operations::add::<N, TRANSPORT>(qp);
    let public = qp.public.get();
    tuned_setters::add::<N, TRANSPORT>(public);
    if TRANSPORT == CONNECTED {
        assign! { public:
            wr_set_inline_data = set_short_inline_data::<N>,
            wr_set_inline_data_list = set_inline_pair::<N>,
        }
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
unsafe extern "C" fn set_short_inline_data<N: Nic>(qp: Started<N>, addr: *mut c_void, length: usize) {
    align_function();
    // SAFETY: the program passes that many bytes.
    unsafe {
        if qp.builder().set_short_inline(addr, length).is_none() {
            rarely();
            tuned_setters::set_inline_data::<N, CONNECTED>(qp, addr, length);
        }
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
unsafe extern "C" fn set_inline_pair<N: Nic>(qp: Started<N>, count: usize, list: *const ibv_data_buf) {
    align_function();
    // SAFETY: the program passes that many pieces, each of readable bytes.
    unsafe {
        let pair = if count == 2 { list.cast::<[ibv_data_buf; 2]>().as_ref() } else { None };
        if pair.and_then(|pair| qp.builder().set_short_pair(pair)).is_none() {
            rarely();
            tuned_setters::set_inline_data_list::<N, CONNECTED>(qp, count, list);
        }
    }
}

/// A QP between `ibv_wr_start` and the end of its list.
#[repr(transparent)]
struct Started<N: Nic>(&'static Qp<N>);

impl<N: Nic> Started<N> {
    #[inline(always)]
    fn builder(&self) -> Builder<'static, N> {
        // SAFETY: only C makes a `Started`, by a call that verbs allows only inside a list.
        unsafe { self.0.builder() }
    }
}

// What each operation adds to its request.

#[inline(always)]
fn with(immediate: u32) -> impl Fn(&mut ibv_send_wr) {
    move |wr| wr.__bindgen_anon_1.imm_data = immediate
}

#[inline(always)]
fn at(rkey: u32, address: u64) -> impl Fn(&mut ibv_send_wr) {
    move |wr| (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (address, rkey)
}

#[inline(always)]
fn at_with(rkey: u32, address: u64, immediate: u32) -> impl Fn(&mut ibv_send_wr) {
    move |wr| {
        at(rkey, address)(wr);
        with(immediate)(wr);
    }
}

#[inline(always)]
fn atomic(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> impl Fn(&mut ibv_send_wr) {
    move |wr| wr.wr.atomic = ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr, compare_add, swap, rkey }
}

#[inline(always)]
fn binding(mw: *mut ibv_mw, rkey: u32, range: &ibv_mw_bind_info) -> impl Fn(&mut ibv_send_wr) {
    move |wr| {
        wr.__bindgen_anon_2.bind_mw = ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey, bind_info: *range }
    }
}

unsafe extern "C" fn start<N: Nic>(qp: &Qp<N>) {
    align_function();
    // SAFETY: only a QP that was created has this function.
    unsafe { qp.start_list() }
}

extern "C" fn complete<N: Nic>(qp: Started<N>) -> c_int {
    align_function();
    qp.builder().complete()
}

extern "C" fn abort<N: Nic>(qp: Started<N>) {
    qp.builder().abort();
}

/// No QP of ours has this operation, so the list fails with the reason.
extern "C" fn send_tso<N: Nic>(qp: Started<N>) {
    qp.builder().operation(IBV_WR_TSO, |_| {});
}

extern "C" fn atomic_write<N: Nic>(qp: Started<N>, rkey: u32, address: u64, value: &[u8; 8]) {
    qp.builder().operation(IBV_WR_ATOMIC_WRITE, |wr| {
        at(rkey, address)(wr);
        wr.wr.atomic.swap = u64::from_ne_bytes(*value);
    });
}

extern "C" fn flush<N: Nic>(qp: Started<N>, rkey: u32, address: u64, length: u64, kind: u8, level: u8) {
    qp.builder().operation(IBV_WR_FLUSH, |wr| {
        at(rkey, address)(wr);
        (wr.wr.atomic.swap, wr.wr.atomic.rkey) = (length, u32::from_le_bytes([kind, level, 0, 0]));
    });
}

/// Defines the operations in both modules, and the functions that add them. A tuned one leaves what is unusual to the
/// general one.
macro_rules! operations {
    ($($field:ident = $name:ident($($argument:ident: $type:ty),*): $opcode:ident, $operands:expr;)*) => {
        mod general_operations {
            use super::*;

            pub fn add<N: Nic>(public: *mut ibv_qp_ex) {
                assign!(public: $($field = $name::<N>,)*);
            }

            $(#[inline(never)]
            pub extern "C" fn $name<N: Nic>(qp: Started<N>, $($argument: $type),*) {
                qp.builder().operation($opcode, $operands);
            })*
        }

        mod tuned_operations {
            use super::*;

            pub fn add<N: Nic, const TRANSPORT: u8>(qp: &Qp<N>) {
                let public = qp.public.get();
                $(if const { is_tuned(Transport::numbered(TRANSPORT), $opcode) } && qp.is_common($opcode) {
                    assign!(public: $field = $name::<N, TRANSPORT>,);
                })*
            }

            $(#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
            extern "C" fn $name<N: Nic, const TRANSPORT: u8>(qp: Started<N>, $($argument: $type),*) {
                align_function();
                if qp.builder().common_operation(Transport::numbered(TRANSPORT), $opcode, $operands).is_none() {
                    rarely();
                    general_operations::$name(qp, $($argument),*);
                }
            })*
        }
    };
}

operations! {
    wr_send = send(): IBV_WR_SEND, |_| {};
    wr_send_imm = send_imm(immediate: u32): IBV_WR_SEND_WITH_IMM, with(immediate);
    wr_send_inv = send_inv(rkey: u32): IBV_WR_SEND_WITH_INV, with(rkey);
    wr_rdma_read = rdma_read(rkey: u32, address: u64): IBV_WR_RDMA_READ, at(rkey, address);
    wr_rdma_write = rdma_write(rkey: u32, address: u64): IBV_WR_RDMA_WRITE, at(rkey, address);
    wr_rdma_write_imm = rdma_write_imm(rkey: u32, address: u64, immediate: u32):
        IBV_WR_RDMA_WRITE_WITH_IMM, at_with(rkey, address, immediate);
    wr_atomic_cmp_swp = atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64):
        IBV_WR_ATOMIC_CMP_AND_SWP, atomic(rkey, address, compare, swap);
    wr_atomic_fetch_add = atomic_fetch_add(rkey: u32, address: u64, add: u64):
        IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(rkey, address, add, 0);
    wr_bind_mw = bind_mw(mw: *mut ibv_mw, rkey: u32, range: &ibv_mw_bind_info): IBV_WR_BIND_MW, binding(mw, rkey, range);
    wr_local_inv = local_inv(rkey: u32): IBV_WR_LOCAL_INV, with(rkey);
}

const fn is_tuned(transport: Transport, opcode: ibv_wr_opcode) -> bool {
    match transport {
        Transport::Connected => true,
        Transport::Datagram => Opcodes::SEND.has(opcode),
        Transport::Xrc => !Opcodes::WINDOW.has(opcode),
    }
}

/// Defines the setters. `$transport` says, for a `TRANSPORT`, which common path they may take.
macro_rules! setters {
    ($transport:expr $(, #[$features:meta])?) => {
        use super::*;

        pub fn add<N: Nic, const TRANSPORT: u8>(public: *mut ibv_qp_ex) {
            assign! { public:
                wr_set_sge = set_sge::<N, TRANSPORT>,
                wr_set_sge_list = set_sge_list::<N, TRANSPORT>,
                wr_set_inline_data = set_inline_data::<N, TRANSPORT>,
                wr_set_inline_data_list = set_inline_data_list::<N, TRANSPORT>,
                wr_set_ud_addr = set_ud_addr::<N>,
                wr_set_xrc_srqn = set_xrc_srqn::<N>,
            }
        }

        $(#[$features])?
        unsafe extern "C" fn set_ud_addr<N: Nic>(qp: Started<N>, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
            align_function();
            // SAFETY: the program names an address handle of this context.
            qp.builder().set_target(unsafe { Target::datagram(ah, qpn, qkey) });
        }

        $(#[$features])?
        extern "C" fn set_xrc_srqn<N: Nic>(qp: Started<N>, number: u32) {
            align_function();
            qp.builder().set_target(Ok(Target::Srq(number)));
        }

        $(#[$features])?
        extern "C" fn set_sge<N: Nic, const TRANSPORT: u8>(qp: Started<N>, lkey: u32, addr: u64, length: u32) {
            align_function();
            qp.builder().set_sge($transport, lkey, addr, length);
        }

        $(#[$features])?
        unsafe extern "C" fn set_sge_list<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            count: usize,
            list: *const ibv_sge,
        ) {
            align_function();
            // SAFETY: the program passes that many.
            unsafe { qp.builder().set_gather($transport, count, list) }
        }

        $(#[$features])?
        #[inline(never)]
        pub unsafe extern "C" fn set_inline_data<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            addr: *mut c_void,
            length: usize,
        ) {
            align_function();
            // SAFETY: the program passes that many bytes.
            unsafe { qp.builder().set_inline($transport, addr, length) }
        }

        $(#[$features])?
        #[inline(never)]
        pub unsafe extern "C" fn set_inline_data_list<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            count: usize,
            list: *const ibv_data_buf,
        ) {
            align_function();
            let list = if count == 0 { std::ptr::dangling() } else { list };
            if list.is_null() || count > c_int::MAX as usize {
                return qp.builder().refuse(if list.is_null() { Refusal::NullPointer } else { Refusal::TooManySges });
            }
            // SAFETY: the program passes that many pieces, each of readable bytes.
            unsafe { qp.builder().set_inline_list($transport, std::slice::from_raw_parts(list, count)) }
        }
    };
}

/// For any QP on any CPU.
mod general_setters {
    setters!(None);
}

/// Each transport has its own, without the others' branches.
mod tuned_setters {
    setters! {
        Some(Transport::numbered(TRANSPORT)),
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    }
}
