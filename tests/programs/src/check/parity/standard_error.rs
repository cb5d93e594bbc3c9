//! Standard errors on which a plain `write` would block, or raise a signal.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::{null, null_mut};
use std::time::Duration;

use super::unknown;

/// Far above the size of the memory files with which the emulator answers for sysfs.
const FILE_SIZE_LIMIT: u64 = 1 << 40;

pub struct BadStream {
    writer: OwnedFd,
    /// The other end, if it is open. Nothing reads it.
    _reader: Option<OwnedFd>,
    /// `RLIMIT_FSIZE` while this is standard error.
    size_limit: Option<libc::rlim_t>,
}

fn status_flags(file: &OwnedFd) -> i32 {
    // SAFETY: the descriptor is open.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) }
}

/// Writes until a blocking write of one byte would wait.
fn fill(writer: &OwnedFd) -> io::Result<()> {
    let (flags, mut file) = (status_flags(writer), File::from(writer.try_clone()?));
    // SAFETY: the descriptor is open.
    let set_flags = |flags: i32| unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETFL, flags) };
    set_flags(flags | libc::O_NONBLOCK);
    // A terminal makes room again while it moves bytes on to its reader's buffer.
    while [&[b'x'; 512][..], b"x"].map(|bytes| (0..).take_while(|_| file.write(bytes).is_ok()).count())
        != [0; 2]
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    set_flags(flags);
    Ok(())
}

/// A pseudo-terminal's master and slave.
fn terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let (mut master, mut slave) = (0, 0);
    // SAFETY: writable results, which are new descriptors after a success.
    unsafe {
        ferroce_verbs::check(libc::openpty(&mut master, &mut slave, null_mut(), null(), null()))?;
        Ok((OwnedFd::from_raw_fd(master), OwnedFd::from_raw_fd(slave)))
    }
}

/// The signals that this thread blocks, and those that are pending.
fn signals() -> [Vec<i32>; 2] {
    // SAFETY: a signal set is plain data, which the calls fill in.
    unsafe {
        let (mut blocked, mut pending) = (std::mem::zeroed(), std::mem::zeroed());
        libc::pthread_sigmask(libc::SIG_BLOCK, null(), &mut blocked);
        libc::sigpending(&mut pending);
        [blocked, pending].map(|set| (1..32).filter(|&signal| libc::sigismember(&set, signal) == 1).collect())
    }
}

impl BadStream {
    /// `name` is `closed-`, `full-` or `stopped-` and then `pipe`, `socket` or `tty`; or it is `limited-file`.
    pub fn new(name: &str) -> io::Result<Self> {
        let (state, kind) = name.split_once('-').ok_or_else(|| unknown(name))?;
        let (reader, writer): (OwnedFd, OwnedFd) = match kind {
            "pipe" => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
            "socket" => UnixStream::pair().map(|(reader, writer)| (reader.into(), writer.into()))?,
            "tty" => terminal()?,
            "file" => (File::open("/dev/null")?.into(), tempfile::tempfile()?.into()),
            _ => return Err(unknown(name)),
        };
        match state {
            "closed" => {}
            "limited" => _ = File::from(writer.try_clone()?).seek(SeekFrom::Start(FILE_SIZE_LIMIT))?,
            "full" => fill(&writer)?,
            // SAFETY: the descriptor is open.
            "stopped" => ferroce_verbs::check(unsafe { libc::tcflow(writer.as_raw_fd(), libc::TCOOFF) })?,
            _ => return Err(unknown(name)),
        }
        // SAFETY: Rust's runtime ignores SIGPIPE, and this gives it the action that it has in a C program.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let size_limit = (state == "limited").then_some(FILE_SIZE_LIMIT);
        Ok(Self { writer, _reader: (state != "closed").then_some(reader), size_limit })
    }

    /// Runs `action` with this as standard error. It must leave the stream's flags and the thread's signals alone.
    pub fn during(&self, action: impl FnOnce()) -> io::Result<()> {
        let (usual, before) =
            (io::stderr().as_fd().try_clone_to_owned()?, (status_flags(&self.writer), signals()));
        // SAFETY: the descriptors are open, and a limit is plain data.
        unsafe {
            let mut limit = std::mem::zeroed();
            libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit);
            let rlim_cur = self.size_limit.unwrap_or(limit.rlim_cur);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur, ..limit });
            libc::dup2(self.writer.as_raw_fd(), libc::STDERR_FILENO);
            action();
            libc::dup2(usual.as_raw_fd(), libc::STDERR_FILENO);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
        }
        assert_eq!((status_flags(&self.writer), signals()), before);
        Ok(())
    }
}
