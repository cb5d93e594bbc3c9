//! Calls that take a path: opening, `stat` and `access`.

use std::ffi::{CStr, c_char, c_int, c_uint};

use ferroce_emulator::kernel::descriptors::{self, Status};
use ferroce_emulator::kernel::sysfs::{self, Directory};
use ferroce_emulator::{Errno, Result, require};
use libc::{AT_FDCWD, FILE};
use rustix::fs::OFlags;

use crate::kernel;

/// The bytes of a path from the program, which may be null where a descriptor stands for the file.
fn bytes<'a>(path: *const c_char) -> &'a [u8] {
    // SAFETY: these functions take a C string, which lasts for the call.
    if path.is_null() { b"" } else { unsafe { CStr::from_ptr(path) }.to_bytes() }
}

/// The absolute path, if it is in an emulated tree.
fn emulated(directory: c_int, path: *const c_char) -> Option<String> {
    let path = bytes(path);
    if path.starts_with(b"/") {
        return sysfs::is_emulated(path).then(|| String::from_utf8_lossy(path).into());
    }
    let directory = descriptors::get_as::<Directory>(directory)?;
    Some(format!("{}/{}", directory.path, String::from_utf8_lossy(path)))
}

pub(crate) fn open_at(directory: c_int, path: *const c_char, flags: c_int) -> Option<Result<c_int>> {
    if bytes(path) == b"/proc/self/status" {
        return crate::locked_memory::open_status(flags);
    }
    let path = emulated(directory, path)?;
    Some(kernel().and_then(|kernel| kernel.open_path(&path, OFlags::from_bits_retain(flags as u32))))
}

fn status_at(directory: c_int, path: *const c_char) -> Option<Result<Status>> {
    if bytes(path).is_empty() {
        return descriptors::get(directory)?.status().map(Ok);
    }
    let path = emulated(directory, path)?;
    Some(kernel().and_then(|kernel| kernel.status(&path)))
}

/// sysfs gives each attribute the size of a page, whatever it holds.
const SIZE: u32 = 4096;

fn stat_at(directory: c_int, path: *const c_char, out: *mut libc::stat) -> Option<Result<c_int>> {
    Some(status_at(directory, path)?.map(|status| {
        // SAFETY: the caller gives room for the structure, of which zeros are a valid value.
        let out = unsafe {
            out.write_bytes(0, 1);
            &mut *out
        };
        (out.st_mode, out.st_rdev, out.st_ino, out.st_nlink) = (status.mode, status.device, status.inode, 1);
        (out.st_size, out.st_blksize) = (SIZE.into(), SIZE as _);
        0
    }))
}

fn access_at(directory: c_int, path: *const c_char, wanted: c_int) -> Option<Result<c_int>> {
    let allows = |status: Status| require(wanted as libc::mode_t & !status.mode & 0o7 == 0, Errno::ACCESS);
    Some(status_at(directory, path)?.and_then(allows).map(|()| 0))
}

