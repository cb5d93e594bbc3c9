//! Finding libraries and symbols that the process has loaded already.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// The address of a symbol.
#[derive(Clone, Copy, PartialEq)]
pub struct Symbol(NonNull<c_void>);

// SAFETY: it is only an address, which is the same in every thread.
unsafe impl Send for Symbol {}

impl Symbol {
    /// The first definition in the global scope: the program, preloaded libraries, and what those link.
    pub fn global(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string.
        found(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).map(Self)
    }

    /// The definition that comes after ferroce's own.
    #[cfg(shared_library)]
    pub fn next(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string.
        found(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }).map(Self)
    }

    /// The first definition after ferroce's own that has this symbol version.
    pub fn next_with_version(name: &CStr, version: &CStr) -> Option<Self> {
        // SAFETY: both are C strings.
        found(unsafe { libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr()) }).map(Self)
    }

    pub fn address(self) -> *const c_void {
        self.0.as_ptr()
    }

    /// # Safety
    /// `F` must be the type of a pointer to this function.
    pub unsafe fn function<F: Copy>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<Self>()) };
        // SAFETY: the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.0) }
    }
}

/// Clears `dlerror` after a failed look-up, or the program would take our failure for its own.
fn found(address: *mut c_void) -> Option<NonNull<c_void>> {
    if address.is_null() {
        // SAFETY: dlerror has no preconditions.
        unsafe { libc::dlerror() };
    }
    NonNull::new(address)
}

/// A loaded library. The handle is never closed, so the library stays loaded and its symbols stay valid.
#[derive(Clone, Copy, PartialEq)]
pub struct SharedObject(NonNull<c_void>);

impl SharedObject {
    fn already_loaded(path: &CStr) -> Option<Self> {
        // SAFETY: the path is a C string, and RTLD_NOLOAD brings no new code into the process.
        found(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// The library whose code or static data is at `address`.
    pub fn containing(address: *const c_void) -> Option<Self> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: dladdr takes any address. On success it fills in `info`, with a C string for the path.
        let path = unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(info.assume_init().dli_fname))
        };
        Self::already_loaded(path?)
    }

    /// Each loaded libibverbs. Python wheels bundle theirs under names such as `libibverbs-1a2b3c4d.so.1`.
    pub fn all_libibverbs() -> impl Iterator<Item = Self> {
        unsafe extern "C" fn collect(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
            // SAFETY: each object has a name, which may be empty, and `paths` is the vector below.
            let (path, paths) =
                unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<CString>>()) };
            let file_name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            if file_name.starts_with(b"libibverbs") {
                paths.push(path.into());
            }
            0
        }
        // The callback runs under a lock of the dynamic linker, so `dlopen` has to wait until afterwards.
        let mut paths = Vec::<CString>::new();
        // SAFETY: the vector outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
        paths.into_iter().filter_map(|path| Self::already_loaded(&path))
    }

    /// Looks in the library, and then in those that it links.
    pub fn symbol(self, name: &CStr) -> Option<Symbol> {
        // SAFETY: the handle is open, and the name is a C string.
        found(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) }).map(Symbol)
    }

    /// As [`Self::symbol`], but takes only a definition with this symbol version.
    pub fn symbol_with_version(self, name: &CStr, version: &CStr) -> Option<Symbol> {
        // SAFETY: the handle is open, and both are C strings.
        found(unsafe { libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()) }).map(Symbol)
    }
}
