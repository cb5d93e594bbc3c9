//! A queue's lock excludes as a stock provider's spinlock does, and its bias costs a program nothing.

use std::io::Result;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use ferroce_tests::Filter;
use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::system_calls::Counter;
use super::unknown;
use crate::emulator;

/// So many calls in a row give a thread the bias of a new queue.
const BIASING_CALLS: usize = 5000;
/// How long a lock is held for another thread to break in. A slow machine can only make a check miss a fault.
const CHANCE: Duration = Duration::from_millis(10);

/// A batch or a session on its way to another thread, as when a fiber migrates.
struct Migrating<T>(T);

// SAFETY: verbs ties neither to a thread.
unsafe impl<T> Send for Migrating<T> {}

/// Two QPs that have `ibv_wr_*`, whichever API the fixture posts through.
fn connect(apis: Apis) -> Result<Connection> {
    let fixture = Fixture::open(Options { apis, ..Default::default() })?;
    fixture.connect_in(&fixture.pd, &fixture.spec(IBV_QPT_RC).with_builder())
}

/// Uses the requester's send queue, the responder's receive queue and the CQ, `times` in a row.
fn use_queues(connection: &Connection, times: usize) -> Result<()> {
    let (from, to) = ([connection.source.sge(0, 8)], [connection.target.sge(0, 8)]);
    (0..times).try_for_each(|_| connection.send(Op::Send, &from, &to).map(drop))
}

/// Runs `intrude` while another thread holds `held`, and then ends it with `end`. The intruder must wait for that.
fn assert_excludes<T, R: Send>(
    held: T,
    end: impl FnOnce(T) + Send,
    on_third_thread: bool,
    intrude: impl FnOnce() -> R + Send,
) -> R {
    let (held, meeting, ending) = (Migrating(held), Barrier::new(2), AtomicBool::new(false));
    let intrude = || {
        meeting.wait();
        (intrude(), ending.load(SeqCst))
    };
    let (result, waited) = thread::scope(|scope| {
        scope.spawn(|| {
            let whole = held;
            meeting.wait();
            thread::sleep(CHANCE);
            ending.store(true, SeqCst);
            end(whole.0);
        });
        if on_third_thread { scope.spawn(intrude).join().expect("the third thread") } else { intrude() }
    });
    assert!(waited, "a call entered a queue that another thread held");
    result
}

/// Whether the first thread has the bias, and whether a third thread intrudes in its place.
const SITUATIONS: [(usize, bool); 4] = [(0, false), (0, true), (BIASING_CALLS, false), (BIASING_CALLS, true)];

/// A batch begins on one thread and ends on another. A post meanwhile waits, and neither request is lost.
pub fn batch_changes_thread(apis: Apis) -> Result<()> {
    for (calls, on_third_thread) in SITUATIONS {
        let connection = connect(apis)?;
        use_queues(&connection, calls)?;
        let (bytes, [source]) = connection.load(64);
        let mut batch = connection.requester.extended()?.start();
        batch.request(1, IBV_SEND_SIGNALED, Op::Write(connection.target.remote(1024)));
        let end = |mut batch: Batch| {
            batch.sge(source);
            batch.complete().expect("the batch");
        };
        assert_excludes(batch, end, on_third_thread, || connection.post_writes(&connection.requester, [2]))?;
        assert_eq!(connection.take_ids(&connection.send_cq, 2), [1, 2]);
        assert_eq!(connection.target.read(1024, 64), bytes);
        use_queues(&connection, 10)?;
    }
    Ok(())
}

/// A polling session begins on one thread and ends on another. A poll meanwhile waits, and gets what is left.
pub fn session_changes_thread(apis: Apis) -> Result<()> {
    for (calls, on_third_thread) in SITUATIONS {
        let connection = connect(apis)?;
        use_queues(&connection, calls)?;
        connection.post_writes(&connection.requester, [1, 2, 3])?;
        let cq = &connection.send_cq;
        let session = std::iter::repeat_with(|| cq.start_poll()).find_map(|found| found.transpose());
        let end = |mut session: Poll| {
            assert_eq!(session.wr_id(), 1);
            while !session.advance().expect("the next poll") {}
            assert_eq!(session.wr_id(), 2);
        };
        let rest =
            assert_excludes(session.expect("no end")?, end, on_third_thread, || connection.take_ids(cq, 1));
        assert_eq!(rest, [3]);
        use_queues(&connection, 10)?;
    }
    Ok(())
}

