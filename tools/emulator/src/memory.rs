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

/// The address space of one process. It is valid while the fabric stays locked.
#[derive(Clone, Copy)]
pub struct Memory {
    route: Route,
    /// Copies that stand in for the space, in a [`Snapshot`].
    copies: Option<[Piece; 2]>,
    /// The space is ours.
    own: bool,
    /// Besides, `read` and `write` are given only rings that [`check_mapped`] passed.
    direct: bool,
}

impl Memory {
    /// The rings and records of this process. No system call reaches them, so the route is to no process.
    pub(crate) const OWN_RINGS: Self =
        Self { route: Route::Process(0), copies: None, own: true, direct: true };

    pub(crate) fn new(route: Route, own: bool) -> Self {
        Self { route, copies: None, own, direct: own }
    }

    /// Whether Yama and seccomp allow the `process_vm` calls on `pid`.
    pub(crate) fn may_reach(pid: libc::pid_t) -> bool {
        Self::new(Route::Process(pid), false).read(0, &mut [0]) == Err(Errno::FAULT)
    }

    /// The same space, for addresses that nothing has checked: a bad one gives EFAULT.
    pub fn untrusted(self) -> Self {
        Self { direct: false, ..self }
    }

    /// Reads one value.
    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Fills `bytes` from `address`.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.read_in_order(&mut [(address, bytes)])
    }

    /// Reads each part after the one before it, in one system call.
    pub fn read_in_order(&self, parts: &mut [(u64, &mut [u8])]) -> Result<()> {
        let pieces = parts.iter_mut().map(|(there, bytes)| Piece {
            here: bytes.as_mut_ptr() as u64,
            there: *there,
            length: bytes.len(),
        });
        self.copy_ring(pieces, Direction::Pull)
    }

    /// Stores `bytes` at `address`.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.write_in_order(&[(address, bytes)])
    }

    /// Writes each part after the one before it, in one system call.
    pub fn write_in_order(&self, parts: &[(u64, &[u8])]) -> Result<()> {
        let pieces = parts.iter().map(|&(there, bytes)| Piece {
            here: bytes.as_ptr() as u64,
            there,
            length: bytes.len(),
        });
        self.copy_ring(pieces, Direction::Push)
    }

    /// Copies a message from `source`, in this process, to `sink`. Its last byte lands last, since
    /// programs poll that byte.
    pub fn push(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        let mut pieces = pair(source, sink, Direction::Push);
        if let Some(last) = pieces.last_mut().filter(|last| last.length > 8) {
            last.length -= 1;
            let offset = last.length as u64;
            let tail = Piece { here: last.here + offset, there: last.there + offset, length: 1 };
            pieces.push(tail);
        }
        self.copy(&pieces, Direction::Push)
    }

    /// Copies a message from `source` to `sink`, in this process.
    pub fn pull(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        self.copy(&pair(source, sink, Direction::Pull), Direction::Pull)
    }

    fn copy_ring(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        let pieces = pieces.filter(|piece| piece.length > 0);
        if self.direct || self.copies.is_some() {
            return self.copy_directly(pieces, direction);
        }
        // Most commands have their arguments on the caller's stack, which needs no system call to reach.
        let (pieces, stack) = (pieces.collect::<Few<_>>(), if self.own { stack::in_use() } else { 0..0 });
        if pieces
            .iter()
            .all(|piece| stack.contains(&piece.there) && piece.length as u64 <= stack.end - piece.there)
        {
            return self.copy_directly(pieces.into_iter(), direction);
        }
        self.copy(&pieces, direction)
    }

    fn copy_directly(&self, pieces: impl Iterator<Item = Piece>, direction: Direction) -> Result<()> {
        for Piece { here, mut there, length } in pieces {
            if let Some(copies) = self.copies {
                let holds = |copy: &&Piece| {
                    there >= copy.there && there - copy.there + length as u64 <= copy.length as u64
                };
                let copy =
                    copies.iter().find(holds).filter(|_| direction == Direction::Pull).ok_or(Errno::FAULT)?;
                there = there - copy.there + copy.here;
            }
            let (from, to) = if direction == Direction::Push { (here, there) } else { (there, here) };
            fence(Ordering::AcqRel);
            // SAFETY: one side is the caller's slice. The other is in a ring or record that was mapped
            // when its queue was created, and that the provider keeps until the queue is destroyed, or
            // it is within a snapshot that `Snapshot::with` has borrowed, or this thread's stack.
            unsafe {
                match length {
                    // A record changes while we read it, so it must be one load.
                    4 if from % 4 == 0 => {
                        (to as *mut u32).write_unaligned((from as *const u32).read_volatile())
                    }
                    _ => std::ptr::copy(from as *const u8, to as *mut u8, length),
                }
            }
        }
        Ok(())
    }

    fn copy(&self, mut pieces: &[Piece], direction: Direction) -> Result<()> {
        while !pieces.is_empty() {
            let (count, expected) = match self.route {
                Route::File(_) => (1, pieces[0].length),
                Route::Process(_) => {
                    let mut total = 0;
                    let fitting = pieces.iter().take(PIECES_PER_CALL).take_while(|piece| {
                        let fits = total + piece.length <= BYTES_PER_CALL;
                        total += if fits { piece.length } else { 0 };
                        fits
                    });
                    (fitting.count(), total)
                }
            };
            let (batch, rest) = pieces.split_at(count);
            match usize::try_from(self.system_call(batch, direction)) {
                Ok(moved) => require(moved == expected, Errno::FAULT)?,
                Err(_) => {
                    let error = Errno::from_io_error(&std::io::Error::last_os_error());
                    return Err(error.filter(|&error| error != Errno::IO).unwrap_or(Errno::FAULT));
                }
            }
            pieces = rest;
        }
        Ok(())
    }

    fn system_call(&self, pieces: &[Piece], direction: Direction) -> isize {
        let vector = |side: fn(&Piece) -> u64| -> Few<_> {
            pieces
                .iter()
                .map(|piece| libc::iovec { iov_base: side(piece) as _, iov_len: piece.length })
                .collect()
        };
        // SAFETY: the kernel checks both sides. What it writes is either the caller's buffer, or memory
        // that its owner gave to the device by registering it or by naming it in a command.
        unsafe {
            match self.route {
                Route::Process(pid) => {
                    let (here, mut there) = (vector(|piece| piece.here), vector(|piece| piece.there));
                    // Linux pins the pages of each remote range apart. It still copies piece by piece, which on x86-64 is in order.
                    there.dedup_by(|next, range| {
                        let joins = cfg!(target_arch = "x86_64")
                            && range.iov_base.wrapping_byte_add(range.iov_len) == next.iov_base;
                        range.iov_len += if joins { next.iov_len } else { 0 };
                        joins
                    });
                    let call = match direction {
                        Direction::Push => libc::process_vm_writev,
                        Direction::Pull => libc::process_vm_readv,
                    };
                    call(pid, here.as_ptr(), here.len() as _, there.as_ptr(), there.len() as _, 0)
                }
                Route::File(file) => {
                    let Piece { here, there, length } = pieces[0];
                    match direction {
                        Direction::Push => libc::pwrite(file, here as _, length, there as _),
                        Direction::Pull => libc::pread(file, here as _, length, there as _),
                    }
                }
            }
        }
    }
}

