//! Which messages are printed, and how.

use std::ffi::CStr;
use std::fmt::{Arguments, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::IoSlice;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use super::text::Text;
use super::{Causes, last};
use crate::device::Device;
use crate::ffi::{output, settings};

/// How many different causes a process is told of, at each level.
const MOST_CAUSES: usize = 24;
/// Set by `ferroce run` to `INODE:PATH` of a file that it shows if its command fails.
pub const HELD_BACK_VARIABLE: &CStr = c"FERROCE_HELD_BACK";
/// A job may start any number of processes.
const MOST_HELD_BACK_BYTES: u64 = 1 << 20;
const MOST_LINES: usize = 4;

/// A message. No more than one is on the stack at a time, because a poller's may be small.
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
#[inline]
pub fn enabled(level: Level) -> bool {
    level <= *LEVEL
}

/// Gives `write` the lines of a message with their prefixes, for one call: the lines of several processes must not mix.
#[inline(never)]
fn write_lines(message: &str, write: &dyn Fn(&[IoSlice<'_>])) {
    let (mut pieces, mut count) = ([IoSlice::new(b"\n"); 2 * MOST_LINES + 1], 0);
    for (line, pair) in message.lines().zip(pieces.as_chunks_mut().0) {
        let prefix: &[u8] = if count == 0 { b"ferroce: " } else { b"\nferroce:   " };
        *pair = [IoSlice::new(prefix), IoSlice::new(line.as_bytes())];
        count += 2;
    }
    write(&pieces[..=count]);
}

#[inline(never)]
fn print(message: Arguments<'_>) {
    output::unnoticed(|| write_lines(Message::of(message).as_str(), &output::write_stderr));
}

/// Prints a line, if `FERROCE_LOG` asks for its level.
pub fn log(level: Level, message: Arguments<'_>) {
    if enabled(level) {
        print(message);
    }
}

/// Leaves a message with `ferroce run`. That may have ended, and the path may now be another process's file.
#[inline(never)]
fn hold_back(message: &str) -> Option<()> {
    let (inode, path) = settings::raw(HELD_BACK_VARIABLE)?.to_str().ok()?.split_once(':')?;
    let path = Text::<64>::of(path);
    // Opening any other file to write might have an effect.
    let status = output::open(path.as_c_str(), libc::O_PATH)?.metadata().ok()?;
    let is_it = inode.parse() == Ok(status.ino()) && status.nlink() == 0;
    (is_it && status.len() < MOST_HELD_BACK_BYTES).then_some(())?;
    let file = output::open(path.as_c_str(), libc::O_WRONLY | libc::O_APPEND)?;
    write_lines(message, &|pieces| output::write_without_signals(&file, pieces));
    Some(())
}

/// Two messages have the same cause if only their numbers differ.
#[inline(never)]
fn cause(message: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let words =
        message.split_whitespace().filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    words.for_each(|word| word.trim_end_matches(['s', ',', '.', ':']).hash(&mut hasher));
    hasher.finish()
}

fn deliver(level: Level, words: Arguments<'_>, is_pending: bool) {
    static PRINTED: [Causes<{ MOST_CAUSES + 1 }>; 2] = [const { Causes::new() }; 2];
    let mut message = Message::default();
    let _ = message.write_fmt(words);
    if last::remember(message.as_str(), is_pending) {
        return;
    }
    match PRINTED[usize::from(level > Level::Warn)].rank_if_new(cause(message.as_str())) {
        _ if enabled(Level::Debug) => {}
        Some(MOST_CAUSES) if enabled(level) => {
            message.clear();
            let _ = write!(
                message,
                "{MOST_CAUSES} different failures are explained; FERROCE_LOG=debug shows the rest."
            );
        }
        Some(_) if enabled(level) => {}
        Some(..MOST_CAUSES) if enabled(Level::Warn) => {
            hold_back(message.as_str());
            return;
        }
        _ => return,
    }
    write_lines(message.as_str(), &output::write_stderr);
}

/// Explains the failure of the control verb that this thread is in. Below [`Level::Warn`] it is held back.
#[cold]
#[inline(never)]
pub fn report(level: Level, message: Arguments<'_>) {
    output::unnoticed(|| deliver(level, message, true));
}

/// [`report`], behind the device's name.
#[cold]
#[inline(never)]
pub fn report_on(device: &Device, level: Level, why: Arguments<'_>) {
    report(level, format_args!("{}: {why}", device.name));
}

/// Explains a work request, a completion or an event.
#[cold]
#[inline(never)]
pub fn tell(level: Level, message: Arguments<'_>) {
    output::unnoticed(|| deliver(level, message, false));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_do_not_make_a_new_cause_but_words_do() {
        let heard = Causes::<2>::new();
        let ranks = ["QP 0x1a has 1 SGE.", "QP 0xbb has 30 SGEs.", "QP 0x1a is full.", "no room", "no room"]
            .map(|message| heard.rank_if_new(cause(message)));
        assert_eq!(ranks, [Some(0), None, Some(1), None, None]);
    }
}
