//! How much stack a call takes in the provider.
//!
//! The call runs on a painted stack. The emulator answers commands on that stack too, where Linux would use its own, so
//! what it overwrites is painted again.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_emulator::probe::Marker;

use super::system_calls;
use crate::emulator;

const STACK_BYTES: usize = 128 << 10;
const PAINT: u8 = 0xa5;

thread_local!(static ACTION: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) });

extern "C" fn enter() {
    // SAFETY: `depth` has stored this type, and keeps it until we return.
    unsafe { (*ACTION.get().cast::<&mut dyn FnMut()>())() }
}

/// How many bytes at the stack's deep end are unused.
fn unused(stack: &[AtomicU8]) -> usize {
    stack.iter().take_while(|byte| byte.load(Relaxed) == PAINT).count()
}

fn paint(stack: &[AtomicU8]) {
    stack.iter().for_each(|byte| byte.store(PAINT, Relaxed));
}

/// A stack on which this thread can run a call, as a fiber would.
pub struct StackMeter(Arc<[AtomicU8]>);

impl StackMeter {
    /// Starts to watch this thread's system calls.
    pub fn install() -> Self {
        let stack = Arc::from_iter((0..STACK_BYTES).map(|_| AtomicU8::new(PAINT)));
        let (theirs, mut nesting, mut unused_before) = (Arc::clone(&stack), 0, 0);
        system_calls::watch(move |call| {
            if call.is(Marker::Enter) {
                nesting += 1;
                if nesting == 1 {
                    unused_before = unused(&theirs);
                }
            } else if call.is(Marker::Answered) || call.is(Marker::Passed) {
                nesting -= 1;
                if nesting == 0 {
                    // Both markers come from one frame, so nothing below the first is in use at the second.
                    paint(&theirs[..unused_before.saturating_sub(size_of::<usize>())]);
                }
            }
        });
        Self(stack)
    }

    fn depth(&self, mut action: &mut dyn FnMut()) -> usize {
        paint(&self.0);
        ACTION.set((&raw mut action).cast());
        let (mut caller, mut fiber) = (MaybeUninit::<libc::ucontext_t>::zeroed(), MaybeUninit::zeroed());
        let (caller, fiber) = (caller.as_mut_ptr(), fiber.as_mut_ptr());
        // SAFETY: both contexts and the stack outlive the fiber, which returns to the caller's context.
        unsafe {
            assert_eq!(libc::getcontext(fiber), 0);
            ((*fiber).uc_stack.ss_sp, (*fiber).uc_stack.ss_size) =
                (self.0.as_ptr().cast_mut().cast(), STACK_BYTES);
            (*fiber).uc_link = caller;
            libc::makecontext(fiber, enter, 0);
            emulator::mark_calls(true);
            assert_eq!(libc::swapcontext(caller, fiber), 0);
            emulator::mark_calls(false);
        }
        STACK_BYTES - unused(&self.0)
    }

    /// The bytes of stack that `action` takes, its own frames included.
    pub fn used_by(&self, action: &mut dyn FnMut()) -> usize {
        self.depth(action) - self.depth(&mut || {})
    }
}
