//! Refusals, failures and resets.

use std::io::Result;
use std::sync::Barrier;
use std::thread;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::*;

fn errno(result: Result<()>) -> Option<i32> {
    result.err().and_then(|error| error.raw_os_error())
}

/// An atomic with other than one SGE is refused, and leaves the queue as it was.
pub(super) fn atomic_takes_one_sge(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    let target = connection.source.remote(0);
    for op in [Op::FetchAdd(target, 0), Op::CompareSwap { target, compare: 0, swap: 0 }] {
        for (length, count) in [(0, 0), (8, 2), (16, 2), (24, 3)] {
            assert_eq!(
                errno(connection.post_one(op, &connection.target.sges(0, length, count), 0)),
                Some(libc::EINVAL)
            );
            connection.assert_idle();
            connection.assert_moves(8, 0, || {
                connection.post_one(op, &connection.target.sges(0, 8, 1), 0)?;
                connection.successes(1).map(drop)
            })?;
        }
    }
    Ok(())
}

/// A request that is posted while another thread moves the QP to error is completed or flushed.
pub(super) fn post_while_failing(style: Style) -> Result<()> {
    const POSTS: u64 = 30;
    let cap = ibv_qp_cap { max_send_wr: 64, max_recv_wr: 64, ..options().cap };
    let connection = style.connect(Options { cap, cq_entries: 128, ..options() })?;
    for round in 0..2 * POSTS {
        let ((qp, _peer), meeting) = (connection.pair(style.kind), Barrier::new(2));
        thread::scope(|scope| {
            let failer = scope.spawn(|| {
                meeting.wait();
                qp.set_state(IBV_QPS_ERR)
            });
            for id in 0..POSTS {
                if id == round % POSTS {
                    meeting.wait();
                }
                connection.post_writes(&qp, [id])?;
                connection.receive(&qp, POSTS + id, &[connection.target.sge(0, 8)])?;
            }
            failer.join().expect("the other thread")
        })?;
        let mut all = connection.wait(2 * POSTS as usize)?;
        all.sort_by_key(|wc| wc.wr_id);
        assert!(all.iter().map(|wc| wc.wr_id).eq(0..2 * POSTS), "round {round}");
        let mut failed = all.iter().skip_while(|wc| wc.wr_id < POSTS && wc.status == IBV_WC_SUCCESS);
        assert!(failed.all(|wc| wc.status == IBV_WC_WR_FLUSH_ERR), "round {round}");
        connection.assert_idle();
    }
    Ok(())
}

/// A post to a QP that is not ready leaves its lock and its counters as they were, also for another thread.
pub(super) fn failed_start(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    let pieces = [connection.source.sge(0, 8)];
    for _ in 0..3 {
        connection.assert_sends(Op::Send, 8, 1, 0)?;
        [&connection.requester, &connection.responder]
            .iter()
            .try_for_each(|qp| qp.set_state(IBV_QPS_RESET))?;
        for (attributes, mask) in connection.path.transitions(style.kind, connection.responder.number()) {
            assert!(connection.post_one(Op::Send, &pieces, 0).is_err());
            // Dropping a batch aborts it.
            drop(connection.requester.extended()?.start());
            connection.requester.modify(&attributes, mask)?;
        }
        connection.responder.connect(&connection.path, connection.requester.number())?;
        thread::scope(|scope| {
            scope.spawn(|| connection.assert_sends(Op::Send, 8, 1, 0)).join().expect("the other thread")
        })?;
        connection.assert_idle();
    }
    Ok(())
}

/// Resetting a QP gives the SRQ back the slots of its completions that were never polled.
pub(super) fn reset_frees_srq_slots(style: Style) -> Result<()> {
    let connection = style.connect(Options { srq: Some(7), ..options() })?;
    for _ in 0..20 {
        for _ in 0..7 {
            connection.receive(&connection.responder, 2, &[connection.target.sge(0, 100)])?;
            connection.post_one(Op::Send, &connection.source.sges(0, 8, 1), 0)?;
        }
        [&connection.requester, &connection.responder]
            .iter()
            .try_for_each(|qp| qp.set_state(IBV_QPS_RESET))?;
        connection.assert_idle();
        connection.requester.connect(&connection.path, connection.responder.number())?;
        connection.responder.connect(&connection.path, connection.requester.number())?;
    }
    connection.assert_sends(Op::Send, 8, 1, 0).map(drop)
}
