//! Debian's RDMA applications and middleware, unmodified, through ferroce.
//!
//! Most can fall back to TCP or shared memory, so each test also asks the emulated NIC how much it carried.

use std::path::Path;
use std::{fs, thread};

use ferroce_tests::{Pair, Running, Setup, compile, free_port, reachable, reserve_two_cores};

/// A fabric that outlives its programs.
struct LiveFabric {
    setup: Setup,
    _holder: Running,
}

impl LiveFabric {
    fn new(setup: Setup) -> Self {
        let setup = setup.private_tmp();
        let mut holder = setup.spawn(["sh", "-c", "echo ready; exec sleep 600"]);
        holder.wait_for_output("ready");
        Self { setup, _holder: holder }
    }

    fn on(model: &str) -> Self {
        Self::new(Setup::emulated(model))
    }

    #[track_caller]
    fn assert_carried(&self, least: u64, what: &str) {
        let shown = self.setup.ferroce(&format!("fabric --fabric {} show", self.setup.fabric()));
        let count =
            shown.stdout.split_once(" bytes carried").and_then(|(before, _)| before.rsplit(' ').next());
        let carried: u64 = count.and_then(|count| count.parse().ok()).unwrap_or_else(|| panic!("{shown}"));
        assert!(carried >= least, "{what}: the NIC carried {carried} bytes, not at least {least}");
    }

    /// Runs a server that listens on TCP and its client, with a free port in the place of `PORT`.
    fn over_tcp(&self, server: &str, client: &str) -> Pair {
        let port = free_port();
        let [server, client] = [server, client].map(|line| line.replace("PORT", &port.to_string()));
        Pair::wait(self.setup.start_server(&server, port), self.setup.spawn(client.split_whitespace()))
    }
}

/// For programs that mostly wait for the clock.
fn side_by_side<T: Sync>(cases: &[T], run: impl Fn(&T) + Sync) {
    let _cores = reserve_two_cores();
    thread::scope(|scope| cases.iter().for_each(|case| drop(scope.spawn(|| run(case)))));
}

fn ucx_perftest(model: &str, device: &str) {
    const COUNT: u64 = 100;
    for (transport, test, size) in [
        ("rc_verbs", "am_lat -D short", 32),
        ("rc_verbs", "put_bw -D zcopy", 65536),
        ("rc_verbs", "get -D zcopy", 65536),
        ("ud_verbs", "am_lat -D short", 24),
        ("ud_verbs", "am_bw -D bcopy", 2000),
    ] {
        let line = format!("ucx_perftest -d {device}:1 -x {transport} -t {test} -s {size} -n {COUNT} -w 1");
        let fabric = LiveFabric::on(model);
        fabric.setup.pair(&line).assert_served().client.assert_prints("Final:");
        fabric.assert_carried(COUNT * size, &line);
    }
}

fn fi_pingpong(model: &str) {
    let _cores = reserve_two_cores();
    // With `rdm`, libfabric 1.17 destroys a disconnected QP before it drains the CQ. An end that is descheduled between
    // an empty poll and its look at rdma_cm then loses the peer's last message, and waits for ever, on any device.
    // The shim goes where a private /tmp does not hide it.
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(model);
    fs::create_dir_all(&directory).unwrap();
    let shim =
        reachable(&compile("tests/tests/no_disconnection.c", &directory, &["-shared", "-fPIC", "-ldl"]));
    for (endpoint, size) in [("msg", 100_000), ("dgram", 1000), ("rdm", 64), ("rdm", 100_000)] {
        let setup = Setup::emulated(model);
        let fabric = LiveFabric::new(if endpoint == "rdm" { setup.env("LD_PRELOAD", &shim) } else { setup });
        let line = format!("fi_pingpong -p verbs -e {endpoint} -S {size} -I 20 -c");
        let pair = fabric.over_tcp(&format!("{line} -B PORT"), &format!("{line} -P PORT 127.0.0.1"));
        pair.assert_served().client.assert_prints("=20").assert_omits("cannot be preloaded");
        fabric.assert_carried(2 * 20 * size, &line);
    }
}

/// Each rank sends every other an eager message and a rendezvous one, and checks those that it gets.
const MPI_PROGRAM: &str = "
from mpi4py.MPI import COMM_WORLD as world
from random import Random
me, ranks = world.rank, range(world.size)
for size in 100, 1_000_000:
    message = lambda source, sink: Random(source * 4 + sink).randbytes(size)
    assert world.alltoall([message(me, to) for to in ranks]) == [message(by, me) for by in ranks]
right = world.reduce(1)
if me == 0:
    print(right, 'ranks got their data')
";

fn open_mpi(model: &str) {
    let (_cores, fabric) = (reserve_two_cores(), LiveFabric::on(model));
    // By default Open MPI takes UCX only for the transports that bypass verbs.
    let launcher = "mpirun.openmpi -n 4 --oversubscribe --mca oob_tcp_if_include lo --mca btl self --mca mtl ^ofi \
        --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self";
    let argv = launcher.split_whitespace().chain(["/usr/bin/python3", "-m", "mpi4py", "-c", MPI_PROGRAM]);
    // It wants a remote shell to exist, although it starts nothing remotely.
    let setup = fabric.setup.clone().env("HOME", "/").env("OMPI_MCA_plm_rsh_agent", "false");
    setup.spawn(argv).wait().assert_served().assert_prints("4 ranks got their data");
    fabric.assert_carried(4 * 3 * 1_000_000, "alltoall");
}

