//! A fabric lets no one in, works where processes may not touch each other, and outlives any of them.

use std::io::Write;
use std::os::unix::process::CommandExt;

use ferroce_tests::{Provider, Setup, artefact, reserve_two_cores};

fn peers(setup: &Setup, role: &str) -> ferroce_tests::Outcome {
    let _cores = reserve_two_cores();
    setup.spawn([artefact("ferroce-peers"), role.into()]).wait()
}

fn stock() -> Setup {
    Setup::emulated("cx5").provider(Provider::Stock)
}

#[test]
fn a_peer_killed_at_any_moment_loses_and_repeats_nothing() {
    peers(&stock(), "survive").assert_served().assert_prints("survived 40 peers").assert_omits("emulator");
}

#[test]
fn the_same_holds_where_seccomp_forbids_the_process_vm_calls() {
    peers(&stock(), "survive-confined")
        .assert_served()
        .assert_prints("survived 40 peers")
        .assert_omits("emulator");
}

#[test]
fn sixteen_busy_processes_all_make_progress() {
    peers(&stock(), "crowd").assert_served().assert_prints("heard 16 peers");
}

#[test]
fn a_fabric_has_no_file_and_no_network_socket() {
    let script = "ibv_asyncwatch >/dev/null & until ls -l /proc/$!/fd | grep -q ferroce-bar; do sleep 0.02; done
        for p in $! $PPID; do ls -l /proc/$p/fd/ | sed -n 's/.* \\([3-9]\\|[0-9][0-9][0-9]*\\) -> //p'; done; echo end; cat /proc/net/unix; kill $!";
    let outcome = stock().spawn(["sh", "-c", script]).wait();
    let (descriptors, unix_sockets) = outcome.assert_success().stdout.split_once("end\n").unwrap();
    assert!(descriptors.contains("ferroce-fabric"), "{outcome}");
    for target in descriptors.lines() {
        let local = match target.strip_prefix("socket:[") {
            Some(inode) => unix_sockets.split_whitespace().any(|field| field == inode.trim_end_matches(']')),
            None => target.starts_with("/memfd:") || target == "/dev/null" || target.ends_with("/mem"),
        };
        assert!(local, "{target} in {outcome}");
    }
}

#[test]
fn a_process_beyond_the_limit_is_told_so() {
    peers(&stock(), "throng").assert_success().assert_prints("already has 500 processes");
}

#[test]
fn another_user_is_refused() {
    // SAFETY: geteuid has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "being two users takes root");
        return writeln!(std::io::stderr(), "left out: being two users takes root").unwrap();
    }
    let setup = stock();
    let mut owner = setup.spawn(["sh", "-c", "echo $FERROCE_FABRIC; exec sleep 100"]);
    owner.wait_for_output("\n");
    let address = owner.outcome().stdout;
    let visit = |user| {
        let mut command = setup.command("ibv_devices");
        command
            .uid(user)
            .env("FERROCE_FABRIC", address.trim())
            .env("LD_PRELOAD", artefact("libferroce_preload.so"));
        setup.start(command).wait()
    };
    visit(65533).assert_omits("mlx5_0").assert_prints("another user");
    visit(65534).assert_success().assert_prints("mlx5_0");
}
