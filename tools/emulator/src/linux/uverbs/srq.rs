//! Shared receive queues (core/uverbs_cmd.c, core/uverbs_std_types_srq.c).

use ferroce_kernel_abi::uverbs::*;
use zerocopy::FromZeros;

use super::limits::Limited;
use super::objects::Events;
use super::{Call, xrc};
use crate::fabric::Srq;
use crate::linux::driver::Driver;
use crate::{Errno, Result, require};

fn create(
    call: &mut Call,
    driver: &mut dyn Driver,
    request: &ib_uverbs_create_xsrq,
    events: Events,
) -> Result<ib_uverbs_create_srq_resp> {
    let mut srq =
        Srq { device: call.device, max_wr: request.max_wr, max_sge: request.max_sge, ..Srq::new_zeroed() };
    match request.srq_type {
        IB_UVERBS_SRQT_BASIC => {}
        IB_UVERBS_SRQT_XRC => {
            xrc::require_support(call)?;
            srq.xrc_domain = call.parent(UVERBS_OBJECT_XRCD, request.xrcd_handle)?;
            srq.cq = call.parent(UVERBS_OBJECT_CQ, request.cq_handle)?;
        }
        _ => return Err(Errno::OPNOTSUPP),
    }
    srq.pd = call.parent(UVERBS_OBJECT_PD, request.pd_handle)?;
    call.reserve(Limited::Srq)?;
    let (number, me) = (call.machine.fabric.srqs.vacant()?, call.machine.me);
    driver.create_srq(call, number, &mut srq)?;
    call.machine.fabric.srqs.put(number, me, srq);
    Ok(ib_uverbs_create_srq_resp {
        srq_handle: call.insert_queue(UVERBS_OBJECT_SRQ, number, events)?,
        max_wr: srq.max_wr,
        max_sge: srq.max_sge,
        srqn: if srq.xrc_domain == 0 { 0 } else { number },
        driver_data: [],
    })
}

pub(super) fn create_legacy(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let ib_uverbs_create_srq { user_handle, pd_handle, max_wr, max_sge, .. } = call.arguments.request()?;
    let request = ib_uverbs_create_xsrq { pd_handle, max_wr, max_sge, ..Default::default() };
    let response = create(call, driver, &request, Events::to_default_file(user_handle))?;
    call.arguments.respond(response)
}

pub(super) fn create_extended(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let request: ib_uverbs_create_xsrq = call.arguments.request()?;
    let response = create(call, driver, &request, Events::to_default_file(request.user_handle))?;
    call.arguments.respond(response)
}

pub(super) fn create_method(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let arguments = &*call.arguments;
    let request = ib_uverbs_create_xsrq {
        srq_type: arguments.constant(UVERBS_ATTR_CREATE_SRQ_TYPE)?,
        pd_handle: arguments.need_handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)?,
        max_wr: arguments.get(UVERBS_ATTR_CREATE_SRQ_MAX_WR),
        max_sge: arguments.get(UVERBS_ATTR_CREATE_SRQ_MAX_SGE),
        xrcd_handle: arguments.handle(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE).unwrap_or(u32::MAX),
        cq_handle: arguments.handle(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE).unwrap_or(u32::MAX),
        ..Default::default()
    };
    require(request.srq_type <= IB_UVERBS_SRQT_TM, Errno::INVAL)?;
    let events = Events::from_attributes(
        arguments,
        UVERBS_ATTR_CREATE_SRQ_USER_HANDLE,
        UVERBS_ATTR_CREATE_SRQ_EVENT_FD,
    )?;
    let response = create(call, driver, &request, events)?;
    call.arguments.put_created(UVERBS_ATTR_CREATE_SRQ_HANDLE, response.srq_handle);
    call.arguments.put(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &response.max_wr);
    call.arguments.put(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &response.max_sge);
    if request.srq_type == IB_UVERBS_SRQT_XRC {
        call.arguments.put(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, &response.srqn);
    }
    Ok(())
}

/// No model can resize an SRQ, and each takes a limit up to the SRQ's size.
pub(super) fn modify(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    const RESIZE: u32 = 1;
    const LIMIT: u32 = 2;
    let request: ib_uverbs_modify_srq = call.arguments.request()?;
    let number = call.number(UVERBS_OBJECT_SRQ, request.srq_handle)?;
    require(request.attr_mask & RESIZE == 0, driver.refuse_srq_resize())?;
    if request.attr_mask & LIMIT != 0 {
        let srq = &mut call.machine.fabric.srqs[number];
        require(request.srq_limit <= srq.max_wr, Errno::INVAL)?;
        srq.limit = request.srq_limit;
    }
    Ok(())
}

pub(super) fn query(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let number =
        call.number(UVERBS_OBJECT_SRQ, call.arguments.request::<ib_uverbs_query_srq>()?.srq_handle)?;
    let Srq { max_wr, max_sge, limit, .. } = call.machine.fabric.srqs[number];
    call.arguments.respond(ib_uverbs_query_srq_resp { max_wr, max_sge, srq_limit: limit, reserved: 0 })
}
