//! The `ibv_wr_*` calls, which go through pointers in the QP itself.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use ferroce_provider::device::Device;
use ferroce_provider::hw::runs_tuned_code;
use ferroce_provider::nic::Nic;
use ferroce_provider::queue::{Opcodes, Refusal, Transport};
use ferroce_provider::verbs::{Builder, Qp};
use ferroce_provider::{Result, decline};
use ferroce_verbs_abi::*;

use super::assign;
use crate::host::{Host, QP_IS_EXTENDED};

/// Refuses operations whose pointer would lie on top of an older libibverbs' own field.
pub fn check_room(device: &Device, declared: Opcodes) -> Result<()> {
    let places = [
        (IBV_WR_ATOMIC_WRITE, offset_of!(ibv_qp_ex, wr_atomic_write)),
        (IBV_WR_FLUSH, offset_of!(ibv_qp_ex, wr_flush)),
    ];
    if places.iter().any(|&(opcode, offset)| declared.has(opcode) && offset >= Host::get().qp_mask_offset) {
        return Err(decline!(
            device,
            libc::EOPNOTSUPP,
            "this libibverbs is too old for an operation in send_ops_flags."
        ));
    }
    Ok(())
}

/// Makes a new QP an extended one.
pub fn add<N: Nic>(qp: &Qp<N>, kind: ibv_qp_type) {
    let public = qp.public.get();
    assign! { public:
        wr_start = start::<N>,
        wr_complete = complete::<N>,
        wr_abort = abort::<N>,
        wr_send_tso = send_tso::<N>,
        wr_atomic_write = atomic_write::<N>,
        wr_flush = flush::<N>,
    }
    general::add_operations::<N>(public, |_| true);
    general::add_setters::<N, 0>(public);
    match kind {
        _ if !N::POSTS_DIRECTLY || !runs_tuned_code() => {}
        IBV_QPT_UD => tuned::add_setters::<N, { Transport::Datagram as u8 }>(public),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => tuned::add_setters::<N, { Transport::Xrc as u8 }>(public),
        _ => {
            tuned::add_operations::<N>(public, |opcode| qp.is_common(opcode));
            tuned::add_setters::<N, { Transport::Connected as u8 }>(public);
        }
    }
    // SAFETY: the QP has room for `verbs_qp`'s mask in any release.
    unsafe { public.byte_add(Host::get().qp_mask_offset).cast::<u64>().write(QP_IS_EXTENDED.into()) };
}

/// A QP between `ibv_wr_start` and the end of its list.
#[repr(transparent)]
struct Started<N: Nic>(&'static Qp<N>);

impl<N: Nic> Started<N> {
    #[inline(always)]
    fn builder(self) -> Builder<'static, N> {
        // SAFETY: only C makes a `Started`, by a call that verbs allows only inside a list.
        unsafe { self.0.builder() }
    }
}

// What each operation adds to its request.

#[inline(always)]
fn with(immediate: u32) -> impl Fn(&mut ibv_send_wr) + Copy {
    move |wr| wr.__bindgen_anon_1.imm_data = immediate
}

#[inline(always)]
fn at(rkey: u32, address: u64) -> impl Fn(&mut ibv_send_wr) + Copy {
    move |wr| (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (address, rkey)
}

#[inline(always)]
fn at_with(rkey: u32, address: u64, immediate: u32) -> impl Fn(&mut ibv_send_wr) + Copy {
    move |wr| {
        at(rkey, address)(wr);
        with(immediate)(wr);
    }
}

#[inline(always)]
fn atomic(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> impl Fn(&mut ibv_send_wr) + Copy {
    move |wr| wr.wr.atomic = ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr, compare_add, swap, rkey }
}

#[inline(always)]
fn binding(mw: *mut ibv_mw, rkey: u32, range: &ibv_mw_bind_info) -> impl Fn(&mut ibv_send_wr) + Copy {
    move |wr| {
        wr.__bindgen_anon_2.bind_mw = ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey, bind_info: *range }
    }
}

unsafe extern "C" fn start<N: Nic>(qp: &Qp<N>) {
    // SAFETY: only a QP that was created has this function.
    unsafe { qp.start_list() }
}

extern "C" fn complete<N: Nic>(qp: Started<N>) -> c_int {
    qp.builder().complete()
}

