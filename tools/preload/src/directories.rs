//! Listing emulated directories. The `DIR` is a real one, whose descriptor stands for ours.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_emulator::linux::descriptors;
use ferroce_emulator::linux::sysfs::Directory;
use libc::{DIR, dirent64};

use crate::arguments::{Stream, Text};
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

interpose! {
    fn [opendir](path: Text) -> *mut DIR {
        let opened = open_at(libc::AT_FDCWD, path, libc::O_DIRECTORY | libc::O_CLOEXEC)?;
        // SAFETY: the descriptor is new.
        Some(opened.map(|descriptor| unsafe { libc::fdopendir(descriptor) }))
    }

    fn [readdir, readdir64](stream: Stream) -> *mut dirent64 {
        let directory = emulated(stream)?;
        let position = directory.position.fetch_add(1, Relaxed);
        let Some(name) = directory.names.get(position) else { return Some(Ok(std::ptr::null_mut())) };
        // SAFETY: the entry is this thread's, and the program gives up the last one with this call.
        let entry = unsafe { &mut *entry_for(stream.descriptor()?) };
        (entry.d_ino, entry.d_off, entry.d_type) = (position as u64 + 1, position as i64 + 1, libc::DT_UNKNOWN);
        entry.d_reclen = size_of::<dirent64>() as u16;
        for (to, from) in entry.d_name.iter_mut().zip(name.bytes().chain([0])) {
            *to = from as c_char;
        }
        Some(Ok(entry))
    }

    // C's has no result, so the one that we pass on means nothing.
    fn [rewinddir](stream: Stream) -> c_int {
        emulated(stream)?.position.store(0, Relaxed);
        None
    }

    fn [closedir](stream: Stream) -> c_int {
        descriptors::assign(stream.descriptor()?, None);
        None
    }
}