/// Inside an open batch, a thread can make each call that it can make there on a stock provider.
pub fn calls_inside_batch(apis: Apis) -> Result<()> {
    for (calls, on_new_thread) in SITUATIONS {
        let connection = connect(apis)?;
        use_queues(&connection, calls)?;
        let inside = || {
            let (qp, (bytes, [source])) = (&connection.requester, connection.load(64));
            connection.post_writes(qp, [1])?;
            let mut batch = qp.extended()?.start();
            batch.request(2, IBV_SEND_SIGNALED, Op::Write(connection.target.remote(1024))).sge(source);
            println!("inside a batch");
            qp.set_state(IBV_QPS_RTS)?;
            let timer = ibv_qp_attr { qp_state: IBV_QPS_RTS, min_rnr_timer: 2, ..Default::default() };
            qp.modify(&timer, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER)?;
            assert_eq!(qp.query(IBV_QP_MIN_RNR_TIMER)?.0.min_rnr_timer, 2);
            connection.receive(qp, 9, &[])?;
            connection.send_cq.arm(false)?;
            assert_eq!(connection.take_ids(&connection.send_cq, 1), [1]);
            connection.loopback().handle.destroy()?;
            batch.request(3, IBV_SEND_SIGNALED, Op::Write(connection.target.remote(2048))).sge(source);
            batch.complete()?;
            assert_eq!(connection.take_ids(&connection.send_cq, 2), [2, 3]);
            assert_eq!([1024, 2048].map(|offset| connection.target.read(offset, 64)), [bytes.clone(), bytes]);
            Result::Ok(())
        };
        if on_new_thread {
            thread::scope(|scope| scope.spawn(inside).join().expect("the thread"))
        } else {
            inside()
        }?;
    }
    Ok(())
}

/// A thread makes 5,000 QPs and posts up to 512 receives to each. A worker takes them over with few `membarrier`s.
///
/// It runs on the null NIC.
pub fn set_up_earns_no_bias(apis: Apis) -> Result<()> {
    const QPS: usize = 5000;
    const HANDFUL: u32 = 5;
    let cap = ibv_qp_cap { max_send_wr: 1, max_recv_wr: 513, ..Options::default().cap };
    let fixture = Fixture::open(Options { apis, cap, cq_entries: QPS as u32, ..Default::default() })?;
    let (qps, pieces) = (Vec::from_iter((0..QPS).map(|_| fixture.loopback())), [fixture.memory.sge(0, 8)]);
    for (qp, receives) in qps.iter().zip([512, 0, 16, 512].into_iter().cycle()) {
        (0..receives).try_for_each(|id| fixture.receive(qp, id, &pieces))?;
    }
    let take_over = || {
        for qp in &qps {
            fixture.receive(qp, 512, &pieces).expect("a receive");
            fixture
                .post(qp, &[Work::new(1, Op::Write(fixture.memory.remote(64)), &pieces)])
                .expect("a write");
        }
    };
    let worker = || {
        let counter = Counter::install();
        // SAFETY: the call takes only numbers.
        let own = counter.membarriers(|| _ = unsafe { libc::syscall(libc::SYS_membarrier, 0, 0, 0) });
        assert_eq!(own, 1, "the counter misses membarrier");
        counter.membarriers(take_over)
    };
    let count = thread::scope(|scope| scope.spawn(worker).join().expect("the worker"));
    assert!(count <= HANDFUL, "taking over {QPS} QPs made {count} membarrier calls");
    assert_eq!(emulator::complete_sends(), QPS);
    fixture.take_ids(&fixture.send_cq, QPS);
    Ok(())
}

/// A filter comes after a thread has earned the bias, and that thread is idle. Another can still use the queues.
pub fn denied_takeover(apis: Apis, variant: &str) -> Result<()> {
    use libc::{SYS_madvise, SYS_membarrier, SYS_mprotect, SYS_openat, SYS_sched_setaffinity, SYS_tgkill};
    // Each further call is another way to interrupt the owner, or to learn that it is not running.
    let denied: &[libc::c_long] = match variant {
        "membarrier" => &[SYS_membarrier],
        "affinity" => &[SYS_membarrier, SYS_sched_setaffinity],
        "all" => &[SYS_membarrier, SYS_sched_setaffinity, SYS_openat, SYS_mprotect, SYS_madvise, SYS_tgkill],
        _ => return Err(unknown(variant)),
    };
    let connection = &connect(apis)?;
    let ((to_owner, orders), (to_taker, reports)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || orders.iter().for_each(|calls| _ = to_taker.send(use_queues(connection, calls))));
        let owner_uses_queues = move |calls| {
            to_owner.send(calls).expect("the owner");
            reports.recv().expect("the owner")
        };
        owner_uses_queues(BIASING_CALLS)?;
        Filter::denying(denied).install()?;
        println!("taking over");
        use_queues(connection, 10)?;
        owner_uses_queues(10)?;
        use_queues(connection, 10)
    })
}
