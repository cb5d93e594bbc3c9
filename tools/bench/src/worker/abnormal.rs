//! The cases in which something has happened to the queues: see [`Condition`].

use super::fixture::{DISORDERED_SRQ_DEPTH, Fixture, PIECE_BYTES, SET_UP_RECEIVES};
use super::rounds::{Stopwatch, Workload, answer_gauged, batches, serve_alone};
use super::stream::{Stream, in_another_thread};
use super::traffic::Pieces;
use super::{Lacks, NullNic, Worker};
use crate::case::{BATCH, Case, Condition};
use crate::protocol::Reply;
use anyhow::{Context as _, Result, bail, ensure};
use ferroce_verbs::abi::*;
use ferroce_verbs::{Qp, QpSpec, RecvWr};

/// More requests than any queue of these cases holds.
const TOO_MANY: usize = 1 << 16;

/// Sets a case up and serves its rounds.
pub fn serve(worker: &Worker, case: &Case) -> Result<Reply> {
    ensure!(worker.floor.is_none(), Lacks("a floor".into()));
    let fixture = Fixture::new(worker, case)?;
    let nic = worker.null_nic.as_ref().context("only an emulated NIC has these cases")?;
    let pieces = Pieces::new(&fixture.mr);
    let mut stream = Stream::new(worker, &fixture, &fixture.queues[0], &pieces)?;
    match case.condition {
        Condition::QueueFull => serve_alone(&mut [&mut Refusals::new(stream)?], BATCH),
        Condition::BadKey | Condition::Flushed => {
            let mut failures = Failures { stream, fixture: &fixture, nic };
            failures.provoke()?;
            serve_alone(&mut [&mut failures], BATCH)
        }
        Condition::SrqDisorder => {
            let _lagging = disorder(&fixture, nic)?;
            stream.prime()?;
            serve_alone(&mut [&mut stream], BATCH)
        }
        Condition::FirstPost => serve_first_posts(worker, case, nic),
        Condition::Normal => bail!("`{case}` is a normal case"),
    }
}

/// Posts to a queue that stays full.
struct Refusals<'a>(Stream<'a>);

impl<'a> Refusals<'a> {
    fn new(stream: Stream<'a>) -> Result<Self> {
        let mut calls = (0..BATCH).cycle().take(TOO_MANY);
        ensure!(calls.any(|call| stream.try_post(call..=call) != 0), "the queue never became full");
        Ok(Self(stream))
    }
}

impl Workload for Refusals<'_> {
    fn timed(&mut self) -> Result<()> {
        // Some stock providers negate the errno, and libmlx4 gives -1.
        let result = self.0.try_post(..);
        ensure!(result.abs() == libc::ENOMEM || result == -1, "posts to a full queue gave {result}");
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Polls requests that have failed or been flushed. Between batches the QPs are reset and connected again.
struct Failures<'a> {
    stream: Stream<'a>,
    fixture: &'a Fixture,
    nic: &'a NullNic,
}

impl Failures<'_> {
    fn is_flush(&self) -> bool {
        self.fixture.case.condition == Condition::Flushed
    }

    fn provoke(&self) -> Result<()> {
        self.stream.post(..)?;
        let fail =
            |qp: &Qp| if self.is_flush() { Ok(qp.set_state(IBV_QPS_ERR)?) } else { self.nic.fail_send(qp) };
        self.fixture.queues[0].qps.iter().try_for_each(fail)
    }
}

impl Workload for Failures<'_> {
    fn timed(&mut self) -> Result<()> {
        self.stream.poll_with_status(if self.is_flush() { IBV_WC_WR_FLUSH_ERR } else { IBV_WC_LOC_PROT_ERR })
    }

    fn settle(&mut self) -> Result<()> {
        for qp in &self.fixture.queues[0].qps {
            qp.set_state(IBV_QPS_RESET)?;
            qp.connect(&self.fixture.path, qp.number())?;
        }
        self.stream.plan()?;
        self.provoke()
    }
}

/// Fills most of the fixture's SRQ with completions for a second QP, whose CQ is never polled. Every 32nd slot goes to the
/// fixture's own QP, and comes free. Returns the second QP.
fn disorder(fixture: &Fixture, nic: &NullNic) -> Result<Qp> {
    let queues = &fixture.queues[0];
    let srq = queues.srq.as_ref().context("the case has no SRQ")?;
    let lagging_cq = fixture.context.create_cq(DISORDERED_SRQ_DEPTH as i32, None)?;
    let mut spec = QpSpec { srq: Some(srq.clone()), ..QpSpec::new(IBV_QPT_RC, &lagging_cq) };
    spec.cap.max_recv_wr = 0;
    let lagging = fixture.pd.create_qp(&spec)?;
    lagging.connect(&fixture.path, lagging.number())?;

    let (piece, mut served) = ([fixture.mr.sge(0, PIECE_BYTES)], 0);
    for index in 0..DISORDERED_SRQ_DEPTH as usize - BATCH {
        srq.post_recv(&mut RecvWr::new(0, &piece))?;
        let is_served = index % 32 == 0;
        nic.receive(if is_served { &queues.qps[0] } else { &lagging }, PIECE_BYTES)?;
        served += usize::from(is_served);
    }
    queues.cq.wait(served)?;
    Ok(lagging)
}

/// A QP has only one first post, so each batch has a new fixture.
fn serve_first_posts(worker: &Worker, case: &Case, nic: &NullNic) -> Result<Reply> {
    let set_up = || {
        let fixture = Fixture::new(worker, case)?;
        let (queues, piece) = (&fixture.queues[0], [fixture.mr.sge(0, PIECE_BYTES)]);
        for qp in &queues.qps {
            (0..SET_UP_RECEIVES).try_for_each(|_| qp.post_recv(&mut RecvWr::new(0, &piece)))?;
            queues.cq.wait(nic.receive(qp, PIECE_BYTES)?)?;
        }
        Ok(fixture)
    };
    let stopwatch = Stopwatch::new();
    let batch = |_| {
        let fixture = in_another_thread(set_up)?;
        let pieces = Pieces::new(&fixture.mr);
        let mut stream = Stream::new(worker, &fixture, &fixture.queues[0], &pieces)?;
        let sample = stopwatch.time(BATCH, || stream.post(..))?;
        stream.complete()?;
        stream.poll().map(|()| sample)
    };
    answer_gauged(|command| (0..batches(command)?).map(batch).collect())
}
