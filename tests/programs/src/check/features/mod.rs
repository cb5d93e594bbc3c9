//! Tries each row of the table in `docs/verbs.md` on the first device, with its data checked.
//!
//! It prints `ROW: CELL` for each, where the cell is what the table should say. Arguments choose the rows that
//! contain them.

mod absent;
mod completions;
mod domains;
pub mod memory;
mod queue_pairs;
mod region;
mod windows;

use std::{io, thread};

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;

/// A row of the table.
struct Feature {
    name: &'static str,
    /// Panics on a wrong result. An error is the device's refusal.
    exercise: fn(&Fixture) -> io::Result<()>,
    /// Whether `ibv_query_device_ex` offers it, where that has a way to.
    advertised: Option<fn(&ibv_device_attr_ex) -> bool>,
}

const fn row(name: &'static str, exercise: fn(&Fixture) -> io::Result<()>) -> Feature {
    Feature { name, exercise, advertised: None }
}

impl Feature {
    const fn offered_if(self, advertised: fn(&ibv_device_attr_ex) -> bool) -> Self {
        Self { advertised: Some(advertised), ..self }
    }

    fn cell(&self) -> String {
        let fixture = Fixture::open(Options::default()).expect("a device");
        let outcome = (self.exercise)(&fixture);
        if fixture.context.is_ferroce() {
            let attributes = fixture.context.query_device_ex().expect("the attributes");
            let offered = self.advertised.is_some_and(|advertised| advertised(&attributes));
            assert!(outcome.is_ok() || !offered, "it is advertised, but gives {outcome:?}");
            if outcome.as_ref().is_err_and(|error| error.raw_os_error().is_some()) {
                let reason = last_explanation().unwrap_or_else(|| panic!("no reason for {outcome:?}"));
                assert!(!reason.contains("gave no reason"), "{reason}");
            }
        }
        match outcome.map_err(|error| (error.raw_os_error(), error)) {
            Ok(()) => "yes".into(),
            Err((Some(libc::EOPNOTSUPP), _)) => "no".into(),
            Err((Some(libc::EINVAL), _)) => "EINVAL".into(),
            Err((_, error)) => error.to_string(),
        }
    }
}

fn has_flag(attributes: &ibv_device_attr_ex, flags: u32) -> bool {
    attributes.orig_attr.device_cap_flags & flags != 0
}

/// A function that older releases of libibverbs lack.
fn present<F>(function: Option<F>) -> io::Result<F> {
    function.ok_or_else(|| io::Error::other("not in this libibverbs"))
}

pub fn run(wanted: &[&str]) -> io::Result<()> {
    let groups =
        [queue_pairs::ROWS, memory::ROWS, windows::ROWS, completions::ROWS, domains::ROWS, absent::ROWS];
    for feature in groups.into_iter().flatten() {
        if wanted.is_empty() || wanted.iter().any(|words| feature.name.contains(words)) {
            // A thread of its own starts with no explanation, and gives a panic the row's name.
            let trial = thread::Builder::new().name(feature.name.into()).spawn(|| feature.cell());
            println!("{}: {}", feature.name, trial.expect("a thread").join().expect("a verdict"));
        }
    }
    Ok(())
}
