//! Where the CPU finds the bytes that an SGE names.
//!
//! A NIC may return a short message inside its CQE, and leave the copy to the provider. An SGE's address is the CPU's
//! own for nearly every region. Only the others are listed here.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{OnceLock, PoisonError, RwLock, RwLockWriteGuard};

use ferroce_verbs_abi::ibv_sge;

use crate::Result;
use crate::hw::Mapping;

/// How many deregistered regions stay listed, for CQEs that have not been polled yet.
const MOST_DEREGISTERED: usize = 4096;

/// Where some bytes are.
#[derive(Clone)]
pub enum CpuAddress {
    /// At this address of the process.
    Host(u64),
    /// At this offset of a mapping of the NIC's own memory.
    DeviceMemory(Mapping, usize),
    /// In the null region, which discards what is written.
    Null,
    /// In a dma-buf or in another process.
    Unreachable,
}

/// A region that SGEs do not name by the CPU's addresses.
pub struct Translation {
    /// What SGEs call its first byte.
    pub iova: u64,
    pub length: u64,
    pub start: CpuAddress,
}

#[derive(Default)]
struct Regions {
    /// None for a region that has been deregistered.
    by_lkey: HashMap<u32, Option<Translation>>,
    deregistered: usize,
}

#[derive(Default)]
pub struct LkeyMap {
    /// Has [`filter_bit`] of each lkey that is or was listed. Other lkeys need no lock.
    filter: AtomicU64,
    null_lkey: OnceLock<u32>,
    has_unreachable: AtomicBool,
    regions: RwLock<Regions>,
}

#[inline(always)]
fn filter_bit(lkey: u32) -> u64 {
    1 << (lkey.wrapping_mul(0x9e37_79b9) >> 26)
}

impl LkeyMap {
    fn regions(&self) -> RwLockWriteGuard<'_, Regions> {
        self.regions.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether an SGE with this lkey may need [`Self::translate`].
    #[inline(always)]
    pub fn may_list(&self, lkey: u32) -> bool {
        // Relaxed: a program learns an lkey, and so can post it, only after it was added.
        self.filter.load(Relaxed) & filter_bit(lkey) != 0
    }

    /// Whether the context has had a region that the CPU cannot reach. Its new QPs then ask for no data in CQEs.
    pub fn has_unreachable(&self) -> bool {
        self.has_unreachable.load(Relaxed)
    }

    /// Notes that there are such regions.
    pub fn expect_unreachable(&self) {
        self.has_unreachable.store(true, Relaxed);
    }

    pub fn add_null(&self, lkey: u32) {
        self.null_lkey.get_or_init(|| lkey);
        self.filter.fetch_or(filter_bit(lkey), Relaxed);
    }

    /// Notes a region that has just got `lkey`. An ordinary one has no `translation`.
    pub fn add(&self, lkey: u32, translation: Option<Translation>) -> Result<()> {
        let Some(translation) = translation else {
            if self.may_list(lkey) {
                self.regions().by_lkey.remove(&lkey);
            }
            return Ok(());
        };
        if matches!(translation.start, CpuAddress::Unreachable) {
            self.expect_unreachable();
        }
        let regions = &mut self.regions().by_lkey;
        regions.try_reserve(1)?;
        regions.insert(lkey, Some(translation));
        self.filter.fetch_or(filter_bit(lkey), Relaxed);
        Ok(())
    }

    /// Notes that a region is being deregistered. A CQE may still name it, and its memory may be gone by then.
    /// Returns what it was added with.
    pub fn deregister(&self, lkey: u32) -> Option<Translation> {
        self.may_list(lkey).then_some(())?;
        let Regions { by_lkey, deregistered } = &mut *self.regions();
        if *deregistered >= MOST_DEREGISTERED.max(by_lkey.len() / 2) {
            by_lkey.retain(|_, region| region.is_some());
            *deregistered = 0;
        }
        by_lkey.get_mut(&lkey)?.take().inspect(|_| *deregistered += 1)
    }

    /// Where the bytes of `sge` are.
    #[cold]
    pub fn translate(&self, sge: ibv_sge) -> CpuAddress {
        if self.null_lkey.get() == Some(&sge.lkey) {
            return CpuAddress::Null;
        }
        let regions = self.regions.read().unwrap_or_else(PoisonError::into_inner);
        let region = match regions.by_lkey.get(&sge.lkey) {
            None => return CpuAddress::Host(sge.addr),
            Some(None) => return CpuAddress::Unreachable,
            Some(Some(region)) => region,
        };
        let offset = sge.addr.wrapping_sub(region.iova);
        match &region.start {
            _ if offset.saturating_add(sge.length.into()) > region.length => CpuAddress::Unreachable,
            CpuAddress::Host(start) => CpuAddress::Host(start.wrapping_add(offset)),
            CpuAddress::DeviceMemory(mapping, start) => {
                CpuAddress::DeviceMemory(mapping.clone(), start + offset as usize)
            }
            other => other.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lkey_is_translated_only_while_its_region_lives() {
        let map = LkeyMap::default();
        let host = |addr, length| match map.translate(ibv_sge { addr, length, lkey: 7 }) {
            CpuAddress::Host(address) => Some(address),
            _ => None,
        };
        assert!(!map.may_list(7));
        map.add(7, Some(Translation { iova: 0x1000, length: 64, start: CpuAddress::Host(0x9000) })).unwrap();
        assert!(map.may_list(7) && !map.has_unreachable());
        assert_eq!([host(0x1030, 16), host(0x1031, 16), host(0xfff, 1)], [Some(0x9030), None, None]);
        map.deregister(7);
        assert_eq!(host(0x1030, 16), None);
        map.add(7, None).unwrap();
        assert_eq!(host(0x1030, 16), Some(0x1030));
    }
}
