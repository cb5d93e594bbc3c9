//! Kernels before 5.10, which lack ioctls that ferroce needs.

use std::path::Path;

use ferroce_tests::{RdmaCore, Setup, compile, scratch};

use crate::wheel::{Wheel, import};

const REASON: &str =
    "standing aside for the stock providers: this kernel lacks the uverbs ioctls of Linux 5.10";

fn on_kernel(release: &str, model: &str, directory: &Path) -> Setup {
    let shim = compile("tests/tests/loading/old_kernel.c", directory, &["-shared", "-fPIC", "-ldl"]);
    Setup::emulated(model).env("LD_PRELOAD", shim).env("OLD_KERNEL", release).env("FERROCE_LOG", "warn")
}

#[test]
fn the_stock_provider_gets_every_device_and_the_reason_is_given_once() {
    let wheel = Wheel::new(RdmaCore::System, "", None);
    for (release, model, stock) in
        [("4.14", "cx3", "libmlx4"), ("5.4", "cx5", "libmlx5"), ("5.9", "cx5", "libmlx5")]
    {
        let setup = on_kernel(release, model, wheel.directory.path()).flags("--devices 2");
        let outcome = import(&setup, &[], &[&wheel.module]);
        assert!(outcome.assert_success().stdout.starts_with(stock), "{outcome}");
        assert_eq!(outcome.stderr.matches(REASON).count(), 1, "{outcome}");
    }
}

#[test]
fn doctor_says_who_serves_and_why() {
    let directory = scratch();
    let setup = on_kernel("5.4", "cx5", directory.path());
    setup
        .ferroce("doctor --emulate cx5")
        .assert_success()
        .assert_prints(&format!("warning: Under `ferroce run`, mlx5 serves mlx5_0: ferroce is {REASON}"))
        .assert_prints("RDMA can work, but not through ferroce.");

    let bare = Wheel::without_providers("");
    setup
        .env("LD_LIBRARY_PATH", bare.directory.path())
        .ferroce("doctor --emulate cx5")
        .assert_failure()
        .assert_prints(REASON)
        .assert_prints("error: Programs cannot use mlx5_0")
        .assert_prints("RDMA cannot work");
}
