//! The emulator under a container's restrictions: Yama, no capabilities, and a seccomp filter.

use std::fs;

use ferroce_tests::{CROSS_PROCESS_CALLS, Filter, NOBODY, Setup};
use libc::*;

use crate::network;

/// What container runtimes commonly deny to a process without capabilities, and an emulator might want.
#[rustfmt::skip]
const USUALLY_DENIED: [c_long; 24] = [
    SYS_bpf, SYS_chroot, SYS_clone3, SYS_fanotify_init, SYS_fsmount, SYS_fsopen, SYS_get_mempolicy, SYS_io_uring_setup,
    SYS_kcmp, SYS_keyctl, SYS_mbind, SYS_mount, SYS_move_pages, SYS_open_by_handle_at, SYS_open_tree,
    SYS_perf_event_open, SYS_personality, SYS_pidfd_getfd, SYS_pivot_root, SYS_process_madvise, SYS_set_mempolicy,
    SYS_setns, SYS_unshare, SYS_userfaultfd,
];

/// Each end has a `ferroce run` of its own, so neither descends from the other, which is what Yama asks for.
fn moves_data(user: u32, denied: &[c_long]) {
    const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";
    let _machine = network("plain");
    fs::write(YAMA, "1").unwrap();
    let setup = Setup::emulated("cx5").confined(user, Filter::denying(denied));
    let status = setup.run(&format!("cat /proc/self/status {YAMA}"));
    for fact in [&format!("Uid:\t{user}\t"), "CapPrm:\t0000000000000000", "Seccomp:\t2"] {
        status.assert_success().assert_prints(fact);
    }
    assert!(status.stdout.ends_with("\n1\n"), "{status}");

    // It sends, reads and writes, and checks the bytes.
    let pair = setup.cm_pair("rping -s -a :: -C 3 -V", &setup, "rping -c -a 127.0.0.1 -C 3 -V -v");
    pair.assert_served().client.assert_prints("mlx5_0").assert_prints("rdma-ping-2");
    // Its ends spin on memory, so a write has to land without its target's help.
    setup.pair("ib_write_lat -x 3 -F -n 10").assert_served().client.assert_prints("mlx5_0");
}

#[test]
fn as_root_under_the_usual_filter() {
    moves_data(0, &USUALLY_DENIED);
}

#[test]
fn as_a_user_who_may_not_touch_other_processes() {
    moves_data(NOBODY, &[&USUALLY_DENIED[..], &CROSS_PROCESS_CALLS].concat());
}
