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

/// No difference is unlisted, and the run has covered all of `covered`.
#[track_caller]
fn agrees(model: &str, arguments: &str, covered: &[impl AsRef<str>]) {
    if let Some(outcome) = compare(model, arguments) {
        outcome.assert_success();
        covered.iter().for_each(|what| _ = outcome.assert_prints(what.as_ref()));
    }
}

/// What a full run must include on every model, and on those that a row names.
const COVERED: &[(&str, &str)] = &[
    (
        "",
        "new rings, ring wraps after a WQE, receives through an SRQ, CQ cleanings, completion events, asynchronous events",
    ),
    ("", "opcode SendInvalidate through post_send, opcode SendInvalidate through wr_*"),
    (
        "",
        "command rereg_mr, command modify_cq, command modify_srq, thread domains, parent domains with an allocator",
    ),
    ("cx5 cx3 hip09", "transport UD through wr_*, address vectors"),
    ("cx5 cx3 hip09", "transport XRC through post_send, transport XRC through wr_*, command open_qp"),
    (
        "cx5 cx3",
        "transport UC through wr_*, doorbells that carry the WQE, command resize_cq, CQs with timestamps",
    ),
    (
        "cx5 cx3",
        "opcode Bind through post_send, opcode Bind through wr_*, opcode LocalInvalidate through wr_*",
    ),
    ("cx5 cx3", "command attach_mcast, datagrams to a group, SRQ links"),
    ("cx5", "ring wraps inside a WQE, command advise_mr, command reg_dm_mr, command reg_dmabuf_mr"),
    ("cx5", "imported contexts, command query_mr, command query_dm"),
    ("hip08 hip09", "WQEs with extended SGEs"),
];

fn coverage(model: &str) -> Vec<String> {
    let rows = COVERED.iter().filter(|(models, _)| models.is_empty() || models.contains(model));
    let mut covered: Vec<_> = rows.flat_map(|(_, items)| items.split(", ")).map(String::from).collect();
    for api in ["post_send", "wr_*"] {
        for opcode in ["Send", "SendImmediate", "Write", "WriteImmediate", "Read", "CompareSwap", "FetchAdd"]
        {
            covered.push(format!("opcode {opcode} through {api}"));
        }
        for flag in ["fence", "signaled", "solicited", "inline"] {
            covered.push(format!("flag {flag} through {api}"));
        }
    }
    covered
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
                super::agrees(MODEL, "--requests 4000", &super::coverage(MODEL));
            }

            #[test]
            fn no_byte_of_an_earlier_lap_survives() {
                super::agrees(MODEL, "--no-probes --garbage --seed 2 --requests 1500", &["ring wraps"]);
            }

            #[test]
            fn older_kernels_get_the_same_too() {
                // How ferroce fills a ring does not depend on the kernel.
                for (kernel, seed) in [("5.10", 3), ("6.1", 4)] {
                    let arguments = format!("--kernel {kernel} --no-watch --seed {seed} --requests 1000");
                    super::agrees(MODEL, &arguments, &["ring wraps"]);
                }
            }

            #[test]
            fn counters_of_16_bits_wrap_alike() {
                super::agrees(MODEL, "--wrap --no-probes --requests 0", &["2 wraps of 16-bit counters"]);
            }

            #[test]
            fn injected_faults_are_caught() {
                super::catches_faults(MODEL);
            }
        }
    )*};
}

models!(cx5 cx3 hip08 hip09);

#[test]
fn a_direct_wqe_is_stocks_wqe_with_stocks_doorbell() {
    agrees("hip09", "--no-probes --direct-wqe --garbage --seed 5 --requests 1500", &["direct WQEs"]);
}

#[test]
fn infiniband_addresses_are_the_same_too() {
    for model in ["cx5", "cx3"] {
        agrees(model, "--infiniband --probe address-vectors --requests 1", &["address vectors"]);
    }
}

#[test]
fn an_address_handle_takes_its_priority_from_linux_and_from_openeuler() {
    for kernel in ["dscp", "openeuler-dscp"] {
        let arguments = format!("--hns-kernel {kernel} --no-watch --probe address-vectors --requests 0");
        agrees("hip09", &arguments, &["address vectors", "answers of another hns kernel"]);
    }
}

#[test]
fn openeulers_kernel_gets_the_plain_modify_qp() {
    let arguments = "--kernel 5.10 --hns-kernel openeuler-plain-modify --no-watch --no-probes --requests 300";
    agrees("hip08", arguments, &["withheld commands", "command modify_qp"]);
}

#[test]
fn data_inside_a_receive_wqe_arrives_although_the_kernel_did_not_announce_it() {
    let arguments =
        "--hns-kernel unannounced-inline --no-watch --probe message-in-receive-wqe --requests 300";
    agrees("hip09", arguments, &["answers of another hns kernel"]);
}
