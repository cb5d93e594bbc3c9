//! Tells the user what the emulator rejects.

use std::fmt::Display;
use std::sync::OnceLock;

/// Gets every report, for a test.
pub(crate) static LISTENER: OnceLock<fn(&str)> = OnceLock::new();

/// Says on standard error what went wrong, where a real card would keep silent or give a bare code.
pub fn report(message: impl Display) {
    let message = message.to_string();
    LISTENER.get().inspect(|listener| listener(&message));
    if !std::env::var("FERROCE_LOG").is_ok_and(|level| level.trim().eq_ignore_ascii_case("off")) {
        // One write, and no lock that a fork could leave held.
        let _ =
            rustix::io::write(rustix::stdio::stderr(), format!("ferroce: emulator: {message}\n").as_bytes());
    }
}
