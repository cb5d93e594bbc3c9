//! Finds a queue by the 24-bit number in a CQE.
//!
//! A general hash map would take as long as all the rest of a completion. NICs hand out numbers in
//! arithmetic runs, which Fibonacci hashing spreads without collisions, so one probe is the rule.

use std::mem::replace;

use crate::Result;
use crate::hw::{heap, prefetch};

/// 2³² divided by the golden ratio.
const FIBONACCI: u32 = 0x9e37_79b9;
/// The table has at least this many buckets for each queue, and up to half as many again.
const SPARSENESS: usize = 3;
/// So many queues are unlikely to be in the cache.
const CROWD: usize = 1024;

/// A map with open addressing and linear probing. Unless it is empty, at least one bucket is vacant.
pub struct QueueTable<T: 'static> {
    buckets: Box<[Option<(&'static T, u32)>]>,
    count: usize,
}

impl<T> Default for QueueTable<T> {
    fn default() -> Self {
        Self { buckets: Box::default(), count: 0 }
    }
}

impl<T> QueueTable<T> {
    #[inline(always)]
    fn home(&self, number: u32) -> usize {
        (number.wrapping_mul(FIBONACCI) as usize * self.buckets.len()) >> u32::BITS
    }

    #[inline(always)]
    fn after(&self, bucket: usize) -> usize {
        (if bucket == 0 { self.buckets.len() } else { bucket }) - 1
    }

    /// The queue with this number.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&'static T> {
        let mut bucket = self.home(number);
        loop {
            match (*self.buckets.get(bucket)?)? {
                (queue, found) if found == number => return Some(queue),
                _ => std::hint::cold_path(),
            }
            bucket = self.after(bucket);
        }
    }

    /// [`Self::get`] without the loop. It misses the few queues that a collision has moved.
    #[inline(always)]
    pub fn get_at_home(&self, number: u32) -> Option<&'static T> {
        let (queue, found) = (*self.buckets.get(self.home(number))?)?;
        (found == number).then_some(queue)
    }

    /// The bucket that holds `number`, or the vacant one that would.
    fn find(&self, number: u32) -> usize {
        let mut bucket = self.home(number);
        while self.buckets[bucket].is_some_and(|(_, found)| found != number) {
            bucket = self.after(bucket);
        }
        bucket
    }

    /// Returns whether the number is new.
    fn put(&mut self, queue: &'static T, number: u32) -> bool {
        self.buckets[self.find(number)].replace((queue, number)).is_none()
    }

    /// Adds a queue, or replaces the one with its number.
    pub fn insert(&mut self, number: u32, queue: &'static T) -> Result<()> {
        let needed = (self.count + 1) * SPARSENESS;
        if needed > self.buckets.len() {
            let larger = heap::collect(std::iter::repeat_n(None, needed.max(self.buckets.len() * 3 / 2)))?;
            for (queue, number) in replace(&mut self.buckets, larger).into_iter().flatten() {
                self.put(queue, number);
            }
        }
        self.count += usize::from(self.put(queue, number));
        Ok(())
    }

    /// Forgets a number.
    pub fn remove(&mut self, number: u32) {
        if self.get(number).is_none() {
            return;
        }
        let mut bucket = self.find(number);
        self.buckets[bucket] = None;
        self.count -= 1;
        // The queues after it may have been pushed there by it.
        loop {
            bucket = self.after(bucket);
            let Some((queue, number)) = self.buckets[bucket].take() else { return };
            self.put(queue, number);
        }
    }

    /// Whether it has so many queues that they are unlikely to be in the cache.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.count >= CROWD
    }

    /// Starts to fetch the bucket where the search for a number starts.
    #[inline(always)]
    pub fn prefetch(&self, number: u32) {
        prefetch(self.buckets.as_ptr().wrapping_add(self.home(number)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_run_of_numbers_needs_one_probe_each() {
        let mut table = QueueTable::default();
        for number in 0x100..0x900 {
            table.insert(number, &()).unwrap();
            assert!((0x100..=number).step_by(7).all(|number| table.find(number) == table.home(number)));
            assert!(table.buckets.len() <= table.count * 9 / 2);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

        #[test]
        fn it_agrees_with_a_hash_map(
            numbers in prop::collection::vec(0u32..1 << 24, 24),
            steps in prop::collection::vec((0usize..24, prop::option::of(0usize..4)), 200),
        ) {
            static QUEUES: [u8; 4] = [0, 1, 2, 3];
            let (mut table, mut model) = (QueueTable::default(), HashMap::new());
            for (number, queue) in steps {
                match queue {
                    Some(queue) => {
                        table.insert(numbers[number], &QUEUES[queue]).unwrap();
                        model.insert(numbers[number], &QUEUES[queue]);
                    }
                    None => {
                        table.remove(numbers[number]);
                        model.remove(&numbers[number]);
                    }
                }
                for number in &numbers {
                    prop_assert_eq!(table.get(*number), model.get(number).copied());
                }
            }
        }
    }
}
