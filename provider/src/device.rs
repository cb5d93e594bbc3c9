//! What every object of an open device shares, whatever the NIC.

use std::ffi::c_int;
use std::sync::OnceLock;

use ferroce_kernel_abi::uverbs::IB_UVERBS_QPF_GRH_REQUIRED;
use ferroce_verbs_abi::{IBV_LINK_LAYER_ETHERNET, ibv_ah_attr, ibv_context};

use crate::address::GidTable;
use crate::explain::{self, Census};
use crate::hw::{DmaSource, ForkGuard, PagePool};
use crate::uverbs::Kernel;
use crate::verbs::Public;
use crate::{Error, Result};

/// Ports up to this number have their [`Link`] cached.
const CACHED_PORTS: usize = 8;

/// The public functions of libibverbs that the driver calls.
#[derive(Clone, Copy)]
pub struct Library {
    /// Keeps rings from `fork`.
    pub fork_guard: ForkGuard,
    /// `ibv_resolve_eth_l2_from_gid`.
    pub resolve_neighbour:
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_ah_attr, *mut [u8; 6], *mut u16) -> c_int,
}

/// An open device.
pub struct Device {
    /// As Linux names it, such as `mlx5_0`.
    pub name: String,
    /// Its command file.
    pub kernel: Kernel,
    /// What programs know it as. libibverbs allocates this itself.
    pub public: &'static Public<ibv_context>,
    /// Its regions, QPs and SRQs, for explanations.
    pub census: Census,
    first_gids: OnceLock<GidTable>,
    library: Library,
    pool: PagePool,
    links: [OnceLock<Link>; CACHED_PORTS + 1],
}

/// What a port asks of an address. Linux registers a device anew to change this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Ethernet: every packet has a GRH.
    Roce,
    /// InfiniBand, routed by LID unless the address has a GRH.
    InfiniBand,
    /// InfiniBand that needs a GRH all the same, as virtual functions do.
    InfiniBandWithGrh,
}

impl Device {
    /// A device that has no kernel context yet.
    pub fn new(name: String, kernel: Kernel, public: &'static Public<ibv_context>, library: Library) -> Self {
        Self {
            name,
            kernel,
            public,
            census: Census::default(),
            first_gids: OnceLock::new(),
            library,
            pool: PagePool::new(library.fork_guard),
            links: Default::default(),
        }
    }

    /// The MAC address and the VLAN of a RoCE peer, for drivers whose kernel part does not tell them.
    pub fn resolve_neighbour(&self, mut address: ibv_ah_attr) -> Result<([u8; 6], Option<u16>)> {
        let (mut mac, mut vlan) = ([0; 6], u16::MAX);
        // SAFETY: the context is open, and the other pointers are to locals.
        match unsafe {
            (self.library.resolve_neighbour)(self.public.get(), &mut address, &mut mac, &mut vlan)
        } {
            0 => Ok((mac, (vlan <= 0xfff).then_some(vlan))),
            code if code < -1 => Err(Error(-code)),
            _ => Err(Error::last()),
        }
    }

    /// The context's own memory for rings and records.
    pub fn memory(&'static self) -> DmaSource {
        DmaSource { pool: &self.pool, allocator: None }
    }

    /// The GID table at the first call, which is when the first protection domain is made: no address can be used
    /// before, and programs open many devices only to look at them. They look their index up without passing
    /// through a provider, so this is the only record of what an index held before it moved.
    pub fn first_gids(&self) -> &GidTable {
        self.first_gids.get_or_init(|| GidTable::read(self).unwrap_or_default())
    }

    /// The size of the rings that this thread last asked for, unless another has asked since.
    pub(crate) fn take_last_ring(&self) -> Option<u64> {
        self.pool.take_last_ring()
    }

    /// The kind of link that `port` is on.
    pub fn link(&self, port: u8) -> Result<Link> {
        let cache = self.links.get(usize::from(port));
        if let Some(&link) = cache.and_then(OnceLock::get) {
            return Ok(link);
        }
        let attributes = self.kernel.query_port(port).map_err(|error| match error {
            Error(libc::EINVAL) => {
                explain::path::no_port(self, format_args!("cannot use this address"), port)
            }
            other => other,
        })?;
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
