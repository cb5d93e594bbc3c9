//! Keeps the emulator out of sight of ThreadSanitizer and valgrind, as a real kernel and card are.

mod tsan;
mod valgrind;

use std::marker::PhantomData;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use tsan::function;

/// The program runs under one of the two.
static IS_CHECKED: AtomicBool = AtomicBool::new(false);

pub(super) fn detect() {
    IS_CHECKED.store(tsan::detect() | valgrind::is_running(), Relaxed);
}

/// While this lasts, neither checker reports what this thread does. The thread must not be cancelled meanwhile.
pub struct Unchecked(bool, PhantomData<*const ()>);

impl Unchecked {
    /// Without a checker it costs one load.
    #[inline(always)]
    pub fn begin() -> Self {
        let is_checked = IS_CHECKED.load(Relaxed);
        if is_checked {
            set_ignored(true);
        }
        Self(is_checked, PhantomData)
    }
}

impl Drop for Unchecked {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 {
            set_ignored(false);
        }
    }
}

#[cold]
fn set_ignored(ignored: bool) {
    tsan::set_ignored(ignored);
    valgrind::set_ignored(ignored);
}

/// Runs a post or a poll of the provider's.
///
/// ThreadSanitizer sees a provider's `memcpy`, but not all of its locks, nor that a request's post comes before its
/// completion. So it ignores the call, and learns that all which came before it happens before later calls return.
#[inline(always)]
pub fn data_path_call<T>(call: impl FnOnce() -> T) -> T {
    let is_checked = IS_CHECKED.load(Relaxed);
    if is_checked {
        tsan::enter_provider();
    }
    let result = call();
    if is_checked {
        tsan::leave_provider();
    }
    result
}

/// Tells valgrind that the kernel or the card has written this memory, or may at any time.
#[inline]
pub(super) fn mark_written(address: u64, length: u64) {
    if IS_CHECKED.load(Relaxed) {
        valgrind::mark_defined(address, length);
    }
}
