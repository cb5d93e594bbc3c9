//! How the card reads and writes memory.

use zerocopy::{FromBytes, IntoBytes};

use super::Cqe;
use crate::Result;
use crate::fabric::{Extent, ProcessId};

/// A run of bytes in some address space.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Span {
    pub address: u64,
    pub length: usize,
}

impl Span {
    /// The address of the null memory region, which reads as zeros and discards what is written.
    pub const NOWHERE: u64 = u64::MAX;

    /// Its addresses.
    pub fn range(&self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.length as u64)
    }

    /// The card's own bytes, to be read.
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, length: bytes.len() }
    }

    /// The card's own bytes, to be written.
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, length: bytes.len() }
    }
}

impl Extent {
    /// The shortest that covers these spans of a process's memory.
    #[inline(always)]
    pub fn covering(process: ProcessId, spans: &[Span]) -> Self {
        let (mut start, mut end) = (u64::MAX, 0);
        for span in spans.iter().filter(|span| span.address != Span::NOWHERE) {
            (start, end) = (start.min(span.address), end.max(span.range().end));
        }
        Self { process, start, end }
    }
}

/// Reads the rings and doorbell records of one address space. The codecs need no more than this.
pub trait DmaRead {
    /// Fills `bytes` from `address`.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Reads each part after the one before it.
    fn read_in_order(&self, parts: &mut [(u64, &mut [u8])]) -> Result<()> {
        parts.iter_mut().try_for_each(|(address, bytes)| self.read(*address, bytes))
    }
}

impl dyn DmaRead + '_ {
    /// Reads one value.
    #[inline(always)]
    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }
}

/// One address space. A span of "this side" is in the address space that runs the card.
///
/// Whatever is written must be the card's own buffer, or memory that its owner has given to the card for writing: a
/// CQ's ring, a consumed receive WQE, or a range that a key with that right covers.
pub trait Dma: DmaRead + Copy {
    /// Writes each part of a ring after the one before it.
    ///
    /// # Safety
    /// The card must have the right to write each part.
    unsafe fn write_in_order(&self, parts: &[(u64, &[u8])]) -> Result<()>;

    /// Copies a message from `source`, on this side, to `sink`. Its last aligned word lands last, since programs poll
    /// that word or its last byte. Memory that is gone gives EFAULT.
    ///
    /// # Safety
    /// The card must have the right to write `sink`.
    unsafe fn push(&self, source: &[Span], sink: &[Span]) -> Result<()>;

    /// Copies a message from `source` to `sink`, on this side. What comes from its last cache line lands last. Memory
    /// that is gone gives EFAULT.
    ///
    /// # Safety
    /// The card must have the right to write `sink`.
    unsafe fn pull(&self, source: &[Span], sink: &[Span]) -> Result<()>;

    /// Whether a span of this side can be read, or written. It tells which side made a copy fail.
    fn is_accessible(&self, span: Span, writing: bool) -> bool;
}

impl Cqe {
    /// Writes an entry of `size` bytes, its owner byte last.
    ///
    /// # Safety
    /// `address` must be an entry of a CQ of that size, in `memory`.
    #[inline]
    pub unsafe fn write(&self, memory: &impl Dma, address: u64, size: usize) -> Result<()> {
        // SAFETY: the parts are within the entry.
        unsafe { memory.write_in_order(&self.parts(address, size)) }
    }

    /// Writes an entry of `size` bytes, and calls `pause` before it writes the owner byte.
    ///
    /// # Safety
    /// `address` must be an entry of a CQ of that size, in `memory`.
    #[cold]
    pub unsafe fn write_slowly(
        &self,
        memory: &impl Dma,
        address: u64,
        size: usize,
        pause: impl FnOnce(),
    ) -> Result<()> {
        let [body @ .., owner] = self.parts(address, size);
        // SAFETY: the parts are within the entry.
        unsafe {
            memory.write_in_order(&body)?;
            pause();
            memory.write_in_order(&[owner])
        }
    }

    /// The bytes before the owner byte, those after it, and that byte, each with its address.
    #[inline(always)]
    fn parts(&self, address: u64, size: usize) -> [(u64, &[u8]); 3] {
        let owner = usize::from(self.owner);
        let part = |range: std::ops::Range<usize>| (address + range.start as u64, &self.bytes[range]);
        [part(self.first.into()..owner), part(owner + 1..size), part(owner..owner + 1)]
    }
}
