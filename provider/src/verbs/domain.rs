//! Protection, parent, thread and XRC domains.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferroce_verbs_abi::*;
use libc::{EBUSY, EINVAL, EOPNOTSUPP};

use super::Context;
use crate::ffi::Public;
use crate::hw::heap::Place;
use crate::hw::{Allocator, DmaSource};
use crate::nic::Nic;
use crate::uverbs::Kind;
use crate::{Result, refuse};

/// Counts the users of a domain that the kernel does not know of, and so cannot keep from being freed.
#[derive(Default)]
struct Users(AtomicU32);

/// A domain that counts its users.
pub(super) trait Counted: 'static {
    fn users(&self) -> &AtomicU32;
}

/// One use of a domain.
pub(super) struct Use<T: Counted>(pub &'static T);

impl<T: Counted> Use<T> {
    fn of(domain: &'static T) -> Self {
        domain.users().fetch_add(1, Relaxed);
        Self(domain)
    }
}

impl Users {
    fn none<N>(&self, context: &Context<N>, domain: &str) -> Result<()> {
        // Acquire: pairs with the last user's drop.
        match self.0.load(Acquire) {
            0 => Ok(()),
            users => {
                Err(refuse!(context.device, EBUSY, "the {domain} cannot be freed: {users} objects use it."))
            }
        }
    }
}

impl<T: Counted> Drop for Use<T> {
    fn drop(&mut self) {
        self.0.users().fetch_sub(1, Release);
    }
}

impl<N: Nic> Counted for Pd<N> {
    fn users(&self) -> &AtomicU32 {
        &self.users.0
    }
}

impl<N: Nic> Counted for Td<N> {
    fn users(&self) -> &AtomicU32 {
        &self.users.0
    }
}

/// A protection domain, or a parent domain that stands for one.
#[repr(C)]
pub struct Pd<N: Nic> {
    pub(super) public: Public<ibv_pd>,
    pub(super) nic: N::Pd,
    parent: Option<Parent<N>>,
    users: Users,
}

struct Parent<N: Nic> {
    _protection: Use<Pd<N>>,
    thread: Option<Use<Td<N>>>,
    allocator: Option<Allocator>,
}

impl<N: Nic> Pd<N> {
    fn new(context: &'static Context<N>, handle: u32, nic: N::Pd, parent: Option<Parent<N>>) -> Self {
        context.device.first_gids();
        let public = Public::new(ibv_pd { context: context.as_ptr(), handle });
        Self { public, nic, parent, users: Users::default() }
    }

    pub(super) fn handle(&self) -> u32 {
        self.public.handle()
    }

    /// `ibv_alloc_pd`.
    pub fn alloc(context: &'static Context<N>) -> Result<&'static Self> {
        let place = Place::new()?;
        let (handle, nic) = context.nic.alloc_pd()?;
        Ok(place.fill(Self::new(context, handle, nic, None)))
    }

    /// `ibv_import_pd`.
    pub fn import(context: &'static Context<N>, handle: u32) -> Result<&'static Self> {
        let nic = context.if_supported("import", context.nic.import_pd(handle))?;
        Ok(Place::new()?.fill(Self::new(context, handle, nic, None)))
    }

    /// `ibv_alloc_parent_domain`, for this protection domain. `mask` is the call's `comp_mask`.
    pub fn alloc_parent(
        &'static self,
        thread: Option<&'static Td<N>>,
        allocator: Option<Allocator>,
        mask: u32,
    ) -> Result<&'static Self> {
        let context = self.context();
        // Unprotected memory is only allowed, and only a device that bounces its DMA has a use for it.
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        context.only_known(EINVAL, "ibv_parent_domain_init_attr.comp_mask", mask, known)?;
        if mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS != 0 && allocator.is_none() {
            return Err(refuse!(
                context.device,
                EINVAL,
                "a parent domain's allocator needs both alloc and free."
            ));
        }
        let place = Place::new()?;
        let allocator = allocator.map(|allocator| allocator.for_domain(place.address()));
        let parent = Parent { _protection: Use::of(self), thread: thread.map(Use::of), allocator };
        Ok(place.fill(Self::new(context, self.handle(), self.nic, Some(parent))))
    }

    /// `ibv_dealloc_pd`.
    pub fn destroy(&self) -> Result<()> {
        self.unimport()?;
        if self.is_parent() {
            return Ok(());
        }
        let (context, handle) = (self.context(), self.handle());
        context
            .device
            .kernel
            .destroy(Kind::PD, handle)
            .map_err(|error| context.destroy_refused(Kind::PD, handle, error))
    }

    /// `ibv_unimport_pd`.
    pub fn unimport(&self) -> Result<()> {
        self.users.none(self.context(), if self.is_parent() { "parent domain" } else { "protection domain" })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_pd {
        self.public.get()
    }

    pub(super) fn is_parent(&self) -> bool {
        self.parent.is_some()
    }

    /// Keeps a parent domain from being freed under a queue.
    pub(super) fn hold(&'static self) -> Option<Use<Self>> {
        self.is_parent().then(|| Use::of(self))
    }

    pub(super) fn memory(&'static self) -> DmaSource {
        let allocator = self.parent.as_ref().and_then(|parent| parent.allocator.as_ref());
        DmaSource { allocator, ..self.context().device.memory() }
    }

    pub(super) fn thread_domain(&self) -> Option<&'static N::ThreadDomain> {
        self.parent.as_ref()?.thread.as_ref().map(|thread| &thread.0.nic)
    }
}

/// A thread domain. Its queues keep their locks, which cost one thread next to nothing.
#[repr(C)]
pub struct Td<N: Nic> {
    pub(super) public: Public<ibv_td>,
    nic: N::ThreadDomain,
    users: Users,
}

impl<N: Nic> Td<N> {
    /// `ibv_alloc_td`.
    pub fn alloc(context: &'static Context<N>, wanted: &ibv_td_init_attr) -> Result<&'static Self> {
        context.only_known(EINVAL, "ibv_td_init_attr.comp_mask", wanted.comp_mask, 0)?;
        let public = Public::new(ibv_td { context: context.as_ptr() });
        Ok(Place::new()?.fill(Self {
            public,
            nic: context.nic.alloc_thread_domain()?,
            users: Users::default(),
        }))
    }

    /// `ibv_dealloc_td`.
    pub fn destroy(&self) -> Result<()> {
        self.users.none(self.context(), "thread domain")
    }
}

/// An XRC domain.
#[repr(C)]
pub struct Xrcd<N: 'static> {
    pub(super) public: Public<ibv_xrcd>,
    pub(super) handle: u32,
    nic: PhantomData<N>,
}

impl<N: Nic> Xrcd<N> {
    /// `ibv_open_xrcd`.
    pub fn open(context: &'static Context<N>, wanted: &ibv_xrcd_init_attr) -> Result<&'static Self> {
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        context.only_known(EOPNOTSUPP, "ibv_xrcd_init_attr.comp_mask", wanted.comp_mask, needed)?;
        if wanted.comp_mask != needed {
            return Err(refuse!(
                context.device,
                EINVAL,
                "an XRC domain needs both fd and oflags in comp_mask."
            ));
        }
        let place = Place::new()?;
        let handle =
            context.if_supported("XRC", context.device.kernel.open_xrcd(wanted.fd, wanted.oflags))?;
        Ok(place.fill(Self {
            public: Public::new(ibv_xrcd { context: context.as_ptr() }),
            handle,
            nic: PhantomData,
        }))
    }

    /// `ibv_close_xrcd`.
    pub fn destroy(&self) -> Result<()> {
        self.context().device.kernel.destroy(Kind::XRCD, self.handle)
    }
}
