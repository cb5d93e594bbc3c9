//! Settings from the environment.

/// The variable's value, trimmed and in lower case. A set-uid process has no settings.
pub fn text(name: &str) -> Option<String> {
    // SAFETY: getauxval only reads the process's auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None;
    }
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase())
}

/// A switch as rdma-core reads them: `0` is off, and anything else is on.
pub fn switch(name: &str) -> Option<bool> {
    text(name).map(|value| value != "0")
}
