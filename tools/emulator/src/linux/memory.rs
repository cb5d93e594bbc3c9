//! Reading and writing the memory of this process and of its peers.

use std::os::fd::RawFd;
use std::sync::atomic::{Ordering, fence};

use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use zerocopy::{FromBytes, IntoBytes};

use super::stack;
use crate::device::{Dma, DmaRead, Span};
use crate::fabric::CACHE_LINE_BYTES;
use crate::{Errno, Few, Result, require};

/// One system call takes at most 1024 pieces and moves less than 2 GiB.
const PIECES_PER_CALL: usize = 512;
const BYTES_PER_CALL: usize = 1 << 30;

static ZEROS: [u8; 16384] = [0; 16384];

/// How the kernel lets this process reach an address space.
#[derive(Clone, Copy)]
pub(super) enum Route {
    /// `process_vm_readv` and `process_vm_writev`.
    Process(libc::pid_t),
    /// The `/proc/self/mem` that its owner opened.
    File(RawFd),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Push,
    Pull,
}

#[derive(Clone, Copy)]
struct Piece {
    here: u64,
    there: u64,
    length: usize,
}

impl Piece {
    /// Whether its far side is among the `length` bytes from `start` on.
    fn is_within(self, start: u64, length: u64) -> bool {
        self.there
            .checked_sub(start)
            .is_some_and(|offset| offset.saturating_add(self.length as u64) <= length)
    }

    /// # Safety
    /// Both sides must be mapped in this process, and the one that is written must allow it.
    #[inline(always)]
    unsafe fn copy_directly(self, direction: Direction) {
        let Self { here, there, length } = self;
        let (from, to) = if direction == Direction::Push { (here, there) } else { (there, here) };
        fence(Ordering::AcqRel);
        // SAFETY: the caller vouches for both sides.
        unsafe {
            match length {
                0 => {}
                // A record changes while we read it, so it must be one load.
                4 if from % 4 == 0 => (to as *mut u32).write_unaligned((from as *const u32).read_volatile()),
                _ => std::ptr::copy(from as *const u8, to as *mut u8, length),
            }
        }
    }
}

/// How an address space is read and written.
#[derive(Clone, Copy)]
enum Access {
    /// Through the kernel.
    Peer,
    /// The space is this process's, but an address may be bad.
    Own,
    /// The space is this process's, and [`ProcessMemory::own_rings`] vouches for the addresses.
    OwnRings,
}

/// The address space of one process. A peer's can be reached while the [`crate::Machine`] that gave it lasts.
#[derive(Clone, Copy)]
pub struct ProcessMemory {
    route: Route,
    access: Access,
}

impl ProcessMemory {
    /// A process's memory, in which a bad address gives EFAULT.
    pub(super) fn new(route: Route, own: bool) -> Self {
        Self { route, access: if own { Access::Own } else { Access::Peer } }
    }

    /// This process's memory, whose rings are read and written without a system call.
    ///
    /// # Safety
    /// [`DmaRead`] and [`Dma::write_in_order`] must be given only rings and records of this process's live queues.
    pub(super) unsafe fn own_rings(route: Route) -> Self {
        Self { route, access: Access::OwnRings }
    }

    /// Whether Yama and seccomp allow the `process_vm` calls on `pid`.
    pub(super) fn may_reach(pid: libc::pid_t) -> bool {
        Self::new(Route::Process(pid), false).read(0, &mut [0]) == Err(Errno::FAULT)
    }

