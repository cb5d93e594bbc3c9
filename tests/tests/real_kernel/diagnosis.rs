//! Explanations, `ferroce doctor` and `ferroce selftest`.

use ferroce_tests::{Outcome, RdmaCore, Setup, artefact, common_mistakes, network_of};
use serde_json::Value;

use crate::network;

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

fn check(mistake: &str) {
    let mut built = network(network_of(mistake));
    if ["moved_gid", "failed_over_gid"].contains(&mistake) {
        *built = None;
    }
    let limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"];
    Setup::kernel().assert_mistake(mistake, if mistake == "locked_memory" { &limited } else { &[] });
}

mod mistakes {
    use super::*;
    common_mistakes!(check);
}

/// Runs a script, in which `$0` is `ferroce`, with mounts of its own.
fn script(text: &str) -> Outcome {
    let setup = Setup::kernel();
    let mut command = setup.command("unshare");
    command.args(["--mount", "sh", "-ec", text]).arg(artefact("ferroce"));
    setup.start(command).wait()
}

#[test]
fn doctor_needs_no_root_and_follows_the_routing_table() {
    let _machine = network("plain");
    let outcome = script(&format!("chmod 666 /dev/infiniband/*; {AS_NOBODY} \"$0\" doctor --to 2001:db8::7"));
    for fact in [
        "rxe: /etc/libibverbs.d/rxe.driver names it",
        "ferroce: it is preloaded",
        "Ethernet, active, MTU 1024",
        "veth0, MTU 1500",
        "RoCE v2     veth0  <- best on this port",
        "To reach 2001:db8::7: rxe0 port 1, GID index 2 (2001:db8::1, RoCE v2)",
    ] {
        outcome.assert_success().assert_prints(fact);
    }
    script("\"$0\" doctor --to 198.51.100.7").assert_failure().assert_prints("no route to 198.51.100.7");
}

#[test]
fn doctor_finds_a_closed_node_a_missing_provider_and_an_unreadable_gid() {
    let _machine = network("plain");
    let outcome = script(&format!(
        "mount -t tmpfs none /etc/libibverbs.d; echo driver absent >/etc/libibverbs.d/absent.driver
         mount --bind /dev/null /sys/class/infiniband/rxe0/ports/1/gid_attrs/types/1
         chmod 600 /dev/infiniband/*; {AS_NOBODY} \"$0\" doctor"
    ));
    for fact in [
        "error: rxe0 needs /dev/infiniband/uverbs0, which this user may not read and write (mode 0600)",
        "absent.driver names a provider that does not load",
        "unreadable  veth0",
        "2001:db8::1      RoCE v2     veth0  <- best on this port",
    ] {
        outcome.assert_failure().assert_prints(fact);
    }
}

#[test]
fn selftest_passes_through_both_providers() {
    let _machine = network("plain");
    let (oracle, is_newer) = (RdmaCore::oracle(), std::env::var("IN_VM").as_deref() != Ok("6.1"));
    let outcome = Setup::kernel().rdma_core(oracle).ferroce("selftest --json --timeout 200");
    let report: Value = serde_json::from_str(&outcome.assert_success().stdout).expect("JSON");
    let cases = report["ports"][0]["cases"].as_array().expect("cases");
    assert!(!cases.is_empty() && !outcome.stdout.contains("192.0.2"), "{outcome}");
    for case in cases {
        let has_it = match case["name"].as_str().expect("a name") {
            "RC atomic write" => is_newer,
            "RC flush" => is_newer && oracle != RdmaCore::System,
            name => !name.starts_with("XRC"),
        };
        // The stock provider passes on the kernel's flag for an invalidation, which verbs.h numbers differently.
        let verdict = if case["name"] == "RC bind, send with invalidate" { "stock_fails" } else { "passed" };
        assert_eq!(case["verdict"], if has_it { verdict } else { "unsupported" }, "{case}");
    }
}
