//! ferroce beside a stock provider in one process.

use ferroce_tests::{RdmaCore, Setup};

use crate::{compile, scratch};

#[test]
fn a_device_that_ferroce_does_not_drive_keeps_its_provider_and_libmlx5_answers_for_both() {
    let directory = scratch();
    let program =
        compile("tests/tests/diagnosis/neighbours.c", directory.path(), &["-libverbs", "-lmlx5", "-ldl"]);
    for rdma_core in [RdmaCore::System, RdmaCore::oracle()] {
        let outcome =
            Setup::emulated("cx5").rdma_core(rdma_core).flags("--devices 2").spawn([&program]).wait();
        outcome
            .assert_success()
            .assert_prints("mlx5_0: driven by ferroce")
            .assert_omits("mlx5_1: driven by ferroce")
            .assert_prints("mlx5_0: not libmlx5's, without its features")
            .assert_prints("mlx5_1: libmlx5's, with its features");
    }
}
