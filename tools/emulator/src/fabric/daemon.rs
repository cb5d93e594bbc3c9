//! The fabric daemon hands a fabric to its user's processes, and clears away those that die.
//!
//! Each end of a connection to it checks that the other runs as the same user.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::ProcessId;
pub use super::address::{ADDRESS_VARIABLE, Address, Listener, MAX_NAME, MAX_PATH, SocketFile};
use crate::fd::PrivateFd;
use crate::{Errno, Result, require};

impl Address {
    /// Fails with ECONNREFUSED if there is no such fabric, and with EACCES if it is another user's.
    pub fn connect(&self) -> Result<Link> {
        let socket = self.open()?;
        let daemon = same_user(&socket)?;
        Ok(Link { socket: PrivateFd::new(socket), ancestor: daemon.filter(|_| self.is_private()) })
    }
}

/// Checks the other end's user, and gives its process if that is in our PID namespace.
fn same_user(socket: &OwnedFd) -> Result<Option<rustix::process::Pid>> {
    // rustix's own call cannot represent a peer outside our PID namespace, whose id reads as 0.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(socket);
    // SAFETY: the option fills at most `length` bytes of a `ucred`.
    unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    require(peer.uid == rustix::process::geteuid().as_raw(), Errno::ACCESS)?;
    Ok(rustix::process::Pid::from_raw(peer.pid))
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    request: u32,
    process: ProcessId,
}

const GET_FABRIC: u32 = 0;
const PUT_MEMORY: u32 = 1;
const GET_MEMORY: u32 = 2;

fn send(socket: &impl AsFd, message: Message, file: Option<BorrowedFd>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let data = [IoSlice::new(message.as_bytes())];
    retry_on_intr(|| rustix::net::sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL)).map(drop)
}

fn receive(socket: &impl AsFd) -> Result<(Message, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut message = Message::new_zeroed();
    let mut data = [IoSliceMut::new(message.as_mut_bytes())];
    let received =
        retry_on_intr(|| rustix::net::recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    require(received.bytes == size_of::<Message>(), Errno::CONNRESET)?;
    let file = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((message, file))
}

/// A connection to a daemon. A named fabric lasts while anyone has one.
pub struct Link {
    socket: PrivateFd,
    /// The daemon, if every process of the fabric descends from it.
    pub(crate) ancestor: Option<rustix::process::Pid>,
}

impl Link {
    fn ask(&self, request: u32, process: ProcessId, file: Option<BorrowedFd>) -> Result<Option<OwnedFd>> {
        send(&self.socket, Message { request, process }, file)?;
        Ok(receive(&self.socket)?.1)
    }

    pub(crate) fn fabric(&self) -> Result<OwnedFd> {
        self.ask(GET_FABRIC, ProcessId::NONE, None)?.ok_or(Errno::MFILE)
    }

    /// Offers our memory to the peers that Yama or seccomp keep from reaching it directly.
    pub(crate) fn offer_memory(&self, me: ProcessId, memory: BorrowedFd) -> Result<()> {
        self.ask(PUT_MEMORY, me, Some(memory)).map(drop)
    }

    pub(crate) fn memory_of(&self, process: ProcessId) -> Result<OwnedFd> {
        self.ask(GET_MEMORY, process, None)?.ok_or(Errno::PERM)
    }
}

struct Client {
    socket: OwnedFd,
    memory: Option<(ProcessId, OwnedFd)>,
}

/// How long a daemon serves.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// Until its process ends.
    Process,
    /// Until the last [`Link`] closes.
    Links,
}

/// Hands out a fabric's file. `on_disconnect` must not wait for the fabric's lock,
/// which a client may hold while it waits for an answer.
pub(crate) fn serve(
    fabric: BorrowedFd,
    listener: &Listener,
    lifetime: Lifetime,
    on_disconnect: impl Fn(),
) -> Result<()> {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let sockets = clients.iter().map(|client| &client.socket).chain(&listener.sockets);
        let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut polled, None))?;
        let mut ready: Vec<bool> = polled.iter().map(|socket| !socket.revents().is_empty()).collect();
        let connecting = ready.split_off(clients.len());
        for index in (0..ready.len()).rev().filter(|&index| ready[index]) {
            if answer(fabric, &mut clients, index).is_err() {
                clients.swap_remove(index);
                on_disconnect();
            }
        }
        for (socket, _) in listener.sockets.iter().zip(connecting).filter(|&(_, is_ready)| is_ready) {
            match rustix::net::accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) if same_user(&socket).is_ok() => clients.push(Client { socket, memory: None }),
                Ok(_) => {}
                // Out of descriptors: the caller stays queued until a client leaves.
                Err(_) => std::thread::sleep(std::time::Duration::from_millis(50)),
            }
        }
        if lifetime == Lifetime::Links && clients.is_empty() {
            return Ok(());
        }
    }
}

fn answer(fabric: BorrowedFd, clients: &mut [Client], index: usize) -> Result<()> {
    let (message, file) = receive(&clients[index].socket)?;
    let reply = match message.request {
        GET_FABRIC => Some(fabric),
        PUT_MEMORY => {
            clients[index].memory = file.map(|file| (message.process, file));
            None
        }
        GET_MEMORY => {
            let mut offers = clients.iter().filter_map(|client| client.memory.as_ref());
            offers.find(|(process, _)| *process == message.process).map(|(_, file)| file.as_fd())
        }
        _ => return Err(Errno::INVAL),
    };
    send(&clients[index].socket, message, reply)
}
