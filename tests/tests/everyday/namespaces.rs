//! Processes in other namespaces join one fabric, which stays private to its user.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;

use ferroce_tests::{Running, Setup, artefact, scratch};
use tempfile::TempDir;

use crate::{cx5, script};

/// Its own user, network, mounts and process ids, and a `/tmp` that has only the folder `$1`, at `/tmp/shared`.
const CONTAINER: &str = r#"mount --bind "$1" /mnt; mount -t tmpfs none /tmp; mkdir /tmp/shared; mount --bind /mnt /tmp/shared
    shift; exec "$@""#;
const SERVER: &str = "rping -s -a 127.0.0.1 -C 5 -V";
const CLIENT: &str = "rping -c -a 127.0.0.1 -C 5 -V -v";

/// Where users may not make namespaces it says that the test is left out, which CI does not allow.
fn has_namespaces() -> bool {
    let outcome = cx5().run("unshare -rnm true");
    if !outcome.succeeded() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "this takes user namespaces: {outcome}");
        // The test harness would swallow what `eprintln!` prints.
        std::io::Write::write_all(&mut std::io::stderr(), b"left out: this takes user namespaces\n").unwrap();
    }
    outcome.succeeded()
}

fn shared_folder() -> TempDir {
    let folder = scratch();
    fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
    folder
}

/// Starts `ferroce` with these arguments, separated by spaces, after the words of `launcher`.
fn ferroce_under(setup: &Setup, launcher: &[&str], arguments: &str) -> Running {
    let mut command = setup.command(launcher[0]);
    command.args(&launcher[1..]).arg(artefact("ferroce")).args(arguments.split_whitespace());
    setup.start(command)
}

#[test]
fn a_command_s_children_reach_its_fabric_from_other_network_namespaces() {
    if !has_namespaces() {
        return;
    }
    let text = format!(
        "unshare -rn {SERVER} & until rdma res show cm_id | grep -q LISTEN; do sleep 0.02; done
        unshare -rn {CLIENT}; wait $!"
    );
    let (setup, text) = (cx5().private_tmp(), text.as_str());
    let mut command = setup.command(artefact("ferroce"));
    command.args(["run", "--emulate", "cx5", "sh", "-ec", text]);
    setup.start(command).wait().assert_served().assert_prints("rdma-ping-4");
}

#[test]
fn runs_in_different_network_namespaces_meet_by_the_fabric_s_name() {
    if !has_namespaces() {
        return;
    }
    let setup = cx5().private_tmp();
    let run = format!("run --emulate cx5 --fabric {}", setup.fabric());
    let mut server = ferroce_under(&setup, &["unshare", "-rn"], &format!("{run} {SERVER}"));
    assert!(server.wait_until(|_| setup.has_listener()), "{}", server.outcome());
    ferroce_under(&setup, &["unshare", "-rn"], &format!("{run} {CLIENT}"))
        .wait()
        .assert_served()
        .assert_prints("rdma-ping-4");
    server.wait().assert_served();
}

#[test]
fn containers_meet_in_a_folder_that_they_share_and_other_users_stay_out() {
    if !has_namespaces() {
        return;
    }
    let (setup, folder) = (cx5(), shared_folder());
    let (socket, shared) = (folder.path().join("lab"), folder.path().to_str().unwrap());
    let container =
        ["unshare", "-rnmpf", "--mount-proc", "--kill-child", "sh", "-ec", CONTAINER, "sh", shared];
    let mut server =
        ferroce_under(&setup, &container, &format!("run --emulate cx5 --fabric /tmp/shared/lab {SERVER}"));
    let show = format!("fabric --fabric {}", socket.display());
    assert!(server.wait_until(|_| setup.ferroce(&show).prints("listening")), "{}", server.outcome());
    assert_eq!(socket.metadata().unwrap().mode() & 0o777, 0o600);

    // Only root can be a second user. The daemon's own check is in `isolation.rs`.
    if socket.metadata().unwrap().uid() != folder.path().metadata().unwrap().uid() {
        fs::set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
        let mut visit = setup.command(artefact("ferroce"));
        visit.uid(65533).args(show.split(' '));
        setup.start(visit).wait().assert_failure().assert_prints("another user");
    }
    let client =
        ferroce_under(&setup, &container, &format!("run --expect-traffic --fabric /tmp/shared/lab {CLIENT}"));
    client.wait().assert_served().assert_prints("rdma-ping-4");
    server.wait().assert_served();
}

#[test]
fn a_socket_file_goes_with_its_fabric_or_else_with_the_next() {
    if !has_namespaces() {
        return;
    }
    let setup = cx5().private_tmp();
    let ferroce = artefact("ferroce");
    let text = format!(
        "count() {{ find /tmp -type s | wc -l; }}; run='{} run --emulate cx5'
        $run sh -c 'find /tmp -type s | wc -l'; count
        $run sh -c 'kill -TERM $$' || count
        $run sh -c 'kill -KILL $PPID; sleep 9' || count
        $run true; count
        cd /tmp; $run --fabric ./lab sh -c 'test -S lab'; while test -e lab; do sleep 0.02; done",
        ferroce.display()
    );
    let mut command = setup.command("sh");
    command.args(["-ec", &text]);
    assert_eq!(setup.start(command).wait().assert_success().stdout, "1\n0\n0\n1\n0\n");
}

#[test]
fn a_fabric_does_without_a_folder_in_tmp_that_others_can_write() {
    if !has_namespaces() {
        return;
    }
    let setup = cx5().private_tmp();
    let mut command = setup.command("sh");
    command.args(["-ec", "mkdir -m 777 /tmp/ferroce-$(id -u)"]);
    setup.start(command).wait().assert_success();
    let outcome = script(&setup, "ibv_devices; find /tmp -type s; unshare -rn ibv_devices || true");
    outcome
        .assert_prints("mlx5_0")
        .assert_omits("/tmp/ferroce-")
        .assert_prints("shares neither a network namespace");
}

#[test]
fn a_bad_path_is_refused_and_a_file_there_is_kept() {
    let (setup, folder) = (cx5(), shared_folder());
    let file = folder.path().join("notes");
    fs::write(&file, "kept").unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
    for (path, complaint) in [
        (file.display().to_string(), "is not a fabric's socket"),
        (format!("{}/missing/lab", folder.path().display()), "No such file or directory"),
        (format!("/{}", "x".repeat(107)), "at most 107 bytes"),
    ] {
        setup
            .ferroce(&format!("run --emulate cx5 --fabric {path} true"))
            .assert_failure()
            .assert_prints(complaint);
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "kept");
}
