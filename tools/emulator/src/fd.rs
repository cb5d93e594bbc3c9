//! Descriptors that the emulator keeps for itself inside the program's process.

use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A set of descriptor numbers, up to Linux's default `nr_open`. It neither locks nor allocates, so it can be asked
/// in signal handlers and allocators.
pub struct FdSet {
    words: [AtomicU64; 1 << 14],
    /// The words from this one on have never been used.
    end: AtomicUsize,
}

impl FdSet {
    pub(crate) const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], end: AtomicUsize::new(0) }
    }

    fn bit(&self, descriptor: RawFd) -> Option<(&AtomicU64, u64)> {
        let index = usize::try_from(descriptor).ok()?;
        Some((self.words.get(index / 64)?, 1 << (index % 64)))
    }

    /// Whether the set has this descriptor.
    pub fn contains(&self, descriptor: RawFd) -> bool {
        self.bit(descriptor).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    pub(crate) fn insert(&self, descriptor: RawFd) {
        if let Some((word, bit)) = self.bit(descriptor) {
            self.end.fetch_max(descriptor as usize / 64 + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
        }
    }

    pub(crate) fn remove(&self, descriptor: RawFd) {
        if let Some((word, bit)) = self.bit(descriptor) {
            word.fetch_and(!bit, Relaxed);
        }
    }

    /// Its members within `range`, from the lowest up.
    pub fn within(&self, range: RangeInclusive<u32>) -> impl Iterator<Item = u32> {
        let end = (self.end.load(Relaxed) as u32 * 64).min(range.end().saturating_add(1));
        (*range.start()..end).filter(|&descriptor| self.contains(descriptor as RawFd))
    }
}

/// The numbers of all [`PrivateFd`]s.
pub static PRIVATE_FDS: FdSet = FdSet::new();

/// A descriptor that a real kernel would not need. The interposed C library keeps the program from closing it, as
/// daemons and forked children do with all that they inherit.
pub(crate) struct PrivateFd(ManuallyDrop<OwnedFd>);

impl PrivateFd {
    /// Where the numbers start: clear of those that scripts redirect, and within the usual limit of 1024. The second
    /// is for processes with a lower limit.
    const FIRST_NUMBERS: [RawFd; 2] = [700, 100];

    pub fn new(file: OwnedFd) -> Self {
        Self::protect(Self::move_up(&file).unwrap_or(file))
    }

    /// A duplicate of a descriptor that the program gets.
    pub fn duplicate(file: &OwnedFd) -> crate::Result<Self> {
        Self::move_up(file).map_or_else(|| rustix::io::fcntl_dupfd_cloexec(file, 0), Ok).map(Self::protect)
    }

    fn move_up(file: &OwnedFd) -> Option<OwnedFd> {
        Self::FIRST_NUMBERS.into_iter().find_map(|first| rustix::io::fcntl_dupfd_cloexec(file, first).ok())
    }

    fn protect(file: OwnedFd) -> Self {
        PRIVATE_FDS.insert(file.as_raw_fd());
        Self(ManuallyDrop::new(file))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for PrivateFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        PRIVATE_FDS.remove(self.as_raw_fd());
        // SAFETY: we own it, and nothing else closes it. The raw call keeps it from ThreadSanitizer.
        unsafe { rustix::io::close(self.as_raw_fd()) };
    }
}
