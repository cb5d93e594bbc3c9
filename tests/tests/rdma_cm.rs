//! librdmacm's own programs and perftest, unmodified, on the emulator's connection manager.

use ferroce_tests::{Provider, RdmaCore, Setup, reserve_two_cores};

fn setups(model: &str) -> [Setup; 2] {
    [Setup::emulated(model), Setup::emulated(model).provider(Provider::Stock).rdma_core(RdmaCore::oracle())]
}

/// Always the system's rping, on the setup's libraries. That of rdma-core 59 and later can hang as it exits: one thread
/// destroys the id, and its event with it, between another's `poll` and blocking read.
fn rping(setup: &Setup, address: &str) {
    let client = format!("/usr/bin/rping -c -a {address} -C 5 -S 5000 -V -v");
    setup
        .cm_pair("/usr/bin/rping -s -a :: -C 5 -S 5000 -V", setup, &client)
        .assert_served()
        .client
        .assert_prints("rdma-ping-4");
}

fn meet(setup: &Setup, program: &str, address: &str) {
    let pair = setup.cm_pair(&format!("{program} -b {address}"), setup, &format!("{program} -s {address}"));
    pair.assert_served().client.assert_prints("data transfers complete");
}

fn connections(model: &str) {
    for setup in setups(model) {
        for address in ["127.0.0.1", "::1"] {
            rping(&setup, address);
            meet(&setup, "ucmatose -c 4 -m", address);
        }
        for program in ["ib_write_bw", "ib_send_lat"] {
            let line = format!("{program} -R -F -n 10");
            setup
                .cm_pair(&line, &setup, &format!("{line} 127.0.0.1"))
                .assert_served()
                .client
                .assert_prints(" 10 ");
        }
    }
}

fn datagrams(model: &str) {
    for setup in setups(model) {
        meet(&setup, "udaddy", "127.0.0.1");
        meet(&setup, "udaddy", "::1");
    }
}

macro_rules! models {
    ($($model:ident: $($test:ident)*;)*) => {$(
        mod $model {$(
            #[test]
            fn $test() {
                super::$test(stringify!($model));
            }
        )*}
    )*};
}

models! {
    cx5: connections datagrams;
    cx3: connections datagrams;
    hip08: connections;
    hip09: connections datagrams;
}

#[test]
fn every_release_of_librdmacm_connects() {
    for rdma_core in RdmaCore::all() {
        rping(&Setup::emulated("cx5").rdma_core(rdma_core), "127.0.0.1");
    }
}

#[test]
fn one_ipv6_listener_serves_both_families() {
    for setup in setups("cx5") {
        let _server = setup.start_listener("/usr/bin/rping -s -P -a :: -C 3 -V");
        for address in ["::1", "127.0.0.1"] {
            setup
                .run(&format!("/usr/bin/rping -c -a {address} -C 3 -V -v"))
                .assert_served()
                .assert_prints("rdma-ping-2");
        }
    }
}

#[test]
fn connections_cross_devices_and_link_layers() {
    for shape in ["--devices 2", "--ports 2", "--devices 2 --infiniband", "--devices 2 --grh-required"] {
        let setup = Setup::emulated("cx5").flags(shape);
        let pair = setup.cm_pair(
            "rping -s -a 127.0.0.2 -C 3 -V",
            &setup,
            "rping -c -I 127.0.0.1 -a 127.0.0.2 -C 3 -V -v",
        );
        pair.assert_served().client.assert_prints("rdma-ping-2");
        meet(&setup, "udaddy", "127.0.0.2");
    }
}

#[test]
fn multicast_reaches_every_member() {
    for shape in ["", "--infiniband"] {
        let (setup, _cores) = (Setup::emulated("cx5").flags(shape), reserve_two_cores());
        let mckey = |role: &str| {
            setup.spawn(format!("stdbuf -oL mckey -m 239.1.2.3 -b 127.0.0.1 {role}").split_whitespace())
        };
        let mut receivers = [mckey(""), mckey("")];
        // It posts its receives before it joins.
        receivers.iter_mut().for_each(|receiver| receiver.wait_for_output("joined dgid"));
        mckey("-s").wait().assert_served();
        for receiver in receivers {
            receiver.wait().assert_served().assert_prints("data transfers complete");
        }
    }
}
