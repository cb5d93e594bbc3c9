//! A fabric lets no one in, works where processes may not touch each other, and outlives any of them.

use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use ferroce_tests::{NOBODY, Provider, Setup, artefact, reserve_two_cores, target_directory};
use socket2::{Domain, SockAddr, Socket, Type};

fn peers(setup: &Setup, role: &str) -> ferroce_tests::Outcome {
    let _cores = reserve_two_cores();
    setup.check(&format!("peers {role}")).wait()
}

fn stock() -> Setup {
    Setup::emulated("cx5").provider(Provider::Stock)
}

#[test]
fn a_peer_killed_at_any_moment_loses_and_repeats_nothing() {
    peers(&stock(), "survive").assert_served().assert_prints("survived 40 peers").assert_omits("emulator");
}

#[test]
fn a_killed_peer_loses_nothing_where_seccomp_forbids_the_process_vm_calls() {
    peers(&stock(), "survive-confined")
        .assert_served()
        .assert_prints("survived 40 peers")
        .assert_omits("emulator");
}

#[test]
fn sixteen_busy_processes_all_make_progress() {
    peers(&stock(), "many-senders").assert_served().assert_prints("heard 16 peers");
}

#[test]
fn a_cqe_lands_while_its_poller_waits_in_next_poll() {
    peers(&stock(), "wait-in-next-poll").assert_served().assert_prints("got 40 messages");
}

#[test]
fn no_write_lands_once_its_right_is_taken_away() {
    peers(&stock(), "revoke").assert_served().assert_prints("revoked 30 times");
}

#[test]
fn overlapping_transfers_of_two_processes_do_not_mix() {
    peers(&stock(), "overlap").assert_served().assert_prints("read 300 whole writes");
}

#[test]
fn the_last_byte_of_a_write_lands_last() {
    peers(&stock(), "last-byte").assert_served().assert_prints("saw 20 whole writes");
}

#[test]
fn a_fabric_has_no_regular_file_and_no_network_socket() {
    let script = "ibv_asyncwatch >/dev/null & until ls -l /proc/$!/fd | grep -q ferroce-bar; do sleep 0.02; done
        for p in $! $PPID; do ls -l /proc/$p/fd/ | sed -n 's/.* \\([3-9]\\|[0-9][0-9][0-9]*\\) -> //p'; done; echo end; cat /proc/net/unix; kill $!";
    let outcome = stock().spawn(["sh", "-c", script]).wait();
    let (descriptors, unix_sockets) = outcome.assert_success().stdout.split_once("end\n").unwrap();
    assert!(descriptors.contains("ferroce-fabric"), "{outcome}");
    // Whoever started the tests may have left a pipe open in them.
    let ours =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
    let pipes = Vec::from_iter(
        ours.filter_map(|target| target.to_str()?.starts_with("pipe:").then_some(target.into_os_string())),
    );
    for target in descriptors.lines().filter(|target| !pipes.iter().any(|pipe| pipe == target)) {
        let local = match target.strip_prefix("socket:[") {
            Some(inode) => unix_sockets.split_whitespace().any(|field| field == inode.trim_end_matches(']')),
            None => target.starts_with("/memfd:") || target == "/dev/null" || target.ends_with("/mem"),
        };
        assert!(local, "{target} in {outcome}");
    }
}

#[test]
fn a_process_beyond_the_limit_is_told_so() {
    peers(&stock(), "process-limit").assert_success().assert_prints("already has 500 processes");
}

/// Without root it says that the test is left out, which CI does not allow.
fn can_be_two_users() -> bool {
    // SAFETY: geteuid has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    if !is_root {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "being two users takes root");
        // The test harness would swallow what `eprintln!` prints.
        std::io::stderr().write_all(b"left out: being two users takes root\n").unwrap();
    }
    is_root
}

/// A socket of the fabric daemon's kind, and the address of a fabric.
fn daemon_socket(address: &str) -> (Socket, SockAddr) {
    let socket = Socket::new(Domain::UNIX, Type::from(libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC), None);
    (socket.unwrap(), SockAddr::unix(format!("\0{address}")).unwrap())
}

#[test]
fn another_user_is_refused() {
    if !can_be_two_users() {
        return;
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
    visit(NOBODY).assert_success().assert_prints("mlx5_0");

    // That was the visitor's own check. The fabric daemon must make one too.
    let is_answered = |user: u32| {
        // SAFETY: the raw call changes the user of this thread alone, which ends here.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, user, user, user) }, 0);
        let (mut socket, address) = daemon_socket(address.trim());
        socket.connect(&address).unwrap();
        let request_for_the_fabric = [0; 8];
        socket
            .write(&request_for_the_fabric)
            .and_then(|_| socket.read(&mut [0; 8]))
            .is_ok_and(|bytes| bytes > 0)
    };
    let answers =
        [65533, NOBODY].map(|user| thread::scope(|scope| scope.spawn(|| is_answered(user)).join().unwrap()));
    assert_eq!(answers, [false, true]);
}

#[test]
fn a_fabrics_name_that_another_user_holds_is_not_joined() {
    if !can_be_two_users() {
        return;
    }
    let setup = stock();
    let (socket, address) = daemon_socket(&format!("ferroce/{NOBODY}/{}", setup.fabric()));
    socket.bind(&address).and_then(|()| socket.listen(1)).unwrap();
    setup.run("echo joined").assert_failure().assert_prints("another user").assert_omits("joined");
}

#[test]
fn in_a_set_uid_program_the_provider_ignores_its_environment() {
    if !can_be_two_users() {
        return;
    }
    // Only the group of `nobody` can get at the program, and it belongs to a user who has nothing.
    let directory = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o750)).tempdir().unwrap();
    chown(&directory, None, Some(NOBODY)).unwrap();
    let setup = stock().env("MLX5_CQE_SIZE", "128").env("FERROCE_LOG", "debug");
    let run = |mode: &str| {
        // It is part of the rig, which `cargo test --workspace` builds.
        let mut install = Command::new("install");
        install
            .args(["--owner=65533", "--mode", mode])
            .arg(target_directory().join("debug/ferroce-settings"))
            .arg(directory.path());
        assert!(install.status().unwrap().success());
        setup.start(setup.command(directory.path().join("ferroce-settings"))).wait()
    };
    run("755").assert_success().assert_prints("privileged: false; a CQE has 128").assert_prints("ferroce: ");
    run("4755").assert_success().assert_prints("privileged: true; a CQE has 64").assert_omits("ferroce: ");
}
