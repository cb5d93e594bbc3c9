//! The part of an object that libibverbs and the program read and write.

use std::cell::UnsafeCell;

use ferroce_verbs_abi::*;
use libc::{pthread_cond_t, pthread_mutex_t};

use super::Context;

/// A structure from `verbs.h`. C may change it at any time, so we keep our own copy of what memory safety rests on.
/// As in libibverbs, kernel commands take an object's `context` and `handle` from here.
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

macro_rules! handles {
    ($($public:ty => $($field:ident).+,)*) => {$(
        impl Public<$public> {
            /// The kernel's name for the object, as the program has left it.
            pub(super) fn handle(&self) -> u32 {
                // SAFETY: verbs lets nothing write the field during a call on the object.
                unsafe { (*self.get()).$($field).+ }
            }
        }
    )*};
}

handles! {
    ibv_pd => handle,
    ibv_mr => handle,
    ibv_mw => handle,
    ibv_ah => handle,
    ibv_cq => handle,
    ibv_srq => handle,
    ibv_qp_ex => qp_base.handle,
}

impl<T> Public<T> {
    /// The context that the object's `context` field names. It is the first field of every object.
    ///
    /// # Safety
    /// `T` must be such an object, and the context one of back end `N`. It is if libibverbs has dispatched a call
    /// on this object to that back end, because it finds the back end through the same field.
    pub(super) unsafe fn context<N>(&self) -> &'static Context<N> {
        // SAFETY: the C boundary keeps a reference to our context right behind each `ibv_context` that it opens.
        unsafe { self.get().cast::<*mut ibv_context>().read().add(1).cast::<&Context<N>>().read() }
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
