//! Buffers that hold rings and doorbell records, and where each goes back to.

use std::ffi::c_void;
use std::ptr::NonNull;

use ferroce_verbs_abi::ibv_pd;
use memmap2::MmapRaw;
use triomphe::Arc;

use super::pool::{BufferKind, Pages, SlabId};
use super::{PagePool, heap, page_size};
use crate::{Error, Result};

/// `IBV_ALLOCATOR_USE_DEFAULT`: the program leaves this buffer to us.
const USE_DEFAULT: usize = usize::MAX;
/// What a program's allocator is asked for, whatever the kind of record.
const RECORD_BYTES: usize = 8;

/// Takes the parent domain, the program's argument, the size, the alignment and the [`Purpose`].
type Alloc = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void;
/// Takes the parent domain, the program's argument, the buffer and the [`Purpose`].
type Free = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64);

/// The allocation callbacks of a parent domain.
#[derive(Clone, Copy)]
pub struct Allocator {
    domain: u64,
    argument: *mut c_void,
    alloc: Alloc,
    free: Free,
}

// SAFETY: verbs lets any thread call a parent domain's allocator.
unsafe impl Send for Allocator {}
// SAFETY: see `Send`.
unsafe impl Sync for Allocator {}

impl Allocator {
    /// # Safety
    /// The callbacks must behave as `ibv_alloc_parent_domain(3)` says, given `argument` and any domain.
    pub unsafe fn new(argument: *mut c_void, alloc: Alloc, free: Free) -> Self {
        Self { domain: 0, argument, alloc, free }
    }

    /// Names the parent domain that the callbacks are told of.
    pub(crate) fn for_domain(self, address: u64) -> Self {
        Self { domain: address, ..self }
    }
}

/// Tells an [`Allocator`] what a buffer is for: the driver's id, above 32 bits that the driver defines.
#[derive(Clone, Copy)]
pub struct Purpose(pub u64);

/// Where an object's buffers come from.
#[derive(Clone, Copy)]
pub struct DmaSource {
    /// The context's pages.
    pub pool: &'static PagePool,
    /// Asked first, if there is one.
    pub allocator: Option<&'static Allocator>,
}

/// Who writes a doorbell record, and how many bytes it takes in its page.
#[derive(Clone, Copy)]
pub enum RecordKind {
    /// The record of a QP or an SRQ.
    Posted(usize),
    /// The record of a CQ.
    Polled(usize),
}

/// Memory that lasts as long as any clone, ring or record of it. One of those must outlive the kernel object that the
/// memory was given to.
#[derive(Clone)]
pub struct DmaBuffer(Arc<Allocation>);

/// There is one for each ring and record, so it has only two words.
struct Allocation {
    start: NonNull<u8>,
    owner: Arc<BufferOwner>,
}

// SAFETY: the buffer is plain memory.
unsafe impl Send for Allocation {}
// SAFETY: see `Send`.
unsafe impl Sync for Allocation {}

/// Where a buffer goes back to, and its size. All buffers of a slab share one.
pub(super) enum BufferOwner {
    Slab(SlabId, usize),
    Program(&'static Allocator, Purpose, usize),
    Heap(usize),
    Mapping(MmapRaw),
}

impl DmaSource {
    /// Zeroed whole pages for `bytes` of rings.
    pub fn pages(self, bytes: usize, purpose: Purpose) -> Result<DmaBuffer> {
        let bytes = bytes.max(1).next_multiple_of(page_size());
        self.pool.note_ring(bytes);
        self.buffer(bytes, page_size(), BufferKind { bytes, is_polled: false }, purpose)
    }

    /// Zeroed memory for doorbell records.
    pub fn record(self, kind: RecordKind, purpose: Purpose) -> Result<DmaBuffer> {
        let (RecordKind::Posted(bytes) | RecordKind::Polled(bytes)) = kind;
        assert!(bytes.is_power_of_two() && bytes <= heap::CACHE_LINE);
        let kind = BufferKind { bytes, is_polled: matches!(kind, RecordKind::Polled(_)) };
        self.buffer(RECORD_BYTES, RECORD_BYTES, kind, purpose)
    }

    /// Whole pages for the program's own data. They are not written: registering them does that.
    pub fn data(self, bytes: usize, purpose: Purpose) -> Result<DataBuffer> {
        Ok(DataBuffer(match self.ask_allocator(bytes, page_size(), purpose)? {
            Some(buffer) => Data::Given(buffer),
            None => Data::Mapped(self.pool.map(bytes)?),
        }))
    }

