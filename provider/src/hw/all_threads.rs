//! Thread identity, and a memory barrier on every thread of the process: what a biased lock stands on.

use std::arch::asm;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
pub(super) use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{fs, io, mem};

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

/// Waits for far longer than any store stays in a CPU's buffer.
pub(super) fn pause() {
    std::thread::sleep(std::time::Duration::from_millis(1));
}

/// Returns true only if every thread of the process has passed a full barrier since the call began.
pub(super) fn barrier() -> bool {
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return true;
    }
    // A filter installed since load. Locks that are biased already must still be taken back.
    BIAS_ENABLED.store(false, Relaxed);
    preempt_every_thread().is_ok()
}

/// Makes other threads' earlier stores visible here, and this thread's to their later loads. Where the system
/// allows no barrier, it only pauses. No lock may rest on that.
pub fn fence_all_threads() {
    if !barrier() {
        pause();
    }
}

/// Runs on each CPU that a thread of ours may be on. A thread that is switched out passes a full barrier.
fn preempt_every_thread() -> io::Result<()> {
    let own = Cpus::of(0)?;
    let mut all = own.clone();
    for task in fs::read_dir("/proc/self/task")? {
        let thread = task?.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
        match Cpus::of(thread) {
            Ok(cpus) => all.0.iter_mut().zip(cpus.0).for_each(|(all, word)| *all |= word),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) => return Err(error),
        }
    }
    let toured = (0..Cpus::MOST).filter(|cpu| all.0[cpu / 64] & 1 << (cpu % 64) != 0).try_for_each(|cpu| {
        let mut one = Cpus([0; _]);
        one.0[cpu / 64] = 1 << (cpu % 64);
        one.move_here()
    });
    own.move_here().and(toured)
}

/// An affinity mask as large as Linux's largest, which `cpu_set_t` is not.
#[derive(Clone)]
struct Cpus([u64; Cpus::MOST / 64]);

impl Cpus {
    const MOST: usize = 8192;

    fn of(thread: libc::pid_t) -> io::Result<Self> {
        let mut cpus = Self([0; _]);
        // SAFETY: the size is the mask's.
        match unsafe { libc::sched_getaffinity(thread, mem::size_of::<Self>(), cpus.0.as_mut_ptr().cast()) } {
            0 => Ok(cpus),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn move_here(&self) -> io::Result<()> {
        // SAFETY: the size is the mask's.
        match unsafe { libc::sched_setaffinity(0, mem::size_of::<Self>(), self.0.as_ptr().cast()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

// They are here because the model check compiles all of lock.rs.
#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::hw::QueueLock;

    fn take_turns(lock: &QueueLock<u64>, turns: u32) {
        (0..turns).for_each(|_| *lock.lock() += 1);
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
    fn threads_that_share_a_lock_lose_no_update() {
        enable_bias();
        for _ in 0..50 {
            let lock = QueueLock::new(0);
            thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| take_turns(&lock, 20_000)))));
            assert_eq!(*lock.lock(), 80_000);
        }
    }
}
