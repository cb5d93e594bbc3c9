//! What the models of all ConnectX generations share.

mod cq;
mod wqe;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use cq::*;
use ferroce_kernel_abi::connectx::{BLOCK_BYTES, MOST_SEGMENTS, SEGMENT_BYTES};
pub use wqe::*;

use crate::device::DmaRead;
use crate::device::Malformed;
use crate::{Result, WqeBytes};

/// The clock runs at 125 MHz, so that its cycles convert to nanoseconds exactly.
pub const NANOSECONDS_PER_CYCLE: u64 = 8;

/// `bf_reg_size` of mlx4 and mlx5. A register has two halves, which doorbells use in turn.
pub const BLUEFLAME_BYTES: usize = 512;
const HALF_REGISTER_WORDS: usize = BLUEFLAME_BYTES / 2 / 8;

pub fn cycles() -> u64 {
    crate::now() / NANOSECONDS_PER_CYCLE
}

/// A word of a doorbell record.
#[inline(always)]
pub fn record(memory: &dyn DmaRead, address: u64, word: usize) -> Result<u32> {
    memory.get(address + 4 * word as u64).map(u32::from_be)
}

pub fn unreadable(_: crate::Errno) -> Malformed {
    Malformed::new("ring or doorbell record", "cannot be read")
}

/// Clears a register that holds a doorbell of the queue `is_ours` accepts, and gives that doorbell.
pub fn take(register: &AtomicU64, is_ours: impl Fn(u64) -> bool) -> Option<u64> {
    let ours = |word: u64| is_ours(u64::from_be(word)).then_some(0);
    register.fetch_update(SeqCst, SeqCst, ours).ok().map(u64::from_be)
}

/// Clears the halves of BlueFlame registers that hold a WQE of this QP, and gives as many blocks of one as it names.
#[inline(always)]
pub fn take_blueflame(registers: &[AtomicU64], qpn: u32) -> Option<WqeBytes> {
    let mut written = None;
    for half in registers.as_chunks::<HALF_REGISTER_WORDS>().0 {
        let Some(first) = take(&half[0], |word| word as u32 >> 8 == qpn) else { continue };
        let length = (first as u32 & MOST_SEGMENTS) as usize * SEGMENT_BYTES;
        let copy = written.insert(WqeBytes::from_buf([0; BLOCK_BYTES]));
        if length > BLOCK_BYTES {
            copy.resize(length.next_multiple_of(BLOCK_BYTES).min(size_of_val(half)), 0);
        }
        let words = copy.as_chunks_mut().0;
        words[0] = first.to_be_bytes();
        for (word, register) in words[1..].iter_mut().zip(&half[1..]) {
            *word = register.load(Relaxed).to_ne_bytes();
            register.store(0, Relaxed);
        }
    }
    written
}