interpose! {
    fn [open, open64](path: *const c_char, flags: c_int, _mode: libc::mode_t) -> c_int {
        open_at(AT_FDCWD, path, flags)
    }

    fn [__open_2, __open64_2](path: *const c_char, flags: c_int) -> c_int {
        open_at(AT_FDCWD, path, flags)
    }

    fn [openat, openat64](directory: c_int, path: *const c_char, flags: c_int, _mode: libc::mode_t) -> c_int {
        open_at(directory, path, flags)
    }

    fn [__openat_2, __openat64_2](directory: c_int, path: *const c_char, flags: c_int) -> c_int {
        open_at(directory, path, flags)
    }

    fn [fopen, fopen64](path: *const c_char, mode: *const c_char) -> *mut FILE {
        let file = emulated(AT_FDCWD, path)?;
        // A stream closes its descriptor where we cannot see it, so only attributes can be streams.
        let opened = kernel().and_then(|kernel| {
            require(kernel.status(&file)?.mode & libc::S_IFMT == libc::S_IFREG, Errno::ISDIR)?;
            require(bytes(mode).starts_with(b"r") && !bytes(mode).contains(&b'+'), Errno::ACCESS)?;
            kernel.open_path(&file, OFlags::CLOEXEC)
        });
        // SAFETY: the descriptor is new, and the mode is the program's string.
        Some(opened.map(|descriptor| unsafe { libc::fdopen(descriptor, mode) }))
    }

    fn [stat, stat64, lstat, lstat64](path: *const c_char, out: *mut libc::stat) -> c_int {
        stat_at(AT_FDCWD, path, out)
    }

    fn [fstat, fstat64](descriptor: c_int, out: *mut libc::stat) -> c_int {
        stat_at(descriptor, std::ptr::null(), out)
    }

    fn [fstatat, fstatat64](directory: c_int, path: *const c_char, out: *mut libc::stat, _flags: c_int) -> c_int {
        stat_at(directory, path, out)
    }

    fn [statx](directory: c_int, path: *const c_char, _flags: c_int, _mask: c_uint, out: *mut libc::statx) -> c_int {
        Some(status_at(directory, path)?.map(|status| {
            // SAFETY: the caller gives room for the structure, of which zeros are a valid value.
            let out = unsafe {
                out.write_bytes(0, 1);
                &mut *out
            };
            (out.stx_mask, out.stx_mode, out.stx_ino) = (libc::STATX_BASIC_STATS, status.mode as u16, status.inode);
            (out.stx_rdev_major, out.stx_rdev_minor) = (libc::major(status.device), libc::minor(status.device));
            (out.stx_nlink, out.stx_size, out.stx_blksize) = (1, SIZE.into(), SIZE);
            0
        }))
    }

    fn [access, eaccess, euidaccess](path: *const c_char, wanted: c_int) -> c_int {
        access_at(AT_FDCWD, path, wanted)
    }

    fn [faccessat](directory: c_int, path: *const c_char, wanted: c_int, _flags: c_int) -> c_int {
        access_at(directory, path, wanted)
    }

    // No emulated file has extended attributes, which `ls -l` asks for.
    fn [getxattr, lgetxattr](path: *const c_char, _name: *const c_char, _value: *mut u8, _size: usize) -> isize {
        Some(status_at(AT_FDCWD, path)?.and(Err(Errno::NODATA)))
    }
}

/// What programs built for a C library older than 2.33 call. Newer ones hide these from `dlsym`.
macro_rules! versioned_stat {
    ($([$($name:ident),+] $arguments:tt => $call:tt;)*) => {$($(versioned_stat!(@one $name $arguments $call);)+)*};
    (@one $name:ident ($($argument:ident: $type:ty),*) ($directory:expr, $path:expr, $out:expr, $flags:expr)) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(_version: c_int, $($argument: $type),*) -> c_int {
            let (directory, path, out, flags) = ($directory, $path, $out, $flags);
            match stat_at(directory, path, out) {
                Some(outcome) => crate::answer(outcome),
                // SAFETY: the program's own call. On a 64-bit machine the kernel has the same structure.
                None => unsafe { libc::syscall(libc::SYS_newfstatat, directory, path, out, flags) as c_int },
            }
        }
    };
}

versioned_stat! {
    [__xstat, __xstat64](path: *const c_char, out: *mut libc::stat) => (AT_FDCWD, path, out, 0);
    [__fxstat, __fxstat64](descriptor: c_int, out: *mut libc::stat) => (descriptor, c"".as_ptr(), out, libc::AT_EMPTY_PATH);
    [__lxstat, __lxstat64](path: *const c_char, out: *mut libc::stat) => (AT_FDCWD, path, out, libc::AT_SYMLINK_NOFOLLOW);
    [__fxstatat, __fxstatat64](directory: c_int, path: *const c_char, out: *mut libc::stat, flags: c_int) => (directory, path, out, flags);
}
