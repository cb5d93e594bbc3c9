//! Completion queues and channels (core/uverbs_cmd.c, core/uverbs_std_types_cq.c).

use ferroce_kernel_abi::uverbs::*;
use zerocopy::FromZeros;

use super::Call;
use super::device::COMPLETION_VECTORS;
use super::limits::Limited;
use super::objects::{Events, event_file};
use crate::fabric::{Cq, Subject};
use crate::linux::driver::Driver;
use crate::linux::events::EventFile;
use crate::{Errno, Result, require};

const FLAGS: u32 = IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION | IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;

pub(super) fn create_channel(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    call.arguments.request::<ib_uverbs_create_comp_channel>()?;
    call.arguments.respond(EventFile::open(true)?.1)
}

fn create(
    call: &mut Call,
    driver: &mut dyn Driver,
    request: &ib_uverbs_ex_create_cq,
    events: Events,
) -> Result<ib_uverbs_create_cq_resp> {
    require(request.comp_vector < COMPLETION_VECTORS, Errno::INVAL)?;
    let channel =
        u32::try_from(request.comp_channel).ok().map(|channel| event_file(channel, true)).transpose()?;
    require(request.flags & !FLAGS == 0, Errno::OPNOTSUPP)?;
    call.reserve(Limited::Cq)?;
    let (number, me) = (call.machine.fabric.cqs.vacant()?, call.machine.me);
    let mut cq = Cq { device: call.device, flags: request.flags, ..Cq::new_zeroed() };
    let cqe = driver.create_cq(call, number, &mut cq, request.cqe)?;
    call.machine.fabric.cqs.put(number, me, cq);
    call.machine.host.local.listeners.add(Subject::Completion, number, events.user_handle, channel);
    let cq_handle = call.insert_queue(UVERBS_OBJECT_CQ, number, events)?;
    Ok(ib_uverbs_create_cq_resp { cq_handle, cqe, driver_data: [] })
}

pub(super) fn create_legacy(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let ib_uverbs_create_cq { user_handle, cqe, comp_vector, comp_channel, .. } = call.arguments.request()?;
    let request = ib_uverbs_ex_create_cq { cqe, comp_vector, comp_channel, ..Default::default() };
    let response = create(call, driver, &request, Events::to_default_file(user_handle))?;
    call.arguments.respond(response)
}

pub(super) fn create_extended(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let request: ib_uverbs_ex_create_cq = call.arguments.request()?;
    require(request.comp_mask == 0 && request.reserved == 0, Errno::INVAL)?;
    let base = create(call, driver, &request, Events::to_default_file(request.user_handle))?;
    let response_length = call.arguments.response_length::<ib_uverbs_ex_create_cq_resp>();
    call.arguments.respond(ib_uverbs_ex_create_cq_resp { base, comp_mask: 0, response_length })
}

pub(super) fn create_method(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let arguments = &*call.arguments;
    let channel = arguments.handle(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).map(i32::try_from);
    let request = ib_uverbs_ex_create_cq {
        cqe: arguments.get(UVERBS_ATTR_CREATE_CQ_CQE),
        comp_vector: arguments.get(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR),
        comp_channel: channel.unwrap_or(Ok(-1)).map_err(|_| Errno::BADF)?,
        flags: arguments.flags(UVERBS_ATTR_CREATE_CQ_FLAGS, FLAGS)?,
        ..Default::default()
    };
    let events = Events::from_attributes(
        arguments,
        UVERBS_ATTR_CREATE_CQ_USER_HANDLE,
        UVERBS_ATTR_CREATE_CQ_EVENT_FD,
    )?;
    let response = create(call, driver, &request, events)?;
    call.arguments.put_created(UVERBS_ATTR_CREATE_CQ_HANDLE, response.cq_handle);
    call.arguments.put(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &response.cqe);
    Ok(())
}

pub(super) fn resize(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let ib_uverbs_resize_cq { cq_handle, cqe, .. } = call.arguments.request()?;
    let number = call.number(UVERBS_OBJECT_CQ, cq_handle)?;
    call.machine.catch_up_on_cq(number);
    let cqe = driver.resize_cq(call, number, cqe)?;
    if let Some(ring) = call.resources.pop() {
        call.objects.get(UVERBS_OBJECT_CQ, cq_handle)?.resources[0] = ring;
    }
    call.arguments.respond(ib_uverbs_resize_cq_resp { cqe, ..Default::default() })
}

/// Moderation may delay an event but need not, so a valid setting has no further effect.
pub(super) fn moderate(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    const MODERATE: u32 = 1;
    let request: ib_uverbs_ex_modify_cq = call.arguments.request()?;
    let limits = call.model().attributes().cq_moderation_caps;
    require(request.attr_mask != 0 && request.reserved == 0, Errno::INVAL)?;
    require(request.attr_mask == MODERATE && limits.max_cq_moderation_period > 0, Errno::OPNOTSUPP)?;
    call.number(UVERBS_OBJECT_CQ, request.cq_handle)?;
    require(
        driver.takes_any_moderation() || request.attr.cq_period <= limits.max_cq_moderation_period,
        Errno::INVAL,
    )
}
