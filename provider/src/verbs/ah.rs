//! Address handles.

use ferroce_verbs_abi::{ibv_ah, ibv_ah_attr};

use super::{Context, Pd, Public};
use crate::heap::Place;
use crate::nic::Nic;
use crate::uverbs::Kind;
use crate::{Result, address, explain};

/// The destination of datagrams.
#[repr(C)]
pub struct Ah<N: Nic> {
    public: Public<ibv_ah>,
    /// As the NIC's WQEs need it.
    pub address: N::Address,
    /// Some back ends make an address without the kernel.
    has_kernel_object: bool,
}

impl<N: Nic> Ah<N> {
    /// `ibv_create_ah`.
    pub fn create(pd: &'static Pd<N>, wanted: &ibv_ah_attr) -> Result<&'static Self> {
        let context = pd.context();
        let (device, subject) = (context.device, format_args!("cannot create an address handle"));
        explain::trace::address(device, wanted);
        address::require_grh(device, subject, "ah_attr", wanted)?;
        let place = Place::new()?;
        let (handle, address) = context
            .nic
            .create_address((pd.handle(), pd.nic), wanted)
            .map_err(|error| explain::path::refused(device, subject, wanted, error))?;
        let public = ibv_ah { context: context.as_ptr(), pd: pd.as_ptr(), handle: handle.unwrap_or(0) };
        Ok(place.fill(Self { public: Public::new(public), address, has_kernel_object: handle.is_some() }))
    }

    /// The context that the program's structure names.
    fn context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
    }

    /// `ibv_destroy_ah`.
    pub fn destroy(&self) -> Result<()> {
        if !self.has_kernel_object {
            return Ok(());
        }
        self.context().device.kernel.destroy(Kind::AH, self.public.handle())
    }
}
