//! Builds the shared libraries with a second cargo, since stable cargo cannot depend on them as files.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const LIBRARIES: [&str; 3] = ["libferroce.so", "libferroce_preload.so", "libferroce_floor.so"];
const SOURCES: [&str; 9] = [
    "Cargo.toml",
    "Cargo.lock",
    "cdylib",
    "kernel-abi",
    "provider",
    "tools/emulator",
    "tools/floor",
    "tools/preload",
    "verbs-abi",
];

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}

/// Returns the directory that has the libraries.
fn build(scratch: &Path) -> io::Result<PathBuf> {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--locked",
            "--release",
            "-p",
            "ferroce-cdylib",
            "-p",
            "ferroce-preload",
            "-p",
            "ferroce-floor",
        ])
        .args(["--target", &variable("TARGET")])
        .current_dir(workspace)
        // The outer cargo has its own directories locked.
        .env("CARGO_TARGET_DIR", scratch)
        .env("CARGO_BUILD_BUILD_DIR", scratch)
        .status()?;
    assert!(status.success(), "cannot build {LIBRARIES:?}");
    Ok(scratch.join(variable("TARGET")).join("release"))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(variable("OUT_DIR"));
    let (mut entries, mut hasher) = (String::new(), DefaultHasher::new());
    // A debug build is for working on the command, and should be quick.
    if !cfg!(feature = "empty") && variable("PROFILE") == "release" {
        let directory = build(&out.join("target"))?;
        for name in LIBRARIES {
            let path = directory.join(name);
            hasher.write(&fs::read(&path)?);
            entries += &format!("({name:?}, include_bytes!({path:?})),");
        }
    }
    println!("cargo::rustc-env=FINGERPRINT={:016x}", hasher.finish());
    fs::write(out.join("libraries.rs"), format!("&[{entries}]"))
}
