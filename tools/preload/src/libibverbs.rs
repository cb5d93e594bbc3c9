//! Finds the libibverbs that a device or a context belongs to.
//!
//! A process can hold several, out of the reach of `RTLD_NEXT` and under other names: Python wheels bundle their own.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::{MaybeUninit, offset_of, transmute_copy};

use ferroce_verbs_abi::{ibv_ah_attr, ibv_context, ibv_device, ibv_qp, ibv_qp_ex, verbs_context};

pub type OpenDevice = unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;

/// The functions of one libibverbs that the emulator calls on its contexts.
#[derive(Clone, Copy)]
pub struct Functions {
    pub qp_to_qp_ex: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex,
    pub query_gid: unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int,
    pub resolve_eth_l2_from_gid:
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_ah_attr, *mut [u8; 6], *mut u16) -> c_int,
}

/// A function of the loaded library at `path`. It is valid for as long as the program keeps that loaded.
///
/// # Safety
/// `F` must be the type of a pointer to the function.
pub unsafe fn function<F>(path: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: both are C strings, and the caller vouches for the type.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!library.is_null()).then_some(())?;
        let address = libc::dlsym(library, name.as_ptr());
        libc::dlclose(library);
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}

/// # Safety
/// `context` must be open.
pub unsafe fn of_context(context: *mut ibv_context) -> Option<Functions> {
    // Benchmarks time the verbs that ask this, and the search takes microseconds.
    thread_local!(static LAST: Cell<Option<(usize, Functions)>> = const { Cell::new(None) });
    let extended = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
    // SAFETY: every release has this field, and fills it with a function of libibverbs' own.
    let inside = unsafe { (*extended).query_port }? as usize;
    if let Some((_, functions)) = LAST.get().filter(|&(known, _)| known == inside) {
        return Some(functions);
    }
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr fills in `info`, with a C string for the path. The prototypes are those of `verbs.h`.
    let functions = unsafe {
        (libc::dladdr(inside as *const c_void, info.as_mut_ptr()) != 0).then_some(())?;
        let path = CStr::from_ptr(info.assume_init().dli_fname);
        Functions {
            qp_to_qp_ex: function(path, c"ibv_qp_to_qp_ex")?,
            query_gid: function(path, c"ibv_query_gid")?,
            resolve_eth_l2_from_gid: function(path, c"ibv_resolve_eth_l2_from_gid")?,
        }
    };
    LAST.set(Some((inside, functions)));
    Some(functions)
}

/// The `ibv_open_device` that the program would have reached without the emulator.
pub fn open_device(device: *mut ibv_device) -> Option<OpenDevice> {
    // SAFETY: the name and the version are C strings, and the type is the function's prototype.
    unsafe {
        // Before glibc 2.36, `dlsym` with RTLD_NEXT gives the oldest version, which takes another structure.
        let global = libc::dlvsym(libc::RTLD_NEXT, c"ibv_open_device".as_ptr(), c"IBVERBS_1.1".as_ptr());
        transmute_copy::<_, Option<OpenDevice>>(&global).or_else(|| {
            let copies = loaded_copies("libibverbs");
            let owner = copies.iter().find(|path| copies.len() == 1 || lists(path, device))?;
            function(owner, c"ibv_open_device")
        })
    }
}

/// The paths of the loaded libraries whose names start with `prefix`.
pub fn loaded_copies(prefix: &str) -> Vec<CString> {
    let maps = std::fs::read_to_string("/proc/thread-self/maps").unwrap_or_default();
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let mut copies: Vec<_> =
        paths.filter(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix))).collect();
    copies.dedup();
    copies.into_iter().filter_map(|path| CString::new(path).ok()).collect()
}

/// Whether `device` is in the device list of the libibverbs at `path`.
fn lists(path: &CStr, device: *mut ibv_device) -> bool {
    type List = *mut *mut ibv_device;
    // SAFETY: these are the prototypes of `verbs.h`. A list has `count` entries, and lasts until it is freed.
    unsafe {
        let get = function::<unsafe extern "C" fn(*mut c_int) -> List>(path, c"ibv_get_device_list");
        let free = function::<unsafe extern "C" fn(List)>(path, c"ibv_free_device_list");
        let Some((get, free)) = get.zip(free) else { return false };
        let mut count = 0;
        let list = get(&mut count);
        if list.is_null() {
            return false;
        }
        let is_listed = std::slice::from_raw_parts(list, count as usize).contains(&device);
        free(list);
        is_listed
    }
}
