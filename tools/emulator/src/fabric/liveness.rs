//! The liveness futex, which tells without a system call that a process lives.
//!
//! It is a robust futex, which the device thread holds for life. Linux marks that when the thread ends, as it does at
//! exit and at exec, before the process's id can stand for any other memory.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

/// Linux's `robust_list_head`.
#[repr(C)]
struct RobustList {
    /// An empty list points at itself.
    first: *const RobustList,
    offset: isize,
    /// A futex that is being taken. Linux treats it as one of the list.
    pending: *const AtomicU32,
}

/// A futex word: the id of the thread that holds it, or 0.
#[repr(transparent)]
pub struct LivenessFutex(AtomicU32);

impl LivenessFutex {
    /// Holds it until this thread ends. The thread can then use no robust mutex of the C library's.
    pub fn hold(&'static self) {
        thread_local!(static LIST: Cell<MaybeUninit<RobustList>> = const { Cell::new(MaybeUninit::uninit()) });
        let list = LIST.with(Cell::as_ptr).cast::<RobustList>();
        LIST.set(MaybeUninit::new(RobustList { first: list, offset: 0, pending: &self.0 }));
        // SAFETY: the list has the kernel's layout, and it and the futex last as long as the thread.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) } == 0 {
            self.0.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
        }
    }

    /// Forgets any former holder.
    pub fn clear(&self) {
        self.0.store(0, SeqCst);
    }

    /// Whether a live thread holds it. It is also false if no thread ever has.
    pub fn is_held(&self) -> bool {
        self.0.load(SeqCst) & libc::FUTEX_TID_MASK != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stops_when_its_thread_ends() {
        static FUTEX: LivenessFutex = LivenessFutex(AtomicU32::new(0));
        let holder = std::thread::spawn(|| {
            FUTEX.hold();
            FUTEX.is_held()
        });
        assert!(holder.join().unwrap());
        assert!(!FUTEX.is_held());
    }
}
