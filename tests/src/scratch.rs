//! Files that a test makes for the programs that it runs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::workspace;

/// A directory that the user who runs the programs can read.
pub fn scratch() -> TempDir {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().expect("a directory")
}

/// Compiles a C file of the checkout into `directory`.
pub fn compile(source: &str, directory: &Path, flags: &[&str]) -> PathBuf {
    let output = directory.join(Path::new(source).file_stem().expect("a file name"));
    let mut compiler = Command::new("cc");
    compiler.current_dir(workspace()).args(["-Wall", "-Wextra", "-Werror", source, "-o"]).arg(&output);
    assert!(compiler.args(flags).status().expect("a C compiler").success(), "{source} does not compile");
    output
}
