//! Picks the slots of an SRQ.

use super::SlotLedger;
use crate::{Result, heap};

/// The slots in a circle, in the order of their last use. After the current one come the unused slots and
/// then the oldest request, which is the likeliest to have completed: a search is as short as the disorder.
pub struct FreeList {
    next: Box<[u16]>,
    /// For ConnectX, the slot for the next request. It is always free: the NIC follows a link to it from the request
    /// before. While a list is being posted, the poster has it in a register, and passes it in.
    pub current: u16,
}

impl FreeList {
    /// Slots below `in_use` take turns. Those from there to `slots` wait for [`Self::exchange`].
    pub fn new(in_use: u32, slots: u32) -> Result<Self> {
        Ok(Self { next: heap::collect((1..slots + 1).map(|next| (next % in_use) as u16))?, current: 0 })
    }

    /// For [`Self::any`], whose current slot is the last one used.
    pub fn before_first(self) -> Self {
        Self { current: self.next.iter().position(|&next| next == 0).unwrap_or(0) as u16, ..self }
    }

    #[inline(always)]
    fn after(&self, slot: u16) -> Option<u16> {
        self.next.get(usize::from(slot)).copied()
    }

    /// Another free slot, to follow `current`. With none, the queue is full; unless it may `search`, also if the
    /// next one is not free.
    #[inline(always)]
    pub fn advance(&mut self, current: u32, ledger: &SlotLedger, search: bool) -> Option<u32> {
        let oldest = u32::from(*self.next.get(current as usize)?);
        if oldest != current && ledger.is_free(oldest) {
            return Some(oldest);
        }
        search.then(|| {
            let published = std::mem::replace(&mut self.current, current as u16);
            let free = self.bring_forward(ledger);
            self.current = published;
            free.map(u32::from)
        })?
    }

    /// The same, for a NIC that needs no slot kept in reserve.
    #[inline(always)]
    pub fn any(&mut self, current: u32, ledger: &SlotLedger, search: bool) -> Option<u32> {
        self.advance(current, ledger, search)
            .or_else(|| (search && ledger.is_free(current)).then_some(current))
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
            let slot = list.current;
            list.current = list.advance(slot.into(), &ledger, true)? as u16;
            ledger.occupy(slot.into(), 0);
            Some(slot)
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
        assert_eq!(list.current, 6);
    }
}
