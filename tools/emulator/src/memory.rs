//! DMA: reading and writing the memory of this process and of its peers.

use std::os::fd::RawFd;
use std::sync::atomic::{Ordering, fence};

use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Errno, Few, Result, require, stack};

/// One system call takes at most 1024 pieces and moves less than 2 GiB.
const PIECES_PER_CALL: usize = 512;
const BYTES_PER_CALL: usize = 1 << 30;

static ZEROS: [u8; 16384] = [0; 16384];

/// A run of bytes in some process.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Span {
    pub address: u64,
    pub length: usize,
}

impl Span {
    /// The address of the null memory region, which reads as zeros and discards what is written.
    pub const NOWHERE: u64 = u64::MAX;

    /// Bytes of this process, to be read.
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, length: bytes.len() }
    }

    /// Bytes of this process, to be written.
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, length: bytes.len() }
    }

    fn take(&mut self, length: usize) -> u64 {
        let address = self.address;
        self.address = address.saturating_add(length as u64);
        self.length -= length;
        address
    }
}

/// How the kernel lets this process reach an address space.
#[derive(Clone, Copy)]
pub(crate) enum Route {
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
    /// Both sides must be mapped in this process.
    #[inline(always)]
    unsafe fn copy_directly(self, direction: Direction) {
        let Self { here, there, length } = self;
        let (from, to) = if direction == Direction::Push { (here, there) } else { (there, here) };
        fence(Ordering::AcqRel);
        // SAFETY: the caller's promise.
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

/// How `read` and `write` get at an address space.
#[derive(Clone, Copy)]
enum Way {
    /// Through the kernel.
    Peer,
    /// The space is ours, but an address may be bad.
    Own,
    /// It is ours, and they are given only rings that [`check_mapped`] passed.
    OwnRings,
    /// Copies stand in for it, in a [`Snapshot`].
    Copies(*const [Piece; 2]),
}

/// The address space of one process. It is valid while the [`crate::Machine`] that gave it lasts.
#[derive(Clone, Copy)]
pub struct Memory {
    route: Route,
    way: Way,
}

impl Memory {
    /// The rings and records of this process. No system call reaches them, so the route is to no process.
    pub(crate) const OWN_RINGS: Self = Self { route: Route::Process(0), way: Way::OwnRings };

    pub(crate) fn new(route: Route, own: bool) -> Self {
        Self { route, way: if own { Way::OwnRings } else { Way::Peer } }
    }

    /// Whether Yama and seccomp allow the `process_vm` calls on `pid`.
    pub(crate) fn may_reach(pid: libc::pid_t) -> bool {
        Self::new(Route::Process(pid), false).read(0, &mut [0]) == Err(Errno::FAULT)
    }

    /// The same space, for addresses that nothing has checked: a bad one gives EFAULT.
    pub fn untrusted(self) -> Self {
        if let Way::OwnRings = self.way { Self { way: Way::Own, ..self } } else { self }
    }

    /// Reads one value.
    #[inline(always)]
    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Fills `bytes` from `address`.
    #[inline(always)]
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.read_in_order(&mut [(address, bytes)])
    }

    /// Reads each part after the one before it, in one system call.
    #[inline(always)]
    pub fn read_in_order(&self, parts: &mut [(u64, &mut [u8])]) -> Result<()> {
        let pieces = parts.iter_mut().map(|(there, bytes)| Piece {
            here: bytes.as_mut_ptr() as u64,
            there: *there,
            length: bytes.len(),
        });
        self.copy_ring(pieces, Direction::Pull)
    }

    /// Stores `bytes` at `address`.
    #[inline(always)]
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.write_in_order(&[(address, bytes)])
    }

    /// Writes each part after the one before it, in one system call.
    #[inline(always)]
    pub fn write_in_order(&self, parts: &[(u64, &[u8])]) -> Result<()> {
        let pieces = parts.iter().map(|&(there, bytes)| Piece {
            here: bytes.as_ptr() as u64,
            there,
            length: bytes.len(),
        });
        self.copy_ring(pieces, Direction::Push)
    }

    /// Copies a message from `source`, in this process, to `sink`. Its last aligned word lands last, since programs
    /// poll that word or its last byte.
    #[inline]
    pub fn push(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        const WORD: usize = size_of::<u64>();
        let mut pieces = Few::new();
        pair(source, sink, Direction::Push, &mut pieces);
        if let Some(last) = pieces.last_mut().filter(|last| last.length > WORD) {
            let length = (last.there as usize).wrapping_add(last.length - 1) % WORD + 1;
            last.length -= length;
            let offset = last.length as u64;
            let tail = Piece { here: last.here + offset, there: last.there + offset, length };
            pieces.push(tail);
        }
        self.copy(&pieces, Direction::Push)
    }

