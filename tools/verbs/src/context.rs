//! Devices, their queries, and domains.

use crate::abi::*;
use crate::handle::{Handle, assert_same_device, check, field, readable, supported};
use crate::library::{file_of, library};
use std::ffi::{CStr, c_char};
use std::io;
use std::mem::offset_of;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

/// An open device.
pub type Context = Handle<ibv_context>;
/// A protection domain, or a parent domain.
pub type Pd = Handle<ibv_pd>;
/// A thread domain.
pub type ThreadDomain = Handle<ibv_td>;
/// An XRC domain.
pub type Xrcd = Handle<ibv_xrcd>;
/// An address handle.
pub type Ah = Handle<ibv_ah>;

struct DeviceList(*mut *mut ibv_device);

// SAFETY: the list never changes.
unsafe impl Send for DeviceList {}
// SAFETY: the list never changes.
unsafe impl Sync for DeviceList {}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from ibv_get_device_list.
        let _ = library().map(|verbs| unsafe { (verbs.ibv_free_device_list)(self.0) });
    }
}

/// A device that some provider has taken.
#[derive(Clone)]
pub struct Device {
    list: Arc<DeviceList>,
    index: usize,
}

/// `ibv_get_device_list`.
pub fn devices() -> io::Result<Vec<Device>> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { (library()?.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        let error = io::Error::last_os_error();
        // ENOSYS means that the kernel has no uverbs at all.
        return if error.raw_os_error() == Some(libc::ENOSYS) { Ok(Vec::new()) } else { Err(error) };
    }
    let list = Arc::new(DeviceList(list));
    Ok((0..count as usize).map(|index| Device { list: list.clone(), index }).collect())
}

/// The text in a C structure's array.
pub fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

impl Device {
    /// The C object.
    pub fn raw(&self) -> *mut ibv_device {
        // SAFETY: the index is within the list.
        unsafe { *self.list.0.add(self.index) }
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> String {
        // SAFETY: the list keeps the device.
        text(unsafe { &(*self.raw()).name })
    }

    /// `ibv_open_device`.
    pub fn open(&self) -> io::Result<Context> {
        let verbs = library()?;
        // SAFETY: the list keeps the device, and a context takes its own reference.
        unsafe { Handle::adopt((verbs.ibv_open_device)(self.raw()), verbs.ibv_close_device, Vec::new) }
    }
}

impl Context {
    /// Opens the first device.
    pub fn open_first() -> io::Result<Self> {
        Self::open_named(None)
    }

