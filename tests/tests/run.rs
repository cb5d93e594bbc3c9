//! `ferroce run` as a launcher, and what it leaves behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

use ferroce_tests::{Outcome, Provider, Running, Setup, artefact};

fn stock() -> Setup {
    Setup::emulated("cx5").provider(Provider::Stock)
}

/// Starts a shell script on a private fabric.
fn private(ferroce: &Path, script: &str) -> Running {
    let mut command = stock().command(ferroce);
    command.args(["run", "--emulate", "CX5", "--provider", "stock", "--", "sh", "-c", script]);
    stock().start(command)
}

fn script(script: &str) -> Outcome {
    private(&artefact("ferroce"), script).wait()
}

fn kill(process: u32, signal: i32) {
    // SAFETY: kill has no preconditions, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never came about");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn has_socket(address: &str) -> bool {
    fs::read_to_string("/proc/net/unix").unwrap().lines().any(|line| line.ends_with(address))
}

#[test]
fn the_commands_fate_is_passed_on() {
    assert_eq!(script("exit 42").status.unwrap().code(), Some(42));
    assert_eq!(script("kill -USR2 $$").status.unwrap().signal(), Some(libc::SIGUSR2));
    let missing = stock().run("no-such-program");
    assert_eq!(missing.assert_prints("cannot run no-such-program").status.unwrap().code(), Some(127));
}

#[test]
fn signals_reach_the_command() {
    let mut running =
        private(&artefact("ferroce"), "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done");
    running.wait_for_output("ready");
    kill(running.id(), libc::SIGTERM);
    assert_eq!(running.wait().status.unwrap().code(), Some(7));
}

#[test]
fn a_killed_launcher_leaves_no_process_and_no_socket() {
    let mut running = private(&artefact("ferroce"), "echo $$ $FERROCE_FABRIC; exec ibv_asyncwatch");
    running.wait_for_output("\n");
    let output = running.outcome().stdout;
    let [process, address] = output.split_whitespace().take(2).collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    assert!(has_socket(address));
    kill(running.id(), libc::SIGKILL);
    // An orphan may stay a zombie, which has no command line.
    eventually(|| {
        fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default().is_empty() && !has_socket(address)
    });
}

#[test]
fn a_named_fabric_outlives_its_creator_and_ends_with_its_last_user() {
    let setup = stock();
    let start = || {
        let mut running = setup.spawn(["sh", "-c", "echo ready; exec sleep 100"]);
        running.wait_for_output("ready");
        running
    };
    let join = format!("run --fabric {} --provider stock -- ibv_devices", setup.fabric());
    let (creator, second) = (start(), start());
    creator.signal(libc::SIGKILL);
    creator.wait();
    setup.ferroce(&join).assert_success().assert_prints("mlx5_0");
    setup
        .clone()
        .flags("--kernel 5.10")
        .run("true")
        .assert_failure()
        .assert_prints("running with another --kernel");
    second.signal(libc::SIGKILL);
    eventually(|| !has_socket(&format!("/{}", setup.fabric())));
    setup.ferroce(&join).assert_failure().assert_prints("no fabric named").assert_prints("--emulate");
}

#[test]
fn it_never_emulates_unasked() {
    let outcome = stock().ferroce("run --provider stock -- ibv_devinfo");
    outcome.assert_omits("EMULATED");
    let has_device = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some());
    assert_eq!(outcome.prints("no RDMA device") && outcome.prints("--emulate"), !has_device, "{outcome}");
}

#[test]
fn bad_options_are_refused_by_name() {
    for (options, cause) in [
        ("--emulate cx9", "possible values"),
        ("--emulate cx5 --memlock lots", "--memlock"),
        ("--emulate cx5 --kernel 4.19", "6.12"),
        ("--memlock 64K", "--emulate"),
        (&format!("--emulate cx5 --fabric {}", "n".repeat(65)), "1 to 64 bytes"),
    ] {
        stock().ferroce(&format!("run {options} -- true")).assert_failure().assert_prints(cause);
    }
}

#[test]
fn it_finds_installed_libraries_under_a_path_that_ld_preload_cannot_hold() {
    let root = tempfile::Builder::new()
        .prefix("a b:$LIB")
        .permissions(PermissionsExt::from_mode(0o755))
        .tempdir()
        .unwrap();
    // Another process copies them, so that no child of this one inherits a descriptor open for writing.
    let install = |name, place| {
        let status = std::process::Command::new("install")
            .arg("-D")
            .arg(artefact(name))
            .arg(root.path().join(place).join(name))
            .status();
        assert!(status.unwrap().success());
    };
    install("ferroce", "bin");
    let run = || private(&root.path().join("bin/ferroce"), "sh -c ibv_devices").wait();
    run().assert_failure().assert_prints("lib/ferroce/libferroce_preload.so");
    install("libferroce_preload.so", "lib/ferroce");
    run().assert_success().assert_prints("mlx5_0");
}

#[test]
fn ordinary_tools_can_read_the_emulated_sysfs() {
    let port = "/sys/class/infiniband/*/ports/1";
    let outcome = script(&format!(
        "cat {port}/gids/3 {port}/gid_attrs/*/3 && ls -l /dev/infiniband && find /sys/class/infiniband_verbs/*/"
    ));
    outcome
        .assert_success()
        .assert_prints("0000:ffff:7f00:0001\nlo\nRoCE v2\n")
        .assert_prints("231, 192")
        .assert_prints("uverbs0/ibdev");
    script(&format!("cat {port}/gid_attrs/types/9")).assert_failure().assert_prints("Invalid argument");
}
