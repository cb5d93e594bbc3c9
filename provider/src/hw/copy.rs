//! `memcpy` without the call for up to 64 bytes, where the call costs more than the copy.

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: each piece below lies inside the `length` bytes.
    let piece = |at: usize, bytes: usize| unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), bytes) };
    // Two pieces of a constant size, which overlap if `length` is less than both.
    let both_ends = |bytes: usize| {
        piece(0, bytes);
        piece(length - bytes, bytes);
    };
    if length >= 16 {
        if length <= 32 {
            both_ends(16);
        } else if length <= 64 {
            both_ends(32);
        } else {
            piece(0, length);
        }
    } else if length >= 8 {
        both_ends(8);
    } else if length >= 4 {
        both_ends(4);
    } else if length != 0 {
        both_ends(1);
        piece(length / 2, 1);
    }
}
