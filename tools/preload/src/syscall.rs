//! The C library's `syscall`, by which programs go round the functions that are interposed.
//!
//! The memory hooks of UCX and libfabric patch `mmap`, and then make the system call by number. Programs that must
//! build with an old C library call `close_range` in that way.

use std::arch::asm;
use std::ffi::{c_int, c_long, c_uint};

use ferroce_emulator::{Errno, Result};

/// Makes a system call with no help from the C library. Looking its `syscall` up could allocate, and allocators call
/// `syscall`.
///
/// # Safety
/// As for the system call.
#[inline(always)]
pub(crate) unsafe fn raw_syscall(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<isize> {
    let result: isize;
    // SAFETY: these are Linux's calling conventions, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number, inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(Errno::from_raw_os_error(-result as c_int)) } else { Ok(result) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // SAFETY: the program's own call.
    crate::answer(unsafe {
        let emulated = match number {
            libc::SYS_mmap => {
                crate::descriptors::map(a as _, b, c as c_int, d as c_int, e as c_int, f as i64)
            }
            libc::SYS_close => crate::closing::close_one(a as c_int).map(|refused| refused.map(|_| 0)),
            libc::SYS_close_range => {
                Some(crate::closing::close_all(a as c_uint, b as c_uint, c as c_uint).map(|()| 0))
            }
            _ => None,
        };
        emulated.unwrap_or_else(|| raw_syscall(number, [a, b, c, d, e, f]))
    })
}