    /// Reads one value.
    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        <dyn DmaRead>::get(self, address)
    }

    /// Fills `bytes` from `address`.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        DmaRead::read(self, address, bytes)
    }

    /// Stores `bytes` at `address`.
    ///
    /// # Safety
    /// If the range is mapped, its owner must allow the write.
    pub unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.write_in_order(&[(address, bytes)]) }
    }

    /// Inlined, so that a copy of a known size in our own rings is a load and a store.
    ///
    /// # Safety
    /// The side that is written must allow it.
    #[inline(always)]
    unsafe fn copy_ring(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        // SAFETY: the caller vouches for what is written, and `own_rings` for the rings being mapped.
        unsafe {
            let Access::OwnRings = self.access else { return self.copy_checked(pieces, direction) };
            pieces.for_each(|piece| piece.copy_directly(direction));
        }
        Ok(())
    }

    /// # Safety
    /// The side that is written must allow it.
    #[inline(never)]
    unsafe fn copy_checked(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        // Most commands have their arguments on the caller's stack, which needs no system call to reach.
        let stack = if let Access::Own = self.access { stack::in_use() } else { 0..0 };
        let pieces: Few<_> = pieces.filter(|piece| piece.length > 0).collect();
        if let (Access::Own, Direction::Push) = (self.access, direction) {
            pieces.iter().for_each(|piece| super::checkers::mark_written(piece.there, piece.length as u64));
        }
        // SAFETY: the caller vouches for what is written, and this thread's stack is mapped.
        unsafe {
            if !pieces.iter().all(|piece| piece.is_within(stack.start, stack.end - stack.start)) {
                return self.copy(&pieces, direction);
            }
            pieces.iter().for_each(|piece| piece.copy_directly(direction));
        }
        Ok(())
    }

    /// Inlined, because each return from a call that spans a system call is mispredicted.
    ///
    /// # Safety
    /// The side that is written must allow it.
    #[inline(always)]
    unsafe fn copy(&self, pieces: &[Piece], direction: Direction) -> Result<()> {
        let pid = match self.route {
            Route::Process(pid) => pid,
            // SAFETY: the caller vouches for what is written.
            Route::File(file) => return unsafe { copy_by_file(file, pieces, direction) },
        };
        let call =
            if direction == Direction::Push { libc::process_vm_writev } else { libc::process_vm_readv };
        let (mut here, mut there, mut total) = (Few::new(), Few::<libc::iovec>::new(), 0);
        for (index, piece) in pieces.iter().enumerate() {
            here.push(libc::iovec { iov_base: piece.here as _, iov_len: piece.length });
            // Linux pins the pages of each remote range apart. It still copies piece by piece, which on x86-64 is in order.
            match there.last_mut().filter(|_| cfg!(target_arch = "x86_64")) {
                Some(range) if (range.iov_base as u64).wrapping_add(range.iov_len as u64) == piece.there => {
                    range.iov_len += piece.length
                }
                _ => there.push(libc::iovec { iov_base: piece.there as _, iov_len: piece.length }),
            }
            total += piece.length;
            let fits = |next: &Piece| here.len() < PIECES_PER_CALL && total + next.length <= BYTES_PER_CALL;
            if !pieces.get(index + 1).is_some_and(fits) {
                // SAFETY: the kernel checks both sides. The caller vouches for what is written.
                let moved =
                    unsafe { call(pid, here.as_ptr(), here.len() as _, there.as_ptr(), there.len() as _, 0) };
                check_moved(moved, std::mem::take(&mut total))?;
                here.clear();
                there.clear();
            }
        }
        Ok(())
    }
}

impl DmaRead for ProcessMemory {
    #[inline]
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let piece = Piece { here: bytes.as_mut_ptr() as u64, there: address, length: bytes.len() };
        // SAFETY: only `bytes` is written.
        unsafe { self.copy_ring([piece].into_iter(), Direction::Pull) }
    }

    /// It takes at most one system call.
    fn read_in_order(&self, parts: &mut [(u64, &mut [u8])]) -> Result<()> {
        let pieces = parts.iter_mut().map(|(there, bytes)| Piece {
            here: bytes.as_mut_ptr() as u64,
            there: *there,
            length: bytes.len(),
        });
        // SAFETY: only the slices of `parts` are written.
        unsafe { self.copy_ring(pieces, Direction::Pull) }
    }
}

impl Dma for ProcessMemory {
    #[inline(always)]
    unsafe fn write_in_order(&self, parts: &[(u64, &[u8])]) -> Result<()> {
        let pieces = parts.iter().map(|&(there, bytes)| Piece {
            here: bytes.as_ptr() as u64,
            there,
            length: bytes.len(),
        });
        // SAFETY: the caller vouches for the parts.
        unsafe { self.copy_ring(pieces, Direction::Push) }
    }

    #[inline]
    unsafe fn push(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        let mut pieces = Few::new();
        pair(source, sink, Direction::Push, &mut pieces);
        split_off_tail(&mut pieces, size_of::<u64>());
        // SAFETY: the caller vouches for `sink`.
        unsafe { self.copy(&pieces, Direction::Push) }
    }

    #[inline(always)]
    unsafe fn pull(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        let mut pieces = Few::new();
        pair(source, sink, Direction::Pull, &mut pieces);
        // A cut within a line of the source could tear it, if its owner is storing to it.
        split_off_tail(&mut pieces, CACHE_LINE_BYTES as usize);
        // SAFETY: the caller vouches for `sink`.
        unsafe { self.copy(&pieces, Direction::Pull) }
    }

    fn is_accessible(&self, span: Span, writing: bool) -> bool {
        let checked = Self::new(self.route, false);
        let mut probes =
            (0..span.length).step_by(rustix::param::page_size()).chain(span.length.checked_sub(1));
        let is_writable = || {
            pages_of(span.address, span.length as u64)
                .ok()
                .is_none_or(|pages| check_mapped(pages, true).is_ok())
        };
        probes.all(|offset| checked.get::<u8>(span.address + offset as u64).is_ok())
            && (!writing || is_writable())
    }
}

