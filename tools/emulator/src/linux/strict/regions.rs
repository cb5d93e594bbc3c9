//! Notices when the memory of a region is unmapped or replaced.
//!
//! A card keeps using the pages that were pinned, and the emulator can only use addresses. Hooks on `munmap` would miss
//! what `free` does inside the C library. So registration locks pages of the region. Pages that are mapped there later
//! are not locked, and the process's `VmLck`, which is quick to read, says when to look for them in `smaps`.

use std::collections::HashMap;
use std::ops::Range;

use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::mm::{MsyncFlags, mlock, msync, munlock};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::StrictCard;
use crate::device::Span;
use crate::fabric::strict::LockedPages;
use crate::fabric::{Access, Key, KeyKind, ProcessId};
use crate::linux::memory::pages_of;
use crate::linux::peers::{directory_in_proc, open_in_proc};
use crate::read_text;
use crate::{Errno, report};

/// A region of up to this many pages has all of them locked, while the budget is ample.
const SMALL_REGION_PAGES: usize = 256;
/// Each locked page can cost two of the 65,530 mappings that Linux allows a process by default.
const MOST_PAGES: usize = 8192;

/// What one process knows of locked pages.
#[derive(Default)]
pub(super) struct Regions {
    /// For each page of its own that it has locked, the number of regions that it did so for.
    users: HashMap<u64, u32>,
    has_warned: bool,
    /// For each process that it has looked at, its directory in `/proc` and the time of the last look.
    looked: HashMap<ProcessId, (Option<String>, u64)>,
}

/// The addresses of a region's locked pages.
fn locked_pages(key: &Key) -> impl Iterator<Item = u64> + use<> {
    let pages = pages_of(key.target, key.length).ok().filter(|_| key.locked != LockedPages::None);
    let (range, page) = (pages.map_or(0..0, |pages| pages.range()), page_size());
    let to_last = ((range.end - range.start) as usize).saturating_sub(page).max(page);
    range.step_by(if key.locked == LockedPages::All { page } else { to_last })
}

fn is_locked(page: u64) -> bool {
    // SAFETY: on Linux these flags only test for a lock.
    unsafe { msync(page as _, page_size(), MsyncFlags::ASYNC | MsyncFlags::INVALIDATE) == Err(Errno::BUSY) }
}

/// The `VmLck` of the process with this directory in `/proc`. One that is ending has none.
fn locked_kib(directory: &str) -> Option<u64> {
    let status = read_text(&format!("/proc/{directory}/status"));
    status.split_once("\nVmLck:")?.1.split_whitespace().next()?.parse().ok()
}

/// The locked mappings of the process with this directory in `/proc`, from the lowest up.
fn locked_ranges(directory: &str) -> Option<Vec<Range<u64>>> {
    let (file, mut bytes) = (open_in_proc(&format!("{directory}/smaps"), OFlags::RDONLY).ok()?, Vec::new());
    loop {
        bytes.reserve(1 << 16);
        if rustix::io::read(&file, spare_capacity(&mut bytes)).ok()? == 0 {
            break;
        }
    }
    let (mut mapping, mut locked) = (0..0, Vec::new());
    for line in String::from_utf8_lossy(&bytes).lines() {
        let mut words = line.split_whitespace();
        let first = words.next()?;
        if let Some((start, end)) = first.split_once('-') {
            mapping = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        } else if first == "VmFlags:" && words.any(|flag| flag == "lo") {
            locked.push(mapping.clone());
        }
    }
    Some(locked)
}

