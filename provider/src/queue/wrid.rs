//! What a poster leaves for the poller: each request's `wr_id`. The two hold different locks, and the device orders
//! them: it completes no request before that is published.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::WqHead;
use crate::Result;
use crate::hw::heap::CACHE_LINE;
use crate::hw::{DmaBuffer, SharedArray};

/// An entry for each slot of a ring, by the index that a CQE names.
pub type WridTable<E = Wrid> = SharedArray<E>;

/// What a [`WridTable`] has for a request.
pub trait WridEntry: FromBytes + Sized + Send + Sync + 'static {
    fn wr_id(&self) -> u64;

    /// The entry that a send CQE's `wqe_index` names, and the tail behind its request. None unless that is in flight.
    fn find<'a>(queue: &'a WqTail<Self>, head: &WqHead, wqe_index: u32) -> Option<(&'a Self, u32)>;

    /// Makes sure that no CQE can name a request from before a reset.
    fn reset(_: &WridTable<Self>) {}
}

/// The entry of a queue that has one slot for each request.
#[derive(FromBytes)]
pub struct Wrid(AtomicU64);

impl Wrid {
    #[inline(always)]
    pub fn set(&self, wr_id: u64) {
        self.0.store(wr_id, Relaxed);
    }
}

impl WridEntry for Wrid {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    fn find<'a>(queue: &'a WqTail, head: &WqHead, wqe_index: u32) -> Option<(&'a Self, u32)> {
        let tail = queue.get();
        queue.in_flight(head, tail, wqe_index.wrapping_sub(tail) & queue.index_mask)
    }
}

/// The poller's end of a work queue.
#[repr(C)]
pub struct WqTail<E = Wrid> {
    pub wrids: WridTable<E>,
    /// The consumer index: how many requests have left the queue since its last reset.
    index: AtomicU32,
    /// The head, when the poller last looked. It shares a cache line with the poster's lock, so looking is dear.
    known_head: AtomicU32,
    /// The bits of a CQE's index that name a slot.
    index_mask: u32,
}

/// The tails of a QP whose rings have these many slots. `spare` is the buffer of those rings and how much of it they
/// use. The `wr_id`s go into what is left of its last page if they fit, and else on the heap.
pub fn new_tails<E: WridEntry>(
    sq_slots: u32,
    rq_slots: u32,
    spare: Option<(&DmaBuffer, usize)>,
) -> Result<(WqTail<E>, WqTail)> {
    let rq_bytes = WridTable::<Wrid>::bytes(rq_slots);
    let bytes = rq_bytes + WridTable::<E>::bytes(sq_slots);
    let (buffer, offset) =
        match spare.filter(|(rings, used)| rings.is_pooled() && used + bytes <= rings.bytes()) {
            Some((rings, used)) => {
                // At one place in the page, the tables of all QPs would compete for a few sets of the cache.
                let choices = (rings.bytes() - used - bytes) / CACHE_LINE + 1;
                let random = (rings.address().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
                (rings.clone(), rings.bytes() - bytes - random % choices * CACHE_LINE)
            }
            None => (DmaBuffer::on_heap(bytes)?, 0),
        };
    Ok((WqTail::new(&buffer, offset + rq_bytes, sq_slots)?, WqTail::new(&buffer, offset, rq_slots)?))
}

impl<E: WridEntry> WqTail<E> {
    fn new(buffer: &DmaBuffer, offset: usize, slots: u32) -> Result<Self> {
        let (wrids, index_mask) = (WridTable::new(buffer, offset, slots)?, slots.saturating_sub(1));
        Ok(Self { wrids, index: 0.into(), known_head: 0.into(), index_mask })
    }

    /// Takes each CQE to be for the oldest request, whatever its index says.
    pub fn ignore_cqe_index(&mut self) {
        self.index_mask = 0;
    }

    #[inline(always)]
    pub fn get(&self) -> u32 {
        // Acquire: the poller has finished reading the entries and WQEs that the poster may now reuse.
        self.index.load(Acquire)
    }

    /// Gives the slots before `index` back to the poster. Call it under the CQ's lock, last.
    #[inline(always)]
    pub fn set(&self, index: u32) {
        self.index.store(index, Release);
    }

    /// Whether the request that is `ahead` of the `tail` has been handed to the NIC.
    #[inline(always)]
    pub fn is_published(&self, head: &WqHead, tail: u32, ahead: u32) -> bool {
        if ahead >= self.known_head.load(Relaxed).wrapping_sub(tail) {
            std::hint::cold_path();
            let head = head.get();
            if ahead >= head.wrapping_sub(tail) {
                return false;
            }
            self.known_head.store(head, Relaxed);
        }
        true
    }

    /// Call it with the poster's lock, once the queue's CQEs are gone.
    pub fn reset(&self) {
        E::reset(&self.wrids);
        self.known_head.store(0, Relaxed);
        self.set(0);
    }
}

impl WqTail {
    /// The oldest receive and the tail behind it. None unless there is one, and any `wqe_index` of the CQE names it.
    #[inline(always)]
    pub fn oldest(&self, head: &WqHead, wqe_index: Option<u32>) -> Option<(&Wrid, u32)> {
        let tail = self.get();
        wqe_index.is_none_or(|index| (index ^ tail) & self.index_mask == 0).then_some(())?;
        self.in_flight(head, tail, 0)
    }

    /// The request that is `ahead` of the `tail`, if it has been published.
    #[inline(always)]
    fn in_flight(&self, head: &WqHead, tail: u32, ahead: u32) -> Option<(&Wrid, u32)> {
        self.is_published(head, tail, ahead).then_some(())?;
        let index = tail.wrapping_add(ahead);
        Some((self.wrids.at(index), index.wrapping_add(1)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::hw::{DmaSource, Purpose, page_size};

    #[test]
    fn a_cqe_may_name_only_a_request_in_flight() {
        let ((tail, _), head) = (new_tails::<Wrid>(4, 0, None).unwrap(), WqHead::default());
        let found = || [0, 1, 2, 3].map(|index| Wrid::find(&tail, &head, index).map(|(_, tail)| tail));
        assert_eq!(found(), [None; 4]);
        head.set(3);
        assert_eq!(found(), [Some(1), Some(2), Some(3), None]);
        tail.set(3);
        head.set(5);
        assert_eq!(found(), [Some(5), None, None, Some(4)]);
    }

    #[test]
    fn tables_are_staggered_behind_the_rings_and_never_reach_into_them() {
        let (source, used) = (DmaSource::for_tests(), page_size() / 2 - 16);
        let buffers: Vec<_> = (0..64).map(|_| source.pages(used, Purpose(0)).unwrap()).collect();
        let mut starts = HashSet::new();
        for rings in &buffers {
            let (sq, rq) = new_tails::<Wrid>(128, 64, Some((rings, used))).unwrap();
            let [sq, rq] =
                [sq, rq].map(|tail| std::ptr::from_ref(tail.wrids.at(0)).addr() - rings.address() as usize);
            assert!(used <= rq && rq + 512 <= sq && sq + 1024 <= page_size());
            starts.insert(rq);
        }
        assert!(starts.len() > 4);
    }
}
