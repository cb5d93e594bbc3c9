//! A queue in kernel memory: a header with both indexes, then the entries. One entry always stays empty.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use ferroce_kernel_abi::rxe::{mminfo, rxe_queue_buf};
use ferroce_kernel_abi::uverbs::ib_uverbs_wc;

use crate::hw::{Access, DoorbellRecord, Ring};
use crate::uverbs::Kernel;
use crate::{Error, Result};

const PRODUCER: usize = offset_of!(rxe_queue_buf, producer_index);
const CONSUMER: usize = offset_of!(rxe_queue_buf, consumer_index);

/// Our end of a queue. Its entries are named by an index that is not wrapped yet.
#[derive(Clone)]
pub struct Fifo {
    pub ring: Ring,
    mask: u32,
    stride: u32,
    /// Our index and the kernel's.
    indexes: Option<[DoorbellRecord; 2]>,
}

impl Fifo {
    /// The receive queue of a QP that uses an SRQ.
    pub fn absent() -> Self {
        Self { ring: Ring::absent(), mask: 0, stride: 0, indexes: None }
    }

    /// A work queue, whose entries must hold `entry_bytes`.
    pub fn for_producer(kernel: &Kernel, place: mminfo, entry_bytes: usize) -> Result<Self> {
        Self::map(kernel, place, entry_bytes, (PRODUCER, CONSUMER))
    }

    /// A CQ.
    pub fn for_consumer(kernel: &Kernel, place: mminfo) -> Result<Self> {
        Self::map(kernel, place, size_of::<ib_uverbs_wc>(), (CONSUMER, PRODUCER))
    }

    fn map(
        kernel: &Kernel,
        place: mminfo,
        entry_bytes: usize,
        (ours, kernels): (usize, usize),
    ) -> Result<Self> {
        let mapping = kernel.map(place.offset, place.size as usize, Access::Write)?;
        let mask = mapping.read32(offset_of!(rxe_queue_buf, index_mask))?;
        let stride =
            1u32.checked_shl(mapping.read32(offset_of!(rxe_queue_buf, log2_elem_size))?).unwrap_or(0);
        if (stride as usize) < entry_bytes || !(mask as usize + 1).is_power_of_two() {
            return Err(Error::BAD_ANSWER);
        }
        let memory = mapping.writable()?;
        let ring = memory.ring(size_of::<rxe_queue_buf>(), (mask as usize + 1) * stride as usize)?;
        Ok(Self {
            ring,
            mask,
            stride,
            indexes: Some([memory.record(ours / 4)?, memory.record(kernels / 4)?]),
        })
    }

    pub fn capacity(&self) -> u32 {
        self.mask
    }

    pub fn stride(&self) -> u32 {
        self.stride
    }

    /// Where byte `at` of an entry is in the ring.
    #[inline(always)]
    pub fn offset(&self, index: u32, at: usize) -> u32 {
        index.wrapping_mul(self.stride) + at as u32
    }

    /// How far `index` is ahead of the kernel's, going round. For a consumer, zero means empty.
    #[inline(always)]
    pub fn lead(&self, index: u32) -> u32 {
        let kernels = self.indexes.as_ref().map_or(index, |[_, kernels]| kernels.load());
        // Pairs with the kernel's release of its index.
        fence(Acquire);
        index.wrapping_sub(kernels) & self.mask
    }

    /// The index that the kernel knows us to be at.
    #[inline(always)]
    pub fn published(&self) -> u32 {
        self.indexes.as_ref().map_or(0, |[ours, _]| ours.load())
    }

    /// Tells the kernel of our index.
    #[inline(always)]
    pub fn publish(&self, index: u32) {
        // Pairs with the kernel's acquire of our index.
        fence(Release);
        if let Some([ours, _]) = &self.indexes {
            ours.store(index & self.mask);
        }
    }
}
