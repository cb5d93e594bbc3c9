//! Questions about the device.

use std::ffi::c_int;

use ferroce_provider::nic::Nic;
use ferroce_provider::{explain, refuse};
use ferroce_verbs_abi::*;

use super::{install, status, write_prefix};
use crate::context::Open;
use crate::slots::Operations;

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: query_device query_device_ex query_port query_port_speed query_rt_values async_event);
}

/// libibverbs shows us each event on its way to the program.
unsafe extern "C" fn async_event<N: Nic>(context: &Open<N>, event: &ibv_async_event) {
    // SAFETY: each is called only for an event that is about such an object, which lives until that is acknowledged.
    let (qp_num, cq) =
        unsafe { (|| (*event.element.qp).qp_num, || ((*event.element.cq).handle, (*event.element.cq).cqe)) };
    explain::event::happened(context.device, event.event_type, &qp_num, &cq);
}

unsafe extern "C" fn query_device<N: Nic>(context: &Open<N>, answer: *mut ibv_device_attr) -> c_int {
    // SAFETY: the extended structure starts with this one.
    unsafe { query_device_ex(context, None, answer.cast(), size_of::<ibv_device_attr>()) }
}

unsafe extern "C" fn query_device_ex<N: Nic>(
    context: &Open<N>,
    input: Option<&ibv_query_device_ex_input>,
    answer: *mut ibv_device_attr_ex,
    room: usize,
) -> c_int {
    if room < size_of::<ibv_device_attr>() || input.is_some_and(|input| input.comp_mask != 0) {
        return status(
            "query_device_ex",
            Err(refuse!(
                context.device,
                libc::EINVAL,
                "ibv_query_device_ex needs a comp_mask of 0, and room for its answer."
            )),
        );
    }
    // SAFETY: the caller gives the size of its structure.
    status(
        "query_device_ex",
        context.query_device().map(|attributes| unsafe { write_prefix(answer, room, &attributes) }),
    )
}

unsafe extern "C" fn query_port<N: Nic>(context: &Open<N>, port: u8, answer: *mut ibv_port_attr) -> c_int {
    let room = context.host.port_attr_bytes();
    // SAFETY: libibverbs passes a structure of its own release's size.
    status(
        "query_port",
        context
            .device
            .kernel
            .query_port(port)
            .map(|attributes| unsafe { write_prefix(answer, room, &attributes) }),
    )
}

extern "C" fn query_port_speed<N: Nic>(context: &Open<N>, port: u32, answer: &mut u64) -> c_int {
    let speed = context.if_supported("query of a port's speed", context.device.kernel.query_port_speed(port));
    status("query_port_speed", speed.map(|speed| *answer = speed))
}

extern "C" fn query_rt_values<N: Nic>(context: &Open<N>, values: &mut ibv_values_ex) -> c_int {
    status("query_rt_values", context.query_clock(values))
}
