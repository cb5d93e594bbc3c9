//! Finds a queue by the 24-bit number in a CQE.
//!
//! A general hash map would take as long as all the rest of a completion. NICs hand out numbers in
//! arithmetic runs, which Fibonacci hashing spreads without collisions, so one probe is the rule.

use crate::hw::prefetch;
use crate::{Result, heap};

const VACANT: u32 = u32::MAX;
/// 2³² divided by the golden ratio.
const FIBONACCI: u32 = 0x9e37_79b9;
/// The table has at least this many places for each queue.
const SPARSENESS: usize = 3;

const CROWD: usize = 1024;

/// A map with open addressing and linear probing.
pub struct Table<T: 'static> {
    /// A power of two of them, of which at least one is vacant.
    places: Box<[Place<T>]>,
    count: usize,
}

type Place<T> = (u32, Option<&'static T>);

impl<T> Table<T> {
    /// An empty table.
    pub fn new() -> Result<Self> {
        Ok(Self { places: heap::collect([(VACANT, None)].into_iter())?, count: 0 })
    }

    /// The place that holds `key`, or the vacant one that would.
    fn find(&self, key: u32) -> usize {
        let mut index = self.home(key);
        while self.places[index].0 != key && self.places[index].0 != VACANT {
            index = (index + 1) & (self.places.len() - 1);
        }
        index
    }

    #[inline(always)]
    fn home(&self, key: u32) -> usize {
        (key.wrapping_mul(FIBONACCI) as usize * self.places.len()) >> u32::BITS
    }

    /// The queue with this number, which has 24 bits.
    #[inline(always)]
    pub fn get(&self, key: u32) -> Option<&'static T> {
        // SAFETY: the table is not empty, and the index is a fraction of its length, or masked by it.
        let place = |index: usize| unsafe { self.places.get_unchecked(index) };
        let mut index = self.home(key);
        let (mut found, mut queue) = *place(index);
        while found != key & !(1 << 31) {
            std::hint::cold_path();
            queue?;
            index = (index + 1) & (self.places.len() - 1);
            (found, queue) = *place(index);
        }
        // SAFETY: only a vacant place has no queue, and its key has the top bit.
        Some(unsafe { queue.unwrap_unchecked() })
    }

    /// Whether it has so many queues that they are unlikely to be in the cache.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.count >= CROWD
    }

    /// Starts to fetch the queues with these numbers. All of the misses of one step overlap, whereas a decoder
    /// would wait for two in a row, again and again.
    #[inline(always)]
    pub fn prefetch(&self, keys: &[u32]) {
        keys.iter().for_each(|&key| prefetch(&self.places[self.home(key)]));
        keys.iter().filter_map(|&key| self.get(key)).for_each(|queue| prefetch(queue));
    }

    /// Adds a queue, or replaces the one with its number.
    pub fn insert(&mut self, key: u32, queue: &'static T) -> Result<()> {
        let needed = (self.count + 1) * SPARSENESS;
        if needed > self.places.len() {
            let larger = heap::collect(std::iter::repeat_n((VACANT, None), needed.next_power_of_two()))?;
            for place in
                std::mem::replace(&mut self.places, larger).into_iter().filter(|place| place.1.is_some())
            {
                self.places[self.find(place.0)] = place;
            }
        }
        let place = &mut self.places[self.find(key)];
        self.count += usize::from(place.1.is_none());
        *place = (key, Some(queue));
        Ok(())
    }

    /// Forgets a number.
    pub fn remove(&mut self, key: u32) {
        if self.get(key).is_none() {
            return;
        }
        self.count -= 1;
        let mut index = self.find(key);
        self.places[index] = (VACANT, None);
        // Those behind it may have been pushed there by it.
        loop {
            index = (index + 1) % self.places.len();
            let place = std::mem::replace(&mut self.places[index], (VACANT, None));
            if place.1.is_none() {
                return;
            }
            self.places[self.find(place.0)] = place;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    static QUEUES: [u8; 4] = [0, 1, 2, 3];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

        #[test]
        fn it_agrees_with_a_hash_map(
            keys in prop::collection::vec(0u32..1 << 24, 24),
            steps in prop::collection::vec((0usize..24, prop::option::of(0usize..4)), 200),
        ) {
            let (mut table, mut model) = (Table::new().unwrap(), HashMap::new());
            for (key, queue) in steps {
                match queue {
                    Some(queue) => {
                        table.insert(keys[key], &QUEUES[queue]).unwrap();
                        model.insert(keys[key], &QUEUES[queue]);
                    }
                    None => {
                        table.remove(keys[key]);
                        model.remove(&keys[key]);
                    }
                }
                for key in &keys {
                    prop_assert_eq!(table.get(*key), model.get(key).copied());
                }
            }
        }
    }
}
