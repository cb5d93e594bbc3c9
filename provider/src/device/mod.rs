//! What every object of an open device shares, whatever the NIC.

mod gid;
mod lkeys;
mod registry;

use std::sync::{Mutex, OnceLock, PoisonError};

use ferroce_kernel_abi::uverbs::IB_UVERBS_QPF_GRH_REQUIRED;
use ferroce_verbs_abi::IBV_LINK_LAYER_ETHERNET;
pub(crate) use gid::{FLOW_LABEL_MASK, Gid, GidKind, GidTable, udp_source_port};
pub(crate) use lkeys::{CpuAddress, LkeyMap, Translation};
pub(crate) use registry::{Object, ObjectRegistry, Region, Registration};
use triomphe::Arc;

use crate::Result;
use crate::ffi::Library;
use crate::hw::heap::{self, Place};
use crate::hw::{DmaSource, PagePool};
use crate::uverbs::Kernel;

/// Ports up to this number have their [`Link`] cached.
const CACHED_PORTS: usize = 8;

/// An open device.
pub struct Device {
    /// As Linux names it, such as `mlx5_0`.
    pub name: String,
    /// Its command file.
    pub kernel: Kernel,
    pub(crate) library: Library,
    pub(crate) registry: ObjectRegistry,
    pub(crate) lkeys: LkeyMap,
    pub(crate) weak: WeakDevice,
    first_gids: OnceLock<GidTable>,
    pool: PagePool,
    links: [OnceLock<Link>; CACHED_PORTS + 1],
}

/// A reference to a device that may have been closed since.
#[derive(Clone)]
pub(crate) struct WeakDevice(Arc<Mutex<Option<&'static Device>>>);

impl WeakDevice {
    /// Runs `work` with the device, which cannot be closed meanwhile.
    pub fn with<R>(&self, work: impl FnOnce(Option<&Device>) -> R) -> R {
        work(*self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[inline(always)]
    pub fn is(&self, device: &Device) -> bool {
        Arc::ptr_eq(&self.0, &device.weak.0)
    }

    fn set(&self, device: Option<&'static Device>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = device;
    }
}

/// What a port asks of an address. Linux registers a device anew to change this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// Ethernet: every packet has a GRH.
    Roce,
    /// InfiniBand, routed by LID unless the address has a GRH.
    InfiniBand,
    /// InfiniBand that needs a GRH all the same, as virtual functions do.
    InfiniBandWithGrh,
}

impl Device {
    /// A device that has no kernel context yet. [`Self::close`] must come before it is freed.
    pub fn new(name: String, kernel: Kernel, library: Library) -> Result<&'static Self> {
        let device = Place::new()?.fill(Self {
            name,
            kernel,
            registry: ObjectRegistry::default(),
            lkeys: LkeyMap::default(),
            weak: WeakDevice(heap::shared(Mutex::new(None))?),
            first_gids: OnceLock::new(),
            pool: PagePool::new(library.fork_guard),
            library,
            links: Default::default(),
        });
        device.weak.set(Some(device));
        Ok(device)
    }

    /// Keeps explanations that are asked for later from using the device.
    pub fn close(&self) {
        self.weak.set(None);
    }

    /// The context's own memory for rings and records.
    pub(crate) fn memory(&'static self) -> DmaSource {
        DmaSource { pool: &self.pool, allocator: None }
    }

    /// The GID table at the first call, which is when the first protection domain is made: no address can be used
    /// before, and programs open many devices only to look at them. They look their index up without passing
    /// through a provider, so this is the only record of what an index held before it moved.
    pub(crate) fn first_gids(&self) -> &GidTable {
        self.first_gids.get_or_init(|| GidTable::read(&self.kernel).unwrap_or_default())
    }

    /// The size of the rings that this thread last asked for, unless another has asked since.
    pub(crate) fn take_last_ring(&self) -> Option<u64> {
        self.pool.take_last_ring()
    }

    /// The kind of link that `port` is on.
    pub(crate) fn link(&self, port: u8) -> Result<Link> {
        let cache = self.links.get(usize::from(port));
        if let Some(&link) = cache.and_then(OnceLock::get) {
            return Ok(link);
        }
        let attributes = self.kernel.query_port(port)?;
        let link = if u32::from(attributes.link_layer) == IBV_LINK_LAYER_ETHERNET {
            Link::Roce
        } else if u32::from(attributes.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0 {
            Link::InfiniBandWithGrh
        } else {
            Link::InfiniBand
        };
        Ok(cache.map_or(link, |cache| *cache.get_or_init(|| link)))
    }
}
