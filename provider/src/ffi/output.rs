//! Writing from inside someone else's call, which must not notice: no signal, no cancellation, no wait for a reader.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::{IoSlice, Write};
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileTypeExt;
use std::ptr;

use libc::STDERR_FILENO;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Runs `work` without changing errno, and so that nothing in it is a cancellation point. A thread that was cancelled
/// there would leave its queue locked.
pub fn unnoticed<R>(work: impl FnOnce() -> R) -> R {
    let mut cancellation = 0;
    // SAFETY: both calls change only this thread's own state.
    let errno = unsafe {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancellation);
        *libc::__errno_location()
    };
    let result = work();
    // SAFETY: this puts back what was read above.
    unsafe {
        *libc::__errno_location() = errno;
        pthread_setcancelstate(cancellation, ptr::null_mut());
    }
    result
}

/// Opens a file without allocating, as the standard library does for a path.
pub fn open(path: &CStr, flags: c_int) -> Option<File> {
    // SAFETY: the path is a C string, and a descriptor that `open` returns is ours to close.
    unsafe {
        let file = libc::open(path.as_ptr(), flags | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY);
        (file >= 0).then(|| File::from_raw_fd(file))
    }
}

/// Writes `pieces` to standard error with one call, or drops them if that would have to wait.
pub fn write_stderr(pieces: &[IoSlice<'_>]) {
    // SAFETY: the descriptor is only borrowed.
    let stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(STDERR_FILENO) });
    let Ok(kind) = stderr.metadata().map(|status| status.file_type()) else { return };
    if kind.is_socket() {
        // SAFETY: a zeroed header is an empty one, and an `IoSlice` is an `iovec`.
        unsafe {
            let mut message: libc::msghdr = zeroed();
            (message.msg_iov, message.msg_iovlen) = (pieces.as_ptr().cast_mut().cast(), pieces.len() as _);
            libc::sendmsg(STDERR_FILENO, &message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        }
        return;
    }
    // O_NONBLOCK on the program's own descriptor would change its writes too, so a pipe or a terminal is opened anew.
    let own = (!kind.is_file()).then(|| open(c"/proc/self/fd/2", libc::O_WRONLY)).flatten();
    let mut wanted = libc::pollfd { fd: STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the array is this one element.
    if own.is_some() || unsafe { libc::poll(&mut wanted, 1, 0) } == 1 {
        write_without_signals(own.as_ref().unwrap_or(&stderr), pieces);
    }
}

/// A write raises SIGPIPE without a reader, SIGXFSZ past the limit on file sizes, and SIGTTOU in the background.
pub fn write_without_signals(mut file: &File, pieces: &[IoSlice<'_>]) {
    // SAFETY: the signal sets are ours, and the calls change only this thread's mask and pending signals.
    unsafe {
        let [mut ours, mut previous, mut pending] = [zeroed::<libc::sigset_t>(); 3];
        for signal in [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTOU] {
            libc::sigaddset(&mut ours, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &ours, &mut previous);
        libc::sigpending(&mut pending);
        let raised = match file.write_vectored(pieces).map_err(|error| error.raw_os_error()) {
            Err(Some(libc::EPIPE)) => Some(libc::SIGPIPE),
            Err(Some(libc::EFBIG)) => Some(libc::SIGXFSZ),
            _ => None,
        };
        // One that was pending before is the program's.
        if let Some(signal) = raised.filter(|&signal| libc::sigismember(&pending, signal) == 0) {
            libc::sigemptyset(&mut ours);
            libc::sigaddset(&mut ours, signal);
            libc::sigtimedwait(&ours, ptr::null_mut(), &zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
    }
}
