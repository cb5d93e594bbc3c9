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
    context: &'static Context<N>,
    handle: Option<u32>,
}

impl<N: Nic> Ah<N> {
    /// `ibv_create_ah`.
    pub fn create(pd: &'static Pd<N>, wanted: &ibv_ah_attr) -> Result<&'static Self> {
        let context = pd.context;
        let (device, subject) = (context.device, format_args!("cannot create an address handle"));
        explain::trace::address(device, wanted);
        address::require_grh(device, subject, "ah_attr", wanted)?;
        let place = Place::new()?;
        let (handle, address) = context
            .nic
            .create_address((pd.handle, pd.nic), wanted)
            .map_err(|error| explain::path::refused(device, subject, wanted, error))?;
        let public = ibv_ah { context: context.as_ptr(), pd: pd.as_ptr(), handle: handle.unwrap_or(0) };
        Ok(place.fill(Self { public: Public::new(public), address, context, handle }))
    }

    /// `ibv_destroy_ah`.
    pub fn destroy(&self) -> Result<()> {
        self.handle.map_or(Ok(()), |handle| self.context.device.kernel.destroy(Kind::AH, handle))
    }
}
