//! Runs `ferroce-check stress` and `ferroce-faults` on the release build of the provider.

use ferroce_tests::{Outcome, Provider, Setup, artefact, reserve_two_cores};

const MODELS: [&str; 4] = ["cx5", "cx3", "hip08", "hip09"];

fn start(setup: &Setup, arguments: &str) -> ferroce_tests::Running {
    setup.check(&format!("stress {arguments}"))
}

fn run(setup: &Setup, arguments: &str) -> Outcome {
    let _cores = reserve_two_cores();
    start(setup, arguments).wait()
}

fn stress(model: &str, variants: &str) {
    let outcome = run(&Setup::emulated(model), format!("threads 300000 {variants}").trim_end());
    outcome.assert_served().assert_prints("completed exactly once").assert_omits("emulator");
}

#[test]
fn eight_threads_complete_each_request_once() {
    MODELS.iter().for_each(|model| stress(model, ""));
}

#[test]
fn each_request_completes_once_on_shared_blueflame_registers() {
    ["cx5", "cx3"].iter().for_each(|model| stress(model, "shared"));
}

#[test]
fn each_request_completes_once_without_membarrier_and_after_owners_exit() {
    for variants in ["denied", "denied-midway", "exited", "denied-midway exited shared"] {
        stress("cx5", variants);
    }
}

#[test]
fn the_lock_loses_updates_without_its_membarrier_and_none_with_it() {
    assert!(std::thread::available_parallelism().unwrap().get() >= 2, "this test needs two cores");
    let setup = Setup::emulated("cx5");
    // The program exits at the first lost update, long before its 100 seconds.
    run(&setup, "duel 100 without-membarrier").assert_failure().assert_prints("updates in");
    run(&setup, "duel 2").assert_success().assert_prints("lost no update");
}

#[test]
fn each_command_mapping_and_allocation_can_fail() {
    let with_settings = Setup::emulated("cx5").env("MLX5_CQE_SIZE", " 128").env("MLX5_SHUT_UP_BF", "1");
    let with_settings = with_settings.flags("--kernel 5.10");
    for setup in MODELS.map(Setup::emulated).into_iter().chain([with_settings]) {
        let outcome = setup.spawn([artefact("ferroce-faults")]).wait();
        outcome.assert_served().assert_prints("Command: failed").assert_omits("failed 0 in turn");
        outcome.assert_omits("emulator");
    }
}

#[test]
fn children_get_the_rings_only_without_fork_safety() {
    for model in MODELS {
        run(&Setup::emulated(model), "fork").assert_served().assert_prints("from children: false");
        let safe = Setup::emulated(model).env("RDMAV_FORK_SAFE", "1");
        run(&safe, "fork").assert_served().assert_prints("from children: true");
    }
}

#[test]
fn the_provider_outlasts_dlclose() {
    // With the stock provider chosen, nothing preloads ferroce, so `dlclose` drops its last reference.
    let setup = Setup::emulated("cx5").provider(Provider::Stock);
    let command = ["env".into(), "--unset=FERROCE_PROVIDER".into(), artefact("ferroce-check")];
    let outcome = setup.spawn(command.into_iter().chain([
        "stress".into(),
        "dlclose".into(),
        artefact("libferroce.so"),
    ]));
    outcome.wait().assert_success().assert_prints("outlasted dlclose");
}

#[test]
fn a_program_can_exit_while_its_threads_poll() {
    for model in MODELS.repeat(3) {
        run(&Setup::emulated(model), "exit")
            .assert_served()
            .assert_prints("leaving")
            .assert_omits("panicked");
    }
}

#[test]
fn the_device_can_be_removed_during_traffic() {
    for (model, device) in MODELS.into_iter().zip(["mlx5_0", "mlx4_0", "hns_0", "hns_0"]) {
        for setup in [Setup::emulated(model), Setup::emulated(model).env("RDMAV_ALLOW_DISASSOC_DESTROY", "1")]
        {
            let _cores = reserve_two_cores();
            let mut running = start(&setup, "removal");
            running.wait_for_output("busy");
            setup.ferroce(&format!("fabric --fabric {} remove {device}", setup.fabric())).assert_success();
            running.wait().assert_served().assert_prints("outlived the device");
        }
    }
}

#[test]
fn a_peer_killed_at_any_moment_costs_no_completion() {
    for model in MODELS {
        let _cores = reserve_two_cores();
        let outcome = Setup::emulated(model).check("peers survive").wait();
        outcome.assert_served().assert_prints("survived 40 peers").assert_omits("emulator");
    }
}

#[test]
fn the_release_build_is_clean_under_valgrind() {
    let options = "valgrind --quiet --error-exitcode=9 --fair-sched=yes --leak-check=full --errors-for-leak-kinds=definite,indirect";
    let program = artefact("ferroce-check");
    let command =
        options.split(' ').chain([program.to_str().unwrap(), "stress", "threads", "5000", "shared"]);
    Setup::emulated("cx5").spawn(command).wait().assert_served().assert_prints("completed exactly once");
}
