//! The NIC's cycle counter, and its conversion to the time of day. Both pages are mapped on first use.

use std::mem::offset_of;
use std::sync::atomic::{Ordering::Acquire, fence};

use ferroce_kernel_abi::mlx5::*;

use super::Mlx5;
use crate::hw::Mapping;
use crate::nic::connectx::{ReadOnlyPage, read_cycles};
use crate::{Error, Result};

#[derive(Default)]
pub struct Clocks {
    counter: ReadOnlyPage,
    conversion: ReadOnlyPage,
}

/// The page in which the kernel keeps the conversion.
#[derive(Clone, Copy)]
pub struct Conversion(&'static Mapping);

fn map_once<'a>(cell: &'a ReadOnlyPage, nic: &Mlx5, command: u32, index: u32) -> Result<&'a Mapping> {
    cell.map(nic.device, Mlx5::page_offset(command, index))
}

impl Clocks {
    pub fn cycles(&self, nic: &Mlx5) -> Result<u64> {
        if !nic.has(MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET) {
            return Err(Error::UNSUPPORTED);
        }
        let page = map_once(&self.counter, nic, MLX5_IB_MMAP_CORE_CLOCK, 0)?;
        read_cycles(page, nic.limits.hca_core_clock_offset)
    }

    pub fn conversion(&'static self, nic: &Mlx5) -> Result<Conversion> {
        if nic.limits.clock_info_versions & 1 << MLX5_IB_CLOCK_INFO_V1 == 0 {
            return Err(Error::UNSUPPORTED);
        }
        map_once(&self.conversion, nic, MLX5_IB_MMAP_CLOCK_INFO, MLX5_IB_CLOCK_INFO_V1).map(Conversion)
    }
}

impl Conversion {
    /// The kernel's values, read under its sequence lock.
    fn snapshot(self) -> mlx5_ib_clock_info {
        let sequence = || self.0.read32(offset_of!(mlx5_ib_clock_info, sign)).unwrap_or(0);
        loop {
            let before = sequence();
            fence(Acquire);
            let values = self.0.read().unwrap_or_default();
            fence(Acquire);
            if before & MLX5_IB_CLOCK_INFO_KERNEL_UPDATING == 0 && before == sequence() {
                return values;
            }
            std::hint::spin_loop();
        }
    }

    /// The time of day of a timestamp, which may be a little older or newer than the kernel's last update.
    pub fn nanoseconds(self, timestamp: u64) -> u64 {
        let clock = self.snapshot();
        let span = |from: u64, to: u64| to.wrapping_sub(from) & clock.mask;
        let scaled = |cycles: u64| cycles.wrapping_mul(clock.mult.into());
        match span(clock.cycles, timestamp) {
            ahead if ahead <= clock.mask / 2 => {
                clock.nsec.wrapping_add(scaled(ahead).wrapping_add(clock.frac).wrapping_shr(clock.shift))
            }
            _ => {
                let behind = scaled(span(timestamp, clock.cycles)).wrapping_sub(clock.frac);
                clock.nsec.wrapping_sub(behind.wrapping_shr(clock.shift))
            }
        }
    }
}
