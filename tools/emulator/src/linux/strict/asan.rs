//! Reads AddressSanitizer's shadow memory, in any process. The sanitizer itself cannot see what a card does.

use crate::device::Span;
use crate::fabric::strict::BadMemory;
use crate::linux::ProcessMemory;

/// The values of a shadow byte, as the legend of each AddressSanitizer report gives them.
const FREED_HEAP: u8 = 0xfd;
const HEAP_REDZONE: u8 = 0xfa;

/// See [`crate::fabric::strict::StrictProcess::shadow`].
pub(super) fn shadow_mapping() -> [u64; 2] {
    let [mut scale, mut offset] = [0usize; 2];
    // SAFETY: this is the prototype in sanitizer/asan_interface.h.
    unsafe {
        type GetShadowMapping = unsafe extern "C" fn(*mut usize, *mut usize);
        if let Some(get) = crate::linux::checkers::function::<GetShadowMapping>(c"__asan_get_shadow_mapping")
        {
            get(&mut scale, &mut offset);
        }
    }
    [scale as u64, offset as u64]
}

/// What the sanitizer has against a span of at least one byte.
pub(super) fn check(memory: &ProcessMemory, [scale, offset]: [u64; 2], span: Span) -> Option<BadMemory> {
    const CHUNK_BYTES: usize = 4096;
    if scale == 0 {
        return None;
    }
    let [first, last] = [span.address, span.range().end - 1].map(|address| (address >> scale) + offset);
    let mut chunk = vec![0; CHUNK_BYTES.min((last - first) as usize + 1)];
    (first..=last).step_by(CHUNK_BYTES).find_map(|address| {
        let shadow = &mut chunk[..CHUNK_BYTES.min((last - address) as usize + 1)];
        memory.read(address, shadow).ok()?;
        let kinds = [(FREED_HEAP, BadMemory::Freed), (HEAP_REDZONE, BadMemory::Unallocated)];
        kinds.into_iter().find(|(value, _)| shadow.contains(value)).map(|(_, bad)| bad)
    })
}
