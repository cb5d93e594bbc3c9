//! Sixteen bytes in a vector register: a segment of a WQE, or a third of a completion.
//!
//! Only instructions that every CPU has are named here. In a tuned function the compiler makes each step one.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::{Immutable, IntoBytes};

/// In a list for [`Segment::pick`]: a zero byte.
pub const NO: u8 = 16;

/// The bytes, in the order that they have in memory.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Segment(
    #[cfg(target_arch = "x86_64")] __m128,
    #[cfg(target_arch = "aarch64")] pub(super) uint32x4_t,
);

/// What the SGEs that were shown to it have for lengths. It looks at their bytes, where a test of each would take
/// another load.
pub struct Lengths {
    all_positive: Segment,
    sum: Segment,
}

impl Lengths {
    /// Before any SGE.
    pub const NONE_SEEN: Self = Self { all_positive: Segment::of_bytes([0xff; 16]), sum: Segment::ZERO };

    /// Loads an SGE, and looks at its length.
    #[inline(always)]
    pub fn load(&mut self, sge: &ferroce_verbs_abi::ibv_sge) -> Segment {
        let bytes = Segment::of_sge(sge);
        self.all_positive = self.all_positive.and(bytes.positive()).settled();
        self.sum = self.sum.plus_halves(bytes.and(Segment::of([0, 0, u32::MAX, 0]))).settled();
        bytes
    }

    /// Their sum.
    #[inline(always)]
    pub fn sum(&self) -> u64 {
        self.sum.half(1)
    }

    /// Whether each is from 1 to below 2 GiB.
    #[inline(always)]
    pub fn are_ordinary(&self) -> bool {
        self.all_positive.word(2) != 0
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

    /// An SGE, with one load. That load waits if the program has only just stored a field.
    #[inline(always)]
    pub fn of_sge(sge: &ferroce_verbs_abi::ibv_sge) -> Self {
        // SAFETY: an SGE is sixteen bytes of integers.
        unsafe { std::ptr::from_ref(sge).cast::<Self>().read_unaligned() }.settled()
    }

    /// The same with a load for each field, none of which waits.
    #[inline(always)]
    pub fn of_fresh_sge(sge: &ferroce_verbs_abi::ibv_sge) -> Self {
        Self::new(sge.addr, 0).with_word(2, sge.length).with_word(3, sge.lkey)
    }

    /// Replaces one of the four 32-bit words.
    #[inline(always)]
    pub fn with_word(self, index: usize, word: u32) -> Self {
        let mut words: [f32; 4] = self.settled().parts();
        words[index] = f32::from_bits(word);
        // SAFETY: as in `new`. The words are only moved, so their bits stay as they are.
        #[cfg(target_arch = "x86_64")]
        return Self(unsafe { _mm_setr_ps(words[0], words[1], words[2], words[3]) }).settled();
        #[cfg(target_arch = "aarch64")]
        return Self::of(words).settled();
    }

    /// One of the four 32-bit words.
    #[inline(always)]
    pub fn word(self, index: usize) -> u32 {
        self.parts::<u32, 4>()[index]
    }

    /// One of its two halves.
    #[inline(always)]
    pub fn half(self, index: usize) -> u64 {
        self.parts::<u64, 2>()[index]
    }

    /// For each place, the byte with that index, or zero for [`NO`].
    #[inline(always)]
    pub fn pick(self, indexes: [u8; 16]) -> Self {
        let bytes: [u8; 16] = self.settled().parts();
        macro_rules! picked {
            ($($place:literal)*) => {
                [$(if indexes[$place] < NO { bytes[indexes[$place] as usize] } else { 0 }),*]
            };
        }
        Self::of_bytes(picked!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15))
    }

    /// Keeps the bits of `mask`.
    #[inline(always)]
    pub fn and(self, mask: Self) -> Self {
        // SAFETY: as in `new`.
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
        // SAFETY: as in `new`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_or_ps(self.0, bits.0));
            #[cfg(target_arch = "aarch64")]
            return Self(vorrq_u32(self.0, bits.0));
        }
    }

    /// All ones in each word that is above zero as a signed number, and zeros in the others.
    #[inline(always)]
    pub fn positive(self) -> Self {
        // SAFETY: as in `new`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_castsi128_ps(_mm_cmpgt_epi32(_mm_castps_si128(self.0), _mm_setzero_si128())));
            #[cfg(target_arch = "aarch64")]
            return Self(vcgtzq_s32(vreinterpretq_s32_u32(self.0)));
        }
    }

    /// Adds byte to byte.
    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        // SAFETY: as in `new`.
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

    /// Adds half to half.
    #[inline(always)]
    fn plus_halves(self, other: Self) -> Self {
        // SAFETY: as in `new`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_castsi128_ps(_mm_add_epi64(
                _mm_castps_si128(self.0),
                _mm_castps_si128(other.0),
            )));
            #[cfg(target_arch = "aarch64")]
            return Self(vreinterpretq_u32_u64(vaddq_u64(
                vreinterpretq_u64_u32(self.0),
                vreinterpretq_u64_u32(other.0),
            )));
        }
    }

    /// The lesser of each two bytes.
    #[inline(always)]
    pub fn at_most(self, other: Self) -> Self {
        // SAFETY: as in `new`.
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

    /// `self` where `mask` has ones, and elsewhere `other`.
    #[inline(always)]
    pub fn or_else(self, mask: Self, other: Self) -> Self {
        // SAFETY: as in `new`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(_mm_or_ps(_mm_and_ps(mask.0, self.0), _mm_andnot_ps(mask.0, other.0)));
            #[cfg(target_arch = "aarch64")]
            return Self(vbslq_u32(mask.0, self.0, other.0));
        }
    }

    /// The same value, worked out by now: see [`super::by_now`].
    #[inline(always)]
    pub fn by_now(#[allow(unused_mut)] mut self) -> Self {
        // SAFETY: the assembly is empty.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("/* {} */", inout(xmm_reg) self.0, options(nomem, nostack, preserves_flags))
        };
        self
    }

    /// The same value, which the compiler can no longer take apart or merge with its neighbours' loads.
    #[inline(always)]
    pub fn settled(mut self) -> Self {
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
