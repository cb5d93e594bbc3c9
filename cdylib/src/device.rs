//! Taking a device, and opening and closing it.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Deref;
use std::ptr::{self, NonNull};

use ferroce_provider::device::Device;
use ferroce_provider::explain::{Level, conclude, log};
use ferroce_provider::heap::{self, Place};
use ferroce_provider::nic::Nic;
use ferroce_provider::uverbs::Kernel;
use ferroce_provider::verbs::{Context, Public};
use ferroce_provider::{Error, Result};
use ferroce_verbs_abi::{ibv_context, ibv_device};

use crate::backends::{Backend, Match};
use crate::host::Host;
use crate::ops;

/// `struct verbs_sysfs_dev`, as far as all releases agree.
#[repr(C)]
pub struct SysfsDevice {
    _list_and_data: [usize; 3],
    matched: Option<&'static Match>,
    _flags_and_file: [u8; 80],
    name: [u8; 64],
    _paths: [u8; 768],
    /// Has the kernel driver's ABI version, at a place that has moved twice.
    tail: [u32; 0],
}

impl SysfsDevice {
    fn backend(&self) -> Option<&'static Backend> {
        self.matched?.backend
    }

    fn abi_version(&self) -> u32 {
        let offset = match Host::get().release {
            ..33 => 84,
            33..35 => 20,
            35.. => 24,
        };
        // SAFETY: this release's structure has the field there.
        unsafe { self.tail.as_ptr().byte_add(offset).read() }
    }
}

/// `struct verbs_device`, and our own field behind it.
#[repr(C)]
pub struct VerbsDevice {
    public: ibv_device,
    pub ops: *const c_void,
    references: c_int,
    _list_and_sysfs: [usize; 3],
    core_support: u64,
    backend: Option<&'static Backend>,
}

const _: () = assert!(
    std::mem::offset_of!(VerbsDevice, backend) == 712 && std::mem::offset_of!(SysfsDevice, tail) == 944
);

impl VerbsDevice {
    fn new(backend: Option<&'static Backend>, references: c_int) -> Self {
        Self {
            public: Default::default(),
            ops: ptr::null(),
            references,
            _list_and_sysfs: [0; 3],
            core_support: 0,
            backend,
        }
    }

    /// A device that is in no list. Its one reference keeps libibverbs from freeing it.
    pub fn scratch() -> Self {
        Self::new(None, 1)
    }
}

pub extern "C" fn match_device(found: &SysfsDevice) -> bool {
    let Some(Backend { driver, .. }) = found.backend() else { return false };
    let version = found.abi_version();
    if !driver.abi.contains(&version) {
        let name = CStr::from_bytes_until_nul(&found.name).unwrap_or_default().to_string_lossy();
        log(
            Level::Warn,
            format_args!(
                "{name}: standing aside: ferroce does not know version {version} of the {} kernel interface.",
                driver.name
            ),
        );
    }
    driver.abi.contains(&version)
}

pub extern "C" fn alloc_device(found: &SysfsDevice) -> *const VerbsDevice {
    Place::new().map_or(ptr::null(), |place| place.fill(VerbsDevice::new(found.backend(), 0)))
}

pub unsafe extern "C" fn uninit_device(device: *mut VerbsDevice) {
    // SAFETY: libibverbs has dropped its last reference to a device of `alloc_device`.
    unsafe { heap::free(device) }
}

/// A device to open, through a file that is now ours to close.
pub struct Opening {
    device: *mut VerbsDevice,
    file: c_int,
    import: bool,
}

fn dispatch(opening: Opening) -> *mut c_void {
    // SAFETY: libibverbs passes a device of `alloc_device`, and holds a reference to it.
    let backend = unsafe { (*opening.device).backend }.ok_or(Error(libc::ENODEV));
    let verb = if opening.import { "import_device" } else { "open_device" };
    let outcome = backend.and_then(|backend| (backend.open)(opening));
    conclude(verb, outcome.map(|context| Some(context.cast_const().cast())));
    outcome.unwrap_or_else(|error| {
        ops::set_errno(error);
        ptr::null_mut()
    })
}

pub extern "C" fn alloc_context(device: *mut VerbsDevice, file: c_int, _: *mut c_void) -> *mut c_void {
    dispatch(Opening { device, file, import: false })
}

pub extern "C" fn import_context(device: *mut VerbsDevice, file: c_int) -> *mut c_void {
    dispatch(Opening { device, file, import: true })
}

/// The end of the block that libibverbs allocates for a context: its `ibv_context`, then our pointer.
#[repr(C)]
pub struct Open<N: 'static> {
    public: Public<ibv_context>,
    context: &'static Context<N>,
}

impl<N> Deref for Open<N> {
    type Target = Context<N>;

    fn deref(&self) -> &Context<N> {
        self.context
    }
}

/// That block, and the [`Device`] that goes with it. Dropping it closes the device's files.
struct Block {
    start: NonNull<u8>,
    device: Option<&'static Device>,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block came from libibverbs' `calloc`. The rings go last: with the file closed, no NIC uses them.
        unsafe {
            (Host::get().uninit_context)(self.start.as_ptr());
            self.device.inspect(|&device| heap::free(device));
            libc::free(self.start.as_ptr().cast());
        }
    }
}

pub fn open<N: Nic>(Opening { device: listed, file, import }: Opening) -> Result<*mut c_void> {
    let host = Host::get();
    // SAFETY: the device is live, and the size has room for this release's `verbs_context`.
    let start = unsafe {
        (host.alloc_context)(listed, file, host.context_prefix + size_of::<Open<N>>(), 0, N::DRIVER.id)
    };
    let mut block = Block { start: NonNull::new(start).ok_or(Error::NO_MEMORY)?, device: None };
    // SAFETY: the `ibv_context` is at the end of the prefix, and the device's name is a C string.
    let (open, public, name) = unsafe {
        let open = start.add(host.context_prefix).cast::<Open<N>>();
        (open, &*open.cast::<Public<ibv_context>>(), CStr::from_ptr((*listed).public.name.as_ptr()))
    };
    let name = String::from_utf8(heap::collect(name.to_bytes().iter().copied())?.into()).unwrap_or_default();
    let device = Place::new()?.fill(Device::new(name, Kernel::new(file, N::DRIVER.id), public, host.library));
    block.device = Some(device);

    let place = Place::new()?;
    let (nic, session) = if import { N::import(device) } else { N::open(device) }?;
    // libibverbs opens the event file of an imported context itself.
    let events = if import { -1 } else { device.kernel.open_events()? };
    let operations = ops::of::<N>().for_release(host.release);
    // SAFETY: these fields are the provider's to set, and no other thread knows the context yet. The table has
    // this release's layout, and each function in it the ABI of its slot's prototype.
    unsafe {
        (&raw mut (*open).context).write(place.fill(Context { device, nic }));
        ((*public.get()).async_fd, (*public.get()).num_comp_vectors) =
            (events, session.completion_vectors as c_int);
        (*listed).core_support = session.core_support;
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
    std::mem::forget(block);
    Ok(start.cast())
}

pub unsafe extern "C" fn free_context<N: Nic>(open: NonNull<Open<N>>) {
    // SAFETY: `open` made all of this, and the program has finished with it.
    unsafe {
        let context = open.as_ref().context;
        let block =
            Block { start: open.cast::<u8>().sub(Host::get().context_prefix), device: Some(context.device) };
        heap::free(context);
        drop(block);
    }
}
