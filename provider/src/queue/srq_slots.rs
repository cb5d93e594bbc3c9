//! The slots of an SRQ, which completes its requests in any order and on any CQ.
//!
//! The poster takes the first free slot above the one that it took last. A NIC fetches neighbours together, so such
//! runs are up to 3.6 times as quick as a scrambled order (rdma-core commit 4827e3388).
//!
//! Each slot has a bit that the poster flips when it takes the slot, and one that a poller flips when it frees it. The
//! slot is free while they differ, so the poster needs no atomic instruction, and a poller no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use zerocopy::FromBytes;

use crate::Result;
use crate::hw::SharedArray;

const WORD: u32 = u64::BITS;

#[derive(FromBytes)]
struct Entry {
    wr_id: AtomicU64,
    is_posted: AtomicU64,
}

/// What the poster and the pollers share.
#[derive(Clone)]
pub struct SrqWrids {
    entries: SharedArray<Entry>,
    /// The pollers' bits.
    freed: SharedArray<AtomicU64>,
    /// A bit for each word of those. It is set if the word has a free slot, and cleared when a search finds none.
    summary: SharedArray<AtomicU64>,
    slots: u32,
}

impl SrqWrids {
    /// The `wr_id` of the request in the slot that a CQE names, if there is one.
    #[inline(always)]
    pub fn find(&self, slot: u32) -> Option<u64> {
        let entry = self.entries.at(slot);
        (slot < self.slots && entry.is_posted.load(Relaxed) != 0).then(|| entry.wr_id.load(Relaxed))
    }

    /// Forgets the request in a slot, and leaves the slot out of use.
    #[inline(always)]
    pub fn forget(&self, slot: u32) {
        self.entries.at(slot).is_posted.store(0, Relaxed);
    }

    /// Gives a slot back to the poster. Call it last.
    #[inline(always)]
    pub fn free(&self, slot: u32) {
        self.forget(slot);
        // SeqCst, with `search`: either that sees this slot, or this sees that the summary has been cleared.
        self.freed.at(slot / WORD).fetch_xor(1 << (slot % WORD), SeqCst);
        let (summary, bit) = self.summary_of(slot / WORD);
        if summary.load(SeqCst) & bit == 0 {
            summary.fetch_or(bit, SeqCst);
        }
    }

    #[inline(always)]
    fn summary_of(&self, word: u32) -> (&AtomicU64, u64) {
        (self.summary.at(word / WORD), 1 << (word % WORD))
    }

    /// The first word after `word` that the summary marks, going round.
    #[inline(always)]
    fn next_marked(&self, word: u32) -> Option<u32> {
        let last = (self.slots - 1) / WORD / WORD;
        let mut index = ((word + 1) / WORD) & last;
        let mut marks = self.summary.at(index).load(Relaxed) & u64::MAX << ((word + 1) % WORD);
        // An SRQ has at most 2¹⁶ slots, and so the summary 16 words.
        let mut words_left = last + 1;
        while marks == 0 {
            (words_left, index) = (words_left.checked_sub(1)?, (index + 1) & last);
            marks = self.summary.at(index).load(Relaxed);
        }
        Some(index * WORD + marks.trailing_zeros())
    }
}

/// The poster's side.
pub struct SrqSlots {
    pub wrids: SrqWrids,
    /// The poster's bits.
    taken: SharedArray<AtomicU64>,
    /// The slot above the one that was taken last.
    next: u32,
}

/// The free slots of one word that are still ahead. It lasts for one list of requests, in registers.
#[derive(Clone, Copy, Default)]
pub struct SlotCursor {
    word: u32,
    free: u64,
    /// What `free` was before the slots that are not committed yet were taken.
    before: u64,
}

impl SlotCursor {
    #[inline(always)]
    fn new(word: u32, free: u64) -> Self {
        Self { word, free, before: free }
    }
}

