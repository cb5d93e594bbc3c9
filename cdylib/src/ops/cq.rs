//! Completion queues, and both polling APIs.

use std::ffi::c_int;
use std::slice;

use ferroce_provider::Error;
use ferroce_provider::hw::{align_function, rarely};
use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::Cq;
use ferroce_verbs_abi::*;

use super::{Doomed, assign, data_path, for_cpu, install, install_for_cpu, ours, pointer, status};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: create_cq create_cq_ex resize_cq modify_cq destroy_cq req_notify_cq cq_event);
    install_for_cpu!(operations: poll_cq tuned_poll_cq);
}

extern "C" fn create_cq<N: Nic>(
    context: &'static Open<N>,
    entries: u32,
    channel: Option<&ibv_comp_channel>,
    vector: u32,
) -> *const Cq<N> {
    let wanted = ibv_cq_init_attr_ex { cqe: entries, comp_vector: vector, ..Default::default() };
    pointer("create_cq", Cq::create(context, &wanted, channel.map(|channel| channel.fd), None, false))
}

pub(super) unsafe extern "C" fn create_cq_ex<N: Nic>(
    context: &'static Open<N>,
    wanted: &ibv_cq_init_attr_ex,
) -> *const Cq<N> {
    let has_parent = wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
    // SAFETY: the program names a channel and a domain of this context.
    let (channel, parent) =
        unsafe { (wanted.channel.as_ref(), has_parent.then(|| ours(wanted.parent_domain)).flatten()) };
    pointer(
        "create_cq_ex",
        Cq::create(context, wanted, channel.map(|channel| channel.fd), parent, true).inspect(|cq| {
            let public = cq.public();
            assign! { public:
                start_poll = for_cpu!(start_poll tuned_start_poll),
                next_poll = for_cpu!(next_poll tuned_next_poll),
                end_poll = end_poll::<N>,
                read_completion_ts = read_completion_ts::<N>,
                read_completion_wallclock_ns = read_completion_wallclock_ns::<N>,
            }
            add_readers::<N>(public);
        }),
    )
}

extern "C" fn resize_cq<N: Nic>(cq: &Cq<N>, entries: c_int) -> c_int {
    status("resize_cq", cq.resize(entries))
}

extern "C" fn modify_cq<N: Nic>(cq: &Cq<N>, change: &ibv_modify_cq_attr) -> c_int {
    status("modify_cq", cq.modify(change))
}

extern "C" fn destroy_cq<N: Nic>(cq: Doomed<Cq<N>>) -> c_int {
    cq.after_with("destroy_cq", Cq::destroy, Cq::free)
}

extern "C" fn req_notify_cq<N: Nic>(cq: &Cq<N>, solicited_only: c_int) -> c_int {
    align_function();
    Error::code(cq.arm(solicited_only != 0))
}

extern "C" fn cq_event<N: Nic>(cq: &Cq<N>) {
    cq.event();
}

data_path! {
    fn poll_cq or tuned_poll_cq(cq: &Cq<N>, room: c_int, completions: *mut ibv_wc) {
        if room <= 0 || completions.is_null() {
            rarely();
            return if room <= 0 { 0 } else { -libc::EINVAL };
        }
        // SAFETY: the program passes room for that many.
        unsafe { cq.poll::<TUNED>(slice::from_raw_parts_mut(completions, room as usize)) }
    }

    fn start_poll or tuned_start_poll(cq: &Cq<N>, options: Option<&ibv_poll_cq_attr>) {
        if let Some(ibv_poll_cq_attr { comp_mask: 1.. }) = options {
            rarely();
            return libc::EINVAL;
        }
        // SAFETY: `for_cpu` has picked this function.
        unsafe { cq.start_poll::<TUNED>() }
    }

    fn next_poll or tuned_next_poll(cq: &Cq<N>) {
        // SAFETY: verbs allows this call only between `ibv_start_poll` and `ibv_end_poll`.
        unsafe { cq.next_poll::<TUNED>() }
    }
}

unsafe extern "C" fn end_poll<N: Nic>(cq: &Cq<N>) {
    align_function();
    // SAFETY: as above.
    unsafe { cq.end_poll() }
}

unsafe extern "C" fn read_completion_ts<N: Nic>(cq: &Cq<N>) -> u64 {
    // SAFETY: as above.
    unsafe { cq.current() }.1
}

unsafe extern "C" fn read_completion_wallclock_ns<N: Nic>(cq: &Cq<N>) -> u64 {
    // SAFETY: as above.
    cq.wall_clock(unsafe { cq.current() }.1)
}

macro_rules! readers {
    ($($name:ident -> $type:ty = $($field:ident).+,)*) => {
        $(unsafe extern "C" fn $name<N: Nic>(cq: &Cq<N>) -> $type {
            // SAFETY: as above. The one union is of two 32-bit integers.
            unsafe { cq.current().0.$($field).+.into() }
        })*

        fn add_readers<N: Nic>(public: *mut ibv_cq_ex) {
            assign!(public: $($name = $name::<N>,)*);
        }
    };
}

readers! {
    read_opcode -> ibv_wc_opcode = opcode,
    read_vendor_err -> u32 = vendor_err,
    read_byte_len -> u32 = byte_len,
    read_imm_data -> u32 = __bindgen_anon_1.imm_data,
    read_qp_num -> u32 = qp_num,
    read_src_qp -> u32 = src_qp,
    read_wc_flags -> u32 = wc_flags,
    read_slid -> u32 = slid,
    read_sl -> u8 = sl,
    read_dlid_path_bits -> u8 = dlid_path_bits,
}
