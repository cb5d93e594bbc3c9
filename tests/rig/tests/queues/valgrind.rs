//! Other tests of this program, under valgrind: no invalid access, no use of undefined bytes, no leak.

use std::process::Command;

/// One model is enough, since all back ends share the C boundary. `FERROCE_VALGRIND_TESTS` picks other tests.
const CHOSEN: &str = "bad_input::cx5:: bad_cqes::cx5:: cleaning::cx5:: addresses::cx5:: transfers::cx5::windows \
                      transfers::cx3::datagrams transfers::hip09::shared rings::cx3::a_resize";

#[test]
fn the_c_boundary_is_clean() {
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
    // The emulator's thread runs until the process ends, so its stack is only "possibly" lost.
    command.args(["--errors-for-leak-kinds=definite,indirect", "--show-leak-kinds=definite,indirect"]);
    command.arg(concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/tests/queues/valgrind.supp"));
    command.arg(std::env::current_exe().unwrap()).arg("--test-threads=1");
    let chosen = std::env::var("FERROCE_VALGRIND_TESTS").unwrap_or(CHOSEN.into());
    command.args(chosen.split_whitespace()).args(["--skip", "valgrind"]).env("FERROCE_LOG", "off");
    let output = command.output().expect("valgrind");
    let [tests, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && tests.contains("... ok"), "{tests}{errors}");
}
