//! ferroce's `verbs_device_ops`: which devices it takes, and what libibverbs calls to open one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;

use ferroce_provider::explain::conclude;
use ferroce_provider::nic::Driver;
use ferroce_provider::report::{Level, log};
use ferroce_provider::{Kernel, Result, heap};
use ferroce_verbs_abi::ibv_device;

use crate::backends::{BACKENDS, Backend};
use crate::context::OpenRequest;
use crate::host::Host;
use crate::ops;
use crate::private_abi::{DeviceOps, ImportContext, MatchEntry, MatchKind, SysfsDevice, VerbsDevice};

/// The `driver_data` of our match entries. libibverbs' callbacks do not say which copy of it is calling, so each
/// copy gets a match table of its own, which leads back to its [`Host`].
#[derive(Clone, Copy)]
struct DriverData {
    host: &'static Host,
    backend: &'static Backend,
}

/// A device that we have taken.
#[repr(C)]
struct OurDevice {
    verbs: VerbsDevice,
    data: DriverData,
}

/// Its address marks a `verbs_device_ops` as ours.
static NAME: [u8; 8] = *b"ferroce\0";

const fn device_ops<Import>(match_table: *const MatchEntry, import_context: Import) -> DeviceOps<Import> {
    DeviceOps {
        name: NAME.as_ptr().cast(),
        // Each back end has its own range, which `match_device` checks.
        match_min_abi_version: 0,
        match_max_abi_version: u32::MAX,
        match_table,
        static_providers: ptr::null(),
        match_device,
        alloc_context,
        import_context,
        alloc_device,
        uninit_device,
    }
}

/// The symbol that `RDMA_STATIC_PROVIDERS=ferroce` refers to. As with the stock providers, the reference only makes
/// the linker keep the library, whose constructor then registers it.
#[unsafe(export_name = "verbs_provider_ferroce")]
static PROVIDER: DeviceOps<ImportContext> = device_ops(&MatchEntry::SENTINEL, import_context);

/// Adds ferroce to the providers of one libibverbs. That keeps the tables for good, so they are never freed.
pub fn register_with(host: Host) -> Result<()> {
    let host = &*Box::leak(heap::boxed(host)?);
    let table = match_table(host)?.as_ptr();
    let ops: *const c_void = if host.release >= 31 {
        Box::into_raw(heap::boxed(DeviceOps { match_table: table, ..PROVIDER })?).cast()
    } else {
        Box::into_raw(heap::boxed(device_ops(table, ()))?).cast()
    };
    // SAFETY: the table has this release's layout, and ferroce is never unloaded.
    unsafe { (host.register)(ops) };
    Ok(())
}

