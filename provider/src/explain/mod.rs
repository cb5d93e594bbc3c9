//! Puts failures into words.
//!
//! A failing call only notes plain facts, and works out a cheap key of their cause. The words cost system calls and
//! searches, so they are made only if that key is new, or when the program asks for them. Nothing here can abort.

pub(crate) mod completion;
pub mod event;
mod in_use;
mod limits;
mod memory;
mod names;
mod path;
pub(crate) mod post;
pub mod trace;
mod transition;
pub(crate) mod verb;

use std::ffi::c_char;
use std::mem::take;

use corosensei::stack::DefaultStack;
pub use verb::conclude;

use crate::device::Device;
use crate::ffi::output;
use crate::report::{Failure, Level, last, tell};

/// Room for an explanation, and for any signal handler that interrupts it.
const STACK_BYTES: usize = 256 << 10;

/// This thread's last explanation, or null. It lasts until the thread's next one.
pub fn last_explanation() -> *const c_char {
    if let Some(Some(weak)) = last::with_noted(|noted| noted.device.clone()) {
        last::on_demand(|| {
            weak.with(|device| match device {
                Some(device) => explain_noted(device, Moment::Later),
                None => {
                    tell(Level::Info, format_args!("a call failed on a device that has since been closed."))
                }
            })
        });
    }
    last::message()
}

/// Puts this thread's last failure into words while it still can, if that was on a device which is being closed.
pub fn before_closing(device: &Device) {
    if last::with_noted(|noted| noted.device.as_ref().is_some_and(|weak| weak.is(device))) == Some(true) {
        last::on_demand(|| explain_noted(device, Moment::Later));
    }
    last::forget(device);
}

/// When a failure is put into words.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// Inside the call that failed.
    AtOnce,
    /// The program may have changed or destroyed its objects since.
    Later,
}

#[cold]
#[inline(never)]
fn explain_noted(device: &Device, moment: Moment) {
    // A poller may be a fiber with a small stack.
    output::unnoticed(|| match DefaultStack::new(STACK_BYTES) {
        Ok(stack) => corosensei::on_stack(stack, || put_into_words(device, moment)),
        Err(_) => put_into_words(device, moment),
    });
}

#[inline(never)]
fn put_into_words(device: &Device, moment: Moment) {
    let Some((Some(failure), sges)) = last::with_noted(|noted| (noted.failure.take(), take(&mut noted.sges)))
    else {
        return;
    };
    match &failure {
        Failure::Send(send) => post::explain_send(device, send),
        Failure::Receive(receive) => post::explain_receive(device, receive),
        Failure::Completion(completion) => completion::explain(device, completion, &sges),
        Failure::Verb(verb) => verb::explain(device, verb, moment),
    }
    // The next failure then needs no allocation.
    last::note(device, |noted| noted.sges = sges);
}
