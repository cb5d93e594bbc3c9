//! The memory that a transfer touches, by which transfers of different processes are put in order.

use zerocopy::FromZeros;

use super::ProcessId;

/// A card reads and writes this many aligned bytes as one.
pub const CACHE_LINE_BYTES: u64 = 64;

/// The addresses from `start` up to `end` in one process.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[allow(missing_docs)]
pub struct Extent {
    pub process: ProcessId,
    pub start: u64,
    pub end: u64,
}

impl Extent {
    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.process == other.process && self.start.max(other.start) < self.end.min(other.end)
    }
}

/// What one transfer reads and writes. Its process stores one for each message, so it has a cache line to itself.
#[derive(Clone, Copy, FromZeros)]
#[repr(align(64))]
#[allow(missing_docs)]
pub struct Footprint {
    pub source: Extent,
    pub sink: Extent,
}

impl Footprint {
    /// Whether either transfer writes what the other reads or writes.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.sink.overlaps(&other.sink)
            || self.sink.overlaps(&other.source)
            || self.source.overlaps(&other.sink)
    }
}
