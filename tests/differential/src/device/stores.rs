//! Doorbell records and stores to BAR pages, in the order in which the provider made them.

use super::trap::{self, PAGE_BYTES, WIDEST_STORE};
use super::{format, hns};
use crate::model::Family;
use crate::transcript::{cover, note};
use ferroce_emulator::probe::Layout;
use ferroce_kernel_abi::hns::DOORBELL_OFFSET;
use std::collections::HashMap;
use std::ops::Range;

/// Written where a store is about to go, so that the bytes it changes show its width. No test data has this word.
const POISON: [u8; 4] = [0x9d, 0x3b, 0xe1, 0x57];

/// Bytes of this process that a provider or the device may change between two looks.
pub struct Raw(pub Range<usize>);

impl Raw {
    /// What one store at `address` could reach.
    pub fn reach(address: usize) -> Self {
        Self(address..(address + WIDEST_STORE).min((address + 1).next_multiple_of(PAGE_BYTES)))
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: ranges come from the emulator's layouts of live queues, or from a fault in one.
        unsafe { std::slice::from_raw_parts(self.0.start as *const u8, self.0.len()) }.to_vec()
    }

    pub fn change(&self, change: impl FnOnce(&mut [u8])) {
        // SAFETY: the range is in a live queue, as for `read`. The provider is stopped, and the device is idle.
        change(unsafe { std::slice::from_raw_parts_mut(self.0.start as *mut u8, self.0.len()) });
    }
}

struct Record {
    name: String,
    place: Raw,
    last: Vec<u8>,
}

#[derive(Default)]
pub struct Stores {
    bars: Vec<Range<usize>>,
    records: Vec<Record>,
    /// Adjacent stores in rising order are one run, so that their width makes no difference.
    run: Option<(usize, Vec<u8>)>,
    /// The bytes that [`POISON`] has replaced for the current store.
    covered: Vec<u8>,
    /// For each BlueFlame register, the address that was written last.
    last_halves: HashMap<usize, usize>,
    /// An injected fault: stores to BAR pages are undone.
    pub losing: bool,
    /// The episode's QPs are UD.
    pub datagrams: bool,
    pub writer: hns::Writer,
    /// A polling call is under way. Its CQ's record is written down when it returns.
    pub polling: bool,
}

impl Stores {
    pub fn add_bar(&mut self, range: Range<usize>) {
        self.last_halves.retain(|register, _| !range.contains(register));
        trap::guard(range.clone(), true);
        self.bars.retain(|bar| bar.end <= range.start || range.end <= bar.start);
        self.bars.push(range);
    }

    /// Follows the records of a QP and of its CQs.
    pub fn follow(&mut self, family: Family, layout: &Layout) {
        for (name, place) in format::records(family, layout) {
            if !self.records.iter().any(|record| record.place.0 == place) {
                self.records.push(Record { name, last: Vec::new(), place: Raw(place) });
            }
        }
        self.catch_up(family);
    }

    pub fn forget_records(&mut self) {
        self.records.clear();
    }

    /// Writes down the finished run, and then the records that have changed.
    pub fn catch_up(&mut self, family: Family) {
        if let Some((address, mut bytes)) = self.run.take() {
            cover(if bytes.len() > 8 { "doorbells that carry the WQE" } else { "plain doorbells" });
            let place = match format::blueflame_half(family, address, bytes.len()) {
                // Which register a QP gets is the provider's choice. That its halves take turns is not.
                Some(half) => {
                    let last = self.last_halves.insert(address & !(2 * half - 1), address);
                    let turn = if last.is_some_and(|last| (last ^ address) & half == 0) {
                        "the same"
                    } else {
                        "the other"
                    };
                    format!("{:#x} in {turn} half of a BlueFlame register", address % half)
                }
                // The emulator checks that only a QP's own doorbells go to its window, and copies of its WQEs.
                None if family == Family::Hns => {
                    bytes = hns::doorbell(&bytes, self.writer);
                    let is_window =
                        self.bars.iter().any(|bar| bar.start == address && bar.len() > PAGE_BYTES);
                    format!("{:#x}", if is_window { DOORBELL_OFFSET } else { address % PAGE_BYTES })
                }
                None => format!("{:#x}", address % PAGE_BYTES),
            };
            note!("store at {place}: {}", format::pushed(family, &bytes, self.datagrams));
        }
        for record in self.records.iter_mut().filter(|_| !self.polling) {
            let now = record.place.read();
            if now != record.last {
                note!("record of {}: {}", record.name, hex::encode(&now));
                record.last = now;
            }
        }
    }

    /// A store is about to go to `address`. False if that is in no BAR page.
    pub fn before(&mut self, family: Family, address: usize) -> bool {
        if !self.bars.iter().any(|bar| bar.contains(&address)) {
            return false;
        }
        let continues = self.run.as_ref().is_some_and(|(start, bytes)| start + bytes.len() == address);
        if !continues || self.records.iter().any(|record| record.place.read() != record.last) {
            self.catch_up(family);
        }
        self.covered = Raw::reach(address).read();
        Raw::reach(address).change(|bytes| {
            bytes.iter_mut().zip(POISON.iter().cycle()).for_each(|(byte, poison)| *byte = *poison)
        });
        true
    }

    pub fn after(&mut self, address: usize) {
        let bytes = Raw::reach(address).read();
        let words = bytes.chunks(4).rposition(|word| word != POISON).map_or(0, |last| last + 1);
        let width = if self.losing { 0 } else { words * 4 };
        Raw::reach(address).change(|bytes| bytes[width..].copy_from_slice(&self.covered[width..]));
        if width > 0 {
            self.run.get_or_insert((address, Vec::new())).1.extend(&bytes[..width]);
        }
    }
}
