//! Calls that take a path: opening, `stat` and `access`.

use std::ffi::{CStr, c_int, c_uint};

use ferroce_emulator::linux::descriptors::{self, Status};
use ferroce_emulator::linux::sysfs::{self, Entry, Target};
use ferroce_emulator::{Errno, Result, require};
use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, FILE};
use rustix::fs::OFlags;

use crate::arguments::{Out, Text};
use crate::syscall::raw_syscall;
use crate::{CResult, Symbol};

/// Answers a call whose path touches an emulated tree.
///
/// If the path leaves the tree again, `on_host` repeats the call with the place where it ends.
pub(crate) fn on_path<T: CResult>(
    directory: c_int,
    path: Text,
    follow: bool,
    on_host: impl FnOnce(&CStr) -> T,
    emulated: impl FnOnce(Entry) -> Result<T>,
) -> Option<Result<T>> {
    Some(sysfs::resolve(directory, path.bytes(), follow)?.and_then(|target| match target {
        Target::Emulated(entry) => emulated(entry),
        Target::Host(path) => match on_host(&path) {
            failed if failed == T::FAILURE => Err(Errno::from_raw_os_error(crate::errno().get())),
            result => Ok(result),
        },
    }))
}

pub(crate) fn open_at(
    directory: c_int,
    path: Text,
    flags: c_int,
    mode: libc::mode_t,
) -> Option<Result<c_int>> {
    if path.bytes() == b"/proc/self/status" {
        return crate::locked_memory::open_status(flags);
    }
    // SAFETY: the path is a C string.
    let on_host = |path: &CStr| unsafe { libc::open(path.as_ptr(), flags, mode) };
    let follow = flags & libc::O_NOFOLLOW == 0;
    on_path(directory, path, follow, on_host, |entry| entry.open(OFlags::from_bits_retain(flags as u32)))
}

/// Answers a call of the `stat` family, in which an empty path stands for `directory` itself.
fn on_status(
    directory: c_int,
    path: Text,
    flags: c_int,
    on_host: impl FnOnce(&CStr) -> c_int,
    emulated: impl FnOnce(Status) -> Result<()>,
) -> Option<Result<c_int>> {
    if path.bytes().is_empty() {
        return Some(emulated(descriptors::get(directory)?.status()?).map(|()| 0));
    }
    on_path(directory, path, flags & AT_SYMLINK_NOFOLLOW == 0, on_host, |entry| {
        emulated(entry.status()).map(|()| 0)
    })
}

/// sysfs gives each attribute the size of a page, whatever it holds.
const SIZE: u32 = 4096;

fn stat_at(directory: c_int, path: Text, out: &Out<libc::stat>, flags: c_int) -> Option<Result<c_int>> {
    let on_host = |path: &CStr| crate::answer(stat_by_kernel(AT_FDCWD, path.as_ptr(), out, flags));
    on_status(directory, path, flags, on_host, |status| {
        // SAFETY: zeros are a valid value.
        let mut answer: libc::stat = unsafe { std::mem::zeroed() };
        (answer.st_mode, answer.st_rdev, answer.st_ino, answer.st_nlink) =
            (status.mode, status.device, status.inode, 1);
        (answer.st_size, answer.st_blksize) = (SIZE.into(), SIZE as _);
        out.write(answer)
    })
}

fn stat_by_kernel(
    directory: c_int,
    path: *const libc::c_char,
    out: &Out<libc::stat>,
    flags: c_int,
) -> Result<c_int> {
    let arguments = [directory as usize, path as usize, out.as_ptr() as usize, flags as usize, 0, 0];
    // SAFETY: the kernel checks the path, and has the same structure on a 64-bit machine.
    unsafe { raw_syscall(libc::SYS_newfstatat, arguments) }.map(|_| 0)
}

/// The emulator's part of `stat` and its like. Before 2.33, glibc exports none of them to pass a call on to.
fn stat_on_any_glibc(
    directory: c_int,
    path: Text,
    out: &Out<libc::stat>,
    flags: c_int,
) -> Option<Result<c_int>> {
    static STAT: Symbol = Symbol::new("stat\0");
    stat_at(directory, path, out, flags)
        .or_else(|| STAT.get().is_null().then(|| stat_by_kernel(directory, path.as_ptr(), out, flags)))
}

fn access_at(directory: c_int, path: Text, wanted: c_int, flags: c_int) -> Option<Result<c_int>> {
    // SAFETY: the path is a C string.
    let on_host = |path: &CStr| unsafe { libc::faccessat(AT_FDCWD, path.as_ptr(), wanted, flags) };
    on_status(directory, path, flags, on_host, |status| {
        require(wanted as libc::mode_t & !status.mode & 0o7 == 0, Errno::ACCESS)
    })
}

/// No emulated file has extended attributes, which `ls -l` asks for. The directories around them are taken to have none.
fn without_attributes(path: Text, answer: Result<isize>) -> Option<Result<isize>> {
    Some(sysfs::resolve(AT_FDCWD, path.bytes(), false)?.and(answer))
}

/// Notes that the program goes to `offset` of a file, and leaves the call to the C library.
fn seeking<T>(descriptor: c_int, offset: i64) -> Option<T> {
    if offset == 0 {
        sysfs::refresh(descriptor);
    }
    None
}

