//! The last explanation that each thread was given, for `ferroce_last_explanation`.
//!
//! It hangs on a POSIX key. glibc allocates a loaded library's thread-local variables at their first use, and
//! aborts if it cannot.

use std::ffi::c_char;
use std::sync::OnceLock;

use super::log::Message;
use super::text::Text;

struct Last {
    message: Message,
    /// It is about a verb that has not returned yet.
    pending: bool,
}

static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();

fn with_last<T>(work: impl FnOnce(&mut Last) -> T) -> Option<T> {
    // SAFETY: the value is null or this thread's own `Last`, and no `work` comes back here.
    unsafe { libc::pthread_getspecific((*KEY.get()?)?).cast::<Last>().as_mut() }.map(work)
}

pub(super) fn remember(message: &str, pending: bool) {
    let mut last = Last { message: Text::of(message), pending };
    last.message.join_lines();
    // SAFETY: the key's values come from `malloc`, with the size of a `Last`, which has nothing to drop.
    unsafe {
        let Some(key) = *KEY.get_or_init(|| {
            let mut key = 0;
            (libc::pthread_key_create(&mut key, Some(libc::free)) == 0).then_some(key)
        }) else {
            return;
        };
        let mut place = libc::pthread_getspecific(key);
        if place.is_null() {
            place = libc::malloc(size_of::<Last>());
            if place.is_null() || libc::pthread_setspecific(key, place) != 0 {
                return libc::free(place);
            }
        }
        place.cast::<Last>().write(last);
    }
}

/// Whether the verb that this thread is in has explained its failure already.
pub(super) fn is_explained() -> bool {
    with_last(|last| last.pending) == Some(true)
}

/// Makes the explanation of a refused work request that of the control verb that posted it.
pub fn adopt() {
    with_last(|last| last.pending = true);
}

/// Notes that a verb returns.
pub(super) fn settle() {
    with_last(|last| last.pending = false);
}

/// This thread's last explanation, or null. It lasts until the thread's next one.
pub fn last_explanation() -> *const c_char {
    with_last(|last| last.message.as_c_str().as_ptr()).unwrap_or(std::ptr::null())
}
