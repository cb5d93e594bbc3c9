//! DMA handles: PCIe processing hints and steering tags for a region's traffic.

use std::marker::PhantomData;

use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::Context;
use crate::ffi::Public;
use crate::hw::heap::Place;
use crate::nic::Nic;
use crate::uverbs::Kind;
use crate::{Result, refuse};

/// A DMA handle.
#[repr(C)]
pub struct Dmah<N> {
    pub(super) public: Public<ibv_dmah>,
    pub(super) handle: u32,
    nic: PhantomData<N>,
}

impl<N: Nic> Dmah<N> {
    /// `ibv_alloc_dmah`.
    pub fn alloc(context: &'static Context<N>, wanted: &ibv_dmah_init_attr) -> Result<&'static Self> {
        const STEERED: u32 = IBV_DMAH_INIT_ATTR_MASK_PH
            | IBV_DMAH_INIT_ATTR_MASK_CPU_ID
            | IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE;
        context.only_known(EOPNOTSUPP, "ibv_dmah_init_attr.comp_mask", wanted.comp_mask, STEERED)?;
        let steering = match wanted.comp_mask {
            IBV_DMAH_INIT_ATTR_MASK_PH => None,
            STEERED => Some((wanted.cpu_id, wanted.tph_mem_type)),
            _ => {
                return Err(refuse!(
                    context.device,
                    EINVAL,
                    "a DMA handle needs ph, and either both of cpu_id and tph_mem_type or neither."
                ));
            }
        };
        let place = Place::new()?;
        let handle =
            context.if_supported("DMA handles", context.device.kernel.alloc_dmah(wanted.ph, steering))?;
        let public = Public::new(ibv_dmah { context: context.as_ptr() });
        Ok(place.fill(Self { public, handle, nic: PhantomData }))
    }

    /// `ibv_dealloc_dmah`.
    pub fn destroy(&self) -> Result<()> {
        self.context().device.kernel.destroy(Kind::DMAH, self.handle)
    }
}
