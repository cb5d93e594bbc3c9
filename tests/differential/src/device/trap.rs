//! Sees single stores: a store to a guarded page faults, and is then run alone with the trap flag set.
//!
//! The faults come from a provider's own stores, never from inside the allocator or one of our locks,
//! so the handlers may do anything that ordinary code does.

use anyhow::{Result, ensure};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

/// No instruction stores more than this at once.
pub const WIDEST_STORE: usize = 64;
pub const PAGE_BYTES: usize = 4096;

/// Is told of each store to a guarded page.
pub trait Witness: Sync {
    /// The store is about to happen, and its page is writable. False means that the page is not ours.
    fn before(&self, address: usize) -> bool;
    fn after(&self, address: usize);
}

static WITNESS: OnceLock<&'static dyn Witness> = OnceLock::new();
/// Where the current instruction has faulted: twice, if it straddles two pages.
static STEPPING: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Makes the pages that hold a range read-only, or writable again.
pub fn guard(range: Range<usize>, on: bool) {
    let start = range.start / PAGE_BYTES * PAGE_BYTES;
    let rights = if on { libc::PROT_READ } else { libc::PROT_READ | libc::PROT_WRITE };
    // SAFETY: callers pass rings and BAR pages, and the handlers let every store to them through.
    unsafe { libc::mprotect(start as *mut c_void, range.end - start, rights) };
}

#[cfg(target_arch = "x86_64")]
fn single_step(context: &mut libc::ucontext_t, on: bool) {
    const TRAP_FLAG: i64 = 0x100;
    let flags = &mut context.uc_mcontext.gregs[libc::REG_EFL as usize];
    *flags = if on { *flags | TRAP_FLAG } else { *flags & !TRAP_FLAG };
}

#[cfg(not(target_arch = "x86_64"))]
fn single_step(_: &mut libc::ucontext_t, _: bool) {}

extern "C" fn handle(signal: i32, details: &libc::siginfo_t, context: &mut libc::ucontext_t) {
    let (Some(witness), Ok(mut stepping)) = (WITNESS.get(), STEPPING.lock()) else { return };
    // SAFETY: errno is this thread's own.
    let errno = unsafe { *libc::__errno_location() };
    if signal == libc::SIGSEGV {
        // SAFETY: this signal carries an address.
        let address = unsafe { details.si_addr() } as usize;
        guard(address..address + 1, false);
        if stepping.contains(&address) || !witness.before(address) {
            crate::transcript::flush();
            // SAFETY: a real crash, which the repeated access will now cause.
            unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
            return guard(address..address + 1, true);
        }
        stepping.push(address);
    } else {
        for address in stepping.drain(..) {
            witness.after(address);
            guard(address..address + 1, true);
        }
    }
    single_step(context, signal == libc::SIGSEGV);
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// Installs the handlers.
pub fn install(witness: &'static dyn Witness) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "tracing stores needs the trap flag of x86-64");
    WITNESS.get_or_init(|| witness);
    for signal in [libc::SIGSEGV, libc::SIGTRAP] {
        // SAFETY: the action is plain data, and the handler has the three arguments of SA_SIGINFO.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (handle as *const () as usize, libc::SA_SIGINFO);
            ensure!(
                libc::sigaction(signal, &action, std::ptr::null_mut()) == 0,
                "cannot handle signal {signal}"
            );
        }
    }
    Ok(())
}
