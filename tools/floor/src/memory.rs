//! Rings, segments and fences.

use ferroce_emulator::probe::RingLayout;
use std::cell::Cell;
use std::sync::atomic::{Ordering, compiler_fence};

/// Sixteen bytes that move as one vector, so that a later load is forwarded from their store.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Segment(Vector);

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint64x2_t;

impl Default for Segment {
    fn default() -> Self {
        Self::new(0, 0)
    }
}

impl Segment {
    /// Two little-endian words.
    #[inline(always)]
    pub fn new(first: u64, second: u64) -> Self {
        // SAFETY: both types are sixteen plain bytes.
        unsafe { std::mem::transmute([first, second]) }
    }

    /// Two big-endian words.
    #[inline(always)]
    pub fn big(first: u64, second: u64) -> Self {
        Self::new(first.swap_bytes(), second.swap_bytes())
    }

    /// Its bytes, in the order that `indexes` gives.
    #[inline(always)]
    pub unsafe fn shuffled(mut self, indexes: [u8; 16]) -> Self {
        let indexes = field::<Vector>(indexes.as_ptr(), 0);
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pshufb {}, {}", inout(xmm_reg) self.0, in(xmm_reg) indexes, options(pure, nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("tbl {0}.16b, {{{0}.16b}}, {1}.16b", inout(vreg) self.0, in(vreg) indexes, options(pure, nomem, nostack));
        self
    }

    #[inline(always)]
    pub fn words(self) -> [u64; 2] {
        // SAFETY: both types are sixteen plain bytes.
        unsafe { std::mem::transmute(self) }
    }

    #[inline(always)]
    pub unsafe fn store(self, place: *mut Segment) {
        place.cast::<Vector>().write_volatile(self.0);
    }
}

/// One 64-bit word from its high and low halves.
#[inline(always)]
pub fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Starts the function that it is in on a cache line.
#[inline(always)]
pub fn align_function() {
    // SAFETY: it aligns the function's section, and pads with one no-op at most.
    unsafe { std::arch::asm!(".balign 64, , 1", options(nomem, nostack, preserves_flags)) };
}

/// Hides `value` from the optimiser. A loop that counts through this is not unrolled, which is quicker for few iterations.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// Calls `visit` with each piece and its index. An iteration takes two, since a taken branch costs as much as a piece.
#[inline(always)]
pub unsafe fn each<T>(pieces: &[T], mut visit: impl FnMut(usize, &T)) {
    if let [only] = pieces {
        return visit(0, only);
    }
    let mut index = 0;
    while index != pieces.len() {
        visit(index, pieces.get_unchecked(index));
        let Some(second) = pieces.get(index + 1) else { return };
        visit(index + 1, second);
        index = opaque(index + 2);
    }
}

/// Reads a field of a CQE or WQE.
#[inline(always)]
pub unsafe fn field<T>(entry: *const u8, offset: usize) -> T {
    entry.add(offset).cast::<T>().read_unaligned()
}

#[repr(C)]
pub struct Ring {
    base: *mut u8,
    /// The `wr_id` of each entry.
    ids: Box<[Cell<u64>]>,
    pub record: *mut u32,
    pub head: u32,
    pub mask: u32,
    pub shift: u32,
    byte_mask: u32,
    pub number: u32,
    /// How far it has been polled. Only the safe floor keeps count.
    pub retired: u32,
}

impl Ring {
    pub fn new(layout: &RingLayout) -> Self {
        Self {
            base: layout.address as *mut u8,
            ids: vec![Cell::new(0); layout.entries as usize].into(),
            record: layout.record as *mut u32,
            head: layout.next,
            mask: layout.entries.wrapping_sub(1),
            shift: layout.entry_bytes.trailing_zeros() % 32,
            byte_mask: (layout.entries * layout.entry_bytes).wrapping_sub(1),
            number: layout.number,
            retired: layout.next,
        }
    }

    #[inline(always)]
    pub unsafe fn entry(&self, index: u32) -> *mut u8 {
        self.base.add(((index & self.mask) << self.shift) as usize)
    }

    /// A function from an index to its entry in a ring of segments, which keeps the base and mask in registers.
    #[inline(always)]
    pub fn places(&self) -> impl Fn(u32) -> *mut Segment + use<> {
        let (base, mask) = (self.base.cast::<Segment>(), self.mask);
        move |index| base.wrapping_add((index & mask) as usize)
    }

    /// The `index`th segment after the start of a 64-byte block, round the ring's end if need be.
    #[inline(always)]
    pub unsafe fn segment(&self, block: u32, index: u32) -> *mut Segment {
        let (block, within) = (block.wrapping_add(index / 4), index % 4);
        self.base
            .add((block.wrapping_mul(64) & self.byte_mask) as usize)
            .cast::<Segment>()
            .add(within as usize)
    }

    /// Copies whole segments to a byte position, round the ring's end if need be.
    #[inline(always)]
    pub unsafe fn copy_in(&self, position: u32, source: *const u8, segments: u32) {
        let start = position & self.byte_mask;
        if segments > 8 && start + segments * 16 <= self.byte_mask {
            return self.base.add(start as usize).copy_from_nonoverlapping(source, segments as usize * 16);
        }
        for offset in (0..segments).map(|index| index * 16) {
            field::<Segment>(source, offset as usize)
                .store(self.base.add(((start + offset) & self.byte_mask) as usize).cast());
        }
    }

    /// Whether a counter is in an odd lap.
    #[inline(always)]
    pub fn odd_lap(&self, index: u32) -> bool {
        index & (self.mask + 1) != 0
    }

    #[inline(always)]
    pub unsafe fn id_place(&self, index: u32) -> *mut u64 {
        self.ids.get_unchecked((index & self.mask) as usize).as_ptr()
    }
}

/// Starts to fetch the entry that is written next, which matters once there are many queues.
#[inline(always)]
pub unsafe fn prefetch<T>(entry: *const T) {
    #[cfg(target_arch = "x86_64")]
    std::arch::asm!("prefetchw [{}]", in(reg) entry, options(readonly, nostack, preserves_flags));
    #[cfg(target_arch = "aarch64")]
    std::arch::asm!("prfm pstl1keep, [{}]", in(reg) entry, options(readonly, nostack, preserves_flags));
}

/// Copies one 64-byte block to a register.
#[inline(always)]
pub unsafe fn push_block(register: *mut u8, block: *const Segment) {
    (0..4).for_each(|index| block.add(index).read().store(register.cast::<Segment>().add(index)));
}

/// Orders stores to memory before later stores, as a device sees them.
#[inline(always)]
pub unsafe fn to_device() {
    #[cfg(target_arch = "aarch64")]
    std::arch::asm!("dmb oshst");
    compiler_fence(Ordering::Release);
}

/// Orders the load of an owner bit before the loads of its entry.
#[inline(always)]
pub unsafe fn from_device() {
    #[cfg(target_arch = "aarch64")]
    std::arch::asm!("dmb oshld");
    compiler_fence(Ordering::Acquire);
}

/// Stands on each side of write-combined stores.
#[inline(always)]
pub unsafe fn fence() {
    #[cfg(target_arch = "x86_64")]
    std::arch::x86_64::_mm_sfence();
    #[cfg(target_arch = "aarch64")]
    std::arch::asm!("dsb st");
}
