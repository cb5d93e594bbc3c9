//! The part of an object that libibverbs and the program read and write.

use std::cell::UnsafeCell;

use libc::{pthread_cond_t, pthread_mutex_t};

/// A structure from `verbs.h`. C may change it at any time, so we keep our own copy of what we rely on.
///
/// A zeroed mutex or condition variable in it is an initialised one, in glibc and in musl.
#[repr(transparent)]
pub struct Public<T>(UnsafeCell<T>);

// SAFETY: it is reached only through raw pointers, under the rules that verbs sets for C.
unsafe impl<T> Send for Public<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Public<T> {}

impl<T> Public<T> {
    /// Hands `value` to C.
    pub fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The pointer that C uses.
    #[inline(always)]
    pub fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// Waits until the program has acknowledged as many events as it was given. Each names the object.
///
/// # Safety
/// The pointers must be to the fields of one live `ibv_cq`, `ibv_qp` or `ibv_srq`.
pub(super) unsafe fn await_acknowledgements(
    mutex: *mut pthread_mutex_t,
    cond: *mut pthread_cond_t,
    acknowledged: *const u32,
    given: u32,
) {
    // SAFETY: libibverbs counts under this mutex, and signals this condition.
    unsafe {
        libc::pthread_mutex_lock(mutex);
        while acknowledged.read_volatile() != given {
            libc::pthread_cond_wait(cond, mutex);
        }
        libc::pthread_mutex_unlock(mutex);
    }
}
