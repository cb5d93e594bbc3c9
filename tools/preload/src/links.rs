//! Links, canonical paths and the working directory.

use std::ffi::{CStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use ferroce_emulator::linux::descriptors;
use ferroce_emulator::linux::sysfs::{Directory, cwd};
use ferroce_emulator::{Errno, Result, require};
use libc::AT_FDCWD;

use crate::arguments::Text;
use crate::paths::on_path;

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// # Safety
/// `buffer` must have room for `size` bytes.
unsafe fn read_link_at(
    directory: c_int,
    path: Text,
    buffer: *mut c_char,
    size: usize,
) -> Option<Result<isize>> {
    // SAFETY: the caller vouches for the buffer.
    let on_host = |path: &CStr| unsafe { libc::readlink(path.as_ptr(), buffer, size) };
    on_path(directory, path, false, on_host, |entry| {
        let target = entry.link_target()?;
        let length = target.len().min(size);
        require(length > 0, Errno::INVAL)?;
        // SAFETY: the caller vouches for the buffer.
        unsafe { buffer.copy_from(target.as_ptr().cast(), length) };
        Ok(length as isize)
    })
}

/// Stores a path as a C string. A null `buffer` is replaced by one from `malloc`, of at least `size` bytes.
///
/// # Safety
/// Any other `buffer` must have room for `size` bytes.
unsafe fn give_path(path: &std::path::Path, buffer: *mut c_char, size: usize) -> Result<*mut c_char> {
    let path = path.as_os_str().as_bytes();
    let size = if buffer.is_null() && size == 0 { path.len() + 1 } else { size };
    require(path.len() < size, Errno::RANGE)?;
    // SAFETY: the buffer has `size` bytes, which is more than the path has.
    unsafe {
        let buffer = if buffer.is_null() { libc::malloc(size).cast() } else { buffer };
        require(!buffer.is_null(), Errno::NOMEM)?;
        buffer.copy_from(path.as_ptr().cast(), path.len());
        buffer.add(path.len()).write(0);
        Ok(buffer)
    }
}

/// # Safety
/// `buffer` must be null, or have room for `PATH_MAX` bytes.
unsafe fn real_path(path: Text, buffer: *mut c_char) -> Option<Result<*mut c_char>> {
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        let on_host = |path: &CStr| libc::realpath(path.as_ptr(), buffer);
        on_path(AT_FDCWD, path, true, on_host, |entry| give_path(entry.path(), buffer, PATH_MAX))
    }
}

// The `_chk` functions are those of `_FORTIFY_SOURCE`. A buffer that is too small is left to the C library, which aborts.
interpose! {
    fn [readlink](path: Text, buffer: *mut c_char, size: usize) -> isize {
        // SAFETY: the program vouches for the buffer.
        unsafe { read_link_at(AT_FDCWD, path, buffer, size) }
    }

    fn [__readlink_chk](path: Text, buffer: *mut c_char, size: usize, room: usize) -> isize {
        // SAFETY: the program vouches for the buffer.
        (size <= room).then(|| unsafe { read_link_at(AT_FDCWD, path, buffer, size) })?
    }

    fn [readlinkat](directory: c_int, path: Text, buffer: *mut c_char, size: usize) -> isize {
        // SAFETY: the program vouches for the buffer.
        unsafe { read_link_at(directory, path, buffer, size) }
    }

    fn [__readlinkat_chk](directory: c_int, path: Text, buffer: *mut c_char, size: usize, room: usize) -> isize {
        // SAFETY: the program vouches for the buffer.
        (size <= room).then(|| unsafe { read_link_at(directory, path, buffer, size) })?
    }

    fn [realpath](path: Text, buffer: *mut c_char) -> *mut c_char {
        // SAFETY: the program vouches for the buffer.
        unsafe { real_path(path, buffer) }
    }

    fn [__realpath_chk](path: Text, buffer: *mut c_char, room: usize) -> *mut c_char {
        // SAFETY: the program vouches for the buffer.
        (room >= PATH_MAX).then(|| unsafe { real_path(path, buffer) })?
    }

    fn [canonicalize_file_name](path: Text) -> *mut c_char {
        // SAFETY: the buffer is null.
        unsafe { real_path(path, std::ptr::null_mut()) }
    }

    fn [chdir](path: Text) -> c_int {
        // SAFETY: the path is a C string.
        let on_host = |path: &CStr| unsafe { libc::chdir(path.as_ptr()) };
        on_path(AT_FDCWD, path, true, on_host, |entry| entry.enter().map(|()| 0))
    }

    fn [fchdir](descriptor: c_int) -> c_int {
        Some(descriptors::get_as::<Directory>(descriptor)?.enter().map(|()| 0))
    }

    fn [getcwd](buffer: *mut c_char, size: usize) -> *mut c_char {
        // SAFETY: the program vouches for the buffer.
        Some(unsafe { give_path(&cwd::current()?, buffer, size) })
    }

    fn [__getcwd_chk](buffer: *mut c_char, size: usize, room: usize) -> *mut c_char {
        // SAFETY: the program vouches for the buffer.
        Some(unsafe { give_path(&cwd::current().filter(|_| size <= room)?, buffer, size) })
    }

    fn [get_current_dir_name]() -> *mut c_char {
        // SAFETY: the buffer is null.
        Some(unsafe { give_path(&cwd::current()?, std::ptr::null_mut(), 0) })
    }
}
