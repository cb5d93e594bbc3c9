//! `ferroce bench` runs every case and checks its own work. No test judges a time.

use ferroce_tests::{RdmaCore, Setup};
use serde_json::Value;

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

/// Counts of system calls and of bytes do not depend on the machine's load.
#[test]
fn objects_take_no_more_than_with_stock() {
    let run = setup().ferroce("bench --emulate all --quick --json --parts control,memory");
    let report: Value = serde_json::from_str(&run.assert_success().stdout).unwrap();
    for nic in report["nics"].as_array().unwrap() {
        for row in nic["control"].as_array().unwrap() {
            assert!(
                row["system_calls"][1].as_u64() <= row["system_calls"][0].as_u64(),
                "{}: {row}",
                nic["name"]
            );
        }
        for row in nic["memory"].as_array().unwrap() {
            let excess =
                |bytes| row["ferroce"][bytes].as_f64().unwrap() - row["stock"][bytes].as_f64().unwrap();
            // A quick run has so few objects that one page of records shows.
            let page_share = 4096.0 / row["count"].as_f64().unwrap();
            // Rings that end with a page leave nothing for the ledgers: see "Memory" in docs/architecture.md.
            let allowed = match (nic["name"].as_str(), row["object"].as_str()) {
                (Some("cx3" | "hip08"), Some("QP, 512 requests of 4 SGEs")) => 3000.0,
                _ => page_share,
            };
            assert!(
                excess("pinned_bytes") <= page_share && excess("other_bytes") <= allowed,
                "{}: {row}",
                nic["name"]
            );
        }
    }
}

#[test]
fn a_post_takes_fewer_instructions_than_with_stock() {
    let run = setup().ferroce("bench --emulate cx5 --quick --json --parts data,profile --case read");
    let report: Value = serde_json::from_str(&run.assert_success().stdout).unwrap();
    let rows = report["nics"][0]["data"].as_array().unwrap();
    let counts = &rows.iter().find(|row| row["name"] == "post_send read").unwrap()["instructions"];
    let [stock, ferroce, floor, safe_floor] = [0, 1, 2, 3].map(|role| counts[role].as_f64().unwrap());
    assert!(0.0 < floor && floor < safe_floor && safe_floor < stock && ferroce < stock, "{counts}");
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