fn match_table(host: &'static Host) -> Result<&'static [MatchEntry]> {
    let mut table = Vec::new();
    for backend in BACKENDS {
        let driver = &backend.driver;
        let driver_data = Box::into_raw(heap::boxed(DriverData { host, backend })?).cast();
        let entry = |kind, key| MatchEntry { driver_data, kind, key, ..MatchEntry::SENTINEL };
        table.try_reserve(driver.pci_devices.len() + 2)?;
        table.push(entry(MatchKind::DriverId, ptr::without_provenance(driver.id as usize)));
        table.extend(driver.name_pattern.map(|pattern| entry(MatchKind::Modalias, pattern.as_ptr().cast())));
        table.extend(driver.pci_devices.iter().map(|&pci_device| MatchEntry {
            pci_vendor: driver.pci_vendor,
            pci_device,
            ..entry(MatchKind::Pci, ptr::null())
        }));
    }
    table.try_reserve(1)?;
    table.push(MatchEntry::SENTINEL);
    Ok(table.leak())
}

/// The `verbs_device_ops` of the provider that has taken a device.
///
/// # Safety
/// `device` must be live.
pub unsafe fn provider_of(device: *const ibv_device) -> *const c_void {
    // SAFETY: every provider's `ibv_device` is the start of a `verbs_device`.
    unsafe { (*device.cast::<VerbsDevice>()).ops }
}

/// # Safety
/// `device` must be live.
pub unsafe fn is_ours(device: *const ibv_device) -> bool {
    // SAFETY: in every release, `verbs_device_ops` starts with the provider's name.
    ptr::addr_eq(unsafe { provider_of(device).cast::<*const c_char>().read() }, &NAME)
}

/// # Safety
/// libibverbs must have just compared `found` with one of our match tables.
unsafe fn driver_data(found: *const SysfsDevice) -> Option<DriverData> {
    // SAFETY: `matched` is then null, or an entry that `match_table` made.
    unsafe { (*found).matched.as_ref().map(|entry| *entry.driver_data.cast()) }
}

/// Returning false leaves the device to the next provider.
unsafe extern "C" fn match_device(found: *const SysfsDevice) -> bool {
    // SAFETY: libibverbs calls this right after it has searched our table.
    let Some(DriverData { host, backend }) = (unsafe { driver_data(found) }) else { return false };
    // SAFETY: the structure is live, and this release has the field at that offset.
    let (found, version) = unsafe {
        (&*found, found.byte_add(SysfsDevice::abi_version_offset(host.release)).cast::<u32>().read())
    };
    let driver = &backend.driver;
    if !driver.abi.contains(&version) {
        log(
            Level::Warn,
            format_args!(
                "{}: standing aside: ferroce does not know version {version} of the {} kernel interface.",
                text(&found.ibdev_name),
                driver.name
            ),
        );
        return false;
    }
    if kernel_is_too_old(found, driver) {
        return false;
    }
    (backend.objection)(&|| open_node(found))
        .inspect(|why| log(Level::Warn, format_args!("{}: standing aside: {why}.", text(&found.ibdev_name))))
        .is_none()
}

fn open_node(found: &SysfsDevice) -> Option<OwnedFd> {
    let mut path = [0; 96];
    // The longest name leaves room for the closing zero.
    let _ = write!(&mut path[..], "/dev/infiniband/{}", text(&found.sysfs_name));
    File::options().read(true).write(true).open(text(&path)).ok().map(OwnedFd::from)
}

fn text(field: &[u8]) -> &str {
    CStr::from_bytes_until_nul(field).ok().and_then(|text| text.to_str().ok()).unwrap_or_default()
}

/// Asks the kernel once, through the first device node that opens, and says so if it is too old.
fn kernel_is_too_old(found: &SysfsDevice, driver: &Driver) -> bool {
    static TOO_OLD: OnceLock<bool> = OnceLock::new();
    if let Some(&too_old) = TOO_OLD.get() {
        return too_old;
    }
    // No provider can open such a device. It stays in the list, so that `ibv_open_device` gives the reason.
    let Some(node) = open_node(found) else { return false };
    let too_old = !Kernel::new(node.as_raw_fd(), driver.id).has_required_methods();
    if TOO_OLD.set(too_old).is_ok() && too_old {
        log(
            Level::Warn,
            format_args!(
                "standing aside for the stock providers: this kernel lacks the uverbs ioctls of Linux 5.10, which \
                 ferroce needs."
            ),
        );
    }
    too_old
}

unsafe extern "C" fn alloc_device(found: *const SysfsDevice) -> *mut VerbsDevice {
    // SAFETY: libibverbs calls this right after `match_device`.
    let Some(data) = (unsafe { driver_data(found) }) else { return ptr::null_mut() };
    let device = heap::boxed(OurDevice { verbs: VerbsDevice::default(), data });
    device.map_or(ptr::null_mut(), |device| Box::into_raw(device).cast())
}

unsafe extern "C" fn uninit_device(device: *mut VerbsDevice) {
    // SAFETY: libibverbs has dropped its last reference to a device of `alloc_device`.
    drop(unsafe { Box::from_raw(device.cast::<OurDevice>()) });
}

unsafe extern "C" fn alloc_context(device: *mut VerbsDevice, cmd_fd: c_int, _: *mut c_void) -> *mut c_void {
    // SAFETY: libibverbs passes a device of ours, and its open node.
    unsafe { open(device, cmd_fd, false) }
}

unsafe extern "C" fn import_context(device: *mut VerbsDevice, cmd_fd: c_int) -> *mut c_void {
    // SAFETY: libibverbs passes a device of ours, and has checked that the file is its node.
    unsafe { open(device, cmd_fd, true) }
}

/// # Safety
/// `device` must be a live one of [`alloc_device`], and `cmd_fd` its open node.
unsafe fn open(device: *mut VerbsDevice, cmd_fd: c_int, import: bool) -> *mut c_void {
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        let DriverData { host, backend } = (*device.cast::<OurDevice>()).data;
        backend.open(OpenRequest { host, device, cmd_fd, import })
    };
    let verb = if import { "import_device" } else { "open_device" };
    conclude(verb, outcome.map(|context| Some(context.cast_const().cast())));
    outcome.unwrap_or_else(|error| {
        ops::set_errno(error);
        ptr::null_mut()
    })
}
