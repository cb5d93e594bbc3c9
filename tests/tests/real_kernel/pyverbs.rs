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
    let run = |provider, selection: &str| {
        Setup::kernel().provider(provider).run_pyverbs(suite, &format!("--dev rxe0 --gid 1 {selection}"))
    };
    let ours = run(Provider::Ferroce, "");
    let (total, passed) = (ours.ran.len(), ours.passed.len());
    // Written past the test runner's capture.
    write!(io::stdout(), "({passed} of {total} pass on ferroce) ").unwrap();
    let through_rdma_cm = ours.passed.iter().filter(|name| name.starts_with("test_rdmacm.")).count();
    assert!(passed >= 96 && through_rdma_cm == 10, "only {passed} passed: {}", ours.outcome);

    // Stock runs only the tests that did not pass on ferroce, which halves the time.
    let rest = &ours.ran - &ours.passed;
    let mut stock =
        run(Provider::Stock, &rest.iter().map(|name| format!("-k *.{name} ")).collect::<String>());
    assert_eq!(stock.ran, rest, "{}", stock.outcome);
    if std::env::var("IN_VM").as_deref() == Ok("6.12") {
        stock.passed.retain(|name| !name.ends_with(FLAKY_ON_6_12));
    }
    assert!(stock.passed.is_empty(), "{:#?} pass only on stock: {}", stock.passed, ours.outcome);
}
