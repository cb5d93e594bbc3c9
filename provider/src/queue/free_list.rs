//! Picks the slots of an SRQ.

use super::SlotLedger;
use crate::{Result, heap};

/// The slots in a circle, in the order of their last use. After the current one come the unused slots and
/// then the oldest request, which is the likeliest to have completed: a search is as short as the disorder.
///
/// The poster keeps the current place. Moving on from it waits for no load, as following links would. The places start at 1:
/// before them is room for a copy of the last, so that a slot's successor is always right behind it.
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
    /// The slots below `in_use` in their order, and the place of the first.
    pub fn at_first(in_use: u32) -> Result<(Self, u32)> {
        Ok((Self(heap::collect((0..in_use + 1).map(|place| place.wrapping_sub(1) as u16))?), 1))
    }

    /// The same with the place of the last.
    pub fn before_first(in_use: u32) -> Result<(Self, u32)> {
        Ok((Self::at_first(in_use)?.0, in_use))
    }

    /// Moves to another slot that is free. With none, the queue is full; unless it may `search`, also if the next
    /// one is not free.
    #[inline(always)]
    pub fn advance(&mut self, place: u32, ledger: &SlotLedger, search: bool) -> Option<Step> {
        if search {
            self.bring_forward(place, |slot| ledger.is_free(slot.into()))?;
        }
        let mut next = place as usize + 1;
        if next >= self.0.len() {
            std::hint::cold_path();
            let [copy, _, .., last] = &mut *self.0 else { return None };
            (*copy, next) = (*last, 1);
        }
        let (to, from) = (u32::from(*self.0.get(next)?), u32::from(self.0[next - 1]));
        ledger.is_free(to).then_some(Step { from, to, place: next as u32 })
    }

    /// The same for a NIC that needs no slot kept in reserve, and so may stay where it is.
    #[inline(always)]
    pub fn any(&mut self, place: u32, ledger: &SlotLedger, search: bool) -> Option<Step> {
        match self.advance(place, ledger, search) {
            None if search => {
                let from = u32::from(*self.0.get(place as usize)?);
                ledger.is_free(from).then_some(Step { from, to: from, place })
            }
            step => step,
        }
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
        let count = self.0.len() - 1;
        let at = |distance: usize| (place as usize - 1 + distance) % count + 1;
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
        let (ledger, mut queue) = (SlotLedger::new(8).unwrap(), FreeList::at_first(4).unwrap());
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
        assert_eq!(queue.0.0[queue.1 as usize], 6);
    }
}
