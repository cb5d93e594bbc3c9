//! Calls on descriptors.

use std::ffi::{c_int, c_uint, c_ulong, c_void};

use ferroce_emulator::Errno;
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
        let file = (flags & libc::MAP_ANONYMOUS == 0).then(|| descriptors::get(descriptor))??;
        let (protection, flags) = (ProtFlags::from_bits_retain(protection as u32), MapFlags::from_bits_retain(flags as u32));
        let request = MapRequest { address: address as u64, length, protection, flags, offset: offset as u64 };
        // SAFETY: the program vouches for the address.
        Some(unsafe { file.mmap(request) }.map(|address| address as isize))
    }

    // libibverbs asks RDMA netlink for its devices, and reads sysfs only if there is no such socket.
    fn [socket](domain: c_int, _kind: c_int, protocol: c_int) -> c_int {
        (domain == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA).then_some(Err(Errno::PROTONOSUPPORT))
    }

    fn [close](descriptor: c_int) -> c_int {
        descriptors::assign(descriptor, None);
        None
    }

    fn [close_range](first: c_uint, last: c_uint, flags: c_int) -> c_int {
        if flags as c_uint & libc::CLOSE_RANGE_CLOEXEC == 0 {
            descriptors::forget_range(first, last);
        }
        None
    }
}

/// Records that `copy`, if the call that made it succeeded, stands for what `original` does.
fn duplicated(original: c_int, copy: c_int) -> c_int {
    if copy >= 0 {
        descriptors::assign(copy, descriptors::get(original));
    }
    copy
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
    duplicated(original, unsafe { real(original, copy) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dup3(original: c_int, copy: c_int, flags: c_int) -> c_int {
    let real = real!(dup3: fn(c_int, c_int, c_int) -> c_int);
    // SAFETY: the program's own call, passed on.
    duplicated(original, unsafe { real(original, copy, flags) })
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
    // SAFETY: on a 64-bit machine the two are one.
    unsafe { fcntl(descriptor, command, argument) }
}
