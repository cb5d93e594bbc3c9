//! Build script of the files that `tools/package` ships.
//!
//! A file runs only on the glibc that it was linked against, or a later one. `FERROCE_SYSROOT` names an older glibc
//! than the machine's. Unlike `RUSTFLAGS`, setting it rebuilds none of the dependencies.

use std::env;

/// Passes the sysroot to the linker, in a release build for this machine.
pub fn main() {
    println!("cargo::rerun-if-env-changed=FERROCE_SYSROOT");
    let is_shipped =
        env::var("PROFILE").as_deref() == Ok("release") && env::var("TARGET") == env::var("HOST");
    let Some(sysroot) = env::var("FERROCE_SYSROOT").ok().filter(|path| is_shipped && !path.is_empty()) else {
        return;
    };
    // Debian's gcc looks for start files and libraries in its own directories before those of a sysroot.
    println!("cargo::rustc-link-arg=--sysroot={sysroot}");
    println!("cargo::rustc-link-arg=-B{sysroot}/usr/lib64");
    println!("cargo::rustc-link-arg=-L{sysroot}/usr/lib64");
    // Otherwise a library that calls a newer function would link, and fail only when it is loaded.
    println!("cargo::rustc-link-arg=-Wl,-z,defs");
    // The libgcc_s that the linker sees is the machine's, and needs the machine's glibc. The target has its own.
    println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
}