    /// Opens the device of this name, or else the first.
    pub fn open_named(name: Option<&str>) -> io::Result<Self> {
        let found = devices()?.into_iter().find(|device| name.is_none_or(|name| device.name() == name));
        let missing = name.map_or("no RDMA device".into(), |name| format!("no RDMA device named {name}"));
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, missing))?.open()
    }

    /// The device's name.
    pub fn name(&self) -> String {
        // SAFETY: a context keeps its device.
        text(unsafe { &(*field!(self, device)).name })
    }

    /// The shared object whose code posts this context's requests.
    pub fn provider_path(&self) -> io::Result<PathBuf> {
        // Not a data-path function: the emulator wraps those.
        let path = file_of(supported(self.extended().query_device_ex)? as *const _)?;
        // `ferroce run` may name a library by a descriptor, and that may be of a file in memory.
        let behind = path.starts_with("/proc").then(|| path.read_link().ok()).flatten();
        let in_memory = behind.as_ref().and_then(|behind| behind.to_str()?.strip_prefix("/memfd:"));
        Ok(in_memory.map(|name| name.trim_end_matches(" (deleted)").into()).or(behind).unwrap_or(path))
    }

    /// Whether that shared object is ferroce.
    pub fn is_ferroce(&self) -> bool {
        let path = self.provider_path().unwrap_or_default();
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libferroce"))
    }

    /// The operations that verbs.h calls inline. Those that this release lacks are `None`.
    pub fn extended(&self) -> verbs_context {
        // SAFETY: the handle keeps the context.
        unsafe { extended_operations(self.raw()) }
    }

    /// `ibv_query_device`.
    pub fn query_device(&self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: a live context, and a writable result.
        check(unsafe { (library()?.ibv_query_device)(self.raw(), &mut attributes) }).map(|()| attributes)
    }

    /// `ibv_query_device_ex`.
    pub fn query_device_ex(&self) -> io::Result<ibv_device_attr_ex> {
        let query = supported(self.extended().query_device_ex)?;
        let mut attributes = ibv_device_attr_ex::default();
        // SAFETY: a live context, and a writable result of the stated size.
        match unsafe { query(self.raw(), null(), &mut attributes, size_of_val(&attributes)) } {
            libc::EOPNOTSUPP | libc::ENOSYS => attributes.orig_attr = self.query_device()?,
            result => check(result)?,
        }
        Ok(attributes)
    }

    /// `ibv_query_port`.
    pub fn query_port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let query = supported(self.extended().query_port)?;
        let mut attributes = ibv_port_attr::default();
        // SAFETY: a live context, and a writable result of the stated size.
        check(unsafe { query(self.raw(), port, &mut attributes, size_of_val(&attributes)) })?;
        Ok(attributes)
    }

    /// `ibv_query_gid`. An empty entry is all zero.
    pub fn query_gid(&self, port: u8, index: u8) -> io::Result<[u8; 16]> {
        let mut gid = ibv_gid::default();
        // SAFETY: a live context, and a writable result whose every byte is set.
        unsafe {
            check((library()?.ibv_query_gid)(self.raw(), port, index.into(), &mut gid)).map(|()| gid.raw)
        }
    }

    /// Takes and acknowledges the next asynchronous event, if one comes in time.
    pub fn async_event(&self, patience: Duration) -> io::Result<Option<ibv_async_event>> {
        if !readable(field!(self, async_fd), patience)? {
            return Ok(None);
        }
        let (verbs, mut event) = (library()?, ibv_async_event::default());
        // SAFETY: a live context, and a writable result.
        unsafe {
            check((verbs.ibv_get_async_event)(self.raw(), &mut event))?;
            (verbs.ibv_ack_async_event)(&mut event);
        }
        Ok(Some(event))
    }

    /// `ibv_alloc_pd`.
    pub fn alloc_pd(&self) -> io::Result<Pd> {
        let verbs = library()?;
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt((verbs.ibv_alloc_pd)(self.raw()), verbs.ibv_dealloc_pd, || vec![self.keep()]) }
    }

    /// `ibv_alloc_td`.
    ///
    /// # Safety
    /// One thread at a time may use the queues that are made in the domain.
    pub unsafe fn alloc_td(&self) -> io::Result<ThreadDomain> {
        let operations = self.extended();
        let (alloc, dealloc) = (supported(operations.alloc_td)?, supported(operations.dealloc_td)?);
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt(alloc(self.raw(), &mut Default::default()), dealloc, || vec![self.keep()]) }
    }

    /// `ibv_open_xrcd`, for a domain that no file names.
    pub fn open_xrcd(&self) -> io::Result<Xrcd> {
        let operations = self.extended();
        let (open, close) = (supported(operations.open_xrcd)?, supported(operations.close_xrcd)?);
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attributes = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt(open(self.raw(), &mut attributes), close, || vec![self.keep()]) }
    }
}

/// Copies the `verbs_context` that ends with `context`. It grows at its front, and states its size.
pub(crate) unsafe fn extended_operations(context: *mut ibv_context) -> verbs_context {
    let mut operations = verbs_context::default();
    let offset = offset_of!(verbs_context, context);
    // SAFETY: since release 17 every context is the end of a `verbs_context`, just after its size.
    unsafe {
        let missing = size_of::<verbs_context>().saturating_sub(context.cast::<usize>().sub(1).read());
        let present = offset - missing;
        (&raw mut operations).cast::<u8>().add(missing).copy_from(context.cast::<u8>().sub(present), present);
    }
    operations
}

impl Pd {
    /// The extended operations of this domain's context.
    pub fn extended(&self) -> verbs_context {
        // SAFETY: a domain keeps its context.
        unsafe { extended_operations(field!(self, context)) }
    }

    /// `ibv_alloc_parent_domain`.
    pub fn parent_domain(&self, thread: Option<&ThreadDomain>) -> io::Result<Pd> {
        let (alloc, dealloc) = (supported(self.extended().alloc_parent_domain)?, library()?.ibv_dealloc_pd);
        if let Some(thread) = thread {
            // SAFETY: handles keep their contexts open.
            unsafe { assert_same_device(field!(self, context), field!(thread, context)) };
        }
        let td = thread.map_or(null_mut(), Handle::raw);
        let mut attributes = ibv_parent_domain_init_attr { pd: self.raw(), td, ..Default::default() };
        let parents = || thread.map(Handle::keep).into_iter().chain([self.keep()]).collect();
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt(alloc(field!(self, context), &mut attributes), dealloc, parents) }
    }

    /// `ibv_create_ah`.
    pub fn create_ah(&self, address: &ibv_ah_attr) -> io::Result<Ah> {
        let (verbs, mut address) = (library()?, *address);
        // SAFETY: a constructor and its destructor.
        unsafe {
            let raw = (verbs.ibv_create_ah)(self.raw(), &mut address);
            Handle::adopt(raw, verbs.ibv_destroy_ah, || vec![self.keep()])
        }
    }
}