extern "C" fn abort<N: Nic>(qp: Started<N>) {
    qp.builder().abort();
}

/// No QP of ours has this operation, so the list fails with the reason.
extern "C" fn send_tso<N: Nic>(qp: Started<N>) {
    qp.builder().operation_without_data(IBV_WR_TSO, |_| {});
}

extern "C" fn atomic_write<N: Nic>(qp: Started<N>, rkey: u32, address: u64, value: &[u8; 8]) {
    qp.builder().operation_without_data(IBV_WR_ATOMIC_WRITE, |wr| {
        at(rkey, address)(wr);
        wr.wr.atomic.swap = u64::from_ne_bytes(*value);
    });
}

extern "C" fn flush<N: Nic>(qp: Started<N>, rkey: u32, address: u64, length: u64, kind: u8, level: u8) {
    qp.builder().operation_without_data(IBV_WR_FLUSH, |wr| {
        at(rkey, address)(wr);
        (wr.wr.atomic.swap, wr.wr.atomic.rkey) = (length, u32::from_le_bytes([kind, level, 0, 0]));
    });
}

macro_rules! assign_wanted {
    ($public:ident, $wanted:ident: $($opcode:ident: $field:ident = $function:ident,)*) => {
        $(if $wanted($opcode) {
            assign!($public: $field = $function::<N>,);
        })*
    };
}

