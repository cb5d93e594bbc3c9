//! The `ibv_wr_*` calls, which go through pointers in the QP itself.

use std::ffi::c_int;
use std::mem::offset_of;
use std::slice;

use ferroce_provider::ffi::{AddressHandle, Destination, SendWr, Sge, Transport, sge_list};
use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{Builder, Qp};
use ferroce_provider::{
    Device, Opcodes, Refusal, Result, align_function, decline, map_inlined, rarely, runs_tuned_code,
};
use ferroce_verbs_abi::*;

use super::assign;
use super::memory::c_array;
use crate::host::{Host, QP_IS_EXTENDED};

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
pub fn add<N: Nic>(host: &Host, qp: &Qp<N>) {
    let public = qp.base.public.get();
    assign! { public:
        wr_start = start::<N>,
        wr_complete = complete::<N>,
        wr_abort = abort::<N>,
        wr_send_tso = send_tso::<N>,
        wr_atomic_write = atomic_write::<N>,
        wr_flush = flush::<N>,
    }
    general_operations::add::<N>(public);
    general_setters::add::<N>(public);
    if const { N::POSTS_DIRECTLY } && runs_tuned_code() {
        tuned_setters::add::<N>(public);
        match qp.transport() {
            Transport::Connected => {
                quick_operations::add::<N, CONNECTED>(qp);
                assign!(public: wr_set_inline_data = quick_set_inline_data::<N>,);
            }
            Transport::Datagram => quick_operations::add::<N, DATAGRAM>(qp),
            Transport::Xrc => quick_operations::add::<N, XRC>(qp),
        }
    }
    // SAFETY: the QP has room for `verbs_qp`'s mask in any release.
    unsafe { public.byte_add(host.qp_mask_offset).cast::<u64>().write(QP_IS_EXTENDED.into()) };
}

/// A QP between `ibv_wr_start` and the end of its batch. Only C makes one, by a call that verbs allows only there.
#[repr(transparent)]
struct Started<N: Nic>(&'static Qp<N>);

impl<N: Nic> Started<N> {
    #[inline(always)]
    fn builder(&mut self) -> Builder<'_, N> {
        // SAFETY: the call is inside the batch, and the builder borrows its only `Started`.
        unsafe { self.0.builder() }
    }

    /// Gives `operation` the request that has this `opcode` and whatever `operands` adds.
    ///
    /// # Safety
    /// Handles that `operands` adds must be null or live.
    #[inline(always)]
    unsafe fn with_request<'b, R>(
        &'b mut self,
        (transport, opcode): (Transport, ibv_wr_opcode),
        operands: impl FnOnce(&mut ibv_send_wr),
        operation: impl FnOnce(Builder<'b, N>, SendWr<'_, N::Address>) -> R,
    ) -> R {
        let mut wr = self.0.current_request(opcode);
        operands(&mut wr);
        // SAFETY: the caller's promise. The request has no SGEs, and no datagram has operands.
        operation(self.builder(), unsafe { SendWr::new(&wr, transport) })
    }

    /// Starts a request whose `operands` are integers.
    #[inline(always)]
    fn operation(mut self, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) {
        // SAFETY: they have no handles.
        unsafe { self.with_request((self.0.transport(), opcode), operands, Builder::operation) }
    }
}

/// The transports, as a function can be generic over them.
const CONNECTED: u8 = 0;
const DATAGRAM: u8 = 1;
const XRC: u8 = 2;
const TRANSPORTS: [Transport; 3] = [Transport::Connected, Transport::Datagram, Transport::Xrc];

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

extern "C" fn start<N: Nic>(qp: &Qp<N>) {
    align_function();
    qp.start_batch();
}

extern "C" fn complete<N: Nic>(qp: Started<N>) -> c_int {
    align_function();
    // SAFETY: the call is inside the batch.
    unsafe { qp.0.complete_batch() }
}

extern "C" fn abort<N: Nic>(qp: Started<N>) {
    // SAFETY: the call is inside the batch.
    unsafe { qp.0.abort_batch() }
}

/// No QP of ours has this operation, so the batch fails with the reason.
extern "C" fn send_tso<N: Nic>(qp: Started<N>) {
    qp.operation(IBV_WR_TSO, |_| {});
}

extern "C" fn atomic_write<N: Nic>(qp: Started<N>, rkey: u32, address: u64, value: &[u8; 8]) {
    qp.operation(IBV_WR_ATOMIC_WRITE, |wr| {
        at(rkey, address)(wr);
        wr.wr.atomic.swap = u64::from_ne_bytes(*value);
    });
}

extern "C" fn flush<N: Nic>(qp: Started<N>, rkey: u32, address: u64, length: u64, kind: u8, level: u8) {
    qp.operation(IBV_WR_FLUSH, |wr| {
        at(rkey, address)(wr);
        (wr.wr.atomic.swap, wr.wr.atomic.rkey) = (length, u32::from_le_bytes([kind, level, 0, 0]));
    });
}

