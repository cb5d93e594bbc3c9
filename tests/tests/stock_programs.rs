//! rdma-core's own providers run real programs on the emulated NICs, mostly on ConnectX-5. That checks the emulator.

use ferroce_tests::{Provider, RdmaCore, Setup};

fn stock(rdma_core: RdmaCore) -> Setup {
    Setup::emulated("cx5").provider(Provider::Stock).rdma_core(rdma_core).private_tmp()
}

fn system_and_oracle() -> [Setup; 2] {
    [RdmaCore::System, RdmaCore::oracle()].map(stock)
}

/// Both ends succeed, and neither the emulator nor the program's check of the bytes complains.
#[track_caller]
fn assert_passes(setup: &Setup, line: &str) {
    let pair = setup.pair(line);
    for end in [&pair.assert_served().server, &pair.client] {
        end.assert_omits("ferroce: emulator").assert_omits("invalid data");
    }
}

#[test]
fn every_release_describes_the_card_and_moves_data() {
    for rdma_core in RdmaCore::all() {
        let setup = stock(rdma_core);
        let description = setup.run("ibv_devinfo -v");
        description
            .assert_served()
            .assert_prints("mlx5_0")
            .assert_prints("EMULATED")
            .assert_prints("PORT_ACTIVE");
        assert_passes(&setup, "ibv_rc_pingpong -g 3 -c -n 100");
    }
}

#[test]
fn pingpongs() {
    for setup in system_and_oracle() {
        for kind in ["rc", "uc", "ud", "srq"] {
            for events in ["", "-e"] {
                assert_passes(&setup, &format!("ibv_{kind}_pingpong -g 3 -c -n 600 {events}"));
            }
        }
        assert_passes(&setup, "ibv_xsrq_pingpong -g 3");
    }
}

#[test]
fn pingpong_with_the_newer_features() {
    let setup = stock(RdmaCore::oracle());
    for option in ["--new_send", "--ts", "--dm", "--odp", "--iodp", "--odp --prefetch"] {
        assert_passes(&setup, &format!("ibv_rc_pingpong -g 3 -c -n 100 {option}"));
    }
}

#[test]
fn other_kernels_addresses_and_entry_sizes() {
    let oracle = || stock(RdmaCore::oracle());
    assert_passes(&oracle().flags("--kernel 5.10"), "ibv_srq_pingpong -g 5 -c -e");
    assert_passes(&oracle().flags("--kernel 6.1"), "ibv_ud_pingpong -g 0 -c");
    assert_passes(&oracle().flags("--cache-line 128"), "ibv_rc_pingpong -g 1 -c -s 48");
    assert_passes(
        &oracle().env("MLX5_SHUT_UP_BF", "1").env("MLX5_QP_SIGNATURE", "1"),
        "ibv_rc_pingpong -g 2 -c",
    );
}

#[test]
fn hip08_and_hip09() {
    for (model, kernel, transports) in [
        ("hip08", "6.12", &["rc", "srq"][..]),
        ("hip09", "6.12", &["rc", "srq", "ud"]),
        ("hip09", "6.1", &["srq", "ud"]),
    ] {
        let setup = Setup::emulated(model).provider(Provider::Stock).rdma_core(RdmaCore::oracle());
        let setup = setup.flag("--kernel", kernel).private_tmp();
        setup.run("ibv_devinfo -v").assert_served().assert_prints("hns_0").assert_prints("PORT_ACTIVE");
        for transport in transports {
            assert_passes(&setup, &format!("ibv_{transport}_pingpong -g 3 -c -n 600 -e"));
        }
        assert_passes(&setup, "ibv_rc_pingpong -g 3 -c -n 40 -s 16 -N");
        match model {
            "hip08" => assert_passes(&setup, "ib_read_bw -F -x 3 -n 100"),
            _ => assert_passes(&setup, "ibv_xsrq_pingpong -g 3"),
        }
    }
}

/// Newer releases need a command that this kernel withholds from hns.
#[test]
fn hip08_on_the_oldest_kernel() {
    let setup = Setup::emulated("hip08").provider(Provider::Stock).flags("--kernel 5.10");
    assert_passes(&setup, "ibv_rc_pingpong -g 3 -c -n 40");
}

#[test]
fn a_connection_without_a_grh_is_refused() {
    let pair = stock(RdmaCore::System).pair("ibv_srq_pingpong");
    pair.server.assert_failure().assert_prints("Failed to modify QP[0] to RTR");
}

#[test]
fn a_small_locked_memory_limit_is_felt() {
    stock(RdmaCore::System)
        .flags("--memlock 256K")
        .run("ibv_rc_pingpong -g 3 -s 1048576")
        .assert_failure()
        .assert_prints("register MR");
}

/// Each run spends half a second measuring the CPU's clock, so each release takes one posting API a tool.
fn perftest(tool: &str, sizes: &str) {
    let apis = ["", "--use_old_post_send"];
    for (kind, apis) in [("bw", apis), ("lat", [apis[1], apis[0]])] {
        for (setup, api) in system_and_oracle().iter().zip(apis) {
            assert_passes(setup, &format!("ib_{tool}_{kind} -F -x 3 {sizes} {api}"));
        }
    }
}

#[test]
fn perftest_send() {
    perftest("send", "-n 200");
}

#[test]
fn perftest_write() {
    perftest("write", "-n 50");
}

#[test]
fn perftest_read() {
    perftest("read", "-n 200");
}

#[test]
fn perftest_atomic() {
    perftest("atomic", "-n 200");
}
