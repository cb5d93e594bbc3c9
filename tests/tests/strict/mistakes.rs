//! The cases of `mistakes.c`, with and without their bug.

use std::path::PathBuf;

use ferroce_tests::{Outcome, Setup, compile, scratch};
use tempfile::TempDir;

use crate::{MODELS, on_stock, strict};

const SOURCE: &str = "tests/tests/strict/mistakes.c";
const CHANGED: &str = "the source buffer was changed before the card had read it";

struct Program {
    path: PathBuf,
    _directory: TempDir,
}

impl Program {
    fn build(flags: &[&str]) -> Self {
        let directory = scratch();
        Self {
            path: compile(SOURCE, directory.path(), &[flags, &["-libverbs"]].concat()),
            _directory: directory,
        }
    }

    fn run(&self, setup: &Setup, case: &str, variant: &str) -> Outcome {
        // GCC 12's AddressSanitizer cannot start if the kernel randomises as many bits of addresses as newer ones do.
        let path = self.path.to_str().expect("a path");
        setup.spawn(["setarch", "-R", path, case, variant]).wait()
    }

    /// `post` is the comment on the line that posts the request.
    #[track_caller]
    fn assert_found(&self, setup: &Setup, case: &str, (finding, request, post): (&str, &str, &str)) {
        let line =
            include_str!("mistakes.c").lines().position(|line| line.ends_with(&format!("/* {post} */")));
        let outcome = self.run(setup, case, "wrong");
        outcome.assert_failure().assert_provider().assert_prints("the run fails: --strict --seed 1");
        outcome.assert_prints(finding).assert_prints(&format!("{request} (wr_id 0xbad)"));
        outcome.assert_prints(&format!("mistakes.c:{}:", line.expect("the post") + 1));
        assert_eq!(outcome.stderr.matches("emulator: finding:").count(), 1, "{outcome}");
        self.run(setup, case, "right").assert_served().assert_omits("emulator");
    }
}

/// Each model through ferroce, and one through stock.
fn setups() -> impl Iterator<Item = Setup> {
    MODELS.map(strict).into_iter().chain([on_stock(strict("cx5"))])
}

#[test]
fn a_source_that_is_changed_too_early_is_found() {
    let program = Program::build(&["-g"]);
    for setup in setups() {
        for case in ["source-reused", "source-reused-with-builder"] {
            program.assert_found(&setup, case, (CHANGED, "RDMA_WRITE", case));
        }
        program.run(&setup, "source-changed-rightly", "right").assert_served();
    }
    program.run(&Setup::emulated("cx5"), "source-reused", "wrong").assert_served();
}

#[test]
fn a_region_that_is_deregistered_too_early_is_found() {
    let program = Program::build(&["-g"]);
    let [local, remote] = ["local", "remote"]
        .map(|side| format!("the {side} region was deregistered with a request in flight"));
    for setup in setups() {
        program.assert_found(&setup, "deregistered", (&local, "RDMA_READ", "deregistered"));
        program.assert_found(&setup, "deregistered-remote", (&remote, "RDMA_WRITE", "deregistered-remote"));
        program.assert_found(&setup, "deregistered-receive", (&local, "receive", "receive"));
    }
    let case = "deregistered-while-retrying";
    program.assert_found(&strict("cx5"), case, (&local, "SEND", case));
}

#[test]
fn a_region_whose_memory_is_unmapped_or_replaced_is_found() {
    let (program, setup) = (Program::build(&["-g"]), strict("cx5"));
    let [local, remote] =
        ["local", "remote"].map(|side| format!("the {side} region's memory has been unmapped or replaced"));
    for (case, finding) in [
        ("unmapped", &local),
        ("unmapped-middle", &local),
        ("unmapped-middle-remote", &remote),
        ("replaced", &local),
        ("reallocated", &local),
        ("replaced-remote", &remote),
        ("discarded", &remote),
    ] {
        program.assert_found(&setup, case, (finding, "RDMA_WRITE", "write"));
    }
    for setup in setups() {
        program.assert_found(&setup, "replaced-receive", (&local, "receive", "receive"));
    }
    program.assert_found(&setup, "unmapped-middle-receive", (&local, "receive", "receive"));
    program.run(&setup, "unmapped-elsewhere", "wrong").assert_served();
}

#[test]
fn freed_memory_is_found_under_address_sanitizer() {
    // The program leaves its regions registered.
    let (program, setup) =
        (Program::build(&["-g", "-fsanitize=address"]), strict("cx5").env("ASAN_OPTIONS", "detect_leaks=0"));
    program.assert_found(&setup, "freed", ("the local buffer has been freed", "RDMA_WRITE", "write"));
    program.assert_found(&setup, "freed-remote", ("the remote buffer has been freed", "RDMA_WRITE", "write"));
    program.assert_found(&setup, "freed-receive", ("the local buffer has been freed", "receive", "receive"));
}

#[test]
fn a_program_that_does_not_wait_for_its_completions_gets_the_wrong_data() {
    let (program, setup) = (Program::build(&[]), strict("cx5").flags("--seed 7"));
    for (case, complaint) in
        [("read-too-early", "held the old bytes"), ("order-between-qps", "overtook the first")]
    {
        program.run(&setup, case, "wrong").assert_failure().assert_prints(complaint);
        program.run(&setup, case, "right").assert_served();
        program.run(&Setup::emulated("cx5"), case, "wrong").assert_served();
    }
}

#[test]
fn a_last_message_arrives_before_either_qp_or_its_process_goes() {
    let program = Program::build(&[]);
    for case in ["last-message-before-destroy", "last-message-before-exit", "responder-leaves"] {
        program.run(&strict("cx5"), case, "right").assert_served();
    }
}

#[test]
fn a_run_that_hides_a_stripped_programs_output_and_status_still_fails_and_says_why() {
    let program = Program::build(&["-s"]);
    let script = [
        "sh".as_ref(),
        "-c".as_ref(),
        r#""$0" source-reused wrong 2>/dev/null; true"#.as_ref(),
        program.path.as_os_str(),
    ];
    let outcome = strict("cx5").flags("--seed 9").spawn(script).wait();
    outcome.assert_failure().assert_prints("--seed 9").assert_prints(CHANGED).assert_prints("mistakes+0x");
}

#[test]
fn a_named_fabric_fails_only_the_runs_during_which_it_had_a_finding() {
    let (program, setup) = (Program::build(&[]), strict("cx5"));
    let mut holder = setup.spawn(["sh", "-c", "echo ready; exec sleep 600"]);
    holder.wait_for_output("ready");
    program.run(&setup, "source-reused", "wrong").assert_failure();
    program.run(&setup, "source-reused", "right").assert_served();
    setup.clone().flags("--seed 2").run("true").assert_failure().assert_prints("running with another");
    setup.ferroce("run --emulate cx5 --seed 2 true").assert_failure().assert_prints("--strict");
}
