//! Where explanations go, and how many of them.

use std::ffi::CStr;
use std::fmt::{self, Arguments};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::last;
use super::text::Text;
use crate::settings;

/// How many different causes a process is told of, at each level.
const MOST_CAUSES: usize = 24;
/// Set by `ferroce run` to `INODE:PATH` of a file that it shows if its command fails.
pub const HELD_BACK_VARIABLE: &CStr = c"FERROCE_HELD_BACK";
/// A job may start any number of processes.
const MOST_HELD_BACK_BYTES: libc::off_t = 1 << 20;

/// Up to three lines.
pub(super) type Message = Text<1024>;

/// The values of `FERROCE_LOG`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[allow(missing_docs)]
pub enum Level {
    Off,
    Warn,
    Info,
    Debug,
}

static LEVEL: LazyLock<Level> = LazyLock::new(|| {
    let names = [("off", Level::Off), ("warn", Level::Warn), ("info", Level::Info), ("debug", Level::Debug)];
    let given = settings::text(c"FERROCE_LOG").unwrap_or_default();
    let known = names.into_iter().find(|(name, _)| given.eq_ignore_ascii_case(name.as_bytes()));
    if known.is_none() && !given.is_empty() {
        let given = given.escape_ascii();
        print(format_args!("FERROCE_LOG={given} is not one of off, warn, info and debug; using warn."));
    }
    known.map_or(Level::Warn, |(_, level)| level)
});

/// Whether `FERROCE_LOG` asks for this level.
pub fn enabled(level: Level) -> bool {
    level <= *LEVEL
}

/// One write, so that the lines of several processes do not mix.
fn write_lines(file: libc::c_int, message: Arguments<'_>) {
    let message = Message::of(message);
    let lines = Text::<1152>::of(fmt::from_fn(|out| {
        let indents = std::iter::once("").chain(std::iter::repeat("  "));
        message.as_str().lines().zip(indents).try_for_each(|(line, by)| writeln!(out, "ferroce: {by}{line}"))
    }));
    // SAFETY: the buffer has that many bytes.
    unsafe { libc::write(file, lines.as_bytes().as_ptr().cast(), lines.as_bytes().len()) };
}

fn print(message: Arguments<'_>) {
    keeping_errno(|| write_lines(libc::STDERR_FILENO, message));
}

/// Posting and polling leave errno alone, and so must what explains them.
pub(super) fn keeping_errno(work: impl FnOnce()) {
    // SAFETY: the location is this thread's.
    unsafe {
        let errno = *libc::__errno_location();
        work();
        *libc::__errno_location() = errno;
    }
}

/// Prints a line, if `FERROCE_LOG` asks for its level.
pub fn log(level: Level, message: Arguments<'_>) {
    if enabled(level) {
        print(message);
    }
}

/// Leaves a message with `ferroce run`. That may have ended, and the path may now be another process's file.
fn hold_back(message: Arguments<'_>) -> Option<()> {
    let (inode, path) = settings::raw(HELD_BACK_VARIABLE)?.to_str().ok()?.split_once(':')?;
    let path = Text::<64>::of(path);
    let path = path.as_c_str().as_ptr();
    // SAFETY: the path is a C string, the structure is plain data, and the descriptor is ours.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        let is_it = libc::stat(path, &mut status) == 0 && inode.parse() == Ok(status.st_ino);
        (is_it && status.st_nlink == 0 && status.st_size < MOST_HELD_BACK_BYTES).then_some(())?;
        let file = libc::open(path, libc::O_WRONLY | libc::O_APPEND | libc::O_CLOEXEC | libc::O_NONBLOCK);
        (file >= 0).then_some(())?;
        write_lines(file, message);
        libc::close(file);
    }
    Some(())
}

/// Two messages have the same cause if only their numbers differ. Never zero.
fn cause(message: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let words =
        message.split_whitespace().filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    words.for_each(|word| word.trim_end_matches(['s', ',', '.', ':']).hash(&mut hasher));
    hasher.finish() | 1
}

/// How many causes came before this one, if it is new. There is no lock, for a child of `fork` to find held.
fn rank_if_new(heard: &[AtomicU64], cause: u64) -> Option<usize> {
    for (rank, place) in heard.iter().enumerate() {
        match place.compare_exchange(0, cause, Relaxed, Relaxed) {
            Ok(_) => return Some(rank),
            Err(known) if known == cause => return None,
            Err(_) => {}
        }
    }
    None
}

fn deliver(level: Level, message: Arguments<'_>, pending: bool) {
    static HEARD: [[AtomicU64; MOST_CAUSES + 1]; 2] = [const { [const { AtomicU64::new(0) }; _] }; _];
    let message = Message::of(message);
    let message = message.as_str();
    last::remember(message, pending);
    if enabled(Level::Debug) {
        return print(format_args!("{message}"));
    }
    match rank_if_new(&HEARD[usize::from(level > Level::Warn)], cause(message)) {
        Some(MOST_CAUSES) => log(
            level,
            format_args!("{MOST_CAUSES} different failures are explained; FERROCE_LOG=debug shows the rest."),
        ),
        Some(_) if enabled(level) => print(format_args!("{message}")),
        Some(_) if enabled(Level::Warn) => drop(hold_back(format_args!("{message}"))),
        _ => {}
    }
}

/// Explains the failure of the control verb that this thread is in. Below [`Level::Warn`] it is held back.
#[cold]
#[inline(never)]
pub fn report(level: Level, message: Arguments<'_>) {
    keeping_errno(|| deliver(level, message, true));
}

/// The same for a work request, a completion or an event.
#[cold]
#[inline(never)]
pub(super) fn tell(level: Level, message: Arguments<'_>) {
    keeping_errno(|| deliver(level, message, false));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_do_not_make_a_new_cause_but_words_do() {
        let heard = [const { AtomicU64::new(0) }; 2];
        let ranks = ["QP 0x1a has 1 SGE.", "QP 0xbb has 30 SGEs.", "QP 0x1a is full.", "no room", "no room"]
            .map(|message| rank_if_new(&heard, cause(message)));
        assert_eq!(ranks, [Some(0), None, Some(1), None, None]);
    }
}
