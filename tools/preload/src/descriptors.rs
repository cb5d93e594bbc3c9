//! Commands and mappings on descriptors.

use std::ffi::{c_int, c_ulong, c_void};

use ferroce_emulator::Result;
use ferroce_emulator::linux::descriptors::{self, MapRequest};
use rustix::mm::{MapFlags, ProtFlags};

interpose! {
    fn [write](descriptor: c_int, buffer: *const c_void, length: usize) -> isize {
        // SAFETY: the program vouches for its command.
        Some(unsafe { descriptors::get(descriptor)?.write(buffer as u64, length) }.map(|written| written as isize))
    }

    fn [ioctl](descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        // SAFETY: the program vouches for its command.
        Some(unsafe { descriptors::get(descriptor)?.ioctl(request as u32, argument as u64) }?.map(|()| 0))
    }

    fn [mmap, mmap64](address: *mut c_void, length: usize, protection: c_int, flags: c_int, descriptor: c_int, offset: i64) -> isize {
        // SAFETY: the program vouches for the address.
        unsafe { map(address, length, protection, flags, descriptor, offset) }
    }
}

/// `mmap`, if the descriptor is an emulated one.
///
/// # Safety
/// With `MAP_FIXED`, nothing may be using what is mapped at the address.
pub(crate) unsafe fn map(
    address: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> Option<Result<isize>> {
    let file = (flags & libc::MAP_ANONYMOUS == 0).then(|| descriptors::get(descriptor))??;
    let (protection, flags) =
        (ProtFlags::from_bits_retain(protection as u32), MapFlags::from_bits_retain(flags as u32));
    let request = MapRequest { address: address as u64, length, protection, flags, offset: offset as u64 };
    // SAFETY: the caller vouches for the address.
    Some(unsafe { file.mmap(request) }.map(|address| address as isize))
}
