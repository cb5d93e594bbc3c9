//! The daemon of a named fabric: a process of its own, since any of the fabric's users may end first.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Context;
use ferroce_emulator::Kernel;
use ferroce_emulator::fabric::daemon::{Lifetime, Listener};

/// Starts a daemon. It gets the fabric as its standard output, and its sockets as its standard input and error.
pub fn spawn(listener: Listener, kernel: &Kernel) -> anyhow::Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("fabric-daemon").env_remove("LD_PRELOAD").current_dir("/").process_group(0);
    let socket = |index: usize| {
        listener.sockets.get(index).map_or(Ok(Stdio::null()), |socket| socket.try_clone().map(Stdio::from))
    };
    command.stdin(socket(0)?).stdout(kernel.fabric_file().try_clone_to_owned()?).stderr(socket(1)?);
    command.spawn().context("cannot start the fabric's daemon")?;
    // The daemon removes it.
    std::mem::forget(listener.file);
    Ok(())
}

pub fn main() -> anyhow::Result<ExitCode> {
    // SAFETY: `spawn` passes a fabric. Any other file is refused for its size and its mark.
    let kernel = unsafe { Kernel::open(std::io::stdout().as_fd().try_clone_to_owned()?) };
    let kernel = kernel.context("this command is for `ferroce run --fabric` alone")?;
    let mut sockets =
        vec![std::io::stdin().as_fd().try_clone_to_owned()?, std::io::stderr().as_fd().try_clone_to_owned()?];
    sockets.retain(|socket| rustix::net::sockopt::socket_acceptconn(socket) == Ok(true));
    kernel.serve(&Listener::new(sockets), Lifetime::Links)?;
    Ok(ExitCode::SUCCESS)
}
