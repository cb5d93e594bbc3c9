//! Address handles, and the rule that every address keeps: none reaches a RoCE port without a GRH.

use ferroce_verbs_abi::*;

use super::Pd;
use crate::device::{Device, Link};
use crate::ffi::{AddressHandle, Public};
use crate::hw::heap::Place;
use crate::nic::Nic;
use crate::report::{Attempt, QpChange};
use crate::uverbs::{Kind, ModifyQp};
use crate::{Error, Result, explain, refuse};

/// The destination of datagrams.
#[repr(C)]
pub struct Ah<N: Nic> {
    pub(super) handle: AddressHandle<N::Address>,
    /// Some back ends make an address without the kernel.
    has_kernel_object: bool,
}

impl<N: Nic> Ah<N> {
    /// `ibv_create_ah`.
    pub fn create(pd: &'static Pd<N>, wanted: &ibv_ah_attr) -> Result<&'static Self> {
        let context = pd.context();
        explain::trace::address(context.device, wanted);
        require_grh(context.device, wanted, "ah_attr", None)?;
        let place = Place::new()?;
        let (handle, address) = context
            .nic
            .create_address((pd.handle(), pd.nic), wanted)
            .map_err(|error| explain::verb::failed(context.device, Attempt::CreateAh(*wanted), error))?;
        let public =
            Public::new(ibv_ah { context: context.as_ptr(), pd: pd.as_ptr(), handle: handle.unwrap_or(0) });
        Ok(place
            .fill(Self { handle: AddressHandle { public, address }, has_kernel_object: handle.is_some() }))
    }

    /// `ibv_destroy_ah`.
    pub fn destroy(&self) -> Result<()> {
        if !self.has_kernel_object {
            return Ok(());
        }
        self.context().device.kernel.destroy(Kind::AH, self.handle.public.handle())
    }
}

/// Refuses an address that lacks the GRH that its port needs. `field` is the address's name in the call.
fn require_grh(
    device: &Device,
    address: &ibv_ah_attr,
    field: &'static str,
    change: Option<QpChange>,
) -> Result<()> {
    if address.is_global != 0 {
        return Ok(());
    }
    let port = address.port_num;
    match device.link(port)? {
        Link::InfiniBand => Ok(()),
        link => Err(explain::verb::failed(
            device,
            Attempt::OmitGrh { port, link, field, change },
            Error(libc::EINVAL),
        )),
    }
}

/// Checks the addresses that a change of QP `qpn` sets.
pub(super) fn check_paths(device: &Device, qpn: u32, change: &ModifyQp<'_>) -> Result<()> {
    let (attributes, subject) = (change.attributes, QpChange { qpn, new_state: change.new_state() });
    if change.mask & IBV_QP_AV != 0 {
        require_grh(device, &attributes.ah_attr, "ah_attr", Some(subject))?;
    }
    if change.mask & IBV_QP_ALT_PATH != 0 {
        if device.link(attributes.alt_ah_attr.port_num.max(1))? == Link::Roce {
            let why = "RoCE has no alternate paths. Leave IBV_QP_ALT_PATH out of attr_mask";
            return Err(refuse!(device, libc::EINVAL, "{subject}: {why}."));
        }
        require_grh(device, &attributes.alt_ah_attr, "alt_ah_attr", Some(subject))?;
    }
    Ok(())
}
