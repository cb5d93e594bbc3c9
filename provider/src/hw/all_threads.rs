//! Thread identity, and a memory barrier on every thread of the process: what a biased lock stands on.

use std::arch::asm;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, io, mem};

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
/// allows no barrier, it waits for far longer than any store stays in a CPU's buffer. No lock may rest on that.
pub fn fence_all_threads() {
    if !barrier() {
        std::thread::sleep(std::time::Duration::from_millis(1));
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