    /// Copies a message from `source` to `sink`, in this process.
    #[inline(always)]
    pub fn pull(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        let mut pieces = Few::new();
        pair(source, sink, Direction::Pull, &mut pieces);
        self.copy(&pieces, Direction::Pull)
    }

    /// Inlined, so that a copy of a known size from our own rings is a load and a store.
    #[inline(always)]
    fn copy_ring(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        let Way::OwnRings = self.way else { return self.copy_with_care(pieces, direction) };
        for piece in pieces {
            // SAFETY: a ring or record was mapped when its queue was created, and the provider keeps it until the
            // queue is destroyed.
            unsafe { piece.copy_directly(direction) };
        }
        Ok(())
    }

    #[inline(never)]
    fn copy_with_care(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        let mut pieces = pieces.filter(|piece| piece.length > 0);
        if let Way::Copies(copies) = self.way {
            require(direction == Direction::Pull, Errno::FAULT)?;
            return pieces.try_for_each(|piece| {
                // SAFETY: `Snapshot::with` has borrowed the copies, and the piece is within one.
                unsafe {
                    let copy = (*copies).iter().find(|copy| piece.is_within(copy.there, copy.length as u64));
                    let copy = copy.ok_or(Errno::FAULT)?;
                    Piece { there: piece.there - copy.there + copy.here, ..piece }.copy_directly(direction);
                }
                Ok(())
            });
        }
        // Most commands have their arguments on the caller's stack, which needs no system call to reach.
        let stack = if let Way::Own = self.way { stack::in_use() } else { 0..0 };
        let pieces: Few<_> = pieces.collect();
        if !pieces.iter().all(|piece| piece.is_within(stack.start, stack.end - stack.start)) {
            return self.copy(&pieces, direction);
        }
        // SAFETY: they are within this thread's stack.
        pieces.iter().for_each(|piece| unsafe { piece.copy_directly(direction) });
        Ok(())
    }

    /// Inlined, because each return from a call that spans a system call is mispredicted.
    #[inline(always)]
    fn copy(&self, pieces: &[Piece], direction: Direction) -> Result<()> {
        let pid = match self.route {
            Route::Process(pid) => pid,
            Route::File(file) => return copy_by_file(file, pieces, direction),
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
                // SAFETY: the kernel checks both sides. What it writes is either the caller's buffer, or memory
                // that its owner gave to the device by registering it or by naming it in a command.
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

#[inline(always)]
fn copy_by_file(file: RawFd, pieces: &[Piece], direction: Direction) -> Result<()> {
    for &Piece { here, there, length } in pieces {
        let call = if direction == Direction::Push { libc::SYS_pwrite64 } else { libc::SYS_pread64 };
        // SAFETY: as in `Memory::copy`. The C library's own functions would also spend time on being cancellable.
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

/// A doorbell record, and a stretch of its ring that was read after it.
pub(crate) struct Snapshot {
    parts: [(u64, Vec<u8>); 2],
}

impl Snapshot {
    pub fn take(memory: Memory, record: Span, ring: Span) -> Result<Self> {
        let mut parts = [record, ring].map(|span| (span.address, vec![0; span.length]));
        memory.read_in_order(&mut parts.each_mut().map(|(address, bytes)| (*address, &mut bytes[..])))?;
        Ok(Self { parts })
    }

    /// Runs `reader` on the snapshot. Any other address gives EFAULT.
    pub fn with<T>(&self, reader: impl FnOnce(&Memory) -> T) -> T {
        let copies = self.parts.each_ref().map(|(there, bytes)| Piece {
            here: bytes.as_ptr() as u64,
            there: *there,
            length: bytes.len(),
        });
        reader(&Memory { way: Way::Copies(&copies), ..Memory::OWN_RINGS })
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
            let (read, written) = (from.take(length), to.take(length));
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
pub fn pages_of(address: u64, length: u64) -> Result<Span> {
    let page = rustix::param::page_size() as u64;
    let end = address.checked_add(length).and_then(|end| end.checked_next_multiple_of(page));
    let start = address - address % page;
    let length = end.ok_or(Errno::INVAL)? - start;
    require(length > 0, Errno::INVAL)?;
    Ok(Span { address: start, length: length as usize })
}

/// Fails as pinning these pages of this process would.
pub fn check_mapped(pages: Span, writable: bool) -> Result<()> {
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
pub fn populate(pages: Span) {
    // SAFETY: it changes neither the contents nor the layout of memory.
    let _ = unsafe { madvise(pages.address as _, pages.length, Advice::LinuxPopulateWrite) };
}
