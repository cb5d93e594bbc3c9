//! Unmodified programs, with ferroce at both ends and at either end.

use ferroce_tests::Provider::{Ferroce, Stock};
use ferroce_tests::Setup;

use crate::network;

/// Each address of rxe0, with its GID index.
const ADDRESSES: [(&str, u8); 2] = [("192.0.2.1", 1), ("2001:db8::1", 2)];

/// Calls `run` with a server, a client, an address and its GID index. Mixed pairs take one family each.
fn each_pairing(run: impl Fn(&Setup, &Setup, &str, u8)) {
    let _machine = network("plain");
    let [ipv4, ipv6] = ADDRESSES;
    for (server, client, (address, gid)) in
        [(Ferroce, Ferroce, ipv4), (Ferroce, Ferroce, ipv6), (Ferroce, Stock, ipv4), (Stock, Ferroce, ipv6)]
    {
        run(&Setup::kernel().provider(server), &Setup::kernel().provider(client), address, gid);
    }
}

#[test]
fn devinfo_agrees_with_stock() {
    let _machine = network("plain");
    let [ours, stock] =
        [Ferroce, Stock].map(|provider| Setup::kernel().provider(provider).run("ibv_devinfo -v"));
    assert_eq!(ours.assert_served().stdout, stock.assert_served().assert_prints("rxe0").stdout);
}

#[test]
fn pingpongs() {
    for program in
        ["rc_pingpong", "rc_pingpong -e -N", "uc_pingpong", "ud_pingpong -s 900", "srq_pingpong -e -q 4"]
    {
        each_pairing(|server, client, _, gid| {
            let pair = server.pair_with(client, &format!("ibv_{program} -c -n 20 -g {gid}"));
            pair.assert_served().server.assert_prints("20 iters").assert_omits("invalid data");
        });
    }
}

#[test]
fn founding_no_grh_in_srq_pingpong() {
    let _machine = network("plain");
    Setup::kernel().pair("ibv_srq_pingpong").server.assert_prints("GRH").assert_prints("-g 1");
}

#[test]
fn perftest() {
    let _machine = network("plain");
    let (ours, stock) = (Setup::kernel(), Setup::kernel().provider(Stock));
    for operation in ["send", "write", "read", "atomic"] {
        for (kind, server, client, gid) in
            [("bw", &ours, &ours, 1), ("lat", &ours, &ours, 2), ("bw", &stock, &ours, 2)]
        {
            let family = if gid == 2 { "--ipv6" } else { "" };
            let line = format!("ib_{operation}_{kind} -F -n 10 -x {gid} {family}");
            server.pair_with(client, &line).assert_served().client.assert_prints("#iterations");
        }
    }
}

#[test]
fn perftest_through_rdma_cm() {
    let _machine = network("plain");
    let (ours, stock) = (Setup::kernel(), Setup::kernel().provider(Stock));
    for (program, server, client) in
        [("write_bw", &ours, &ours), ("send_lat", &ours, &stock), ("read_bw", &stock, &ours)]
    {
        let line = format!("ib_{program} -F -n 10 -R");
        let run = || server.cm_pair(&line, client, &format!("{line} 192.0.2.1"));
        // perftest connects twice, and its client does not wait for the second listener.
        let came_too_early =
            |pair: &ferroce_tests::Pair| pair.client.prints("RDMA_CM_EVENT_REJECTED; error: 8.");
        let pair = std::iter::repeat_with(run).take(2).find(|pair| !came_too_early(pair)).unwrap_or_else(run);
        pair.assert_served().client.assert_prints("#iterations");
    }
}

#[test]
fn rping() {
    each_pairing(|server, client, address, _| {
        let pair =
            server.cm_pair("rping -s -a :: -C 3 -V", client, &format!("rping -c -a {address} -C 3 -V -v"));
        pair.assert_served().client.assert_prints("rdma-ping-2");
    });
}

#[test]
fn ucmatose_and_udaddy() {
    for program in ["ucmatose", "udaddy"] {
        each_pairing(|server, client, address, _| {
            let pair = server.cm_pair(
                &format!("{program} -b {address}"),
                client,
                &format!("{program} -s {address}"),
            );
            pair.assert_served().client.assert_prints("data transfers complete");
        });
    }
}
