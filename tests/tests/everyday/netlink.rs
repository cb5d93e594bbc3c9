//! RDMA netlink, as iproute2's `rdma` and libibverbs use it.

use serde_json::{Value, json};

use crate::{Program, cx5, script};

#[test]
fn rdma_shows_devices_and_links() {
    let setup = cx5().flags("--devices 2");
    let ferroce = ferroce_tests::artefact("ferroce");
    let links = script(&setup, &format!("{} fabric link eth1 down; rdma -j link", ferroce.display()));
    let links: Vec<Value> = serde_json::from_str(&links.assert_success().stdout).unwrap();
    let facts = Vec::from_iter(
        links.iter().map(|link| json!(["ifname", "port", "state", "netdev"].map(|key| &link[key]))),
    );
    assert_eq!(facts, [json!(["mlx5_0", 1, "ACTIVE", "lo"]), json!(["mlx5_1", 1, "DOWN", "eth1"])]);

    setup
        .run("rdma dev show mlx5_1")
        .assert_success()
        .assert_prints("1: mlx5_1: node_type ca fw 16.35.4030 node_guid 02fe:0cff:fe00:0100");
    setup.run("ibv_devices").assert_success().assert_prints("02fe0cfffe000100");
    setup.run("rdma statistic show link mlx5_0/1").assert_success().assert_prints("out_of_buffer 0");
    setup.run("rdma dev set mlx5_0 name other").assert_failure().assert_prints("Operation not permitted");
    cx5()
        .flags("--infiniband")
        .run("rdma link")
        .assert_success()
        .assert_prints("subnet_prefix fe80:0000:0000:0000 lid 1");
    cx5().run("rdma system").assert_success().assert_prints("copy-on-fork on");
    cx5().flags("--kernel 5.10").run("rdma system").assert_success().assert_omits("copy-on-fork on");
}

#[test]
fn rdma_lists_objects_with_their_owners() {
    let program = Program::build("waiting", &[]);
    let outcome =
        program.run(&cx5(), &["rdma res; for kind in qp cq mr pd ctx; do rdma res show $kind; done"]);
    let [pid, sender, receiver, index, ..] =
        outcome.assert_served().stdout.split_whitespace().collect::<Vec<_>>()[..]
    else {
        panic!("{outcome}")
    };
    assert_eq!(index, "0", "libibverbs learns a device's index only from netlink");
    outcome
        .assert_prints("pd 1 cq 2 qp 2 cm_id 0 mr 2 ctx 1 srq 0")
        .assert_prints(&format!("link mlx5_0/1 lqpn {sender} rqpn {receiver} type RC state RTS"))
        .assert_prints("mrlen 4096");
    assert_eq!(outcome.stdout.matches(&format!("pid {pid} comm waiting")).count(), 8, "{outcome}");

    // That is more than the socket holds at once.
    let many = program.run(&cx5(), &["4000", "rdma res show qp -d link mlx5_0/- | wc -l"]);
    many.assert_served().assert_prints("\n4000\n");
}

#[test]
fn rdma_lists_listeners() {
    let setup = cx5();
    let _server = setup.start_listener("rping -s -a 127.0.0.1 -p 7000");
    setup
        .run("rdma res show cm_id")
        .assert_success()
        .assert_prints("state LISTEN ps TCP")
        .assert_prints("comm rping src-addr 127.0.0.1:7000");
}
