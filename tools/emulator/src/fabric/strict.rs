//! What the processes of a strict fabric share in order to find a program's mistakes.

use std::ops::Range;

use zerocopy::FromZeros;

const LOG_BYTES: usize = 1 << 16;
const REMEMBERED_WRITES: usize = 4096;

/// The findings of all processes, for `ferroce run`.
#[derive(FromZeros)]
pub struct Findings {
    count: u64,
    /// The text of those that were printed, each ended by a zero.
    log: [u8; LOG_BYTES],
    log_end: usize,
}

/// How far [`Findings`] had got at some time.
#[derive(Clone, Copy)]
pub struct FindingsMark {
    count: u64,
    log_end: usize,
}

impl Findings {
    pub(crate) fn count_one(&mut self) {
        self.count += 1;
    }

    /// Keeps the text of one, if there is room.
    pub(crate) fn keep(&mut self, text: &str) {
        if self.log_end + text.len() < LOG_BYTES {
            self.log[self.log_end..][..text.len()].copy_from_slice(text.as_bytes());
            self.log[self.log_end + text.len()] = 0;
            self.log_end += text.len() + 1;
        }
    }

    /// The present state, for [`Self::since`].
    pub fn mark(&self) -> FindingsMark {
        FindingsMark { count: self.count, log_end: self.log_end }
    }

    /// How many there have been since `mark`, and the text of the first, if that was kept.
    pub fn since(&self, mark: FindingsMark) -> (u64, Option<String>) {
        let first =
            self.log[mark.log_end..self.log_end].split(|&byte| byte == 0).find(|text| !text.is_empty());
        (self.count - mark.count, first.map(|text| String::from_utf8_lossy(text).into()))
    }
}

/// The latest writes of cards to one process. They tell a buffer that a card changed from one that the program did.
#[derive(FromZeros)]
pub(crate) struct DmaWrites {
    pub count: u64,
    ranges: [[u64; 2]; REMEMBERED_WRITES],
}

impl DmaWrites {
    pub fn add(&mut self, range: Range<u64>) {
        self.ranges[self.count as usize % REMEMBERED_WRITES] = [range.start, range.end];
        self.count += 1;
    }

    /// Whether a card may have written to `range` since [`Self::count`] had this value.
    pub fn may_have_hit(&self, range: Range<u64>, since: u64) -> bool {
        let hits = |[start, end]: [u64; 2]| start.max(range.start) < end.min(range.end);
        self.count - since > REMEMBERED_WRITES as u64
            || (since..self.count).any(|index| hits(self.ranges[index as usize % REMEMBERED_WRITES]))
    }
}

/// What is wrong with the memory of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromZeros)]
#[repr(u8)]
pub(crate) enum BadMemory {
    /// Its key does not cover it. That is a finding only if the key did when the request was posted.
    Deregistered = 0,
    /// Its pages are no longer those that were registered.
    Replaced,
    /// AddressSanitizer says that it has been freed.
    Freed,
    /// AddressSanitizer says that it is in the heap, outside any allocation.
    Unallocated,
}

/// A message has met bad memory in a receive. Only the receive's owner knows its `wr_id` and where it was posted.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct ReceiveFault {
    /// One of the two is 0.
    pub qpn: u32,
    pub srq: u32,
    /// The number of receives that its queue had consumed before it.
    pub counter: u32,
    pub memory: BadMemory,
}

/// What peers need to know of a process, and what they leave for it.
#[derive(FromZeros)]
pub(crate) struct StrictProcess {
    /// AddressSanitizer's `[scale, offset]` from an address to its shadow byte. The scale is 0 without it.
    pub shadow: [u64; 2],
    /// Its `VmLck`, in KiB, when the [`LockedPages`] of its regions were last right.
    pub locked_kib: u64,
    pub receive_fault_count: usize,
    pub receive_faults: [ReceiveFault; 16],
    pub dma_writes: DmaWrites,
}

/// Which pages of a region are locked, to tell them from any that are mapped at the same addresses later.
#[derive(Clone, Copy, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum LockedPages {
    None = 0,
    FirstAndLast,
    All,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_counts_if_it_overlaps_or_has_been_forgotten() {
        let mut writes = DmaWrites::new_box_zeroed().unwrap();
        writes.add(10..20);
        writes.add(30..40);
        assert_eq!(
            [(19..30, 0), (20..30, 0), (19..30, 1)].map(|(range, since)| writes.may_have_hit(range, since)),
            [true, false, false]
        );
        (0..REMEMBERED_WRITES).for_each(|_| writes.add(30..40));
        assert_eq!([1, 2].map(|since| writes.may_have_hit(0..1, since)), [true, false]);
    }

    #[test]
    fn findings_are_counted_even_when_the_log_is_full() {
        let mut findings = Findings::new_box_zeroed().unwrap();
        let add = |findings: &mut Findings, text: &str| {
            findings.count_one();
            findings.keep(text);
        };
        add(&mut findings, "earlier");
        let mark = findings.mark();
        add(&mut findings, &"x".repeat(LOG_BYTES));
        assert_eq!(findings.since(mark), (1, None));
        ["first", "second"].into_iter().for_each(|text| add(&mut findings, text));
        assert_eq!(findings.since(mark), (3, Some("first".into())));
    }
}
