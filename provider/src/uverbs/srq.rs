//! Commands about shared receive queues.

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs_abi::ibv_srq_attr;

use super::{DriverData, Kernel, Kind, Owned};
use crate::Result;

/// The parts of a new SRQ that no driver has a say in.
pub struct CreateSrq {
    /// Where to send the command.
    pub kernel: &'static Kernel,
    /// The address of the `ibv_srq`, which events carry.
    pub user_handle: u64,
    /// The protection domain.
    pub pd: u32,
    /// For an XRC SRQ: its domain and its CQ.
    pub xrc: Option<(u32, u32)>,
    /// The file for asynchronous events.
    pub events: RawFd,
}

/// What the kernel made.
pub struct CreatedSrq {
    /// The SRQ.
    pub object: Owned,
    /// Its sizes.
    pub sizes: ibv_srq_attr,
    /// For an XRC SRQ, the number that senders name it by.
    pub number: u32,
}

impl CreateSrq {
    /// Makes an SRQ.
    pub(crate) fn submit(&self, mut sizes: ibv_srq_attr, driver: DriverData<'_>) -> Result<CreatedSrq> {
        let kind = if self.xrc.is_some() { IB_UVERBS_SRQT_XRC } else { IB_UVERBS_SRQT_BASIC };
        let mut number = 0;
        let mut method = self.kernel.method(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE);
        method
            .object(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, self.pd)
            .value(UVERBS_ATTR_CREATE_SRQ_TYPE, u64::from(kind))
            .value(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, self.user_handle)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_WR, sizes.max_wr)
            .value(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, sizes.max_sge)
            .value(UVERBS_ATTR_CREATE_SRQ_LIMIT, sizes.srq_limit)
            .file(UVERBS_ATTR_CREATE_SRQ_EVENT_FD, self.events)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &mut sizes.max_wr)
            .output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &mut sizes.max_sge)
            .driver(driver);
        if let Some((domain, cq)) = self.xrc {
            method
                .object(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE, domain)
                .object(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE, cq)
                .output(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, &mut number);
        }
        let handle = method.create(UVERBS_ATTR_CREATE_SRQ_HANDLE)?;
        Ok(CreatedSrq { object: self.kernel.own(Kind::SRQ, handle), sizes, number })
    }
}

impl Kernel {
    /// Resizes an SRQ or arms its limit.
    pub(crate) fn modify_srq(
        &self,
        handle: u32,
        change: &ibv_srq_attr,
        mask: u32,
        driver: DriverData<'_>,
    ) -> Result<()> {
        let request = convert!(change => ib_uverbs_modify_srq { max_wr, srq_limit; srq_handle: handle, attr_mask: mask, });
        self.command(IB_USER_VERBS_CMD_MODIFY_SRQ, &request, driver)
    }

    /// An SRQ's sizes and limit.
    pub(crate) fn query_srq(&self, handle: u32) -> Result<ibv_srq_attr> {
        let request = ib_uverbs_query_srq { srq_handle: handle, ..Default::default() };
        let answer: ib_uverbs_query_srq_resp =
            self.command(IB_USER_VERBS_CMD_QUERY_SRQ, &request, DriverData::default())?;
        Ok(convert!(answer => ibv_srq_attr { max_wr, max_sge, srq_limit; }))
    }
}