    #[inline(never)]
    fn buffer(self, bytes: usize, alignment: usize, kind: BufferKind, purpose: Purpose) -> Result<DmaBuffer> {
        let Some(buffer) = self.ask_allocator(bytes, alignment, purpose)? else {
            let (start, owner) = self.pool.take(kind)?;
            return DmaBuffer::new(start, owner);
        };
        // SAFETY: the allocator returned `bytes` of memory.
        unsafe { buffer.0.start.write_bytes(0, bytes) };
        Ok(buffer)
    }

    /// Memory from the program's allocator, unless there is none or it leaves this buffer to us.
    fn ask_allocator(self, bytes: usize, alignment: usize, purpose: Purpose) -> Result<Option<DmaBuffer>> {
        let Some(allocator @ &Allocator { domain, argument, alloc, .. }) = self.allocator else {
            return Ok(None);
        };
        let owner = heap::shared(BufferOwner::Program(allocator, purpose, bytes))?;
        // SAFETY: the program gave us this callback for this use.
        let given = unsafe { alloc(domain as _, argument, bytes, alignment, purpose.0) };
        if given.addr() == USE_DEFAULT {
            return Ok(None);
        }
        let buffer = DmaBuffer::new(NonNull::new(given.cast()).ok_or(Error::NO_MEMORY)?, owner)?;
        if given.addr().is_multiple_of(alignment) { Ok(Some(buffer)) } else { Err(Error(libc::EINVAL)) }
    }
}

/// Memory that the provider hands to the program, and never touches.
pub struct DataBuffer(Data);

enum Data {
    Given(DmaBuffer),
    Mapped(Pages),
}

impl DataBuffer {
    /// Where it starts.
    pub fn address(&self) -> u64 {
        match &self.0 {
            Data::Given(buffer) => buffer.address(),
            Data::Mapped(pages) => pages.address(),
        }
    }
}

impl DmaBuffer {
    fn new(start: NonNull<u8>, owner: Arc<BufferOwner>) -> Result<Self> {
        heap::shared(Allocation { start, owner }).map(Self)
    }

    /// Zeroed memory that no device uses. Pages that are never touched cost nothing.
    pub fn on_heap(bytes: usize) -> Result<Self> {
        let owner = heap::shared(BufferOwner::Heap(bytes))?;
        // SAFETY: calloc has no preconditions.
        Self::new(NonNull::new(unsafe { libc::calloc(bytes, 1) }.cast()).ok_or(Error::NO_MEMORY)?, owner)
    }

    pub(super) fn of_mapping(mapping: MmapRaw) -> Result<Self> {
        let start = NonNull::new(mapping.as_mut_ptr()).ok_or(Error::NO_MEMORY)?;
        Self::new(start, heap::shared(BufferOwner::Mapping(mapping))?)
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.0.start.addr().get() as u64
    }

    /// The buffer's size.
    pub fn bytes(&self) -> usize {
        match &*self.0.owner {
            BufferOwner::Slab(_, bytes) | BufferOwner::Program(.., bytes) | BufferOwner::Heap(bytes) => {
                *bytes
            }
            BufferOwner::Mapping(mapping) => mapping.len(),
        }
    }

    /// Whether it is from the context's own pages. A program's allocator may give memory that is slow to read, such
    /// as a GPU's.
    pub fn is_pooled(&self) -> bool {
        matches!(*self.0.owner, BufferOwner::Slab(..))
    }

    /// Offsets and sizes may come from the kernel's answers, so they are checked like any input.
    pub(super) fn range(&self, offset: usize, bytes: usize, alignment: usize) -> Result<NonNull<u8>> {
        let fits = offset.checked_add(bytes).is_some_and(|end| end <= self.bytes());
        NonNull::new(self.0.start.as_ptr().wrapping_add(offset))
            .filter(|start| fits && start.addr().get().is_multiple_of(alignment))
            .ok_or(Error::BAD_ANSWER)
    }
}

impl Drop for Allocation {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the buffer came from this owner, and its last handle is gone.
        unsafe {
            match *self.owner {
                BufferOwner::Slab(slab, _) => slab.give_back(self.start),
                BufferOwner::Program(&Allocator { domain, argument, free, .. }, purpose, _) => {
                    free(domain as _, argument, self.start.as_ptr().cast(), purpose.0)
                }
                BufferOwner::Heap(_) => libc::free(self.start.as_ptr().cast()),
                BufferOwner::Mapping(_) => {}
            }
        }
    }
}
