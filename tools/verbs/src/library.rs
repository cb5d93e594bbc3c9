//! The functions that libibverbs exports.

use crate::abi::*;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::LazyLock;

macro_rules! functions {
    (always { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
     newer { $($newer:ident($($newer_argument:ty),*) $(-> $newer_result:ty)?;)* }) => {
        /// libibverbs' functions, under their C names. Those that came after release 28 are options.
        #[allow(missing_docs)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) $(-> $newer_result)?>,)*
        }

        #[allow(clippy::missing_transmute_annotations)]
        fn resolve() -> Result<Library, String> {
            let find = |name: &str| symbol(CStr::from_bytes_with_nul(name.as_bytes()).ok()?);
            // SAFETY: each type is the function's prototype in verbs.h.
            unsafe {
                Ok(Library {
                    $($name: std::mem::transmute(find(concat!(stringify!($name), "\0")).ok_or(concat!(
                        "libibverbs lacks ", stringify!($name), ": rdma-core 28 or later is needed"
                    ))?),)*
                    $($newer: std::mem::transmute(find(concat!(stringify!($newer), "\0"))),)*
                })
            }
        }
    };
}

functions! {
    always {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_get_device_guid(*mut ibv_device) -> u64;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_fork_init() -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_rereg_mr(*mut ibv_mr, c_uint, *mut ibv_pd, *mut c_void, usize, c_uint) -> c_int;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_uint) -> c_int;
        ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint, *mut ibv_qp_init_attr) -> c_int;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_create_ah_from_wc(*mut ibv_pd, *mut ibv_wc, *mut ibv_grh, u8) -> *mut ibv_ah;
        ibv_init_ah_from_wc(*mut ibv_context, u8, *mut ibv_wc, *mut ibv_grh, *mut ibv_ah_attr) -> c_int;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_wc_status_str(ibv_wc_status) -> *const c_char;
        ibv_event_type_str(ibv_event_type) -> *const c_char;
    }
    newer {
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_import_device(c_int) -> *mut ibv_context;
        ibv_import_pd(*mut ibv_context, u32) -> *mut ibv_pd;
        ibv_unimport_pd(*mut ibv_pd);
        ibv_import_mr(*mut ibv_pd, u32) -> *mut ibv_mr;
        ibv_unimport_mr(*mut ibv_mr);
        ibv_import_dm(*mut ibv_context, u32) -> *mut ibv_dm;
        ibv_unimport_dm(*mut ibv_dm);
        ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
        ibv_query_qp_data_in_order(*mut ibv_qp, ibv_wr_opcode, u32) -> c_int;
        ibv_reg_mr_ex(*mut ibv_pd, *mut ibv_mr_init_attr) -> *mut ibv_mr;
    }
}

/// Loads libibverbs, once.
pub fn library() -> io::Result<&'static Library> {
    static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
        // SAFETY: the name is a C string, and so is dlerror's answer after a failure.
        unsafe {
            if libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
                let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                return Err(format!("cannot load libibverbs (install rdma-core's package): {cause}"));
            }
        }
        resolve()
    });
    LIBRARY.as_ref().map_err(|cause| io::Error::new(io::ErrorKind::NotFound, cause.as_str()))
}

/// Looks a symbol up in the global scope, where preloaded libraries come first.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

/// The real path of the libibverbs in use. Its name ends with the rdma-core release.
pub fn library_path() -> io::Result<PathBuf> {
    file_of(library()?.ibv_wc_status_str as *const c_void)?.canonicalize()
}

/// The shared object that holds a function.
pub(crate) fn file_of(function: *const c_void) -> io::Result<PathBuf> {
    // SAFETY: dladdr takes any address, and on success fills in a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &mut found) == 0 {
            return Err(io::Error::other("the function is in no shared object"));
        }
        Ok(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
