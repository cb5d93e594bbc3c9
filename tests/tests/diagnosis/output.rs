//! When an explanation is printed, and how a program gets one.

use std::thread;

use ferroce_tests::{Outcome, Provider, Setup, artefact};

use crate::{compile, scratch};

const MISTAKE: &str = "ferroce: mlx5_0: a CQ needs at least one entry";
const PROBE: &str = "ferroce: mlx5_0: a QP's max_send_sge is too large: it is 5000";
const HELD_BACK: &str = "the command failed";

/// Runs a script, in which `$0` makes a good request, a probe, and the same mistake twice.
fn one_of_each(model: &str, level: &str, script: &str) -> Outcome {
    let script = script.replace("$0", "\"$0\" mistake one_of_each");
    let line = ["sh".into(), "-c".into(), script.into(), artefact("ferroce-check")];
    Setup::emulated(model).env("FERROCE_LOG", level).spawn(line).wait()
}

/// How often the mistake, the probe and a traced completion were printed.
fn counts(outcome: &Outcome) -> [usize; 3] {
    [MISTAKE, PROBE, "CQE (wr_id 0x52)"].map(|text| outcome.stderr.matches(text).count())
}

#[test]
fn a_million_failures_give_four_lines() {
    Setup::emulated("cx5").flags("--address 192.0.2.1/24").assert_mistake("million_failures", &[]);
}

#[test]
fn the_number_of_causes_is_bounded() {
    Setup::emulated("cx5").flags("--address 192.0.2.1/24").assert_mistake("many_causes", &[]);
}

/// rping ends with receives posted, which are flushed.
#[test]
fn healthy_programs_print_nothing() {
    thread::scope(|scope| {
        for model in ["cx5", "cx3", "hip08", "hip09"] {
            scope.spawn(move || {
                let setup = Setup::emulated(model).env("FERROCE_LOG", "");
                for pair in [
                    setup.pair_on_any_core(&setup, "ibv_srq_pingpong -g 3 -e -n 20"),
                    setup.pair_on_any_core(&setup, "ib_write_bw -x 3 -F -n 20"),
                    setup.cm_pair("rping -s -C 2", &setup, "rping -c -a 127.0.0.1 -C 2"),
                ] {
                    pair.server.assert_success().assert_omits("ferroce:");
                    pair.client.assert_success().assert_omits("ferroce:");
                }
            });
        }
    });
}

#[test]
fn each_level_adds_to_the_one_before() {
    for (level, expected) in [
        ("off", [0, 0, 0]),
        ("", [1, 0, 0]),
        ("warn", [1, 0, 0]),
        (" Info\r\n", [1, 1, 0]),
        ("DEBUG", [2, 1, 1]),
        ("loud", [1, 0, 0]),
    ] {
        let outcome = one_of_each("cx5", level, "$0");
        assert_eq!(counts(outcome.assert_success()), expected, "{outcome}");
        assert_eq!(outcome.prints("FERROCE_LOG=loud is not one of off, warn"), level == "loud", "{outcome}");
        assert_eq!(outcome.stderr.is_empty(), level == "off", "{outcome}");
        assert!(
            outcome.stdout.is_empty() && outcome.stderr.lines().all(|line| line.starts_with("ferroce: "))
        );
    }
}

#[test]
fn debug_traces_calls_requests_and_completions() {
    for model in ["cx5", "cx3", "hip08", "hip09"] {
        let outcome = one_of_each(model, "debug", "$0");
        for trace in [
            "ibv_alloc_pd = 0x",
            "region of 4096 bytes at 0x",
            "to RTR, on port 1, dlid 0x0, sl 0, GID index 3 to 127.0.0.1",
            "WQE receive (wr_id 0x51) of 32 bytes, local 0x",
            "WQE SEND (wr_id 0x52) of 24 bytes, local 0x",
            "CQE (wr_id 0x51) success, RECV, byte_len 24",
            "ibv_create_cq fails: Invalid argument (errno 22)",
            "ibv_destroy_qp = 0",
        ] {
            outcome.assert_success().assert_prints(trace);
        }
    }
}

#[test]
fn what_was_held_back_is_shown_once_if_the_command_fails() {
    for (level, script, expected, is_shown) in [
        ("", "$0; $0", [2, 0, 0], false),
        ("", "$0; $0; exit 3", [2, 1, 0], true),
        ("", "$0; kill $$", [1, 1, 0], true),
        ("", "exit 3", [0, 0, 0], false),
        ("off", "$0; exit 3", [0, 0, 0], false),
        ("info", "$0; exit 3", [1, 1, 0], false),
    ] {
        let outcome = one_of_each("cx5", level, script);
        assert_eq!((counts(&outcome), outcome.prints(HELD_BACK)), (expected, is_shown), "{outcome}");
        let code = outcome.status.and_then(|status| status.code());
        assert_eq!(code == Some(3), script.ends_with("exit 3"), "{outcome}");
    }
}

#[test]
fn the_c_example_logs_the_explanation_or_does_without() {
    let directory = scratch();
    let flags = ["-Icdylib/include", "-libverbs", "-ldl"];
    let example = compile("cdylib/examples/last_explanation.c", directory.path(), &flags);
    let setup = Setup::emulated("cx5").env("FERROCE_LOG", "off");
    let ours = setup.spawn([&example]).wait();
    ours.assert_success()
        .assert_prints("my log: ibv_create_ah: mlx5_0 port 1: cannot create an address handle");
    assert!(
        ours.stdout.contains("-g 3") && ours.stdout.lines().count() == 1 && ours.stderr.is_empty(),
        "{ours}"
    );
    let stock = setup.provider(Provider::Stock).spawn([&example]).wait();
    assert_eq!(stock.assert_success().stdout, "my log: ibv_create_ah: Invalid argument\n");
}
