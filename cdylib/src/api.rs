//! What `ferroce.h` declares. cbindgen writes that file from this one: see `tests/header.rs`.

use std::ffi::c_char;

use ferroce_verbs_abi::ibv_context;

use crate::device::VerbsDevice;
use crate::register;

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
pub extern "C" fn ferroce_drives(context: Option<&ibv_context>) -> bool {
    // SAFETY: the device of every provider's context is a `verbs_device`.
    context.is_some_and(|context| register::is_ours(unsafe { (*context.device.cast::<VerbsDevice>()).ops }))
}
