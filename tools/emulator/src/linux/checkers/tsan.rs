//! ThreadSanitizer's annotations, which GCC's and Clang's runtimes both export.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

/// Takes the caller's file and line.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);
type Synchronisation = unsafe extern "C" fn(*const c_void);

struct Runtime {
    ignore_begin: Annotation,
    ignore_end: Annotation,
    release: Synchronisation,
    acquire: Synchronisation,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// A function of a sanitizer's runtime, if the program has it.
///
/// # Safety
/// `F` must be the type of a pointer to the function.
pub unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        // The program's next `dlerror` must not tell of this search.
        libc::dlerror();
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// Says whether the program has the runtime.
pub fn detect() -> bool {
    // SAFETY: these are the functions' prototypes.
    let find = || unsafe {
        Some(Runtime {
            release: function(c"__tsan_release")?,
            acquire: function(c"__tsan_acquire")?,
            // Despite their names, these two cover writes too.
            ignore_begin: function(c"AnnotateIgnoreReadsBegin")?,
            ignore_end: function(c"AnnotateIgnoreReadsEnd")?,
        })
    };
    find().is_some_and(|runtime| RUNTIME.set(runtime).is_ok())
}

/// Calls nest, and must be balanced before the thread ends.
pub fn set_ignored(ignored: bool) {
    if let Some(runtime) = RUNTIME.get() {
        let annotate = if ignored { runtime.ignore_begin } else { runtime.ignore_end };
        // SAFETY: the file is a C string.
        unsafe { annotate(c"ferroce".as_ptr(), 0) };
    }
}

#[cold]
pub fn enter_provider() {
    // SAFETY: any address can name a point of synchronisation.
    RUNTIME.get().inspect(|runtime| unsafe { (runtime.release)((&raw const RUNTIME).cast()) });
    set_ignored(true);
}

#[cold]
pub fn leave_provider() {
    set_ignored(false);
    // SAFETY: any address can name a point of synchronisation.
    RUNTIME.get().inspect(|runtime| unsafe { (runtime.acquire)((&raw const RUNTIME).cast()) });
}
