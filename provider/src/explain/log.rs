//! Messages on standard error.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::panic::Location;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::settings;

/// How many different causes a process is told of.
const MOST_CAUSES: usize = 32;

/// The values of `FERROCE_LOG`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[allow(missing_docs)]
pub enum Level {
    Off,
    Warn,
    Info,
    Debug,
}

static LEVEL: LazyLock<Level> = LazyLock::new(|| match settings::text("FERROCE_LOG").as_deref() {
    Some("off") => Level::Off,
    None | Some("warn" | "") => Level::Warn,
    Some("info") => Level::Info,
    Some("debug") => Level::Debug,
    Some(other) => {
        print(format_args!("FERROCE_LOG={other:?} is not one of off, warn, info and debug; using warn"));
        Level::Warn
    }
});

/// One write, so that the lines of several processes do not mix.
fn print(message: Arguments<'_>) {
    let _ = io::stderr().write_all(format!("ferroce: {message}\n").as_bytes());
}

/// Prints a line, if `FERROCE_LOG` asks for its level.
pub fn log(level: Level, message: Arguments<'_>) {
    if level <= *LEVEL {
        print(message);
    }
}

/// Explains a failure on `device`. Each place in the code is one cause, and is heard once.
#[cold]
#[track_caller]
pub fn report(level: Level, device: &str, why: Arguments<'_>) {
    static HEARD: Mutex<Vec<&Location<'_>>> = Mutex::new(Vec::new());
    if level > *LEVEL {
        return;
    }
    let mut heard = HEARD.lock().unwrap_or_else(PoisonError::into_inner);
    if heard.len() < MOST_CAUSES && !heard.contains(&Location::caller()) {
        heard.push(Location::caller());
        print(format_args!("{device}: {why}"));
    }
}
