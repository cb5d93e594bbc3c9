//! The emulator gives the errors and events that Linux gave, through ferroce and through the stock providers.

use ferroce_tests::{
    Provider, RdmaCore, Setup, common_scenarios, network_of, reachable, scenario_tests, workspace,
};

fn run(model: &str, scenario: &str) {
    let network = reachable(&workspace().join(format!("tests/networks/{}.toml", network_of(scenario))));
    for (provider, rdma_core) in
        [(Provider::Stock, RdmaCore::oracle()), (Provider::Ferroce, RdmaCore::System)]
    {
        let setup = Setup::emulated(model).provider(provider).rdma_core(rdma_core);
        setup.flag("--topology", &network).assert_scenario(scenario);
    }
}

/// Each model, with the scenarios that need something that not every NIC has.
macro_rules! models {
    ($($model:ident: $($scenario:ident)*;)*) => {$(
        mod $model {
            use super::*;

            fn check(scenario: &str) {
                run(stringify!($model), scenario);
            }
            common_scenarios!(check);
            $(scenario_tests!(check; $scenario);)*
        }
    )*};
}

models! {
    cx5: address_handles datagrams multicast infiniband infiniband_with_grh;
    cx3: address_handles datagrams multicast infiniband infiniband_with_grh;
    hip08: ;
    hip09: address_handles datagrams;
}
