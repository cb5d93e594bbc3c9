//! Counts a worker's system calls, with ptrace.
//!
//! The worker brackets an operation with two marker calls. The emulator brackets each call that it
//! answers in the kernel's place, and whatever it does inside counts as that one call.

use crate::crew::Member;
use crate::protocol::Command;
use anyhow::{Result, ensure};
use ferroce_emulator::probe::{MARKER_CALL, Marker};
use std::io;

/// Counts the calls of one prepared operation, if this process may trace its worker.
pub fn count_system_calls(member: &mut Member) -> Result<Option<u32>> {
    let process = member.hello.process;
    let request = |request, address: usize, data: usize| {
        // SAFETY: only PTRACE_GET_SYSCALL_INFO writes here, to a structure of the stated size.
        let result = unsafe { libc::ptrace(request, process, address, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    let next_stop = || {
        let mut status = 0;
        // SAFETY: the status is writable.
        let stopped = unsafe { libc::waitpid(process, &mut status, libc::__WALL) } == process
            && libc::WIFSTOPPED(status);
        ensure!(stopped, "the traced worker ended");
        Ok(())
    };
    if request(libc::PTRACE_SEIZE, 0, libc::PTRACE_O_TRACESYSGOOD as usize).is_err() {
        return Ok(None);
    }
    request(libc::PTRACE_INTERRUPT, 0, 0)?;
    next_stop()?;
    member.tell(Command::Count)?;
    let (mut count, mut depth) = (0, 0);
    loop {
        request(libc::PTRACE_SYSCALL, 0, 0)?;
        next_stop()?;
        // SAFETY: the structure is plain data, and `entry` is its member at a call's entry.
        let call = unsafe {
            let mut stop: libc::ptrace_syscall_info = std::mem::zeroed();
            request(libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&stop), &raw mut stop as usize)?;
            if stop.op != libc::PTRACE_SYSCALL_INFO_ENTRY {
                continue;
            }
            stop.u.entry
        };
        let marks = |marker: Marker| call.nr == MARKER_CALL as u64 && call.args[0] == marker as u64;
        if marks(Marker::Start) {
            count = 0;
        } else if marks(Marker::End) {
            break;
        } else if marks(Marker::Enter) {
            depth += 1;
        } else {
            depth -= u32::from(marks(Marker::Answered) || marks(Marker::Passed));
            count += u32::from(depth == 0 && !marks(Marker::Passed));
        }
    }
    request(libc::PTRACE_DETACH, 0, 0)?;
    member.hear()?;
    Ok(Some(count))
}