/// # Safety
/// The side that is written must allow it.
#[inline(always)]
unsafe fn copy_by_file(file: RawFd, pieces: &[Piece], direction: Direction) -> Result<()> {
    for &Piece { here, there, length } in pieces {
        // The C library's own functions would spend time on being cancellable.
        let call = if direction == Direction::Push { libc::SYS_pwrite64 } else { libc::SYS_pread64 };
        // SAFETY: the kernel checks both sides. The caller vouches for what is written.
        let moved = unsafe { libc::syscall(call, libc::c_long::from(file), here, length, there) } as isize;
        check_moved(moved, length)?;
    }
    Ok(())
}

/// The outcome of the last system call, which was to move `expected` bytes.
#[inline]
fn check_moved(moved: isize, expected: usize) -> Result<()> {
    if moved >= 0 {
        // Only the file of a process that has ended gives neither a byte nor an error.
        require(moved != 0, Errno::SRCH)?;
        return require(moved as usize == expected, Errno::FAULT);
    }
    let error = Errno::from_io_error(&std::io::Error::last_os_error());
    Err(error.filter(|&error| error != Errno::IO).unwrap_or(Errno::FAULT))
}

/// Takes `length` bytes off the front of a span, and gives their address.
fn take(span: &mut Span, length: usize) -> u64 {
    let address = span.address;
    span.address = address.saturating_add(length as u64);
    span.length -= length;
    address
}

/// Gives the last aligned `unit` of the far side a piece of its own. The stores of one long copy have no order.
#[inline(always)]
fn split_off_tail(pieces: &mut Few<Piece>, unit: usize) {
    if let Some(last) = pieces.last_mut().filter(|last| last.length > unit) {
        let length = (last.there as usize).wrapping_add(last.length - 1) % unit + 1;
        last.length -= length;
        let offset = last.length as u64;
        let tail = Piece { here: last.here + offset, there: last.there + offset, length };
        pieces.push(tail);
    }
}

/// Cuts two scatter lists into pieces that are contiguous on both sides, up to the shorter's end.
#[inline(always)]
fn pair(source: &[Span], sink: &[Span], direction: Direction, pieces: &mut Few<Piece>) {
    let mut sinks = sink.iter().copied().filter(|span| span.length > 0);
    let mut to = Span { address: 0, length: 0 };
    for mut from in source.iter().copied() {
        while from.length > 0 {
            if to.length == 0 {
                let Some(next) = sinks.next() else { return };
                to = next;
            }
            let zeros = from.address == Span::NOWHERE;
            let length = from.length.min(to.length).min(if zeros { ZEROS.len() } else { BYTES_PER_CALL });
            let (read, written) = (take(&mut from, length), take(&mut to, length));
            let read = if zeros { ZEROS.as_ptr() as u64 } else { read };
            if written != Span::NOWHERE {
                let (here, there) =
                    if direction == Direction::Push { (read, written) } else { (written, read) };
                pieces.push(Piece { here, there, length });
            }
        }
    }
}

/// The whole pages that hold a range (`ib_umem_get` in core/umem.c).
pub(super) fn pages_of(address: u64, length: u64) -> Result<Span> {
    let page = rustix::param::page_size() as u64;
    let end = address.checked_add(length).and_then(|end| end.checked_next_multiple_of(page));
    let start = address - address % page;
    let length = end.ok_or(Errno::INVAL)? - start;
    require(length > 0, Errno::INVAL)?;
    Ok(Span { address: start, length: length as usize })
}

/// Fails as pinning these pages of this process would.
pub(super) fn check_mapped(pages: Span, writable: bool) -> Result<()> {
    /// Rights are tried only this far from each end, so that a huge sparse region stays sparse.
    const TRIED: usize = 1 << 20;
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    let (start, tried) = (pages.address as *mut libc::c_void, pages.length.min(TRIED));
    // SAFETY: neither call changes the contents or the layout of memory.
    unsafe {
        msync(start, pages.length, MsyncFlags::ASYNC).map_err(|_| Errno::FAULT)?;
        // Linux before 5.14 lacks this advice. A transfer then meets the wrong rights instead.
        if madvise(start, 0, advice).is_ok() {
            madvise(start, tried, advice).map_err(|_| Errno::FAULT)?;
            if pages.length > tried {
                madvise(start.wrapping_byte_add(pages.length - tried), tried, advice)
                    .map_err(|_| Errno::FAULT)?;
            }
        }
    }
    Ok(())
}

/// Gives pages of this process memory of their own, as pinning does, where the kernel can.
pub(super) fn populate(pages: Span) {
    // SAFETY: it changes neither the contents nor the layout of memory.
    let _ = unsafe { madvise(pages.address as _, pages.length, Advice::LinuxPopulateWrite) };
}
