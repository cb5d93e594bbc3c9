//! The send doorbell that takes a whole WQE, so that the NIC need not fetch it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::connectx::{BLOCK_BYTES, SEGMENT_BYTES};

use crate::hw::{BlockRegister, Mapping, Ring, Segment, barrier};
use crate::{Error, Result};

const WQEBB: u32 = BLOCK_BYTES as u32;

/// A write-combined register of two halves, which take turns. Its user sees to it that it has one writer at a time.
#[repr(C)]
pub struct BlueFlame {
    /// The offset of the half whose turn it is.
    turn: AtomicU32,
    /// The size of a half. It is zero in a register that takes only doorbells, and so any number of writers.
    half: u32,
    register: BlockRegister,
}

impl BlueFlame {
    /// The register of `bytes` at `offset`, or with none a plain doorbell.
    pub fn new(page: &Mapping, offset: usize, bytes: u32) -> Result<Self> {
        if bytes != 0 && bytes < 2 * WQEBB {
            return Err(Error::BAD_ANSWER);
        }
        Ok(Self { turn: 0.into(), half: bytes / 2, register: page.block_register(offset, bytes.max(WQEBB))? })
    }

    /// Whether a WQE of so many `bytes` fits, and has more to say than a doorbell.
    #[inline(always)]
    pub fn takes(&self, bytes: u32) -> bool {
        bytes > SEGMENT_BYTES as u32 && bytes <= self.half
    }

    /// Lets `write` store to the half whose turn it is. The closing barrier must come before any unlock, or the next
    /// writer's stores could mix with these.
    #[inline(always)]
    fn in_turn(&self, write: impl FnOnce(u32)) {
        let half = self.turn.load(Relaxed);
        self.turn.store(half ^ self.half, Relaxed);
        barrier::write_combining();
        write(half);
        barrier::write_combining();
    }

    /// Writes the WQE of `bytes` at `offset` in `ring`, which the register [`Self::takes`]. `first` is its first WQEBB.
    #[inline(always)]
    pub fn write_wqe(&self, first: [Segment; 4], ring: &Ring, offset: u32, bytes: u32) {
        self.in_turn(
            #[inline(always)]
            |half| {
                self.register.write_block(half, first);
                let mut at = WQEBB;
                while at < bytes {
                    self.register.write_block(half + at, ring.entry(offset.wrapping_add(at)).segments());
                    at += WQEBB;
                }
            },
        );
    }

    /// Writes the first eight bytes of a WQE, on which the NIC fetches all up to that WQE.
    #[inline(always)]
    pub fn write_doorbell(&self, ctrl: u64) {
        self.in_turn(|half| self.register.write64(half, ctrl));
    }
}
