//! Commands about completion queues.

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs_abi::ibv_modify_cq_attr;

use super::{DriverData, Kernel, Kind, Owned, extended};
use crate::Result;

/// How many of a CQ's events the program has been given.
pub type EventCounts = ib_uverbs_destroy_cq_resp;

/// The parts of a new CQ that no driver has a say in.
pub struct CreateCq {
    /// Where to send the command.
    pub kernel: &'static Kernel,
    /// The address of the `ibv_cq`, which events carry.
    pub user_handle: u64,
    /// The completion channel.
    pub channel: Option<RawFd>,
    /// The completion vector.
    pub vector: u32,
    /// The file for asynchronous events.
    pub events: RawFd,
    /// `IB_UVERBS_CQ_FLAGS_*` bits.
    pub flags: u32,
}

impl CreateCq {
    /// Makes a CQ for `entries`, and returns how many it holds.
    pub(crate) fn submit(&self, entries: u32, driver: DriverData<'_>) -> Result<(Owned, u32)> {
        self.submit_with(entries, driver, None)
    }

    /// [`Self::submit`] with one attribute of the driver's own: its id and its value.
    pub(crate) fn submit_with(
        &self,
        entries: u32,
        driver: DriverData<'_>,
        own: Option<(u32, u32)>,
    ) -> Result<(Owned, u32)> {
        let mut granted = 0;
        let mut method = self.kernel.method(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE);
        method
            .value(UVERBS_ATTR_CREATE_CQ_CQE, entries)
            .value(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, self.user_handle)
            .file(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, self.channel)
            .value(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, self.vector)
            .file(UVERBS_ATTR_CREATE_CQ_EVENT_FD, self.events)
            .output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &mut granted)
            .driver(driver);
        for (id, value) in
            (self.flags != 0).then_some((UVERBS_ATTR_CREATE_CQ_FLAGS, self.flags)).into_iter().chain(own)
        {
            method.value(id, value);
        }
        let handle = method.create(UVERBS_ATTR_CREATE_CQ_HANDLE)?;
        Ok((self.kernel.own(Kind::CQ, handle), granted))
    }
}

impl Kernel {
    /// Resizes a CQ, and returns how many entries it now holds.
    pub(crate) fn resize_cq(&self, handle: u32, entries: u32, driver: DriverData<'_>) -> Result<u32> {
        let request = ib_uverbs_resize_cq { cq_handle: handle, cqe: entries, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_RESIZE_CQ, &request, driver)
            .map(|answer: ib_uverbs_resize_cq_resp| answer.cqe)
    }

    /// Sets a CQ's event moderation.
    pub(crate) fn modify_cq(&self, handle: u32, change: &ibv_modify_cq_attr) -> Result<()> {
        let attr = convert!(change.moderate => ib_uverbs_cq_moderation { cq_count, cq_period; });
        let request =
            ib_uverbs_ex_modify_cq { cq_handle: handle, attr_mask: change.attr_mask, attr, reserved: 0 };
        self.command(extended(IB_USER_VERBS_EX_CMD_MODIFY_CQ), &request, DriverData::default())
    }

    /// Arms a CQ that has no doorbell.
    pub(crate) fn req_notify_cq(&self, handle: u32, solicited_only: bool) -> Result<()> {
        let request = ib_uverbs_req_notify_cq { cq_handle: handle, solicited_only: solicited_only.into() };
        self.command(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, &request, DriverData::default())
    }

    /// Destroys a CQ. A removed device gives no counts.
    pub(crate) fn destroy_cq(&self, handle: u32) -> Result<Option<EventCounts>> {
        let mut events = EventCounts::default();
        self.destroy_into(Kind::CQ, handle, &mut events).map(|answered| answered.then_some(events))
    }
}
