//! valgrind's client requests: rotations that change nothing on a CPU, and that valgrind takes as a call.

use std::arch::asm;

const RUNNING_ON_VALGRIND: u64 = 0x1001;
const CHANGE_ERR_DISABLEMENT: u64 = 0x1801;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: u64 = 0x4d43_000b;

/// Gives 0 without valgrind.
fn request(code: u64, first: u64, second: u64) -> u64 {
    let (arguments, mut result) = ([code, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to two whole turns. valgrind only reads the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &arguments, inout("rdx") result, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") &arguments, inout("x3") result, options(nostack),
        );
    }
    result
}

pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// Calls nest, and must be balanced before the thread ends.
pub fn set_ignored(ignored: bool) {
    request(CHANGE_ERR_DISABLEMENT, if ignored { 1 } else { -1i64 as u64 }, 0);
}

pub fn mark_defined(address: u64, length: u64) {
    request(MAKE_MEM_DEFINED_IF_ADDRESSABLE, address, length);
}
