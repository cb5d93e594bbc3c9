//! The fabric's memory, and who is alive.
//!
//! Each process holds a POSIX lock on one byte of the file, its seat. Linux drops that lock at exit
//! and at exec, however they come about, so the seat tells whether the process is still there.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use memmap2::{Advice, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::thread::futex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::State;
use super::inbox::Inbox;
use super::lock::{Lock, WAITING, Word, wait};
use super::pulse::Pulse;
use crate::{Errno, Result, require};

/// How many processes can be on one fabric. Its keeper has two descriptors for each.
pub const MAX_PROCESSES: usize = 500;
const SEAT_BITS: u32 = 9;
const GENERATIONS: u32 = (1 << 22) - 2;

/// A process's seat, and how many have had that seat. It is never a Linux process id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct ProcessId(pub(super) u32);

impl ProcessId {
    /// No process.
    pub const NONE: Self = Self(0);
    /// Owns what outlives the process that created it.
    pub const FABRIC: Self = Self(!WAITING);

    /// The index into [`State::processes`].
    pub fn seat(self) -> usize {
        (self.0 % (1 << SEAT_BITS)) as usize
    }
}

/// What is used without the lock.
#[repr(C)]
pub(crate) struct Seat {
    occupant: AtomicU32,
    /// The occupant's device thread holds it.
    pub pulse: Pulse,
    /// Changes when the device thread has work.
    pub wakeups: AtomicU32,
    /// A QP of this process has failed, so a posted receive may need flushing.
    pub has_failed_qp: AtomicBool,
}

impl Seat {
    pub fn wake(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.wakeups, futex::Flags::empty(), 1);
    }

    /// Sleeps unless there has been a wake-up since `seen` was read from `wakeups`.
    pub fn sleep(&self, seen: u32, limit: Option<Duration>) {
        wait(&self.wakeups, seen, limit);
    }
}

#[repr(C)]
struct Region {
    layout: AtomicU64,
    lock: CachePadded<Lock>,
    seats: [Seat; MAX_PROCESSES],
    inboxes: [Inbox; MAX_PROCESSES],
    state: UnsafeCell<State>,
}

/// Tells builds apart that could not read each other's records.
const LAYOUT: u64 = {
    let (version, mut hash, mut index) =
        (env!("CARGO_PKG_VERSION").as_bytes(), size_of::<Region>() as u64, 0);
    while index < version.len() {
        hash = hash.rotate_left(8) ^ version[index] as u64;
        index += 1;
    }
    hash
};

/// This process's mapping of a fabric.
pub(crate) struct Shared {
    file: OwnedFd,
    map: MmapRaw,
}

impl Shared {
    pub fn create() -> Result<Self> {
        let file =
            rustix::fs::memfd_create("ferroce-fabric", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::ftruncate(&file, size_of::<Region>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        rustix::io::pwrite(&file, LAYOUT.as_bytes(), 0)?;
        Self::open(file)
    }

    /// Fails with EPROTO on the fabric of another build.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let file = out_of_the_way(file);
        let map = MmapRaw::map_raw(&file).map_err(|_| Errno::NOMEM)?;
        require(map.len() == size_of::<Region>(), Errno::PROTO)?;
        let _ = map.advise(Advice::DontDump);
        let shared = Self { file, map };
        require(shared.region().layout.load(Relaxed) == LAYOUT, Errno::PROTO)?;
        Ok(shared)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn region(&self) -> &Region {
        // SAFETY: the mapping has this size, began as zeros, and is all atomics and cells.
        unsafe { &*self.map.as_ptr().cast() }
    }

    pub fn seat(&self, index: usize) -> &Seat {
        &self.region().seats[index]
    }

    /// The inbox of a seat, if there is such a seat.
    pub fn inbox(&self, seat: usize) -> Option<&Inbox> {
        self.region().inboxes.get(seat)
    }

    /// Only the holder of the lock may use it.
    pub fn state(&self) -> *mut State {
        self.region().state.get()
    }

    fn seat_lock(&self, command: libc::c_int, seat: usize) -> Option<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: seat as _, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a pointer to a `flock`.
        (unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } == 0).then_some(lock)
    }

    /// Fails with EUSERS on a full fabric.
    pub fn take_seat(&self) -> Result<ProcessId> {
        let index = (0..MAX_PROCESSES).find(|&seat| self.seat_lock(libc::F_SETLK, seat).is_some());
        let index = index.ok_or(Errno::USERS)?;
        let seat = self.seat(index);
        let generation = (seat.occupant.load(SeqCst) >> SEAT_BITS) % GENERATIONS + 1;
        let id = generation << SEAT_BITS | index as u32;
        seat.has_failed_qp.store(false, SeqCst);
        seat.pulse.clear();
        seat.occupant.store(id, SeqCst);
        Ok(ProcessId(id))
    }

    /// The Linux id of another process, if it lives. It is 0 outside our PID namespace.
    pub fn pid_of(&self, process: ProcessId) -> Option<libc::pid_t> {
        let lock = self.seat_lock(libc::F_GETLK, process.seat())?;
        let occupant = self.region().seats.get(process.seat())?.occupant.load(SeqCst);
        (lock.l_type != libc::F_UNLCK as _ && occupant == process.0).then_some(lock.l_pid)
    }

    /// Whether another process lives. For one that has a device thread, this takes no system call.
    #[inline]
    pub fn is_alive(&self, process: ProcessId) -> bool {
        let is_there = |seat: &Seat| seat.pulse.beats() && seat.occupant.load(SeqCst) == process.0;
        self.region().seats.get(process.seat()).is_some_and(is_there) || self.pid_of(process).is_some()
    }

    /// Takes the lock, and says whether its last holder died with it. One thread of a process at a time.
    #[inline]
    pub fn lock(&self, me: ProcessId) -> bool {
        self.region().lock.word.lock(me, |holder| self.pid_of(holder).is_some())
    }

    #[inline]
    pub fn unlock(&self) {
        self.region().lock.word.unlock();
    }

    /// See [`Lock::step_aside`].
    #[inline]
    pub fn step_aside(&self, me: ProcessId) -> Option<&Word> {
        self.region().lock.step_aside(me)
    }

    /// See [`Lock::await_lanes`].
    pub fn await_lanes(&self, me: ProcessId) {
        self.region().lock.await_lanes(me, |holder| self.pid_of(holder).is_some());
    }
}

/// Moves a descriptor of ours above those that shell scripts redirect by number, if the limit allows.
pub(crate) fn out_of_the_way(file: OwnedFd) -> OwnedFd {
    rustix::io::fcntl_dupfd_cloexec(&file, 100).unwrap_or(file)
}
