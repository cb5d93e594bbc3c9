//! Fabrics that users shape: flags, the topology file, and `ferroce fabric`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use ferroce_tests::{Outcome, Pair, Running, Setup, workspace};

fn show(setup: &Setup) -> Outcome {
    setup.spawn([ferroce_tests::artefact("ferroce"), "fabric".into()]).wait()
}

fn show_file(text: &str) -> Outcome {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    fs::write(&file, text).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    show(&Setup::emulated("cx5").flag("--topology", file.path()))
}

fn change(setup: &Setup, words: &str) -> Outcome {
    setup.ferroce(&format!("fabric --fabric {} {words}", setup.fabric()))
}

/// Keeps the setup's fabric alive, and prints its first device's events.
fn watch(setup: &Setup) -> Running {
    let mut watcher = setup.spawn(["ibv_asyncwatch"]);
    watcher.wait_for_output("async event FD");
    watcher
}

#[test]
fn flags_shape_what_programs_see() {
    for (flags, expected) in [
        ("--devices 3", &["mlx5_2", "::ffff:127.0.0.3"][..]),
        ("--ports 2", &["phys_port_cnt:\t\t\t2", "::ffff:127.0.0.2"]),
        ("--infiniband", &["link_layer:\t\tInfiniBand", "port_lid:\t\t1"]),
        ("--mtu 1500", &["active_mtu:\t\t1024"]),
        ("--mtu 4191", &["active_mtu:\t\t2048"]),
        ("--first-gid 6", &["GID[  6]:\t\tfe80", "GID[  9]:\t\t::ffff:127.0.0.1"]),
        (
            "--address 192.0.2.7/24 --address 2001:DB8::7",
            &["GID[  5]:\t\t::ffff:192.0.2.7", "GID[  9]:\t\t2001:db8::7"],
        ),
    ] {
        let outcome = Setup::emulated("cx5").flags(flags).run("ibv_devinfo -v");
        expected.iter().fold(outcome.assert_served(), |outcome, text| outcome.assert_prints(text));
    }
    Setup::emulated("cx5")
        .flags("--first-gid 255")
        .run("ibv_devinfo -v")
        .assert_served()
        .assert_omits("GID[");
}

#[test]
fn data_moves_on_each_shape() {
    for (flags, options) in [
        ("--infiniband", ""),
        ("--grh-required", "-g 0"),
        ("--first-gid 6", "-g 9"),
        ("--ports 2", "-i 2 -g 3"),
        ("--bond", "-g 3"),
    ] {
        let pair =
            Setup::emulated("cx5").flags(flags).pair(&format!("ibv_rc_pingpong -c -e -n 20 {options}"));
        pair.assert_served().server.assert_omits("invalid data");
    }
    let refused = Setup::emulated("cx5").flags("--grh-required").pair("ibv_rc_pingpong").server;
    refused.assert_prints("Failed to modify QP to RTR").assert_prints("GRH");
}

#[test]
fn impossible_flags_are_refused() {
    for (model, flags, cause) in [
        ("hip08", "--infiniband", "no InfiniBand mode"),
        ("hip08", "--ports 2", "at most 1 port"),
        ("cx5", "--bond --devices 1", "at least two slaves"),
        ("cx5", "--bond --infiniband", "not an Ethernet port"),
        ("cx5", "--mtu 100", "352 to 65536"),
        ("cx5", "--first-gid 999999999", "only 255 entries"),
        ("cx5", "--address 300.0.0.1", "is not an address"),
        ("cx5", "--topology /nonexistent.toml", "cannot read /nonexistent.toml"),
    ] {
        Setup::emulated(model).flags(flags).run("true").assert_failure().assert_prints(cause);
    }
}

#[test]
fn the_manual_s_file_builds_however_it_is_saved() {
    let manual = fs::read_to_string(workspace().join("docs/fabric.md")).unwrap();
    let example = manual.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let plain = show_file(example);
    plain
        .assert_success()
        .assert_prints("bond of eth0 eth1, active eth0")
        .assert_prints("storage0:1 (cx5) InfiniBand");
    let typed = example
        .replace("1500", "\"1500\"")
        .replace('\n', "\r\n")
        .replace("\"infiniband", "\"InfiniBand")
        .replace("\"cx5", "\" CX5");
    assert_eq!(show_file(&format!("\u{feff}{typed}")).assert_success().stdout, plain.stdout);
}

