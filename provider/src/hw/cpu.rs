//! What the data path asks of the CPU and the compiler.
//!
//! A function that has `target_feature(enable = "avx2,bmi2,movbe")` is called *tuned*. It is only reached on a CPU
//! that has those. Any other CPU runs the general path, compiled from the same source.
//!
//! The compiler honours a tuned function's `inline(never)` only in a call from another tuned function. So the functions
//! that choose among them are tuned too, and can be no more than `inline`.

/// Whether tuned functions may be called. On x86-64, that is on Haswell, Excavator and all that followed.
#[inline]
pub fn runs_tuned_code() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("movbe");
    #[cfg(target_arch = "aarch64")]
    return true;
}

/// Marks the branch that it starts as rarely taken. `cold_path` has no effect in the body of a tuned function.
#[cold]
#[inline(always)]
pub fn rarely() {}

/// Starts the function that it is in on a cache line. Otherwise its time changes with where the linker puts it.
#[inline(always)]
pub fn align_function() {
    // SAFETY: this raises the alignment of the function's own section, and adds at most a byte that does nothing.
    unsafe { std::arch::asm!(".p2align 6, , 1", options(nomem, nostack, preserves_flags)) };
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

/// `items.iter().map(convert)`. The compiler does not inline the standard adapter into a tuned function.
#[inline(always)]
pub fn map_inlined<'a, T, U>(
    items: &'a [T],
    convert: impl Fn(&'a T) -> U + Clone,
) -> impl ExactSizeIterator<Item = U> + Clone {
    struct Mapped<'a, T, F>(&'a [T], F);

    impl<T, F: Clone> Clone for Mapped<'_, T, F> {
        #[inline(always)]
        fn clone(&self) -> Self {
            Self(self.0, self.1.clone())
        }
    }

    impl<'a, T, U, F: Fn(&'a T) -> U> Iterator for Mapped<'a, T, F> {
        type Item = U;

        #[inline(always)]
        fn next(&mut self) -> Option<U> {
            Some(self.1(self.0.split_off_first()?))
        }

        fn size_hint(&self) -> (usize, Option<usize>) {
            (self.0.len(), Some(self.0.len()))
        }
    }

    impl<'a, T, U, F: Fn(&'a T) -> U> ExactSizeIterator for Mapped<'a, T, F> {
        #[inline(always)]
        fn len(&self) -> usize {
            self.0.len()
        }
    }

    Mapped(items, convert)
}
