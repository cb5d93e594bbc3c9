//! Sanitizers and valgrind pass a correct program, and still catch a wrong one.

use ferroce_tests::Provider;

use crate::{Program, cx5};

fn check(flags: &[&str], launcher: &str, mistake: &str, complaint: &str) {
    let program = Program::build("checked", flags);
    for provider in [Provider::Ferroce, Provider::Stock] {
        let outcome = program.run_under(&cx5().provider(provider), launcher, &[]);
        outcome.assert_served().assert_prints("300 records came back").assert_omits("==");
    }
    program.run_under(&cx5(), launcher, &[mistake]).assert_failure().assert_prints(complaint);
}

/// GCC 12's runtimes cannot start if the kernel randomises as many bits of addresses as newer ones do.
const WITHOUT_RANDOMISATION: &str = "setarch -R";

#[test]
fn address_sanitizer() {
    for launcher in
        [WITHOUT_RANDOMISATION, &format!("{WITHOUT_RANDOMISATION} env ASAN_OPTIONS=detect_leaks=1")]
    {
        check(&["-fsanitize=address"], launcher, "use-after-free", "heap-use-after-free");
    }
}

#[test]
fn thread_sanitizer() {
    check(&["-fsanitize=thread"], WITHOUT_RANDOMISATION, "race", "racy_count");
}

#[test]
fn valgrind() {
    // libibverbs' own list of devices is "possibly lost" on any machine.
    let launcher = "valgrind -q --error-exitcode=1 --leak-check=full --errors-for-leak-kinds=definite,indirect \
        --show-leak-kinds=definite,indirect";
    check(&[], launcher, "use-after-free", "Invalid read of size 1");
}