impl SrqSlots {
    /// For a ring of `slots`, a power of two, of which the first `usable` are free.
    pub fn new(slots: u32, usable: u32) -> Result<Self> {
        let words = slots.div_ceil(WORD);
        let wrids = SrqWrids {
            entries: SharedArray::on_heap(slots)?,
            freed: SharedArray::on_heap(words)?,
            summary: SharedArray::on_heap(words.div_ceil(WORD))?,
            slots,
        };
        let taken = SharedArray::<AtomicU64>::on_heap(words)?;
        for word in 0..usable.div_ceil(WORD) {
            taken.at(word).store(u64::MAX >> WORD.saturating_sub(usable - word * WORD), Relaxed);
            let (summary, bit) = wrids.summary_of(word);
            summary.fetch_or(bit, Relaxed);
        }
        Ok(Self { wrids, taken, next: 0 })
    }

    #[inline(always)]
    fn free_in(&self, word: u32) -> u64 {
        self.taken.at(word).load(Relaxed) ^ self.wrids.freed.at(word).load(SeqCst)
    }

    /// Starts a list of requests.
    #[inline(always)]
    pub fn cursor(&self) -> SlotCursor {
        let next = self.next & (self.wrids.slots - 1);
        SlotCursor::new(next / WORD, self.free_in(next / WORD) & u64::MAX << (next % WORD))
    }

    /// Takes the next free slot. [`Self::commit`] must follow before the NIC can complete it.
    #[inline(always)]
    pub fn take(&mut self, cursor: &mut SlotCursor) -> Option<u32> {
        if cursor.free == 0 {
            std::hint::cold_path();
            self.commit(cursor);
            *cursor = self.search(cursor.word)?;
        }
        let slot = cursor.word * WORD + cursor.free.trailing_zeros();
        cursor.free &= cursor.free - 1;
        Some(slot)
    }

    /// Marks the slots that have been taken from the cursor's word, all at once.
    #[inline(always)]
    pub fn commit(&mut self, cursor: &mut SlotCursor) {
        if let bits @ 1.. = cursor.before ^ cursor.free {
            let taken = self.taken.at(cursor.word);
            taken.store(taken.load(Relaxed) ^ bits, Relaxed);
            (self.next, cursor.before) = (cursor.word * WORD + bits.ilog2() + 1, cursor.free);
        }
    }

    /// Notes the request that has been written into a slot.
    #[inline(always)]
    pub fn set_wr_id(&self, slot: u32, wr_id: u64) {
        let entry = self.wrids.entries.at(slot);
        entry.wr_id.store(wr_id, Relaxed);
        entry.is_posted.store(1, Relaxed);
    }

    /// The first word after `word` that has a free slot. Each mark that it clears was set by a completion, so on
    /// average it takes constant time.
    #[inline(always)]
    fn search(&self, mut word: u32) -> Option<SlotCursor> {
        loop {
            word = self.wrids.next_marked(word)?;
            if let free @ 1.. = self.free_in(word) {
                return Some(SlotCursor::new(word, free));
            }
            let (summary, bit) = self.wrids.summary_of(word);
            summary.fetch_and(!bit, SeqCst);
            if self.free_in(word) != 0 {
                summary.fetch_or(bit, SeqCst);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(48) })]

        #[test]
        fn each_request_gets_the_first_free_slot_above_the_last(
            log_slots in 0u32..14,
            unusable in 0u32..2,
            steps in prop::collection::vec((0usize..5000, prop::collection::vec(any::<u32>(), 0..40)), 12),
        ) {
            let count = 1 << log_slots;
            let mut slots = SrqSlots::new(count, count - unusable).unwrap();
            let (mut free, mut next) = (BTreeSet::from_iter(0..count - unusable), 0);
            for (posts, completions) in steps {
                let mut cursor = slots.cursor();
                for _ in 0..posts {
                    let expected = free.range(next..).next().or(free.first()).copied();
                    prop_assert_eq!(slots.take(&mut cursor), expected);
                    let Some(slot) = expected else { break };
                    slots.set_wr_id(slot, slot.into());
                    free.remove(&slot);
                    next = slot + 1;
                }
                slots.commit(&mut cursor);
                for slot in completions.into_iter().map(|random| random % (count + 1)) {
                    let is_posted = slot < count - unusable && free.insert(slot);
                    prop_assert_eq!(slots.wrids.find(slot), is_posted.then_some(slot.into()));
                    if is_posted {
                        slots.wrids.free(slot);
                    }
                }
            }
        }
    }
}
