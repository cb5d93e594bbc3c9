//! Memory regions, memory windows and the NIC's own memory.

use std::marker::PhantomData;
use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::ib_uverbs_rereg_mr;
use ferroce_verbs_abi::*;
use libc::{EFAULT, EINVAL};

use super::{Context, Dmah, Pd, Public};
use crate::explain::{self, Listed, Object, Region};
use crate::heap::Place;
use crate::nic::{DeviceMemory, Nic, UNSUPPORTED};
use crate::uverbs::{Backing, Keys, Kind};
use crate::{Result, refuse};

/// libibverbs' `enum ibv_mr_type`. Only ordinary regions are kept from `fork`, or can be registered anew.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum RegionKind {
    Ordinary,
    Null,
    Imported,
    DmaBuf,
}

/// A memory region. Its first three fields are libibverbs' `verbs_mr`.
#[repr(C)]
pub struct Mr<N: 'static> {
    public: Public<ibv_mr>,
    kind: RegionKind,
    access: Public<u32>,
    listed: Listed,
    nic: PhantomData<N>,
}

impl<N: Nic> Mr<N> {
    /// `iova` is what requests call its first byte, if that is known.
    fn new(
        pd: &'static Pd<N>,
        kind: RegionKind,
        access: u32,
        iova: Option<u64>,
        register: impl FnOnce() -> Result<(Keys, usize)>,
    ) -> Result<&'static Self> {
        let (place, context) = (Place::new()?, pd.context());
        let (Keys { handle, lkey, rkey }, length) = register()?;
        let region = Region {
            start: iova.unwrap_or(0),
            length: length as u64,
            lkey,
            rkey,
            access,
            pd: iova.and(Some(pd.handle())),
        };
        explain::trace::region(context.device, &region);
        let public = ibv_mr {
            context: context.as_ptr(),
            pd: pd.as_ptr(),
            length,
            handle,
            lkey,
            rkey,
            ..Default::default()
        };
        Ok(place.fill(Self {
            public: Public::new(public),
            kind,
            access: Public::new(access),
            listed: context.device.census.add(Object::Region(region)),
            nic: PhantomData,
        }))
    }

    /// The context that the program's structure names.
    fn context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
    }

    /// `ibv_reg_mr`, `ibv_reg_mr_iova2`, `ibv_reg_dmabuf_mr` and `ibv_reg_mr_ex`.
    pub fn register(
        pd: &'static Pd<N>,
        backing: Backing,
        length: usize,
        iova: u64,
        access: u32,
        dmah: Option<&Dmah<N>>,
    ) -> Result<&'static Self> {
        let (context, bytes) = (pd.context(), length as u64);
        let (device, kernel) = (context.device, &context.device.kernel);
        if access & IBV_ACCESS_ON_DEMAND != 0
            && length == usize::MAX
            && matches!(backing, Backing::Address(1..))
        {
            return Err(refuse!(
                device,
                EINVAL,
                "an on-demand region of the whole address space must start at NULL."
            ));
        }
        let kind = match backing {
            Backing::Address(_) => RegionKind::Ordinary,
            Backing::DmaBuf(..) => RegionKind::DmaBuf,
        };
        Self::new(pd, kind, access, Some(iova), || {
            // Only a DMA handle needs the newest command, which few kernels have.
            let keys = match (dmah, backing) {
                (Some(dmah), _) => {
                    kernel.reg_mr_with_dmah(pd.handle(), backing, bytes, iova, access, dmah.handle)
                }
                (None, Backing::Address(start)) => kernel.reg_mr(pd.handle(), start, bytes, iova, access),
                (None, Backing::DmaBuf(file, offset)) => {
                    kernel.reg_dmabuf_mr(pd.handle(), file, offset, bytes, iova, access)
                }
            };
            let keys = match backing {
                Backing::Address(start) => {
                    keys.map_err(|error| explain::memory::refused(device, start, bytes, access, error))
                }
                Backing::DmaBuf(..) => context.if_supported("dma-buf regions", keys),
            };
            Ok((keys?, length))
        })
    }

    /// `ibv_reg_dm_mr`.
    pub fn register_device_memory(
        pd: &'static Pd<N>,
        memory: &Dm<N>,
        offset: u64,
        length: usize,
        access: u32,
    ) -> Result<&'static Self> {
        let device = pd.context().device;
        if access & IBV_ACCESS_ZERO_BASED == 0 {
            return Err(refuse!(device, EINVAL, "a region of device memory needs IBV_ACCESS_ZERO_BASED."));
        }
        Self::new(pd, RegionKind::Ordinary, access, Some(0), || {
            Ok((device.kernel.reg_dm_mr(pd.handle(), memory.handle, offset, length as u64, access)?, length))
        })
    }

    /// `ibv_alloc_null_mr`.
    pub fn null(pd: &'static Pd<N>) -> Result<&'static Self> {
        let lkey =
            pd.context().if_supported("null region", pd.context().nic.null_lkey().ok_or(UNSUPPORTED))?;
        Self::new(pd, RegionKind::Null, 0, None, || Ok((Keys { lkey, ..Default::default() }, usize::MAX)))
    }

    /// `ibv_import_mr`.
    pub fn import(pd: &'static Pd<N>, handle: u32) -> Result<&'static Self> {
        Self::new(pd, RegionKind::Imported, 0, None, || {
            pd.context().device.kernel.query_mr(handle).map(|(keys, length)| (keys, length as usize))
        })
    }

    /// `ibv_rereg_mr`. libibverbs has checked the arguments, and updates the address, the length and the PD.
    pub fn reregister(
        &self,
        flags: u32,
        pd: Option<&Pd<N>>,
        start: u64,
        length: usize,
        access: u32,
    ) -> Result<()> {
        let pd_handle = match pd {
            _ if flags & IBV_REREG_MR_CHANGE_PD == 0 => 0,
            Some(pd) => pd.handle(),
            None => return Err(refuse!(self.context().device, EINVAL, "IBV_REREG_MR_CHANGE_PD needs a PD.")),
        };
        let request = ib_uverbs_rereg_mr {
            mr_handle: self.public.handle(),
            flags,
            start,
            length: length as u64,
            hca_va: start,
            pd_handle,
            access_flags: access,
            ..Default::default()
        };
        let (device, changes) = (self.context().device, |what: u32| flags & what != 0);
        let keys = self.context().if_supported("re-registration", device.kernel.rereg_mr(&request)).map_err(
            |error| {
                // SAFETY: as below.
                let (old, old_access) = unsafe { (&*self.public.get(), *self.access.get()) };
                let moves = changes(IBV_REREG_MR_CHANGE_TRANSLATION);
                let (start, length) = if moves { (start, length) } else { (old.addr as u64, old.length) };
                let access = if changes(IBV_REREG_MR_CHANGE_ACCESS) { access } else { old_access };
                explain::memory::refused(device, start, length as u64, access, error)
            },
        )?;
        self.listed.update(|region| {
            (region.lkey, region.rkey) = (keys.lkey, keys.rkey);
            if changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
                (region.start, region.length) = (start, length as u64);
            }
            if changes(IBV_REREG_MR_CHANGE_PD) {
                region.pd = Some(pd_handle);
            }
            if changes(IBV_REREG_MR_CHANGE_ACCESS) {
                region.access = access;
            }
        });
        // SAFETY: the program does not use a region while it registers it anew.
        unsafe {
            ((*self.public.get()).lkey, (*self.public.get()).rkey) = (keys.lkey, keys.rkey);
            if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
                *self.access.get() = access;
            }
        }
        Ok(())
    }

    /// `ibv_dereg_mr`.
    pub fn destroy(&self) -> Result<()> {
        match self.kind {
            RegionKind::Null => Ok(()),
            _ => self.context().device.kernel.destroy(Kind::MR, self.public.handle()),
        }
    }

    /// Checks that a window of type 1 can be bound to this region.
    pub fn check_bindable(&self) -> Result<()> {
        let device = self.context().device;
        if self.kind != RegionKind::Ordinary {
            return Err(refuse!(
                device,
                libc::ENOTSUP,
                "a window cannot be bound to a null, imported or dma-buf region."
            ));
        }
        // SAFETY: only `reregister` writes the field.
        if unsafe { *self.access.get() } & IBV_ACCESS_ZERO_BASED != 0 {
            return Err(refuse!(device, EINVAL, "a window cannot be bound to a zero-based region."));
        }
        Ok(())
    }
}

