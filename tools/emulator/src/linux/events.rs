//! Completion channels and the descriptors of asynchronous events.
//!
//! Each is a real socket that the program reads and polls with no help from us.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, Weak};

use ferroce_kernel_abi::uverbs::ib_uverbs_async_event_desc;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::IntoBytes;

use super::descriptors::{self, File};
use crate::Result;
use crate::fabric::{Interrupt, Subject};
use crate::fd::PrivateFd;
use crate::hold;

/// A socket takes a write of this size whole or not at all, so a reader never gets half an event.
const WRITE_BYTES: usize = 2048;

/// The writing side of an event descriptor.
pub struct EventFile {
    /// It is a completion channel.
    pub for_completions: bool,
    writer: PrivateFd,
    reader: PrivateFd,
    /// Events that the socket had no room for.
    backlog: Mutex<Vec<u8>>,
}

impl File for EventFile {}

impl EventFile {
    /// Makes one, and gives the program its descriptor.
    pub(super) fn open(for_completions: bool) -> Result<(Arc<Self>, RawFd)> {
        let (writer, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let (writer, reader) = (PrivateFd::new(writer), PrivateFd::duplicate(&theirs)?);
        let file = Arc::new(Self { for_completions, writer, reader, backlog: Mutex::default() });
        Ok((file.clone(), descriptors::install(theirs, file)))
    }

    /// Queues an event, and says whether all events are now in the socket.
    fn push(&self, event: &[u8]) -> bool {
        let mut backlog = hold(&self.backlog);
        backlog.extend(event);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sends =
            backlog.chunks(WRITE_BYTES).map_while(|chunk| rustix::net::send(&self.writer, chunk, flags).ok());
        let sent: usize = sends.sum();
        backlog.drain(..sent);
        backlog.is_empty()
    }

    /// Takes back the unread events of one queue, and counts them.
    fn withdraw(&self, user_handle: u64) -> u32 {
        let (mut unread, mut buffer) = (Vec::new(), [0; WRITE_BYTES]);
        while let Ok((length @ 1.., _)) = rustix::net::recv(&self.reader, &mut buffer, RecvFlags::DONTWAIT) {
            unread.extend(&buffer[..length]);
        }
        let mut backlog = hold(&self.backlog);
        unread.append(&mut backlog);
        let size = if self.for_completions { 8 } else { size_of::<ib_uverbs_async_event_desc>() };
        backlog
            .extend(unread.chunks(size).filter(|event| !event.starts_with(user_handle.as_bytes())).flatten());
        ((unread.len() - backlog.len()) / size) as u32
    }
}

struct Listener {
    file: Arc<EventFile>,
    user_handle: u64,
    written: u32,
}

/// Which descriptor gets which events.
#[derive(Default)]
pub(super) struct Listeners {
    queues: HashMap<(Subject, u32), Vec<Listener>>,
    devices: Vec<(u8, Weak<EventFile>)>,
    behind: Vec<Weak<EventFile>>,
    /// The queue that each address of a libibverbs object stands for.
    numbers: HashMap<(Subject, u64), u32>,
}

impl Listeners {
    /// Sends the events of a device and its ports to `file`.
    pub fn add_device(&mut self, device: u8, file: &Arc<EventFile>) {
        self.devices.retain(|(_, file)| file.strong_count() > 0);
        self.devices.push((device, Arc::downgrade(file)));
    }

    /// Sends the events of a queue to `file`, under the name `user_handle`.
    pub fn add(&mut self, subject: Subject, number: u32, user_handle: u64, file: Option<Arc<EventFile>>) {
        self.numbers.insert((subject, user_handle), number);
        if let Some(file) = file {
            self.queues.entry((subject, number)).or_default().push(Listener {
                file,
                user_handle,
                written: 0,
            });
        }
    }

    /// The number of the queue that the program knows as `user_handle`.
    pub fn number(&self, subject: Subject, user_handle: u64) -> Option<u32> {
        self.numbers.get(&(subject, user_handle)).copied()
    }

    /// Undoes [`Self::add`], and gives the number of events that the program has read.
    pub fn remove(&mut self, subject: Subject, number: u32, user_handle: u64) -> u32 {
        self.numbers.remove(&(subject, user_handle));
        let Some(mut listeners) = self.queues.remove(&(subject, number)) else { return 0 };
        let leaving = listeners.extract_if(.., |listener| listener.user_handle == user_handle).next();
        if !listeners.is_empty() {
            self.queues.insert((subject, number), listeners);
        }
        let Some(Listener { file, written: written @ 1.., .. }) = leaving else { return 0 };
        let unread = file.withdraw(user_handle);
        push(&mut self.behind, &file, &[]);
        written.wrapping_sub(unread)
    }

    pub(super) fn deliver(&mut self, interrupt: &Interrupt) {
        let event =
            |element| ib_uverbs_async_event_desc { element, event_type: interrupt.event as u32, reserved: 0 };
        if interrupt.subject == Subject::Device {
            let files = self.devices.iter().filter(|(device, _)| u32::from(*device) == interrupt.number);
            for file in files.filter_map(|(_, file)| file.upgrade()) {
                push(&mut self.behind, &file, event(interrupt.port.into()).as_bytes());
            }
        }
        for listener in self.queues.get_mut(&(interrupt.subject, interrupt.number)).into_iter().flatten() {
            listener.written = listener.written.wrapping_add(1);
            let event = event(listener.user_handle);
            let bytes =
                if listener.file.for_completions { event.element.as_bytes() } else { event.as_bytes() };
            push(&mut self.behind, &listener.file, bytes);
        }
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.behind.is_empty()
    }

    pub(super) fn offer_backlog(&mut self) {
        self.behind.retain(|file| file.upgrade().is_some_and(|file| !file.push(&[])));
    }
}

fn push(behind: &mut Vec<Weak<EventFile>>, file: &Arc<EventFile>, event: &[u8]) {
    if !file.push(event) && !behind.iter().any(|known| known.as_ptr() == Arc::as_ptr(file)) {
        behind.push(Arc::downgrade(file));
    }
}
