//! Puts the emulated kernel behind a program's C library, and runs the device after each call into
//! the provider. `ferroce run --emulate` preloads it.
//!
//! The exported functions have the contracts of the C functions whose names they take. The variadic
//! ones are declared with their optional argument, which x86-64 and aarch64 pass like any other.
#![allow(clippy::missing_safety_doc, missing_docs)]

/// The C library's own function of this name and type.
macro_rules! real {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {{
        static ADDRESS: $crate::Symbol = $crate::Symbol::new(concat!(stringify!($name), "\0"));
        // SAFETY: the program calls only functions that its C library has, and this is the type of that one.
        unsafe { std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn($($argument),*) -> $result>(ADDRESS.get()) }
    }};
}

/// Exports functions that offer each call to `$emulate`, which gives `None` for what is not emulated.
/// `$emulate` may rely on the contract of the C function.
macro_rules! interpose {
    ($(fn [$($name:ident),+] $arguments:tt -> $result:ty $emulate:block)*) => {
        $($(interpose!(@one $name $arguments -> $result $emulate);)+)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) -> $result:ty $emulate:block) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            let emulated: Option<ferroce_emulator::Result<$result>> = ferroce_emulator::probe::Marker::around(|| $emulate);
            match emulated {
                Some(outcome) => $crate::answer(outcome),
                None => {
                    let real = real!($name: fn($($type),*) -> $result);
                    // SAFETY: the program's own call, passed on.
                    unsafe { real($($argument),*) }
                }
            }
        }
    };
}

mod arguments;
mod closing;
mod descriptors;
mod directories;
mod heap;
mod libibverbs;
mod links;
mod locked_memory;
mod mlx5dv;
mod paths;
mod postings;
mod sockets;
mod syscall;
mod verbs;

use std::ffi::{c_int, c_long, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_emulator::{Errno, Kernel, Result};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn constructor() {
        Kernel::prepare_process();
    }
    constructor
};

/// AddressSanitizer's runtime insists on being the first library, lest another take its calls. This one passes them on.
/// `ferroce run` says so in `ASAN_OPTIONS` too, which a script may replace.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// The next definition of a symbol, looked up on first use.
struct Symbol {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    const NOT_LOOKED_UP: *mut c_void = std::ptr::dangling_mut();

    const fn new(name: &'static str) -> Self {
        assert!(matches!(name.as_bytes().last(), Some(0)));
        Self { name, address: AtomicPtr::new(Self::NOT_LOOKED_UP) }
    }

    /// Null if the C library has no such symbol.
    fn get(&self) -> *mut c_void {
        if self.address.load(Relaxed) == Self::NOT_LOOKED_UP {
            self.address.store(self.look_up(), Relaxed);
        }
        self.address.load(Relaxed)
    }

    /// Before glibc 2.36, `dlsym` gives a symbol's oldest version. That matters for the functions named here.
    fn look_up(&self) -> *mut c_void {
        let version = match self.name {
            "realpath\0" if cfg!(target_arch = "x86_64") => Some(c"GLIBC_2.3"),
            "glob\0" => Some(c"GLIBC_2.27"),
            _ => None,
        };
        // SAFETY: the name and the version end with a zero, and `dladdr` fills in plain data.
        unsafe {
            let library_of = |address: *mut c_void| {
                let mut info: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(address, &mut info);
                info.dli_fbase
            };
            let (name, next) = (self.name.as_ptr().cast(), libc::RTLD_NEXT);
            let first = libc::dlsym(next, name);
            // A sanitizer's definition has no version, and comes before the C library's.
            let current = version.map(|version| libc::dlvsym(next, name, version.as_ptr()));
            current.filter(|&current| library_of(current) == library_of(first)).unwrap_or(first)
        }
    }
}

/// A result type of the C library, with the value that says that a call failed.
trait CResult: PartialEq {
    const FAILURE: Self;
}

impl CResult for c_int {
    const FAILURE: Self = -1;
}

/// `ssize_t`, `off_t`, and the address that `mmap` gives.
impl CResult for isize {
    const FAILURE: Self = -1;
}

impl<T> CResult for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

fn errno() -> &'static std::cell::Cell<c_int> {
    // SAFETY: it is this thread's own, and a `Cell` cannot leave the thread.
    unsafe { &*libc::__errno_location().cast() }
}

fn answer<T: CResult>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        errno().set(error.raw_os_error());
        T::FAILURE
    })
}

/// The kernel, for a call that is certain to be emulated. Without a fabric there are no devices.
fn kernel() -> Result<&'static Kernel> {
    let kernel = Kernel::current().ok_or(Errno::NOENT)?;
    if !kernel.null_nic {
        // SAFETY: `adopt` follows a handle only if it leads to an open context of an emulated device.
        unsafe { ferroce_emulator::linux::uverbs::set_queue_hook(verbs::adopt) };
    }
    Ok(kernel)
}

/// With `FERROCE_NULL_NIC=1`: completes the posted sends of a QP, or with 0 of all QPs of the process.
/// Gives their number, or -1 if one was wrong.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_complete_sends(qpn: u32) -> c_long {
    kernel().and_then(|kernel| kernel.complete_sends(qpn)).map_or(-1, |count| count as c_long)
}

/// With `FERROCE_NULL_NIC=1`: completes the posted receives of a QP, or with 0 of all QPs of the process, each with a
/// message of `length` bytes. Gives their number, or -1 if one was wrong.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_complete_receives(qpn: u32, length: u32) -> c_long {
    kernel().and_then(|kernel| kernel.complete_receives(qpn, length)).map_or(-1, |count| count as c_long)
}

/// Describes a QP's rings, if there is such a QP.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_layout(qpn: u32, layout: &mut ferroce_emulator::probe::Layout) -> bool {
    kernel().and_then(|kernel| kernel.layout(qpn)).map(|found| *layout = found).is_ok()
}

/// The bytes that Linux would have pinned for this process.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_pinned_bytes() -> u64 {
    kernel().and_then(Kernel::pinned_bytes).unwrap_or(0)
}

/// Puts every interposed call between markers for a tracer, or stops that.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_mark_calls(on: bool) {
    ferroce_emulator::probe::MARKING.store(on, Relaxed);
}
