//! Notices the queues that libmlx5 hands to a program, which then rings their doorbells itself.

use std::ffi::{c_int, c_void};

use ferroce_emulator::Kernel;
use ferroce_emulator::linux::Touched;
use ferroce_verbs_abi::ibv_qp;

use crate::libibverbs::{function, loaded_copies};

const MLX5DV_OBJ_QP: u64 = 1 << 0;
const MLX5DV_OBJ_CQ: u64 = 1 << 1;

/// The start of `mlx5dv_obj`.
#[repr(C)]
pub struct Objects {
    qp: *const ibv_qp,
    qp_out: *mut c_void,
    cq: *const c_void,
}

type InitObj = unsafe extern "C" fn(*mut Objects, u64) -> c_int;

/// Makes the call that the program would have made without the emulator.
///
/// # Safety
/// As for `mlx5dv_init_obj`.
unsafe fn pass_on(objects: *mut Objects, kinds: u64) -> c_int {
    const NAME: &std::ffi::CStr = c"mlx5dv_init_obj";
    // SAFETY: the type is the function's prototype, and the caller vouches for the arguments.
    unsafe {
        let global = libc::dlvsym(libc::RTLD_NEXT, NAME.as_ptr(), c"MLX5_1.2".as_ptr());
        let usual = std::mem::transmute::<*mut c_void, Option<InitObj>>(global)
            .or_else(|| function(c"libmlx5.so.1", NAME));
        // A wheel may bundle a renamed copy. Each copy refuses the objects of the others.
        let bundled = std::iter::once_with(|| loaded_copies("libmlx5")).flatten();
        let copies = usual.into_iter().chain(bundled.filter_map(|path| function::<InitObj>(&path, NAME)));
        copies
            .map(|init_obj| init_obj(objects, kinds))
            .find(|&result| result != libc::EOPNOTSUPP)
            .unwrap_or(libc::EOPNOTSUPP)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_init_obj(objects: *mut Objects, kinds: u64) -> c_int {
    // SAFETY: the program's own call, passed on. If it succeeds, the objects that `kinds` names are valid.
    unsafe {
        let result = pass_on(objects, kinds);
        let Some(kernel) = Kernel::joined().filter(|_| result == 0) else { return result };
        let qpn = (kinds & MLX5DV_OBJ_QP != 0).then(|| (*(*objects).qp).qp_num);
        let cq = (kinds & MLX5DV_OBJ_CQ != 0).then(|| Touched::Arm((*objects).cq as u64));
        // An SRQ has no doorbell: its record is read when a message arrives.
        let mut queues =
            qpn.into_iter().flat_map(|qpn| [Touched::Send(qpn), Touched::Receive(qpn)]).chain(cq);
        queues
            .try_for_each(|queue| kernel.poll_doorbell(queue))
            .map_or_else(|error| error.raw_os_error(), |()| 0)
    }
}
