//! What the back ends of all ConnectX generations share.

mod blueflame;
mod completion;
mod receive;
mod send;
mod wqe_reader;

use std::sync::OnceLock;

pub use blueflame::BlueFlame;
pub use completion::*;
pub use receive::*;
pub use send::*;
pub use wqe_reader::{Segments, read_transfer};

use crate::Result;
use crate::device::Device;
use crate::hw::{Access, Mapping, page_size};

/// The PCI vendor.
pub const MELLANOX: u16 = 0x15b3;

/// The size of the ring for `wanted` completions. One more entry is for the marker of a resize.
pub fn cq_entries(wanted: u32, most: u32) -> Result<u32> {
    // The caller explains it by the device's own limit, which may be lower.
    (wanted <= most).then(|| (wanted + 1).next_power_of_two()).ok_or(crate::Error(libc::EINVAL))
}

/// A page of the device's file that is mapped on first use.
#[derive(Default)]
pub struct ReadOnlyPage(OnceLock<Mapping>);

impl ReadOnlyPage {
    pub fn map(&self, device: &Device, offset: u64) -> Result<&Mapping> {
        if let Some(mapping) = self.0.get() {
            return Ok(mapping);
        }
        let mapping = device.kernel.map(offset, page_size(), Access::Read)?;
        Ok(self.0.get_or_init(|| mapping))
    }
}

/// Reads the cycle counter, which is two registers.
pub fn read_cycles(page: &Mapping, offset: u64) -> Result<u64> {
    let half = |at| page.read32(offset as usize % page_size() + at).map(u32::from_be);
    let (high, low, high_again) = (half(0)?, half(4)?, half(0)?);
    // If the low half wrapped between the reads, it will not do so again for seconds.
    let low = if high == high_again { low } else { half(4)? };
    Ok(u64::from(high_again) << 32 | u64::from(low))
}
