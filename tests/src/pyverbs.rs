//! rdma-core's own tests, from Debian's python3-pyverbs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Outcome, Setup, cache};

/// Runs the script that is named first, with the suite's random sizes and flags seeded.
const SEEDED: &str = "import os, random, runpy, sys; random.seed(1); del sys.argv[0]; \
    sys.path[0] = os.path.dirname(sys.argv[0]); runpy.run_path(sys.argv[0], run_name='__main__')";

/// The directory with the suite, as Debian ships it.
pub fn pyverbs_suite() -> PathBuf {
    let suite = cache().join("pyverbs-suite");
    assert!(suite.exists(), "{} is not there: run tools/test", suite.display());
    suite
}

/// What became of the tests of one run. Each is named `MODULE.CLASS.METHOD`.
#[derive(Debug)]
pub struct Report {
    /// All that ran.
    pub ran: BTreeSet<String>,
    /// Those that passed.
    pub passed: BTreeSet<String>,
    /// Those that skipped themselves.
    pub skipped: BTreeSet<String>,
    /// The run, which succeeded only if no test failed.
    pub outcome: Outcome,
}

impl Setup {
    /// Runs the suite in this directory, with these arguments of its `run_tests.py`, separated by spaces.
    #[track_caller]
    pub fn run_pyverbs(self, suite: &Path, arguments: &str) -> Report {
        let script = suite.join("run_tests.py");
        let python = ["/usr/bin/python3", "-Wignore", "-c", SEEDED, script.to_str().expect("a path"), "-v"];
        let argv = python.into_iter().chain(arguments.split_whitespace());
        let outcome = self.timeout(Duration::from_secs(900)).spawn(argv).wait();
        outcome.assert_provider().assert_prints("\nRan ");
        let ([mut ran, mut passed, mut skipped], mut current) = ([const { BTreeSet::new() }; 3], "");
        for line in outcome.stderr.lines() {
            if let Some((_, rest)) = line.split_once(" (tests.") {
                current = rest.split(')').next().expect("a name");
                ran.insert(current.to_owned());
            }
            // A message of ferroce's pushes the verdict onto a line of its own.
            match line.rsplit("... ").next() {
                Some("ok") => passed.insert(current.to_owned()),
                Some(verdict) if verdict.starts_with("skipped ") => skipped.insert(current.to_owned()),
                _ => false,
            };
        }
        Report { ran, passed, skipped, outcome }
    }
}
