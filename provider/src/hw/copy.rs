//! `memcpy` without the call, which would cost more than copying an inline payload does.

use super::opaque;

/// Two runs of so many bytes, with the safety rules of [`std::ptr::copy_nonoverlapping`].
#[derive(Clone, Copy)]
struct Runs(*const u8, *mut u8, usize);

impl Runs {
    /// The piece must lie inside them.
    #[inline(always)]
    unsafe fn piece(self, at: usize, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(at).copy_to_nonoverlapping(self.1.add(at), bytes) }
    }

    /// They must have that many `bytes`. The two pieces may overlap.
    #[inline(always)]
    unsafe fn both_ends(self, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            self.piece(0, bytes);
            self.piece(self.2 - bytes, bytes);
        }
    }

    /// They must have from 1 to 15 bytes.
    #[inline(always)]
    unsafe fn less_than_a_segment(self) {
        // SAFETY: each piece lies inside them.
        unsafe {
            if self.2 >= 8 {
                self.both_ends(8);
            } else if self.2 >= 4 {
                self.both_ends(4);
            } else {
                self.both_ends(1);
                self.piece(self.2 / 2, 1);
            }
        }
    }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    let runs = Runs(from, to, length);
    // SAFETY: each piece lies inside the `length` bytes.
    unsafe {
        if length >= 16 {
            if length <= 32 {
                return runs.both_ends(16);
            }
            if length <= 64 {
                return runs.both_ends(32);
            }
            let mut at = 0;
            loop {
                runs.piece(at, 64);
                at = opaque(at + 64);
                if at >= length - 64 {
                    return runs.piece(length - 64, 64);
                }
            }
        } else if length != 0 {
            runs.less_than_a_segment();
        }
    }
}

/// The same with less code, and no wide register that would have to be cleared afterwards.
/// If it `may_pad`, it stores no less than a word, because part of one takes longer. Zeros fill that.
///
/// # Safety
/// As for [`copy`], with room for any padding, and the `length` must be from 1 to 48.
#[inline(always)]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, length: usize, may_pad: bool) {
    let runs = Runs(from, to, length);
    // SAFETY: each piece lies inside the `length` bytes.
    unsafe {
        if length < 16 {
            if may_pad && length < 4 {
                let byte = |at: usize| u32::from(*from.add(at)) << (8 * at);
                return to.cast::<u32>().write_unaligned(byte(0) | byte(length / 2) | byte(length - 1));
            }
            return runs.less_than_a_segment();
        }
        runs.both_ends(16);
        if length > 32 {
            std::hint::cold_path();
            runs.piece(16, 16);
        }
    }
}
