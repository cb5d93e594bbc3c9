//! Opening and closing a context.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_provider::ffi::{Library, Public};
use ferroce_provider::heap::{self, Place};
use ferroce_provider::nic::Nic;
use ferroce_provider::report::{Level, log};
use ferroce_provider::verbs::Context;
use ferroce_provider::{Device, Error, Kernel, Result, explain};
use ferroce_verbs_abi::ibv_context;

use crate::host::Host;
use crate::private_abi::VerbsDevice;
use crate::slots::Operations;

/// An open context, as the program points at it: the `ibv_context`, and our fields behind it.
#[repr(C)]
pub struct Open<N: 'static> {
    public: Public<ibv_context>,
    context: &'static Context<N>,
    /// The libibverbs that opened it.
    pub host: &'static Host,
}

impl<N> Deref for Open<N> {
    type Target = Context<N>;

    fn deref(&self) -> &Context<N> {
        self.context
    }
}

/// The arguments of libibverbs' `alloc_context` or `import_context`.
pub struct OpenRequest {
    pub host: &'static Host,
    pub device: *mut VerbsDevice,
    pub cmd_fd: c_int,
    /// `cmd_fd` has a kernel context already, which another process or library made.
    pub import: bool,
}

/// Owns the `verbs_context` that libibverbs allocated, and its [`Device`]. Dropping it closes the device's files.
struct Allocation {
    host: &'static Host,
    start: NonNull<u8>,
    device: Option<&'static Device>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.inspect(|device| device.close());
        // SAFETY: only `open` and `free_context` make an `Allocation`, from memory of libibverbs' `calloc` that nothing
        // else uses any more. The device's rings go after its file, so the NIC has stopped using them.
        unsafe {
            (self.host.uninit_context)(self.start.as_ptr());
            self.device.inspect(|&device| heap::free(device));
            libc::free(self.start.as_ptr().cast());
        }
    }
}

/// Returns the new `verbs_context`. It takes over `cmd_fd`, and closes it on failure.
///
/// # Safety
/// The device must be a live one of that libibverbs, `cmd_fd` its open node, and `operations` those of `N`.
pub unsafe fn open<N: Nic>(request: OpenRequest, operations: &Operations) -> Result<*mut c_void> {
    let OpenRequest { host, device: listed, cmd_fd, import } = request;
    // SAFETY: the device is live, and the size has room for this release's `verbs_context`.
    let start = unsafe {
        (host.alloc_context)(listed, cmd_fd, host.context_prefix + size_of::<Open<N>>(), 0, N::DRIVER.id)
    };
    let mut allocation =
        Allocation { host, start: NonNull::new(start).ok_or(Error::NO_MEMORY)?, device: None };
    // SAFETY: the `ibv_context` is at the end of the prefix, and the device's name is a C string. The `Open` gets
    // its context below.
    let (open, public, library, name) = unsafe {
        let open = start.add(host.context_prefix).cast::<Open<N>>();
        let public = &*open.cast::<Public<ibv_context>>();
        (
            open,
            public,
            Library::new(public, host.fork_guard, host.resolve_neighbour),
            CStr::from_ptr((*listed).public.name.as_ptr()),
        )
    };
    let name = String::from_utf8(heap::collect(name.to_bytes().iter().copied())?.into()).unwrap_or_default();
    let device = Device::new(name, Kernel::new(cmd_fd, N::DRIVER.id), library)?;
    allocation.device = Some(device);

    let place = Place::new()?;
    let (nic, session) = if import { N::import(device) } else { N::open(device) }?;
    // libibverbs opens the event file of an imported context itself.
    let events = if import { -1 } else { device.kernel.open_events()? };
    let operations = operations.for_release(host.release);
    // SAFETY: these fields are the provider's to set, and no other thread knows the context yet. The table has
    // this release's layout, and each function in it the ABI of its slot's prototype.
    unsafe {
        (&raw mut (*open).context).write(place.fill(Context { device, nic }));
        (&raw mut (*open).host).write(host);
        ((*public.get()).async_fd, (*public.get()).num_comp_vectors) =
            (events, session.completion_vectors as c_int);
        (*listed).core_support.store(session.core_support, Relaxed);
        (host.set_ops)(start, operations.as_ptr());
    }
    log(
        Level::Info,
        format_args!(
            "{}: driven by ferroce {}, {} back end",
            device.name,
            env!("CARGO_PKG_VERSION"),
            N::DRIVER.name
        ),
    );
    std::mem::forget(allocation);
    Ok(start.cast())
}

/// # Safety
/// [`open`] must have made the context, and nothing may use it again.
pub unsafe extern "C" fn free_context<N: Nic>(open: NonNull<Open<N>>) {
    // SAFETY: the caller's promise.
    unsafe {
        let Open { context, host, .. } = *open.as_ptr();
        explain::before_closing(context.device);
        let start = open.cast::<u8>().sub(host.context_prefix);
        let allocation = Allocation { host, start, device: Some(context.device) };
        heap::free(context);
        drop(allocation);
    }
}