interpose! {
    fn [open, open64](path: Text, flags: c_int, mode: libc::mode_t) -> c_int {
        open_at(AT_FDCWD, path, flags, mode)
    }

    fn [__open_2, __open64_2](path: Text, flags: c_int) -> c_int {
        open_at(AT_FDCWD, path, flags, 0)
    }

    fn [openat, openat64](directory: c_int, path: Text, flags: c_int, mode: libc::mode_t) -> c_int {
        open_at(directory, path, flags, mode)
    }

    fn [__openat_2, __openat64_2](directory: c_int, path: Text, flags: c_int) -> c_int {
        open_at(directory, path, flags, 0)
    }

    fn [fopen, fopen64](path: Text, mode: Text) -> *mut FILE {
        // SAFETY: the path and the mode are C strings.
        let on_host = |path: &CStr| unsafe { libc::fopen(path.as_ptr(), mode.as_ptr()) };
        on_path(AT_FDCWD, path, true, on_host, |entry| {
            // A stream closes its descriptor where we cannot see it, so only attributes can be streams.
            require(entry.status().mode & libc::S_IFMT == libc::S_IFREG, Errno::ISDIR)?;
            require(mode.bytes().starts_with(b"r") && !mode.bytes().contains(&b'+'), Errno::ACCESS)?;
            // SAFETY: the descriptor is new, and the mode is the program's string.
            entry.open(OFlags::CLOEXEC).map(|descriptor| unsafe { libc::fdopen(descriptor, mode.as_ptr()) })
        })
    }

    fn [stat, stat64](path: Text, out: Out<libc::stat>) -> c_int {
        stat_on_any_glibc(AT_FDCWD, path, &out, 0)
    }

    fn [lstat, lstat64](path: Text, out: Out<libc::stat>) -> c_int {
        stat_on_any_glibc(AT_FDCWD, path, &out, AT_SYMLINK_NOFOLLOW)
    }

    fn [fstat, fstat64](descriptor: c_int, out: Out<libc::stat>) -> c_int {
        stat_on_any_glibc(descriptor, Text::EMPTY, &out, libc::AT_EMPTY_PATH)
    }

    fn [fstatat, fstatat64](directory: c_int, path: Text, out: Out<libc::stat>, flags: c_int) -> c_int {
        stat_on_any_glibc(directory, path, &out, flags)
    }

    fn [statx](directory: c_int, path: Text, flags: c_int, mask: c_uint, out: Out<libc::statx>) -> c_int {
        // SAFETY: the path is a C string, and the rest is the program's.
        let on_host = |path: &CStr| unsafe { libc::statx(AT_FDCWD, path.as_ptr(), flags, mask, out.as_ptr()) };
        on_status(directory, path, flags, on_host, |status| {
            // SAFETY: zeros are a valid value.
            let mut answer: libc::statx = unsafe { std::mem::zeroed() };
            (answer.stx_mask, answer.stx_mode, answer.stx_ino) = (libc::STATX_BASIC_STATS, status.mode as u16, status.inode);
            (answer.stx_rdev_major, answer.stx_rdev_minor) = (libc::major(status.device), libc::minor(status.device));
            (answer.stx_nlink, answer.stx_size, answer.stx_blksize) = (1, SIZE.into(), SIZE);
            out.write(answer)
        })
    }

    fn [access](path: Text, wanted: c_int) -> c_int {
        access_at(AT_FDCWD, path, wanted, 0)
    }

    fn [eaccess, euidaccess](path: Text, wanted: c_int) -> c_int {
        access_at(AT_FDCWD, path, wanted, libc::AT_EACCESS)
    }

    fn [faccessat](directory: c_int, path: Text, wanted: c_int, flags: c_int) -> c_int {
        access_at(directory, path, wanted, flags)
    }

    fn [getxattr, lgetxattr](path: Text, _name: Text, _value: *mut u8, _size: usize) -> isize {
        without_attributes(path, Err(Errno::NODATA))
    }

    fn [listxattr, llistxattr](path: Text, _list: *mut u8, _size: usize) -> isize {
        without_attributes(path, Ok(0))
    }

    fn [lseek, lseek64](descriptor: c_int, offset: i64, whence: c_int) -> isize {
        (whence == libc::SEEK_SET).then(|| seeking(descriptor, offset))?
    }

    fn [pread, pread64](descriptor: c_int, _buffer: *mut u8, _size: usize, offset: i64) -> isize {
        seeking(descriptor, offset)
    }

    fn [__pread_chk, __pread64_chk](descriptor: c_int, _buffer: *mut u8, _size: usize, offset: i64, _room: usize) -> isize {
        seeking(descriptor, offset)
    }
}

/// The `__xstat` family, which programs built for glibc before 2.33 call. A newer glibc hides it from `dlsym`.
macro_rules! versioned_stat {
    ($([$($name:ident),+] $arguments:tt => $call:tt;)*) => {$($(versioned_stat!(@one $name $arguments $call);)+)*};
    (@one $name:ident ($($argument:ident: $type:ty),*) ($directory:expr, $path:expr, $out:expr, $flags:expr)) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(_version: c_int, $($argument: $type),*) -> c_int {
            let (directory, path, out, flags) = ($directory, $path, $out, $flags);
            crate::answer(stat_at(directory, path, &out, flags).unwrap_or_else(|| stat_by_kernel(directory, path.as_ptr(), &out, flags)))
        }
    };
}

versioned_stat! {
    [__xstat, __xstat64](path: Text, out: Out<libc::stat>) => (AT_FDCWD, path, out, 0);
    [__fxstat, __fxstat64](descriptor: c_int, out: Out<libc::stat>) => (descriptor, Text::EMPTY, out, libc::AT_EMPTY_PATH);
    [__lxstat, __lxstat64](path: Text, out: Out<libc::stat>) => (AT_FDCWD, path, out, libc::AT_SYMLINK_NOFOLLOW);
    [__fxstatat, __fxstatat64](directory: c_int, path: Text, out: Out<libc::stat>, flags: c_int) => (directory, path, out, flags);
}
