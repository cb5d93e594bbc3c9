//! The program's descriptors that stand for something emulated.
//!
//! Each is a real descriptor, so its number is unique and it can be polled, duplicated and closed.

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Pid, getpid};

use super::checkers::Unchecked;
use crate::fd::FdSet;
use crate::hold;
use crate::{Errno, Result};

/// The arguments of `mmap`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct MapRequest {
    pub address: u64,
    pub length: usize,
    pub protection: ProtFlags,
    pub flags: MapFlags,
    pub offset: u64,
}

/// What `stat` says of an emulated file.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Status {
    pub mode: libc::mode_t,
    pub device: libc::dev_t,
    pub inode: u64,
}

/// An open file of the emulated kernel. It is dropped when its last descriptor is closed.
#[allow(unused_variables)]
pub trait File: Any + Send + Sync {
    /// `write`, with the address of the program's buffer.
    ///
    /// # Safety
    /// As for the system call: what the command names as an output may be written, and what it gives to the device
    /// is the device's until its object is destroyed.
    unsafe fn write(&self, buffer: u64, length: usize) -> Result<usize> {
        Err(Errno::INVAL)
    }

    /// `ioctl`, or `None` to leave the request to the real descriptor.
    ///
    /// # Safety
    /// The request must meet the terms of [`Self::write`].
    unsafe fn ioctl(&self, request: u32, argument: u64) -> Option<Result<()>> {
        None
    }

    /// `mmap`. Gives the address.
    ///
    /// # Safety
    /// With `MAP_FIXED`, nothing may be using what is mapped at the address.
    unsafe fn mmap(&self, request: MapRequest) -> Result<u64> {
        Err(Errno::NODEV)
    }

    /// `fstat`, or `None` to leave it to the real descriptor.
    fn status(&self) -> Option<Status> {
        None
    }
}

struct Descriptors {
    /// A child of `vfork` shares this memory but not the descriptors, so it must not change the table.
    process: Option<Pid>,
    files: BTreeMap<RawFd, Arc<dyn File>>,
}

static TABLE: Mutex<Descriptors> = Mutex::new(Descriptors { process: None, files: BTreeMap::new() });

/// The descriptors in the table. Calls on all others take no lock, so they stay safe in signal handlers and allocators.
static EMULATED: FdSet = FdSet::new();

/// Whether a descriptor stands for an emulated file.
pub fn is_emulated(descriptor: RawFd) -> bool {
    EMULATED.contains(descriptor)
}

/// The file behind a descriptor.
pub fn get(descriptor: RawFd) -> Option<Arc<dyn File>> {
    is_emulated(descriptor).then(|| hold(&TABLE).files.get(&descriptor).cloned())?
}

/// The file behind a descriptor, if it is a `T`.
pub fn get_as<T: File>(descriptor: RawFd) -> Option<Arc<T>> {
    let table = is_emulated(descriptor).then(|| hold(&TABLE))?;
    let file = table.files.get(&descriptor)?;
    (&**file as &dyn Any).is::<T>().then(|| (file.clone() as Arc<dyn Any + Send + Sync>).downcast().ok())?
}

/// Gives the program `descriptor`, standing for `file`.
pub(super) fn install(descriptor: OwnedFd, file: Arc<dyn File>) -> RawFd {
    let descriptor = descriptor.into_raw_fd();
    // An old entry here was closed by a raw system call. It is leaked: dropping it would lock the fabric, which the
    // caller may have locked.
    std::mem::forget(assign(descriptor, Some(file)));
    descriptor
}

/// Records what a descriptor now stands for, after `dup` or `close`. Gives what it stood for.
pub fn assign(descriptor: RawFd, file: Option<Arc<dyn File>>) -> Option<Arc<dyn File>> {
    if file.is_none() && !is_emulated(descriptor) {
        return None;
    }
    let _unchecked = Unchecked::begin();
    let (mut table, process) = (hold(&TABLE), getpid());
    if *table.process.get_or_insert(process) != process {
        return None;
    }
    if let Some(file) = file {
        EMULATED.insert(descriptor);
        table.files.insert(descriptor, file)
    } else {
        EMULATED.remove(descriptor);
        table.files.remove(&descriptor)
    }
}

/// Records that all descriptors from `first` to `last` are closed.
pub fn forget_range(first: u32, last: u32) {
    for descriptor in EMULATED.within(first..=last) {
        assign(descriptor as RawFd, None);
    }
}

/// The table, locked across a fork.
pub(super) struct LockedTable(MutexGuard<'static, Descriptors>);

pub(super) fn lock_for_fork() -> LockedTable {
    LockedTable(hold(&TABLE))
}

impl LockedTable {
    pub fn inherit(&mut self) {
        self.0.process = Some(getpid());
    }
}
