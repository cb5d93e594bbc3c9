//! Faults that providers have really had, as programs that run on any NIC and panic if one is back.
//!
//! `ferroce-check regression NAME TRANSPORT…` runs one of them on `rc` or `ud` QPs, through the older posting and
//! polling APIs and then through the newer.

mod completions;
mod rings;
mod states;

use std::io::{self, Result};

use ferroce_tests::fixture::{Apis, Connection, Fixture, Options};
use ferroce_verbs::QpSpec;
use ferroce_verbs::abi::{IBV_QPT_RC, IBV_QPT_UD, ibv_qp_cap, ibv_qp_type};

/// How a check is run.
#[derive(Clone, Copy)]
struct Style {
    kind: ibv_qp_type,
    /// Through `ibv_wr_*` and `ibv_start_poll`.
    extended: bool,
}

/// Short rings of large WQEs, which end at a guard page.
fn options() -> Options {
    let cap = ibv_qp_cap {
        max_send_wr: 8,
        max_recv_wr: 8,
        max_send_sge: 14,
        max_recv_sge: 3,
        max_inline_data: 220,
    };
    Options { cap, cq_entries: 63, guard_pages: true, ..Default::default() }
}

impl Style {
    fn apis(self) -> Apis {
        Apis::extended(self.extended)
    }

    fn connect(self, options: Options) -> Result<Connection> {
        let fixture = Fixture::open(Options { apis: self.apis(), ..options })?;
        // Only with every request signaled does ConnectX return read data in the CQE by default.
        let spec = QpSpec { signal_all: true, ..fixture.spec(self.kind).with_builder() };
        fixture.connect_in(&fixture.pd, &spec)
    }
}

macro_rules! checks {
    ($name:expr; $($module:ident: $($check:ident)*;)*) => {
        match $name {
            $($(stringify!($check) => $module::$check,)*)*
            other => return Err(io::Error::other(format!("no check is named {other:?}"))),
        }
    };
}

pub fn run(name: &str, transports: &[&str]) -> Result<()> {
    let check: fn(Style) -> Result<()> = checks! {
        name;
        rings: ring_end last_slot direct_then_ordinary inline_across_the_end all_advertised_inline reused_slots
            counter_overflow empty_send short_shared_receive;
        completions: data_in_cqe destroy_while_polling failed_start_poll cleaning source_qp;
        states: atomic_takes_one_sge post_while_failing failed_start reset_frees_srq_slots;
    };
    for transport in transports {
        let kind = match *transport {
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
