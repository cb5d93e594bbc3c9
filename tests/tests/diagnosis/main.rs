//! What ferroce tells a user, on the emulator: explanations, `ferroce doctor` and `ferroce selftest`.

mod doctor;
mod mistakes;
mod neighbours;
mod output;
mod selftest;

use ferroce_tests::{Outcome, compile, scratch};
use serde_json::Value;

fn parsed(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|error| panic!("{error}: {outcome}"))
}
