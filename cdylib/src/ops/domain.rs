//! Domains of all kinds, and address handles.

use std::ffi::c_int;

use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{Ah, Pd, Td, Xrcd};
use ferroce_provider::{Allocator, refuse};
use ferroce_verbs_abi::*;

use super::{Doomed, install, ours, pointer};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: alloc_pd dealloc_pd import_pd unimport_pd alloc_parent_domain alloc_td dealloc_td);
    install!(operations: open_xrcd close_xrcd create_ah destroy_ah);
}

extern "C" fn alloc_pd<N: Nic>(context: &'static Open<N>) -> *const Pd<N> {
    pointer("alloc_pd", Pd::alloc(context))
}

extern "C" fn dealloc_pd<N: Nic>(pd: Doomed<Pd<N>>) -> c_int {
    pd.after("dealloc_pd", Pd::destroy)
}

extern "C" fn import_pd<N: Nic>(context: &'static Open<N>, handle: u32) -> *const Pd<N> {
    pointer("import_pd", Pd::import(context, handle))
}

extern "C" fn unimport_pd<N: Nic>(pd: Doomed<Pd<N>>) {
    pd.after("unimport_pd", Pd::unimport);
}

unsafe extern "C" fn alloc_parent_domain<N: Nic>(
    context: &Open<N>,
    wanted: &ibv_parent_domain_init_attr,
) -> *const Pd<N> {
    let given = |bit: u32| wanted.comp_mask & bit != 0;
    let argument =
        if given(IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) { wanted.pd_context } else { std::ptr::null_mut() };
    let callbacks =
        given(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS).then(|| wanted.alloc.zip(wanted.free)).flatten();
    // SAFETY: the program names domains of this context, and callbacks that are an allocator.
    let (pd, thread, allocator) = unsafe {
        (
            ours::<Pd<N>, _>(wanted.pd),
            ours(wanted.td),
            callbacks.map(|(alloc, free)| Allocator::new(argument, alloc, free)),
        )
    };
    let pd =
        pd.ok_or_else(|| refuse!(context.device, libc::EINVAL, "a parent domain needs a protection domain."));
    pointer("alloc_parent_domain", pd.and_then(|pd| pd.alloc_parent(thread, allocator, wanted.comp_mask)))
}

extern "C" fn alloc_td<N: Nic>(context: &'static Open<N>, wanted: &ibv_td_init_attr) -> *const Td<N> {
    pointer("alloc_td", Td::alloc(context, wanted))
}

extern "C" fn dealloc_td<N: Nic>(td: Doomed<Td<N>>) -> c_int {
    td.after("dealloc_td", Td::destroy)
}

extern "C" fn open_xrcd<N: Nic>(context: &'static Open<N>, wanted: &ibv_xrcd_init_attr) -> *const Xrcd<N> {
    pointer("open_xrcd", Xrcd::open(context, wanted))
}

extern "C" fn close_xrcd<N: Nic>(xrcd: Doomed<Xrcd<N>>) -> c_int {
    xrcd.after("close_xrcd", Xrcd::destroy)
}

extern "C" fn create_ah<N: Nic>(pd: &'static Pd<N>, wanted: &ibv_ah_attr) -> *const Ah<N> {
    pointer("create_ah", Ah::create(pd, wanted))
}

extern "C" fn destroy_ah<N: Nic>(ah: Doomed<Ah<N>>) -> c_int {
    ah.after("destroy_ah", Ah::destroy)
}
