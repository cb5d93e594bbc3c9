//! The one call of libmlx5 that programs make without first asking `mlx5dv_is_supported`.
//!
//! perftest exits if it fails on a Mellanox device. `mlx5dv_is_supported` stays false for our devices, which
//! is what sends UCX and NCCL down their plain verbs paths.

use std::ffi::c_int;

use ferroce_verbs_abi::ibv_context;

use crate::api::ferroce_drives;
use crate::host::Loaded;

/// The start of `struct mlx5dv_context`. What follows is valid only as far as `comp_mask` says.
#[repr(C)]
struct Capabilities {
    version: u8,
    flags: u64,
    comp_mask: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_query_device(context: *mut ibv_context, answer: *mut Capabilities) -> c_int {
    // SAFETY: the program passes an open context and room for the answer, as libmlx5's own function needs.
    unsafe {
        if ferroce_drives(context.as_ref()) {
            answer.write(Capabilities { version: 0, flags: 0, comp_mask: 0 });
            return 0;
        }
        Loaded::find(c"libmlx5.so.1")
            .and_then(|library| {
                library.function::<unsafe extern "C" fn(_, _) -> c_int>(c"mlx5dv_query_device")
            })
            .map_or(libc::EOPNOTSUPP, |real| real(context, answer))
    }
}
