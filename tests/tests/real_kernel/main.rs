//! ferroce on Linux's own uverbs, rdma_cm and Soft-RoCE. `tools/test-kernel` runs this in a virtual machine.

mod container;
mod diagnosis;
mod installed;
mod programs;
mod pyverbs;
mod verbs;

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferroce_tests::{Provider, Setup, common_scenarios, network_of, scenario_tests, workspace};

/// The name of the network that is built, unless a test may have changed it.
static NETWORK: Mutex<Option<&str>> = Mutex::new(None);

/// Gives the caller the machine, with this network, until the result is dropped.
fn network(name: &'static str) -> MutexGuard<'static, Option<&'static str>> {
    let mut built = NETWORK.lock().unwrap_or_else(PoisonError::into_inner);
    if built.take() != Some(name) {
        let mut build = Command::new(workspace().join("tests/networks/build"));
        build.arg(name);
        Setup::kernel().start(build).wait().assert_success();
    }
    *built = Some(name);
    built
}

fn run_scenario(name: &str, provider: Provider) {
    let mut built = network(network_of(name));
    if ["link_flap", "address_change", "mtu_change", "device_removal", "bonding", "bonding_with_mac"]
        .contains(&name)
    {
        *built = None;
    }
    Setup::kernel().provider(provider).assert_scenario(name);
}

/// These show that the transcripts are Linux's behaviour, and not ferroce's.
mod stock {
    use super::*;

    fn check(name: &str) {
        run_scenario(name, Provider::Stock);
    }
    common_scenarios!(check);
    scenario_tests!(check; address_handles datagrams multicast);
}

mod ferroce {
    use super::*;

    fn check(name: &str) {
        run_scenario(name, Provider::Ferroce);
    }
    common_scenarios!(check);
    scenario_tests!(check; address_handles datagrams multicast length_sums smallest_rings);
}
