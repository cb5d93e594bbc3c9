//! What the kernel maps for us from the device file: BAR pages, device memory and its own queues.

use std::os::fd::RawFd;
use std::ptr::NonNull;

use memmap2::MmapOptions;
use volatile_register::{RO, WO};
use zerocopy::FromBytes;

use super::{DmaBuffer, Segment};
use crate::{Error, Result};

/// What a mapping may be used for. The kernel refuses a writable mapping of a clock.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Loads only.
    Read,
    /// Loads and stores.
    Write,
}

/// A mapping of the device file. It lasts as long as any clone, register or ring of it.
#[derive(Clone)]
pub struct Mapping {
    memory: DmaBuffer,
    access: Access,
}

/// A doorbell register, which takes a `u32` or a `u64`.
#[derive(Clone)]
pub struct Register<T: Copy> {
    address: NonNull<WO<T>>,
    _mapping: DmaBuffer,
}

/// A write-combined register that takes WQEs: BlueFlame, or the direct WQE window of hip09.
#[repr(C)]
pub struct BlockRegister {
    base: NonNull<u8>,
    /// Wraps an offset, and rounds it down to a block.
    mask: u32,
    _mapping: DmaBuffer,
}

// SAFETY: a register is the device's, not a thread's.
unsafe impl<T: Copy> Send for Register<T> {}
// SAFETY: see `Send`.
unsafe impl<T: Copy> Sync for Register<T> {}
// SAFETY: a register is the device's, not a thread's. Two writers at once garble a WQE, but no memory.
unsafe impl Send for BlockRegister {}
// SAFETY: see `Send`.
unsafe impl Sync for BlockRegister {}

impl Mapping {
    /// Maps `bytes` at an `offset` that the kernel driver gives meaning to.
    pub fn new(file: RawFd, offset: u64, bytes: usize, access: Access) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(bytes);
        let mapping = match access {
            Access::Read => options.map_raw_read_only(file)?,
            Access::Write => options.map_raw(file)?,
        };
        Ok(Self { memory: DmaBuffer::of_mapping(mapping)?, access })
    }

    /// The memory of a writable mapping, to find the kernel's queues in.
    pub fn writable(&self) -> Result<&DmaBuffer> {
        (self.access == Access::Write).then_some(&self.memory).ok_or(Error(libc::EACCES))
    }

    /// The doorbell register at `offset`.
    pub fn register<T: Copy + Into<u64>>(&self, offset: usize) -> Result<Register<T>> {
        let address = self.writable()?.range(offset, size_of::<T>(), align_of::<T>())?.cast();
        Ok(Register { address, _mapping: self.memory.clone() })
    }

    /// The register of `bytes` at `offset`. `bytes` is a power of two, and at least a block.
    pub fn block_register(&self, offset: usize, bytes: u32) -> Result<BlockRegister> {
        let mask = bytes.checked_sub(64).filter(|_| bytes.is_power_of_two()).ok_or(Error::BAD_ANSWER)?;
        let base = self.writable()?.range(offset, bytes as usize, 64)?;
        Ok(BlockRegister { base, mask, _mapping: self.memory.clone() })
    }

    /// Loads the 32-bit word at `offset`.
    pub fn read32(&self, offset: usize) -> Result<u32> {
        // SAFETY: the word is inside the mapping, and aligned.
        self.memory.range(offset, 4, 4).map(|word| unsafe { word.cast::<RO<u32>>().as_ref() }.read())
    }

    /// A copy of the structure that the mapping starts with.
    #[inline(always)]
    pub fn read<T: FromBytes>(&self) -> Result<T> {
        // SAFETY: the structure is inside the mapping and aligned, and any bytes make a `T`.
        self.memory
            .range(0, size_of::<T>(), align_of::<T>())
            .map(|start| unsafe { start.cast().read_volatile() })
    }

    /// Stores the 32-bit word at `offset`.
    pub fn write32(&self, offset: usize, value: u32) -> Result<()> {
        let word = self.writable()?.range(offset, 4, 4)?;
        // SAFETY: the word is inside a writable mapping, and aligned.
        unsafe { word.cast::<WO<u32>>().as_ref().write(value) };
        Ok(())
    }
}

impl<T: Copy> Register<T> {
    /// One store, which no other thread's doorbell can split. The value is in the device's byte order.
    #[inline(always)]
    pub fn write(&self, value: T) {
        // SAFETY: the register is inside the mapping, which `self` keeps.
        unsafe { self.address.as_ref().write(value) }
    }
}

impl BlockRegister {
    #[inline(always)]
    fn block(&self, offset: u32) -> NonNull<u8> {
        // SAFETY: the mask keeps the block inside the register.
        unsafe { self.base.add((offset & self.mask) as usize) }
    }

    /// Stores the first eight bytes of the block at `offset`, which rings the doorbell.
    #[inline(always)]
    pub fn write64(&self, offset: u32, value: u64) {
        // SAFETY: the block is inside the mapping, which `self` keeps.
        unsafe { self.block(offset).cast::<WO<u64>>().as_ref().write(value) }
    }

    /// Stores the block at `offset` in ascending order, so that the CPU combines it into one PCIe write.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn write_block(&self, offset: u32, segments: [Segment; 4]) {
        let block = self.block(offset).cast::<WO<Segment>>();
        for (index, segment) in segments.into_iter().enumerate() {
            // SAFETY: the block is inside the mapping, which `self` keeps.
            unsafe { block.add(index).as_ref().write(segment) }
        }
    }

    /// Stores the block at `offset` with a single instruction: Arm cores combine little else reliably.
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    pub fn write_block(&self, offset: u32, segments: [Segment; 4]) {
        use std::arch::aarch64::{vreinterpretq_u64_u32, vzip1q_u64, vzip2q_u64};
        // SAFETY: the block is inside the mapping, which `self` keeps.
        unsafe {
            // The instruction takes its words from each register in turn.
            let [a, b, c, d] = segments.map(|segment| vreinterpretq_u64_u32(segment.0));
            std::arch::asm!(
                "st4 {{v0.2d-v3.2d}}, [{}]",
                in(reg) self.block(offset).as_ptr(),
                in("v0") vzip1q_u64(a, c), in("v1") vzip2q_u64(a, c), in("v2") vzip1q_u64(b, d), in("v3") vzip2q_u64(b, d),
                options(nostack, preserves_flags),
            );
        }
    }
}
