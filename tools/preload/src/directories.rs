//! Listing emulated directories. The `DIR` is a real one, whose descriptor stands for ours.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_emulator::Result;
use ferroce_emulator::linux::descriptors;
use ferroce_emulator::linux::sysfs::{self, Directory};
use libc::{AT_FDCWD, DIR, dirent64};

use crate::arguments::{Out, Stream, Text};
use crate::paths::open_at;

fn emulated(stream: Stream) -> Option<Arc<Directory>> {
    descriptors::get_as(stream.descriptor()?)
}

/// An entry must last until the next call on its stream, and a program may walk several at once.
fn entry_for(descriptor: c_int) -> *mut dirent64 {
    const STREAMS: usize = 16;
    // SAFETY: zeros are a valid entry.
    const EMPTY: dirent64 = unsafe { std::mem::zeroed() };
    thread_local!(static ENTRIES: UnsafeCell<Box<[dirent64; STREAMS]>> = Box::new([EMPTY; STREAMS]).into());
    // SAFETY: the array is this thread's, and no reference to it outlives this expression.
    ENTRIES.with(|entries| unsafe { &raw mut (*entries.get())[descriptor as usize % STREAMS] })
}

fn open_stream(directory: c_int, path: Text) -> Option<Result<*mut DIR>> {
    let opened = open_at(directory, path, libc::O_DIRECTORY | libc::O_CLOEXEC, 0)?;
    // SAFETY: the descriptor is new.
    Some(opened.map(|descriptor| unsafe { libc::fdopendir(descriptor) }))
}

type Filter = Option<unsafe extern "C" fn(*const dirent64) -> c_int>;
/// Takes two pointers to pointers to entries.
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// A copy of `values` that the program will give to `free`.
fn in_malloc<T: Copy>(values: &[T]) -> *mut T {
    // SAFETY: the block has room for the values, and is aligned for any of C's types.
    unsafe {
        let block = libc::malloc(size_of_val(values).max(1)).cast::<T>();
        assert!(!block.is_null(), "out of memory");
        block.copy_from(values.as_ptr(), values.len());
        block
    }
}

/// `scandirat`. The C library's own reads directories by calls that cannot be interposed.
///
/// # Safety
/// `filter` and `order` must be the functions that `scandirat` asks for.
unsafe fn scan(
    directory: c_int,
    path: Text,
    list: &Out<*mut *mut dirent64>,
    filter: Filter,
    order: Order,
) -> Option<Result<c_int>> {
    // SAFETY: the stream is open until the end, and the caller vouches for the functions.
    Some(open_stream(directory, path)?.and_then(|stream| unsafe {
        let mut entries = Vec::new();
        while let Some(entry) = libc::readdir64(stream).as_ref() {
            if filter.is_none_or(|filter| filter(entry) != 0) {
                // A real directory's last entry may end before the structure does.
                let bytes =
                    std::slice::from_raw_parts(std::ptr::from_ref(entry).cast::<u8>(), entry.d_reclen.into());
                entries.push(in_malloc(bytes).cast::<dirent64>());
            }
        }
        libc::closedir(stream);
        if order.is_some() {
            libc::qsort(entries.as_mut_ptr().cast(), entries.len(), size_of::<*mut dirent64>(), order);
        }
        list.write(in_malloc(&entries)).map(|()| entries.len() as c_int)
    }))
}

interpose! {
    fn [opendir](path: Text) -> *mut DIR {
        open_stream(AT_FDCWD, path)
    }

    fn [readdir, readdir64](stream: Stream) -> *mut dirent64 {
        let directory = emulated(stream)?;
        let position = directory.position.fetch_add(1, Relaxed);
        let Some(found) = directory.entries.get(position) else { return Some(Ok(std::ptr::null_mut())) };
        // SAFETY: the entry is this thread's, and the program gives up the last one with this call.
        let entry = unsafe { &mut *entry_for(stream.descriptor()?) };
        (entry.d_ino, entry.d_off) = (found.status.inode, position as i64 + 1);
        // `IFTODT` in dirent.h.
        entry.d_type = (found.status.mode >> 12) as u8;
        entry.d_reclen = size_of::<dirent64>() as u16;
        for (to, from) in entry.d_name.iter_mut().zip(found.name.bytes().chain([0])) {
            *to = from as c_char;
        }
        Some(Ok(entry))
    }

    // The C function returns nothing, and its callers ignore the result that we pass on.
    fn [rewinddir](stream: Stream) -> c_int {
        emulated(stream)?.position.store(0, Relaxed);
        None
    }

    fn [closedir](stream: Stream) -> c_int {
        descriptors::assign(stream.descriptor()?, None);
        None
    }

    fn [scandir, scandir64](path: Text, list: Out<*mut *mut dirent64>, filter: Filter, order: Order) -> c_int {
        // SAFETY: the program vouches for its functions.
        unsafe { scan(AT_FDCWD, path, &list, filter, order) }
    }

    fn [scandirat, scandirat64](directory: c_int, path: Text, list: Out<*mut *mut dirent64>, filter: Filter, order: Order) -> c_int {
        // SAFETY: the program vouches for its functions.
        unsafe { scan(directory, path, &list, filter, order) }
    }
}

/// `glob_t`.
#[repr(C)]
pub struct Glob {
    count: usize,
    paths: *mut *mut c_char,
    offset: usize,
    flags: c_int,
    /// What `GLOB_ALTDIRFUNC` has it call for `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const (); 5],
}

/// Has the C library's `glob` use the interposed functions, which it does not by itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn glob(
    pattern: Text,
    flags: c_int,
    on_error: *const c_void,
    found: *mut Glob,
) -> c_int {
    let real = real!(glob: fn(Text, c_int, *const c_void, *mut Glob) -> c_int);
    // SAFETY: the program's own call, passed on. The functions have the types that `glob_t` asks for.
    unsafe {
        if flags & libc::GLOB_ALTDIRFUNC != 0 || found.is_null() || !sysfs::may_be_emulated(pattern.bytes()) {
            return real(pattern, flags, on_error, found);
        }
        (*found).functions = [
            libc::closedir as *const (),
            libc::readdir64 as *const (),
            libc::opendir as *const (),
            crate::paths::lstat as *const (),
            crate::paths::stat as *const (),
        ];
        real(pattern, flags | libc::GLOB_ALTDIRFUNC, on_error, found)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn glob64(
    pattern: Text,
    flags: c_int,
    on_error: *const c_void,
    found: *mut Glob,
) -> c_int {
    // SAFETY: on a 64-bit machine the two functions are the same.
    unsafe { glob(pattern, flags, on_error, found) }
}
