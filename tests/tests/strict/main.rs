//! `ferroce run --strict`: each kind of bug fails a run, and correct programs pass.

mod mistakes;
mod programs;

use ferroce_tests::{Provider, RdmaCore, Setup};

const MODELS: [&str; 4] = ["cx5", "cx3", "hip08", "hip09"];

fn strict(model: &str) -> Setup {
    Setup::emulated(model).flags("--strict")
}

fn on_stock(setup: Setup) -> Setup {
    setup.provider(Provider::Stock).rdma_core(RdmaCore::oracle())
}
