//! Buffers that the kernel pins for the device: from the context's pages, or from the program's allocator.

use std::ffi::c_void;
use std::ptr::NonNull;

use ferroce_verbs_abi::ibv_pd;

use super::pool::{Pages, Shape, SlabName};
use super::{PagePool, Record, Ring, page_size};
use crate::heap::{self, Spare};
use crate::{Error, Result};

/// `IBV_ALLOCATOR_USE_DEFAULT`: the program leaves this buffer to us.
const USE_DEFAULT: usize = usize::MAX;
/// What a program's allocator is asked for, whatever the kind of record.
const RECORD_BYTES: usize = 8;

/// The allocation callbacks of a parent domain.
pub struct Allocator {
    /// The parent domain, as the callbacks know it.
    pub domain: *mut ibv_pd,
    /// The program's own argument.
    pub argument: *mut c_void,
    /// Takes the size, the alignment and the [`Purpose`].
    pub alloc: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    /// Takes the buffer and the [`Purpose`].
    pub free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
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
    /// That of a QP or an SRQ.
    Posted(usize),
    /// That of a CQ.
    Polled(usize),
}

/// Zeroed memory for a device to use. It must outlive the kernel object that it was given to.
pub struct DmaBuffer {
    start: NonNull<u8>,
    lender: NonNull<Lender>,
}

/// The size of a buffer, and where it goes back to. All buffers of a slab share one, and any other owns its own.
#[derive(Clone, Copy)]
pub(super) struct Lender {
    bytes: usize,
    owner: Owner,
}

#[derive(Clone, Copy)]
enum Owner {
    Pool(SlabName),
    Program(&'static Allocator, Purpose),
}

impl Lender {
    pub(super) fn pool(slab: SlabName, bytes: usize) -> Self {
        Self { bytes, owner: Owner::Pool(slab) }
    }
}

// SAFETY: it does not change, and verbs lets any thread call a parent domain's allocator.
unsafe impl Send for Lender {}
// SAFETY: the buffer is plain memory, and its lender may be sent.
unsafe impl Send for DmaBuffer {}
// SAFETY: as above.
unsafe impl Sync for DmaBuffer {}

impl DmaSource {
    /// Whole pages for `bytes` of rings.
    pub fn pages(self, bytes: usize, purpose: Purpose) -> Result<DmaBuffer> {
        let bytes = bytes.max(1).next_multiple_of(page_size());
        self.pool.note_ring(bytes);
        self.buffer(bytes, page_size(), Shape { bytes, is_polled: false }, purpose)
    }

    /// A doorbell record.
    pub fn record(self, kind: RecordKind, purpose: Purpose) -> Result<DmaBuffer> {
        let (RecordKind::Posted(bytes) | RecordKind::Polled(bytes)) = kind;
        let shape = Shape { bytes, is_polled: matches!(kind, RecordKind::Polled(_)) };
        self.buffer(RECORD_BYTES, RECORD_BYTES, shape, purpose)
    }

    /// Whole pages for the program's own data. They are not written: registering them does that.
    pub fn data(self, bytes: usize, purpose: Purpose) -> Result<DataBuffer> {
        Ok(DataBuffer(match self.ask_allocator(bytes, page_size(), purpose)? {
            Some(buffer) => Data::Given(buffer),
            None => Data::Mapped(self.pool.map(bytes)?),
        }))
    }

    #[inline(never)]
    fn buffer(self, bytes: usize, alignment: usize, shape: Shape, purpose: Purpose) -> Result<DmaBuffer> {
        let Some(buffer) = self.ask_allocator(bytes, alignment, purpose)? else {
            return self.pool.take(shape).map(|(start, lender)| DmaBuffer { start, lender });
        };
        // SAFETY: the allocator returned `bytes` of memory.
        unsafe { buffer.start.write_bytes(0, bytes) };
        Ok(buffer)
    }

    /// Memory from the program's allocator, unless there is none or it leaves this buffer to us.
    fn ask_allocator(self, bytes: usize, alignment: usize, purpose: Purpose) -> Result<Option<DmaBuffer>> {
        let Some(allocator) = self.allocator else { return Ok(None) };
        let lender = heap::boxed(Lender { bytes, owner: Owner::Program(allocator, purpose) })?;
        // SAFETY: the program gave us this callback for this use.
        let given =
            unsafe { (allocator.alloc)(allocator.domain, allocator.argument, bytes, alignment, purpose.0) };
        if given.addr() == USE_DEFAULT {
            return Ok(None);
        }
        let start = NonNull::new(given.cast::<u8>()).ok_or(Error::NO_MEMORY)?;
        let buffer = DmaBuffer { start, lender: Box::leak(lender).into() };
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
    fn lender(&self) -> Lender {
        // SAFETY: it lives as long as any of its buffers.
        unsafe { self.lender.read() }
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    /// The ring of `bytes` at `offset`.
    ///
    /// # Safety
    /// It may be used only while `self` lives.
    pub unsafe fn ring(&self, offset: usize, bytes: usize) -> Ring {
        assert!(offset + bytes <= self.lender().bytes && offset.is_multiple_of(16));
        // SAFETY: the range is inside the buffer, which the caller keeps.
        unsafe { Ring::new(self.start.add(offset), bytes) }
    }

    /// What is left of the last page behind `used` bytes of rings. A program's allocator may hand out memory that
    /// is slow to read, such as a GPU's, so that has none.
    ///
    /// # Safety
    /// It may be taken once, and used only while `self` lives.
    pub unsafe fn spare(&self, used: usize) -> Spare {
        match self.lender() {
            // SAFETY: these are zeroed bytes of the buffer, and the device keeps to its rings.
            Lender { bytes, owner: Owner::Pool(_) } => unsafe {
                Spare::before(self.start.add(bytes).as_ptr(), bytes.saturating_sub(used))
            },
            _ => Spare::default(),
        }
    }

    /// The buffer as a doorbell record.
    ///
    /// # Safety
    /// It may be used only while `self` lives, and only for the words that its [`RecordKind`] has room for.
    #[inline(always)]
    pub unsafe fn as_record(&self) -> Record {
        // SAFETY: the caller keeps the buffer, and stays inside it.
        unsafe { Record::new(self.start) }
    }
}

impl Drop for DmaBuffer {
    #[inline(never)]
    fn drop(&mut self) {
        match self.lender().owner {
            Owner::Pool(slab) => slab.give_back(self.start),
            // SAFETY: the buffer came from this allocator, for this purpose, and `ask_allocator` leaked its lender.
            Owner::Program(allocator, purpose) => unsafe {
                (allocator.free)(allocator.domain, allocator.argument, self.start.as_ptr().cast(), purpose.0);
                drop(Box::from_raw(self.lender.as_ptr()));
            },
        }
    }
}
