//! Which causes a process has met.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Level, enabled};

/// The keys of the first `N` causes. There is no lock, which a child of `fork` could find held.
pub struct Causes<const N: usize>([AtomicU64; N]);

impl<const N: usize> Causes<N> {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }

    /// How many causes came before this one, if it is new and there is room for it.
    #[inline(always)]
    pub fn rank_if_new(&self, key: u64) -> Option<usize> {
        let key = key | 1 << 63;
        for (rank, place) in self.0.iter().enumerate() {
            // A repeat only loads, so that threads which fail together share the line.
            let known = match place.load(Relaxed) {
                0 => place.compare_exchange(0, key, Relaxed, Relaxed).unwrap_or_else(|known| known),
                known => known,
            };
            if known == key || known == 0 {
                return (known == 0).then_some(rank);
            }
        }
        None
    }

    /// Whether to look into a failure now, because its explanation may have to be printed.
    #[inline(always)]
    pub fn wants(&self, key: u64) -> bool {
        enabled(Level::Warn) && (self.rank_if_new(key).is_some() || enabled(Level::Debug))
    }
}
