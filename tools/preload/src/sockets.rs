//! The socket calls that programs make on RDMA netlink.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferroce_emulator::linux::descriptors::{self, File};
use ferroce_emulator::linux::netlink::NetlinkSocket;
use ferroce_emulator::{Errno, Result, require};
use libc::{msghdr, sockaddr_nl, socklen_t};

/// The kernel's `nl_pid`.
const KERNEL: u32 = 0;

fn netlink(descriptor: c_int) -> Option<Arc<NetlinkSocket>> {
    descriptors::get_as(descriptor)
}

/// Gives the program a netlink address, cut short to the `room` that it has.
///
/// # Safety
/// `address` must be null or have `room` bytes, and `length` must then be writable.
unsafe fn give_address(port_id: u32, address: *mut c_void, room: socklen_t, length: *mut socklen_t) {
    // SAFETY: zeros are a valid address, and the caller vouches for the pointers.
    unsafe {
        let mut name: sockaddr_nl = std::mem::zeroed();
        (name.nl_family, name.nl_pid) = (libc::AF_NETLINK as _, port_id);
        if !address.is_null() {
            address.copy_from((&raw const name).cast(), size_of_val(&name).min(room as usize));
            *length = size_of_val(&name) as socklen_t;
        }
    }
}

/// # Safety
/// `address` must be null or have `length` bytes.
unsafe fn port_id_in(address: *const sockaddr_nl, length: socklen_t) -> Result<u32> {
    require(!address.is_null() && length as usize >= size_of::<sockaddr_nl>(), Errno::INVAL)?;
    // SAFETY: the caller vouches for the address.
    let address = unsafe { address.read_unaligned() };
    require(c_int::from(address.nl_family) == libc::AF_NETLINK, Errno::INVAL).map(|()| address.nl_pid)
}

interpose! {
    fn [socket](domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        (domain == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA).then_some(())?;
        Some(crate::kernel().or(Err(Errno::PROTONOSUPPORT)).and_then(|kernel| NetlinkSocket::open(kernel, kind)))
    }

    fn [bind](descriptor: c_int, address: *const sockaddr_nl, length: socklen_t) -> c_int {
        let socket = netlink(descriptor)?;
        // SAFETY: the program vouches for the address.
        Some(unsafe { port_id_in(address, length) }.map(|port_id| socket.bind(port_id)).map(|()| 0))
    }

    fn [connect](descriptor: c_int, address: *const sockaddr_nl, length: socklen_t) -> c_int {
        netlink(descriptor)?;
        // SAFETY: the program vouches for the address.
        Some(unsafe { port_id_in(address, length) }.and_then(|peer| require(peer == KERNEL, Errno::PERM)).map(|()| 0))
    }

    fn [getsockname](descriptor: c_int, address: *mut c_void, length: *mut socklen_t) -> c_int {
        let socket = netlink(descriptor).filter(|_| !length.is_null())?;
        // SAFETY: the program vouches for both pointers.
        unsafe { give_address(socket.port_id(), address, *length, length) };
        Some(Ok(0))
    }

    // Netlink's own options ask for events and for longer errors, and the emulator has neither.
    fn [setsockopt](descriptor: c_int, level: c_int, _name: c_int, _value: *const c_void, _length: socklen_t) -> c_int {
        (level == libc::SOL_NETLINK && netlink(descriptor).is_some()).then_some(Ok(0))
    }

    fn [send](descriptor: c_int, buffer: *const c_void, length: usize, _flags: c_int) -> isize {
        // SAFETY: the program vouches for the buffer.
        Some(unsafe { netlink(descriptor)?.write(buffer as u64, length) }.map(|sent| sent as isize))
    }

    fn [sendto](descriptor: c_int, buffer: *const c_void, length: usize, _flags: c_int, _to: *const c_void, _size: socklen_t) -> isize {
        // SAFETY: the program vouches for the buffer.
        Some(unsafe { netlink(descriptor)?.write(buffer as u64, length) }.map(|sent| sent as isize))
    }

    fn [sendmsg](descriptor: c_int, message: *const msghdr, _flags: c_int) -> isize {
        let (socket, mut datagram) = (netlink(descriptor)?, Vec::<u8>::new());
        // SAFETY: the program vouches for the message and its buffers.
        unsafe {
            let message = message.as_ref()?;
            for part in (0..message.msg_iovlen).map(|index| *message.msg_iov.add(index)).filter(|part| part.iov_len > 0) {
                datagram.extend(std::slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len));
            }
        }
        Some(socket.send(&datagram).map(|sent| sent as isize))
    }

    fn [recv](descriptor: c_int, _buffer: *mut c_void, _length: usize, _flags: c_int) -> isize {
        netlink(descriptor)?.flush();
        None
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn recvfrom(
    descriptor: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
    from: *mut c_void,
    length: *mut socklen_t,
) -> isize {
    let real = real!(recvfrom: fn(c_int, *mut c_void, usize, c_int, *mut c_void, *mut socklen_t) -> isize);
    // SAFETY: the program's own call, passed on. It vouches for the pointers.
    unsafe {
        let room =
            netlink(descriptor).inspect(|socket| socket.flush()).and_then(|_| length.as_ref().copied());
        let received = real(descriptor, buffer, size, flags, from, length);
        if let Some(room) = room.filter(|_| received >= 0) {
            give_address(KERNEL, from, room, length);
        }
        received
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn recvmsg(descriptor: c_int, message: *mut msghdr, flags: c_int) -> isize {
    let real = real!(recvmsg: fn(c_int, *mut msghdr, c_int) -> isize);
    // SAFETY: the program's own call, passed on. It vouches for the message.
    unsafe {
        let room = netlink(descriptor)
            .inspect(|socket| socket.flush())
            .and_then(|_| Some(message.as_ref()?.msg_namelen));
        let received = real(descriptor, message, flags);
        if let Some(room) = room.filter(|_| received >= 0) {
            give_address(KERNEL, (*message).msg_name, room, &raw mut (*message).msg_namelen);
        }
        received
    }
}
