//! Counts a worker's system calls or instructions, with ptrace.

use crate::protocol::Command;
use crate::workers::WorkerProcess;
use anyhow::{Result, ensure};
use ferroce_emulator::probe::{MARKER_CALL, Marker};
use std::io;

/// What a worker raises before and after the instructions to count. By default it is ignored.
pub const BRACKET: i32 = libc::SIGURG;

struct Traced(libc::pid_t);

impl Traced {
    /// Makes a request that starts, stops or resumes the worker.
    fn control(&self, request: Control) -> io::Result<()> {
        let options = if let Control::Seize = request { libc::PTRACE_O_TRACESYSGOOD as usize } else { 0 };
        // SAFETY: none of these requests touches this process's memory.
        let result = unsafe { libc::ptrace(request as _, self.0, 0usize, options) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Makes a `request` after which the worker stops, and returns the signal that it stops with.
    fn run(&self, request: Control) -> Result<i32> {
        self.control(request)?;
        let mut status = 0;
        // SAFETY: the status is writable.
        let changed = unsafe { libc::waitpid(self.0, &mut status, libc::__WALL) } == self.0;
        ensure!(changed && libc::WIFSTOPPED(status), "the traced worker ended");
        Ok(libc::WSTOPSIG(status))
    }

    /// The number and first argument of the system call that the worker is entering, if it has stopped at an entry.
    fn system_call(&self) -> Result<Option<(u64, u64)>> {
        // SAFETY: the structure is plain data of the stated size, and `entry` is its valid member at a call's entry.
        unsafe {
            let mut stop: libc::ptrace_syscall_info = std::mem::zeroed();
            let result =
                libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, self.0, size_of_val(&stop), &raw mut stop);
            ensure!(result >= 0, io::Error::last_os_error());
            Ok((stop.op == libc::PTRACE_SYSCALL_INFO_ENTRY).then(|| (stop.u.entry.nr, stop.u.entry.args[0])))
        }
    }
}

#[derive(Clone, Copy)]
enum Control {
    Seize = libc::PTRACE_SEIZE as isize,
    Interrupt = libc::PTRACE_INTERRUPT as isize,
    Continue = libc::PTRACE_CONT as isize,
    SingleStep = libc::PTRACE_SINGLESTEP as isize,
    NextSystemCall = libc::PTRACE_SYSCALL as isize,
    Detach = libc::PTRACE_DETACH as isize,
}

/// Lets `count` follow one prepared operation, if this process may trace the worker.
fn trace<T>(worker: &mut WorkerProcess, count: impl FnOnce(&Traced) -> Result<T>) -> Result<Option<T>> {
    let traced = Traced(worker.hello.process);
    if traced.control(Control::Seize).is_err() {
        return Ok(None);
    }
    traced.run(Control::Interrupt)?;
    worker.send(Command::Count)?;
    let count = count(&traced)?;
    traced.control(Control::Detach)?;
    worker.receive()?;
    Ok(Some(count))
}

/// The instructions of one posting call. The worker brackets one call and then two, so the brackets' own cancel out.
/// A step takes tens of microseconds in a virtual machine.
pub fn count_instructions(worker: &mut WorkerProcess) -> Result<Option<u32>> {
    trace(worker, |traced| {
        let until_bracket = |request| {
            let mut stops = 0u32;
            while traced.run(request)? != BRACKET {
                stops += 1;
            }
            anyhow::Ok(stops)
        };
        until_bracket(Control::Continue)?;
        let one = until_bracket(Control::SingleStep)?;
        Ok(until_bracket(Control::SingleStep)?.saturating_sub(one))
    })
}

/// The system calls of one control-path operation, which the worker brackets with two marker calls. The emulator
/// brackets each call that it answers in the kernel's place, and whatever it does inside counts as that one call.
pub fn count_system_calls(worker: &mut WorkerProcess) -> Result<Option<u32>> {
    trace(worker, |traced| {
        let (mut count, mut depth) = (0, 0);
        loop {
            traced.run(Control::NextSystemCall)?;
            let Some(call) = traced.system_call()? else { continue };
            let marks = |marker: Marker| call == (MARKER_CALL as u64, marker as u64);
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
