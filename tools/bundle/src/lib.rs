//! ferroce's shared libraries as data. `cargo install` keeps only executables, so the command carries them then.

#![no_std]

/// Each file's name and contents. There are none in a build that leaves the files beside the command.
pub static LIBRARIES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/libraries.rs"));

/// Tells this build's libraries from another's.
pub const FINGERPRINT: &str = env!("FINGERPRINT");
