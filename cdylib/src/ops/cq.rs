//! Completion queues, and both polling APIs.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Deref;
use std::slice;

use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{Cq, ExtendedCq};
use ferroce_provider::{Error, align_function, heap, rarely};
use ferroce_verbs_abi::*;

use super::{assign, data_path, for_cpu, install, install_for_cpu, ours, pointer, status};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: create_cq create_cq_ex resize_cq modify_cq destroy_cq req_notify_cq cq_event);
    install_for_cpu!(operations: poll_cq tuned_poll_cq);
}

/// A CQ as C passes it. Unlike other objects, it has its public structure behind our own fields.
#[repr(transparent)]
pub(super) struct CqPointer<T>(*const ibv_cq, PhantomData<T>);

impl<T> Clone for CqPointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for CqPointer<T> {}

impl<N: Nic> Deref for CqPointer<Cq<N>> {
    type Target = Cq<N>;

    #[inline(always)]
    fn deref(&self) -> &Cq<N> {
        // SAFETY: only C makes a `CqPointer`, by passing a live CQ to a function of its back end.
        unsafe { Cq::from_public(self.0) }
    }
}

impl<N: Nic> Deref for CqPointer<ExtendedCq<N>> {
    type Target = ExtendedCq<N>;

    #[inline(always)]
    fn deref(&self) -> &ExtendedCq<N> {
        // SAFETY: only C makes a `CqPointer`, and only an extended CQ has the functions that take this kind.
        unsafe { ExtendedCq::from_public(self.0) }
    }
}

/// Follows a pointer in a structure of the program's to one of our CQs.
///
/// # Safety
/// It must be null, or point at a live CQ of this back end.
pub(super) unsafe fn named_cq<N: Nic>(public: *mut ibv_cq) -> Option<&'static Cq<N>> {
    // SAFETY: the caller's promise.
    (!public.is_null()).then(|| unsafe { Cq::from_public(public) })
}

extern "C" fn create_cq<N: Nic>(
    context: &'static Open<N>,
    entries: u32,
    channel: Option<&ibv_comp_channel>,
    vector: u32,
) -> *const ibv_cq {
    let cq = Cq::create(context, entries, channel.map(|channel| channel.fd), vector);
    pointer("create_cq", cq.map(|cq| &cq.public)).cast()
}

pub(super) unsafe extern "C" fn create_cq_ex<N: Nic>(
    context: &'static Open<N>,
    wanted: &ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    let has_parent = wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
    // SAFETY: the program names a channel and a domain of this context.
    let (channel, parent) =
        unsafe { (wanted.channel.as_ref(), has_parent.then(|| ours(wanted.parent_domain)).flatten()) };
    let cq = ExtendedCq::create(context, wanted, channel.map(|channel| channel.fd), parent)
        .map(ExtendedCq::public);
    if let Ok(public) = cq.map(|public| public.get()) {
        assign! { public:
            start_poll = for_cpu!(start_poll tuned_start_poll),
            next_poll = for_cpu!(next_poll tuned_next_poll),
            end_poll = end_poll::<N>,
            read_completion_wallclock_ns = read_completion_wallclock_ns::<N>,
        }
        add_readers::<N>(public);
    }
    pointer("create_cq_ex", cq).cast_mut().cast()
}

extern "C" fn resize_cq<N: Nic>(cq: CqPointer<Cq<N>>, entries: c_int) -> c_int {
    status("resize_cq", cq.resize(entries))
}

extern "C" fn modify_cq<N: Nic>(cq: CqPointer<Cq<N>>, change: &ibv_modify_cq_attr) -> c_int {
    status("modify_cq", cq.modify(change))
}

extern "C" fn destroy_cq<N: Nic>(cq: CqPointer<Cq<N>>) -> c_int {
    // SAFETY: this call ends the CQ's life.
    status("destroy_cq", cq.destroy().map(|()| unsafe { heap::free::<Cq<N>>(&*cq) }))
}

extern "C" fn req_notify_cq<N: Nic>(cq: CqPointer<Cq<N>>, solicited_only: c_int) -> c_int {
    align_function();
    Error::code(cq.arm(solicited_only != 0))
}

extern "C" fn cq_event<N: Nic>(cq: CqPointer<Cq<N>>) {
    cq.event();
}

data_path! {
    fn poll_cq or tuned_poll_cq(cq: CqPointer<Cq<N>>, room: c_int, wcs: *mut ibv_wc) {
        if room <= 0 || wcs.is_null() {
            rarely();
            return if room <= 0 { 0 } else { -libc::EINVAL };
        }
        // SAFETY: the program passes room for that many, and `for_cpu` has picked this function. The room may hold
        // anything: an `ibv_wc` is all integers, and no field is read before it has been written.
        unsafe {
            let wcs = slice::from_raw_parts_mut(wcs, room as usize);
            if TUNED { cq.poll_tuned(wcs) } else { cq.poll(wcs) }
        }
    }

    fn start_poll or tuned_start_poll(cq: CqPointer<ExtendedCq<N>>, options: Option<&ibv_poll_cq_attr>) {
        if let Some(ibv_poll_cq_attr { comp_mask: 1.. }) = options {
            rarely();
            return libc::EINVAL;
        }
        // SAFETY: `for_cpu` has picked this function.
        #[allow(unused_unsafe, reason = "on aarch64 every CPU runs tuned code")]
        if TUNED { unsafe { cq.start_poll_tuned() } } else { cq.start_poll() }
    }

    fn next_poll or tuned_next_poll(cq: CqPointer<ExtendedCq<N>>) {
        // SAFETY: verbs allows this call only inside a polling session, and `for_cpu` has picked this function.
        unsafe { cq.next_poll::<TUNED>() }
    }
}

unsafe extern "C" fn end_poll<N: Nic>(cq: CqPointer<ExtendedCq<N>>) {
    align_function();
    // SAFETY: verbs allows this call only to the program's own polling session.
    unsafe { cq.end_poll() }
}

unsafe extern "C" fn read_completion_wallclock_ns<N: Nic>(cq: CqPointer<ExtendedCq<N>>) -> u64 {
    // SAFETY: verbs allows this call only inside a polling session.
    cq.cq.wall_clock(unsafe { cq.current() }.timestamp)
}

macro_rules! readers {
    ($($name:ident -> $type:ty = $($field:ident).+,)*) => {
        $(unsafe extern "C" fn $name<N: Nic>(cq: CqPointer<ExtendedCq<N>>) -> $type {
            // SAFETY: verbs allows this call only inside a polling session. The one union is of two 32-bit integers.
            unsafe { cq.current().$($field).+.into() }
        })*

        fn add_readers<N: Nic>(public: *mut ibv_cq_ex) {
            assign!(public: $($name = $name::<N>,)*);
        }
    };
}

readers! {
    read_opcode -> ibv_wc_opcode = wc.opcode,
    read_vendor_err -> u32 = wc.vendor_err,
    read_byte_len -> u32 = wc.byte_len,
    read_imm_data -> u32 = wc.__bindgen_anon_1.imm_data,
    read_qp_num -> u32 = wc.qp_num,
    read_src_qp -> u32 = wc.src_qp,
    read_wc_flags -> u32 = wc.wc_flags,
    read_slid -> u32 = wc.slid,
    read_sl -> u8 = wc.sl,
    read_dlid_path_bits -> u8 = wc.dlid_path_bits,
    read_completion_ts -> u64 = timestamp,
    read_cvlan -> u16 = cvlan,
}
