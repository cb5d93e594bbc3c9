//! Sixteen bytes in a vector register: a segment of a WQE, or a third of a completion.
//!
//! Only instructions that every CPU has are named here. In a tuned function the compiler makes each step one.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::{Immutable, IntoBytes};

/// In a list for [`Segment::shuffle`]: a zero byte.
pub const NO: u8 = 16;

/// The bytes, in the order that they have in memory.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Segment(
    #[cfg(target_arch = "x86_64")] __m128,
    #[cfg(target_arch = "aarch64")] pub(super) uint32x4_t,
);

impl Default for Segment {
    fn default() -> Self {
        Self::ZERO
    }
}

impl Segment {
    /// All zeros.
    pub const ZERO: Self = Self::of_bytes([0; 16]);

    #[inline(always)]
    const fn of_bytes(bytes: [u8; 16]) -> Self {
        // SAFETY: any sixteen bytes are a vector.
        unsafe { transmute(bytes) }
    }

    #[inline(always)]
    fn parts<T, const N: usize>(self) -> [T; N]
    where
        T: zerocopy::FromBytes,
    {
        const { assert!(size_of::<[T; N]>() == 16) };
        // SAFETY: the sizes are equal, and any bytes make a `T`.
        unsafe { std::mem::transmute_copy(&self) }
    }

    /// The bytes of a layout, or of an array of integers.
    #[inline(always)]
    pub fn of<T: IntoBytes + Immutable>(layout: T) -> Self {
        const { assert!(size_of::<T>() == 16) };
        // SAFETY: the sizes are equal, and a `T` has no padding.
        unsafe { std::mem::transmute_copy(&layout) }
    }

    /// `low` comes first in memory.
    #[inline(always)]
    pub fn new(low: u64, high: u64) -> Self {
        // SAFETY: every CPU of both architectures has these instructions.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_castsi128_ps(_mm_set_epi64x(high as i64, low as i64)));
            #[cfg(target_arch = "aarch64")]
            return Self(vreinterpretq_u32_u64(vsetq_lane_u64::<1>(high, vdupq_n_u64(low))));
        }
    }

    /// Replaces one of the four 32-bit words.
    #[inline(always)]
    pub fn with_word(self, index: usize, word: u32) -> Self {
        let mut words: [f32; 4] = self.in_register().parts();
        words[index] = f32::from_bits(word);
        // SAFETY: every CPU of the architecture has this instruction. The words are only moved, so their bits stay as they are.
        #[cfg(target_arch = "x86_64")]
        return Self(unsafe { _mm_setr_ps(words[0], words[1], words[2], words[3]) }).in_register();
        #[cfg(target_arch = "aarch64")]
        return Self::of(words).in_register();
    }

    /// One of the four 32-bit words.
    #[inline(always)]
    pub fn word(self, index: usize) -> u32 {
        self.parts::<u32, 4>()[index]
    }

    /// Byte `n` of the result is byte `indexes[n]` of `self`, or zero for [`NO`].
    #[inline(always)]
    pub fn shuffle(self, indexes: [u8; 16]) -> Self {
        let bytes: [u8; 16] = self.in_register().parts();
        macro_rules! picked {
            ($($place:literal)*) => {
                [$(if indexes[$place] < NO { bytes[indexes[$place] as usize] } else { 0 }),*]
            };
        }
        Self::of_bytes(picked!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)).in_register()
    }

    /// Keeps the bits of `mask`.
    #[inline(always)]
    pub fn and(self, mask: Self) -> Self {
        // SAFETY: every CPU of the architecture has this instruction.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_and_ps(self.0, mask.0));
            #[cfg(target_arch = "aarch64")]
            return Self(vandq_u32(self.0, mask.0));
        }
    }

    /// Sets `bits`.
    #[inline(always)]
    pub fn or(self, bits: Self) -> Self {
        // SAFETY: every CPU of the architecture has this instruction.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_or_ps(self.0, bits.0));
            #[cfg(target_arch = "aarch64")]
            return Self(vorrq_u32(self.0, bits.0));
        }
    }

    /// Adds byte to byte.
    #[inline(always)]
    pub fn add_bytes(self, other: Self) -> Self {
        // SAFETY: every CPU of the architecture has this instruction.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_castsi128_ps(_mm_add_epi8(_mm_castps_si128(self.0), _mm_castps_si128(other.0))));
            #[cfg(target_arch = "aarch64")]
            return Self(vreinterpretq_u32_u8(vaddq_u8(
                vreinterpretq_u8_u32(self.0),
                vreinterpretq_u8_u32(other.0),
            )));
        }
    }

    /// The minimum, byte by byte.
    #[inline(always)]
    pub fn min_bytes(self, other: Self) -> Self {
        // SAFETY: every CPU of the architecture has this instruction.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_castsi128_ps(_mm_min_epu8(_mm_castps_si128(self.0), _mm_castps_si128(other.0))));
            #[cfg(target_arch = "aarch64")]
            return Self(vreinterpretq_u32_u8(vminq_u8(
                vreinterpretq_u8_u32(self.0),
                vreinterpretq_u8_u32(other.0),
            )));
        }
    }

    /// Keeps the value whole in a register. Without this the compiler splits a shuffle into byte loads and inserts.
    #[inline(always)]
    pub(super) fn in_register(mut self) -> Self {
        // SAFETY: the assembly is empty.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("/* {} */", inout(xmm_reg) self.0, options(pure, nomem, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("/* {:q} */", inout(vreg) self.0, options(pure, nomem, nostack, preserves_flags));
        }
        self
    }
}
