//! The NIC's own memory.

use std::marker::PhantomData;
use std::os::fd::RawFd;

use ferroce_verbs_abi::*;
use libc::{EFAULT, EINVAL};

use super::Context;
use crate::ffi::Public;
use crate::hw::heap::Place;
use crate::nic::{DeviceMemory, Nic};
use crate::uverbs::Kind;
use crate::{Result, refuse};

/// A piece of the NIC's own memory.
#[repr(C)]
pub struct Dm<N: 'static> {
    /// The boundary adds the two copying functions.
    pub public: Public<ibv_dm>,
    /// libibverbs keeps the handle of device memory to itself: the public one is only a copy.
    pub(super) handle: u32,
    pub(super) memory: DeviceMemory,
    nic: PhantomData<N>,
}

impl<N: Nic> Dm<N> {
    fn new(context: &'static Context<N>, handle: u32, memory: DeviceMemory) -> Self {
        let public =
            ibv_dm { context: context.as_ptr(), comp_mask: IBV_DM_MASK_HANDLE, handle, ..Default::default() };
        Self { public: Public::new(public), handle, memory, nic: PhantomData }
    }

    /// `ibv_alloc_dm`.
    pub fn alloc(context: &'static Context<N>, wanted: &ibv_alloc_dm_attr) -> Result<&'static Self> {
        context.only_known(EINVAL, "ibv_alloc_dm_attr.comp_mask", wanted.comp_mask, 0)?;
        let place = Place::new()?;
        let (object, memory) =
            context.if_supported("device memory", context.nic.alloc_device_memory(wanted))?;
        Ok(place.fill(Self::new(context, object.keep(), memory)))
    }

    /// `ibv_import_dm`.
    pub fn import(context: &'static Context<N>, handle: u32) -> Result<&'static Self> {
        let memory =
            context.if_supported("import of device memory", context.nic.import_device_memory(handle))?;
        Ok(Place::new()?.fill(Self::new(context, handle, memory)))
    }

    /// `ibv_dm_export_dmabuf_fd`.
    pub fn export(&self) -> Result<RawFd> {
        let context = self.context();
        context.if_supported(
            "export of device memory",
            context.device.kernel.export_dmabuf(self.memory.file_offset),
        )
    }

    /// `ibv_free_dm`.
    pub fn destroy(&self) -> Result<()> {
        self.context().device.kernel.destroy(Kind::DM, self.handle)
    }

    /// Where each word of a copy lies in the mapping. The NIC takes 32-bit accesses only.
    fn words(&self, offset: u64, length: usize) -> Result<impl Iterator<Item = usize>> {
        let (device, bytes, offset) = (self.context().device, self.memory.bytes, offset as usize);
        if offset.checked_add(length).is_none_or(|end| end > bytes) {
            return Err(refuse!(
                device,
                EFAULT,
                "{length} bytes at {offset} pass the end of {bytes} bytes of device memory."
            ));
        }
        if !(offset | length).is_multiple_of(4) {
            return Err(refuse!(
                device,
                EINVAL,
                "device memory is copied in multiples of 4 bytes, not {length} at {offset}."
            ));
        }
        Ok((self.memory.start + offset..).step_by(4))
    }

    /// `ibv_memcpy_to_dm`.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (word, at) in bytes.as_chunks().0.iter().zip(self.words(offset, bytes.len())?) {
            self.memory.mapping.write32(at, u32::from_ne_bytes(*word))?;
        }
        // The mapping is write-combined, and the program may tell a peer to read it by any means.
        crate::hw::barrier::write_combining();
        Ok(())
    }

    /// `ibv_memcpy_from_dm`.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let words = self.words(offset, bytes.len())?;
        for (word, at) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *word = self.memory.mapping.read32(at)?.to_ne_bytes();
        }
        Ok(())
    }
}
