//! `ferroce bench` runs every case and checks its own work. No test judges a time.

use ferroce_tests::{RdmaCore, Setup, artefact};
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;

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
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    for nic in report["nics"].as_array().unwrap() {
        for case in [
            "wr_* write, refused by a full queue",
            "start_poll write, 16 a call, 256 QPs, error completion",
            "poll_cq receive, 16 a call, flushed",
            "post_srq_recv in disorder",
            "post_recv 256 QPs, a worker's first post",
        ] {
            let rows = nic["data"].as_array().unwrap();
            assert!(rows.iter().any(|row| row["name"] == case), "{} lacks {case}", nic["name"]);
        }
    }
}

#[test]
fn another_build_is_timed_in_the_same_run() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::set_permissions(directory.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let baseline = directory.path().join("earlier.so");
    std::fs::copy(artefact("libferroce.so"), &baseline).unwrap();
    let run = setup()
        .ferroce(&format!("bench --emulate cx3 --quick --json --everyday --baseline {}", baseline.display()));
    let report: Value = serde_json::from_str(&run.assert_success().stdout).unwrap();
    let nic = &report["nics"][0];
    for row in nic["data"].as_array().unwrap() {
        assert!(row["everyday"] == true && row["baseline_ns"].is_f64() && row["floor_ns"].is_null(), "{row}");
    }
    assert!(nic["summary"]["geometric_mean_of_everyday_cases_against_baseline"].is_f64(), "{nic}");
}

/// No more system calls or pinned memory than stock, and at most a quarter more of other memory.
#[test]
fn objects_cost_about_what_they_do_with_stock() {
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
            let [stock, ferroce] = ["stock", "ferroce"].map(|side| &row[side]);
            let within = |bytes: &str, factor: f64| {
                // A quick run has so few objects that one page of doorbell records changes the figure.
                let page_share = 4096.0 / row["count"].as_f64().unwrap();
                ferroce[bytes].as_f64().unwrap() <= stock[bytes].as_f64().unwrap() * factor + page_share
            };
            assert!(within("pinned_bytes", 1.0) && within("other_bytes", 1.25), "{}: {row}", nic["name"]);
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
        ("--emulate cx5 --baseline /nowhere.so", "/nowhere.so is no file"),
        ("--parts memory", "need --emulate"),
    ] {
        setup().ferroce(&format!("bench {arguments}")).assert_failure().assert_prints(cause);
    }
}
