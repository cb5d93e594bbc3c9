//! How much stack a call takes.

use std::cell::Cell;
use std::mem::MaybeUninit;

use ferroce_verbs::Buffer;

const STACK_BYTES: usize = 256 << 10;
const PAINT: u8 = 0xa5;

thread_local!(static ACTION: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) });

extern "C" fn enter() {
    // SAFETY: `depth` has stored this type, and keeps it until we return.
    unsafe { (*ACTION.get().cast::<&mut dyn FnMut()>())() }
}

/// Runs `action` on this thread with a painted stack, as a fiber would, and finds the deepest byte that changed.
fn depth(mut action: &mut dyn FnMut()) -> usize {
    let stack = Buffer::new(STACK_BYTES).expect("a stack");
    stack.write(0, &vec![PAINT; STACK_BYTES]);
    ACTION.set((&raw mut action).cast());
    let (mut caller, mut fiber) = (MaybeUninit::<libc::ucontext_t>::zeroed(), MaybeUninit::zeroed());
    let (caller, fiber) = (caller.as_mut_ptr(), fiber.as_mut_ptr());
    // SAFETY: both contexts and the stack outlive the fiber, which returns to the caller's context.
    unsafe {
        assert_eq!(libc::getcontext(fiber), 0);
        ((*fiber).uc_stack.ss_sp, (*fiber).uc_stack.ss_size) = (stack.at(0, 0).cast(), STACK_BYTES);
        (*fiber).uc_link = caller;
        libc::makecontext(fiber, enter, 0);
        assert_eq!(libc::swapcontext(caller, fiber), 0);
    }
    STACK_BYTES - stack.read(0, STACK_BYTES).iter().take_while(|&&byte| byte == PAINT).count()
}

/// The bytes of stack that `action` takes, its own frames included.
pub fn used_by(action: &mut dyn FnMut()) -> usize {
    depth(action) - depth(&mut || {})
}
