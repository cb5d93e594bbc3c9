//! Faults that providers have really had, as programs that run on any NIC and panic if one is back.
//!
//! `ferroce-regressions NAME TRANSPORT…` runs one of them on `rc` or `ud` QPs, through the older posting and
//! polling APIs and then through the newer.

mod completions;
mod link;
mod rings;
mod states;

use std::env;
use std::io::{self, Result};

use ferroce_verbs::abi::{IBV_QPT_RC, IBV_QPT_UD};
use link::Style;

macro_rules! checks {
    ($name:expr; $($module:ident: $($check:ident)*;)*) => {
        match $name {
            $($(stringify!($check) => $module::$check,)*)*
            other => return Err(io::Error::other(format!("no check is named {other:?}"))),
        }
    };
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [name, transports @ ..] = &arguments[..] else {
        return Err(io::Error::other("usage: ferroce-regressions NAME rc|ud…"));
    };
    let check: fn(Style) -> Result<()> = checks! {
        name.as_str();
        rings: ring_end last_slot direct_then_ordinary inline_across_the_end all_advertised_inline reused_slots
            counter_overflow empty_send short_shared_receive;
        completions: data_in_cqe destroy_while_polling failed_start_poll cleaning source_qp;
        states: atomic_takes_one_sge post_while_failing failed_start reset_frees_srq_slots;
    };
    for transport in transports {
        let kind = match transport.as_str() {
            "rc" => IBV_QPT_RC,
            "ud" => IBV_QPT_UD,
            other => return Err(io::Error::other(format!("{other:?} is neither rc nor ud"))),
        };
        for extended in [false, true] {
            check(Style { kind, extended })?;
            println!(
                "{name} holds on {transport}, through the {} APIs",
                if extended { "newer" } else { "older" }
            );
        }
    }
    Ok(())
}
