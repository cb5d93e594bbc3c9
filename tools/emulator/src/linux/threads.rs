//! The emulator's own threads, which must not keep a process alive.
//!
//! The C library ends a process when its last thread ends, and it counts ours too. That can only happen after the main
//! thread has called `pthread_exit`. From then on, a thread watches for the program's last one to go.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rustix::process::Pid;

use crate::{Errno, Result, read_text};

const WATCH_INTERVAL: Duration = Duration::from_millis(10);

/// Never more than the threads from [`spawn`] that exist.
static OWN_THREADS: AtomicUsize = AtomicUsize::new(0);
static MAIN_HAS_ENDED: AtomicBool = AtomicBool::new(false);
static IS_WATCHED: AtomicBool = AtomicBool::new(false);

/// Starts a thread that takes none of the program's signals, and waits until it runs. Gives its id, unless it is slow
/// to start.
///
/// The wait is needed because a new thread maps its heap, and libfabric and UCX go on to patch `mmap` and `munmap`.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Option<Pid>> {
    /// In a library's constructor, the thread may need the loader's lock, which the caller has.
    const START_TIMEOUT: Duration = Duration::from_secs(2);
    let (starting, started) = std::sync::mpsc::sync_channel(1);
    let body = move || {
        OWN_THREADS.fetch_add(1, SeqCst);
        let _ = starting.send(rustix::thread::gettid());
        drop(starting);
        watch_if_needed();
        body();
        OWN_THREADS.fetch_sub(1, SeqCst);
    };
    // SAFETY: the sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut all, mut old) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut());
        thread.map_err(|_| Errno::AGAIN)?;
    }
    Ok(started.recv_timeout(START_TIMEOUT).ok())
}

/// Call this once, on the main thread.
pub(super) fn follow_main_thread() {
    static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
    extern "C" fn main_ends(_: *mut c_void) {
        MAIN_HAS_ENDED.store(true, SeqCst);
        watch_if_needed();
    }
    /// The thread that forks is the child's main thread, and its only one.
    extern "C" fn become_main() {
        OWN_THREADS.store(0, SeqCst);
        MAIN_HAS_ENDED.store(false, SeqCst);
        IS_WATCHED.store(false, SeqCst);
        // SAFETY: the key exists. Any value but null has its destructor run.
        KEY.get().inspect(|&&key| _ = unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) });
    }
    let mut key = 0;
    // SAFETY: both functions live as long as the process.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(main_ends)) == 0 {
            libc::pthread_setspecific(*KEY.get_or_init(|| key), std::ptr::dangling());
            libc::pthread_atfork(None, None, Some(become_main));
        }
    }
}

fn watch_if_needed() {
    if MAIN_HAS_ENDED.load(SeqCst) && OWN_THREADS.load(SeqCst) > 0 && !IS_WATCHED.swap(true, SeqCst) {
        let _ = spawn("ferroce-exit", exit_after_the_program);
    }
}

fn exit_after_the_program() {
    while !only_ours_are_left() {
        std::thread::sleep(WATCH_INTERVAL);
    }
    // SAFETY: the set is plain data. This is what the C library does in a process's last thread, whose exit handlers
    // can be interrupted.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
        libc::exit(0);
    }
}

fn only_ours_are_left() -> bool {
    /// Counted from the state, which follows the name. The count includes a main thread that has ended.
    const THREAD_COUNT_FIELD: usize = 17;
    let before = OWN_THREADS.load(SeqCst);
    let stat = read_text("/proc/self/stat");
    let ours = before.min(OWN_THREADS.load(SeqCst));
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_whitespace());
    fields.first() == Some(&"Z") && fields.get(THREAD_COUNT_FIELD) == Some(&&*(ours + 1).to_string())
}
