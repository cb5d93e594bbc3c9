//! Where hns needs more of its provider than ConnectX does: its NIC does not flush, and must be told of polled CQEs.

use std::io::Result;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;

use super::failures::{Failing, Failure};
use super::system_calls::{self, Counter};
use super::unknown;
use crate::emulator;

/// How long the move to ERR is held up for a post to get in. A provider that locks the queues lets none in.
const CHANCE: Duration = Duration::from_millis(20);

/// A post waits while another thread moves its QP to ERR, and is then flushed.
///
/// During that command the kernel reads the producer indexes and writes them to the NIC. A doorbell in between would be
/// overwritten with a stale index. So the mover is held inside the command, and a post must not get past it.
pub fn post_during_move_to_error(apis: Apis, queue: &str) -> Result<()> {
    let connection = Fixture::open(Options { apis, ..Default::default() })?.connect()?;
    let qp = &connection.requester;
    let post = match queue {
        "send" => |connection: &Connection| connection.post_writes(&connection.requester, [7]),
        "receive" => |connection: &Connection| connection.receive(&connection.requester, 7, &[]),
        _ => return Err(unknown(queue)),
    };
    let flags = Arc::new([(); 3].map(|()| AtomicBool::new(false)));
    let (theirs, [answered, posted, got_past]) = (flags.clone(), &*flags);
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            system_calls::watch(move |call| {
                let ([answered, posted, got_past], start) = (&*theirs, Instant::now());
                if call.ends_command() && !answered.swap(true, SeqCst) {
                    while !posted.load(SeqCst) && start.elapsed() < CHANCE {
                        thread::yield_now();
                    }
                    got_past.store(posted.load(SeqCst), SeqCst);
                }
            });
            emulator::mark_calls(true);
            qp.set_state(IBV_QPS_ERR)
        });
        while !answered.load(SeqCst) {
            assert!(!mover.is_finished() || answered.load(SeqCst), "no command was seen");
            thread::yield_now();
        }
        post(&connection)?;
        posted.store(true, SeqCst);
        mover.join().expect("the other thread")
    })?;
    assert!(!got_past.load(SeqCst), "a request was posted during the command");
    let flushed = connection.take(&connection.send_cq, 1)[0];
    assert_eq!((flushed.wr_id, flushed.status), (7, IBV_WC_WR_FLUSH_ERR));
    Ok(())
}

/// Polling a QP's first error has the kernel flush it. That takes one command, as on stock, and explaining adds none.
pub fn one_command_flushes(apis: Apis) -> Result<()> {
    const QPS: usize = 100;
    let (failing, counter) = (Failing::unflushed(apis, Failure::WrongLkey, QPS)?, Counter::install());
    let all_poll = |qps: &[_], status| qps.iter().all(|qp| failing.polls(qp, status));
    assert!(all_poll(&failing.qps[..1], IBV_WC_LOC_PROT_ERR));
    let calls = counter.during(|| assert!(all_poll(&failing.qps[1..], IBV_WC_LOC_PROT_ERR)));
    assert!(calls.contains(&(Counter::COMMAND, QPS as u32 - 1)), "as (number, count): {calls:?}");
    assert!(all_poll(&failing.qps, IBV_WC_WR_FLUSH_ERR));
    Ok(())
}

/// A program that posts again for each completion can stay in one session for many laps of its CQ.
pub fn long_session(apis: Apis) -> Result<()> {
    const IN_FLIGHT: u64 = 32;
    let connection = Fixture::open(Options { apis, cq_entries: 63, ..Default::default() })?.connect()?;
    let (qp, cq, start) = (&connection.requester, &connection.send_cq, Instant::now());
    connection.post_writes(qp, 0..IN_FLIGHT)?;
    let mut session =
        std::iter::repeat_with(|| cq.start_poll()).find_map(|found| found.transpose()).expect("no end")?;
    for id in 0..1000 {
        assert_eq!((session.wr_id(), session.status()), (id, IBV_WC_SUCCESS));
        connection.post_writes(qp, [id + IN_FLIGHT])?;
        while !session.advance()? {
            let event = connection.context.async_event(Duration::ZERO)?.map(|event| event.event_type);
            assert!(event.is_none(), "after {id} completions the CQ overran: event {event:?}");
            assert!(start.elapsed() < ferroce_verbs::PATIENCE, "no completion after {id}");
        }
    }
    Ok(())
}
