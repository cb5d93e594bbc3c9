//! The `write` front end (core/uverbs_main.c), and its commands (`uverbs_def_write_intf`).

use std::mem::offset_of;

use ferroce_kernel_abi::uverbs::*;
use zerocopy::IntoBytes;

use super::ioctl::read_bytes;
use super::{Bundle, Call, Handler, Value, address, cq, device, keys, modify_qp, qp, srq, xrc};
use crate::linux::driver::{Driver, module_for};
use crate::linux::memory::ProcessMemory;
use crate::{Errno, Result, require};

const EXTENDED: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED;

struct Command {
    id: u32,
    /// The least lengths of the core's request and response.
    request: usize,
    response: usize,
    /// The bytes after the core's request and response are the driver's.
    has_driver_data: bool,
    handler: Handler,
}

const fn core<Request, Response>(id: u32, handler: Handler) -> Command {
    Command {
        id,
        request: size_of::<Request>(),
        response: size_of::<Response>(),
        has_driver_data: false,
        handler,
    }
}

const fn shared<Request, Response>(id: u32, handler: Handler) -> Command {
    Command { has_driver_data: true, ..core::<Request, Response>(id, handler) }
}

const fn extended(id: u32, request: usize, response: usize, handler: Handler) -> Command {
    Command { id: id | EXTENDED, request, response, has_driver_data: true, handler }
}

/// For the commands whose request is only a handle.
fn destroy<const KIND: u32>(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    call.destroy(driver, KIND, call.arguments.request()?).map(drop)
}

/// Destroys a CQ, QP or SRQ, whose requests have the same layout.
fn destroy_queue<const KIND: u32>(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let events = call.destroy(driver, KIND, call.arguments.request::<ib_uverbs_destroy_cq>()?.cq_handle)?;
    match KIND {
        UVERBS_OBJECT_CQ => call.arguments.respond(events),
        _ => call.arguments.respond(events.async_events_reported),
    }
}

