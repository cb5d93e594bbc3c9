//! Calls that take a path: opening, `stat` and `access`.

use std::ffi::{c_int, c_uint};

use ferroce_emulator::linux::descriptors::{self, Status};
use ferroce_emulator::linux::sysfs::{self, Directory};
use ferroce_emulator::{Errno, Result, require};
use libc::{AT_FDCWD, FILE};
use rustix::fs::OFlags;

use crate::arguments::{Out, Text};
use crate::syscall::raw_syscall;
use crate::{Symbol, kernel};

/// The absolute path, if it is in an emulated tree.
fn emulated(directory: c_int, path: Text) -> Option<String> {
    let path = path.bytes();
    if path.starts_with(b"/") {
        return sysfs::is_emulated(path).then(|| String::from_utf8_lossy(path).into());
    }
    let directory = descriptors::get_as::<Directory>(directory)?;
    Some(format!("{}/{}", directory.path, String::from_utf8_lossy(path)))
}

pub(crate) fn open_at(directory: c_int, path: Text, flags: c_int) -> Option<Result<c_int>> {
    if path.bytes() == b"/proc/self/status" {
        return crate::locked_memory::open_status(flags);
    }
    let path = emulated(directory, path)?;
    Some(kernel().and_then(|kernel| kernel.open_path(&path, OFlags::from_bits_retain(flags as u32))))
}

fn status_at(directory: c_int, path: Text) -> Option<Result<Status>> {
    if path.bytes().is_empty() {
        return descriptors::get(directory)?.status().map(Ok);
    }
    let path = emulated(directory, path)?;
    Some(kernel().and_then(|kernel| kernel.status(&path)))
}

/// sysfs gives each attribute the size of a page, whatever it holds.
const SIZE: u32 = 4096;

fn stat_at(directory: c_int, path: Text, out: &Out<libc::stat>) -> Option<Result<c_int>> {
    Some(status_at(directory, path)?.and_then(|status| {
        // SAFETY: zeros are a valid value.
        let mut answer: libc::stat = unsafe { std::mem::zeroed() };
        (answer.st_mode, answer.st_rdev, answer.st_ino, answer.st_nlink) =
            (status.mode, status.device, status.inode, 1);
        (answer.st_size, answer.st_blksize) = (SIZE.into(), SIZE as _);
        out.write(answer).map(|()| 0)
    }))
}

fn stat_by_kernel(directory: c_int, path: Text, out: &Out<libc::stat>, flags: c_int) -> Result<c_int> {
    let arguments = [directory as usize, path.as_ptr() as usize, out.as_ptr() as usize, flags as usize, 0, 0];
    // SAFETY: the program's own call. On a 64-bit machine the kernel has the same structure.
    unsafe { raw_syscall(libc::SYS_newfstatat, arguments) }.map(|_| 0)
}

/// Before 2.33, glibc exports no `stat` to pass a call on to.
fn stat_on_old_glibc(
    directory: c_int,
    path: Text,
    out: &Out<libc::stat>,
    flags: c_int,
) -> Option<Result<c_int>> {
    static STAT: Symbol = Symbol::new("stat\0");
    STAT.get().is_null().then(|| stat_by_kernel(directory, path, out, flags))
}

fn access_at(directory: c_int, path: Text, wanted: c_int) -> Option<Result<c_int>> {
    let allows = |status: Status| require(wanted as libc::mode_t & !status.mode & 0o7 == 0, Errno::ACCESS);
    Some(status_at(directory, path)?.and_then(allows).map(|()| 0))
}

