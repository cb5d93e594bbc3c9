//! A developer's everyday tools and habits work on the emulator, with no setting.

mod checkers;
mod inspection;
mod namespaces;
mod netlink;
mod process_life;
mod sysfs;
mod ucx;

use std::path::PathBuf;

use ferroce_tests::{Outcome, Setup, compile, scratch};
use tempfile::TempDir;

/// A C program of this directory.
struct Program {
    path: PathBuf,
    _directory: TempDir,
}

impl Program {
    fn build(name: &str, flags: &[&str]) -> Self {
        let (directory, flags) = (scratch(), [flags, &["-g", "-pthread", "-libverbs"]].concat());
        Self {
            path: compile(&format!("tests/tests/everyday/{name}.c"), directory.path(), &flags),
            _directory: directory,
        }
    }

    /// Runs it under the words of `launcher`, if there are any.
    fn run_under(&self, setup: &Setup, launcher: &str, arguments: &[&str]) -> Outcome {
        let path = self.path.to_str().unwrap();
        setup.spawn(launcher.split_whitespace().chain([path]).chain(arguments.iter().copied())).wait()
    }

    fn run(&self, setup: &Setup, arguments: &[&str]) -> Outcome {
        self.run_under(setup, "", arguments)
    }
}

fn cx5() -> Setup {
    Setup::emulated("cx5")
}

fn script(setup: &Setup, text: &str) -> Outcome {
    setup.spawn(["sh", "-ec", text]).wait()
}
