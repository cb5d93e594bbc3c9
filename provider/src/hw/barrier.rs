//! Orders this CPU's accesses as a device sees them. `docs/barriers.md` has the table that the tests hold
//! the disassembly to.

use std::arch::asm;

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86:literal, aarch64: $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no state. Without `nomem` it binds the compiler too.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// A device that sees a later store, to memory or to an uncached register, sees all earlier ones.
    to_device, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// Later accesses come after the load that found an entry's owner bit. x86-64 does not reorder loads
    /// from write-back memory, so there only the compiler needs telling.
    from_device, x86_64: "", aarch64: "dmb oshld"
}

barrier! {
    /// Separates write-combined stores from all other stores, and pushes them out to the device.
    /// A write-combined doorbell needs one on each side.
    write_combining, x86_64: "sfence", aarch64: "dsb st"
}
