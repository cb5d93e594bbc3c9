//! Watches one thread's system calls, through a seccomp listener. Each call still takes place.

use std::ffi::c_long;
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::{Arc, Barrier};
use std::thread;

use ferroce_emulator::probe::{MARKER_CALL, Marker};

use crate::emulator;

/// A system call that the watched thread is about to make.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: c_long,
    first_argument: u64,
}

impl Call {
    /// Whether the emulator has just answered a command in the kernel's place.
    pub fn ends_command(self) -> bool {
        self.is(Marker::Answered)
    }

    /// Whether it is this marker of the emulator's.
    pub fn is(self, marker: Marker) -> bool {
        self.number == MARKER_CALL && self.first_argument == marker as u64
    }
}

/// From now on, this thread stops at each system call until `observer` has returned on another thread.
///
/// The observer must not allocate, since the stopped thread may be inside `malloc`.
pub fn watch(mut observer: impl FnMut(Call) + Send + 'static) {
    const NOT_YET: i32 = -1;
    let shared = Arc::new((AtomicI32::new(NOT_YET), Barrier::new(2)));
    // SAFETY: gettid has no preconditions.
    let (watched, theirs) = (unsafe { libc::syscall(libc::SYS_gettid) } as u32, shared.clone());
    thread::spawn(move || {
        let (listener, started) = &*theirs;
        started.wait();
        // The watched thread cannot wake this one, because that would be a system call.
        while listener.load(SeqCst) == NOT_YET {
            thread::yield_now();
        }
        while serve(listener.load(SeqCst), watched, &mut observer) {}
    });
    shared.1.wait();
    let mut notify =
        libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &mut notify };
    // SAFETY: the program outlives the call, and the listener lets every call go on.
    let listener = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        libc::syscall(libc::SYS_seccomp, operation, flags, &program)
    };
    assert!(listener >= 0, "no seccomp listener: {}", io::Error::last_os_error());
    shared.0.store(listener as i32, SeqCst);
}

/// Lets one call go on. The result is false once no thread has the filter.
fn serve(listener: i32, watched: u32, observer: &mut impl FnMut(Call)) -> bool {
    // SAFETY: each structure is plain data, of the type that its request takes. The calls are raw, as the emulator
    // would put markers around the C library's.
    unsafe {
        let mut wanted = libc::pollfd { fd: listener, events: libc::POLLIN, revents: 0 };
        libc::syscall(libc::SYS_ppoll, &raw mut wanted, 1, 0usize, 0usize, 0usize);
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        if wanted.revents & libc::POLLIN != 0
            && libc::syscall(libc::SYS_ioctl, listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0
        {
            if call.pid == watched {
                observer(Call { number: call.data.nr.into(), first_argument: call.data.args[0] });
            }
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            libc::syscall(libc::SYS_ioctl, listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer);
        }
        wanted.revents & libc::POLLHUP == 0
    }
}

/// The numbers of a thread's system calls, where [`Counter::COMMAND`] is one that the emulator answered.
pub struct Counter {
    counts: Arc<Vec<AtomicU32>>,
    this_thread: PhantomData<*const ()>,
}

impl Counter {
    /// Stands for an `ioctl`, or another call that a real kernel would have got.
    pub const COMMAND: c_long = 1023;

    /// Starts to watch this thread. A thread can have one counter in its life.
    pub fn install() -> Self {
        let counts = Arc::new(Vec::from_iter((0..=Self::COMMAND).map(|_| AtomicU32::new(0))));
        let theirs = counts.clone();
        watch(move |call| {
            let number = if call.ends_command() { Self::COMMAND } else { call.number };
            theirs.get(number as usize).inspect(|count| _ = count.fetch_add(1, SeqCst));
        });
        Self { counts, this_thread: PhantomData }
    }

    /// Each kind of call that `action` made, and how often.
    pub fn during(&self, action: impl FnOnce()) -> Vec<(c_long, u32)> {
        let mut made = Vec::with_capacity(self.counts.len());
        emulator::mark_calls(true);
        self.counts.iter().for_each(|count| count.store(0, SeqCst));
        action();
        made.extend((0..).zip(self.counts.iter().map(|count| count.load(SeqCst))).filter(|call| call.1 > 0));
        emulator::mark_calls(false);
        made
    }

    /// How many `membarrier` calls `action` made.
    pub fn membarriers(&self, action: impl FnOnce()) -> u32 {
        let count = &self.counts[libc::SYS_membarrier as usize];
        let before = count.load(SeqCst);
        action();
        count.load(SeqCst) - before
    }
}