impl<N: Nic> Pd<N> {
    /// `ibv_advise_mr`.
    pub fn advise(&self, advice: u32, flags: u32, ranges: &[ibv_sge]) -> Result<()> {
        self.context().if_supported(
            "on-demand paging",
            self.context().device.kernel.advise_mr(self.handle(), advice, flags, ranges),
        )
    }
}

/// A memory window.
#[repr(C)]
pub struct Mw<N: 'static> {
    public: Public<ibv_mw>,
    nic: PhantomData<N>,
}

impl<N: Nic> Mw<N> {
    /// `ibv_alloc_mw`.
    pub fn alloc(pd: &'static Pd<N>, kind: ibv_mw_type) -> Result<&'static Self> {
        let context = pd.context();
        if !matches!(kind, IBV_MW_TYPE_1 | IBV_MW_TYPE_2) {
            return Err(refuse!(context.device, EINVAL, "a memory window is of type 1 or 2, not {kind}."));
        }
        let place = Place::new()?;
        // A kernel driver may make windows that no request of ours can bind.
        let made = match context.nic.missing_operations().has(IBV_WR_BIND_MW) {
            true => Err(crate::nic::UNSUPPORTED),
            false => context.device.kernel.alloc_mw(pd.handle(), kind as u8),
        };
        let made = context.if_supported("memory windows", made)?;
        let handle = made.mw_handle;
        context.device.census.add_window();
        let public =
            ibv_mw { context: context.as_ptr(), pd: pd.as_ptr(), rkey: made.rkey, handle, type_: kind };
        Ok(place.fill(Self { public: Public::new(public), nic: PhantomData }))
    }

    /// The context that the program's structure names.
    fn context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
    }

    /// `ibv_dealloc_mw`.
    pub fn destroy(&self) -> Result<()> {
        self.context().device.kernel.destroy(Kind::MW, self.public.handle())
    }
}

/// A piece of the NIC's own memory.
#[repr(C)]
pub struct Dm<N: 'static> {
    /// The boundary adds the two copying functions.
    pub public: Public<ibv_dm>,
    /// libibverbs, too, keeps the handle of device memory to itself: the public one is only a copy.
    handle: u32,
    memory: DeviceMemory,
    nic: PhantomData<N>,
}

impl<N: Nic> Dm<N> {
    fn new(context: &'static Context<N>, handle: u32, memory: DeviceMemory) -> Self {
        let public =
            ibv_dm { context: context.as_ptr(), comp_mask: IBV_DM_MASK_HANDLE, handle, ..Default::default() };
        Self { public: Public::new(public), handle, memory, nic: PhantomData }
    }

    /// The context that the program's structure names.
    fn context(&self) -> &'static Context<N> {
        // SAFETY: libibverbs reaches this back end only through that field.
        unsafe { self.public.context() }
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
