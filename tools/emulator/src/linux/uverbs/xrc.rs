//! XRC domains and XRC receive QPs, which several processes can hold (core/uverbs_cmd.c).

use std::os::fd::BorrowedFd;

use ferroce_kernel_abi::uverbs::*;

use super::Call;
use super::objects::Events;
use crate::fabric::{ProcessId, Share, XrcDomain};
use crate::linux::driver::Driver;
use crate::{Errno, Result, require};

pub(super) fn require_support(call: &Call) -> Result<()> {
    require(call.model().attributes().device_cap_flags_ex & IB_UVERBS_DEVICE_XRC != 0, Errno::OPNOTSUPP)
}

/// Makes an object a reference to its domain or QP, under a number from `shares.vacant()`.
pub(super) fn hold(call: &mut Call, share: u32, kind: u32, handle: u32) -> Result<()> {
    let (object, me) = (call.objects.get(kind, handle)?, call.machine.me);
    let (is_qp, number) = (kind == UVERBS_OBJECT_QP, object.number);
    object.share = Some(share);
    *call.machine.fabric.holders(is_qp, number) += 1;
    call.machine.fabric.shares.put(share, me, Share { is_qp, number });
    Ok(())
}

pub(super) fn open_domain(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    require_support(call)?;
    let request: ib_uverbs_open_xrcd = call.arguments.request()?;
    let (fabric, mut wanted) =
        (&mut *call.machine.fabric, XrcDomain { device: call.device, file: [0; 2], shares: 0 });
    let mut found = None;
    if request.fd != u32::MAX {
        let descriptor = request.fd.try_into().map_err(|_| Errno::BADF)?;
        // SAFETY: it is not -1, and a number that is not open only makes `fstat` fail.
        let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) })?;
        wanted.file = [status.st_dev, status.st_ino];
        found = fabric
            .xrc_domains
            .select(|domain| (domain.device, domain.file) == (wanted.device, wanted.file))
            .pop();
        require(found.is_some() || request.oflags & libc::O_CREAT as u32 != 0, Errno::AGAIN)?;
        require(found.is_none() || request.oflags & libc::O_EXCL as u32 == 0, Errno::INVAL)?;
    }
    let (share, number) = (fabric.shares.vacant()?, found.map_or_else(|| fabric.xrc_domains.vacant(), Ok)?);
    if found.is_none() {
        driver.open_xrc_domain(call, number)?;
        call.machine.fabric.xrc_domains.put(number, ProcessId::FABRIC, wanted);
    }
    let xrcd_handle = call.insert(UVERBS_OBJECT_XRCD, number);
    hold(call, share, UVERBS_OBJECT_XRCD, xrcd_handle)?;
    call.arguments.respond(ib_uverbs_open_xrcd_resp { xrcd_handle, driver_data: [] })
}

pub(super) fn open_qp(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    require_support(call)?;
    let ib_uverbs_open_qp { user_handle, pd_handle, qpn, qp_type, .. } = call.arguments.request()?;
    let domain = call.parent(UVERBS_OBJECT_XRCD, pd_handle)?;
    let number = call.machine.fabric.qp_named(qpn);
    let in_domain = call.machine.fabric.qps.get(number).is_some_and(|qp| qp.xrc_domain == domain);
    require(u32::from(qp_type) == IB_UVERBS_QPT_XRC_TGT && in_domain, Errno::INVAL)?;
    let share = call.machine.fabric.shares.vacant()?;
    let qp_handle = call.insert_queue(UVERBS_OBJECT_QP, number, Events::to_default_file(user_handle))?;
    hold(call, share, UVERBS_OBJECT_QP, qp_handle)?;
    call.arguments.respond(ib_uverbs_create_qp_resp { qp_handle, qpn, ..Default::default() })
}
