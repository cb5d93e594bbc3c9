//! Finds a queue by the 24-bit number in a CQE.
//!
//! A general hash map would take as long as all the rest of a completion. NICs hand out numbers in
//! arithmetic runs, which Fibonacci hashing spreads without collisions, so one probe is the rule.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering::Acquire, compiler_fence};

use crate::hw::prefetch;
use crate::{Result, heap};

/// The key that a vacant place points at.
static VACANT: u32 = u32::MAX;
/// 2³² divided by the golden ratio.
const FIBONACCI: u32 = 0x9e37_79b9;
/// The table has at least this many places for each queue, and up to half as many again.
const SPARSENESS: usize = 3;

const CROWD: u32 = 1024;

/// A queue that holds its own key.
///
/// # Safety
/// There must be a `u32` at that offset, which does not change.
pub unsafe trait Keyed: Sync + 'static {
    /// The offset of the key. It should be in the cache line that a decoder reads anyway.
    const KEY: usize;
}

/// A map with open addressing and linear probing.
pub struct Table<T>(Places, PhantomData<T>);

/// All of a table that is the same for any kind of queue, and so is compiled once.
pub struct Places {
    /// At least one is vacant. They are on the heap if there are more.
    places: NonNull<Place>,
    length: u32,
    count: u32,
}

/// Points at the key of a queue, or at [`VACANT`].
#[derive(Clone, Copy)]
struct Place(*const u32);

// SAFETY: a place is a shared reference to a queue.
unsafe impl Sync for Place {}
// SAFETY: a table is a box of them.
unsafe impl<T: Keyed> Send for Table<T> {}

static NO_PLACES: Place = Place::vacant();

impl Place {
    const fn vacant() -> Self {
        Self(&raw const VACANT)
    }

    #[inline(always)]
    fn is_vacant(self) -> bool {
        ptr::eq(self.0, &VACANT)
    }

    #[inline(always)]
    fn key(self) -> u32 {
        // SAFETY: a queue is removed before it is freed.
        unsafe { *self.0 }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Places { places: NonNull::from(&NO_PLACES), length: 1, count: 0 }, PhantomData)
    }
}

impl<T> Deref for Table<T> {
    type Target = Places;

    #[inline(always)]
    fn deref(&self) -> &Places {
        &self.0
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        if self.length > 1 {
            // SAFETY: `grow` leaked a box of this length.
            drop(unsafe {
                Box::from_raw(ptr::slice_from_raw_parts_mut(self.places.as_ptr(), self.length as usize))
            });
        }
    }
}

impl<T: Keyed> Table<T> {
    /// The queue with this number, which has 24 bits.
    #[inline(always)]
    pub fn get(&self, key: u32) -> Option<&'static T> {
        let mut index = self.home(key);
        let mut place = self.place(index);
        while place.key() != key & !(1 << 31) {
            std::hint::cold_path();
            // What this path loads afresh, the usual one need not keep in registers.
            compiler_fence(Acquire);
            if place.key() == u32::MAX {
                return None;
            }
            index = self.after(index);
            place = self.place(index);
        }
        // SAFETY: the key of a vacant place has the top bit, and `insert` made any other from such a reference.
        Some(unsafe { &*place.0.byte_sub(T::KEY).cast() })
    }

    /// Adds a queue, or replaces the one with its number.
    pub fn insert(&mut self, queue: &'static T) -> Result<()> {
        self.0.insert(Place(ptr::from_ref(queue).wrapping_byte_add(T::KEY).cast()))
    }

    /// Forgets a number.
    pub fn remove(&mut self, key: u32) {
        self.0.remove(key);
    }
}

impl Places {
    #[inline(always)]
    fn home(&self, key: u32) -> usize {
        (key.wrapping_mul(FIBONACCI) as usize * self.length as usize) >> u32::BITS
    }

    /// Probing goes downwards, which takes a register less.
    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        (if index == 0 { self.length as usize } else { index }) - 1
    }

    #[inline(always)]
    fn place(&self, index: usize) -> Place {
        // SAFETY: every index is from `home` or `after`, and so below the length.
        unsafe { self.places.add(index).read() }
    }

    fn replace(&mut self, index: usize, place: Place) -> Place {
        assert!(self.length > 1);
        // SAFETY: as above, and the places are the table's own.
        unsafe { self.places.add(index).replace(place) }
    }

    /// The place that holds `key`, or the vacant one that would.
    fn find(&self, key: u32) -> usize {
        let mut index = self.home(key);
        while self.place(index).key() != key && !self.place(index).is_vacant() {
            index = self.after(index);
        }
        index
    }

    /// Returns what the place had before.
    fn put(&mut self, place: Place) -> Place {
        self.replace(self.find(place.key()), place)
    }

    /// Whether it has so many queues that they are unlikely to be in the cache.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.count >= CROWD
    }

    /// Starts to fetch the place where the search for a number starts.
    #[inline(always)]
    pub fn prefetch_place(&self, key: u32) {
        prefetch(self.places.as_ptr().wrapping_add(self.home(key)));
    }

    /// Starts to fetch the queue in that place.
    #[inline(always)]
    pub fn prefetch_queue(&self, key: u32) {
        prefetch(self.place(self.home(key)).0);
    }

    fn grow(&mut self, length: usize) -> Result<()> {
        let places = NonNull::from(Box::leak(heap::collect(std::iter::repeat_n(Place::vacant(), length))?));
        let larger = Self { places: places.cast(), length: length as u32, ..*self };
        let smaller = std::mem::replace(self, larger);
        for place in (0..smaller.length as usize).map(|index| smaller.place(index)) {
            if !place.is_vacant() {
                self.put(place);
            }
        }
        Ok(())
    }

    fn insert(&mut self, place: Place) -> Result<()> {
        let needed = (self.count as usize + 1) * SPARSENESS;
        if needed > self.length as usize {
            self.grow(needed.max(self.length as usize * 3 / 2))?;
        }
        let former = self.put(place);
        self.count += u32::from(former.is_vacant());
        Ok(())
    }

    fn remove(&mut self, key: u32) {
        let mut index = self.find(key);
        if self.place(index).is_vacant() {
            return;
        }
        self.count -= 1;
        self.replace(index, Place::vacant());
        // Those behind it may have been pushed there by it.
        loop {
            index = self.after(index);
            let place = self.replace(index, Place::vacant());
            if place.is_vacant() {
                return;
            }
            self.put(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A mark, and the key.
    type Queue = [u32; 2];

    // SAFETY: that is where its second element is.
    unsafe impl Keyed for Queue {
        const KEY: usize = 4;
    }

    #[test]
    fn a_run_of_numbers_needs_one_probe_each() {
        let mut table = Table::default();
        for key in 0x100..0x900 {
            table.insert(Box::leak(Box::new([0, key]))).unwrap();
            assert!((0x100..=key).step_by(7).all(|key| table.find(key) == table.home(key)));
            assert!(table.length <= table.count * 9 / 2);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

        #[test]
        fn it_agrees_with_a_hash_map(
            keys in prop::collection::vec(0u32..1 << 24, 24),
            steps in prop::collection::vec((0usize..24, prop::option::of(0u32..4)), 200),
        ) {
            let (mut table, mut model) = (Table::<Queue>::default(), HashMap::new());
            for (key, queue) in steps {
                match queue {
                    Some(mark) => {
                        let queue: &Queue = Box::leak(Box::new([mark, keys[key]]));
                        table.insert(queue).unwrap();
                        model.insert(keys[key], queue);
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
