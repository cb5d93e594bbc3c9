//! The calls of libmlx5 and libmlx4 that reach a context without asking whose it is.
//!
//! perftest exits if `mlx5dv_query_device` fails on a Mellanox device. `mlx5dv_is_supported` stays false for our
//! devices, which is what sends UCX and NCCL down their plain verbs paths. libmlx4 has no such question: it would
//! take our objects for its own.

use std::ffi::{CStr, c_int, c_void};

use ferroce_provider::explain::{Level, report};
use ferroce_provider::nic::UNSUPPORTED;
use ferroce_verbs_abi::{ibv_context, ibv_qp};

use crate::device::VerbsDevice;
use crate::host::Loaded;
use crate::{ops, register};

const LIBMLX4: &CStr = c"libmlx4.so.1";
const LIBMLX5: &CStr = c"libmlx5.so.1";

/// # Safety
/// `context` must be open.
unsafe fn is_ours(context: *mut ibv_context) -> bool {
    // SAFETY: libibverbs keeps each `ibv_device` at the start of a `verbs_device`.
    register::is_ours(unsafe { (*(*context).device.cast::<VerbsDevice>()).ops })
}

/// Passes a call on to the vendor's library.
macro_rules! vendors {
    ($library:expr, $name:literal($($argument:ident),*) or $absent:expr) => {
        Loaded::find($library)
            .and_then(|library| library.function::<unsafe extern "C" fn($(vendors!(@any $argument)),*) -> _>($name))
            .map_or($absent, |real| real($($argument),*))
    };
    (@any $argument:ident) => { _ };
}

/// `struct mlx5dv_context` starts with a version, flags and a mask of what else is valid: all are zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_query_device(context: *mut ibv_context, answer: *mut [u64; 3]) -> c_int {
    // SAFETY: the program passes an open context and room for the answer, as the vendor's function needs.
    unsafe {
        if !is_ours(context) {
            return vendors!(LIBMLX5, c"mlx5dv_query_device"(context, answer) or libc::EOPNOTSUPP);
        }
        answer.write([0; 3]);
    }
    0
}

/// The way to a context with DEVX. libmlx5 would refuse our device too, but give no reason.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_open_device(device: *mut VerbsDevice, wanted: *mut c_void) -> *const c_void {
    // SAFETY: the program passes a listed device, whose `ibv_device` starts a `verbs_device`.
    unsafe {
        if !register::is_ours((*device).ops) {
            return vendors!(LIBMLX5, c"mlx5dv_open_device"(device, wanted) or std::ptr::null());
        }
    }
    report(Level::Info, format_args!("mlx5dv_open_device: ferroce has no DEVX. Use ibv_open_device."));
    ops::pointer("open_device", Err(UNSUPPORTED))
}

/// `struct mlx4dv_context` has a version, the size of inline receives and a mask: all are zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_query_device(context: *mut ibv_context, answer: *mut [u64; 2]) -> c_int {
    // SAFETY: as above.
    unsafe {
        if !is_ours(context) {
            return vendors!(LIBMLX4, c"mlx4dv_query_device"(context, answer) or libc::EOPNOTSUPP);
        }
        answer.write([0; 2]);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_set_context_attr(
    context: *mut ibv_context,
    kind: c_int,
    value: *mut c_void,
) -> c_int {
    // SAFETY: the program's own call, on an open context.
    unsafe {
        if is_ours(context) {
            return libc::EOPNOTSUPP;
        }
        vendors!(LIBMLX4, c"mlx4dv_set_context_attr"(context, kind, value) or libc::EOPNOTSUPP)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_create_qp(
    context: *mut ibv_context,
    common: *mut c_void,
    own: *mut c_void,
) -> *mut ibv_qp {
    // SAFETY: as above, and errno is this thread's.
    unsafe {
        if is_ours(context) {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return std::ptr::null_mut();
        }
        vendors!(LIBMLX4, c"mlx4dv_create_qp"(context, common, own) or std::ptr::null_mut())
    }
}

/// `struct mlx4dv_obj` has an object and a place for the answer, for each of the four bits of `kinds`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_init_obj(objects: *mut [[*mut *mut ibv_context; 2]; 4], kinds: u64) -> c_int {
    // SAFETY: the objects that `kinds` names are live, and each starts with its context.
    unsafe {
        if (0..4).any(|kind| kinds >> kind & 1 != 0 && is_ours(*(*objects)[kind][0])) {
            return libc::EOPNOTSUPP;
        }
        vendors!(LIBMLX4, c"mlx4dv_init_obj"(objects, kinds) or libc::EOPNOTSUPP)
    }
}