/// Defines the operations in both modules, and the functions that add them. A quick one has its opcode
/// and its transport as constants, and leaves what is unusual to the general one.
macro_rules! operations {
    ($($field:ident = $name:ident($($argument:ident: $type:ty),*): $opcode:ident, $operands:expr;)*) => {
        mod general_operations {
            use super::*;

            pub fn add<N: Nic>(public: *mut ibv_qp_ex) {
                assign!(public: $($field = $name::<N>,)*);
            }

            $(#[inline(never)]
            pub unsafe extern "C" fn $name<N: Nic>(mut qp: Started<N>, $($argument: $type),*) {
                // SAFETY: the program names a window and a region of this context.
                unsafe { qp.with_request((qp.0.transport(), $opcode), $operands, #[inline(always)] |builder, wr| builder.operation(wr)) }
            })*
        }

        mod quick_operations {
            use super::*;

            pub fn add<N: Nic, const TRANSPORT: u8>(qp: &Qp<N>) {
                let (public, quick) = (qp.base.public.get(), qp.quick_operations());
                assign!(public: wr_set_sge = quick_set_sge::<N, TRANSPORT>,);
                $(if const { TRANSPORT != DATAGRAM || Opcodes::SEND.has($opcode) } && quick.has($opcode) {
                    assign!(public: $field = $name::<N, TRANSPORT>,);
                })*
            }

            $(#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
            unsafe extern "C" fn $name<N: Nic, const TRANSPORT: u8>(mut qp: Started<N>, $($argument: $type),*) {
                align_function();
                let kind = (TRANSPORTS[TRANSPORT as usize], $opcode);
                // SAFETY: the program names a window and a region of this context.
                unsafe {
                    if qp.with_request(kind, $operands, #[inline(always)] |builder, wr| builder.quick_operation(wr)).is_none() {
                        rarely();
                        general_operations::$name(qp, $($argument),*);
                    }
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

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
extern "C" fn quick_set_sge<N: Nic, const TRANSPORT: u8>(
    mut qp: Started<N>,
    lkey: u32,
    addr: u64,
    length: u32,
) {
    align_function();
    if qp.builder().quick_set_sge(TRANSPORTS[TRANSPORT as usize], Sge::new(addr, length, lkey)).is_none() {
        rarely();
        tuned_setters::set_sge(qp, lkey, addr, length);
    }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
unsafe extern "C" fn quick_set_inline_data<N: Nic>(mut qp: Started<N>, addr: *const u8, length: usize) {
    align_function();
    // SAFETY: the program passes that many bytes.
    unsafe {
        let is_short = !addr.is_null() && length <= qp.builder().max_inline() as usize;
        if !is_short || qp.builder().quick_set_inline_data(slice::from_raw_parts(addr, length)).is_none() {
            rarely();
            tuned_setters::set_inline_data(qp, addr, length);
        }
    }
}

/// Defines the setters that take any data.
macro_rules! setters {
    ($(#[$features:meta])?) => {
        use super::*;

        pub fn add<N: Nic>(public: *mut ibv_qp_ex) {
            assign! { public:
                wr_set_sge = set_sge::<N>,
                wr_set_sge_list = set_sge_list::<N>,
                wr_set_inline_data = set_inline_data::<N>,
                wr_set_inline_data_list = set_inline_data_list::<N>,
                wr_set_ud_addr = set_ud_addr::<N>,
                wr_set_xrc_srqn = set_xrc_srqn::<N>,
            }
        }

        $(#[$features])?
        extern "C" fn set_ud_addr<N: Nic>(mut qp: Started<N>, ah: Option<&AddressHandle<N::Address>>, qpn: u32, qkey: u32) {
            align_function();
            match Destination::datagram(ah, qpn, qkey) {
                Ok(destination) => qp.builder().set_destination(destination),
                Err(refusal) => qp.builder().refuse(refusal, 0),
            }
        }

        $(#[$features])?
        extern "C" fn set_xrc_srqn<N: Nic>(mut qp: Started<N>, srqn: u32) {
            qp.builder().set_destination(Destination::XrcSrq(srqn));
        }

        $(#[$features])?
        #[inline(never)]
        pub extern "C" fn set_sge<N: Nic>(mut qp: Started<N>, lkey: u32, addr: u64, length: u32) {
            match qp.builder() {
                mut builder if builder.max_sge() == 0 => builder.refuse(Refusal::TooManySges, 1),
                mut builder => builder.set_sges(&[ibv_sge { addr, length, lkey }]),
            }
        }

        $(#[$features])?
        unsafe extern "C" fn set_sge_list<N: Nic>(mut qp: Started<N>, count: usize, list: *const ibv_sge) {
            let mut builder = qp.builder();
            // SAFETY: the program passes that many.
            match unsafe { sge_list(list, count, builder.max_sge()) } {
                Ok(sges) => builder.set_sges(sges),
                Err(refusal) => builder.refuse(refusal, count as i64),
            }
        }

        $(#[$features])?
        #[inline(never)]
        pub unsafe extern "C" fn set_inline_data<N: Nic>(mut qp: Started<N>, addr: *const u8, length: usize) {
            // SAFETY: the program passes that many bytes.
            qp.builder().set_inline_data(length as u64, map_inlined(&[()], #[inline(always)] |()| unsafe { &*c_array(addr, length) }));
        }

        $(#[$features])?
        unsafe extern "C" fn set_inline_data_list<N: Nic>(mut qp: Started<N>, count: usize, list: *const ibv_data_buf) {
            if list.is_null() && count != 0 || count > c_int::MAX as usize {
                return qp.builder().refuse(if list.is_null() { Refusal::NullPointer } else { Refusal::TooManySges }, count as i64);
            }
            // SAFETY: the program passes that many pieces, each of readable bytes.
            unsafe {
                let list = &*c_array(list, count);
                let length = list.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.length as u64));
                qp.builder().set_inline_data(length, map_inlined(list, #[inline(always)] |piece| &*c_array(piece.addr.cast(), piece.length)));
            }
        }
    };
}

/// For any CPU.
mod general_setters {
    setters!();
}

/// For a CPU that runs tuned code.
mod tuned_setters {
    setters!(#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]);
}
