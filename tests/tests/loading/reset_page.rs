//! openEuler's hns driver with a reset page, which only its own libhns knows how to check.

use ferroce_tests::{Setup, compile, scratch};

#[test]
fn the_stock_provider_gets_the_device_and_doctor_says_why() {
    let directory = scratch();
    let shim = compile("tests/tests/loading/reset_page.c", directory.path(), &["-shared", "-fPIC", "-ldl"]);
    let setup = Setup::emulated("hip08").env("LD_PRELOAD", shim);
    setup
        .run("ibv_devinfo")
        .assert_success()
        .assert_prints("PORT_ACTIVE")
        .assert_prints("hns_0: standing aside: its kernel driver is openEuler's")
        .assert_omits("driven by ferroce");
    setup
        .ferroce("doctor --emulate hip08")
        .assert_success()
        .assert_prints("Under `ferroce run`, hns serves hns_0: ferroce is standing aside: its kernel driver is openEuler's")
        .assert_prints("RDMA can work, but not through ferroce.");
}
