//! What `docs/verbs.md` says, on each emulated NIC.

use ferroce_tests::{Provider, RdmaCore, Setup};

fn table(model: &str, heading: &str) {
    let setup = || Setup::emulated(model).rdma_core(RdmaCore::oracle());
    setup().assert_verbs_table(heading, "6.12");
    setup().flags("--kernel 6.1").assert_verbs_table(heading, "6.1");
    setup().rdma_core(RdmaCore::System).assert_verbs_table(heading, "6.12");
    setup().provider(Provider::Stock).assert_verbs_table(heading, "6.12");
}

/// `ibv_devinfo -v` prints all of `ibv_query_device_ex`.
fn device_attributes_agree_with_stock(model: &str) {
    let [ours, stock] = [Provider::Ferroce, Provider::Stock].map(|provider| {
        Setup::emulated(model).rdma_core(RdmaCore::oracle()).provider(provider).run("ibv_devinfo -v")
    });
    assert_eq!(
        ours.assert_served().stdout,
        stock.assert_served().assert_prints("device_cap_flags_ex").stdout
    );
}

macro_rules! models {
    ($($model:ident: $heading:literal;)*) => {$(
        mod $model {
            #[test]
            fn table() {
                super::table(stringify!($model), $heading);
            }

            #[test]
            fn device_attributes_agree_with_stock() {
                super::device_attributes_agree_with_stock(stringify!($model));
            }
        }
    )*};
}

models! {
    cx5: "mlx5";
    cx3: "mlx4";
    hip08: "hip08";
    hip09: "hip09";
}

#[test]
fn the_table_holds_with_each_setting_of_mlx5() {
    for (name, value) in [("MLX5_SCATTER_TO_CQE", "0"), ("MLX5_CQE_SIZE", "128"), ("MLX5_SHUT_UP_BF", "1")] {
        let setup = Setup::emulated("cx5").rdma_core(RdmaCore::oracle());
        setup.env(name, value).assert_verbs_table("mlx5", "6.12");
    }
}

#[test]
fn a_wrong_cqe_size_is_named() {
    let outcome = Setup::emulated("cx5").env("MLX5_CQE_SIZE", "96").run("ibv_rc_pingpong -g 3");
    outcome.assert_failure().assert_prints("MLX5_CQE_SIZE is \"96\", not 64 or 128");
}

#[test]
fn what_is_left_out_is_named_as_the_reason() {
    let outcome = Setup::emulated("cx5").check("features").wait();
    for feature in ["raw Ethernet QPs", "flow steering", "work queues", "receive-side scaling"] {
        outcome.assert_served().assert_prints(&format!("ferroce has no {feature}"));
    }
    for feature in ["tag matching", "flow counters", "DEVX"] {
        outcome.assert_prints(&format!("ferroce has no {feature}"));
    }
}
