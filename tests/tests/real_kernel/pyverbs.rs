//! rdma-core's own tests, from Debian's python3-pyverbs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::time::Duration;

use ferroce_tests::{Outcome, Provider, Setup, cache};

use crate::network;

/// It races with the kernel's completions, and fails now and then with the stock provider too.
const FLAKY_ON_6_12: &str = "test_resize_cq";

/// The names of the tests that passed.
fn run(provider: Provider) -> (BTreeSet<String>, Outcome) {
    let script = cache().join("pyverbs-tests/run_tests.py");
    let argv = ["/usr/bin/python3", script.to_str().expect("a path"), "-v", "--dev", "rxe0", "--gid", "1"];
    let outcome = Setup::kernel().provider(provider).timeout(Duration::from_secs(400)).spawn(argv).wait();
    outcome.assert_provider().assert_prints("\nRan ");
    let (mut passed, mut current) = (BTreeSet::new(), "");
    for line in outcome.stderr.lines() {
        if let Some((_, rest)) = line.split_once(" (tests.") {
            current = rest.split(')').next().expect("a name");
        }
        if line == "ok" || line.ends_with("... ok") {
            passed.insert(current.to_owned());
        }
    }
    (passed, outcome)
}

#[test]
fn whatever_passes_on_stock_passes_on_ferroce() {
    let _machine = network("plain");
    fs::create_dir_all("/run/netdevs/rxe0/veth0").expect("a directory");
    let ((mut stock, stock_outcome), (ours, outcome)) = (run(Provider::Stock), run(Provider::Ferroce));
    let total =
        outcome.stderr.rsplit("\nRan ").next().and_then(|rest| rest.split(' ').next()).expect("a count");
    // Written past the test runner's capture.
    write!(io::stdout(), "(of {total} tests, {} pass on stock and {} on ferroce) ", stock.len(), ours.len())
        .unwrap();
    if std::env::var("IN_VM").as_deref() == Ok("6.12") {
        stock.retain(|name| !name.ends_with(FLAKY_ON_6_12));
    }
    let through_rdma_cm = stock.iter().filter(|name| name.starts_with("test_rdmacm.")).count();
    assert!(stock.len() >= 96 && through_rdma_cm == 10, "only {} passed: {stock_outcome}", stock.len());
    let lost: Vec<_> = stock.difference(&ours).collect();
    assert!(lost.is_empty(), "{lost:#?} pass only on stock: {outcome}");
}
