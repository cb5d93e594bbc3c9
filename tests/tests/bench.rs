//! `ferroce bench` runs every case and checks its own work. No test judges a time.

use ferroce_tests::{RdmaCore, Setup};

fn setup() -> Setup {
    Setup::emulated("cx5").rdma_core(RdmaCore::oracle())
}

#[test]
fn every_case_runs_on_every_model() {
    let run = setup().ferroce("bench --emulate all --quick --json");
    run.assert_success().assert_omits("ferroce lacks").assert_prints("cx5 data path: ");
    for case in ["post_send write", "wr_* send, XRC", "start_poll empty", "create and destroy an AH"] {
        run.assert_prints(&format!("\"name\": \"{case}\""));
    }
}

#[test]
fn a_filter_chooses_cases() {
    let run = setup().ferroce("bench --emulate CX5 --quick --case EMPTY");
    run.assert_success().assert_prints("`poll_cq empty`").assert_prints("PCIe").assert_omits("post_send");
}

#[test]
fn bad_arguments_name_their_cause() {
    for (arguments, cause) in [
        ("--emulate cx9", "there is no model \"cx9\""),
        ("--emulate cx5 --case nothing", "no case has"),
        ("--emulate cx5 --rdma-core /nowhere", "/nowhere/lib/libibverbs.so.1 is missing"),
        ("--parts memory", "need --emulate"),
    ] {
        setup().ferroce(&format!("bench {arguments}")).assert_failure().assert_prints(cause);
    }
}
