//! What a player writes to standard output: sections of lines, and at the end what it has covered.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Mutex, OnceLock};

/// Starts the line that starts a section.
pub const SECTION: &str = "== ";
/// The title of the last section. Each of its lines is a count and what was counted.
pub const COVERAGE: &str = "coverage";

static OUTPUT: OnceLock<File> = OnceLock::new();
static TEXT: Mutex<String> = Mutex::new(String::new());
static COVERED: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// Takes standard output for the transcript alone. Stock mlx4 prints its error CQEs there.
pub fn start() -> std::io::Result<()> {
    let output = std::io::stdout().as_fd().try_clone_to_owned()?;
    OUTPUT.get_or_init(|| output.into());
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    section("start");
    Ok(())
}

/// Writes one line.
macro_rules! note {
    ($($words:tt)*) => {
        $crate::transcript::line(&format!($($words)*))
    };
}
pub(crate) use note;

pub fn line(words: &str) {
    TEXT.lock().expect("no panic while writing").extend([words, "\n"]);
}

/// Sends what has been written so far.
pub fn flush() {
    let text = std::mem::take(&mut *TEXT.lock().expect("no panic while writing"));
    if OUTPUT.get().is_some_and(|mut output| output.write_all(text.as_bytes()).is_err()) {
        // The comparing process has closed the pipe, after too many differences.
        std::process::exit(1);
    }
}

pub fn section(title: &str) {
    note!("{SECTION}{title}");
    flush();
}

/// Counts one occurrence of something that the run should include.
pub fn cover(what: &str) {
    *COVERED.lock().expect("no panic while counting").entry(what.into()).or_default() += 1;
}

pub fn covered(what: &str) -> u64 {
    COVERED.lock().expect("no panic while counting").get(what).copied().unwrap_or(0)
}

/// Writes the last section.
pub fn finish() {
    section(COVERAGE);
    COVERED.lock().expect("no panic while counting").iter().for_each(|(what, count)| note!("{count} {what}"));
    flush();
}
