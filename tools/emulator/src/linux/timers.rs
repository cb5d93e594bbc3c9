//! Deadlines that the device thread serves.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Numbers of QPs, each with a time on the clock of [`crate::now`].
#[derive(Default)]
pub(super) struct Timers(BinaryHeap<Reverse<(u64, u32)>>);

impl Timers {
    /// Adds one, and says whether it is now the first to expire.
    pub fn add(&mut self, due: u64, qpn: u32) -> bool {
        let is_first = self.next_due().is_none_or(|first| due < first);
        self.0.push(Reverse((due, qpn)));
        is_first
    }

    pub fn next_due(&self) -> Option<u64> {
        self.0.peek().map(|&Reverse((due, _))| due)
    }

    /// Takes the first, if it has expired.
    pub fn pop_expired(&mut self, now: u64) -> Option<u32> {
        self.next_due().filter(|&due| due <= now)?;
        self.0.pop().map(|Reverse((_, qpn))| qpn)
    }
}