/// A doorbell record, and a stretch of its ring that was read after it.
pub(crate) struct Snapshot {
    memory: Memory,
    parts: [(u64, Vec<u8>); 2],
}

impl Snapshot {
    pub fn take(memory: Memory, record: Span, ring: Span) -> Result<Self> {
        let mut parts = [record, ring].map(|span| (span.address, vec![0; span.length]));
        memory.read_in_order(&mut parts.each_mut().map(|(address, bytes)| (*address, &mut bytes[..])))?;
        Ok(Self { memory, parts })
    }

    /// Runs `reader` on the snapshot. Any other address gives EFAULT.
    pub fn with<T>(&self, reader: impl FnOnce(&Memory) -> T) -> T {
        let copies = self.parts.each_ref().map(|(there, bytes)| Piece {
            here: bytes.as_ptr() as u64,
            there: *there,
            length: bytes.len(),
        });
        reader(&Memory { copies: Some(copies), ..self.memory })
    }
}

/// Cuts two scatter lists into pieces that are contiguous on both sides, up to the shorter's end.
fn pair(source: &[Span], sink: &[Span], direction: Direction) -> Few<Piece> {
    let mut pieces = Few::new();
    let mut sinks = sink.iter().copied().filter(|span| span.length > 0);
    let mut to = Span { address: 0, length: 0 };
    for mut from in source.iter().copied() {
        while from.length > 0 {
            if to.length == 0 {
                let Some(next) = sinks.next() else { return pieces };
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
    pieces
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