#[rustfmt::skip]
static COMMANDS: &[Command] = &[
    shared::<ib_uverbs_get_context, ib_uverbs_get_context_resp>(IB_USER_VERBS_CMD_GET_CONTEXT, device::get_context),
    core::<ib_uverbs_query_device, ib_uverbs_query_device_resp>(IB_USER_VERBS_CMD_QUERY_DEVICE, device::query),
    extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE, 8, offset_of!(ib_uverbs_ex_query_device_resp, odp_caps), device::query_extended),
    core::<ib_uverbs_query_port, ib_uverbs_query_port_resp>(IB_USER_VERBS_CMD_QUERY_PORT, device::query_port),

    shared::<ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp>(IB_USER_VERBS_CMD_ALLOC_PD, keys::alloc_pd),
    core::<ib_uverbs_dealloc_pd, ()>(IB_USER_VERBS_CMD_DEALLOC_PD, destroy::<UVERBS_OBJECT_PD>),
    shared::<ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp>(IB_USER_VERBS_CMD_REG_MR, keys::register),
    shared::<ib_uverbs_rereg_mr, ib_uverbs_rereg_mr_resp>(IB_USER_VERBS_CMD_REREG_MR, keys::reregister),
    core::<ib_uverbs_dereg_mr, ()>(IB_USER_VERBS_CMD_DEREG_MR, destroy::<UVERBS_OBJECT_MR>),
    shared::<ib_uverbs_alloc_mw, ib_uverbs_alloc_mw_resp>(IB_USER_VERBS_CMD_ALLOC_MW, keys::alloc_window),
    core::<ib_uverbs_dealloc_mw, ()>(IB_USER_VERBS_CMD_DEALLOC_MW, destroy::<UVERBS_OBJECT_MW>),

    shared::<ib_uverbs_create_ah, ib_uverbs_create_ah_resp>(IB_USER_VERBS_CMD_CREATE_AH, address::create_ah),
    core::<ib_uverbs_destroy_ah, ()>(IB_USER_VERBS_CMD_DESTROY_AH, destroy::<UVERBS_OBJECT_AH>),
    core::<ib_uverbs_attach_mcast, ()>(IB_USER_VERBS_CMD_ATTACH_MCAST, address::attach),
    core::<ib_uverbs_detach_mcast, ()>(IB_USER_VERBS_CMD_DETACH_MCAST, address::detach),

    core::<ib_uverbs_create_comp_channel, u32>(IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, cq::create_channel),
    shared::<ib_uverbs_create_cq, ib_uverbs_create_cq_resp>(IB_USER_VERBS_CMD_CREATE_CQ, cq::create_legacy),
    extended(IB_USER_VERBS_EX_CMD_CREATE_CQ, size_of::<ib_uverbs_ex_create_cq>(), size_of::<ib_uverbs_ex_create_cq_resp>(), cq::create_extended),
    shared::<ib_uverbs_resize_cq, ib_uverbs_resize_cq_resp>(IB_USER_VERBS_CMD_RESIZE_CQ, cq::resize),
    extended(IB_USER_VERBS_EX_CMD_MODIFY_CQ, size_of::<ib_uverbs_ex_modify_cq>(), 0, cq::moderate),
    core::<ib_uverbs_destroy_cq, ib_uverbs_destroy_cq_resp>(IB_USER_VERBS_CMD_DESTROY_CQ, destroy_queue::<UVERBS_OBJECT_CQ>),

    shared::<ib_uverbs_create_qp, ib_uverbs_create_qp_resp>(IB_USER_VERBS_CMD_CREATE_QP, qp::create_legacy),
    extended(IB_USER_VERBS_EX_CMD_CREATE_QP, offset_of!(ib_uverbs_ex_create_qp, create_flags), size_of::<ib_uverbs_ex_create_qp_resp>(), qp::create_extended),
    shared::<ib_uverbs_modify_qp, ()>(IB_USER_VERBS_CMD_MODIFY_QP, modify_qp::legacy),
    extended(IB_USER_VERBS_EX_CMD_MODIFY_QP, size_of::<ib_uverbs_modify_qp>(), size_of::<ib_uverbs_ex_modify_qp_resp>(), modify_qp::extended),
    core::<ib_uverbs_query_qp, ib_uverbs_query_qp_resp>(IB_USER_VERBS_CMD_QUERY_QP, qp::query),
    core::<ib_uverbs_destroy_qp, ib_uverbs_destroy_qp_resp>(IB_USER_VERBS_CMD_DESTROY_QP, destroy_queue::<UVERBS_OBJECT_QP>),

    shared::<ib_uverbs_create_srq, ib_uverbs_create_srq_resp>(IB_USER_VERBS_CMD_CREATE_SRQ, srq::create_legacy),
    shared::<ib_uverbs_create_xsrq, ib_uverbs_create_srq_resp>(IB_USER_VERBS_CMD_CREATE_XSRQ, srq::create_extended),
    shared::<ib_uverbs_modify_srq, ()>(IB_USER_VERBS_CMD_MODIFY_SRQ, srq::modify),
    core::<ib_uverbs_query_srq, ib_uverbs_query_srq_resp>(IB_USER_VERBS_CMD_QUERY_SRQ, srq::query),
    core::<ib_uverbs_destroy_srq, ib_uverbs_destroy_srq_resp>(IB_USER_VERBS_CMD_DESTROY_SRQ, destroy_queue::<UVERBS_OBJECT_SRQ>),

    shared::<ib_uverbs_open_xrcd, ib_uverbs_open_xrcd_resp>(IB_USER_VERBS_CMD_OPEN_XRCD, xrc::open_domain),
    core::<ib_uverbs_close_xrcd, ()>(IB_USER_VERBS_CMD_CLOSE_XRCD, destroy::<UVERBS_OBJECT_XRCD>),
    shared::<ib_uverbs_open_qp, ib_uverbs_create_qp_resp>(IB_USER_VERBS_CMD_OPEN_QP, xrc::open_qp),
];

/// `uapi_get_method` in core/rdma_core.h.
fn find(id: u32) -> Result<&'static Command> {
    require(id & !(EXTENDED | IB_USER_VERBS_CMD_COMMAND_MASK) == 0, Errno::INVAL)?;
    COMMANDS.iter().find(|command| command.id == id).ok_or(Errno::OPNOTSUPP)
}

