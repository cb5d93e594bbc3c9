//! Commands about memory: regions, windows and the device's own.

use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use ferroce_verbs_abi::{ibv_alloc_dm_attr, ibv_sge};

use super::{DriverData, Kernel, Method};
use crate::Result;

/// A memory region, as the kernel names it.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Keys {
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// Where the bytes of a region are.
#[derive(Clone, Copy)]
pub enum Backing {
    /// At this address of the process.
    Address(u64),
    /// In this dma-buf, from this offset on.
    DmaBuf(RawFd, u64),
}

impl Kernel {
    /// Registers `length` bytes at `start`, which requests will address from `iova`.
    pub(crate) fn reg_mr(&self, pd: u32, start: u64, length: u64, iova: u64, access: u32) -> Result<Keys> {
        let request = ib_uverbs_reg_mr {
            start,
            length,
            hca_va: iova,
            pd_handle: pd,
            access_flags: access,
            ..Default::default()
        };
        let answer: ib_uverbs_reg_mr_resp =
            self.command(IB_USER_VERBS_CMD_REG_MR, &request, DriverData::default())?;
        Ok(Keys { handle: answer.mr_handle, lkey: answer.lkey, rkey: answer.rkey })
    }

    /// Changes a region. Its keys may change too.
    pub(crate) fn rereg_mr(&self, request: &ib_uverbs_rereg_mr) -> Result<Keys> {
        let answer: ib_uverbs_rereg_mr_resp =
            self.command(IB_USER_VERBS_CMD_REREG_MR, request, DriverData::default())?;
        Ok(Keys { handle: request.mr_handle, lkey: answer.lkey, rkey: answer.rkey })
    }