#[test]
fn a_mistake_in_the_file_is_given_with_its_line() {
    for (lines, expected) in [
        ("[[device]]|modle = 'cx5'", ":2: unknown field `modle`"),
        ("[[device]]|model = 'cx9'", ":2: there is no model \"cx9\""),
        ("[[device]]|name = 'a/b'", ":2: \"a/b\" is not a name"),
        ("[[device]]|name = 'a'|[[device]]|name = 'a'", ":4: two devices are named a"),
        ("[[device]]|[[device.port]]|mtu = 'big'", ":3: \"big\" is not a whole number"),
        ("[[device]]|[[device.port]]|mtu = -1", ":3: expected a whole number"),
        (
            "bindv6only =\u{a0}true",
            ":1: string values must be quoted, expected literal string (the line is: bindv6only =\\u{a0}true)",
        ),
        ("# nothing yet", ":1: the file describes no device"),
        ("[[device]]|[[device.port]]|mac = '02:00'", ":3: \"02:00\" is not a MAC"),
        ("[[device]]|[[device.port]]|link_layer = 'fddi'", ":3: \"fddi\" is neither"),
        (
            "[[device]]|[[device.port]]|addresses = [|'192.0.2.1',|'192.0.2.1/24']",
            ":5: lo already has 192.0.2.1",
        ),
        ("[[device]]|[[device.port]]|gid_holes = [255]", ":3: the GID table has only 255"),
        (
            "[[device]]||[[bond]]|name = 'b'|slaves = ['lo', 'eth7']",
            ":5: no netdev or port is named \"eth7\"",
        ),
        ("[[device]]|[[bond]]|name = 'b'", ":2: missing field `slaves`"),
        ("[[device]]|[[device.port]", ":2: "),
    ] {
        show_file(&lines.replace('|', "\n")).assert_failure().assert_prints(&format!(".toml{expected}"));
    }
}

#[test]
fn a_second_command_joins_the_shape_or_is_refused() {
    let plain = Setup::emulated("cx5");
    let bonded = plain.clone().flags("--bond");
    let _watcher = watch(&bonded);
    assert_eq!(show(&plain).assert_prints("bond0").stdout, show(&bonded).stdout);
    show(&plain.flags("--devices 2")).assert_failure().assert_prints("another shape");
}

#[test]
fn a_bond_fails_over_when_its_link_goes_and_stays_there() {
    let setup = Setup::emulated("cx5").flags("--bond");
    let mut watcher = watch(&setup);
    change(&setup, "link mlx5_0 down").assert_success();
    watcher.wait_for_output("IBV_EVENT_PORT_ERR");
    watcher.wait_for_output("IBV_EVENT_GID_CHANGE");
    change(&setup, "failover bond0").assert_failure().assert_prints("no other slave with a link");
    change(&setup, "link eth0 UP").assert_success();
    watcher.wait_for_output("IBV_EVENT_PORT_ACTIVE");
    change(&setup, "--json").assert_prints("\"active_slave\": \"eth1\"");
    setup.pair("ibv_rc_pingpong -d mlx5_1 -g 3 -e -n 20").assert_served();
    change(&setup, "remove mlx5_1").assert_success();
    change(&setup, "show").assert_prints("active eth0").assert_omits("mlx5_1");
}

#[test]
fn impossible_changes_are_refused_and_change_nothing() {
    let setup = Setup::emulated("cx5").flags("--bond");
    change(&setup, "show").assert_failure().assert_prints("no running fabric");
    let _watcher = watch(&setup);
    let before = change(&setup, "show").stdout;
    for (words, cause) in [
        ("link eth9 down", "the fabric has [eth0, eth1, bond0]"),
        ("link bond0 down", "bond0 is a bond"),
        ("address add eth0 192.0.2.1", "change bond0 instead"),
        ("address add bond0 224.0.0.1", "not the address of one host"),
        ("address remove bond0 192.0.2.1", "does not have 192.0.2.1"),
        ("mtu bond0 70000", "352 to 65536"),
        ("failover eth0 eth1", "eth0 is not a bond"),
        ("remove hns_0", "no device is named"),
    ] {
        change(&setup, words).assert_failure().assert_prints(cause);
    }
    assert_eq!(change(&setup, "show").assert_success().stdout, before);
}

#[test]
fn a_pulled_cable_exhausts_the_retries() {
    let (setup, port) = (Setup::emulated("cx5").flags("--devices 2"), ferroce_tests::free_port());
    let line = format!("stdbuf -oL ib_write_bw -F -x 3 -u 10 -t 1 -D 100 -p {port}");
    let _server = setup.start_server(&format!("{line} -d mlx5_1"), port);
    let mut client = setup.spawn(format!("{line} -d mlx5_0 127.0.0.1").split(' '));
    client.wait_for_output("#iterations");
    change(&setup, "link mlx5_1 down").assert_success();
    client.wait().assert_failure().assert_prints("status 12");
}

#[test]
fn a_request_is_sent_again_once_the_link_is_back() {
    let setup = Setup::emulated("cx5").flags("--devices 2");
    let server = setup.start_listener("rping -s -a 127.0.0.2 -C 1");
    change(&setup, "link mlx5_1 down").assert_success();
    let mut client = setup.spawn("rping -c -I 127.0.0.1 -a 127.0.0.2 -C 1".split(' '));
    assert!(client.wait_until(|_| change(&setup, "show").prints("connecting")), "{}", client.outcome());
    change(&setup, "link mlx5_1 up").assert_success();
    Pair::wait(server, client).assert_served();
}

#[test]
fn removing_a_device_disconnects_its_peers() {
    let setup = Setup::emulated("cx5").flags("--devices 2");
    let mut server = setup.start_listener("rping -s -a 127.0.0.2");
    let mut client = setup.spawn("rping -c -I 127.0.0.1 -a 127.0.0.2".split(' '));
    client.wait_until(|_| change(&setup, "show").prints("connected"));
    change(&setup, "remove mlx5_1").assert_success();
    server.wait_for_output("device removal");
    client.wait_for_output("DISCONNECT EVENT");
}
