//! The ways into the memory of this process and of its peers.

use std::cell::OnceCell;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::process::getpid;

use super::Machine;
use crate::fabric::{ProcessId, out_of_the_way};
use crate::memory::{Memory, Route};
use crate::trace::report;
use crate::{Errno, Result};

/// How many descriptors may be spent on [`Machine::memory_for_short_read`].
const READ_FILES: usize = 8;

pub(super) struct Peer {
    id: ProcessId,
    route: Route,
    /// Its `/proc/PID/mem`, once that has been asked for.
    file: OnceCell<Option<OwnedFd>>,
}

impl Machine {
    /// The memory of a process. Fails if it has died, or cannot be reached.
    #[inline(always)]
    pub fn memory(&mut self, process: ProcessId) -> Result<Memory> {
        let own = process == self.me;
        // Linux reuses process ids, and keeps them over exec, so ask each time whether this one is still ours.
        match self.local.peers.get(process.seat()) {
            Some(Some(peer)) if peer.id == process && (own || self.kernel.shared.is_alive(process)) => {
                Ok(Memory::new(peer.route, own))
            }
            _ => self.meet(process).map(|route| Memory::new(route, own)),
        }
    }

    /// Finds the way to a process's memory, and forgets those to the dead.
    #[cold]
    fn meet(&mut self, process: ProcessId) -> Result<Route> {
        let (shared, me) = (&self.kernel.shared, self.me);
        for peer in &mut self.local.peers {
            peer.take_if(|peer| peer.id != me && !shared.is_alive(peer.id));
        }
        let pid =
            if process == me { getpid().as_raw_pid() } else { shared.pid_of(process).ok_or(Errno::SRCH)? };
        let file =
            if pid != 0 && Memory::may_reach(pid) { None } else { Some(self.memory_file(process, pid)?) };
        let route = file.as_ref().map_or(Route::Process(pid), |file| Route::File(file.as_raw_fd()));
        let peers = &mut self.local.peers;
        peers.resize_with(peers.len().max(process.seat() + 1), || None);
        peers[process.seat()] = Some(Peer {
            id: process,
            route,
            file: file.map(Some).map_or_else(OnceCell::new, OnceCell::from),
        });
        Ok(route)
    }

    fn memory_file(&self, process: ProcessId, pid: libc::pid_t) -> Result<OwnedFd> {
        let file = match &self.local.link {
            _ if process == self.me => own_memory_file(),
            Some(link) => link.memory_of(process),
            None => Err(Errno::PERM),
        };
        file.inspect_err(|error| {
            if process == self.me || self.kernel.shared.pid_of(process).is_some() {
                report(format!(
                    "neither process_vm_writev nor /proc/{pid}/mem reaches process {pid}: {error}"
                ));
            }
        })
    }

    /// This process's memory, for addresses that the program gave.
    pub fn user_memory(&mut self) -> Result<Memory> {
        Ok(self.memory(self.me)?.untrusted())
    }

    /// A quicker way to read up to a page of a process that [`Self::memory`] has found: Linux checks the right to
    /// its file only at the opening. Like a NIC with pinned pages, this ignores their protection.
    #[inline(always)]
    pub(crate) fn memory_for_short_read(&self, process: ProcessId) -> Option<Memory> {
        let peers = &self.local.peers;
        let peer = peers.get(process.seat())?.as_ref()?;
        let file = peer.file.get_or_init(|| {
            let Route::Process(pid) = peer.route else { return None };
            let open = peers.iter().flatten().filter(|peer| matches!(peer.file.get(), Some(Some(_)))).count();
            (open < READ_FILES && proc_has_our_ids()).then_some(())?;
            // If it still lives, the id was its own.
            let file = open_in_proc(&format!("{pid}/mem"), OFlags::RDONLY).ok()?;
            (peer.id == self.me || self.kernel.shared.is_alive(peer.id)).then(|| out_of_the_way(file))
        });
        Some(Memory::new(Route::File(file.as_ref()?.as_raw_fd()), false))
    }
}

pub(super) fn own_memory_file() -> Result<OwnedFd> {
    open_in_proc("self/mem", OFlags::RDWR)
}

fn open_in_proc(path: &str, access: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(format!("/proc/{path}"), access | OFlags::CLOEXEC, Mode::empty())
}

/// Whether `/proc` is that of our PID namespace. In that of an outer one, we have more than one id.
fn proc_has_our_ids() -> bool {
    let mut status = Vec::with_capacity(4096);
    let _ = open_in_proc("self/status", OFlags::RDONLY)
        .and_then(|file| rustix::io::read(file, spare_capacity(&mut status)));
    let only_ours = format!("NSpid:\t{}", getpid().as_raw_pid());
    String::from_utf8_lossy(&status).lines().any(|line| line == only_ours)
}
