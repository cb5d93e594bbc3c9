//! What works on a stock provider works on ferroce: the checks of `ferroce-check parity`, each through both APIs.

use std::time::Duration;

use ferroce_tests::{Outcome, Setup};

const MODELS: [&str; 4] = ["cx5", "cx3", "hip08", "hip09"];

fn on(model: &str) -> Setup {
    Setup::emulated(model).timeout(Duration::from_secs(60))
}

/// Without the emulator's code inside posts and polls.
fn on_null_nic(model: &str) -> Setup {
    on(model).env("FERROCE_NULL_NIC", "1")
}

fn every_model() -> [Setup; 4] {
    MODELS.map(on)
}

/// Error completions, and then refused posts, on every model.
fn every_failure() -> impl Iterator<Item = Setup> {
    every_model().into_iter().chain(MODELS.map(on_null_nic))
}

/// Each way in which a NIC hands data to the provider to copy, and the NICs that have none.
fn every_cqe_format() -> impl Iterator<Item = Setup> {
    let wide = on("cx5").env("MLX5_CQE_SIZE", "128");
    every_model().into_iter().chain([
        wide,
        on("hip08").flags("--kernel 5.10"),
        on("hip09").flags("--kernel 6.1"),
    ])
}

fn holds(name: &str, variant: &str, setups: impl IntoIterator<Item = Setup>) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    for setup in setups {
        for api in ["classic", "extended"] {
            let outcome = setup.check(&format!("parity {name} {api} {variant}")).wait();
            outcome
                .assert_success()
                .assert_prints(&format!("{name} holds"))
                .assert_omits("ferroce: emulator");
            outcomes.push(outcome);
        }
    }
    outcomes
}

macro_rules! checks {
    ($($test:ident: $name:literal $($variant:literal)? on $setups:expr;)*) => {$(
        #[test]
        fn $test() {
            for outcome in holds($name, concat!("", $($variant)?), $setups) {
                outcome.assert_provider();
            }
        }
    )*};
}

mod explaining {
    use super::*;

    /// At the default level of `FERROCE_LOG`, as users run it.
    fn by_default() -> impl Iterator<Item = Setup> {
        every_failure().map(|setup| setup.env("FERROCE_LOG", ""))
    }

    /// A cause is printed, so the check has met the code that prints. Its repeats are not, even as the device is closed.
    fn holds_while_printing(name: &str) {
        for outcome in holds(name, "", by_default()) {
            let printed = ["(status 12", "num_sge is"].map(|cause| outcome.stderr.matches(cause).count());
            assert_eq!(printed.iter().sum::<usize>(), 1, "{outcome}");
        }
    }

    macro_rules! streams {
        ($($test:ident: $stream:literal;)*) => {$(
            #[test]
            fn $test() {
                holds("bad_standard_error", $stream, by_default());
            }
        )*};
    }

    streams! {
        a_pipe_without_a_reader_raises_no_signal: "closed-pipe";
        a_socket_without_a_reader_raises_no_signal: "closed-socket";
        a_file_at_its_size_limit_raises_no_signal: "limited-file";
        a_full_pipe_blocks_nothing: "full-pipe";
        a_full_socket_blocks_nothing: "full-socket";
        a_full_terminal_blocks_nothing: "full-tty";
        a_stopped_terminal_blocks_nothing: "stopped-tty";
    }

    #[test]
    fn no_post_or_poll_is_a_cancellation_point() {
        holds_while_printing("cancellation");
    }

    #[test]
    fn a_failure_takes_at_most_4_kib_of_stack() {
        holds_while_printing("small_stack");
    }

    #[test]
    fn a_repeat_makes_no_system_call_and_is_explained_on_demand() {
        holds_while_printing("repeats");
    }

    #[test]
    fn with_the_log_off_a_repeat_is_as_cheap_and_still_explained() {
        for outcome in holds("repeats", "", every_failure().map(|setup| setup.env("FERROCE_LOG", "off"))) {
            outcome.assert_omits("ferroce: ");
        }
    }
}

mod lock {
    use super::*;

    checks! {
        a_batch_may_end_on_another_thread: "batch_changes_thread" on every_model();
        a_session_may_end_on_another_thread: "session_changes_thread" on every_model();
        other_verbs_work_inside_a_batch: "calls_inside_batch" on every_model();
        set_up_earns_no_bias: "set_up_earns_no_bias" on MODELS.map(on_null_nic);
        a_takeover_ends_without_membarrier: "denied_takeover" "membarrier" on every_model();
        a_takeover_ends_without_affinity_too: "denied_takeover" "affinity" on every_model();
        a_takeover_ends_without_any_way_to_reach_the_owner: "denied_takeover" "all" on every_model();
    }
}

mod data_in_cqe {
    use super::*;

    /// Only this model has device memory, the null MR and dma-bufs.
    fn connectx5() -> [Setup; 2] {
        ["64", "128"].map(|bytes| on("cx5").env("MLX5_CQE_SIZE", bytes))
    }

    checks! {
        reaches_a_region_with_its_own_iova: "translated_region" "iova" on every_cqe_format();
        reaches_a_zero_based_region: "translated_region" "zero-based" on every_cqe_format();
        reaches_device_memory: "translated_region" "device-memory" on connectx5();
        is_discarded_for_the_null_mr: "translated_region" "null" on connectx5();
        is_not_stored_at_a_deregistered_iova: "deregistered_region" on every_cqe_format();
        is_an_error_or_not_asked_for_with_a_dma_buf: "dma_buf" on connectx5();
    }
}

mod srq {
    use super::*;

    checks! {
        slots_are_taken_in_ascending_runs: "slot_order" on every_model();
        completions_may_wait_on_another_cq: "lagging_cq" on every_model();
    }
}

mod hns {
    use super::*;

    fn hns() -> [Setup; 2] {
        ["hip08", "hip09"].map(on)
    }

    checks! {
        a_send_during_the_move_to_error_waits: "post_during_move_to_error" "send" on hns();
        a_receive_during_the_move_to_error_waits: "post_during_move_to_error" "receive" on hns();
        a_failed_qp_costs_one_command: "one_command_flushes" on hns();
        next_poll_gives_cqes_back: "long_session" on hns();
    }
}
