//! The requests of an SRQ, which completes them in any order and on any CQ, and the choice of their slots.
//!
//! The slots are linked in a circle, in the order of their last use. Behind the one that was chosen last come the unused
//! slots and then the oldest request, which is the likeliest to have completed: a search is as short as the disorder.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromZeros;

use super::{Entry, Posted, expect};
use crate::Result;
use crate::heap::Slots;

/// What is noted of a slot. Whole words are quickest to store.
#[derive(FromZeros)]
pub struct Slot {
    /// Only the poster uses it.
    next: AtomicU32,
    in_use: AtomicU32,
}

impl Entry<Slot> {
    /// Notes a request in a free slot.
    #[inline(always)]
    pub fn occupy(&self, id: u64) {
        self.set_id(id);
        self.note.in_use.store(true.into(), Relaxed);
    }

    #[inline(always)]
    pub(super) fn release(&self) {
        self.note.in_use.store(false.into(), Release);
    }

    #[inline(always)]
    fn is_free(&self) -> bool {
        // Acquire: pairs with `release`.
        self.note.in_use.load(Acquire) == false.into()
    }

    #[inline(always)]
    fn next(&self) -> u32 {
        self.note.next.load(Relaxed)
    }

    fn link(&self, next: u32) {
        self.note.next.store(next, Relaxed);
    }
}

/// An SRQ's entries, by slot.
pub struct SlotLedger(Slots<Entry<Slot>>);

impl SlotLedger {
    /// For an SRQ of this many `slots`, of which the first `in_circle` take turns.
    pub fn new(slots: u32, in_circle: u32) -> Result<Self> {
        let entries: Slots<Entry<Slot>> = Slots::new(slots)?;
        (1..in_circle.min(slots)).for_each(|next| entries.at(next - 1).link(next));
        Ok(Self(entries))
    }

    /// The request in a slot that a CQE names, if there is one.
    #[inline(always)]
    pub fn request(&'static self, slot: u32) -> Option<Posted> {
        expect(slot <= self.0.mask())?;
        let entry = self.0.all().get(slot as usize)?;
        expect(!entry.is_free()).map(|()| Posted::InSlot(entry))
    }

    /// Gives a slot back to the poster. Call it last.
    #[inline(always)]
    pub fn release(&self, slot: u32) {
        self.0.at(slot).release();
    }

    /// What gives a slot of the circle with its entry, and then the slot behind it with its entry, if that is free.
    ///
    /// # Safety
    /// It may be given only slots of this ledger.
    #[inline(always)]
    pub unsafe fn stepper<'a>(&'a self) -> impl Fn(u32) -> Option<[(u32, &'a Entry<Slot>); 2]> {
        let entries = self.0.all();
        // SAFETY: the caller's promise, and a link names a slot too.
        let with_entry = move |slot: u32| (slot, unsafe { entries.get_unchecked(slot as usize) });
        #[inline(always)]
        move |slot| {
            let this = with_entry(slot);
            let next = with_entry(this.1.next());
            next.1.is_free().then_some([this, next])
        }
    }

    /// Makes the slot behind `last` a free one, if there is any. That may be `last` itself, unless it is in `reserve`.
    pub fn search(&self, last: &mut u32, reserve: bool) {
        match self.unlink(*last, |slot| self.0.at(slot).is_free()) {
            Ok(slot) => self.insert(*last, slot),
            Err(before) if !reserve && self.0.at(*last).is_free() => *last = before,
            Err(_) => {}
        }
    }

    /// Takes `out` out of the circle, and puts the free slot `spare` behind `last`.
    pub fn exchange(&self, last: u32, out: u16, spare: u16) {
        if self.unlink(last, |slot| slot == out.into()).is_ok() {
            self.insert(last, u32::from(spare) & self.0.mask());
        }
    }

    /// Takes the first wanted slot behind `last` out of the circle. If there is none, it gives the one before `last`.
    #[inline(never)]
    fn unlink(&self, last: u32, wanted: impl Fn(u32) -> bool) -> std::result::Result<u32, u32> {
        let mut before = last;
        loop {
            match self.0.at(before).next() {
                slot if slot == last => return Err(before),
                slot if wanted(slot) => {
                    self.0.at(before).link(self.0.at(slot).next());
                    return Ok(slot);
                }
                slot => before = slot,
            }
        }
    }

    fn insert(&self, last: u32, slot: u32) {
        self.0.at(slot).link(self.0.at(last).next());
        self.0.at(last).link(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts to the slot behind the `last` one, or if that is a `reserve` for the NIC, to the last one itself.
    fn post(ledger: &SlotLedger, last: &mut u32, reserve: bool) -> Option<u32> {
        ledger.search(last, reserve);
        // SAFETY: it is a slot of the ledger.
        let [this, next] = unsafe { ledger.stepper() }(*last)?;
        let (slot, entry) = if reserve { this } else { next };
        entry.occupy(0);
        *last = next.0;
        Some(slot)
    }

    #[test]
    fn slots_come_back_in_the_order_of_completion_and_one_stays_free() {
        let (ledger, mut last) = (SlotLedger::new(8, 4).unwrap(), 0);
        assert_eq!([(); 4].map(|()| post(&ledger, &mut last, true)), [Some(0), Some(1), Some(2), None]);
        ledger.release(2);
        assert_eq!([(); 2].map(|()| post(&ledger, &mut last, true)), [Some(3), None]);
        ledger.release(1);
        ledger.release(0);
        assert_eq!([(); 3].map(|()| post(&ledger, &mut last, true)), [Some(2), Some(0), None]);
        ledger.exchange(last, 3, 6);
        ledger.release(3);
        assert_eq!([(); 2].map(|()| post(&ledger, &mut last, true)), [Some(1), None]);
        assert_eq!(last, 6);
    }

    #[test]
    fn without_a_reserve_every_slot_is_used() {
        let (ledger, mut last) = (SlotLedger::new(2, 2).unwrap(), 1);
        assert_eq!([(); 3].map(|()| post(&ledger, &mut last, false)), [Some(0), Some(1), None]);
        for slot in [1, 1, 0, 0, 1] {
            ledger.release(slot);
            assert_eq!([(); 2].map(|()| post(&ledger, &mut last, false)), [Some(slot), None]);
        }
    }
}
