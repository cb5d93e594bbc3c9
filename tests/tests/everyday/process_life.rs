//! What programs do to their threads, descriptors and environment around verbs.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use ferroce_tests::{CROSS_PROCESS_CALLS, Filter, Setup};

use crate::{Program, cx5};

fn setup() -> Setup {
    cx5().timeout(Duration::from_secs(30))
}

#[test]
fn verbs_work_after_the_main_thread_has_ended_and_the_process_ends_with_its_last() {
    let program = Program::build("process_life", &[]);
    for case in ["main-exits", "main-exits-first"] {
        program.run(&setup(), &[case]).assert_served().assert_prints("exchanged\nexit handlers ran");
        // The emulator then copies through /proc.
        let mut command = setup().command(ferroce_tests::artefact("ferroce"));
        command.args(["run", "--emulate", "cx5"]).arg(&program.path).arg(case);
        let filter = Filter::denying(&CROSS_PROCESS_CALLS);
        // SAFETY: it makes only system calls.
        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, move || filter.install()) };
        setup().start(command).wait().assert_served().assert_prints("exchanged\nexit handlers ran");
    }
    program.run(&setup(), &["only-thread-exits"]).assert_served().assert_prints("exit handlers ran");
    let terminated = program.run(&setup(), &["sigterm"]);
    assert_eq!(terminated.status.and_then(|status| status.signal()), Some(libc::SIGTERM), "{terminated}");
}

#[test]
fn a_process_may_close_all_its_descriptors_or_clear_its_environment() {
    let program = Program::build("process_life", &[]);
    for case in ["closes", "child-closes"] {
        for how in ["close", "closefrom", "close_range", "syscall"] {
            program
                .run(&setup(), &[case, how])
                .assert_served()
                .assert_prints("exchanged")
                .assert_omits("emulator");
        }
    }
    program.run(&setup(), &["clearenv"]).assert_success().assert_prints("exchanged");
}

#[test]
fn a_script_may_redirect_the_usual_descriptors_while_it_is_on_the_fabric() {
    let text = "test -e /dev/infiniband/uverbs0; exec 9>/dev/null 100>/dev/null 101>/dev/null 200>/dev/null
        read -r state </sys/class/infiniband/mlx5_0/ports/1/state; (echo $state /dev/infiniband/*)";
    setup()
        .spawn(["bash", "-ec", text])
        .wait()
        .assert_success()
        .assert_prints("ACTIVE /dev/infiniband/rdma_cm");
}

#[test]
fn a_teardown_lets_a_late_peer_flush_but_does_not_wait_for_ever() {
    let program = Program::build("late_flush", &[]);
    for how in ["modify", "destroy"] {
        // The wait is short, and a busy machine can keep the peer from one try.
        assert!(
            (0..5).any(|_| program.run(&setup(), &[how]).succeeded()),
            "{}",
            program.run(&setup(), &[how])
        );
    }
    program.run(&setup(), &["never"]).assert_served();
}
