//! Picks the slots of an SRQ.

use super::SlotLedger;
use crate::{Result, heap};

/// The slots in a circle, in the order of their last use. After the current one come the unused slots and
/// then the oldest request, which is the likeliest to have completed: a search is as short as the disorder.
pub struct FreeList {
    next: Box<[u16]>,
    current: u16,
}

impl FreeList {
    /// Slots below `in_use` take turns. Those from there to `slots` wait for [`Self::exchange`].
    pub fn new(in_use: u32, slots: u32) -> Result<Self> {
        Ok(Self { next: heap::collect((1..slots + 1).map(|next| (next % in_use) as u16))?, current: 0 })
    }

    /// The slot for the next request. It is always free: ConnectX follows a link to it from the request before.
    #[inline(always)]
    pub fn current(&self) -> u16 {
        self.current
    }

    #[inline(always)]
    fn after(&self, slot: u16) -> Option<u16> {
        self.next.get(usize::from(slot)).copied()
    }

    /// Moves on to another free slot, and returns it. With none, the queue is full.
    #[inline(always)]
    pub fn advance(&mut self, ledger: &SlotLedger) -> Option<u16> {
        let oldest = self.after(self.current)?;
        let free = oldest != self.current && ledger.is_free(oldest.into());
        self.current = if free { oldest } else { self.bring_forward(ledger)? };
        Some(self.current)
    }

    /// A free slot, for a NIC that needs none kept in reserve. With none, the queue is full.
    #[inline(always)]
    pub fn any(&mut self, ledger: &SlotLedger) -> Option<u16> {
        if ledger.is_free(self.current.into()) { Some(self.current) } else { self.advance(ledger) }
    }

    /// Makes the first free slot the one after the current one.
    #[inline(never)]
    fn bring_forward(&mut self, ledger: &SlotLedger) -> Option<u16> {
        let (before, free) = self.find(|slot| ledger.is_free(slot.into()))?;
        self.next[usize::from(before)] = self.after(free)?;
        self.insert(free);
        Some(free)
    }

    /// Takes `out` out of the circle, and puts the free slot `spare` in.
    pub fn exchange(&mut self, out: u16, spare: u16) {
        if let Some((before, _)) = self.find(|slot| slot == out) {
            self.next[usize::from(before)] = self.next[usize::from(out)];
        }
        self.insert(spare);
    }

    fn insert(&mut self, slot: u16) {
        self.next[usize::from(slot)] = std::mem::replace(&mut self.next[usize::from(self.current)], slot);
    }

    /// The first wanted slot other than the current one, with the slot before it.
    fn find(&self, wanted: impl Fn(u16) -> bool) -> Option<(u16, u16)> {
        std::iter::successors(Some(self.current), |&slot| self.after(slot))
            .map_while(|before| Some((before, self.after(before).filter(|&slot| slot != self.current)?)))
            .find(|&(_, slot)| wanted(slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_come_back_in_the_order_of_completion_and_one_stays_free() {
        let (ledger, mut list) = (SlotLedger::new(8).unwrap(), FreeList::new(4, 8).unwrap());
        let post = |list: &mut FreeList| {
            let slot = list.current();
            list.advance(&ledger).map(|_| ledger.occupy(slot.into(), 0)).map(|()| slot)
        };
        assert_eq!([(); 4].map(|()| post(&mut list)), [Some(0), Some(1), Some(2), None]);
        ledger.release(2);
        assert_eq!([(); 2].map(|()| post(&mut list)), [Some(3), None]);
        ledger.release(1);
        ledger.release(0);
        assert_eq!([(); 3].map(|()| post(&mut list)), [Some(2), Some(0), None]);
        list.exchange(3, 6);
        ledger.release(3);
        assert_eq!([(); 2].map(|()| post(&mut list)), [Some(1), None]);
        assert_eq!(list.current(), 6);
    }
}
