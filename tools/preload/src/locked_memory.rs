//! The emulated limit on locked memory and the amount pinned, in the places where Linux shows its own.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;

use ferroce_emulator::{Errno, Kernel, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::syscall::raw_syscall;

const CAP_IPC_LOCK: u32 = 14;

// A sanitizer asks for its limits before instrumented code can run.
#[cfg(not(fuzzing))]
interpose! {
    fn [getrlimit, getrlimit64](resource: libc::c_uint, out: crate::arguments::Out<libc::rlimit>) -> c_int {
        (resource == libc::RLIMIT_MEMLOCK && !out.as_ptr().is_null()).then_some(())?;
        let limit = Kernel::current()?.lock().ok()?.fabric().settings.memlock;
        Some(out.write(libc::rlimit { rlim_cur: limit, rlim_max: limit }).map(|()| 0))
    }
}

/// Under `--memlock`, opens a `/proc/self/status` that has the emulated `VmPin`. It lacks CAP_IPC_LOCK, since no
/// capability lifts the emulated limit.
pub(crate) fn open_status(flags: c_int) -> Option<Result<c_int>> {
    let machine = Kernel::joined()?.lock().ok()?;
    let pinned = (machine.fabric().settings.memlock != u64::MAX).then(|| machine.pinned_bytes())?;
    drop(machine);
    let rewrite = |line: &str| match line.split_once(":\t") {
        Some(("VmPin", _)) => format!("VmPin:\t{:8} kB\n", pinned >> 10),
        Some(("CapEff", bits)) => {
            format!("CapEff:\t{:016x}\n", u64::from_str_radix(bits, 16).unwrap_or(0) & !(1 << CAP_IPC_LOCK))
        }
        _ => format!("{line}\n"),
    };
    // This spelling of the path is not interposed.
    let text: String = std::fs::read_to_string("/proc/self/./status").ok()?.lines().map(rewrite).collect();
    let closing = if flags & libc::O_CLOEXEC == 0 { MemfdFlags::empty() } else { MemfdFlags::CLOEXEC };
    Some(memfd_create("ferroce-status", closing).map(File::from).and_then(|file| {
        file.write_all_at(text.as_bytes(), 0).map_err(|_| Errno::NOMEM)?;
        Ok(file.into_raw_fd())
    }))
}

/// A strict card locks pages of each region, and Linux does not discard locked pages. Without the lock the call does
/// what it would on a real machine, and the card sees that the region has lost them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn madvise(address: *mut libc::c_void, length: usize, advice: c_int) -> c_int {
    // SAFETY: the program's own call, made directly because allocators make it. Unlocking changes no contents.
    let call = |number| unsafe { raw_syscall(number, [address as usize, length, advice as usize, 0, 0, 0]) };
    let discards = matches!(advice, libc::MADV_DONTNEED | libc::MADV_FREE | libc::MADV_REMOVE);
    let outcome = match call(libc::SYS_madvise) {
        Err(Errno::INVAL)
            if discards
                && Kernel::joined().is_some_and(Kernel::is_strict)
                && address.addr().is_multiple_of(rustix::param::page_size()) =>
        {
            call(libc::SYS_munlock).and_then(|_| call(libc::SYS_madvise))
        }
        outcome => outcome,
    };
    crate::answer(outcome.map(|_| 0))
}
