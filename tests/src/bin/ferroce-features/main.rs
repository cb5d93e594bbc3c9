//! Tries each row of the table in `docs/verbs.md` on the first device, with its data checked.
//!
//! It prints `ROW: CELL` for each, where the cell is what the table should say. Arguments choose the rows that
//! contain them.

mod absent;
mod completions;
mod domains;
mod memory;
mod queue_pairs;
mod rig;
mod windows;

use std::ffi::{CStr, c_char, c_void};
use std::{env, io, thread};

use ferroce_verbs::abi::*;
use ferroce_verbs::symbol;

use rig::Rig;

/// A row of the table.
struct Feature {
    name: &'static str,
    /// Panics on a wrong result. An error is the device's refusal.
    exercise: fn(&Rig) -> io::Result<()>,
    /// Whether `ibv_query_device_ex` offers it, where that has a way to.
    advertised: Option<fn(&ibv_device_attr_ex) -> bool>,
}

const fn row(name: &'static str, exercise: fn(&Rig) -> io::Result<()>) -> Feature {
    Feature { name, exercise, advertised: None }
}

impl Feature {
    const fn offered_if(self, advertised: fn(&ibv_device_attr_ex) -> bool) -> Self {
        Self { advertised: Some(advertised), ..self }
    }

    fn cell(&self) -> String {
        let rig = Rig::open().expect("a device");
        let outcome = (self.exercise)(&rig);
        if rig.context.is_ferroce() {
            let offered = self.advertised.is_some_and(|advertised| advertised(&rig.attributes));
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

fn last_explanation() -> Option<String> {
    // SAFETY: this is its prototype in ferroce.h. The result is null or a C string.
    unsafe {
        let function: extern "C" fn() -> *const c_char =
            std::mem::transmute::<*mut c_void, _>(symbol(c"ferroce_last_explanation")?.as_ptr());
        let text = function();
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

fn main() {
    let wanted: Vec<_> = env::args().skip(1).collect();
    let groups =
        [queue_pairs::ROWS, memory::ROWS, windows::ROWS, completions::ROWS, domains::ROWS, absent::ROWS];
    for feature in groups.into_iter().flatten() {
        if wanted.is_empty() || wanted.iter().any(|words| feature.name.contains(words)) {
            // A thread of its own starts with no explanation, and gives a panic the row's name.
            let trial = thread::Builder::new().name(feature.name.into()).spawn(|| feature.cell());
            println!("{}: {}", feature.name, trial.expect("a thread").join().expect("a verdict"));
        }
    }
}
