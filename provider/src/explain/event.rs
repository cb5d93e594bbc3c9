//! Asynchronous events that mean a failure.

use ferroce_verbs_abi::*;

use crate::device::{Device, Object};
use crate::report::{Level, count, log, tell};

/// Explains an event that the program has just read. For the events that are about a QP or a CQ, `qp_num` gives the
/// number of that QP, and `cq` the handle and the size of that CQ.
#[cold]
pub fn happened(
    device: &Device,
    event_type: ibv_event_type,
    qp_num: &dyn Fn() -> u32,
    cq: &dyn Fn() -> (u32, i32),
) {
    let name = &device.name;
    log(Level::Debug, format_args!("ibv_get_async_event: {name}: event {event_type}"));
    let on_qp =
        |what: &str| tell(Level::Warn, format_args!("{name}: QP {:#x} has stopped: {what}.", qp_num()));
    match event_type {
        IBV_EVENT_CQ_ERR => overrun(device, cq()),
        IBV_EVENT_QP_ACCESS_ERR => on_qp(
            "its peer used a wrong rkey, a range outside the region, or a right that the region or qp_access_flags lacks",
        ),
        IBV_EVENT_QP_REQ_ERR => on_qp(
            "its peer sent an invalid request, such as one that qp_access_flags or max_dest_rd_atomic does not allow",
        ),
        IBV_EVENT_QP_FATAL => {
            on_qp("it could not report a completion. Its CQ may have overrun, or the device failed")
        }
        IBV_EVENT_DEVICE_FATAL => tell(
            Level::Warn,
            format_args!(
                "{name}: the device has failed or been removed: see dmesg. Close it, and open it anew."
            ),
        ),
        _ => {}
    }
}

fn overrun(device: &Device, (handle, entries): (u32, i32)) {
    let (mut qps, mut depths, mut shared) = (0u32, [0u64; 2], false);
    for object in &device.registry.lock().all {
        let Object::Qp { queues, srq, .. } = object else { continue };
        let here = queues.map(|queue| queue.filter(|(cq, _)| *cq == handle).map(|(_, depth)| depth));
        qps += u32::from(here != [None; 2]);
        shared |= srq.is_some() && here[1].is_some();
        depths = [0, 1].map(|side| depths[side] + u64::from(here[side].unwrap_or(0)));
    }
    tell(
        Level::Warn,
        format_args!(
            "{}: a CQ has failed, most likely by overrun: it holds {}, and its {} can have {} and {}{} outstanding.\n\
             Make the CQ as large as their sum, poll it sooner, or signal fewer sends.",
            device.name,
            count(entries as u32, "completion"),
            count(qps, "QP"),
            count(depths[0], "send"),
            count(depths[1], "receive"),
            if shared { ", besides those of an SRQ," } else { "" },
        ),
    );
}
