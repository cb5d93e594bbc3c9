//! What `ferroce.h` declares. cbindgen writes that file from this one: see `tests/header.rs`.

use std::ffi::c_char;

use ferroce_verbs_abi::ibv_context;

use crate::device;

/// The last explanation that ferroce had for the calling thread, as one line, or NULL if there was none.
///
/// It is kept whatever FERROCE_LOG says, also for a cause that has been printed before. As with errno, a call
/// that succeeds does not clear it. The text is ferroce's, and lasts until this thread's next verbs call.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_last_explanation() -> *const c_char {
    ferroce_provider::explain::last_explanation()
}

/// Whether ferroce drives this context. Give an open context of any provider, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferroce_drives(context: *const ibv_context) -> bool {
    // SAFETY: an open context keeps its device alive.
    !context.is_null() && unsafe { device::is_ours((*context).device) }
}