/// The command that an `INVOKE_WRITE` carries, if its buffers are long enough.
fn carried(bundle: &Bundle) -> Result<&'static Command> {
    let command = find(bundle.constant(UVERBS_ATTR_WRITE_CMD)?)?;
    let (request, response) =
        (bundle.bytes(UVERBS_ATTR_CORE_IN).len(), bundle.capacity(UVERBS_ATTR_CORE_OUT));
    // A plain extended `write` may leave the response out. `read` has checked that case.
    require(request >= command.request && (response >= command.response || bundle.by_write), Errno::NOSPC)?;
    Ok(command)
}

/// Whether the bundle is one of the two forms of `GET_CONTEXT`. Fails on a short `write` command.
pub(super) fn opens_context(bundle: &Bundle) -> Result<bool> {
    Ok(match (bundle.object, bundle.method) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => {
            carried(bundle)?.id == IB_USER_VERBS_CMD_GET_CONTEXT
        }
        id => id == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT),
    })
}

pub(super) fn invoke(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let command = carried(call.arguments)?;
    let is_lent =
        || command.id == crate::linux::probe::LENT_COMMAND.load(std::sync::atomic::Ordering::Relaxed);
    require((module_for(call.model()).has_command)(call.linux(), command.id) || is_lent(), Errno::OPNOTSUPP)?;
    (command.handler)(call, driver)
}

/// `ib_uverbs_write` and `verify_hdr`.
pub(super) fn read(bundle: &mut Bundle, user: &ProcessMemory, buffer: u64, count: usize) -> Result<()> {
    const HEADER: usize = size_of::<ib_uverbs_cmd_hdr>();
    const HEADERS: usize = HEADER + size_of::<ib_uverbs_ex_cmd_hdr>();
    (bundle.object, bundle.method, bundle.by_write) =
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, true);
    require(count >= HEADER, Errno::INVAL)?;
    let header: ib_uverbs_cmd_hdr = user.get(buffer)?;
    let command = find(header.command)?;
    let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));

    let (mut input, core_in, response, core_out, driver_out);
    if command.id & EXTENDED != 0 {
        require(count >= HEADERS, Errno::INVAL)?;
        let more: ib_uverbs_ex_cmd_hdr = user.get(buffer + HEADER as u64)?;
        (core_in, core_out, driver_out) =
            (in_words * 8, out_words * 8, usize::from(more.provider_out_words) * 8);
        response = more.response;
        require(core_in + usize::from(more.provider_in_words) * 8 == count - HEADERS, Errno::INVAL)?;
        require(core_in >= command.request, Errno::NOSPC)?;
        require(more.cmd_hdr_reserved == 0 && (response != 0) == (core_out + driver_out != 0), Errno::INVAL)?;
        require(response == 0 || core_out >= command.response, Errno::NOSPC)?;
        input = read_bytes(user, buffer + HEADERS as u64, count - HEADERS)?;
    } else {
        require(in_words * 4 == count, Errno::INVAL)?;
        require(count >= HEADER + command.request && out_words * 4 >= command.response, Errno::NOSPC)?;
        input = read_bytes(user, buffer + HEADER as u64, count - HEADER)?;
        let out = if command.response == 0 { 0 } else { out_words * 4 };
        (core_in, core_out) =
            if command.has_driver_data { (command.request, command.response) } else { (input.len(), out) };
        driver_out = out - core_out;
        response = input.first_chunk().map_or(0, |&first| u64::from_ne_bytes(first));
    }
    let output = |address, capacity| Value::Output { address, capacity, written: None };
    let driver_in = input.split_off(core_in);
    bundle.attributes = vec![
        (UVERBS_ATTR_WRITE_CMD, Value::Input(u64::from(command.id).as_bytes().to_vec())),
        (UVERBS_ATTR_CORE_IN, Value::Input(input)),
        (UVERBS_ATTR_CORE_OUT, output(response, core_out)),
        (UVERBS_ATTR_UHW_IN, Value::Input(driver_in)),
        (UVERBS_ATTR_UHW_OUT, output(response.wrapping_add(core_out as u64), driver_out)),
    ];
    Ok(())
}
