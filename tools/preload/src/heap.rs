//! Counts the emulator's share of the program's heap, so that the benchmark can leave it out. It also hides that share
//! from ThreadSanitizer, which cannot see the locks that order its use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use ferroce_emulator::linux::checkers::Unchecked;

static COUNTING: AtomicBool = AtomicBool::new(false);
static BYTES: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static HEAP: Counted = Counted;

struct Counted;

/// Adds what a block takes of the heap, with its header, or takes that away.
///
/// # Safety
/// `block` must be null or from `malloc`.
unsafe fn count(block: *mut u8, sign: isize) -> *mut u8 {
    if COUNTING.load(Relaxed) && !block.is_null() {
        // SAFETY: the callers' blocks are from `malloc`.
        let bytes = size_of::<usize>() + unsafe { libc::malloc_usable_size(block.cast()) };
        BYTES.fetch_add(sign * bytes as isize, Relaxed);
    }
    block
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let _unchecked = Unchecked::begin();
        // SAFETY: the caller's own call.
        unsafe { count(System.alloc(layout), 1) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let _unchecked = Unchecked::begin();
        // SAFETY: the caller's own call.
        unsafe { count(System.alloc_zeroed(layout), 1) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let _unchecked = Unchecked::begin();
        // SAFETY: the caller's own call.
        unsafe { System.dealloc(count(block, -1), layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        let _unchecked = Unchecked::begin();
        // SAFETY: the caller's own call. After a failure the old block is still there.
        unsafe {
            let moved = System.realloc(count(block, -1), layout, bytes);
            count(if moved.is_null() { block } else { moved }, 1);
            moved
        }
    }
}

/// By how much the emulator's share of the heap has grown since the first call.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_heap_bytes() -> i64 {
    COUNTING.store(true, Relaxed);
    BYTES.load(Relaxed) as i64
}
