//! What the preloaded emulator offers to tests.

use std::ffi::{CStr, c_long, c_void};
use std::ptr::NonNull;

use ferroce_emulator::probe::Layout;
use ferroce_verbs::{Qp, symbol};

fn function(name: &CStr) -> NonNull<c_void> {
    symbol(name).expect("the emulator is not loaded")
}

/// Where a QP's rings and doorbell records are.
pub fn layout(qp: &Qp) -> Layout {
    // SAFETY: this is its prototype.
    let describe: extern "C" fn(u32, &mut Layout) -> bool =
        unsafe { std::mem::transmute(function(c"ferroce_emulator_layout")) };
    let mut layout = Layout::default();
    assert!(describe(qp.number(), &mut layout));
    layout
}

/// Whether this is the null NIC, which acts only when it is told to, and so runs no code inside a post or a poll.
pub fn has_null_nic() -> bool {
    std::env::var_os("FERROCE_NULL_NIC").is_some()
}

/// Has the null NIC complete the posted sends of all QPs, and counts them.
pub fn complete_sends() -> usize {
    // SAFETY: this is its prototype.
    let complete: extern "C" fn(u32) -> c_long =
        unsafe { std::mem::transmute(function(c"ferroce_emulator_complete_sends")) };
    complete(0).try_into().expect("the NIC refused a request")
}

/// Has the emulator put marker system calls around each call that it answers in the kernel's place.
pub fn mark_calls(on: bool) {
    // SAFETY: this is its prototype.
    let mark: extern "C" fn(bool) = unsafe { std::mem::transmute(function(c"ferroce_emulator_mark_calls")) };
    mark(on);
}
