//! Faults that rdma-core's providers have had, on every model that could have them and through both APIs.
//!
//! The differential tests cover the rest: address vectors, the bit of a fence, and rings that are full of garbage.

use ferroce_tests::{Outcome, Setup};

/// A model, flags of `ferroce run`, and the transports that it then has.
type Nic = (&'static str, &'static str, &'static str);

const CX5: Nic = ("cx5", "", "rc ud");
const CX3: Nic = ("cx3", "--read-ahead", "rc ud");
const HIP08: Nic = ("hip08", "--read-ahead", "rc");
const HIP09: Nic = ("hip09", "--direct-wqe", "rc ud");

/// With the two older kernels, an SRQ has a doorbell register, no data comes inside a CQE, and inline data is short.
const HIP09_VARIANTS: &[Nic] = &[
    HIP09,
    ("hip09", "--read-ahead", "rc ud"),
    ("hip09", "--kernel 6.1", "rc ud"),
    ("hip09", "--kernel 5.10", "rc"),
];
const OTHER_VARIANTS: &[Nic] =
    &[CX5, ("cx5", "--kernel 5.10 --cache-line 128", "rc ud"), CX3, HIP08, ("hip08", "--kernel 5.10", "rc")];

fn every() -> impl Iterator<Item = &'static Nic> {
    OTHER_VARIANTS.iter().chain(HIP09_VARIANTS)
}

/// Runs a check on those of `transports` that the NIC has.
fn run((model, flags, present): &Nic, name: &str, transports: &str) -> Outcome {
    let transports: Vec<_> = transports.split(' ').filter(|transport| present.contains(transport)).collect();
    let arguments = format!("regression {name} {}", transports.join(" "));
    let outcome = Setup::emulated(model).flags(flags).check(&arguments).wait();
    outcome.assert_served().assert_omits("ferroce: emulator");
    outcome
        .assert_prints(&format!("holds on {}, through the newer", transports.last().expect("a transport")));
    outcome
}

macro_rules! checks {
    ($($name:ident: $transports:literal on $nics:expr;)*) => {$(
        #[test]
        fn $name() {
            $nics.into_iter().for_each(|nic| _ = run(nic, stringify!($name), $transports));
        }
    )*};
}

checks! {
    ring_end: "rc ud" on every();
    last_slot: "rc ud" on &[CX3, HIP08, HIP09, HIP09_VARIANTS[1]];
    direct_then_ordinary: "rc ud" on &[CX5, CX3, HIP09];
    inline_across_the_end: "rc ud" on HIP09_VARIANTS;
    all_advertised_inline: "rc ud" on every();
    reused_slots: "rc ud" on &[CX5, CX3, HIP08, HIP09];
    counter_overflow: "rc" on &[CX5, CX3, HIP08, HIP09];
    empty_send: "rc ud" on every();
    short_shared_receive: "rc ud" on every();
    data_in_cqe: "rc" on every();
    destroy_while_polling: "rc" on every();
    failed_start_poll: "rc" on every();
    cleaning: "rc" on &[CX5, OTHER_VARIANTS[1], CX3, HIP08, HIP09];
    // ConnectX-5 scatters an atomic's answer over any list, with either provider.
    atomic_takes_one_sge: "rc" on &[CX3, HIP08, HIP09];
    post_while_failing: "rc" on every();
    failed_start: "rc ud" on every();
    reset_frees_srq_slots: "rc ud" on every();
}

#[test]
fn source_qp() {
    for nic in every().filter(|(_, _, transports)| transports.contains("ud")) {
        let outcome = run(nic, "source_qp", "ud");
        let levels: Vec<_> =
            outcome.stdout.lines().filter_map(|line| line.strip_prefix("sl ")?.split(' ').next()).collect();
        // On hns the `sl` of an IPv4 packet is 2.
        let expected = if nic.0 == "hip09" { "2" } else { levels[0] };
        assert_eq!(levels, [expected; 4], "{nic:?}");
    }
}