interpose! {
    fn [open, open64](path: Text, flags: c_int, _mode: libc::mode_t) -> c_int {
        open_at(AT_FDCWD, path, flags)
    }

    fn [__open_2, __open64_2](path: Text, flags: c_int) -> c_int {
        open_at(AT_FDCWD, path, flags)
    }

    fn [openat, openat64](directory: c_int, path: Text, flags: c_int, _mode: libc::mode_t) -> c_int {
        open_at(directory, path, flags)
    }

    fn [__openat_2, __openat64_2](directory: c_int, path: Text, flags: c_int) -> c_int {
        open_at(directory, path, flags)
    }

    fn [fopen, fopen64](path: Text, mode: Text) -> *mut FILE {
        let file = emulated(AT_FDCWD, path)?;
        // A stream closes its descriptor where we cannot see it, so only attributes can be streams.
        let opened = kernel().and_then(|kernel| {
            require(kernel.status(&file)?.mode & libc::S_IFMT == libc::S_IFREG, Errno::ISDIR)?;
            require(mode.bytes().starts_with(b"r") && !mode.bytes().contains(&b'+'), Errno::ACCESS)?;
            kernel.open_path(&file, OFlags::CLOEXEC)
        });
        // SAFETY: the descriptor is new, and the mode is the program's string.
        Some(opened.map(|descriptor| unsafe { libc::fdopen(descriptor, mode.as_ptr()) }))
    }

    fn [stat, stat64](path: Text, out: Out<libc::stat>) -> c_int {
        stat_at(AT_FDCWD, path, &out).or_else(|| stat_on_old_glibc(AT_FDCWD, path, &out, 0))
    }

    fn [lstat, lstat64](path: Text, out: Out<libc::stat>) -> c_int {
        stat_at(AT_FDCWD, path, &out).or_else(|| stat_on_old_glibc(AT_FDCWD, path, &out, libc::AT_SYMLINK_NOFOLLOW))
    }

    fn [fstat, fstat64](descriptor: c_int, out: Out<libc::stat>) -> c_int {
        stat_at(descriptor, Text::EMPTY, &out).or_else(|| stat_on_old_glibc(descriptor, Text::EMPTY, &out, libc::AT_EMPTY_PATH))
    }

    fn [fstatat, fstatat64](directory: c_int, path: Text, out: Out<libc::stat>, flags: c_int) -> c_int {
        stat_at(directory, path, &out).or_else(|| stat_on_old_glibc(directory, path, &out, flags))
    }

    fn [statx](directory: c_int, path: Text, _flags: c_int, _mask: c_uint, out: Out<libc::statx>) -> c_int {
        Some(status_at(directory, path)?.and_then(|status| {
            // SAFETY: zeros are a valid value.
            let mut answer: libc::statx = unsafe { std::mem::zeroed() };
            (answer.stx_mask, answer.stx_mode, answer.stx_ino) = (libc::STATX_BASIC_STATS, status.mode as u16, status.inode);
            (answer.stx_rdev_major, answer.stx_rdev_minor) = (libc::major(status.device), libc::minor(status.device));
            (answer.stx_nlink, answer.stx_size, answer.stx_blksize) = (1, SIZE.into(), SIZE);
            out.write(answer).map(|()| 0)
        }))
    }

    fn [access, eaccess, euidaccess](path: Text, wanted: c_int) -> c_int {
        access_at(AT_FDCWD, path, wanted)
    }

    fn [faccessat](directory: c_int, path: Text, wanted: c_int, _flags: c_int) -> c_int {
        access_at(directory, path, wanted)
    }

    // No emulated file has extended attributes, which `ls -l` asks for.
    fn [getxattr, lgetxattr](path: Text, _name: Text, _value: *mut u8, _size: usize) -> isize {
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
            crate::answer(stat_at(directory, path, &out).unwrap_or_else(|| stat_by_kernel(directory, path, &out, flags)))
        }
    };
}

versioned_stat! {
    [__xstat, __xstat64](path: Text, out: Out<libc::stat>) => (AT_FDCWD, path, out, 0);
    [__fxstat, __fxstat64](descriptor: c_int, out: Out<libc::stat>) => (descriptor, Text::EMPTY, out, libc::AT_EMPTY_PATH);
    [__lxstat, __lxstat64](path: Text, out: Out<libc::stat>) => (AT_FDCWD, path, out, libc::AT_SYMLINK_NOFOLLOW);
    [__fxstatat, __fxstatat64](directory: c_int, path: Text, out: Out<libc::stat>, flags: c_int) => (directory, path, out, flags);
}
