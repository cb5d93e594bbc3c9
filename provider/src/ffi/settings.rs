//! Settings from the environment.

use std::ffi::CStr;

/// A set-uid process has no settings.
fn is_privileged() -> bool {
    // SAFETY: getauxval only reads the process's auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The variable's value as it is. Nothing here allocates, since that could fail.
pub fn raw(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: the answer is null or a C string, and the C library never frees a value that it has set.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null() && !is_privileged()).then(|| CStr::from_ptr(value))
    }
}

/// The variable's value without the spaces around it.
pub fn text(name: &CStr) -> Option<&'static [u8]> {
    raw(name).map(|value| value.to_bytes().trim_ascii())
}

/// A switch as rdma-core reads them: `0` is off, and anything else is on.
pub fn switch(name: &CStr) -> Option<bool> {
    text(name).map(|value| value != b"0")
}
