//! A sparse table of records that processes own.

use std::ops::{Index, IndexMut};
use std::sync::atomic::{Ordering, compiler_fence};

use zerocopy::FromZeros;

use super::ProcessId;
use crate::report;
use crate::{Errno, Result};

/// Cards keep the lowest numbers for themselves.
const FIRST: u32 = 0x100;
/// Numbers rotate over at least this many slots, so that a stale number seldom finds a new record.
const ROTATION: u32 = 4096;

/// Records by number. The number is the one that the NIC and the program see.
#[derive(FromZeros)]
pub struct Table<T, const N: usize> {
    cursor: u32,
    /// How many records are in use. It is approximate, since a process can be killed while it changes.
    live: u32,
    end: u32,
    owners: [ProcessId; N],
    records: [T; N],
}

impl<T, const N: usize> Table<T, N> {
    /// How many records it holds.
    pub const CAPACITY: u32 = N as u32 - FIRST;

    /// Finds a free number. It is not reserved: call [`Self::put`] before the fabric is unlocked.
    pub fn vacant(&mut self) -> Result<u32> {
        let window = (FIRST + ROTATION + 2 * self.live).min(N as u32);
        let start = self.cursor.clamp(FIRST, window);
        let mut candidates = (start..window).chain(FIRST..start).chain(window..N as u32);
        let number = candidates.find(|&number| self.owner(number).is_none()).ok_or_else(|| {
            let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            report(format!("the fabric is full: it holds at most {} records of kind {kind}", Self::CAPACITY));
            Errno::NOMEM
        })?;
        self.cursor = number + 1;
        Ok(number)
    }

    /// Hands out numbers from the lowest again.
    pub fn rewind(&mut self) {
        self.cursor = 0;
    }

    /// Fills a vacant slot.
    pub fn put(&mut self, number: u32, owner: ProcessId, record: T) {
        self.records[number as usize] = record;
        self.end = self.end.max(number + 1);
        self.live += 1;
        compiler_fence(Ordering::SeqCst);
        self.owners[number as usize] = owner;
    }

    /// Stores a record under a new number.
    pub fn insert(&mut self, owner: ProcessId, record: T) -> Result<u32> {
        let number = self.vacant()?;
        self.put(number, owner, record);
        Ok(number)
    }

    /// Frees a number.
    pub fn remove(&mut self, number: u32) {
        self.owners[number as usize] = ProcessId::NONE;
        self.live = self.live.saturating_sub(1);
    }

    /// Frees every number that `owner` has.
    pub fn remove_all(&mut self, owner: ProcessId) {
        for number in self.owned_by(owner) {
            self.remove(number);
        }
    }

    /// The process that has this number, if any does.
    pub fn owner(&self, number: u32) -> Option<ProcessId> {
        self.owners.get(number as usize).copied().filter(|&owner| owner != ProcessId::NONE)
    }

    /// The record, if the number is in use.
    pub fn get(&self, number: u32) -> Option<&T> {
        self.owner(number).map(|_| &self[number])
    }

    /// Every record in use, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (FIRST..self.end).filter_map(|number| Some((number, self.get(number)?)))
    }

    /// The numbers of the records that satisfy `wanted`.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        self.iter().filter(|(_, record)| wanted(record)).map(|(number, _)| number).collect()
    }

    /// The numbers that `owner` has.
    pub fn owned_by(&self, owner: ProcessId) -> Vec<u32> {
        (FIRST..self.end).filter(|&number| self.owners[number as usize] == owner).collect()
    }
}

impl<T, const N: usize> Index<u32> for Table<T, N> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.records[number as usize]
    }
}

impl<T, const N: usize> IndexMut<u32> for Table<T, N> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        &mut self.records[number as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_rotate_and_a_full_table_refuses() {
        let mut table = Table::<u8, 6000>::new_zeroed();
        let first = table.insert(ProcessId::FABRIC, 1).unwrap();
        table.remove(first);
        assert_ne!(table.vacant(), Ok(first));
        let count = std::iter::from_fn(|| table.insert(ProcessId::FABRIC, 2).ok()).count();
        assert_eq!((count, table.iter().count(), table.vacant()), (6000 - 256, count, Err(Errno::NOMEM)));
        table.remove(first + 7);
        assert_eq!((table.get(first + 7), table.get(u32::MAX)), (None, None));
        assert_eq!(table.vacant(), Ok(first + 7));
    }
}