/// Defines the calls that may run the encoder. `$operation` and `$key_change` are the builder's methods for them,
/// and `$transport` says, for a `TRANSPORT`, which common path they may take.
macro_rules! encoding_calls {
    ($(#[$features:meta])? $operation:ident, $key_change:ident, $transport:expr) => {
        use super::*;

        /// Adds the changes of a key, and those other operations that are `wanted`.
        pub fn add_operations<N: Nic>(public: *mut ibv_qp_ex, wanted: impl Fn(ibv_wr_opcode) -> bool) {
            assign!(public: wr_bind_mw = bind_mw::<N>, wr_local_inv = local_inv::<N>,);
            assign_wanted! { public, wanted:
                IBV_WR_SEND: wr_send = send,
                IBV_WR_SEND_WITH_IMM: wr_send_imm = send_imm,
                IBV_WR_SEND_WITH_INV: wr_send_inv = send_inv,
                IBV_WR_RDMA_READ: wr_rdma_read = rdma_read,
                IBV_WR_RDMA_WRITE: wr_rdma_write = rdma_write,
                IBV_WR_RDMA_WRITE_WITH_IMM: wr_rdma_write_imm = rdma_write_imm,
                IBV_WR_ATOMIC_CMP_AND_SWP: wr_atomic_cmp_swp = atomic_cmp_swp,
                IBV_WR_ATOMIC_FETCH_AND_ADD: wr_atomic_fetch_add = atomic_fetch_add,
            }
        }

        pub fn add_setters<N: Nic, const TRANSPORT: u8>(public: *mut ibv_qp_ex) {
            assign! { public:
                wr_set_sge = set_sge::<N, TRANSPORT>,
                wr_set_sge_list = set_sge_list::<N, TRANSPORT>,
                wr_set_inline_data = set_inline_data::<N, TRANSPORT>,
                wr_set_inline_data_list = set_inline_data_list::<N, TRANSPORT>,
            }
            if const { is_or_any($transport, Transport::Datagram) } {
                assign!(public: wr_set_ud_addr = set_ud_addr::<N, TRANSPORT>,);
            }
            if const { is_or_any($transport, Transport::Xrc) } {
                assign!(public: wr_set_xrc_srqn = set_xrc_srqn::<N, TRANSPORT>,);
            }
        }

        $(#[$features])?
        extern "C" fn send<N: Nic>(qp: Started<N>) {
            qp.builder().$operation(IBV_WR_SEND, |_| {});
        }

        $(#[$features])?
        extern "C" fn send_imm<N: Nic>(qp: Started<N>, immediate: u32) {
            qp.builder().$operation(IBV_WR_SEND_WITH_IMM, with(immediate));
        }

        $(#[$features])?
        extern "C" fn send_inv<N: Nic>(qp: Started<N>, rkey: u32) {
            qp.builder().$operation(IBV_WR_SEND_WITH_INV, with(rkey));
        }

        $(#[$features])?
        extern "C" fn rdma_read<N: Nic>(qp: Started<N>, rkey: u32, address: u64) {
            qp.builder().$operation(IBV_WR_RDMA_READ, at(rkey, address));
        }

        $(#[$features])?
        extern "C" fn rdma_write<N: Nic>(qp: Started<N>, rkey: u32, address: u64) {
            qp.builder().$operation(IBV_WR_RDMA_WRITE, at(rkey, address));
        }

        $(#[$features])?
        extern "C" fn rdma_write_imm<N: Nic>(qp: Started<N>, rkey: u32, address: u64, immediate: u32) {
            qp.builder().$operation(IBV_WR_RDMA_WRITE_WITH_IMM, at_with(rkey, address, immediate));
        }

        $(#[$features])?
        extern "C" fn atomic_cmp_swp<N: Nic>(qp: Started<N>, rkey: u32, address: u64, compare: u64, swap: u64) {
            qp.builder().$operation(IBV_WR_ATOMIC_CMP_AND_SWP, atomic(rkey, address, compare, swap));
        }

        $(#[$features])?
        extern "C" fn atomic_fetch_add<N: Nic>(qp: Started<N>, rkey: u32, address: u64, add: u64) {
            qp.builder().$operation(IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(rkey, address, add, 0));
        }

        $(#[$features])?
        extern "C" fn bind_mw<N: Nic>(qp: Started<N>, mw: *mut ibv_mw, rkey: u32, range: &ibv_mw_bind_info) {
            qp.builder().$key_change(IBV_WR_BIND_MW, binding(mw, rkey, range));
        }

        $(#[$features])?
        extern "C" fn local_inv<N: Nic>(qp: Started<N>, rkey: u32) {
            qp.builder().$key_change(IBV_WR_LOCAL_INV, with(rkey));
        }

        $(#[$features])?
        extern "C" fn set_ud_addr<N: Nic, const TRANSPORT: u8>(qp: Started<N>, ah: *mut ibv_ah, qpn: u32, qkey: u32) {
            let target = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah, remote_qpn: qpn, remote_qkey: qkey };
            qp.builder().set_target($transport, |wr| wr.wr.ud = target);
        }

        $(#[$features])?
        extern "C" fn set_xrc_srqn<N: Nic, const TRANSPORT: u8>(qp: Started<N>, number: u32) {
            qp.builder().set_target($transport, |wr| wr.qp_type.xrc.remote_srqn = number);
        }

        $(#[$features])?
        extern "C" fn set_sge<N: Nic, const TRANSPORT: u8>(qp: Started<N>, lkey: u32, addr: u64, length: u32) {
            qp.builder().set_sge($transport, lkey, addr, length);
        }

        $(#[$features])?
        unsafe extern "C" fn set_sge_list<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            count: usize,
            list: *const ibv_sge,
        ) {
            // SAFETY: the program passes that many.
            unsafe { qp.builder().set_gather($transport, count, list) }
        }

        $(#[$features])?
        unsafe extern "C" fn set_inline_data<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            addr: *mut c_void,
            length: usize,
        ) {
            // SAFETY: the program passes that many bytes.
            unsafe { qp.builder().set_inline($transport, addr, length) }
        }

        $(#[$features])?
        unsafe extern "C" fn set_inline_data_list<N: Nic, const TRANSPORT: u8>(
            qp: Started<N>,
            count: usize,
            list: *const ibv_data_buf,
        ) {
            let list = if count == 0 { std::ptr::dangling() } else { list };
            if list.is_null() || count > c_int::MAX as usize {
                return qp.builder().refuse(if list.is_null() { Refusal::NullPointer } else { Refusal::TooManySges });
            }
            // SAFETY: the program passes that many pieces, each of readable bytes.
            unsafe { qp.builder().set_inline_list($transport, std::slice::from_raw_parts(list, count)) }
        }
    };
}

const fn is_or_any(transport: Option<Transport>, wanted: Transport) -> bool {
    match transport {
        Some(transport) => transport as u8 == wanted as u8,
        None => true,
    }
}

/// For any QP on any CPU.
mod general {
    encoding_calls!(operation, operation_without_data, None);
}

/// The operations are for connected QPs. Each transport has its own setters, without the others' branches.
mod tuned {
    encoding_calls! {
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
        connected_operation, connected_key_change, Some(Transport::numbered(TRANSPORT))
    }
}
