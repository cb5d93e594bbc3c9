//! Closing and duplicating descriptors. The emulator's own stay open, whatever the program closes.

use std::ffi::{c_int, c_uint};

use ferroce_emulator::linux::descriptors;
use ferroce_emulator::{Errno, PRIVATE_FDS, Result, report};

use crate::syscall::raw_syscall;

interpose! {
    fn [close](descriptor: c_int) -> c_int {
        close_one(descriptor)
    }

    fn [close_range](first: c_uint, last: c_uint, flags: c_int) -> c_int {
        // SAFETY: the program gives these descriptors up.
        Some(unsafe { close_all(first, last, flags as c_uint) }.map(|()| 0))
    }
}

/// The emulator's part of `close`. To the program, one of the emulator's own descriptors is not open.
pub(crate) fn close_one(descriptor: c_int) -> Option<Result<c_int>> {
    descriptors::assign(descriptor, None);
    PRIVATE_FDS.contains(descriptor).then_some(Err(Errno::BADF))
}

/// `close_range`, on all but the emulator's own descriptors.
///
/// # Safety
/// The program must have given up the descriptors.
pub(crate) unsafe fn close_all(mut first: c_uint, last: c_uint, flags: c_uint) -> Result<()> {
    let close = |first: c_uint, last: c_uint, flags: c_uint| {
        // SAFETY: the caller vouches for the descriptors.
        unsafe { raw_syscall(libc::SYS_close_range, [first, last, flags, 0, 0, 0].map(|word| word as usize)) }
            .map(drop)
    };
    if first > last || flags & libc::CLOSE_RANGE_CLOEXEC != 0 {
        return close(first, last, flags);
    }
    // An empty call first: if Linux refuses the call or its flags, nothing must be forgotten.
    close(c_uint::MAX, c_uint::MAX, flags)?;
    descriptors::forget_range(first, last);
    for kept in PRIVATE_FDS.within(first..=last) {
        if first < kept {
            close(first, kept - 1, flags)?;
        }
        first = kept + 1;
    }
    if first <= last { close(first, last, flags) } else { Ok(()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn closefrom(first: c_int) {
    let first = first.max(0);
    descriptors::forget_range(first as c_uint, c_uint::MAX);
    let above_ours =
        PRIVATE_FDS.within(first as c_uint..=c_uint::MAX).last().map_or(first, |last| last as c_int + 1);
    // SAFETY: the program gives these descriptors up, and our `close` passes over the emulator's.
    unsafe {
        (first..above_ours).for_each(|descriptor| _ = close(descriptor));
        // glibc has no `closefrom` before 2.34, nor Linux `close_range` before 5.9.
        if close_all(above_ours as c_uint, c_uint::MAX, 0).is_err() {
            let limit = libc::sysconf(libc::_SC_OPEN_MAX) as c_int;
            (above_ours..limit).for_each(|descriptor| _ = close(descriptor));
        }
    }
}

/// Records that `copy`, if the call that made it succeeded, stands for what `original` does.
fn duplicated(original: c_int, copy: c_int) -> c_int {
    if copy >= 0 {
        descriptors::assign(copy, descriptors::get(original));
    }
    copy
}

/// Runs a call that puts `original` in the place of `copy`, unless that is the emulator's.
fn replacing(original: c_int, copy: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if PRIVATE_FDS.contains(copy) {
        report(format!("descriptor {copy} cannot be replaced: the emulator is using it"));
        return crate::answer(Err(Errno::BUSY));
    }
    duplicated(original, call())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dup(original: c_int) -> c_int {
    let real = real!(dup: fn(c_int) -> c_int);
    // SAFETY: the program's own call, passed on.
    duplicated(original, unsafe { real(original) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dup2(original: c_int, copy: c_int) -> c_int {
    let real = real!(dup2: fn(c_int, c_int) -> c_int);
    // SAFETY: the program's own call, passed on.
    replacing(original, copy, || unsafe { real(original, copy) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dup3(original: c_int, copy: c_int, flags: c_int) -> c_int {
    let real = real!(dup3: fn(c_int, c_int, c_int) -> c_int);
    // SAFETY: the program's own call, passed on.
    replacing(original, copy, || unsafe { real(original, copy, flags) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fcntl(descriptor: c_int, command: c_int, argument: usize) -> c_int {
    let real = real!(fcntl: fn(c_int, c_int, usize) -> c_int);
    // SAFETY: the program's own call, passed on.
    let result = unsafe { real(descriptor, command, argument) };
    if matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC) {
        duplicated(descriptor, result)
    } else {
        result
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fcntl64(descriptor: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: on a 64-bit machine the two functions are the same.
    unsafe { fcntl(descriptor, command, argument) }
}
