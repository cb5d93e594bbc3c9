//! The instructions that the quickest paths are compiled to.
//!
//! A function that has `target_feature(enable = "avx2,bmi2,movbe")` is called *tuned*. It is only reached on a CPU
//! that has them; any other takes the general path, which runs the same encoder or decoder.

/// Whether tuned functions may be called. On x86-64, that is on Haswell, Excavator and all that followed.
pub fn runs_tuned_code() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("movbe");
    #[cfg(target_arch = "aarch64")]
    return true;
}

/// The same number, of which the compiler then knows nothing. A loop that counts with it is not unrolled, which
/// would only slow down the few turns that it takes.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// Starts to bring memory into the cache. This is only a hint to the CPU: no device can see it.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "nothing is dereferenced")]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch cannot fault, and changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
