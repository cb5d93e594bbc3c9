//! `ferroce doctor`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use ferroce_tests::{Outcome, RdmaCore, Setup, artefact, reachable, workspace};
use serde_json::json;

use crate::{parsed, scratch};

fn doctor(arguments: &str) -> Outcome {
    Setup::emulated("cx5").ferroce(&format!("doctor {arguments}"))
}

/// Asserts that each of these is a line, whatever the spaces in it.
#[track_caller]
fn assert_rows(outcome: &Outcome, rows: &[&str]) {
    for row in rows {
        let has_it = outcome.stdout.lines().any(|line| line.split_whitespace().eq(row.split(' ')));
        assert!(has_it, "no line is {row:?}: {outcome}");
    }
}

/// Runs doctor on a fabric after a change to it.
fn after(change: &str) -> Outcome {
    let script = format!("\"$0\" fabric {change} && \"$0\" doctor");
    let setup = Setup::emulated("cx5").provider(ferroce_tests::Provider::Stock);
    setup.spawn(["sh".into(), "-c".into(), script.into(), artefact("ferroce")]).wait()
}

#[test]
fn the_table_names_providers_ports_gids_and_settings() {
    for (model, device, stock) in [
        ("cx5", "mlx5_0", "mlx5"),
        ("cx3", "mlx4_0", "mlx4"),
        ("hip08", "hns_0", "hns"),
        ("hip09", "hns_0", "hns"),
    ] {
        let outcome = doctor(&format!("--emulate {model} --mtu 1500"));
        outcome.assert_success().assert_prints("Ethernet, active, MTU 1024").assert_prints("  rdma-core ");
        assert_rows(
            outcome.assert_omits("\x1b"),
            &[
                "locked memory unlimited",
                &format!("provider {stock}: /etc/libibverbs.d/{stock}.driver names it"),
                "under ferroce run ferroce: it is preloaded, and has a back end for this device",
                "device node /dev/infiniband/uverbs0, mode 0666, usable",
                "netdev lo, MTU 1500",
                "2 127.0.0.1 RoCE v1 lo",
                "3 127.0.0.1 RoCE v2 lo <- best on this port",
                &format!("rdma-core examples -d {device} -i 1 -g 3"),
                &format!("perftest -d {device} -i 1 -x 3"),
                &format!("NCCL NCCL_IB_HCA=={device}:1 NCCL_IB_GID_INDEX=3"),
                &format!("UCX UCX_NET_DEVICES={device}:1 UCX_IB_GID_INDEX=3"),
                "RDMA can work.",
            ],
        );
    }
}

#[test]
fn its_advice_works_where_the_first_gids_are_empty() {
    let report = parsed(&doctor("--emulate cx5 --first-gid 6 --json"));
    assert_eq!(report["recommended"]["gid"]["index"], 9);
    let flags = report["recommended"]["settings"][0]["text"].as_str().expect("the examples' flags");
    let setup = Setup::emulated("cx5").flags("--first-gid 6");
    setup.pair_on_any_core(&setup, &format!("ibv_rc_pingpong -e -n 5 {flags}")).assert_served();
}

#[test]
fn json_has_the_same_facts() {
    let oracle = RdmaCore::oracle();
    let outcome =
        Setup::emulated("cx5").rdma_core(oracle).ferroce("doctor --json --emulate cx5 --bond --memlock 8M");
    let report = parsed(outcome.assert_success());
    if let RdmaCore::Conda(release) = oracle {
        assert_eq!(report["libibverbs"]["release"], release);
    }
    for (place, expected) in [
        ("/ok", json!(true)),
        ("/emulated", json!(true)),
        ("/locked_memory_bytes", json!(8 << 20)),
        ("/devices/1/name", json!("mlx5_1")),
        ("/devices/0/provider/name", json!("mlx5")),
        ("/devices/0/provider_under_ferroce_run/name", json!("ferroce")),
        ("/devices/0/ports/0/netdevs/0/slaves", json!(["eth0", "eth1"])),
        ("/devices/0/ports/0/netdevs/0/active_slave", json!("eth0")),
        ("/recommended/device", json!("mlx5_0")),
        (
            "/recommended/gid",
            json!({"index": 3, "address": "127.0.0.1", "version": "RoCE v2", "netdev": "bond0"}),
        ),
        ("/findings/0/severity", json!("warning")),
    ] {
        assert_eq!(report.pointer(place), Some(&expected), "{place}: {outcome}");
    }
    outcome.assert_prints("only 8 MiB").assert_prints("a fail-over can move its GIDs");
}

#[test]
fn only_a_terminal_that_wants_colour_gets_it() {
    let line = format!("'{}' doctor --emulate cx5", artefact("ferroce").display());
    for (no_colour, is_coloured) in [("", true), ("1", false)] {
        let setup = Setup::emulated("cx5").env("TERM", "xterm").env("NO_COLOR", no_colour);
        let mut terminal = setup.command("script");
        terminal.args(["-qec", &line, "/dev/null"]);
        let outcome = setup.start(terminal).wait();
        assert_eq!(outcome.assert_success().prints("\x1b[32mRDMA can work."), is_coloured, "{outcome}");
        assert_eq!(outcome.prints("\x1b"), is_coloured, "{outcome}");
    }
}

