//! Programs that look at sysfs find a card.

use ferroce_tests::Setup;

use crate::{Program, cx5, script};

#[test]
fn the_c_library_s_functions_find_the_pci_function_and_live_counters() {
    for flags in [&["-O0"][..], &["-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]] {
        let outcome = Program::build("sysfs", flags).run(&cx5().flags("--devices 2"), &[]);
        let expected = "mlx5_0 is fe00:00:01.0, 15b3:1017
mlx5_1 is fe00:00:02.0, 15b3:1017
2 ports, the last at /sys/class/infiniband/mlx5_1/ports/1/state
in /sys/devices/pcife00:00/fe00:00:01.0/infiniband/mlx5_0/ports/1/counters
port_xmit_data 1000
port_rcv_data 1000
port_rcv_packets 4
rx_write_requests 1
";
        assert_eq!(outcome.assert_served().stdout, expected);
    }
}

#[test]
fn a_shell_s_commands_inherit_an_emulated_directory_and_it_leaves_nothing_behind() {
    let text = "cd /sys/class/infiniband/mlx5_0/ports/1; cat state; /bin/pwd; ls ..; realpath ../../device
        cd /sys/class; readlink infiniband/mlx5_0; cd /tmp; /bin/pwd; find . -name '*cwd*'";
    let function = "devices/pcife00:00/fe00:00:01.0";
    let device = format!("{function}/infiniband/mlx5_0");
    let expected = format!("4: ACTIVE\n/sys/{device}/ports/1\n1\n/sys/{function}\n../../{device}\n/tmp\n");
    assert_eq!(script(&cx5().private_tmp(), text).assert_success().stdout, expected);
}

#[test]
fn ibstat_and_ibstatus_show_each_model() {
    for (model, device, counter) in
        [("cx5", "mlx5_0", "out_of_buffer"), ("cx3", "mlx4_0", "sq_num_rnr"), ("hip09", "hns_0", "tx_pkt")]
    {
        let setup = Setup::emulated(model);
        setup
            .run("ibstat")
            .assert_success()
            .assert_prints(&format!("CA '{device}'"))
            .assert_prints("State: Active");
        setup
            .run("ibstatus")
            .assert_success()
            .assert_prints(&format!("'{device}' port 1"))
            .assert_prints("4: ACTIVE");
        let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{counter}");
        assert_eq!(setup.run(&format!("cat {path}")).assert_success().stdout, "0\n");
    }
    cx5().flags("--infiniband").run("ibstat").assert_success().assert_prints("Base lid: 1");
}
