//! The ways into the memory of this process and of its peers.

use std::cell::OnceCell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Acquire;

use rustix::fs::{Mode, OFlags};
use rustix::process::getpid;

use super::memory::{ProcessMemory, Route};
use crate::fabric::daemon::Link;
use crate::fabric::{ProcessId, Shared};
use crate::fd::PrivateFd;
use crate::{Errno, Result, read_text, report};

/// How many descriptors may be spent on [`Peers::file_route`].
const READ_FILES: usize = 8;

struct Peer {
    id: ProcessId,
    route: Route,
    /// Its `/proc/PID/mem`, once that has been asked for.
    file: OnceCell<Option<PrivateFd>>,
}

/// The processes whose memory this one has reached, itself included, by slot.
#[derive(Default)]
pub(super) struct Peers(Vec<Option<Peer>>);

impl Peers {
    /// The way to a process's memory. Fails if it has died, or cannot be reached.
    #[inline(always)]
    pub fn route(
        &mut self,
        shared: &Shared,
        link: Option<&Link>,
        me: ProcessId,
        process: ProcessId,
    ) -> Result<Route> {
        // Linux reuses process ids, and keeps them over exec, so ask each time whether the process is still there.
        match self.0.get(process.slot()) {
            Some(Some(peer)) if peer.id == process && (process == me || shared.is_alive(process)) => {
                Ok(peer.route)
            }
            _ => self.add(shared, link, me, process),
        }
    }

    /// Finds the way to a process's memory, and forgets the processes that have died.
    #[cold]
    fn add(
        &mut self,
        shared: &Shared,
        link: Option<&Link>,
        me: ProcessId,
        process: ProcessId,
    ) -> Result<Route> {
        for peer in &mut self.0 {
            peer.take_if(|peer| peer.id != me && !shared.is_alive(peer.id));
        }
        let pid =
            if process == me { getpid().as_raw_pid() } else { shared.pid_of(process).ok_or(Errno::SRCH)? };
        let thread = lasting_thread(shared, process, pid).filter(|&thread| ProcessMemory::may_reach(thread));
        let file = if thread.is_some() {
            None
        } else {
            let file = if process == me {
                own_memory_file()
            } else {
                link.ok_or(Errno::PERM).and_then(|link| link.memory_of(process))
            };
            Some(file.map(PrivateFd::new).inspect_err(|error| {
                if process == me || shared.pid_of(process).is_some() {
                    report(format!(
                        "neither process_vm_writev nor /proc/{pid}/mem reaches process {pid}: {error}"
                    ));
                }
            })?)
        };
        let route =
            file.as_ref().map_or(Route::Process(thread.unwrap_or(pid)), |file| Route::File(file.as_raw_fd()));
        self.0.resize_with(self.0.len().max(process.slot() + 1), || None);
        self.0[process.slot()] = Some(Peer {
            id: process,
            route,
            file: file.map(Some).map_or_else(OnceCell::new, OnceCell::from),
        });
        Ok(route)
    }

    /// Has the way to a process's memory found anew.
    pub fn forget(&mut self, process: ProcessId) {
        self.0.get_mut(process.slot()).map(Option::take);
    }

    /// A quicker way to read a few bytes of a process that [`Self::route`] has found: Linux checks the right to
    /// its file only at the opening. Like a NIC with pinned pages, this ignores their protection.
    #[inline(always)]
    pub fn file_route(&self, shared: &Shared, me: ProcessId, process: ProcessId) -> Option<Route> {
        let peer = self.0.get(process.slot())?.as_ref()?;
        let file = peer.file.get_or_init(|| {
            let Route::Process(pid) = peer.route else { return None };
            let open =
                self.0.iter().flatten().filter(|peer| matches!(peer.file.get(), Some(Some(_)))).count();
            (open < READ_FILES && proc_has_our_ids()).then_some(())?;
            let file = open_in_proc(&format!("{pid}/mem"), OFlags::RDONLY).ok()?;
            // If the peer still lives after the opening, the id had not been reused.
            (peer.id == me || shared.is_alive(peer.id)).then(|| PrivateFd::new(file))
        });
        Some(Route::File(file.as_ref()?.as_raw_fd()))
    }
}

/// The id by which to reach the memory of the process with the Linux id `pid`, if our PID namespace has one.
///
/// `pid` itself names the main thread, and has no memory once that has ended. The device thread stays to the end.
fn lasting_thread(shared: &Shared, process: ProcessId, pid: libc::pid_t) -> Option<libc::pid_t> {
    let thread = shared.slot(process.slot()).device_thread.load(Acquire);
    // SAFETY: signal 0 is not sent. The call fails if the id is from another namespace, and is no thread of `pid` here.
    let is_its_own = || unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, 0) } == 0;
    match thread {
        0 => (pid != 0).then_some(pid),
        _ => is_its_own().then_some(thread),
    }
}

pub(super) fn own_memory_file() -> Result<OwnedFd> {
    open_in_proc("thread-self/mem", OFlags::RDWR)
}

/// A process's directory in `/proc`, if it has one there.
pub(super) fn directory_in_proc(shared: &Shared, me: ProcessId, process: ProcessId) -> Option<String> {
    if process == me {
        return Some("thread-self".into());
    }
    let thread = lasting_thread(shared, process, shared.pid_of(process)?)?;
    proc_has_our_ids().then(|| thread.to_string())
}

pub(super) fn open_in_proc(path: &str, access: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(format!("/proc/{path}"), access | OFlags::CLOEXEC, Mode::empty())
}

/// Whether `/proc` is that of our PID namespace. In that of an outer one, we have more than one id.
fn proc_has_our_ids() -> bool {
    let only_ours = format!("NSpid:\t{}", getpid().as_raw_pid());
    read_text("/proc/self/status").lines().any(|line| line == only_ours)
}
