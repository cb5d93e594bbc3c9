//! What a poster leaves for the poller. The two hold different locks, and the device orders them: it completes no
//! request before that is published.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use zerocopy::FromZeros;

use super::{Keyed, Posting, SlotLedger, Table};
use crate::Result;
use crate::heap::{Slots, SlotsView, Spare};
use crate::hw::{QueueLock, settled};
use crate::nic::Nic;

/// What is remembered of one request.
#[derive(FromZeros)]
#[repr(C)]
pub struct Entry<Note> {
    /// Bytes, because the alignment of a number would make most entries half padding.
    id: UnsafeCell<[u8; 8]>,
    /// Whatever else the NIC's decoder needs.
    pub note: Note,
}

// SAFETY: an id is shared as its WQE is: written while the place is the poster's, and read once a CQE has handed
// the place on. As with the WQE, that trusts the device to complete nothing that is being written. Any bytes make an id.
unsafe impl<Note: Sync> Sync for Entry<Note> {}

impl<Note> Entry<Note> {
    /// Remembers the request's `wr_id`.
    #[inline(always)]
    pub fn set_id(&self, id: u64) {
        // SAFETY: see `Sync` above.
        unsafe { self.id.get().write(id.to_ne_bytes()) }
    }

    /// The request's `wr_id`.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        // SAFETY: see `Sync` above.
        u64::from_ne_bytes(unsafe { self.id.get().read() })
    }
}

/// The note of a queue that has one place for each request: how many are done when this one is. Every lap writes
/// all notes, so with at most 2¹⁵ places sixteen bits tell a request from those of other laps.
#[derive(FromZeros)]
pub struct Done(AtomicU16);

impl<Note> SlotsView<Entry<Note>> {
    /// The entry at a `place`. A list has the registers to keep its base and its offset apart, which saves a step.
    #[inline(always)]
    pub fn entry(&self, place: u32, posting: Posting) -> &Entry<Note> {
        // SAFETY: the pointer comes out as it went in.
        if posting == Posting::InList { self.at(place) } else { unsafe { &*settled(self.at(place)) } }
    }
}

impl Entry<Done> {
    /// Remembers the request that has `ordinal` others before it.
    #[inline(always)]
    pub fn post(&self, id: u64, ordinal: u32) {
        self.set_id(id);
        self.note.0.store(ordinal.wrapping_add(1) as u16, Relaxed);
    }
}

impl Ledger<Done> {
    /// Retires the request that a CQE names by its `index`, with all before it, and returns its `wr_id`.
    #[inline(always)]
    pub fn complete(&self, index: u16) -> Option<u64> {
        let retired = self.retired();
        let ordinal = retired.wrapping_add(u32::from(index).wrapping_sub(retired) & self.reach);
        let (entry, done) = (self.entries.at(ordinal), ordinal.wrapping_add(1));
        expect(entry.note.0.load(Relaxed) == done as u16).map(|()| {
            let id = entry.id();
            self.retire(done);
            id
        })
    }
}

/// The requests of a queue that completes them in order.
pub struct Ledger<Note> {
    /// By place in the ring.
    pub entries: Slots<Entry<Note>>,
    retired: AtomicU32,
    /// How far a CQE may be beyond the oldest request: all the ring, or 0 where the NIC's index means nothing.
    pub reach: u32,
}

impl<Note: FromZeros> Ledger<Note> {
    /// For a ring with this many places.
    pub fn new(spare: &mut Spare, places: u32) -> Result<Self> {
        let entries = Slots::within(spare, places)?;
        Ok(Self { reach: entries.mask(), entries, retired: AtomicU32::new(0) })
    }

    /// How much memory that takes.
    pub fn bytes(places: u32) -> usize {
        places as usize * size_of::<Entry<Note>>()
    }

    /// Forgets every request, so that no CQE can name one from before a reset.
    ///
    /// # Safety
    /// The caller must hold the poster's lock, and have removed the queue's CQEs.
    pub unsafe fn clear(&self) {
        // SAFETY: so no other thread is at the entries.
        unsafe { self.entries.zero() };
        self.retire(0);
    }

    /// How many requests have left the queue since its last reset.
    #[inline(always)]
    pub fn retired(&self) -> u32 {
        // Acquire: the poller has finished reading the entries and WQEs that the poster may now reuse.
        self.retired.load(Acquire)
    }

    /// Gives the places of the first `count` requests back to the poster. Call it under the CQ's lock, last.
    #[inline(always)]
    pub fn retire(&self, count: u32) {
        self.retired.store(count, Release);
    }
}

/// A QP, as the CQs that it completes on know it.
#[repr(C)]
pub struct Origin<N: Nic> {
    /// The send queue's requests.
    pub send: Ledger<N::SendNote>,
    /// The receive queue's requests.
    pub receive: Ledger<()>,
    /// How many receives the poller knows to be posted. It looks at the poster's count only when those are used up.
    pub known_receives: AtomicU32,
    /// The QP's number.
    pub number: u32,
    /// The SRQ that the QP receives through.
    pub shared: Option<&'static Shared<N>>,
    /// The NIC's own part.
    pub nic: N::Qp,
    /// For explanations.
    pub facts: crate::explain::QpFacts,
}

// SAFETY: that is the number's offset.
unsafe impl<N: Nic> Keyed for Origin<N> {
    const KEY: usize = std::mem::offset_of!(Self, number);
}

/// An SRQ, as the CQs that it completes on know it.
pub struct Shared<N: Nic> {
    /// What the CQEs of an XRC SRQ know it by.
    pub key: u32,
    /// Its requests.
    pub slots: SlotLedger,
    /// The NIC's own part that needs no lock.
    pub nic: N::Srq,
    /// The poster's state. A poller may lock it while it holds the CQ's lock.
    pub queue: crossbeam_utils::CachePadded<QueueLock<N::SharedQueue>>,
}

// SAFETY: that is the key's offset.
unsafe impl<N: Nic> Keyed for Shared<N> {
    const KEY: usize = std::mem::offset_of!(Self, key);
}

/// All that may complete on one CQ. A CQE that names anything else is an error.
pub struct Sources<N: Nic> {
    /// By QP number.
    pub qps: Table<Origin<N>>,
    /// XRC SRQs, by the key that the NIC gave each. Their CQEs name a QP of some other process.
    pub xrc_srqs: Table<Shared<N>>,
}

/// Passes if a CQE is as it should be, which it nearly always is.
#[inline(always)]
pub fn expect(is_right: bool) -> Option<()> {
    if !is_right {
        std::hint::cold_path();
        return None;
    }
    Some(())
}
