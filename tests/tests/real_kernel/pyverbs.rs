//! rdma-core's own tests, from Debian's python3-pyverbs.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use ferroce_tests::{Provider, Setup, pyverbs_suite};

use crate::network;

/// It races with the kernel's completions, and fails now and then with the stock provider too.
const FLAKY_ON_6_12: &str = "test_resize_cq";

/// A copy of the suite that finds rxe0's netdev. It looks under a PCI device, which Soft-RoCE lacks.
fn suite_for_soft_roce() -> &'static Path {
    let suite = Path::new("/run/pyverbs-suite");
    assert!(Command::new("cp").arg("-aT").arg(pyverbs_suite()).arg(suite).status().expect("cp").success());
    let base = fs::read_to_string(suite.join("base.py")).expect("the suite");
    let base = base.replace("/sys/class/infiniband/{}/device/net/", "/run/netdevs/{}/");
    fs::write(suite.join("base.py"), base).expect("the copy");
    fs::create_dir_all("/run/netdevs/rxe0/veth0").expect("a directory");
    suite
}

#[test]
fn whatever_passes_on_stock_passes_on_ferroce() {
    let (_machine, suite) = (network("plain"), suite_for_soft_roce());
    let [mut stock, ours] = [Provider::Stock, Provider::Ferroce]
        .map(|provider| Setup::kernel().provider(provider).run_pyverbs(suite, "--dev rxe0 --gid 1"));
    let total =
        ours.outcome.stderr.rsplit("\nRan ").next().and_then(|rest| rest.split(' ').next()).expect("a count");
    let (on_stock, on_ours) = (stock.passed.len(), ours.passed.len());
    // Written past the test runner's capture.
    write!(io::stdout(), "(of {total} tests, {on_stock} pass on stock and {on_ours} on ferroce) ").unwrap();
    if std::env::var("IN_VM").as_deref() == Ok("6.12") {
        stock.passed.retain(|name| !name.ends_with(FLAKY_ON_6_12));
    }
    let through_rdma_cm = stock.passed.iter().filter(|name| name.starts_with("test_rdmacm.")).count();
    let passed = stock.passed.len();
    assert!(passed >= 96 && through_rdma_cm == 10, "only {passed} passed: {}", stock.outcome);
    let lost: Vec<_> = stock.passed.difference(&ours.passed).collect();
    assert!(lost.is_empty(), "{lost:#?} pass only on stock: {}", ours.outcome);
}
