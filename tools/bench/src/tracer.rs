//! Counts a worker's system calls or instructions, with ptrace.

use crate::crew::Member;
use crate::protocol::Command;
use anyhow::{Result, ensure};
use ferroce_emulator::probe::{MARKER_CALL, Marker};
use std::io;

/// What a worker raises before and after the instructions to count. By default it is ignored.
pub const BRACKET: i32 = libc::SIGURG;

struct Traced(libc::pid_t);

impl Traced {
    fn request(&self, request: u32, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: only PTRACE_GET_SYSCALL_INFO writes here, to a structure of the stated size.
        let result = unsafe { libc::ptrace(request, self.0, address, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Makes a `request` after which the worker stops, and returns the signal that it stops with.
    fn run(&self, request: u32) -> Result<i32> {
        self.request(request, 0, 0)?;
        let mut status = 0;
        // SAFETY: the status is writable.
        let changed = unsafe { libc::waitpid(self.0, &mut status, libc::__WALL) } == self.0;
        ensure!(changed && libc::WIFSTOPPED(status), "the traced worker ended");
        Ok(libc::WSTOPSIG(status))
    }
}

/// Lets `count` follow one prepared operation, if this process may trace its worker.
fn trace<T>(member: &mut Member, count: impl FnOnce(&Traced) -> Result<T>) -> Result<Option<T>> {
    let worker = Traced(member.hello.process);
    if worker.request(libc::PTRACE_SEIZE, 0, libc::PTRACE_O_TRACESYSGOOD as usize).is_err() {
        return Ok(None);
    }
    worker.run(libc::PTRACE_INTERRUPT)?;
    member.tell(Command::Count)?;
    let count = count(&worker)?;
    worker.request(libc::PTRACE_DETACH, 0, 0)?;
    member.hear()?;
    Ok(Some(count))
}

/// The instructions of one posting call. The worker brackets one call and then two, so the brackets' own cancel out.
/// A step takes tens of microseconds in a virtual machine.
pub fn count_instructions(member: &mut Member) -> Result<Option<u32>> {
    trace(member, |worker| {
        let until_bracket = |request| {
            let mut stops = 0u32;
            while worker.run(request)? != BRACKET {
                stops += 1;
            }
            anyhow::Ok(stops)
        };
        until_bracket(libc::PTRACE_CONT)?;
        let one = until_bracket(libc::PTRACE_SINGLESTEP)?;
        Ok(until_bracket(libc::PTRACE_SINGLESTEP)?.saturating_sub(one))
    })
}

/// The system calls of one control-path operation, which the worker brackets with two marker calls. The emulator
/// brackets each call that it answers in the kernel's place, and whatever it does inside counts as that one call.
pub fn count_system_calls(member: &mut Member) -> Result<Option<u32>> {
    trace(member, |worker| {
        let (mut count, mut depth) = (0, 0);
        loop {
            worker.run(libc::PTRACE_SYSCALL)?;
            // SAFETY: the structure is plain data, and `entry` is its member at a call's entry.
            let call = unsafe {
                let mut stop: libc::ptrace_syscall_info = std::mem::zeroed();
                worker.request(libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&stop), &raw mut stop as usize)?;
                if stop.op != libc::PTRACE_SYSCALL_INFO_ENTRY {
                    continue;
                }
                stop.u.entry
            };
            let marks = |marker: Marker| call.nr == MARKER_CALL as u64 && call.args[0] == marker as u64;
            if marks(Marker::Start) {
                count = 0;
            } else if marks(Marker::End) {
                return Ok(count);
            } else if marks(Marker::Enter) {
                depth += 1;
            } else {
                depth -= u32::from(marks(Marker::Answered) || marks(Marker::Passed));
                count += u32::from(depth == 0 && !marks(Marker::Passed));
            }
        }
    })
}
