//! Verbs and rdma_cm scenarios that run alike on Linux and on the emulator.
//!
//! `ferroce-check scenario NAME` prints what it observes, a line for each fact, and judges nothing. The tests
//! compare that with `tests/transcripts/NAME.txt`.

/// Prints one observation.
macro_rules! note {
    ($label:expr, $($fact:tt)+) => {
        println!("{}: {}", $label, format_args!($($fact)+))
    };
}

mod addressing;
mod changes;
mod connections;
mod datagrams;
mod endpoint;
mod founding;
mod librdmacm;
pub mod mistakes;
mod network;
mod rings;
mod verbs;
mod words;

use std::io;

pub use connections::dying_client;

pub fn run(name: &str) -> io::Result<()> {
    match name {
        "address_change" => changes::address_change(),
        "address_handles" => verbs::address_handles(),
        "address_vectors" => verbs::address_vectors(),
        "bind" => addressing::bind(),
        "bindv6only" | "ipv6_listener" => founding::ipv6_listener(),
        "bonding" | "bonding_with_mac" => founding::bonding(),
        "channels" => connections::channels(),
        "connect" => connections::connect(),
        "datagrams" => datagrams::unicast(),
        "device_removal" => changes::device_removal(),
        "failed_requests" => verbs::failed_requests(),
        "infiniband" | "infiniband_with_grh" => addressing::infiniband(),
        "length_sums" => rings::length_sums(),
        "link_flap" => changes::link_flap(),
        "mtu_change" => changes::mtu_change(),
        "multicast" => datagrams::multicast(),
        "newer_verbs" => founding::newer_verbs(),
        "no_grh" => founding::no_grh(),
        "objects" => verbs::objects(),
        "peer_death" => connections::peer_death(),
        "reject" => connections::reject(),
        "resolve" => addressing::resolve(),
        "sgid_after_bind" => founding::sgid_after_bind(),
        "smallest_rings" => rings::smallest_rings(),
        other => Err(io::Error::other(format!("no scenario is named {other:?}"))),
    }
}
