//! The `rxe` column of the table in `docs/verbs.md`.

use ferroce_tests::{Provider, RdmaCore, Setup};

use crate::network;

#[test]
fn table() {
    let (_machine, linux) = (network("plain"), std::env::var("IN_VM").expect("run under tools/in-vm"));
    for provider in [Provider::Ferroce, Provider::Stock] {
        Setup::kernel().provider(provider).rdma_core(RdmaCore::oracle()).assert_verbs_table("rxe", &linux);
    }
}
