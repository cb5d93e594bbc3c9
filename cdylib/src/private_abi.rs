//! The structures of libibverbs' `driver.h` through which it hands devices to a provider.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::AtomicU64;

use ferroce_verbs_abi::ibv_device;

/// `struct verbs_sysfs_dev`, as far as all releases agree. The fields behind these have moved twice.
#[repr(C)]
pub struct SysfsDevice {
    _entry_and_provider_data: [usize; 3],
    /// The entry of the provider's match table that fits the device, or null.
    pub matched: *const MatchEntry,
    _flags: u32,
    /// Of the device node, such as `uverbs0`.
    pub sysfs_name: [u8; 64],
    _sysfs_cdev: u64,
    /// Such as `mlx5_0`.
    pub ibdev_name: [u8; 64],
    _ibdev_path_and_modalias: [u8; 768],
}

impl SysfsDevice {
    /// Where a release has `abi_ver`, the version of the kernel driver's interface.
    pub const fn abi_version_offset(release: u8) -> usize {
        match release {
            ..33 => 1028,
            33..35 => 964,
            35.. => 968,
        }
    }
}

/// `struct verbs_device`. Every provider's `ibv_device` is the start of one.
#[repr(C)]
#[derive(Default)]
pub struct VerbsDevice {
    pub public: ibv_device,
    /// The [`DeviceOps`] of its provider.
    pub ops: *const c_void,
    pub refcount: c_int,
    pub entry_and_sysfs: [usize; 3],
    /// Written at each open, which several threads may do at once.
    pub core_support: AtomicU64,
}

const _: () = assert!(size_of::<VerbsDevice>() == 712 && size_of::<SysfsDevice>() == 944);
const _: () =
    assert!(offset_of!(SysfsDevice, sysfs_name) == 36 && offset_of!(SysfsDevice, ibdev_name) == 112);

/// `struct verbs_match_ent`.
#[repr(C)]
pub struct MatchEntry {
    pub driver_data: *const c_void,
    /// A pattern for the modalias, or a driver id.
    pub key: *const c_void,
    pub pci_vendor: u16,
    pub pci_device: u16,
    pub kind: MatchKind,
}

#[repr(u8)]
pub enum MatchKind {
    Sentinel,
    Pci,
    Modalias,
    DriverId,
}

impl MatchEntry {
    /// Ends a match table.
    pub const SENTINEL: Self = Self {
        driver_data: ptr::null(),
        key: ptr::null(),
        pci_vendor: 0,
        pci_device: 0,
        kind: MatchKind::Sentinel,
    };
}

pub type ImportContext = unsafe extern "C" fn(*mut VerbsDevice, c_int) -> *mut c_void;

/// `struct verbs_device_ops`. Release 31 put `import_context` in its middle: before that, `Import` is `()`.
#[repr(C)]
pub struct DeviceOps<Import> {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: *const MatchEntry,
    pub static_providers: *const c_void,
    pub match_device: unsafe extern "C" fn(*const SysfsDevice) -> bool,
    pub alloc_context: unsafe extern "C" fn(*mut VerbsDevice, c_int, *mut c_void) -> *mut c_void,
    pub import_context: Import,
    pub alloc_device: unsafe extern "C" fn(*const SysfsDevice) -> *mut VerbsDevice,
    pub uninit_device: unsafe extern "C" fn(*mut VerbsDevice),
}

// SAFETY: sharing it shares addresses only. Whoever follows them needs `unsafe`.
unsafe impl<Import: Sync> Sync for DeviceOps<Import> {}
