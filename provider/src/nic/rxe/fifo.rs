//! A queue in kernel memory: a header with both indexes, then the entries. One entry always stays empty.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use ferroce_kernel_abi::rxe::{mminfo, rxe_queue_buf};
use ferroce_kernel_abi::uverbs::ib_uverbs_wc;

use crate::hw::{Access, Mapping, Record, Ring};
use crate::uverbs::Kernel;
use crate::{Error, Result};

const PRODUCER: usize = offset_of!(rxe_queue_buf, producer_index);
const CONSUMER: usize = offset_of!(rxe_queue_buf, consumer_index);

/// Our end of a queue.
pub struct Fifo {
    pub ring: Ring,
    /// Our index, which runs ahead of the published one.
    pub position: u32,
    mask: u32,
    stride: usize,
    shared: Option<Indexes>,
}

struct Indexes {
    ours: Record,
    kernels: Record,
    _mapping: Mapping,
}

impl Fifo {
    /// The receive queue of a QP that uses an SRQ.
    pub fn absent() -> Self {
        Self { ring: Ring::absent(), position: 0, mask: 0, stride: 0, shared: None }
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
        let stride = 1u32.checked_shl(mapping.read32(offset_of!(rxe_queue_buf, log2_elem_size))?).unwrap_or(0)
            as usize;
        if stride < entry_bytes || !(mask as usize + 1).is_power_of_two() {
            return Err(Error::BAD_ANSWER);
        }
        // SAFETY: these are kept together with their mapping.
        let (ring, ours, kernels) = unsafe {
            let ring = mapping.ring(size_of::<rxe_queue_buf>(), (mask as usize + 1) * stride)?;
            (ring, mapping.record(ours)?, mapping.record(kernels)?)
        };
        Ok(Self {
            ring,
            position: ours.load(0),
            mask,
            stride,
            shared: Some(Indexes { ours, kernels, _mapping: mapping }),
        })
    }

    pub fn capacity(&self) -> u32 {
        self.mask
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Where an entry is in the ring.
    #[inline(always)]
    pub fn offset(&self, position: u32) -> usize {
        position as usize * self.stride
    }

    /// How far `position` is ahead of the kernel's index, going round. For a consumer, zero means empty.
    #[inline(always)]
    pub fn lead(&self, position: u32) -> u32 {
        let kernels = self.shared.as_ref().map_or(position, |shared| shared.kernels.load(0));
        // Pairs with the kernel's release of its index.
        fence(Acquire);
        position.wrapping_sub(kernels) & self.mask
    }

    /// The index that the kernel knows us to be at.
    #[inline(always)]
    pub fn published(&self) -> u32 {
        self.shared.as_ref().map_or(0, |shared| shared.ours.load(0))
    }

    /// Tells the kernel of our position.
    #[inline(always)]
    pub fn publish(&self) {
        // Pairs with the kernel's acquire of our index.
        fence(Release);
        if let Some(shared) = &self.shared {
            shared.ours.store(0, self.position & self.mask);
        }
    }
}
