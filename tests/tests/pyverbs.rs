//! rdma-core's own vendor-neutral tests, unmodified, through ferroce on each emulated NIC.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use ferroce_tests::{Provider, Setup, pyverbs_suite};

const SKIPS: &str = include_str!("../pyverbs-skips");
/// The heading of the tests that run only where the machine has something more.
const MACHINE: &str = "machine";

/// The tests under the headings that have this name.
fn listed(name: &str) -> BTreeSet<String> {
    let (mut tests, mut applies) = (BTreeSet::new(), false);
    for line in SKIPS.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.split_once(": ") {
            Some((names, _reason)) => applies = names.split(' ').any(|named| named == name),
            None => tests.extend(applies.then(|| line.trim().to_owned())),
        }
    }
    tests
}

static VENDOR_NEUTRAL: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    let setup = Setup::kernel();
    let mut command = setup.command("/usr/bin/python3");
    command.arg(pyverbs_suite().join("run_tests.py")).arg("--list-tests");
    let listing = setup.start(command).wait();
    let tests = listing.assert_success().stdout.lines().filter_map(|line| line.strip_prefix("tests."));
    let of_vendor = |test: &str| test.starts_with("test_mlx5") || test.starts_with("test_efa");
    tests.filter(|test| !of_vendor(test)).map(String::from).collect()
});

/// Runs the suite with the GID of this index. `name` is that of its headings in the list of skips.
fn check(name: &str, setup: Setup, gid: u8, least_passed: usize) {
    let run = |setup: Setup, tests: &BTreeSet<String>| {
        let tests: String = tests.iter().map(|test| format!(" tests.{test}")).collect();
        setup.run_pyverbs(&pyverbs_suite(), &format!("--gid {gid}{tests}"))
    };
    let tests = &*VENDOR_NEUTRAL - &listed(&format!("{name}-not-run"));
    let ours = run(setup.clone(), &tests);
    ours.outcome.assert_success();
    assert_eq!(&ours.passed | &ours.skipped, tests, "{}", ours.outcome);
    assert!(ours.passed.len() >= least_passed, "only {} passed", ours.passed.len());

    let (expected, optional) = (listed(name), listed(MACHINE));
    let changed: Vec<_> = (&(&ours.skipped ^ &expected) - &optional).into_iter().collect();
    assert!(changed.is_empty(), "tests/pyverbs-skips is wrong about {changed:#?}: {}", ours.outcome);

    // Only the skipped tests are run on stock, since the rest have passed on ferroce.
    let stock = run(setup.provider(Provider::Stock), &ours.skipped);
    stock.outcome.assert_prints(&format!("\nRan {} tests", ours.skipped.len()));
    assert!(stock.passed.is_empty(), "{:#?} pass only on stock", stock.passed);
}

#[test]
fn cx5() {
    check("cx5", Setup::emulated("cx5"), 3, 141);
}

#[test]
fn cx3() {
    check("cx3", Setup::emulated("cx3"), 3, 107);
}

#[test]
fn cx3_on_infiniband() {
    check("cx3-infiniband", Setup::emulated("cx3").flags("--infiniband"), 0, 110);
}

#[test]
fn hip08() {
    check("hip08", Setup::emulated("hip08"), 3, 68);
}

#[test]
fn hip09() {
    check("hip09", Setup::emulated("hip09"), 3, 95);
}