impl StrictCard<'_> {
    /// Locks pages of a region of this process that has just been registered.
    pub fn watch_region(&mut self, number: u32) {
        let mut key = Key { locked: LockedPages::None, lost: [0; 2], ..self.fabric.keys[number] };
        self.fabric.keys[number] = key;
        let is_pinned = key.kind == KeyKind::Region && !key.access.contains(Access::ON_DEMAND);
        let Some(pages) = pages_of(key.target, key.length).ok().filter(|_| is_pinned) else { return };
        // Before the new locks hide what older regions at these addresses have lost.
        self.find_lost_pages(self.host.me);

        // The other half of the limit is left to the program.
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let (budget, regions) =
            ((limit as usize / 2 / page_size()).min(MOST_PAGES), &mut self.strict.regions);
        let count = pages.length / page_size();
        let takes_all = count <= SMALL_REGION_PAGES && regions.users.len() + count <= budget / 2;
        key.locked = if takes_all { LockedPages::All } else { LockedPages::FirstAndLast };
        let new: Vec<_> = locked_pages(&key).filter(|page| !regions.users.contains_key(page)).collect();
        if regions.users.len() + new.len() > budget {
            if !std::mem::replace(&mut regions.has_warned, true) {
                let cause = if budget < MOST_PAGES { "`ulimit -l` is too low" } else { "there are too many" };
                report(format!("--strict cannot check further regions for replaced memory: {cause}"));
            }
            return;
        }
        // A program that has locked a page itself may also unlock it.
        if new.into_iter().any(is_locked) {
            return;
        }
        locked_pages(&key).for_each(|page| *regions.users.entry(page).or_default() += 1);
        // Huge pages and devices' memory take no lock, and `mlock` does not say so.
        // SAFETY: a lock changes neither the contents nor the layout of memory.
        if locked_pages(&key).all(|page| unsafe { mlock(page as _, page_size()) }.is_ok() && is_locked(page))
        {
            self.fabric.keys[number] = key;
        } else {
            self.unlock(&key);
        }
        self.note_locked_total();
    }

    /// Undoes [`Self::watch_region`], before the region's record is removed.
    pub fn unwatch_region(&mut self, number: u32) {
        let key = self.fabric.keys[number];
        self.stop_watching(&key);
    }

    /// A region has been registered again, for other memory.
    pub fn watch_moved_region(&mut self, number: u32, old: &Key) {
        self.fabric.keys[number].locked = LockedPages::None;
        self.stop_watching(old);
        self.watch_region(number);
    }

    fn stop_watching(&mut self, key: &Key) {
        if key.locked != LockedPages::None {
            self.find_lost_pages(self.host.me);
            self.unlock(key);
            self.note_locked_total();
        }
    }

    /// The program is deregistering a region.
    pub fn check_deregistration(&mut self, number: u32) {
        self.check_sends_without(self.fabric.keys[number].value(number));
    }

    fn unlock(&mut self, key: &Key) {
        let users = &mut self.strict.regions.users;
        for page in locked_pages(key) {
            if users.get_mut(&page).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
                users.remove(&page);
                // SAFETY: unlocking changes neither the contents nor the layout of memory.
                let _ = unsafe { munlock(page as _, page_size()) };
            }
        }
    }

    fn note_locked_total(&mut self) {
        self.fabric.processes[self.host.me.slot()].strict.locked_kib = locked_kib("thread-self").unwrap_or(0);
    }

    /// Brings [`Key::lost`] up to date for all regions of a process.
    fn find_lost_pages(&mut self, owner: ProcessId) -> Option<()> {
        let (shared, me) = (&self.host.kernel.shared, self.host.me);
        let looked = self.strict.regions.looked.entry(owner);
        let (directory, time) = looked.or_insert_with(|| (directory_in_proc(shared, me, owner), 0));
        *time = crate::now();
        let (directory, known) =
            (directory.as_deref()?, &mut self.fabric.processes[owner.slot()].strict.locked_kib);
        let total = locked_kib(directory).filter(|total| total != known)?;
        // If the total has moved meanwhile, the list may be cut short.
        let locked = locked_ranges(directory).filter(|_| locked_kib(directory) == Some(total))?;
        *known = total;
        let is_lost = |page: &u64| {
            locked
                .get(locked.partition_point(|range| range.end <= *page))
                .is_none_or(|range| range.start > *page)
        };
        for number in self.fabric.keys.owned_by(owner) {
            let key = &mut self.fabric.keys[number];
            for page in locked_pages(key).filter(is_lost) {
                let [start, end] = key.lost;
                key.lost =
                    [if end == 0 { page } else { start.min(page) }, end.max(page + page_size() as u64)];
            }
        }
        Some(())
    }

    /// Whether a span's pages are no longer those that were registered under `key`, as of the time `since` or later.
    pub(super) fn is_replaced(&mut self, owner: ProcessId, key: u32, span: Span, since: u64) -> bool {
        let region = self.fabric.key(key).map(|found| if found.is_window() { found.region } else { key });
        let is_watched =
            |&region: &u32| self.fabric.key(region).is_some_and(|key| key.locked != LockedPages::None);
        let Some(region) = region.filter(is_watched) else { return false };
        if self.strict.regions.looked.get(&owner).is_none_or(|&(_, time)| time < since) {
            self.find_lost_pages(owner);
        }
        let ([start, end], range) = (self.fabric.keys[region >> 8].lost, span.range());
        start.max(range.start) < end.min(range.end)
    }
}
