//! The NIC gets the same bytes from ferroce as from rdma-core 65, and the comparison can fail.

use ferroce_tests::{Outcome, RdmaCore, Setup, artefact};

/// Runs the comparison, if rdma-core 65 is installed. Older releases have faults of their own.
fn compare(model: &str, arguments: &str) -> Option<Outcome> {
    let prefix = RdmaCore::oracle().prefix()?;
    let setup = Setup::emulated(model);
    let mut command = setup.command(artefact("ferroce-differential"));
    command.arg(model).arg("--rdma-core").arg(prefix).args(arguments.split_whitespace());
    Some(setup.start(command).wait())
}

fn agrees(model: &str) {
    let Some(outcome) = compare(model, "--requests 5000") else { return };
    outcome.assert_success().assert_prints("ring wraps after a WQE").assert_prints("receives through an SRQ");
    for api in ["post_send", "wr_*"] {
        for opcode in ["Send", "SendImmediate", "Write", "WriteImmediate", "Read", "CompareSwap", "FetchAdd"]
        {
            outcome.assert_prints(&format!("opcode {opcode} through {api}"));
        }
        for flag in ["fence", "signaled", "solicited", "inline"] {
            outcome.assert_prints(&format!("flag {flag} through {api}"));
        }
    }
}

fn catches_faults(model: &str) {
    for (fault, sign) in [
        ("wrong-owner", "ferroce "),
        ("early-owner", "was written after the device could take it"),
        ("missing-doorbell", "stock   store at"),
        ("swapped-field", "ferroce "),
    ] {
        let Some(outcome) = compare(model, &format!("--no-probes --requests 400 --fault {fault}")) else {
            return;
        };
        outcome.assert_failure().assert_prints(sign).assert_prints(" 1 others");
    }
}

macro_rules! models {
    ($($model:ident)*) => {$(
        mod $model {
            const MODEL: &str = stringify!($model);

            #[test]
            fn no_difference_is_unlisted() {
                super::agrees(MODEL);
            }

            #[test]
            fn no_byte_of_an_earlier_lap_survives() {
                super::compare(MODEL, "--no-probes --garbage --seed 2 --requests 1500").inspect(|run| _ = run.assert_success());
            }

            #[test]
            fn the_oldest_kernel_gets_the_same_too() {
                super::compare(MODEL, "--no-probes --oldest-kernel --seed 3 --requests 800").inspect(|run| _ = run.assert_success());
            }

            #[test]
            fn injected_faults_are_caught() {
                super::catches_faults(MODEL);
            }
        }
    )*};
}

models!(cx5);
