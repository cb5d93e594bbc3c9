//! Each mistake gets the stock provider's errno, and a message with its facts.

use ferroce_tests::{
    Provider, RdmaCore, Setup, common_mistakes, network_of, reachable, scenario_tests, workspace,
};

fn gid_table_length(model: &str) -> String {
    let listing = Setup::emulated(model).run("ibv_devinfo -v").stdout;
    let length = listing.lines().find_map(|line| line.trim().strip_prefix("gid_tbl_len:"));
    length.expect("a port").trim().into()
}

fn run(model: &str, mistake: &str) {
    let network = reachable(&workspace().join(format!("tests/networks/{}.toml", network_of(mistake))));
    for (provider, rdma_core) in
        [(Provider::Ferroce, RdmaCore::System), (Provider::Stock, RdmaCore::oracle())]
    {
        let setup = Setup::emulated(model).provider(provider).rdma_core(rdma_core);
        let setup = match mistake {
            "no_gids" => setup.flag("--first-gid", gid_table_length(model)),
            "locked_memory" => setup.flags("--memlock 64K"),
            _ => setup.flag("--topology", &network),
        };
        setup.assert_mistake(mistake, &[]);
    }
}

/// Each model, with the mistakes that Soft-RoCE cannot show.
macro_rules! models {
    ($($model:ident: $($mistake:ident)*;)*) => {$(
        mod $model {
            use super::*;

            fn check(mistake: &str) {
                run(stringify!($model), mistake);
            }
            common_mistakes!(check);
            scenario_tests!(check; $($mistake)*);
        }
    )*};
}

models! {
    cx5: container_gids no_gids required_grh;
    cx3: container_gids no_gids required_grh;
    hip08: container_gids no_gids;
    hip09: container_gids no_gids;
}
