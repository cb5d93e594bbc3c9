//! The functions that libibverbs and `verbs.h` call.
//!
//! Where C passes a pointer that verbs requires to be valid, these take a reference, which has the same ABI.
//! Our objects start with their public structure, so `struct ibv_pd *` arrives as `&Pd<N>`.

mod builder;
mod cq;
mod domain;
mod memory;
mod qp;
mod query;
mod srq;
pub mod table;
mod traced;
mod unsupported;

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use ferroce_provider::{Error, Result, explain, heap};

/// Puts functions in the slots of their own names.
macro_rules! install {
    ($operations:ident: $($name:ident)*) => {
        $($operations.set($crate::slots::Slot::$name, $name::<N> as *const ());)*
    };
}
use install;

/// Puts the functions that [`data_path`] defines in the slots of their first names.
macro_rules! install_for_cpu {
    ($operations:ident: $($name:ident $tuned:ident),*) => {
        $($operations.set($crate::slots::Slot::$name, $crate::ops::for_cpu!($name $tuned));)*
    };
}
use install_for_cpu;

macro_rules! for_cpu {
    ($name:ident $tuned:ident) => {
        if const { N::POSTS_DIRECTLY } && ferroce_provider::runs_tuned_code() {
            $tuned::<N> as *const ()
        } else {
            $name::<N> as *const ()
        }
    };
}
use for_cpu;

/// Defines a function of the data path under two names: for any CPU, and `TUNED`.
macro_rules! data_path {
    ($(fn $name:ident or $tuned:ident $arguments:tt $body:block)*) => {$(
        #[inline(never)]
        pub(super) unsafe extern "C" fn $name<N: Nic> $arguments -> c_int {
            const TUNED: bool = false;
            $body
        }

        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
        unsafe extern "C" fn $tuned<N: Nic> $arguments -> c_int {
            const TUNED: bool = true;
            ferroce_provider::align_function();
            $body
        }
    )*};
}
use data_path;

/// Stores a function in a typed field of `verbs.h`, whose prototype has the same ABI.
macro_rules! assign {
    ($object:ident: $($field:ident = $function:expr,)*) => {
        // SAFETY: see the module's documentation. No other thread knows the object yet.
        unsafe { $((&raw mut (*$object).$field).cast::<*const ()>().write($function as *const ());)* }
    };
}
use assign;

#[cold]
pub fn set_errno(error: Error) -> c_int {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = error.0 };
    error.0
}

/// The result of a verb that makes an object. Verbs are named without their `ibv_`.
pub fn pointer<T>(verb: &'static str, outcome: Result<&T>) -> *const T {
    explain::conclude(verb, outcome.map(|object| Some(ptr::from_ref(object).cast())));
    outcome.map_err(set_errno).map_or(ptr::null(), ptr::from_ref)
}

/// The result of a verb on the control path. Some callers read the return value and others errno.
fn status(verb: &'static str, outcome: Result<()>) -> c_int {
    explain::conclude(verb, outcome.map(|()| None));
    outcome.map_or_else(set_errno, |()| 0)
}

/// An object that the program is giving up.
#[repr(transparent)]
struct Doomed<T>(NonNull<T>);

impl<T> Doomed<T> {
    /// Frees the object if `destroy` succeeds.
    fn after(self, verb: &'static str, destroy: impl FnOnce(&T) -> Result<()>) -> c_int {
        self.after_with(verb, destroy, heap::free)
    }

    /// [`Self::after`] for an object that has its own way to be freed.
    fn after_with(
        self,
        verb: &'static str,
        destroy: impl FnOnce(&T) -> Result<()>,
        free: unsafe fn(*const T),
    ) -> c_int {
        // SAFETY: only C makes a `Doomed`, by passing an object of ours to the verb that ends its life.
        status(verb, destroy(unsafe { self.0.as_ref() }).map(|()| unsafe { free(self.0.as_ptr()) }))
    }
}

/// Returns a new object once `attach` has made it known to its CQs, and frees it if that fails.
fn attached<T>(object: &'static T, attach: fn(&'static T) -> Result<()>) -> Result<&'static T> {
    // SAFETY: `attach` has destroyed the object, and the program never knew it.
    attach(object).map(|()| object).inspect_err(|_| unsafe { heap::free(object) })
}

/// Follows a pointer in a structure of the program's to one of our objects.
///
/// # Safety
/// It must be null, or point at the public part of a live `T`.
unsafe fn ours<T, Public>(pointer: *mut Public) -> Option<&'static T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<T>().as_ref() }
}

/// Writes as much of `value` as the program's, or libibverbs', older or newer structure has room for.
///
/// # Safety
/// `to` must be writable for `room` bytes.
unsafe fn write_prefix<T>(to: *mut T, room: usize, value: &T) {
    // SAFETY: the caller's promise.
    unsafe {
        to.cast::<u8>().write_bytes(0, room);
        to.cast::<u8>().copy_from_nonoverlapping(ptr::from_ref(value).cast(), room.min(size_of::<T>()));
    }
}
