//! The daemon of a named fabric: a process of its own, since any of the fabric's users may end first.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Context;
use ferroce_emulator::Kernel;
use ferroce_emulator::fabric::daemon::Lifetime;

/// Starts a daemon. It gets the socket as its standard input and the fabric as its standard output.
pub fn spawn(listener: OwnedFd, kernel: &Kernel) -> anyhow::Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("fabric-daemon").env_remove("LD_PRELOAD").current_dir("/").process_group(0);
    command.stdin(listener).stdout(kernel.fabric_file().try_clone_to_owned()?).stderr(Stdio::null());
    command.spawn().context("cannot start the fabric's daemon")?;
    Ok(())
}

pub fn main() -> anyhow::Result<ExitCode> {
    // SAFETY: `spawn` passes a fabric. Any other file is refused for its size and its mark.
    let kernel = unsafe { Kernel::open(std::io::stdout().as_fd().try_clone_to_owned()?) };
    let kernel = kernel.context("this command is for `ferroce run --fabric` alone")?;
    kernel.serve(&std::io::stdin().as_fd().try_clone_to_owned()?, Lifetime::Links)?;
    Ok(ExitCode::SUCCESS)
}
