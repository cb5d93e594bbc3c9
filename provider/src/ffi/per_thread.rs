//! A value for each thread, on a POSIX key. glibc allocates a loaded library's thread-local variables at their first
//! use, and aborts if it cannot.

use std::cell::RefCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::OnceLock;

use crate::hw::heap;

pub struct PerThread<T> {
    key: OnceLock<Option<libc::pthread_key_t>>,
    value: PhantomData<fn() -> T>,
}

impl<T: Default> PerThread<T> {
    pub const fn new() -> Self {
        Self { key: OnceLock::new(), value: PhantomData }
    }

    /// Runs `work` on this thread's value, if it has one.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(work(&mut *self.cell()?.try_borrow_mut().ok()?))
    }

    /// Runs `work` on this thread's value, unless there is no memory to make one.
    #[inline(always)]
    pub fn with_new<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(work(&mut *self.cell().or_else(|| self.create())?.try_borrow_mut().ok()?))
    }

    #[inline(always)]
    fn cell(&self) -> Option<&RefCell<T>> {
        // SAFETY: the value is null or from `create`, and is freed only when this thread ends.
        unsafe { libc::pthread_getspecific((*self.key.get()?)?).cast::<RefCell<T>>().as_ref() }
    }

    #[cold]
    #[inline(never)]
    fn create(&self) -> Option<&RefCell<T>> {
        unsafe extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: it is the box that `create` leaked.
            drop(unsafe { Box::from_raw(value.cast::<RefCell<T>>()) });
        }
        let key = (*self.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: the library is never unloaded, so the destructor stays.
            (unsafe { libc::pthread_key_create(&mut key, Some(destroy::<T>)) } == 0).then_some(key)
        }))?;
        let value = Box::into_raw(heap::boxed(RefCell::new(T::default())).ok()?).cast();
        // SAFETY: the key is ours, and takes the box over unless the call fails.
        unsafe {
            if libc::pthread_setspecific(key, value) != 0 {
                destroy::<T>(value);
            }
        }
        self.cell()
    }
}
