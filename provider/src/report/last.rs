//! Each thread's last failure, for `ferroce_last_explanation`.

use std::ffi::c_char;
use std::fmt::Write;

use ferroce_verbs_abi::ibv_sge;

use super::Failure;
use super::log::Message;
use crate::device::{Device, WeakDevice};
use crate::ffi::PerThread;

/// A failure that has not been put into words.
#[derive(Default)]
pub struct Noted {
    pub failure: Option<Failure>,
    /// Those of a failed WQE.
    pub sges: Vec<ibv_sge>,
    /// The device that it was on, if it needs one.
    pub device: Option<WeakDevice>,
}

#[derive(Default)]
struct Last {
    /// If it has a failure, that is newer than the message.
    noted: Noted,
    /// The newer of the two is about a verb that has not returned yet.
    is_pending: bool,
    /// The program has asked for the words, so they are not printed.
    is_asked: bool,
    message: Message,
}

static LAST: PerThread<Last> = PerThread::new();

/// Keeps a message, and returns whether it is one that the program has asked for.
pub(super) fn remember(message: &str, is_pending: bool) -> bool {
    let is_asked = LAST.with_new(|last| {
        (last.noted.failure, last.is_pending) = (None, is_pending);
        last.message.clear();
        let _ = last.message.write_str(message);
        last.message.join_lines();
        last.is_asked
    });
    is_asked == Some(true)
}

/// Runs `explain`, whose message is kept but not printed.
pub fn on_demand(explain: impl FnOnce()) {
    LAST.with(|last| last.is_asked = true);
    explain();
    LAST.with(|last| last.is_asked = false);
}

/// Lets go of a device that is being closed.
pub fn forget(device: &Device) {
    LAST.with(|last| {
        last.noted.device.take_if(|known| known.is(device)).map(|_| last.noted.sges = Vec::new())
    });
}

/// Lets `note` describe a failure on `device`. Without memory for that, it is not called.
#[inline(always)]
pub fn note<R>(device: &Device, note: impl FnOnce(&mut Noted) -> R) -> Option<R> {
    LAST.with_new(
        #[inline(always)]
        |last| {
            if !last.noted.device.as_ref().is_some_and(|known| known.is(device)) {
                replace_device(&mut last.noted, device);
            }
            note(&mut last.noted)
        },
    )
}

#[cold]
#[inline(never)]
fn replace_device(noted: &mut Noted, device: &Device) {
    noted.device = Some(device.weak.clone());
}

/// Runs `work` on the noted failure, if there is one.
pub fn with_noted<R>(work: impl FnOnce(&mut Noted) -> R) -> Option<R> {
    LAST.with(|last| last.noted.failure.is_some().then(|| work(&mut last.noted)))?
}

/// Whether the verb that this thread is in has noted or explained its failure already.
pub fn is_pending() -> bool {
    LAST.with(|last| last.is_pending) == Some(true)
}

/// Says whether the last failure is that of the verb that this thread is in.
pub fn set_pending(is_pending: bool) {
    LAST.with(|last| last.is_pending = is_pending);
}

/// This thread's last message, or null. It lasts until the thread's next one.
pub fn message() -> *const c_char {
    LAST.with(|last| (!last.message.as_bytes().is_empty()).then(|| last.message.as_c_str().as_ptr()))
        .flatten()
        .unwrap_or(std::ptr::null())
}
