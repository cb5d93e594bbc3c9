//! The direct verbs of libmlx5 and libmlx4 that ferroce has to answer for its own devices.
//!
//! perftest exits if `mlx5dv_query_device` fails on a Mellanox device. `mlx5dv_is_supported` stays false for our
//! devices, which sends UCX and NCCL down their plain verbs paths. libmlx4 never checks whose a context is, and would
//! take our objects for its own.
//!
//! For any other device a call goes to the library that drives it, which may be a renamed copy in a Python wheel.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use ferroce_provider::Error;
use ferroce_provider::report::{Level, report};
use ferroce_verbs_abi::{ibv_context, ibv_device, ibv_qp};
use libc::EOPNOTSUPP;

use crate::device::{is_ours, provider_of};
use crate::dynlink::SharedObject;
use crate::ops;

/// The function `name` of the stock provider that drives `device`. None if that has no such function, or if ferroce
/// drives the device.
///
/// # Safety
/// `device` must be live, and `F` the type of a pointer to the function.
unsafe fn stock<F: Copy>(device: *const ibv_device, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let provider = (!is_ours(device)).then(|| SharedObject::containing(provider_of(device)))??;
        Some(provider.symbol(name)?.function())
    }
}

fn unsupported<T>() -> *mut T {
    ops::set_errno(Error::UNSUPPORTED);
    ptr::null_mut()
}

/// `struct mlx5dv_context` starts with a version, flags and a mask of what else is valid. Ours are all zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_query_device(context: *mut ibv_context, answer: *mut [u64; 3]) -> c_int {
    // SAFETY: the program passes an open context and room for the answer. The prototype is libmlx5's.
    unsafe {
        if is_ours((*context).device) {
            answer.write([0; 3]);
            return 0;
        }
        stock::<unsafe extern "C" fn(_, _) -> _>((*context).device, c"mlx5dv_query_device")
            .map_or(EOPNOTSUPP, |real| real(context, answer))
    }
}

/// Opens a context with DEVX. libmlx5 would refuse our device too, but give no reason.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_open_device(device: *mut ibv_device, attr: *mut c_void) -> *mut ibv_context {
    // SAFETY: the program passes a listed device. The prototype is libmlx5's.
    unsafe {
        if is_ours(device) {
            report(
                Level::Info,
                format_args!("mlx5dv_open_device: ferroce has no DEVX. Use ibv_open_device."),
            );
            return ops::pointer::<ibv_context>("open_device", Err(Error::UNSUPPORTED)).cast_mut();
        }
        stock::<unsafe extern "C" fn(_, _) -> _>(device, c"mlx5dv_open_device")
            .map_or_else(unsupported, |real| real(device, attr))
    }
}

/// `struct mlx4dv_context` has a version, the size of inline receives and a mask. Ours are all zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_query_device(context: *mut ibv_context, answer: *mut [u64; 2]) -> c_int {
    // SAFETY: the program passes an open context and room for the answer. The prototype is libmlx4's.
    unsafe {
        if is_ours((*context).device) {
            answer.write([0; 2]);
            return 0;
        }
        stock::<unsafe extern "C" fn(_, _) -> _>((*context).device, c"mlx4dv_query_device")
            .map_or(EOPNOTSUPP, |real| real(context, answer))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_set_context_attr(
    context: *mut ibv_context,
    kind: c_int,
    value: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an open context. The prototype is libmlx4's.
    unsafe {
        stock::<unsafe extern "C" fn(_, _, _) -> _>((*context).device, c"mlx4dv_set_context_attr")
            .map_or(EOPNOTSUPP, |real| real(context, kind, value))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_create_qp(
    context: *mut ibv_context,
    attr: *mut c_void,
    mlx4_attr: *mut c_void,
) -> *mut ibv_qp {
    // SAFETY: the program passes an open context. The prototype is libmlx4's.
    unsafe {
        stock::<unsafe extern "C" fn(_, _, _) -> _>((*context).device, c"mlx4dv_create_qp")
            .map_or_else(unsupported, |real| real(context, attr, mlx4_attr))
    }
}

/// One member of `struct mlx4dv_obj`: a QP, CQ, SRQ or WQ, and where to describe it.
#[repr(C)]
struct Mlx4Object {
    /// Each of those objects starts with its context.
    object: *const *mut ibv_context,
    description: *mut c_void,
}

/// Bit `n` of `kinds` asks about `objects[n]`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx4dv_init_obj(objects: *mut [Mlx4Object; 4], kinds: u64) -> c_int {
    // SAFETY: the objects that `kinds` names are live. The prototype is libmlx4's.
    unsafe {
        let mut devices =
            (0..4).filter(|kind| kinds >> kind & 1 != 0).map(|kind| (**(*objects)[kind].object).device);
        if devices.clone().any(|device| is_ours(device)) {
            return EOPNOTSUPP;
        }
        let Some(device) = devices.next() else { return 0 };
        stock::<unsafe extern "C" fn(_, _) -> _>(device, c"mlx4dv_init_obj")
            .map_or(EOPNOTSUPP, |real| real(objects, kinds))
    }
}
