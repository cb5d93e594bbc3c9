//! The part of an object that libibverbs and the program read and write.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use ferroce_verbs_abi::*;

/// A structure from `verbs.h`. C may change it at any time, so no reference to it is made: each field has an accessor.
/// As in libibverbs, kernel commands take an object's `context` and `handle` from here.
///
/// A zeroed mutex or condition variable in it is an initialised one, in glibc and in musl.
#[repr(transparent)]
pub struct Public<T>(UnsafeCell<T>);

// SAFETY: only this crate makes one, of a C structure. Safe code reaches only its integers and addresses, atomically.
unsafe impl<T> Send for Public<T> {}
// SAFETY: see `Send`.
unsafe impl<T> Sync for Public<T> {}

impl<T> Public<T> {
    /// Hands `value` to C.
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The pointer that C uses.
    #[inline(always)]
    pub fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// Defines a getter for each field, and a setter for those that name one.
macro_rules! fields {
    ($($public:ty {$(
        $getter:ident $(, $setter:ident)?: $type:ty as $atomic:ty = $field:ident $(.$inner:ident)?;
    )*})*) => {$(
        impl Public<$public> {$(
            fields!(@accessors $getter $($setter)?: $type, $atomic, $field $($inner)?);
        )*}
    )*};
    (@accessors $getter:ident $($setter:ident)?: $type:ty, $atomic:ty, $field:ident $($inner:ident)?) => {
        #[inline(always)]
        pub(crate) fn $getter(&self) -> $type {
            fields!(@atomic self, $atomic, $field $($inner)?).load(Relaxed)
        }
        fields!(@setter $($setter)?: $type, $atomic, $field $($inner)?);
    };
    (@setter : $($unused:tt)*) => {};
    (@setter $setter:ident: $type:ty, $atomic:ty, $field:ident $($inner:ident)?) => {
        #[inline(always)]
        pub(crate) fn $setter(&self, value: $type) {
            fields!(@atomic self, $atomic, $field $($inner)?).store(value, Relaxed)
        }
    };
    (@atomic $this:ident, $atomic:ty, $field:ident $($inner:ident)?) => {
        // SAFETY: the field is aligned, and lives as long as the structure.
        unsafe { <$atomic>::from_ptr(&raw mut (*$this.get()).$field $(.$inner)?) }
    };
}

fields! {
    ibv_context {
        async_fd: i32 as AtomicI32 = async_fd;
        completion_vectors: i32 as AtomicI32 = num_comp_vectors;
    }
    ibv_pd { handle: u32 as AtomicU32 = handle; }
    ibv_ah { handle: u32 as AtomicU32 = handle; }
    ibv_srq { handle: u32 as AtomicU32 = handle; }
    ibv_mr {
        handle: u32 as AtomicU32 = handle;
        address: *mut c_void as AtomicPtr<_> = addr;
        length: usize as AtomicUsize = length;
        lkey, set_lkey: u32 as AtomicU32 = lkey;
        _rkey, set_rkey: u32 as AtomicU32 = rkey;
    }
    ibv_mw {
        handle: u32 as AtomicU32 = handle;
        rkey, set_rkey: u32 as AtomicU32 = rkey;
    }
    ibv_cq {
        handle: u32 as AtomicU32 = handle;
        _entries, set_entries: i32 as AtomicI32 = cqe;
    }
    ibv_cq_ex {
        _status, set_status: u32 as AtomicU32 = status;
        _wr_id, set_wr_id: u64 as AtomicU64 = wr_id;
    }
    ibv_qp_ex {
        handle: u32 as AtomicU32 = qp_base.handle;
        qp_type: u32 as AtomicU32 = qp_base.qp_type;
        state, set_state: u32 as AtomicU32 = qp_base.state;
        qp_context: *mut c_void as AtomicPtr<_> = qp_base.qp_context;
        send_cq: *mut ibv_cq as AtomicPtr<_> = qp_base.send_cq;
        recv_cq: *mut ibv_cq as AtomicPtr<_> = qp_base.recv_cq;
        srq: *mut ibv_srq as AtomicPtr<_> = qp_base.srq;
        wr_id: u64 as AtomicU64 = wr_id;
        wr_flags: u32 as AtomicU32 = wr_flags;
    }
}

/// Defines a method that waits until the program has acknowledged as many events as it was given. Each event names
/// the object, which cannot be freed before that.
macro_rules! acknowledgements {
    ($($public:ty as $base:ty: $method:ident = $counter:ident;)*) => {$(
        impl Public<$public> {
            pub(crate) fn $method(&self, given: u32) {
                let object = self.get().cast::<$base>();
                // SAFETY: libibverbs counts under this mutex, and signals this condition.
                unsafe {
                    libc::pthread_mutex_lock(&raw mut (*object).mutex);
                    while (&raw const (*object).$counter).read_volatile() != given {
                        libc::pthread_cond_wait(&raw mut (*object).cond, &raw mut (*object).mutex);
                    }
                    libc::pthread_mutex_unlock(&raw mut (*object).mutex);
                }
            }
        }
    )*};
}

acknowledgements! {
    ibv_cq as ibv_cq: await_completion_events = comp_events_completed;
    ibv_cq as ibv_cq: await_async_events = async_events_completed;
    ibv_qp_ex as ibv_qp: await_async_events = events_completed;
    ibv_srq as ibv_srq: await_async_events = events_completed;
}
