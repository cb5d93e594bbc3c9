//! rdma-core's examples and perftest, unmodified, through ferroce on each emulated NIC.

use std::thread;
use std::time::Duration;

use ferroce_tests::{Provider, RdmaCore, Setup, reserve_two_cores};

/// What the tests need to know of a model.
struct Nic {
    model: &'static str,
    device: &'static str,
    /// As in the names of the pingpongs.
    transports: &'static [&'static str],
}

fn devinfo(nic: &Nic) {
    let outcome = Setup::emulated(nic.model).run("ibv_devinfo -v");
    outcome.assert_served().assert_prints(nic.device).assert_prints("PORT_ACTIVE").assert_prints("EMULATED");
    outcome.assert_prints("GID[  3]:\t\t::ffff:127.0.0.1, RoCE v2");
}

/// With `-c` the client fills each page of its buffer, and the server checks what it received.
fn pingpong(server: &Setup, client: &Setup, program: &str) {
    // Polling ends wait for the scheduler at each message when the machine is busy.
    let count = if program.contains("-e") { 600 } else { 40 };
    let pair = server.pair_with(client, &format!("{program} -g 3 -c -n {count}"));
    pair.assert_served().server.assert_prints(&format!("{count} iters")).assert_omits("invalid data");
}

fn pingpongs(nic: &Nic) {
    let setup = Setup::emulated(nic.model);
    for transport in nic.transports {
        let size = if *transport == "ud" { "" } else { "-s 20000" };
        for events in ["", "-e"] {
            pingpong(&setup, &setup, &format!("ibv_{transport}_pingpong {size} {events}"));
        }
    }
    pingpong(&setup, &setup, "ibv_rc_pingpong -s 20000 -N");
}

fn older_kernels(nic: &Nic) {
    for kernel in ["5.10", "6.1"] {
        let setup = Setup::emulated(nic.model).flag("--kernel", kernel);
        setup.run("ibv_devinfo -v").assert_served().assert_prints("PORT_ACTIVE");
        pingpong(&setup, &setup, "ibv_rc_pingpong -s 20000 -N");
        pingpong(&setup, &setup, "ibv_srq_pingpong -e");
        // hns_roce got UD for programs in Linux 5.11.
        if nic.transports.contains(&"ud") && (nic.model, kernel) != ("hip09", "5.10") {
            pingpong(&setup, &setup, "ibv_ud_pingpong");
        }
    }
}

fn talks_to_stock(nic: &Nic) {
    let ours = Setup::emulated(nic.model);
    let stock = ours.clone().provider(Provider::Stock).rdma_core(RdmaCore::oracle());
    pingpong(&ours, &stock, "ibv_rc_pingpong -s 20000");
    pingpong(&stock, &ours, "ibv_rc_pingpong -s 20000");
}

fn no_grh(nic: &Nic) {
    let server = Setup::emulated(nic.model).pair("ibv_srq_pingpong").server;
    server.assert_prints("Failed to modify QP[0] to RTR").assert_prints("GRH").assert_prints("-g 3");
}

/// Runs an operation's bandwidth and latency tools side by side, each with its options.
fn perftest(model: &str, operation: &str, [for_bandwidth, for_latency]: [&str; 2]) {
    let _cores = reserve_two_cores();
    thread::scope(|scope| {
        for (kind, count, options) in [("bw", 300, for_bandwidth), ("lat", 20, for_latency)] {
            let (count, row) =
                if options.contains("-a") { (5, " 8388608 ".into()) } else { (count, format!(" {count} ")) };
            let line = format!("ib_{operation}_{kind} -x 3 -F -n {count} {options}");
            scope.spawn(move || {
                let setup = Setup::emulated(model).timeout(Duration::from_secs(600));
                setup.pair_on_any_core(&setup, &line).assert_served().client.assert_prints(&row);
            });
        }
    });
}

macro_rules! nics {
    ($($model:ident: $device:literal, $transports:expr;)*) => {$(
        mod $model {
            const NIC: super::Nic = super::Nic { model: stringify!($model), device: $device, transports: &$transports };

            #[test]
            fn devinfo() {
                super::devinfo(&NIC);
            }

            #[test]
            fn pingpongs() {
                super::pingpongs(&NIC);
            }

            #[test]
            fn older_kernels() {
                super::older_kernels(&NIC);
            }

            #[test]
            fn talks_to_stock() {
                super::talks_to_stock(&NIC);
            }

            #[test]
            fn founding_no_grh_in_srq_pingpong() {
                super::no_grh(&NIC);
            }

            #[test]
            fn perftest() {
                for operation in ["send", "write", "read", "atomic"] {
                    super::perftest(NIC.model, operation, ["", ""]);
                }
            }
        }
    )*};
}

nics! {
    cx5: "mlx5_0", ["rc", "uc", "ud", "srq"];
    cx3: "mlx4_0", ["rc", "uc", "ud", "srq"];
    hip08: "hns_0", ["rc", "srq"];
    hip09: "hns_0", ["rc", "ud", "srq"];
}

/// On aarch64, hip09 takes direct WQEs by default.
#[test]
fn hip09_with_direct_wqes() {
    let setup = Setup::emulated("hip09").flags("--direct-wqe --read-ahead");
    for program in ["ibv_rc_pingpong -s 16", "ibv_rc_pingpong -N", "ibv_srq_pingpong", "ibv_ud_pingpong"] {
        pingpong(&setup, &setup, program);
    }
}

/// perftest picks `ibv_wr_*` by itself on ConnectX-5, and the older API on the other models.
///
/// It spins for up to 0.4 s a size to learn the CPU's speed, so each tool goes through all sizes with one API, and
/// its twin with the other.
#[test]
fn perftest_at_every_size_through_both_posting_apis() {
    const OLD: &str = "--use_old_post_send";
    const OLD_AT_EVERY_SIZE: &str = "--use_old_post_send -a";
    perftest("cx5", "send", ["-a", OLD_AT_EVERY_SIZE]);
    perftest("cx5", "write", [OLD_AT_EVERY_SIZE, "-a"]);
    perftest("cx5", "read", ["-a", OLD_AT_EVERY_SIZE]);
    for operation in ["send", "write", "read", "atomic"] {
        perftest("cx5", operation, [OLD, OLD]);
    }
}

/// Only four QPs get a BlueFlame register of their own. The emulator holds each copy against the ring.
#[test]
fn one_thread_posts_through_shared_blueflame_registers() {
    for api in ["", "--use_old_post_send"] {
        Setup::emulated("cx5").pair(&format!("ib_write_bw -x 3 -F -q 8 -s 64 -n 100 {api}")).assert_served();
    }
}

#[test]
fn the_plugin_works_with_every_release_of_libibverbs() {
    for rdma_core in RdmaCore::all() {
        let setup = Setup::emulated("cx5").rdma_core(rdma_core);
        setup.run("ibv_devinfo").assert_served().assert_prints("mlx5_0");
        // Between them these use the ops table, `ibv_qp_ex`, `ibv_cq_ex`, an SRQ, an address handle and events.
        for program in ["ibv_rc_pingpong -N -t", "ibv_srq_pingpong -e", "ibv_ud_pingpong"] {
            pingpong(&setup, &setup, program);
        }
        // perftest links libmlx5, which must not get the device. Debian's build is too new for release 28.
        if rdma_core != RdmaCore::Conda("28.9") {
            setup.pair("ib_write_bw -x 3 -F -n 100").assert_served();
        }
    }
}
