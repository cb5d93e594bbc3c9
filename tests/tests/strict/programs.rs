//! Correct programs give no finding. `ferroce run` would fail on one.

use ferroce_tests::{Setup, reserve_two_cores};

use crate::{MODELS, on_stock, strict};

#[track_caller]
fn assert_clean(setup: &Setup, line: &str) {
    let pair = setup.pair(line);
    for end in [&pair.assert_served().server, &pair.client] {
        end.assert_omits("ferroce: emulator").assert_omits("invalid data");
    }
}

#[test]
fn pingpongs() {
    for model in MODELS {
        for setup in [strict(model), on_stock(strict(model))] {
            assert_clean(&setup, "ibv_rc_pingpong -g 3 -c -n 40 -s 16");
            assert_clean(&setup, "ibv_srq_pingpong -g 3 -c -n 600 -e");
        }
    }
    assert_clean(&strict("cx5"), "ibv_ud_pingpong -g 3 -c -n 40");
    assert_clean(&strict("hip09").flags("--direct-wqe --read-ahead"), "ibv_rc_pingpong -g 3 -c -n 40 -N");
}

#[test]
fn perftest() {
    for (model, tool) in
        MODELS.into_iter().zip(["write_bw -b -q 2", "send_bw --use-srq", "write_lat", "read_bw"])
    {
        let count = if tool.ends_with("lat") { 20 } else { 600 };
        assert_clean(&strict(model), &format!("ib_{tool} -x 3 -F -s 4096 -n {count}"));
    }
}

/// It arms its CQ again before it polls, and takes each event for a new completion.
#[test]
fn perftest_with_events() {
    assert_clean(&strict("cx5"), "ib_read_lat -e -x 3 -F -n 20");
}

/// Its client connects straight after a message, which the server must complete before it listens.
#[test]
fn perftest_over_rdma_cm() {
    let (setup, line) = (strict("cx5"), "ib_send_lat -R -F -n 10");
    setup.cm_pair(line, &setup, &format!("{line} 127.0.0.1")).assert_served();
}

#[test]
fn ucx() {
    for test in ["-x rc_verbs -t put_bw -D zcopy -s 65536", "-x ud_verbs -t am_bw -D bcopy -s 2000"] {
        assert_clean(&strict("cx5"), &format!("ucx_perftest -d mlx5_0:1 {test} -n 100 -w 1"));
    }
}

#[test]
fn threads_post_and_poll_while_the_card_reads_their_rings() {
    for (model, flags) in
        MODELS.into_iter().zip(["--seed 1", "--seed 2", "--seed 3", "--seed 4 --read-ahead"])
    {
        let _cores = reserve_two_cores();
        let outcome = strict(model).flags(flags).check("stress threads 30000").wait();
        outcome.assert_served().assert_prints("completed exactly once").assert_omits("emulator");
    }
}

#[test]
fn a_device_that_is_removed_during_traffic() {
    let (setup, _cores) = (strict("cx5"), reserve_two_cores());
    let mut running = setup.check("stress removal");
    running.wait_for_output("busy");
    setup.ferroce(&format!("fabric --fabric {} remove mlx5_0", setup.fabric())).assert_success();
    running.wait().assert_served().assert_prints("outlived the device");
}
