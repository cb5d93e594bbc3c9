//! The part of this thread's stack that is in use. It is certainly mapped, so reaching it needs no system call.

use std::ops::Range;

/// The addresses from the caller's frame to the stack's end. A caller on any other stack, as a coroutine is, gets none.
pub fn in_use() -> Range<u64> {
    thread_local!(static WHOLE: (u64, u64) = whole().map_or((0, 0), |stack| (stack.start, stack.end)));
    let (local, (start, end)) = (0u8, WHOLE.with(|whole| *whole));
    let here = (&raw const local).addr() as u64;
    if (start..end).contains(&here) { here..end } else { 0..0 }
}

fn whole() -> Option<Range<u64>> {
    let (mut attributes, mut start, mut bytes) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once they are filled in, and then destroyed.
    unsafe {
        (libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0).then_some(())?;
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut bytes);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(start.addr() as u64..(start.addr() + bytes) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_a_caller_s_variables_and_not_the_heap_or_another_thread_s() {
        #[inline(never)]
        fn has(address: *const u8) -> bool {
            in_use().contains(&(address.addr() as u64))
        }
        let (local, boxed) = (0u8, Box::new(0u8));
        assert_eq!((has(&local), has(&*boxed)), (true, false));
        assert!(!std::thread::scope(|scope| scope.spawn(|| has(&local)).join().unwrap()));
    }
}
