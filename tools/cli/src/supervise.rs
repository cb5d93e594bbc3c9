//! Runs a command in this process's stead: it gets our signals, and we end with its exit status or signal.

use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use libc::{c_int, sigset_t};
use rustix::process::{
    Resource, Rlimit, Signal, getpid, getppid, set_parent_process_death_signal, setrlimit,
};

/// Job control stops and continues us together with the command.
const LEFT_ALONE: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];

/// `judge` is told whether the command succeeded, and can fail a run in which it did.
pub fn run(mut command: Command, judge: impl FnOnce(bool) -> bool) -> anyhow::Result<ExitCode> {
    // SAFETY: the sets are plain data. An ignored SIGCHLD would lose the command's status.
    let (awaited, before) = unsafe {
        let (mut awaited, mut before): (sigset_t, sigset_t) = std::mem::zeroed();
        libc::sigfillset(&mut awaited);
        for signal in LEFT_ALONE {
            libc::sigdelset(&mut awaited, signal);
        }
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &awaited, &mut before);
        (awaited, before)
    };
    let launcher = getpid();
    // SAFETY: between fork and exec this makes only system calls.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            if getppid() == Some(launcher) { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        });
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("ferroce: cannot run {}: {error}", command.get_program().display());
            // These are the statuses that shells give.
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // SAFETY: the structure is plain data, and the child is not yet reaped, so the id is still its own.
        unsafe {
            let mut origin: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&awaited, &mut origin);
            // A terminal sends these to the whole process group, so the command already has them.
            let from_terminal = origin.si_code == libc::SI_KERNEL
                && matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH);
            if signal > 0 && signal != libc::SIGCHLD && !from_terminal {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    };
    if !judge(status.success()) && status.success() {
        return Ok(ExitCode::FAILURE);
    }
    if let Some(signal) = status.signal() {
        // The core dump, if there is one, is the command's.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        // SAFETY: this ends the process.
        unsafe {
            let mut fatal: sigset_t = std::mem::zeroed();
            libc::sigaddset(&mut fatal, signal);
            libc::signal(signal, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &fatal, std::ptr::null_mut());
            libc::raise(signal);
        }
        // The first process of a container cannot kill itself.
        return Ok(ExitCode::from(128 + signal as u8));
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
