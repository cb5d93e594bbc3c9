//! Event channels, and the delivery of events and timers to the process that owns an id.
//!
//! A channel's descriptor is a real socket that holds a byte or more exactly while events are waiting,
//! so `poll`, `epoll` and `O_NONBLOCK` work on it unaided.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferroce_kernel_abi::rdma_cm::rdma_ucm_event_resp;
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::ConnectionManager;
use crate::device::Interrupts;
use crate::fabric::cm::{CmEvent, CmEventType};
use crate::fabric::{Event, Interrupt, ProcessId, Subject};
use crate::fd::PrivateFd;
use crate::linux::descriptors::{self, File, Status};
use crate::report;
use crate::{Errno, Kernel, Machine, Result, require};

struct Queue {
    events: VecDeque<CmEvent>,
    writer: PrivateFd,
    reader: Arc<PrivateFd>,
}

impl Queue {
    fn push(&mut self, event: CmEvent) {
        self.events.push_back(event);
        // A full socket is readable already.
        let _ = rustix::net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Makes the descriptor unreadable if no event is left.
    fn update_readiness(&self) {
        while self.events.is_empty()
            && matches!(rustix::net::recv(&self.reader, &mut [0; 512], RecvFlags::DONTWAIT), Ok((1.., _)))
        {
        }
    }
}

/// A joined multicast group.
struct Group {
    id: u32,
    events_reported: u32,
}

/// What one process keeps of the connection manager.
#[derive(Default)]
pub(crate) struct Channels {
    /// The last number given to a channel or a group.
    serial: u32,
    queues: HashMap<u32, Queue>,
    groups: HashMap<u32, Group>,
    timers: BinaryHeap<Reverse<(u64, u32)>>,
}

/// An open `/dev/infiniband/rdma_cm`.
pub struct ChannelFile {
    pub(super) kernel: &'static Kernel,
    pub(super) number: u32,
    owner: ProcessId,
    reader: Arc<PrivateFd>,
    /// The thread that asked for an event last, or 0.
    event_thread: AtomicI32,
    status: Status,
}

impl ChannelFile {
    /// Opens one, and gives the program its descriptor.
    pub fn open(kernel: &'static Kernel, flags: OFlags, status: Status) -> Result<RawFd> {
        let (writer, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        rustix::fs::fcntl_setfl(&theirs, flags & OFlags::NONBLOCK)?;
        let (writer, reader) = (PrivateFd::new(writer), PrivateFd::duplicate(&theirs)?);
        if !flags.contains(OFlags::CLOEXEC) {
            rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
        }
        let (reader, mut machine) = (Arc::new(reader), kernel.lock()?);
        machine.activate()?;
        let (owner, channels) = (machine.me, &mut machine.host.local.cm);
        channels.serial += 1;
        let number = channels.serial;
        channels.queues.insert(number, Queue { events: VecDeque::new(), writer, reader: reader.clone() });
        drop(machine);
        Ok(descriptors::install(
            theirs,
            Arc::new(Self { kernel, number, owner, reader, event_thread: AtomicI32::new(0), status }),
        ))
    }

    /// Locks the fabric. As in Linux, a forked child cannot use a channel that it inherited.
    pub(super) fn lock(&self) -> Result<Machine> {
        let machine = self.kernel.lock()?;
        require(machine.me == self.owner, Errno::ACCESS).map(|()| machine)
    }

    /// Before an id is destroyed, which discards its unread events, lets the channel's event thread read its
    /// DISCONNECTED. rping's thread would otherwise see the event in `poll`, and then block for ever in
    /// `rdma_get_cm_event`. On a card, destroying the QP first takes long enough to hide that race.
    pub(super) fn await_event_thread(&self, id: u32) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_millis(200);
        let (start, this_thread) = (Instant::now(), rustix::thread::gettid().as_raw_pid());
        let is_unread = |queue: &Queue| {
            queue.events.iter().any(|event| event.id == id && event.is(CmEventType::Disconnected))
        };
        while ![0, this_thread].contains(&self.event_thread.load(Relaxed))
            && self.lock()?.host.local.cm.queues.get(&self.number).is_some_and(is_unread)
        {
            if start.elapsed() > TIMEOUT {
                self.event_thread.store(0, Relaxed);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// Gives the next event to `copy_out`. It stays queued if that fails.
    pub(super) fn read_event(&self, copy_out: impl Fn(&rdma_ucm_event_resp) -> Result<()>) -> Result<()> {
        self.event_thread.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
        loop {
            if self.lock()?.cm().take_event(self.number, &copy_out)? {
                return Ok(());
            }
            // Like the kernel's wait, the C library's call heeds O_NONBLOCK, SA_RESTART and pthread_cancel.
            // SAFETY: one writable byte.
            if unsafe { libc::recv(self.reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) }
                < 0
            {
                return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
            }
        }
    }
}

impl File for ChannelFile {
    unsafe fn write(&self, buffer: u64, length: usize) -> Result<usize> {
        // SAFETY: the caller vouches for the addresses in the command.
        unsafe { self.execute(buffer, length) }.map(|()| length)
    }

    fn status(&self) -> Option<Status> {
        Some(self.status)
    }
}

impl Drop for ChannelFile {
    fn drop(&mut self) {
        let Ok(mut machine) = self.lock() else { return };
        let cm = &machine.fabric.cm;
        let ids: Vec<_> =
            cm.ids.owned_by(self.owner).into_iter().filter(|&id| cm.ids[id].channel == self.number).collect();
        let channels = &mut machine.host.local.cm;
        channels.queues.remove(&self.number);
        channels.groups.retain(|_, group| !ids.contains(&group.id));
        for id in ids {
            machine.cm().destroy_id(id);
        }
    }
}

impl ConnectionManager<'_> {
    fn notify_owner(&mut self, id: u32, subject: Subject, number: u32) {
        if let Some(owner) = self.fabric.cm.ids.owner(id) {
            self.host.interrupt(self.fabric, owner, Interrupt::new(subject, number, Event::CqError));
        }
    }

    /// Queues an event on the channel of an id.
    pub(super) fn queue_event(&mut self, id: u32, mut event: CmEvent) {
        let cm = &mut self.fabric.cm;
        let Some(owner) = cm.ids.owner(id) else { return };
        (event.id, event.response.uid) = (id, cm.ids[id].uid);
        if !event.is(CmEventType::ConnectRequest) {
            event.response.id = id;
            if event.response.uid == 0 {
                return;
            }
        }
        match cm.events.insert(owner, event) {
            Ok(number) => self.notify_owner(id, Subject::CmEvent, number),
            Err(_) => report("an rdma_cm event is lost: stopped processes have too many waiting"),
        }
    }

    /// Has the owner's device thread call [`Self::expire`] after this long.
    pub(super) fn start_timer(&mut self, id: u32, nanoseconds: u64) {
        self.fabric.cm.ids[id].due = crate::now() + nanoseconds;
        self.notify_owner(id, Subject::CmTimer, id);
    }

    /// Acts on an interrupt for this process, and says whether its device thread has to wake earlier.
    pub fn handle_interrupt(&mut self, interrupt: &Interrupt) -> bool {
        let (cm, channels) = (&mut self.fabric.cm, &mut self.host.local.cm);
        if interrupt.subject == Subject::CmTimer {
            let timer = Reverse((cm.ids[interrupt.number].due, interrupt.number));
            channels.timers.push(timer);
            return channels.timers.peek() == Some(&timer);
        }
        let event = cm.events[interrupt.number];
        cm.events.remove(interrupt.number);
        if let Some(queue) = cm.ids.get(event.id).and_then(|id| channels.queues.get_mut(&id.channel)) {
            queue.push(event);
        }
        false
    }

    /// Does what is due, and says when more will be.
    pub fn run_timers(&mut self) -> Option<u64> {
        while let Some(&Reverse((due, id))) = self.host.local.cm.timers.peek() {
            let current = due != 0 && self.fabric.cm.ids.get(id).is_some_and(|id| id.due == due);
            if current && due > crate::now() {
                return Some(due);
            }
            self.host.local.cm.timers.pop();
            if current {
                self.expire(id);
            }
        }
        None
    }

    fn take_event(
        &mut self,
        channel: u32,
        copy_out: impl Fn(&rdma_ucm_event_resp) -> Result<()>,
    ) -> Result<bool> {
        let channels = &mut self.host.local.cm;
        let queue = channels.queues.get_mut(&channel).ok_or(Errno::BADF)?;
        let Some(&event) = queue.events.front() else { return Ok(false) };
        copy_out(&event.response)?;
        queue.events.pop_front();
        queue.update_readiness();
        let id = &mut self.fabric.cm.ids[event.id];
        id.events_reported += 1;
        id.backlog += u32::from(event.is(CmEventType::ConnectRequest));
        if let Some(group) =
            channels.groups.get_mut(&event.response.id).filter(|_| event.is(CmEventType::MulticastJoin))
        {
            group.events_reported += 1;
        }
        Ok(true)
    }

    /// Takes unread events off an id's channel.
    fn withdraw(&mut self, id: u32, wanted: impl Fn(&CmEvent) -> bool) -> VecDeque<CmEvent> {
        let Some(queue) = self.host.local.cm.queues.get_mut(&self.fabric.cm.ids[id].channel) else {
            return VecDeque::new();
        };
        let (taken, kept) = queue.events.iter().partition(|event| event.id == id && wanted(event));
        queue.events = kept;
        queue.update_readiness();
        taken
    }

    /// Destroys an id with its unread events and requests, and counts the events that were read.
    pub(super) fn close_id(&mut self, id: u32) -> u32 {
        for request in
            self.withdraw(id, |_| true).iter().filter(|event| event.is(CmEventType::ConnectRequest))
        {
            self.destroy_id(request.response.id);
        }
        self.host.local.cm.groups.retain(|_, group| group.id != id);
        self.destroy_id(id);
        self.fabric.cm.ids[id].events_reported
    }

    /// Moves an id to another channel with its unread events, and counts those that were read.
    pub(super) fn migrate(&mut self, id: u32, channel: u32) -> u32 {
        for event in self.withdraw(id, |_| true) {
            if event.is(CmEventType::ConnectRequest) {
                self.fabric.cm.ids[event.response.id].channel = channel;
            }
            self.host.local.cm.queues.entry(channel).and_modify(|queue| queue.push(event));
        }
        self.fabric.cm.ids[id].channel = channel;
        self.fabric.cm.ids[id].events_reported
    }

    /// Records that an id has joined a group, queues the event, and gives the group's number.
    pub(super) fn add_group(&mut self, id: u32, uid: u64, joined: CmEvent) -> u32 {
        let channels = &mut self.host.local.cm;
        channels.serial += 1;
        channels.groups.insert(channels.serial, Group { id, events_reported: 0 });
        let event =
            CmEvent { id, response: rdma_ucm_event_resp { uid, id: channels.serial, ..joined.response } };
        channels.queues.entry(self.fabric.cm.ids[id].channel).and_modify(|queue| queue.push(event));
        channels.serial
    }

    /// Leaves a group, and counts its events that were read.
    pub(super) fn remove_group(&mut self, channel: u32, number: u32) -> Result<u32> {
        let &Group { id, events_reported } = self.host.local.cm.groups.get(&number).ok_or(Errno::NOENT)?;
        require(self.fabric.cm.ids[id].channel == channel, Errno::INVAL)?;
        self.host.local.cm.groups.remove(&number);
        self.withdraw(id, |event| event.is(CmEventType::MulticastJoin) && event.response.id == number);
        Ok(events_reported)
    }
}
