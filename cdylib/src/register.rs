//! Getting into the list of providers of each libibverbs in the process, ahead of the stock ones.
//!
//! The first provider that matches a device gets it. We have three chances to register, and take the earliest:
//!
//! - A stock provider registers, through our `verbs_register_driver_N`. One that the program links does so before
//!   the constructor of any preloaded library runs.
//! - Our constructor runs, and libibverbs is loaded.
//! - libibverbs, loaded later by `dlopen`, starts to look for providers, through our `opendir`.

use std::ffi::c_void;
use std::sync::{Mutex, Once, PoisonError};

use ferroce_provider::enable_bias;
use ferroce_provider::ffi::settings;
use ferroce_provider::report::{Level, log};

use crate::device;
use crate::dynlink::{SharedObject, Symbol};
use crate::host::{Host, INTERFACES, Interface};

/// Registers with one libibverbs, unless we have met it before, do not know it, or are told to stand aside.
///
/// # Safety
/// `library` must be a libibverbs.
unsafe fn register_with(library: SharedObject) {
    static ENABLE_BIAS: Once = Once::new();
    let stand_aside =
        settings::text(c"FERROCE_PROVIDER").is_some_and(|wanted| wanted.eq_ignore_ascii_case(b"stock"));
    if stand_aside || !is_new(library) {
        return;
    }
    // SAFETY: the caller's promise.
    match unsafe { Host::examine(library) } {
        Ok(host) => {
            ENABLE_BIAS.call_once(enable_bias);
            if device::register_with(host).is_err() {
                log(Level::Warn, format_args!("standing aside for the stock providers: out of memory."));
            }
        }
        Err(why) => log(
            Level::Warn,
            format_args!("standing aside for the stock providers: {why}. ferroce knows rdma-core 28 to 65."),
        ),
    }
}

/// True the first time that it is asked about a libibverbs.
fn is_new(library: SharedObject) -> bool {
    static SEEN: Mutex<Vec<Option<Symbol>>> = Mutex::new(Vec::new());
    // A library that wraps libibverbs has another handle, but leads to the same private functions. The look-up
    // comes before our lock, because a constructor takes that while it holds the dynamic linker's.
    let identity = library.symbol(c"verbs_set_ops");
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    let is_new = !seen.contains(&identity) && seen.try_reserve(1).is_ok();
    if is_new {
        seen.push(identity);
    }
    is_new
}

/// Does nothing in a process that has not loaded libibverbs.
extern "C" fn register_with_all() {
    // SAFETY: these are the libraries that call themselves libibverbs.
    SharedObject::all_libibverbs().for_each(|library| unsafe { register_with(library) });
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register_with_all;

/// The `verbs_register_driver_N` that the dynamic linker would have given the provider of `ops`, without ferroce.
fn real_register_driver(interface: &Interface, ops: *const c_void) -> Option<Symbol> {
    let Interface { register: name, version, .. } = *interface;
    // This also keeps the provider loaded. We do that to libibverbs, whose list will point into the provider.
    let provider = SharedObject::containing(ops);
    let ferroce = SharedObject::containing((&raw const CONSTRUCTOR).cast());
    let is_not_ours = |symbol: &Symbol| SharedObject::containing(symbol.address()) != ferroce;
    // The global scope comes first, then the provider and what it links. One that links no libibverbs relies on the
    // library that loaded it.
    Symbol::next_with_version(name, version)
        .or_else(|| provider?.symbol(name).filter(is_not_ours))
        .or_else(|| SharedObject::all_libibverbs().find_map(|library| library.symbol(name)))
}

/// Registers ferroce, and then the provider that called, with that provider's libibverbs.
///
/// # Safety
/// `ops` must be a `verbs_device_ops` of the interface whose registering function is called `name`.
unsafe fn register_after_us(name: &str, ops: *const c_void) {
    let interface = INTERFACES.iter().find(|interface| interface.register.to_bytes() == name.as_bytes());
    let Some(real) = interface.and_then(|interface| real_register_driver(interface, ops)) else {
        return log(Level::Warn, format_args!("a provider calls {name}, which no loaded libibverbs has."));
    };
    // SAFETY: only a libibverbs defines this function, and each version of it has this prototype.
    unsafe {
        SharedObject::containing(real.address()).inspect(|&library| register_with(library));
        real.function::<unsafe extern "C" fn(*const c_void)>()(ops);
    }
}

macro_rules! interpose {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(ops: *const c_void) {
            // SAFETY: providers call this as they would libibverbs' own.
            unsafe { register_after_us(stringify!($name), ops) }
        }
    )*};
}

interpose! {
    verbs_register_driver_25 verbs_register_driver_33 verbs_register_driver_34 verbs_register_driver_57
    verbs_register_driver_59 verbs_register_driver_64 verbs_register_driver_65
}

/// libibverbs opens its directory of `.driver` files when no provider has taken a device, and then asks all providers
/// again. Without a stock provider, that is the only sign that a program has loaded it with `dlopen`.
///
/// Its own functions cannot serve as the sign, since such a program calls them through its handle. Interposing
/// `dlopen` would change whose RPATH is searched.
#[cfg(shared_library)]
#[unsafe(no_mangle)]
unsafe extern "C" fn opendir(path: *const std::ffi::c_char) -> *mut libc::DIR {
    use std::ffi::{CStr, c_char};
    use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

    type Opendir = unsafe extern "C" fn(*const c_char) -> *mut libc::DIR;
    // No `OnceLock`: a constructor would wait for it while holding the lock that the look-up needs.
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if REAL.load(Relaxed).is_null() {
        let real = Symbol::next(c"opendir").expect("the C library has opendir");
        REAL.store(real.address().cast_mut(), Relaxed);
    }
    // SAFETY: the caller passes a C string, and `REAL` is the C library's function.
    unsafe {
        if !path.is_null() && CStr::from_ptr(path).to_bytes().ends_with(b"/libibverbs.d") {
            register_with_all();
        }
        std::mem::transmute::<*mut c_void, Opendir>(REAL.load(Relaxed))(path)
    }
}
