//! What a program may do on a stock provider without harm, and so must be able to do on ferroce.
//!
//! `ferroce-check parity NAME classic|extended [VARIANT]` runs one check, through the older posting and polling APIs
//! or the newer. It uses only libibverbs' C interface, and panics on a wrong value.

mod data_in_cqe;
mod explaining;
mod failures;
mod flushing;
mod locking;
mod srq;
mod stack;
mod standard_error;
mod system_calls;

use std::io::{Error, Result};

use ferroce_tests::fixture::Apis;

pub fn run(arguments: &[&str]) -> Result<()> {
    let (name, apis, variant) = match *arguments {
        [name, api @ ("classic" | "extended"), ref variant @ ..] if variant.len() < 2 => {
            (name, Apis::extended(api == "extended"), variant.first().copied().unwrap_or_default())
        }
        _ => return Err(Error::other("usage: ferroce-check parity NAME classic|extended [VARIANT]")),
    };
    match name {
        "bad_standard_error" => explaining::bad_standard_error(apis, variant),
        "cancellation" => explaining::cancellation(apis),
        "repeats" => explaining::repeats(apis),
        "small_stack" => explaining::small_stack(apis),

        "batch_changes_thread" => locking::batch_changes_thread(apis),
        "calls_inside_batch" => locking::calls_inside_batch(apis),
        "denied_takeover" => locking::denied_takeover(apis, variant),
        "session_changes_thread" => locking::session_changes_thread(apis),
        "set_up_earns_no_bias" => locking::set_up_earns_no_bias(apis),

        "deregistered_region" => data_in_cqe::deregistered_region(apis),
        "dma_buf" => data_in_cqe::dma_buf(apis),
        "translated_region" => data_in_cqe::translated_region(apis, variant),

        "lagging_cq" => srq::lagging_cq(apis),
        "slot_order" => srq::slot_order(apis),

        "long_session" => flushing::long_session(apis),
        "one_command_flushes" => flushing::one_command_flushes(apis),
        "post_during_move_to_error" => flushing::post_during_move_to_error(apis, variant),
        other => Err(Error::other(format!("no check is named {other:?}"))),
    }?;
    println!("{name} holds");
    Ok(())
}

fn unknown(variant: &str) -> Error {
    Error::other(format!("no variant is named {variant:?}"))
}
