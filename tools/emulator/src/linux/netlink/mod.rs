//! RDMA netlink (core/netlink.c), by which libibverbs finds devices and `rdma` shows them.
//!
//! The program's descriptor is one end of a real socket pair. Requests are answered as they are sent, and the program
//! polls and reads the replies from that socket.

mod devices;
mod message;
mod resources;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ferroce_kernel_abi::netlink::{RDMA_NL_NLDEV, RDMA_NL_OP_BITS, nlmsghdr};
use message::{Attributes, Request};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use zerocopy::IntoBytes;

use super::checkers::Unchecked;
use super::descriptors::{self, File};
use crate::fd::PrivateFd;
use crate::{Errno, Kernel, Result, hold, require};

/// An open `NETLINK_RDMA` socket.
pub struct NetlinkSocket {
    kernel: &'static Kernel,
    writer: PrivateFd,
    /// Its `nl_pid`.
    port_id: AtomicU32,
    /// Replies that the socket has had no room for.
    backlog: Mutex<VecDeque<Vec<u8>>>,
}

impl NetlinkSocket {
    /// `socket`, with its type and flags. Gives the program's descriptor.
    pub fn open(kernel: &'static Kernel, kind: libc::c_int) -> Result<RawFd> {
        let flags = kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        require(matches!(kind & !flags, libc::SOCK_RAW | libc::SOCK_DGRAM), Errno::SOCKTNOSUPPORT)?;
        let flags = SocketFlags::from_bits_retain(flags as u32);
        let (theirs, writer) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let (writer, port_id) =
            (PrivateFd::duplicate(&writer)?, rustix::process::getpid().as_raw_pid() as u32);
        let socket = Self { kernel, writer, port_id: port_id.into(), backlog: Mutex::default() };
        Ok(descriptors::install(theirs, Arc::new(socket)))
    }

    /// `bind`. An id of 0 leaves the choice to the kernel.
    pub fn bind(&self, port_id: u32) {
        if port_id != 0 {
            self.port_id.store(port_id, Relaxed);
        }
    }

    /// The `nl_pid` that `getsockname` gives.
    pub fn port_id(&self) -> u32 {
        self.port_id.load(Relaxed)
    }

    /// Answers the requests in a datagram.
    pub fn send(&self, datagram: &[u8]) -> Result<usize> {
        let _unchecked = Unchecked::begin();
        for request in Request::all_in(datagram) {
            let replies = self.replies_to(&request);
            hold(&self.backlog).extend(replies);
        }
        self.flush();
        Ok(datagram.len())
    }

    /// Moves replies into the socket while it has room. Call this before each receive.
    pub fn flush(&self) {
        let (_unchecked, mut backlog) = (Unchecked::begin(), hold(&self.backlog));
        let send = |reply: &Vec<u8>| {
            rustix::net::send(&self.writer, reply, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        };
        while backlog.front().is_some_and(|reply| send(reply).is_ok()) {
            backlog.pop_front();
        }
    }

    /// `rdma_nl_rcv_skb`, for one message.
    fn replies_to(&self, request: &Request) -> Vec<Vec<u8>> {
        let header = request.header;
        let has = |flags: libc::c_int| header.nlmsg_flags & flags as u16 != 0;
        let reply = |kind: u16, flags: libc::c_int, body: &[u8]| {
            let nlmsg_len = (size_of::<nlmsghdr>() + body.len()) as u32;
            let (nlmsg_type, nlmsg_flags, nlmsg_pid) = (kind, flags as u16, self.port_id());
            [nlmsghdr { nlmsg_len, nlmsg_type, nlmsg_flags, nlmsg_pid, ..header }.as_bytes(), body].concat()
        };
        let acknowledgement = |code: i32, flags, echo: &[u8]| {
            reply(libc::NLMSG_ERROR as u16, flags, &[code.as_bytes(), header.as_bytes(), echo].concat())
        };
        let is_command = has(libc::NLM_F_REQUEST) && header.nlmsg_type >= libc::NLMSG_MIN_TYPE as u16;
        let is_dump = is_command && has(libc::NLM_F_DUMP);
        let answers = match is_command.then(|| self.execute(request, is_dump)).transpose() {
            Ok(answers) => answers.unwrap_or_default(),
            Err(error) => return vec![acknowledgement(-error.raw_os_error(), 0, request.body)],
        };
        let flags = if is_dump { libc::NLM_F_MULTI } else { 0 };
        let mut replies =
            Vec::from_iter(answers.iter().map(|answer| reply(header.nlmsg_type, flags, &answer.0)));
        if is_dump {
            replies.push(reply(libc::NLMSG_DONE as u16, flags, 0i32.as_bytes()));
        } else if has(libc::NLM_F_ACK) {
            replies.push(acknowledgement(0, libc::NLM_F_CAPPED, &[]));
        }
        replies
    }

    fn execute(&self, request: &Request, is_dump: bool) -> Result<Vec<Attributes>> {
        let kind = request.header.nlmsg_type;
        require(kind >> RDMA_NL_OP_BITS == RDMA_NL_NLDEV, Errno::INVAL)?;
        devices::execute(&self.kernel.lock()?, kind % (1 << RDMA_NL_OP_BITS), request, is_dump)
    }
}

impl File for NetlinkSocket {
    unsafe fn write(&self, buffer: u64, length: usize) -> Result<usize> {
        require(buffer != 0, Errno::FAULT)?;
        // SAFETY: the caller vouches for the buffer.
        self.send(unsafe { std::slice::from_raw_parts(buffer as *const u8, length) })
    }
}
