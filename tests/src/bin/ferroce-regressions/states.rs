//! Refusals, failures and resets.

use std::io::Result;
use std::sync::Barrier;
use std::thread;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::link::*;

fn errno(result: Result<()>) -> Option<i32> {
    result.err().and_then(|error| error.raw_os_error())
}

/// An atomic with other than one SGE is refused, and leaves the queue as it was.
pub fn atomic_takes_one_sge(style: Style) -> Result<()> {
    let link = Link::new(style)?;
    let target = link.mr.remote(SOURCE);
    for op in [Op::FetchAdd(target, 0), Op::CompareSwap { target, compare: 0, swap: 0 }] {
        for (length, count) in [(0, 0), (8, 2), (16, 2), (24, 3)] {
            assert_eq!(errno(link.post(op, link.pieces(TARGET, length, count), 0)), Some(libc::EINVAL));
            link.assert_idle();
            link.moves(8, 0, count, || {
                link.post(op, link.pieces(TARGET, 8, 1), 0)?;
                link.completions(1).map(drop)
            })?;
        }
    }
    Ok(())
}

/// A request that is posted while another thread moves the QP to error is completed or flushed.
pub fn post_while_failing(style: Style) -> Result<()> {
    const POSTS: u64 = 30;
    let cap = ibv_qp_cap { max_send_wr: 64, max_recv_wr: 64, ..Shape::default().cap };
    let link = Link::shaped(style, Shape { cap, cq_entries: 128, ..Default::default() })?;
    for round in 0..2 * POSTS {
        let ((qp, _peer), meeting) = (link.pd.connected_pair(&link.spec, &link.path)?, Barrier::new(2));
        thread::scope(|scope| {
            let failer = scope.spawn(|| {
                meeting.wait();
                qp.set_state(IBV_QPS_ERR)
            });
            for id in 0..POSTS {
                if id == round % POSTS {
                    meeting.wait();
                }
                link.post_on(&qp, &[link.write(id)])?;
                link.receive(&qp, POSTS + id, &[link.mr.sge(TARGET, 8)])?;
            }
            failer.join().expect("the other thread")
        })?;
        let mut all = link.wait(2 * POSTS as usize)?;
        all.sort_by_key(|wc| wc.wr_id);
        assert!(all.iter().map(|wc| wc.wr_id).eq(0..2 * POSTS), "round {round}");
        let mut failed = all.iter().skip_while(|wc| wc.wr_id < POSTS && wc.status == IBV_WC_SUCCESS);
        assert!(failed.all(|wc| wc.status == IBV_WC_WR_FLUSH_ERR), "round {round}");
        link.assert_idle();
    }
    Ok(())
}

/// A post to a QP that is not ready leaves its lock and its counters as they were, also for another thread.
pub fn failed_start(style: Style) -> Result<()> {
    let link = Link::new(style)?;
    let request = [Work { id: 1, op: Op::Send, pieces: link.pieces(SOURCE, 8, 1), flags: 0 }];
    for salt in 0..3 {
        link.send(Op::Send, 8, 1, 0, salt)?;
        [&link.from, &link.to].iter().try_for_each(|qp| qp.set_state(IBV_QPS_RESET))?;
        for (attributes, mask) in link.path.transitions(style.kind, link.to.number()) {
            assert!(link.post_on(&link.from, &request).is_err());
            // Dropping a batch aborts it.
            drop(link.from.extended()?.start());
            link.from.modify(&attributes, mask)?;
        }
        link.to.connect(&link.path, link.from.number())?;
        thread::scope(|scope| {
            scope.spawn(|| link.send(Op::Send, 8, 1, 0, salt)).join().expect("the other thread")
        })?;
        link.assert_idle();
    }
    Ok(())
}

/// Resetting a QP gives the SRQ back the slots of its completions that were never polled.
pub fn reset_frees_srq_slots(style: Style) -> Result<()> {
    let link = Link::shaped(style, Shape { shared: Some(7), ..Default::default() })?;
    for _ in 0..20 {
        for _ in 0..7 {
            link.receive(&link.to, 2, &[link.mr.sge(TARGET, 100)])?;
            link.post(Op::Send, link.pieces(SOURCE, 8, 1), 0)?;
        }
        [&link.from, &link.to].iter().try_for_each(|qp| qp.set_state(IBV_QPS_RESET))?;
        link.assert_idle();
        link.from.connect(&link.path, link.to.number())?;
        link.to.connect(&link.path, link.from.number())?;
    }
    link.send(Op::Send, 8, 1, 0, 0).map(drop)
}
