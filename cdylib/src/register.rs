//! Getting into libibverbs' list of providers, ahead of the stock ones.
//!
//! The first provider that matches a device gets it. A program that links libmlx5 has that register before
//! a preloaded library's constructor runs, so we also stand in for the registering function itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Once;

use ferroce_provider::{hw, settings};

use crate::backends::{MATCHES, Match};
use crate::device::{self, SysfsDevice, VerbsDevice};
use crate::host::{Host, Loaded};

/// `struct verbs_device_ops`. Release 31 put `import_context` in its middle.
#[repr(C)]
pub struct DeviceOps<Import> {
    name: *const c_char,
    /// Each back end has its own range, which `match_device` checks.
    abi: [u32; 2],
    matches: *const Match,
    static_providers: *const c_void,
    match_device: extern "C" fn(&SysfsDevice) -> bool,
    alloc_context: extern "C" fn(*mut VerbsDevice, c_int, *mut c_void) -> *mut c_void,
    import_context: Import,
    alloc_device: extern "C" fn(&SysfsDevice) -> *const VerbsDevice,
    uninit_device: unsafe extern "C" fn(*mut VerbsDevice),
}

// SAFETY: its pointers are to constants.
unsafe impl<Import> Sync for DeviceOps<Import> {}

impl<Import> DeviceOps<Import> {
    const fn new(import_context: Import) -> Self {
        Self {
            name: c"ferroce".as_ptr(),
            abi: [0, u32::MAX],
            matches: MATCHES.as_ptr(),
            static_providers: ptr::null(),
            match_device: device::match_device,
            alloc_context: device::alloc_context,
            import_context,
            alloc_device: device::alloc_device,
            uninit_device: device::uninit_device,
        }
    }
}

/// The provider, under the name that `ibv_static_providers` expects.
#[unsafe(export_name = "verbs_provider_ferroce")]
static PROVIDER: DeviceOps<extern "C" fn(*mut VerbsDevice, c_int) -> *mut c_void> =
    DeviceOps::new(device::import_context);
static PROVIDER_BEFORE_31: DeviceOps<()> = DeviceOps::new(());

fn provider(host: &Host) -> *const c_void {
    if host.release >= 31 { (&raw const PROVIDER).cast() } else { (&raw const PROVIDER_BEFORE_31).cast() }
}

/// Whether a `verbs_device_ops` is ours.
pub fn is_ours(ops: *const c_void) -> bool {
    ptr::addr_eq(ops, &PROVIDER) || ptr::addr_eq(ops, &PROVIDER_BEFORE_31)
}

/// Registers once, if libibverbs is loaded and we know it. Other processes are left alone.
extern "C" fn register() {
    static REGISTERED: Once = Once::new();
    if settings::text(c"FERROCE_PROVIDER").is_some_and(|wanted| wanted.eq_ignore_ascii_case(b"stock")) {
        return;
    }
    if let Some(host) = Host::find() {
        REGISTERED.call_once(|| {
            hw::enable_bias();
            // SAFETY: the table has this release's layout, and the library is never unloaded.
            unsafe { (host.register)(provider(host)) };
        });
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register;

/// Registers us, and then the provider that called.
unsafe fn register_after_us(function: &CStr, ops: *const c_void) {
    register();
    // SAFETY: every version of the function has this prototype, and the caller meant it to have `ops`.
    unsafe {
        if let Some(real) =
            Loaded::libibverbs().and_then(|library| library.function::<unsafe extern "C" fn(_)>(function))
        {
            real(ops);
        }
    }
}

macro_rules! stand_in {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(ops: *const c_void) {
            const NAME: Result<&CStr, std::ffi::FromBytesWithNulError> =
                CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes());
            // SAFETY: providers call this as they would libibverbs' own.
            unsafe { register_after_us(NAME.unwrap_or_default(), ops) }
        }
    )*};
}

stand_in! {
    verbs_register_driver_25 verbs_register_driver_33 verbs_register_driver_34 verbs_register_driver_57
    verbs_register_driver_59 verbs_register_driver_64 verbs_register_driver_65
}
