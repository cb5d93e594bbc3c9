//! Ownership of C objects, and C's ways to fail.

use crate::abi::ibv_context;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

/// Something that an object keeps alive.
pub(crate) type Parent = Arc<dyn Send + Sync>;
type Destructor<T> = unsafe extern "C" fn(*mut T) -> c_int;

struct Owner<T> {
    raw: *mut T,
    destructor: Option<Destructor<T>>,
    _parents: Vec<Parent>,
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        if let Some(destructor) = self.destructor {
            // SAFETY: this was the object's last handle, and its parents are still alive.
            unsafe { destructor(self.raw) };
        }
    }
}

/// A counted reference to a verbs object.
pub struct Handle<T> {
    raw: NonNull<T>,
    owner: Arc<Owner<T>>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl<T> Send for Owner<T> {}
// SAFETY: a shared owner is never read.
unsafe impl<T> Sync for Owner<T> {}
// SAFETY: verbs objects may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: verbs are thread-safe, and only unsafe functions here make objects that are not.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self { raw: self.raw, owner: self.owner.clone() }
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} at {:p}", std::any::type_name::<T>(), self.raw)
    }
}

impl<T: 'static> Handle<T> {
    /// Takes over what a C constructor has just returned. Null stands for the error in `errno`.
    ///
    /// # Safety
    /// `raw` is null or a new object, which `destructor` frees, and which needs only `parents`.
    pub unsafe fn adopt(
        raw: *mut T,
        destructor: Destructor<T>,
        parents: impl FnOnce() -> Vec<Arc<dyn Send + Sync>>,
    ) -> io::Result<Self> {
        let checked = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        let owner = Owner { raw, destructor: Some(destructor), _parents: parents() };
        Ok(Self { raw: checked, owner: Arc::new(owner) })
    }

    /// The C object.
    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Keeps this object alive, for [`Handle::adopt`].
    pub fn keep(&self) -> Arc<dyn Send + Sync> {
        self.owner.clone()
    }

    /// Turns the last handle into an owner that takes no memory of its own.
    ///
    /// # Safety
    /// The objects that it was made from outlive the result.
    pub unsafe fn into_bare(self) -> Option<impl Sized> {
        let mut owner = Arc::into_inner(self.owner)?;
        owner._parents = Vec::new();
        Some(owner)
    }

    /// Destroys the object and reports the result, which dropping it does not.
    pub fn destroy(self) -> io::Result<()> {
        let mut owner = Arc::into_inner(self.owner)
            .ok_or_else(|| io::Error::new(io::ErrorKind::ResourceBusy, "the object has other handles"))?;
        // SAFETY: this was the last handle.
        owner.destructor.take().map_or(Ok(()), |destructor| check(unsafe { destructor(owner.raw) }))
    }
}

/// Reads a field of a handle's C object that is set only at creation.
///
/// It makes no reference to the whole object, which holds a mutex and fields that other threads write.
macro_rules! field {
    ($handle:expr, $name:ident) => {{
        let object = $handle.raw();
        #[allow(unused_unsafe)]
        // SAFETY: the object lives as long as its handles.
        let value = unsafe { (*object).$name };
        value
    }};
}
pub(crate) use field;

/// Panics unless two objects belong to one device. A provider takes every object that it is given for its own.
///
/// # Safety
/// Both contexts are open.
#[inline(always)]
pub(crate) unsafe fn assert_same_device(first: *mut ibv_context, second: *mut ibv_context) {
    // SAFETY: the caller's promise.
    let same = first == second || unsafe { (*first).device == (*second).device };
    assert!(same, "the objects belong to different devices");
}

/// Reads a verb's result: 0, an errno value, or -1 with `errno` set.
#[inline(always)]
pub fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// An optional operation, or the error that verbs.h gives without it.
pub(crate) fn supported<F>(operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

/// Whether a descriptor becomes readable in time.
pub(crate) fn readable(fd: RawFd, patience: Duration) -> io::Result<bool> {
    let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: one valid entry.
    match unsafe { libc::poll(&mut wanted, 1, patience.as_millis().try_into().unwrap_or(-1)) } {
        -1 => Err(io::Error::last_os_error()),
        ready => Ok(ready == 1),
    }
}
