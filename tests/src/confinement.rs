//! The restrictions that containers put on a process.

use std::io;

use libc::{c_long, sock_filter};

/// The calls with which one process reaches into another.
pub const CROSS_PROCESS_CALLS: [c_long; 3] =
    [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_ptrace];

/// A seccomp filter that has some system calls fail.
#[derive(Clone, Debug)]
pub struct Filter(Vec<sock_filter>);

pub(crate) fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Filter {
    /// Each call fails with EPERM, but `clone3` with ENOSYS, from which the C library falls back.
    pub fn denying(calls: &[c_long]) -> Self {
        Self::answering(calls, |call| if call == libc::SYS_clone3 { libc::ENOSYS } else { libc::EPERM })
    }

    /// Each call does nothing, and seems to succeed.
    ///
    /// # Safety
    /// No process under the filter relies on the effect of these calls for its memory safety.
    pub unsafe fn skipping(calls: &[c_long]) -> Self {
        Self::answering(calls, |_| 0)
    }

    fn answering(calls: &[c_long], errno: fn(c_long) -> i32) -> Self {
        let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
        for &call in calls {
            steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
            steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno(call) as u32));
        }
        steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
        Self(steps)
    }

    /// Puts it on all threads, and on later children. It may be called between `fork` and `exec`.
    pub fn install(&self) -> io::Result<()> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the program outlives the call. It makes calls fail, or its maker has vouched for it.
        unsafe {
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))?;
            let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
            check(libc::syscall(libc::SYS_seccomp, operation, flags, &program) as libc::c_int)
        }
    }
}

/// A user with no capabilities, even as root, under a filter.
#[derive(Clone, Debug)]
pub(crate) struct Confinement {
    pub user: u32,
    pub filter: Filter,
}

impl Confinement {
    /// For a child of root, between `fork` and `exec`.
    pub fn enter(&self) -> io::Result<()> {
        // SAFETY: these calls take only numbers. Dropping fails past the last capability that Linux knows.
        unsafe {
            (0..).find(|&capability: &libc::c_ulong| {
                libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) != 0
            });
        }
        become_user(self.user)?;
        self.filter.install()
    }
}

/// Gives up root for a user, with only the group of the same number. It may be called between `fork` and `exec`.
pub(crate) fn become_user(user: u32) -> io::Result<()> {
    // SAFETY: these calls take only numbers, and an empty list.
    unsafe {
        check(libc::setgroups(0, std::ptr::null()))?;
        check(libc::setgid(user))?;
        check(libc::setuid(user))
    }
}
