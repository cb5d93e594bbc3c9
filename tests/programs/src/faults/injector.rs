//! Stands between `libferroce.so` and the C library: fails one of its calls, and notes what it holds.
//!
//! A program's own functions come before those of any library, so these are the ones that the provider gets.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use ferroce_kernel_abi::uverbs::ib_uverbs_ioctl_hdr;

/// A kind of call that can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Command,
    Mapping,
    Allocation,
}

impl Kind {
    /// A command and a mapping fail with values that nothing else gives, to show that the provider passes them on.
    pub fn errno(self) -> c_int {
        match self {
            Self::Command => libc::EREMOTEIO,
            Self::Mapping => libc::ENFILE,
            Self::Allocation => libc::ENOMEM,
        }
    }
}

thread_local! {
    /// Set on the thread that is watched, but not while it is in one of our functions.
    static WATCHING: Cell<bool> = const { Cell::new(false) };
    /// The kind of call to fail, and how many go before it.
    static PLAN: Cell<Option<(Kind, usize)>> = const { Cell::new(None) };
    static INJECTED: Cell<bool> = const { Cell::new(false) };
    static DRIVER: Cell<u32> = const { Cell::new(0) };
    /// The addresses and sizes of the provider's allocations and mappings.
    static HELD: RefCell<Vec<(usize, usize)>> = const { RefCell::new(Vec::new()) };
}

/// Makes call number `ordinal` of this kind fail, counting from 0.
pub fn plan(kind: Kind, ordinal: usize) {
    PLAN.set(Some((kind, ordinal)));
}

/// Watches the provider during `call`, and says whether the planned failure came.
pub fn watch<T>(call: impl FnOnce() -> T) -> (T, bool) {
    WATCHING.set(true);
    let outcome = call();
    WATCHING.set(false);
    let injected = INJECTED.take();
    PLAN.set(PLAN.get().filter(|_| !injected));
    (outcome, injected)
}

/// The sizes of what the provider has allocated or mapped, and not given back.
pub fn held() -> Vec<usize> {
    HELD.with_borrow(|held| held.iter().map(|&(_, bytes)| bytes).collect())
}

/// The `RDMA_DRIVER_*` of the provider's last command.
pub fn driver() -> u32 {
    DRIVER.get()
}

/// Whether the provider is calling, itself or through libibverbs or the C library.
fn provider_is_calling() -> bool {
    let mut frames = [null_mut(); 12];
    // SAFETY: the array has that room, and `dladdr` fills in a C string where it succeeds.
    unsafe {
        let count = libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int);
        let mut files = frames[..count as usize].iter().filter_map(|&frame| {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(frame, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname).to_str().ok())?
        });
        files.find(|file| file.contains("/libferroce")).is_some_and(|file| file.ends_with("/libferroce.so"))
    }
}

/// Makes a call, unless it is the one to fail. `bytes` is what a result other than `failure` holds.
fn intercept(kind: Kind, bytes: Option<usize>, failure: isize, call: impl FnOnce() -> isize) -> isize {
    if !WATCHING.replace(false) {
        return call();
    }
    let by_provider = provider_is_calling();
    let result = match PLAN.get().filter(|&(planned, _)| by_provider && planned == kind) {
        // Memory that has run out stays so, also for the cleaning up.
        Some((_, 0)) if !INJECTED.replace(true) || kind == Kind::Allocation => {
            // SAFETY: the location is this thread's.
            unsafe { *libc::__errno_location() = kind.errno() };
            failure
        }
        plan => {
            plan.inspect(|&(_, ahead)| PLAN.set(Some((kind, ahead.saturating_sub(1)))));
            call()
        }
    };
    if let Some(bytes) = bytes.filter(|_| by_provider && result != failure) {
        HELD.with_borrow_mut(|held| held.push((result as usize, bytes)));
    }
    WATCHING.set(true);
    result
}

fn released(address: *mut c_void, watching: bool) {
    if watching {
        HELD.with_borrow_mut(|held| held.retain(|&(known, _)| known != address as usize));
    }
}

/// The next definition of a function: the emulator's, or the C library's.
macro_rules! next {
    ($name:literal: fn $arguments:tt -> $result:ty) => {
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn $arguments -> $result>(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()))
    };
}

unsafe extern "C" {
    safe fn __libc_malloc(bytes: usize) -> isize;
    safe fn __libc_calloc(count: usize, bytes: usize) -> isize;
    safe fn __libc_memalign(alignment: usize, bytes: usize) -> isize;
    fn __libc_realloc(address: *mut c_void, bytes: usize) -> isize;
    fn __libc_free(address: *mut c_void);
}

#[unsafe(no_mangle)]
extern "C" fn malloc(bytes: usize) -> isize {
    intercept(Kind::Allocation, Some(bytes), 0, || __libc_malloc(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, bytes: usize) -> isize {
    intercept(Kind::Allocation, Some(count.wrapping_mul(bytes)), 0, || __libc_calloc(count, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn posix_memalign(address: &mut isize, alignment: usize, bytes: usize) -> c_int {
    *address = intercept(Kind::Allocation, Some(bytes), 0, || __libc_memalign(alignment, bytes));
    if *address == 0 { libc::ENOMEM } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(address: *mut c_void, bytes: usize) -> isize {
    let watching = WATCHING.get();
    intercept(Kind::Allocation, Some(bytes), 0, || {
        released(address, watching);
        // SAFETY: the caller's own call, passed on.
        unsafe { __libc_realloc(address, bytes) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(address: *mut c_void) {
    released(address, WATCHING.get());
    // SAFETY: the caller's own call, passed on.
    unsafe { __libc_free(address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: usize,
    bytes: usize,
    rights: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> isize {
    // SAFETY: the caller's own call, passed on.
    intercept(Kind::Mapping, Some(bytes), -1, || unsafe {
        next!(c"mmap64": fn(usize, usize, c_int, c_int, c_int, i64) -> isize)(
            at, bytes, rights, flags, file, offset,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(address: *mut c_void, bytes: usize) -> c_int {
    released(address, WATCHING.get());
    // SAFETY: the caller's own call, passed on.
    unsafe { libc::syscall(libc::SYS_munmap, address, bytes) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's own call, passed on. That of uverbs starts with this header.
    intercept(Kind::Command, None, -1, || unsafe {
        if request == ferroce_kernel_abi::uverbs::RDMA_VERBS_IOCTL.into() {
            DRIVER.set((*argument.cast::<ib_uverbs_ioctl_hdr>()).driver_id);
        }
        next!(c"ioctl": fn(c_int, c_ulong, *mut c_void) -> c_int)(file, request, argument) as isize
    }) as c_int
}
