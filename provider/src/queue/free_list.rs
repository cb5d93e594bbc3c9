//! Picks the slots of an SRQ.

use super::SlotLedger;
use crate::{Result, heap};

/// The slots in a circle, in the order of their last use. After the current one come the unused slots and
/// then the oldest request, which is the likeliest to have completed: a search is as short as the disorder.
///
/// The poster keeps the current place. Moving on from it waits for no load, as following links would.
pub struct FreeList(Box<[u16]>);

/// A move to the next free slot.
#[derive(Clone, Copy)]
pub struct Step {
    /// The slot at the place before.
    pub from: u32,
    /// The free slot.
    pub to: u32,
    /// Where that is in the circle.
    pub place: u32,
}

impl FreeList {
    /// The slots below `in_use` take turns, each at first at the place of its number.
    pub fn new(in_use: u32) -> Result<Self> {
        heap::collect((0..in_use).map(|slot| slot as u16)).map(Self)
    }

    #[inline(always)]
    fn step(&self, place: u32) -> Option<Step> {
        if let Some(&[from, to]) = self.0.get(place as usize..place as usize + 2) {
            return Some(Step { from: from.into(), to: to.into(), place: place.wrapping_add(1) });
        }
        std::hint::cold_path();
        Some(Step { from: (*self.0.last()?).into(), to: (*self.0.first()?).into(), place: 0 })
    }

    /// Moves to another slot that is free. With none, the queue is full; unless it may `search`, also if the next
    /// one is not free.
    #[inline(always)]
    pub fn advance(&mut self, place: u32, ledger: &SlotLedger, search: bool) -> Option<Step> {
        if search {
            self.bring_forward(place, |slot| ledger.is_free(slot.into()))?;
        }
        self.step(place).filter(|step| step.to != step.from && ledger.is_free(step.to))
    }

    /// The same for a NIC that needs no slot kept in reserve, and so may stay where it is.
    #[inline(always)]
    pub fn any(&mut self, place: u32, ledger: &SlotLedger, search: bool) -> Option<Step> {
        self.advance(place, ledger, search).or_else(|| {
            let from = self.step(place)?.from;
            (search && ledger.is_free(from)).then_some(Step { from, to: from, place })
        })
    }

    /// Takes `out` out of the circle, and makes the free slot `spare` the next.
    pub fn exchange(&mut self, place: u32, out: u16, spare: u16) {
        if let Some(next) = self.bring_forward(place, |slot| slot == out) {
            *next = spare;
        }
    }

    /// Moves the first wanted slot after the current one right behind that.
    #[inline(never)]
    fn bring_forward(&mut self, place: u32, wanted: impl Fn(u16) -> bool) -> Option<&mut u16> {
        let count = self.0.len();
        let at = |distance: usize| (place as usize + distance) % count;
        let distance = (1..count).find(|&distance| wanted(self.0[at(distance)]))?;
        (1..distance).rev().for_each(|distance| self.0.swap(at(distance), at(distance + 1)));
        Some(&mut self.0[at(1)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_come_back_in_the_order_of_completion_and_one_stays_free() {
        let (ledger, mut queue) = (SlotLedger::new(8).unwrap(), (FreeList::new(4).unwrap(), 0));
        let post = |(list, place): &mut (FreeList, u32)| {
            let step = list.advance(*place, &ledger, true)?;
            ledger.occupy(step.from, 0);
            *place = step.place;
            Some(step.from)
        };
        assert_eq!([(); 4].map(|()| post(&mut queue)), [Some(0), Some(1), Some(2), None]);
        ledger.release(2);
        assert_eq!([(); 2].map(|()| post(&mut queue)), [Some(3), None]);
        ledger.release(1);
        ledger.release(0);
        assert_eq!([(); 3].map(|()| post(&mut queue)), [Some(2), Some(0), None]);
        queue.0.exchange(queue.1, 3, 6);
        ledger.release(3);
        assert_eq!([(); 2].map(|()| post(&mut queue)), [Some(1), None]);
        assert_eq!(queue.0.step(queue.1).unwrap().from, 6);
    }
}
