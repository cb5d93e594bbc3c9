//! The instructions that the quickest paths are compiled to.
//!
//! A function that has `target_feature(enable = "avx2,bmi2,movbe")` is called *tuned*. It is only reached on a CPU
//! that has them; any other takes the general path, which runs the same encoder or decoder.
//!
//! The compiler honours a tuned function's `inline(never)` only in a call from another one. So those that choose among
//! them are tuned too, and can be no more than `inline`.

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute_copy};

/// Whether tuned functions may be called. On x86-64, that is on Haswell, Excavator and all that followed.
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

/// The same number, of which the compiler then knows nothing. A loop that counts with it is not unrolled, which
/// would only slow down the few turns that it takes.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// The same number, worked out by now. Left to itself the compiler puts off each step until its result is used, and keeps
/// the operands of all in registers.
#[inline(always)]
pub fn by_now(mut value: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// The same pointer, in one register. Left to itself the compiler keeps the base and the offset too, and each register
/// beyond nine has to be saved.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "nothing is dereferenced")]
pub fn settled<T>(mut address: *const T) -> *const T {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(reg) address, options(readonly, nostack, preserves_flags)) };
    address
}

/// A word that is needed only much later, in a vector register. A general one would have to be saved and restored, and
/// loads and stores are what limits the data path.
#[derive(Clone, Copy)]
pub struct Aside<T>(f64, PhantomData<T>);

impl<T> Aside<T> {
    /// Puts a pointer or a number there.
    #[inline(always)]
    pub fn new(value: T) -> Self {
        const { assert!(size_of::<T>() == size_of::<*const ()>()) };
        // SAFETY: the sizes are equal, and `take` gives the value back.
        let word: *const () = unsafe { transmute_copy(&ManuallyDrop::new(value)) };
        Self(Self::in_vector(f64::from_bits(word.expose_provenance() as u64)), PhantomData)
    }

    /// The value.
    #[inline(always)]
    pub fn take(self) -> T {
        let word = std::ptr::with_exposed_provenance::<()>(Self::in_vector(self.0).to_bits() as usize);
        // SAFETY: these are the bits that `new` took from a `T`. Only one that is `Copy` is taken twice.
        unsafe { transmute_copy(&word) }
    }

    /// On aarch64 there are registers enough.
    #[inline(always)]
    fn in_vector(#[allow(unused_mut)] mut bits: f64) -> f64 {
        // SAFETY: the assembly is empty.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("/* {} */", inout(xmm_reg) bits, options(nomem, nostack, preserves_flags))
        };
        bits
    }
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
