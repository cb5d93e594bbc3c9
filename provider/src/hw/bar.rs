//! What the kernel maps for us from the device file: BAR pages, device memory and its own queues.

use std::os::fd::RawFd;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use volatile_register::{RO, WO};

use super::{Record, Ring, Segment};
use crate::{Error, Result};

/// What a mapping may be used for. The kernel refuses a writable mapping of a clock.
#[derive(Clone, Copy)]
pub enum Access {
    /// Loads only.
    Read,
    /// Loads and stores.
    Write,
}

/// A mapping of the device file.
pub struct Mapping(MmapRaw);

/// A place in a BAR page.
#[derive(Clone, Copy)]
pub struct Register(NonNull<u8>);

// SAFETY: a register is the device's, not a thread's. Those that need one writer at a time have a lock.
unsafe impl Send for Register {}
// SAFETY: as above.
unsafe impl Sync for Register {}

impl Mapping {
    /// Maps `bytes` at an `offset` that the kernel driver gives meaning to.
    pub fn new(file: RawFd, offset: u64, bytes: usize, access: Access) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(bytes);
        Ok(Self(match access {
            Access::Read => options.map_raw_read_only(file)?,
            Access::Write => options.map_raw(file)?,
        }))
    }

    /// The mapping's size.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Offsets and sizes come from the kernel's answers, so they are checked like any input.
    fn range(&self, offset: usize, bytes: usize, alignment: usize) -> Result<NonNull<u8>> {
        let fits = offset.checked_add(bytes).is_some_and(|end| end <= self.0.len());
        NonNull::new(self.0.as_mut_ptr().wrapping_add(offset))
            .filter(|_| fits && offset.is_multiple_of(alignment))
            .ok_or(Error::BAD_ANSWER)
    }

    /// The register of `bytes` at `offset`.
    ///
    /// # Safety
    /// It may be used only while `self` lives, and only within those bytes.
    pub unsafe fn register(&self, offset: usize, bytes: usize) -> Result<Register> {
        self.range(offset, bytes, 4).map(Register)
    }

    /// A queue that the kernel keeps at `offset`.
    ///
    /// # Safety
    /// It may be used only while `self` lives.
    pub unsafe fn ring(&self, offset: usize, bytes: usize) -> Result<Ring> {
        // SAFETY: the range is inside the mapping, which the caller keeps.
        self.range(offset, bytes, 16).map(|base| unsafe { Ring::new(base, bytes) })
    }

    /// A counter that the kernel keeps at `offset`.
    ///
    /// # Safety
    /// It may be used only while `self` lives.
    pub unsafe fn record(&self, offset: usize) -> Result<Record> {
        // SAFETY: the range is inside the mapping, which the caller keeps.
        self.range(offset, 8, 4).map(|address| unsafe { Record::new(address) })
    }

    /// Loads the 32-bit word at `offset`.
    pub fn read32(&self, offset: usize) -> Result<u32> {
        // SAFETY: the word is inside the mapping, and aligned.
        self.range(offset, 4, 4).map(|word| unsafe { word.cast::<RO<u32>>().as_ref() }.read())
    }

    /// Stores the 32-bit word at `offset` of a writable mapping.
    pub fn write32(&self, offset: usize, value: u32) -> Result<()> {
        self.range(offset, 4, 4).map(|word| Register(word).write32(value))
    }
}

impl Register {
    /// The place `offset` bytes further on.
    ///
    /// # Safety
    /// What is written there must lie within the bytes that this register was made with.
    #[inline(always)]
    pub unsafe fn at(self, offset: usize) -> Self {
        // SAFETY: the caller stays inside the mapping.
        Self(unsafe { self.0.add(offset) })
    }

    /// The other half of a register that is aligned to its two halves.
    ///
    /// # Safety
    /// It must be such a register.
    #[inline(always)]
    pub unsafe fn twin(self, half: usize) -> Self {
        // SAFETY: the other half is in the same mapping.
        Self(unsafe { NonNull::new_unchecked(self.0.as_ptr().map_addr(|address| address ^ half)) })
    }

    /// One 32-bit store of a value in the device's byte order.
    #[inline(always)]
    pub fn write32(self, value: u32) {
        // SAFETY: whoever made the register keeps it mapped.
        unsafe { self.0.cast::<WO<u32>>().as_ref().write(value) }
    }

    /// One 64-bit store, which no other thread's doorbell can split.
    #[inline(always)]
    pub fn write64(self, value: u64) {
        // SAFETY: whoever made the register keeps it mapped.
        unsafe { self.0.cast::<WO<u64>>().as_ref().write(value) }
    }

    /// Stores 64 bytes in ascending order, so that the CPU combines them into one PCIe write.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn write_block(self, segments: [Segment; 4]) {
        for (index, segment) in segments.into_iter().enumerate() {
            // SAFETY: a register that takes blocks is at least a block long, and aligned to one.
            unsafe { self.0.cast::<WO<Segment>>().add(index).as_ref().write(segment) }
        }
    }

    /// Stores 64 bytes with a single instruction: Arm cores combine little else reliably.
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    pub fn write_block(self, segments: [Segment; 4]) {
        use std::arch::aarch64::{vreinterpretq_u64_u32, vzip1q_u64, vzip2q_u64};
        // SAFETY: the register is 64 mapped bytes.
        unsafe {
            // The instruction takes its words from each register in turn.
            let [a, b, c, d] = segments.map(|segment| vreinterpretq_u64_u32(segment.0));
            std::arch::asm!(
                "st4 {{v0.2d-v3.2d}}, [{}]",
                in(reg) self.0.as_ptr(),
                in("v0") vzip1q_u64(a, c), in("v1") vzip2q_u64(a, c), in("v2") vzip1q_u64(b, d), in("v3") vzip2q_u64(b, d),
                options(nostack, preserves_flags),
            );
        }
    }
}
