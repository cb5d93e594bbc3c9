//! Faults that rdma-core's providers have had, on every model and through both APIs.
//!
//! The differential tests cover the rest: address vectors, and rings that are full of garbage.

use std::path::Path;

use ferroce_tests::{Setup, reachable};

const MODELS: &[&str] = &["cx5"];

fn check(setup: Setup, name: &str) {
    let program = reachable(Path::new(env!("CARGO_BIN_EXE_ferroce-regressions")));
    setup.spawn([program.as_os_str(), name.as_ref()]).wait().assert_served();
}

macro_rules! on_every_model {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            MODELS.iter().for_each(|model| check(Setup::emulated(model), stringify!($name)));
        }
    )*};
}

on_every_model!(ring_end data_in_cqe destroy_while_polling failed_start_poll reused_slots counter_overflow source_qp);

#[test]
fn data_in_long_cqe() {
    check(Setup::emulated("cx5").env("MLX5_CQE_SIZE", "128"), "data_in_cqe");
}
