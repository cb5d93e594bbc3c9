//! Memory regions and memory windows.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::uverbs::ib_uverbs_rereg_mr;
use ferroce_verbs_abi::*;
use libc::EINVAL;

use super::{Dm, Dmah, Pd};
use crate::device::{CpuAddress, Object, Region, Registration, Translation};
use crate::ffi::Public;
use crate::hw::heap::Place;
use crate::nic::{DeviceMemory, Nic};
use crate::report::Attempt;
use crate::uverbs::{Backing, Keys, Kind, Owned};
use crate::{Error, Result, explain, refuse};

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
    pub(super) public: Public<ibv_mr>,
    kind: RegionKind,
    access: AtomicU32,
    registration: Registration,
    nic: PhantomData<N>,
}

impl<N: Nic> Mr<N> {
    /// `iova` is what requests call its first byte, if that is known. `start` is where the CPU finds that byte, unless
    /// it is at the `iova`.
    fn new(
        pd: &'static Pd<N>,
        kind: RegionKind,
        access: u32,
        (iova, start): (Option<u64>, Option<CpuAddress>),
        register: impl FnOnce() -> Result<(Keys, usize)>,
    ) -> Result<&'static Self> {
        let (place, context) = (Place::new()?, pd.context());
        let (Keys { handle, lkey, rkey }, length) = register()?;
        let is_ours_already = || context.device.registry.lock().regions().any(|region| region.lkey == lkey);
        if kind == RegionKind::Null {
            context.device.lkeys.add_null(lkey);
        } else if kind != RegionKind::Imported || !is_ours_already() {
            let translation =
                start.map(|start| Translation { iova: iova.unwrap_or(0), length: length as u64, start });
            let object = (kind != RegionKind::Imported).then(|| context.device.kernel.own(Kind::MR, handle));
            context.device.lkeys.add(lkey, translation)?;
            object.map(Owned::keep);
        }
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
            access: access.into(),
            registration: context.device.registry.add(Object::Region(region)),
            nic: PhantomData,
        }))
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
        let (kind, start) = match backing {
            Backing::Address(start) => {
                (RegionKind::Ordinary, (start != iova).then_some(CpuAddress::Host(start)))
            }
            Backing::DmaBuf(..) => (RegionKind::DmaBuf, Some(CpuAddress::Unreachable)),
        };
        Self::new(pd, kind, access, (Some(iova), start), || {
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
                Backing::Address(start) => keys.map_err(|error| {
                    explain::verb::failed(device, Attempt::Register { start, length: bytes, access }, error)
                }),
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
        let DeviceMemory { mapping, start, .. } = &memory.memory;
        let start = CpuAddress::DeviceMemory(mapping.clone(), start.wrapping_add(offset as usize));
        Self::new(pd, RegionKind::Ordinary, access, (Some(0), Some(start)), || {
            Ok((device.kernel.reg_dm_mr(pd.handle(), memory.handle, offset, length as u64, access)?, length))
        })
    }

    /// `ibv_alloc_null_mr`.
    pub fn null(pd: &'static Pd<N>) -> Result<&'static Self> {
        let lkey = pd
            .context()
            .if_supported("null region", pd.context().nic.null_lkey().ok_or(Error::UNSUPPORTED))?;
        Self::new(pd, RegionKind::Null, 0, (None, None), || {
            Ok((Keys { lkey, ..Default::default() }, usize::MAX))
        })
    }

    /// `ibv_import_mr`.
    pub fn import(pd: &'static Pd<N>, handle: u32) -> Result<&'static Self> {
        Self::new(pd, RegionKind::Imported, 0, (None, Some(CpuAddress::Unreachable)), || {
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
                let old = (self.public.address() as u64, self.public.length());
                let moves = changes(IBV_REREG_MR_CHANGE_TRANSLATION);
                let (start, length) = if moves { (start, length) } else { old };
                let access =
                    if changes(IBV_REREG_MR_CHANGE_ACCESS) { access } else { self.access.load(Relaxed) };
                explain::verb::failed(
                    device,
                    Attempt::Register { start, length: length as u64, access },
                    error,
                )
            },
        )?;
        self.registration.update(|region| {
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
        if changes(IBV_REREG_MR_CHANGE_ACCESS) {
            self.access.store(access, Relaxed);
        }
        // A region that moves is named by the CPU's addresses from then on.
        let translation =
            device.lkeys.deregister(self.public.lkey()).filter(|_| !changes(IBV_REREG_MR_CHANGE_TRANSLATION));
        self.public.set_lkey(keys.lkey);
        self.public.set_rkey(keys.rkey);
        device.lkeys.add(keys.lkey, translation)
    }

    /// `ibv_dereg_mr`.
    pub fn destroy(&self) -> Result<()> {
        if self.kind != RegionKind::Null {
            let device = self.context().device;
            // First, because the kernel may give the lkey to another thread's region at once.
            let translation = device.lkeys.deregister(self.public.lkey());
            if let Err(error) = device.kernel.destroy(Kind::MR, self.public.handle()) {
                return device.lkeys.add(self.public.lkey(), translation).and(Err(error));
            }
        }
        Ok(())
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
        if self.access.load(Relaxed) & IBV_ACCESS_ZERO_BASED != 0 {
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
    pub(super) public: Public<ibv_mw>,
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
            true => Err(Error::UNSUPPORTED),
            false => context.device.kernel.alloc_mw(pd.handle(), kind as u8),
        };
        let made = context.if_supported("memory windows", made)?;
        let handle = made.mw_handle;
        context.device.registry.add_window();
        let public =
            ibv_mw { context: context.as_ptr(), pd: pd.as_ptr(), rkey: made.rkey, handle, type_: kind };
        Ok(place.fill(Self { public: Public::new(public), nic: PhantomData }))
    }

    /// `ibv_dealloc_mw`.
    pub fn destroy(&self) -> Result<()> {
        self.context().device.kernel.destroy(Kind::MW, self.public.handle())
    }
}
