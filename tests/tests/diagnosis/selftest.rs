//! `ferroce selftest`.

use std::{fs, thread};

use ferroce_tests::{Outcome, Provider, RdmaCore, Setup, artefact};
use serde_json::Value;

use crate::{compile, parsed, scratch};

/// With a long timeout, because the machine may be too busy for the default.
const SELFTEST: &str = "selftest --timeout 600";

fn selftest(arguments: &str) -> Outcome {
    Setup::emulated("cx5").rdma_core(RdmaCore::oracle()).ferroce(&format!("{SELFTEST} {arguments}"))
}

fn cases(report: &Value) -> &[Value] {
    report["ports"][0]["cases"].as_array().expect("cases")
}

#[test]
fn every_model_passes_all_that_it_has_through_both_apis() {
    let windows = ["window", "bind", "UC", "resizing"];
    for (model, lacks) in [
        ("cx5", vec![]),
        ("cx5 --infiniband", vec![]),
        ("cx3", vec![]),
        ("hip08", [&windows[..], &["UD", "XRC"]].concat()),
        ("hip09", windows.into()),
    ] {
        let outcome = selftest(&format!("--json --emulate {model}"));
        let report = parsed(outcome.assert_success());
        assert_eq!((cases(&report).len(), &report["ok"]), (30, &true.into()));
        for case in cases(&report) {
            let name = case["name"].as_str().expect("a name");
            let has_it = !lacks.iter().chain(&["atomic write", "RC flush"]).any(|word| name.contains(word));
            let results =
                [&case["ferroce"][0], &case["ferroce"][1], &case["stock"][0]].map(|it| &it["result"]);
            assert_eq!(results, [if has_it { "passed" } else { "unsupported" }; 3], "{model}: {case}");
        }
    }
}

#[test]
fn the_report_names_no_host_device_or_address() {
    let (directory, host) = (scratch(), fs::read_to_string("/proc/sys/kernel/hostname").expect("a name"));
    let topology = directory.path().join("private.toml");
    let port = "netdev = 'enx02aabbccddee', addresses = ['192.0.2.77/24', '2001:db8::77/64']";
    fs::write(&topology, format!("[[device]]\nname = 'rocex02aabbccddee'\nport = [{{ {port} }}]\n"))
        .expect("a file");
    for flags in ["", "--json", "--gid-index 5"] {
        let outcome = selftest(&format!("--emulate cx5 --topology {} {flags}", topology.display()));
        assert!(outcome.assert_success().stderr.contains("device 1 of the report is rocex02aabbccddee"));
        assert_eq!(outcome.prints("RoCE v2, IPv6"), flags.contains("gid"), "{outcome}");
        assert!(!outcome.stdout.split(|it: char| " \n\",".contains(it)).any(|word| word == host.trim()));
        for private in ["aabbcc", "192.0.2", "2001:", "fe80", "/"] {
            assert!(!outcome.stdout.contains(private), "{private}: {outcome}");
        }
    }
}

#[test]
fn each_port_is_tested_or_left_out_with_a_reason() {
    let all = selftest("--emulate cx3 --devices 2 --ports 2");
    all.assert_success().assert_prints("Device 2, port 2").assert_prints("ferroce passed 112 of 112 cases.");
    selftest("--emulate cx5 --devices 2 -d mlx5_1").assert_prints("is mlx5_1").assert_prints("28 of 28");
    selftest("--emulate cx5 -d mlx5_7")
        .assert_failure()
        .assert_prints("no device is named mlx5_7; there is mlx5_0");
    selftest("--emulate cx5 -g 9").assert_failure().assert_prints("that GID index is empty");
    selftest("--emulate cx5 --memlock 64K")
        .assert_failure()
        .assert_prints("ulimit -l")
        .assert_prints("ferroce, ibv_post_send: ibv_reg_mr: Cannot allocate memory")
        .assert_prints("both fail");

    let setup = Setup::emulated("cx5").provider(Provider::Stock);
    let script = format!("\"$0\" fabric link lo down && \"$0\" {SELFTEST} --fabric {}", setup.fabric());
    let down = setup.spawn(["sh".into(), "-c".into(), script.into(), artefact("ferroce")]).wait();
    down.assert_failure().assert_prints("the port is not active").assert_prints("Nothing was tested");
}

#[test]
fn it_finds_each_fault_of_a_provider() {
    let directory = scratch();
    let spoiler =
        compile("tests/tests/diagnosis/faulty_provider.c", directory.path(), &["-shared", "-fPIC", "-ldl"]);
    let spoil = |faulty: &str, fault: &str| {
        let setup =
            Setup::emulated("cx5").env("LD_PRELOAD", &spoiler).env("FAULTY", faulty).env("FAULT", fault);
        let seconds = match fault {
            "hang" => 10,
            "lost" => 40,
            _ => 600,
        };
        setup.ferroce(&format!("selftest --emulate cx5 --timeout {seconds}"))
    };
    let read = "ferroce, ibv_post_send: list of 1, 200 bytes, num_sge 3:";
    thread::scope(|scope| {
        for (fault, expected) in [
            ("address", format!("{read} wrong data in ")),
            ("stray", format!("{read} wrong data in 1 of the bytes, from the requester's offset 213")),
            ("key", format!("{read} a send ended with \"local protection error\"")),
            ("lost", format!("{read} 0 send completions came, not 1")),
            ("crash", "ferroce, ibv_post_send: the test ended with signal: 9".into()),
            ("hang", "the time was up".into()),
            ("immediate", "a receive completion has imm_data".into()),
            ("flags", "the completions differ".into()),
            ("lacks", "ferroce lacks it".into()),
        ] {
            scope.spawn(move || {
                let outcome = spoil("libferroce", fault);
                outcome.assert_failure().assert_prints(&expected).assert_prints("attach this report");
                assert!(!outcome.stdout.contains("127.0.0.1"), "{outcome}");
            });
        }
    });
    spoil("libmlx5", "address").assert_success().assert_prints("only the stock provider fails");
    spoil("lib", "address").assert_failure().assert_prints("both fail");
}

#[test]
fn a_card_without_atomics_passes_all_else() {
    let directory = scratch();
    let shim = compile("tests/tests/diagnosis/no_atomics.c", directory.path(), &["-shared", "-fPIC", "-ldl"]);
    let setup = Setup::emulated("cx5").env("LD_PRELOAD", shim);
    let outcome = setup.ferroce(&format!("{SELFTEST} --emulate cx5"));
    outcome.assert_success().assert_prints("ferroce passed 24 of 24 cases.").assert_omits("FAILED");
}
