//! What ferroce tells a user, on the emulator: explanations, `ferroce doctor` and `ferroce selftest`.

mod doctor;
mod mistakes;
mod neighbours;
mod output;
mod selftest;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferroce_tests::{Outcome, workspace};
use serde_json::Value;
use tempfile::TempDir;

/// A directory that the user who runs the programs can read.
fn scratch() -> TempDir {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().expect("a directory")
}

fn parsed(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}: {outcome}"))
}

/// Compiles a C file of the checkout into `directory`.
fn compile(source: &str, directory: &Path, flags: &[&str]) -> PathBuf {
    let output = directory.join("compiled");
    let mut compiler = Command::new("cc");
    compiler.current_dir(workspace()).args(["-Wall", "-Wextra", "-Werror", source, "-o"]).arg(&output);
    assert!(compiler.args(flags).status().expect("a C compiler").success(), "{source} does not compile");
    output
}
