//! Counts the emulator's share of the program's heap, so that the benchmark can leave it out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static HEAP: Counted = Counted;

struct Counted;

/// What a block takes of the heap, with its header.
unsafe fn cost(block: *mut u8) -> usize {
    // SAFETY: the callers' blocks are from `malloc`.
    if block.is_null() { 0 } else { size_of::<usize>() + unsafe { libc::malloc_usable_size(block.cast()) } }
}

unsafe fn counted(block: *mut u8) -> *mut u8 {
    // SAFETY: as above.
    BYTES.fetch_add(unsafe { cost(block) }, Relaxed);
    block
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's own call.
        unsafe { counted(System.alloc(layout)) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { counted(System.alloc_zeroed(layout)) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            BYTES.fetch_sub(cost(block), Relaxed);
            System.dealloc(block, layout);
        }
    }
}

/// The bytes of the heap that the emulator holds.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_emulator_heap_bytes() -> u64 {
    BYTES.load(Relaxed) as u64
}
