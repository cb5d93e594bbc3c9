//! Thread identity, and a memory barrier on every thread of the process: what a biased lock stands on.

use std::arch::asm;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
pub(super) use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

pub(super) use crossbeam_utils::Backoff;

/// How many turns in a row earn a bias, at first and at most. Taking one back costs microseconds, which the
/// longest streak makes negligible.
pub(super) const STREAKS: RangeInclusive<u16> = 8..=1 << 15;

static BIAS_ENABLED: AtomicBool = AtomicBool::new(false);

/// The thread pointer: never zero, aligned to 16 bytes, and different for all live threads.
///
/// A thread-local variable would cost a call of `__tls_get_addr`, as this is a shared library.
#[inline(always)]
pub fn this_thread() -> usize {
    let pointer;
    // SAFETY: both ABIs keep the thread pointer here, unchanged while the thread lives.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    pointer
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: membarrier takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Lets locks be biased, if the kernel allows. Call it at load: with threads running it takes milliseconds.
pub fn enable_bias() {
    BIAS_ENABLED.store(membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED), Relaxed);
}

pub(super) fn bias_enabled() -> bool {
    BIAS_ENABLED.load(Relaxed)
}

/// Costs nothing, and is a full fence whenever another thread's [`barrier`] needs it to be.
#[inline(always)]
pub(super) fn half_barrier() {
    compiler_fence(SeqCst);
}

/// Makes every other thread's earlier stores visible here, and this thread's to their later loads.
pub(super) fn barrier() {
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return;
    }
    // A filter installed since load denies the call, but locks that are biased must still be taken back. A store
    // leaves a CPU's buffer within microseconds, so waiting has the same effect. Sleeping would be a cancellation point.
    BIAS_ENABLED.store(false, Relaxed);
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(1) {
        std::thread::yield_now();
    }
}

// They are here because the model check compiles all of lock.rs.
#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::hw::QueueLock;

    fn take_turns(lock: &QueueLock<u64>, turns: u32) {
        (0..turns).for_each(|_| *lock.lock_and_count() += 1);
    }

    #[test]
    fn the_bias_passes_from_a_set_up_thread_to_a_worker() {
        enable_bias();
        let lock = QueueLock::new(0);
        take_turns(&lock, 8);
        assert_eq!(lock.lock_if_owner().is_some(), bias_enabled());
        thread::scope(|scope| {
            scope.spawn(|| {
                assert!(lock.lock_if_owner().is_none());
                take_turns(&lock, 64);
                assert_eq!(lock.lock_if_owner().is_some(), bias_enabled());
            });
        });
        assert!(lock.lock_if_owner().is_none());
        assert_eq!(*lock.lock(), 72);
    }

    #[test]
    fn turns_that_are_not_counted_earn_no_bias() {
        enable_bias();
        let lock = QueueLock::new(0);
        (0..1000).for_each(|_| *lock.lock() += 1);
        assert!(lock.lock_if_owner().is_none());
    }

    #[test]
    fn the_owner_cannot_take_its_lock_twice() {
        enable_bias();
        let lock = QueueLock::new(0);
        // The eighth turn earns the bias, and the later ones use it.
        for _ in 0..10 {
            let _held = lock.lock_and_count();
            assert!(lock.lock_if_owner().is_none());
        }
    }

    #[test]
    fn threads_that_share_a_lock_lose_no_update() {
        enable_bias();
        for _ in 0..50 {
            let lock = QueueLock::new(0);
            thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| take_turns(&lock, 20_000)))));
            assert_eq!(*lock.lock(), 80_000);
        }
    }
}