/// Runs one of qperf's tests, which take a second each.
fn qperf(setup: Setup, options: &str, test: &str) {
    let fabric = LiveFabric::new(setup);
    let client = format!("qperf -lp PORT 127.0.0.1 -t 1 -to 60 {options} {test} quit");
    fabric.over_tcp("qperf -lp PORT", &client).assert_served().client.assert_prints(" = ");
    fabric.assert_carried(1, test);
}

fn qperf_reliable(model: &str) {
    let tests = "rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw rc_rdma_write_lat \
        rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr ver_rc_compare_swap ver_rc_fetch_add";
    let tests: Vec<_> = tests.split_whitespace().collect();
    side_by_side(&tests, |test| qperf(Setup::emulated(model), "-cm1", test));
}

#[test]
fn qperf_datagrams_pass_on_infiniband() {
    side_by_side(&["ud_bw", "ud_lat"], |test| qperf(Setup::emulated("cx5").flags("--infiniband"), "", test));
}

fn qperf_datagrams_are_told_of_the_grh(model: &str) {
    let (setup, port) = (Setup::emulated(model), free_port());
    let mut server = setup.start_server(&format!("qperf -lp {port}"), port);
    let client = setup.run(&format!("qperf -lp {port} 127.0.0.1 -to 60 ud_lat"));
    // The end that first creates its address handle fails, and stops the other.
    let told = [client.assert_failure(), &server.outcome()].map(|end| end.prints("the address has no GRH"));
    assert!(told.contains(&true), "{client}");
}

/// fio connects with an `rnr_retry_count` of 0, so a send fails if it ever overtakes the server's receives. The server's
/// depth therefore covers the whole transfer.
fn fio(model: &str) {
    side_by_side(&["write", "read", "send"], |verb| {
        let (fabric, job) =
            (LiveFabric::on(model), "fio --name=job --ioengine=rdma --port=7471 --bs=64k --size=4m");
        let server = fabric.setup.start_listener(&format!("{job} --rw=read --iodepth=64"));
        let client = format!("{job} --rw=write --hostname=127.0.0.1 --verb={verb}");
        // It exits with 0 even if it could not connect.
        let pair = Pair::wait(server, fabric.setup.spawn(client.split_whitespace()));
        pair.assert_served().client.assert_prints("io=4096KiB");
        fabric.assert_carried(4 << 20, verb);
    });
}

fn rstream(model: &str) {
    let (fabric, line) = (LiveFabric::on(model), "rstream -S 65536 -C 10 -I 2 -T verify");
    let pair =
        fabric.setup.cm_pair(&format!("{line} -b 127.0.0.1"), &fabric.setup, &format!("{line} -s 127.0.0.1"));
    for end in [&pair.assert_served().server, &pair.client] {
        end.assert_prints("custom").assert_omits("verification failed");
    }
    fabric.assert_carried(2 * 2 * 10 * 65536, line);
}

fn xsrq_pingpong(model: &str) {
    for events in ["", "-e"] {
        let (fabric, line) =
            (LiveFabric::on(model), format!("ibv_xsrq_pingpong -g 3 -s 4096 -n 20 {events}"));
        fabric.setup.pair(&line).assert_served().client.assert_prints("success");
        fabric.assert_carried(2 * 20 * 4096, &line);
    }
}

fn perftest_options(model: &str, more: &[&str]) {
    let everywhere = [
        "write_bw -q 4",
        "send_bw --use-srq",
        "send_bw -e",
        "read_lat -e",
        "write_bw -c XRC",
        "send_bw -c XRC -b",
        "send_bw -c UD -q 2",
        "write_bw -l 8",
        "send_bw -l 8 --recv_post_list 8",
        "write_bw -b",
        "read_bw -b -q 2",
    ];
    side_by_side(&[&everywhere, more].concat(), |options| {
        let (fabric, line) = (LiveFabric::on(model), format!("ib_{options} -x 3 -F -s 2048 -n 400"));
        fabric.setup.pair_on_any_core(&fabric.setup, &line).assert_served().client.assert_prints(" 2048 ");
        fabric.assert_carried(400 * 2048, &line);
    });
}

macro_rules! nics {
    ($($model:ident: $device:literal, $perftest:expr;)*) => {$(
        mod $model {
            nics!(@each $model: fi_pingpong open_mpi qperf_reliable qperf_datagrams_are_told_of_the_grh fio rstream);
            nics!(@each $model: xsrq_pingpong);

            #[test]
            fn ucx_perftest() {
                super::ucx_perftest(stringify!($model), $device);
            }

            #[test]
            fn perftest_options() {
                super::perftest_options(stringify!($model), &$perftest);
            }
        }
    )*};
    (@each $model:ident: $($name:ident)*) => {$(
        #[test]
        fn $name() {
            super::$name(stringify!($model));
        }
    )*};
}

nics! {
    cx5: "mlx5_0", ["write_bw -c UC", "read_bw --odp", "send_bw -l 8 --use_old_post_send"];
    hip09: "hns_0", [];
}
