//! What the back ends of all ConnectX generations share.

mod completion;
mod recall;
mod receive;
mod send;

use std::sync::OnceLock;

pub use completion::*;
use ferroce_verbs_abi::*;
pub use recall::recall_transfer;
pub use receive::*;
pub use send::*;

use crate::Result;
use crate::device::Device;
use crate::hw::{Access, Mapping, page_size};
pub use crate::nic::check_size;
pub use crate::queue::Receiver;

/// The PCI vendor.
pub const MELLANOX: u16 = 0x15b3;

/// The size of the ring for `wanted` completions. One more entry is for the marker of a resize.
pub fn cq_entries(wanted: u32, most: u32) -> Result<u32> {
    // The caller explains it by the device's own limit, which may be lower.
    (wanted <= most).then(|| (wanted + 1).next_power_of_two()).ok_or(crate::Error(libc::EINVAL))
}

/// The NIC knows the first nine rates, in `verbs.h`'s order from 7 up. Others round up to one of those.
pub fn static_rate(rate: u8) -> u8 {
    let known = match u32::from(rate) {
        rate @ IBV_RATE_2_5_GBPS..=IBV_RATE_120_GBPS => rate,
        IBV_RATE_14_GBPS => IBV_RATE_20_GBPS,
        IBV_RATE_25_GBPS | IBV_RATE_28_GBPS => IBV_RATE_30_GBPS,
        IBV_RATE_50_GBPS | IBV_RATE_56_GBPS => IBV_RATE_60_GBPS,
        IBV_RATE_100_GBPS | IBV_RATE_112_GBPS => IBV_RATE_120_GBPS,
        _ => return 0,
    };
    (known - IBV_RATE_2_5_GBPS) as u8 + 7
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
