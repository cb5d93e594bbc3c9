//! The fabric's shared memory, and the slots that tell which processes are alive.
//!
//! Each process holds a POSIX lock on one byte of the file, its slot. Linux drops that lock at exit
//! and at exec, however they come about, so the slot tells whether the process is still there.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use memmap2::{Advice, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::thread::futex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::State;
use super::inbox::Inbox;
use super::liveness::LivenessFutex;
use super::lock::{Lock, WAITING, wait};
use crate::fd::PrivateFd;
use crate::{Errno, Result, hold, require};

/// How many processes can be on one fabric. The fabric daemon has two descriptors for each.
pub const MAX_PROCESSES: usize = 500;
const SLOT_BITS: u32 = 9;
const GENERATIONS: u32 = (1 << 22) - 2;

/// A process's slot and that slot's generation. It is never a Linux process id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct ProcessId(pub(super) u32);

impl ProcessId {
    /// No process.
    pub const NONE: Self = Self(0);
    /// Owns what outlives the process that created it.
    pub const FABRIC: Self = Self(!WAITING);

    /// The index into [`State::processes`].
    pub fn slot(self) -> usize {
        (self.0 % (1 << SLOT_BITS)) as usize
    }
}

/// The part of a process's record that is used without the fabric's lock.
#[repr(C)]
pub(crate) struct Slot {
    occupant: AtomicU32,
    /// The occupant's device thread holds it.
    pub liveness: LivenessFutex,
    /// The id of that thread in the occupant's PID namespace, or 0.
    pub device_thread: AtomicI32,
    /// Changes when the device thread has work.
    pub wakeups: AtomicU32,
    /// A QP of this process has failed, so a posted receive may need flushing.
    pub has_failed_qp: AtomicBool,
    /// A peer has left a [`super::strict::ReceiveFault`] for this process to report.
    pub has_receive_fault: AtomicBool,
}

impl Slot {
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
    slots: [Slot; MAX_PROCESSES],
    inboxes: [Inbox; MAX_PROCESSES],
    state: UnsafeCell<State>,
}

/// A hash of the version and the layout's size, which keeps incompatible builds off one fabric.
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
    file: PrivateFd,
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
        // SAFETY: it is a new fabric.
        unsafe { Self::open(file) }
    }

    /// Fails with EPROTO on the fabric of another build, and with EBUSY if this process is on it already.
    ///
    /// # Safety
    /// `file` must be from [`Self::create`], in some process.
    pub unsafe fn open(file: OwnedFd) -> Result<Self> {
        static OPENED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
        let (inode, mut opened) = (rustix::fs::fstat(&file)?.st_ino, hold(&OPENED));
        if opened.contains(&inode) {
            // Closing any descriptor of the file would drop the lock on our slot.
            std::mem::forget(file);
            return Err(Errno::BUSY);
        }
        opened.push(inode);
        let file = PrivateFd::new(file);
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

    pub fn slot(&self, index: usize) -> &Slot {
        &self.region().slots[index]
    }

    /// The inbox of a slot, if there is such a slot.
    pub fn inbox(&self, slot: usize) -> Option<&Inbox> {
        self.region().inboxes.get(slot)
    }

    fn slot_lock(&self, command: libc::c_int, slot: usize) -> Option<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: slot as _, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a pointer to a `flock`.
        (unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut lock) } == 0).then_some(lock)
    }

    /// Fails with EUSERS on a full fabric.
    pub fn take_slot(&self) -> Result<ProcessId> {
        let index = (0..MAX_PROCESSES).find(|&slot| self.slot_lock(libc::F_SETLK, slot).is_some());
        let index = index.ok_or(Errno::USERS)?;
        let slot = self.slot(index);
        let generation = (slot.occupant.load(SeqCst) >> SLOT_BITS) % GENERATIONS + 1;
        let id = generation << SLOT_BITS | index as u32;
        slot.has_failed_qp.store(false, SeqCst);
        slot.liveness.clear();
        slot.device_thread.store(0, SeqCst);
        slot.occupant.store(id, SeqCst);
        Ok(ProcessId(id))
    }

    /// The Linux id of another process, if it lives. It is 0 outside our PID namespace.
    pub fn pid_of(&self, process: ProcessId) -> Option<libc::pid_t> {
        let lock = self.slot_lock(libc::F_GETLK, process.slot())?;
        let occupant = self.region().slots.get(process.slot())?.occupant.load(SeqCst);
        (lock.l_type != libc::F_UNLCK as _ && occupant == process.0).then_some(lock.l_pid)
    }

    /// Whether another process lives. For one that has a device thread, this takes no system call.
    #[inline]
    pub fn is_alive(&self, process: ProcessId) -> bool {
        let is_there = |slot: &Slot| slot.liveness.is_held() && slot.occupant.load(SeqCst) == process.0;
        self.region().slots.get(process.slot()).is_some_and(is_there) || self.pid_of(process).is_some()
    }

    /// Takes the lock, and says whether its last holder died with it.
    ///
    /// # Safety
    /// No other thread of this process may hold the lock or wait for it. It would look dead, since Linux does not
    /// show a process its own POSIX locks.
    #[inline]
    pub unsafe fn lock(&'static self, me: ProcessId) -> (Locked, bool) {
        let abandoned = self.acquire(me);
        (Locked { shared: self, me }, abandoned)
    }

    #[inline]
    fn acquire(&self, me: ProcessId) -> bool {
        self.region().lock.word.lock(me, |holder| self.pid_of(holder).is_some())
    }
}

/// The guard of the fabric's lock.
pub(crate) struct Locked {
    shared: &'static Shared,
    me: ProcessId,
}

impl Locked {
    /// Runs `copy` under a copy lock in place of the fabric's, if one is free. Also says whether a process died with
    /// the fabric's lock meanwhile.
    #[inline(always)]
    pub fn unlocked<T>(&mut self, copy: impl FnOnce() -> T) -> (T, bool) {
        let copy_lock = self.shared.region().lock.downgrade(self.me);
        let outcome = copy();
        let Some(copy_lock) = copy_lock else { return (outcome, false) };
        copy_lock.unlock();
        (outcome, self.shared.acquire(self.me))
    }

    /// The processes that are in [`Self::unlocked`].
    #[inline]
    pub fn copiers(&self) -> impl Iterator<Item = ProcessId> {
        self.shared.region().lock.copiers()
    }

    /// Waits until no process is in [`Self::unlocked`].
    pub fn await_copies(&self) {
        self.shared.region().lock.await_copy_locks(self.me, |holder| self.shared.pid_of(holder).is_some());
    }
}

impl Deref for Locked {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: this guard holds the lock, which `unlocked` releases only while nothing borrows the guard.
        unsafe { &*self.shared.region().state.get() }
    }
}

impl DerefMut for Locked {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.shared.region().state.get() }
    }
}

impl Drop for Locked {
    #[inline]
    fn drop(&mut self) {
        self.shared.region().lock.word.unlock();
    }
}
