//! CQEs on their way to a process that is busy polling.
//!
//! A peer needs a system call to write into a CQ's ring. So while the owner polls, peers leave its CQEs in the fabric's
//! memory, and the owner stores them in its rings before each poll, and whenever it takes the fabric's lock. Its
//! device thread closes the inbox after [`LEASE_NANOSECONDS`], so that a CQE lands even if nobody polls again.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crossbeam_utils::CachePadded;

use super::Cqe;

/// How long an inbox stays open.
pub const LEASE_NANOSECONDS: u64 = 5_000_000;
const CAPACITY: u32 = 64;

/// A CQE, and its place in the owner's memory.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
#[allow(missing_docs)]
pub struct QueuedCqe {
    pub address: u64,
    pub size: usize,
    pub cqe: Cqe,
}

/// The holder of the fabric's lock puts entries in, and the owner takes them out without that lock.
#[repr(C)]
pub(crate) struct Inbox {
    is_open: CachePadded<AtomicBool>,
    put: CachePadded<AtomicU32>,
    taken: CachePadded<AtomicU32>,
    /// One of the owner's threads is taking entries.
    is_busy: CachePadded<AtomicBool>,
    entries: [UnsafeCell<QueuedCqe>; CAPACITY as usize],
}

impl Inbox {
    /// Opens it, and says whether it was closed. If so, the caller must wake the device thread.
    pub fn open(&self) -> bool {
        !self.is_open() && !self.is_open.swap(true, Relaxed)
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// The fabric must be locked.
    pub fn close(&self) {
        self.is_open.store(false, Relaxed);
    }

    /// Drops whatever a former owner left. The fabric must be locked.
    pub fn clear(&self) {
        self.close();
        self.taken.store(self.put.load(Relaxed), Relaxed);
        self.is_busy.store(false, Relaxed);
    }

    /// The number of the next entry, if it is open and has room. The fabric must be locked.
    pub fn next_number(&self) -> Option<u32> {
        let number = self.is_open().then(|| self.put.load(Relaxed))?;
        // Acquire: the owner has finished with the entry that this one replaces.
        (number.wrapping_sub(self.taken.load(Acquire)) < CAPACITY).then_some(number)
    }

    /// Adds entry `number`, unless it is there already, as after the replay of a dead process's journal.
    ///
    /// # Safety
    /// `number` must be from [`Self::next_number`], and nobody else may have used the fabric since.
    pub unsafe fn put(&self, number: u32, entry: QueuedCqe) {
        if self.put.load(Relaxed) == number {
            // SAFETY: the place is free, and the fabric's lock keeps other writers away.
            unsafe { *self.entries[(number % CAPACITY) as usize].get() = entry };
            self.put.store(number.wrapping_add(1), Release);
        }
    }

    /// Hands each entry to `store`. On return, all that came before the call are stored, by this thread or another.
    pub fn empty(&self, mut store: impl FnMut(&QueuedCqe)) {
        let put = self.put.load(Acquire);
        // Acquire: the CQEs that another thread has taken are in their rings.
        if self.taken.load(Acquire) == put {
            return;
        }
        while self.is_busy.swap(true, Acquire) {
            rustix::thread::sched_yield();
        }
        let (mut number, end) = (self.taken.load(Relaxed), self.put.load(Acquire));
        while number != end {
            // SAFETY: nobody writes an entry between its `put` and the store to `taken`.
            store(unsafe { &*self.entries[(number % CAPACITY) as usize].get() });
            number = number.wrapping_add(1);
        }
        self.taken.store(end, Release);
        self.is_busy.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn inbox() -> Inbox {
        // SAFETY: it is valid when zero, as a new fabric has it.
        unsafe { std::mem::zeroed() }
    }

    fn put(inbox: &Inbox, number: u32, address: u64) {
        // SAFETY: the test has the inbox to itself.
        unsafe { inbox.put(number, QueuedCqe { address, size: 0, cqe: Cqe::new_zeroed() }) }
    }

    fn addresses(inbox: &Inbox) -> Vec<u64> {
        let mut found = Vec::new();
        inbox.empty(|entry| found.push(entry.address));
        found
    }

    #[test]
    fn it_takes_cqes_in_order_while_it_is_open_and_has_room() {
        let inbox = inbox();
        assert_eq!((inbox.next_number(), inbox.open(), inbox.open()), (None, true, false));
        for _lap in 0..3 {
            (0..CAPACITY).for_each(|index| put(&inbox, inbox.next_number().unwrap(), index.into()));
            assert_eq!(inbox.next_number(), None);
            assert_eq!(addresses(&inbox), Vec::from_iter(0..CAPACITY.into()));
        }
        inbox.close();
        assert_eq!(inbox.next_number(), None);
    }

    #[test]
    fn a_cqe_that_is_put_again_for_a_dead_peer_arrives_once() {
        let inbox = inbox();
        inbox.open();
        let number = inbox.next_number().unwrap();
        put(&inbox, number, 7);
        assert_eq!(addresses(&inbox), [7]);
        put(&inbox, number, 7);
        assert_eq!(addresses(&inbox), []);
    }

    #[test]
    fn a_new_owner_gets_nothing_of_the_last_one_s() {
        let inbox = inbox();
        inbox.open();
        put(&inbox, inbox.next_number().unwrap(), 7);
        inbox.clear();
        assert_eq!((addresses(&inbox), inbox.next_number()), (vec![], None));
    }
}