#[test]
fn to_picks_the_gid_that_the_route_leaves_from() {
    let shape = "--emulate cx5 --devices 2 --address 192.0.2.1/24 --address 2001:db8::1/64";
    for (peer, expected) in [
        ("192.0.2.7", "To reach 192.0.2.7: mlx5_0 port 1, GID index 5 (192.0.2.1, RoCE v2)"),
        ("::FFFF:192.0.2.7", "To reach 192.0.2.7: mlx5_0 port 1, GID index 5 (192.0.2.1, RoCE v2)"),
        ("[2001:DB8::7]", "To reach 2001:db8::7: mlx5_0 port 1, GID index 9 (2001:db8::1, RoCE v2)"),
        ("127.0.0.2", "To reach 127.0.0.2: mlx5_1 port 1, GID index 3 (127.0.0.2, RoCE v2)"),
        ("fe80::7%eth1", "To reach fe80::7: mlx5_1 port 1, GID index 1 (fe80::"),
    ] {
        doctor(&format!("{shape} --to {peer}")).assert_success().assert_prints(expected);
    }
    for (peer, expected) in [
        ("198.51.100.7", "error: There is no route to 198.51.100.7"),
        ("fe80::7", "--to fe80::7%NETDEV"),
        ("fe80::7%eth9", "No active RDMA port on that link"),
        ("node7", "give an IP address"),
        ("0.0.0.0", "not the address of one host"),
    ] {
        doctor(&format!("{shape} --to {peer}")).assert_failure().assert_prints(expected).assert_omits("-g ");
    }
}

#[test]
fn it_fails_when_rdma_cannot_work_and_says_what_to_do() {
    for (outcome, fault, remedy) in [
        (doctor("--emulate cx5 --memlock 64K"), "error: A process may lock only 64 KiB", "ulimit -l"),
        (doctor("--emulate hip08 --first-gid 16"), "error: hns_0 port 1 has no usable GID", "IP address"),
        (after("link lo down"), "error: mlx5_0 port 1 is down", "Check its cable"),
        (after("remove mlx5_0"), "error: This machine has no RDMA device", "ferroce run --emulate cx5"),
    ] {
        outcome.assert_failure().assert_prints(fault).assert_prints(remedy).assert_prints("RDMA cannot work");
    }
    assert_eq!(parsed(doctor("--emulate cx5 --memlock 0 --json").assert_failure())["ok"], false);
}

#[test]
fn infiniband_needs_no_ip_address() {
    let network = reachable(&workspace().join("tests/networks/infiniband.toml"));
    let outcome = doctor(&format!("--emulate cx5 --topology {}", network.display()));
    outcome
        .assert_success()
        .assert_prints("InfiniBand, active")
        .assert_prints("-g 0")
        .assert_omits("warning");
}

/// Runs doctor on a copy of the system's libibverbs that reads its `.driver` files from `root`.
fn with_driver_file(root: &Path, line: &str) -> Outcome {
    const DIRECTORY: &[u8] = b"/etc/libibverbs.d\0";
    let mut library = fs::read(ferroce_verbs::library_path().expect("libibverbs")).expect("its file");
    while let Some(at) = library.windows(DIRECTORY.len()).position(|text| text == DIRECTORY) {
        library[at..][..4].copy_from_slice(b"etc/");
    }
    fs::write(root.join("libibverbs.so.1"), library).expect("a copy");
    fs::create_dir_all(root.join("etc/libibverbs.d")).expect("a directory");
    fs::write(root.join("etc/libibverbs.d/mlx5.driver"), line).expect("a file");
    let setup = Setup::emulated("cx5").env("LD_LIBRARY_PATH", root);
    let mut command = setup.command(artefact("ferroce"));
    command.current_dir(root).args(["doctor", "--emulate", "cx5"]);
    setup.start(command).wait()
}

#[test]
fn a_provider_that_does_not_load_is_named_with_its_reason() {
    let directory = scratch();
    let root = directory.path();
    with_driver_file(root, "driver mlx5\n").assert_success().assert_omits("warning");
    let line = format!("driver {}/libmlx5\n", root.display());
    let suffix = parsed(&doctor("--emulate cx5 --json"))["libibverbs"]["provider_suffix"].clone();
    let wanted = root.join(format!("libmlx5{}", suffix.as_str().expect("a suffix")));
    let expect = |reason: &str| {
        let outcome = with_driver_file(root, &line);
        // ferroce needs no stock provider for this device.
        outcome.assert_success().assert_prints("start them with `ferroce run`, which does drive it");
        outcome.assert_prints("none: no provider that libibverbs has loaded recognises it");
        outcome
            .assert_prints(&format!("mlx5.driver names a provider that does not load: {}", wanted.display()));
        outcome.assert_prints(reason);
    };
    expect(" is missing.");
    fs::write(root.join("libmlx5-rdmav22.so"), "").expect("a file");
    expect("libmlx5-rdmav22.so is for another version of libibverbs");
    if let Some(prefix) = RdmaCore::oracle().prefix() {
        symlink(prefix.join("lib/libmlx5.so.1"), &wanted).expect("a link");
        expect("IBVERBS_PRIVATE_");
    }
}