    /// Registers part of a dma-buf. Linux has this from 5.12.
    pub(crate) fn reg_dmabuf_mr(
        &self,
        pd: u32,
        file: RawFd,
        offset: u64,
        length: u64,
        iova: u64,
        access: u32,
    ) -> Result<Keys> {
        let mut keys = Keys::default();
        keys.handle = self
            .method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR)
            .object(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, pd)
            .value(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, offset)
            .value(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, length)
            .value(UVERBS_ATTR_REG_DMABUF_MR_IOVA, iova)
            .value(UVERBS_ATTR_REG_DMABUF_MR_FD, file as u32)
            .value(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, access)
            .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &mut keys.lkey)
            .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &mut keys.rkey)
            .create(UVERBS_ATTR_REG_DMABUF_MR_HANDLE)?;
        Ok(keys)
    }

    /// Registers a region that the device is to access with the hints of the DMA handle `dmah`.
    pub(crate) fn reg_mr_with_dmah(
        &self,
        pd: u32,
        backing: Backing,
        length: u64,
        iova: u64,
        access: u32,
        dmah: u32,
    ) -> Result<Keys> {
        let mut keys = Keys::default();
        let mut method = self.method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_MR);
        match backing {
            Backing::Address(start) => method.value(UVERBS_ATTR_REG_MR_ADDR, start),
            Backing::DmaBuf(file, offset) => {
                method.value(UVERBS_ATTR_REG_MR_FD_OFFSET, offset).file(UVERBS_ATTR_REG_MR_FD, file)
            }
        };
        keys.handle = method
            .object(UVERBS_ATTR_REG_MR_PD_HANDLE, pd)
            .object(UVERBS_ATTR_REG_MR_DMA_HANDLE, dmah)
            .value(UVERBS_ATTR_REG_MR_IOVA, iova)
            .value(UVERBS_ATTR_REG_MR_LENGTH, length)
            .value(UVERBS_ATTR_REG_MR_ACCESS_FLAGS, access)
            .output(UVERBS_ATTR_REG_MR_RESP_LKEY, &mut keys.lkey)
            .output(UVERBS_ATTR_REG_MR_RESP_RKEY, &mut keys.rkey)
            .create(UVERBS_ATTR_REG_MR_HANDLE)?;
        Ok(keys)
    }

    /// Makes a DMA handle of a PCIe processing hint and, for a steering tag, a CPU and a type of memory.
    pub(crate) fn alloc_dmah(&self, hint: u8, steering: Option<(u32, u8)>) -> Result<u32> {
        let mut method = self.method(UVERBS_OBJECT_DMAH, UVERBS_METHOD_DMAH_ALLOC);
        if let Some((cpu, memory_type)) = steering {
            method
                .value(UVERBS_ATTR_ALLOC_DMAH_CPU_ID, cpu)
                .choice(UVERBS_ATTR_ALLOC_DMAH_TPH_MEM_TYPE, memory_type);
        }
        method.value(UVERBS_ATTR_ALLOC_DMAH_PH, hint).create(UVERBS_ATTR_ALLOC_DMAH_HANDLE)
    }

    /// Makes a dma-buf of the device memory that `mmap` finds at `offset`.
    pub(crate) fn export_dmabuf(&self, offset: u64) -> Result<RawFd> {
        self.method(UVERBS_OBJECT_DMABUF, UVERBS_METHOD_DMABUF_ALLOC)
            .value(UVERBS_ATTR_ALLOC_DMABUF_PGOFF, offset)
            .create(UVERBS_ATTR_ALLOC_DMABUF_HANDLE)
            .map(|file| file as RawFd)
    }

    /// Registers part of the device's own memory.
    pub(crate) fn reg_dm_mr(
        &self,
        pd: u32,
        memory: u32,
        offset: u64,
        length: u64,
        access: u32,
    ) -> Result<Keys> {
        let mut keys = Keys::default();
        keys.handle = self
            .method(UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG)
            .value(UVERBS_ATTR_REG_DM_MR_OFFSET, offset)
            .value(UVERBS_ATTR_REG_DM_MR_LENGTH, length)
            .object(UVERBS_ATTR_REG_DM_MR_PD_HANDLE, pd)
            .value(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS, access)
            .object(UVERBS_ATTR_REG_DM_MR_DM_HANDLE, memory)
            .output(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, &mut keys.lkey)
            .output(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, &mut keys.rkey)
            .create(UVERBS_ATTR_REG_DM_MR_HANDLE)?;
        Ok(keys)
    }

    /// The keys and the length of a region.
    pub(crate) fn query_mr(&self, handle: u32) -> Result<(Keys, u64)> {
        let (mut keys, mut length) = (Keys { handle, ..Default::default() }, 0);
        self.method(UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR)
            .object(UVERBS_ATTR_QUERY_MR_HANDLE, handle)
            .output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, &mut keys.lkey)
            .output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, &mut keys.rkey)
            .output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, &mut length)
            .call()?;
        Ok((keys, length))
    }

    /// Asks for pages of on-demand regions to be brought in.
    pub(crate) fn advise_mr(&self, pd: u32, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        let ranges = crate::hw::heap::collect(
            ranges.iter().map(|range| convert!(range => ib_uverbs_sge { addr, length, lkey; })),
        )?;
        self.method(UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR)
            .object(UVERBS_ATTR_ADVISE_MR_PD_HANDLE, pd)
            .value(UVERBS_ATTR_ADVISE_MR_ADVICE, u64::from(advice))
            .value(UVERBS_ATTR_ADVISE_MR_FLAGS, flags)
            .input(UVERBS_ATTR_ADVISE_MR_SGE_LIST, &*ranges)
            .call()
    }

    /// Makes a memory window of type 1 or 2.
    pub(crate) fn alloc_mw(&self, pd: u32, kind: u8) -> Result<ib_uverbs_alloc_mw_resp> {
        let request = ib_uverbs_alloc_mw { pd_handle: pd, mw_type: kind, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_ALLOC_MW, &request, DriverData::default())
    }

    /// Starts an allocation of device memory. The driver adds its attributes, and creates
    /// `UVERBS_ATTR_ALLOC_DM_HANDLE`.
    pub(crate) fn alloc_dm(&self, wanted: &ibv_alloc_dm_attr) -> Method<'_> {
        let mut method = self.method(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC);
        method
            .value(UVERBS_ATTR_ALLOC_DM_LENGTH, wanted.length as u64)
            .value(UVERBS_ATTR_ALLOC_DM_ALIGNMENT, wanted.log_align_req);
        method
    }
}
