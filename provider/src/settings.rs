//! Settings from the environment.

use std::ffi::CStr;

/// A set-uid process has no settings.
fn is_privileged() -> bool {
    // SAFETY: getauxval only reads the process's auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The variable's value as it is, without an allocation.
pub fn raw(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: the answer is null or a C string, and the C library never frees a value that it has set.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null() && !is_privileged()).then(|| CStr::from_ptr(value))
    }
}

/// The variable's value, trimmed and in lower case.
pub fn text(name: &str) -> Option<String> {
    if is_privileged() {
        return None;
    }
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase())
}

/// A switch as rdma-core reads them: `0` is off, and anything else is on.
pub fn switch(name: &str) -> Option<bool> {
    text(name).map(|value| value != "0")
}
