//! Picks the slots of an SRQ.

use super::SlotLedger;
use crate::Result;
use crate::heap::Slots;

/// The slots in a circle, in the order of their last use. A request's place in it is its ordinal, so finding its slot
/// waits for no earlier load. From there come the unused slots and then the oldest request, which is the likeliest
/// to have completed: a search is as short as the disorder.
///
/// A NIC may need one free slot in `reserve`, behind the one that is used. With none, the two are the same.
pub struct FreeList(Slots<u16>);

impl FreeList {
    /// The slots below `in_use`, a power of two, take turns.
    pub fn new(in_use: u32) -> Result<Self> {
        let mut list = Self(Slots::new(in_use)?);
        list.0.all_mut().iter_mut().enumerate().for_each(|(place, slot)| *slot = place as u16);
        Ok(list)
    }

    /// What gives the slot at a place.
    #[inline(always)]
    pub fn circle(&self) -> impl Fn(u32) -> u32 + Copy {
        let (circle, mask) = (self.0.all(), self.0.mask());
        #[inline(always)]
        move |place| circle[(place & mask) as usize].into()
    }

    /// Makes the slot in reserve for a request a free one, if there is any.
    pub fn search(&mut self, ordinal: u32, reserve: u32, ledger: &SlotLedger) {
        self.bring_forward(ordinal, reserve, |slot| ledger.is_free(slot));
    }

    /// Takes `out` out of the circle, and makes the free slot `spare` the one in reserve for the next request.
    pub fn exchange(&mut self, ordinal: u32, out: u16, spare: u16) {
        if let Some(reserve) = self.bring_forward(ordinal, 1, |slot| slot == out.into()) {
            *reserve = spare;
        }
    }

    /// Moves the first wanted slot from the reserve's place on to that place.
    #[inline(never)]
    fn bring_forward(
        &mut self,
        ordinal: u32,
        reserve: u32,
        wanted: impl Fn(u32) -> bool,
    ) -> Option<&mut u16> {
        let (mask, circle) = (self.0.mask(), self.0.all_mut());
        let at = |distance: u32| (ordinal.wrapping_add(distance) & mask) as usize;
        let distance = (reserve..=mask).find(|&distance| wanted(circle[at(distance)].into()))?;
        (reserve..distance).rev().for_each(|distance| circle.swap(at(distance), at(distance + 1)));
        circle.get_mut(at(reserve))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post((list, ordinal): &mut (FreeList, u32), reserve: u32, ledger: &SlotLedger) -> Option<u32> {
        list.search(*ordinal, reserve, ledger);
        ledger.is_free(list.circle()(*ordinal + reserve)).then_some(())?;
        let slot = list.circle()(std::mem::replace(ordinal, *ordinal + 1));
        ledger.entries()[slot as usize].occupy(0);
        Some(slot)
    }

    #[test]
    fn slots_come_back_in_the_order_of_completion_and_one_stays_free() {
        let (ledger, mut queue) = (SlotLedger::new(8).unwrap(), (FreeList::new(4).unwrap(), 0));
        assert_eq!([(); 4].map(|()| post(&mut queue, 1, &ledger)), [Some(0), Some(1), Some(2), None]);
        ledger.release(2);
        assert_eq!([(); 2].map(|()| post(&mut queue, 1, &ledger)), [Some(3), None]);
        ledger.release(1);
        ledger.release(0);
        assert_eq!([(); 3].map(|()| post(&mut queue, 1, &ledger)), [Some(2), Some(0), None]);
        queue.0.exchange(queue.1, 3, 6);
        ledger.release(3);
        assert_eq!([(); 2].map(|()| post(&mut queue, 1, &ledger)), [Some(1), None]);
        assert_eq!(queue.0.circle()(queue.1), 6);
    }

    #[test]
    fn without_a_reserve_every_slot_is_used() {
        let (ledger, mut queue) = (SlotLedger::new(2).unwrap(), (FreeList::new(2).unwrap(), 0));
        assert_eq!([(); 3].map(|()| post(&mut queue, 0, &ledger)), [Some(0), Some(1), None]);
        ledger.release(1);
        assert_eq!([(); 2].map(|()| post(&mut queue, 0, &ledger)), [Some(1), None]);
    }
}
