//! `ferroce fabric`'s list of QPs, and `ferroce run --expect-traffic`.

use ferroce_tests::{Setup, artefact};
use serde_json::{Value, json};

use crate::{Program, cx5, script};

#[test]
fn each_qp_is_listed_with_its_owner_peer_and_waiting_requests() {
    let (program, ferroce) = (Program::build("waiting", &[]), artefact("ferroce"));
    for (model, device) in [("cx5", "mlx5_0"), ("cx3", "mlx4_0"), ("hip09", "hns_0")] {
        let command = format!("{0} fabric --json; {0} fabric | grep ^QP >&2", ferroce.display());
        let outcome = program.run(&Setup::emulated(model), &[&command]);
        let (numbers, view) = outcome.assert_served().stdout.split_once('\n').unwrap();
        let numbers = Vec::from_iter(numbers.split(' ').map(|number| number.parse::<u32>().unwrap()));
        let (pid, sender, receiver) = (numbers[0], numbers[1], numbers[2]);
        let expected = |qpn, peer, sends, receives, stall: Option<&str>| {
            json!({
                "qpn": qpn, "device": device, "port": 1, "transport": "RC", "state": "RTS", "pid": pid,
                "command": "waiting", "peer": { "qpn": peer, "address": "127.0.0.1", "state": "RTS" },
                "waiting_sends": sends, "waiting_receives": receives, "srq": null, "stall": stall,
            })
        };
        let both = [
            expected(sender, receiver, 3, 5, Some("the peer has no receive")),
            expected(receiver, sender, 0, 0, None),
        ];
        assert_eq!(serde_json::from_str::<Value>(view).unwrap()["qps"], json!(both));
        outcome.assert_prints(&format!(
            "QP {sender:#x} {device}:1 RC RTS, pid {pid} (waiting), peer {receiver:#x} at 127.0.0.1 (RTS), \
             sends waiting 3 (the peer has no receive), receives waiting 5\n"
        ));
    }
}

#[test]
fn a_run_that_expects_traffic_fails_without_any() {
    let (program, lab) = (Program::build("process_life", &[]), cx5());
    let mut holder = lab.spawn(["sh", "-c", "echo ready; exec sleep 100"]);
    holder.wait_for_output("ready");
    let expecting = lab.flags("--expect-traffic");
    program.run(&expecting, &["plain"]).assert_served().assert_omits("no byte");
    // What the fabric carried before does not count, nor do requests that never complete.
    expecting.run("ibv_devinfo").assert_failure().assert_prints("no byte went over RDMA");
    Program::build("waiting", &[]).run(&expecting, &["true"]).assert_failure().assert_prints("no byte");
    assert_eq!(script(&expecting, "exit 7").status.and_then(|status| status.code()), Some(7));
    expecting
        .ferroce("run --expect-traffic true")
        .assert_failure()
        .assert_prints("needs --emulate or --fabric");
}
