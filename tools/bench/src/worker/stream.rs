//! Batches of ordinary traffic, and what a case does inside and outside its timed part.

use super::fixture::{Fixture, PIECE_BYTES, Queues};
use super::rounds::{Workload, serve_alone, serve_together};
use super::traffic::{self, Call, Pieces, PostLoop, Tally};
use super::{Lacks, Worker};
use crate::case::{BATCH, Case, Data, Threads, Timed};
use crate::protocol::Reply;
use anyhow::{Result, anyhow, bail, ensure};
use ferroce_floor::MIXED;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::slice::SliceIndex;
use std::time::Duration;

/// How many requests each of many QPs takes before any is timed: its first few are not a running program's.
const WARM_UP: usize = 8;

/// A stream of batches through some queues: post, let the NIC work, poll. One of the steps is timed.
pub struct Stream<'a> {
    worker: &'a Worker,
    fixture: &'a Fixture,
    queues: &'a Queues,
    pieces: &'a Pieces<'a>,
    random: fastrand::Rng,
    sends: Vec<SendWr<'a>>,
    receives: Vec<RecvWr<'a>>,
    post_loop: PostLoop,
    calls: Vec<Call>,
    /// The QPs in a random order, and where this batch starts in it.
    order: Vec<usize>,
    turn: usize,
    expected: Tally,
    /// How many receives the requests use up at the other end.
    messages: usize,
    room: Vec<ibv_wc>,
}

impl<'a> Stream<'a> {
    pub fn new(
        worker: &'a Worker,
        fixture: &'a Fixture,
        queues: &'a Queues,
        pieces: &'a Pieces<'a>,
    ) -> Result<Self> {
        let (case, mut random) = (&fixture.case, fastrand::Rng::with_seed(1));
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        let post_loop = if let (Timed::Receives | Timed::ReceiveCompletions, Data::Pointers(count)) =
            (case.timed, case.data)
        {
            receives.extend((1..=case.per_call as u64).map(|id| RecvWr::new(id, &pieces.pointers[..count])));
            if case.srq { traffic::post_srq_recv } else { traffic::post_recv }
        } else {
            sends = traffic::requests(fixture, queues, pieces, &mut random);
            if fixture.builder { traffic::builder_loop(case) } else { traffic::post_send }
        };
        let mut order: Vec<usize> = (0..queues.qps.len()).collect();
        random.shuffle(&mut order);
        let room = vec![ibv_wc::default(); if case.threads.concurrent() { 16 } else { case.per_call }];
        let (calls, turn, expected, messages) = Default::default();
        let mut stream = Self {
            worker,
            fixture,
            queues,
            pieces,
            random,
            sends,
            receives,
            post_loop,
            calls,
            order,
            turn,
            expected,
            messages,
            room,
        };
        stream.plan()?;
        Ok(stream)
    }

    /// The QPs of this batch, one for each call.
    fn turns(&self) -> impl Iterator<Item = &'a Qp> {
        (self.turn..self.turn + self.calls.len())
            .map(|turn| &self.queues.qps[self.order[turn % self.order.len()]])
    }

    /// Lays out the next batch's calls, and works out what they should lead to.
    pub fn plan(&mut self) -> Result<()> {
        let case = &self.fixture.case;
        if case.opcode == MIXED {
            self.sends = traffic::requests(self.fixture, self.queues, self.pieces, &mut self.random);
        }
        let per_call = if case.qps > 1 { 1 } else { case.per_call };
        let mut lists: Vec<*mut ()> = Vec::new();
        lists.extend(self.sends.chunks_mut(per_call).map(|list| link(list).head().cast()));
        lists.extend(self.receives.chunks_mut(per_call).map(|list| link(list).head().cast()));
        self.turn += self.calls.len();
        self.calls =
            lists.iter().cycle().take(BATCH / per_call).map(|&list| Call { queue: list, list }).collect();
        let queues: Vec<*mut ()> = match &self.queues.srq {
            Some(srq) => vec![srq.raw().cast(); self.calls.len()],
            None => self.turns().map(|qp| qp.raw().cast()).collect(),
        };
        self.calls.iter_mut().zip(queues).for_each(|(call, queue)| call.queue = queue);

        (self.expected, self.messages) = Default::default();
        for index in 0..BATCH {
            let (id, signaled, message) = match self.sends.len() {
                0 => ((index % self.receives.len()) as u64 + 1, true, false),
                sends => {
                    // SAFETY: the request is only read.
                    let wr = unsafe { self.sends[index % sends].raw_mut() };
                    let message =
                        matches!(wr.opcode, IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_SEND | IBV_WR_SEND_WITH_IMM);
                    (wr.wr_id, wr.send_flags & IBV_SEND_SIGNALED != 0, message)
                }
            };
            self.expected.completions += usize::from(signaled);
            self.expected.id_sum += id * u64::from(signaled);
            self.messages += usize::from(message);
        }
        if let Some((peer, _)) = &self.queues.peer {
            let room = [self.fixture.mr.sge(32 * PIECE_BYTES, 32 * PIECE_BYTES)];
            (0..self.messages).try_for_each(|_| peer.post_recv(&mut RecvWr::new(0, &room)))?;
        }
        Ok(())
    }

    /// Makes a range of the batch's calls, and gives the bitwise OR of their results.
    #[inline]
    pub fn try_post(&self, range: impl SliceIndex<[Call], Output = [Call]>) -> i32 {
        // SAFETY: `plan` made the calls from this stream's queues and requests.
        unsafe { (self.post_loop)(&self.calls[range], self.fixture) }
    }

    /// Makes a range of the batch's calls, which must succeed.
    #[inline]
    pub fn post(&self, range: impl SliceIndex<[Call], Output = [Call]>) -> Result<()> {
        match self.try_post(range) {
            0 => Ok(()),
            code @ (libc::EINVAL | libc::EOPNOTSUPP) if self.turn == 0 => {
                bail!(Lacks(format!("the request: {}", std::io::Error::from_raw_os_error(code))))
            }
            code => bail!("posting failed with {code}"),
        }
    }

    /// Has the NIC complete the batch.
    pub fn complete(&self) -> Result<()> {
        let length = match self.fixture.case {
            Case { data: Data::Pointers(0), .. } => 0,
            Case { short_messages: true, .. } => 32,
            _ => PIECE_BYTES / 2,
        };
        let nic = match (&self.worker.null_nic, &self.queues.peer) {
            (Some(nic), _) => nic,
            (None, Some((peer, cq))) => return self.complete_by_peer(peer, cq, length),
            (None, None) => bail!("a real NIC needs a peer"),
        };
        let complete = |qp| if self.receives.is_empty() { nic.send(qp) } else { nic.receive(qp, length) };
        let seen: usize = self.turns().take(self.order.len()).map(complete).sum::<Result<_>>()?;
        ensure!(seen == BATCH, "{BATCH} requests were posted, but the NIC saw {seen}");
        Ok(())
    }

    fn complete_by_peer(&self, peer: &Qp, cq: &Cq, length: usize) -> Result<()> {
        let replies = if self.receives.is_empty() { 0 } else { BATCH };
        let mut send = SendWr::new(0, Op::Send, &self.pieces.short[length..=length]);
        if let Some(ah) = &self.fixture.ah {
            send = send.to(ah, self.queues.qps[0].number(), QKEY);
        }
        (0..replies).try_for_each(|_| peer.post_send(&mut send))?;
        let failed = cq.wait(replies + self.messages)?.into_iter().find(|wc| wc.status != IBV_WC_SUCCESS);
        failed.map_or(Ok(()), |wc| Err(anyhow!("the loopback peer failed: {}", status_text(wc.status))))?;
        if matches!(self.fixture.case.timed, Timed::SendCompletions | Timed::ReceiveCompletions) {
            // Only a poll could tell when a real NIC has finished, and polling is what is timed next.
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }

    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        self.poll_with_status(IBV_WC_SUCCESS)
    }

    /// Takes the batch's completions, which must have this status.
    #[inline]
    pub fn poll_with_status(&mut self, status: ibv_wc_status) -> Result<()> {
        let (case, expected) = (&self.fixture.case, Tally { status, ..self.expected });
        match self.queues.cq_ex.as_ref().filter(|_| case.extended && case.timed != Timed::Sends) {
            Some(cq) if case.readers => traffic::poll_extended::<true>(cq, case.per_call, expected),
            Some(cq) => traffic::poll_extended::<false>(cq, case.per_call, expected),
            None => traffic::poll(&self.queues.cq, &mut self.room, expected),
        }
    }

    /// Brings the stream to where its timed step starts.
    pub fn prime(&mut self) -> Result<()> {
        match self.fixture.case.timed {
            Timed::SendCompletions | Timed::ReceiveCompletions => {
                self.post(..).and_then(|()| self.complete())
            }
            _ => Ok(()),
        }
    }
}

impl Workload for Stream<'_> {
    fn timed(&mut self) -> Result<()> {
        let (cq, case) = (&self.queues.cq, &self.fixture.case);
        let quiet = match (case.timed, self.queues.cq_ex.as_ref().filter(|_| case.extended)) {
            (Timed::Sends | Timed::Receives, _) => return self.post(..),
            (Timed::SendCompletions | Timed::ReceiveCompletions, _) => return self.poll(),
            (Timed::EmptyPolls, Some(cq)) => (0..BATCH).all(|_| matches!(cq.start_poll(), Ok(None))),
            (Timed::EmptyPolls, None) => (0..BATCH).all(|_| cq.poll(&mut self.room) == Ok(0)),
            (Timed::Arming, _) => (0..BATCH).all(|_| cq.arm(false).is_ok()),
        };
        ensure!(quiet, "a call on an empty CQ failed or found something");
        Ok(())
    }

    fn traced(&mut self) -> Result<()> {
        for calls in [0..1, 1..2, 2..4] {
            self.post(calls)?;
            // SAFETY: the signal has no handler.
            unsafe { libc::raise(crate::tracer::BRACKET) };
        }
        self.post(4..)
    }

    fn settle(&mut self) -> Result<()> {
        match self.fixture.case.timed {
            Timed::Sends | Timed::Receives => self.complete().and_then(|()| self.poll())?,
            Timed::SendCompletions | Timed::ReceiveCompletions => {}
            Timed::EmptyPolls | Timed::Arming => return Ok(()),
        }
        self.plan().and_then(|()| self.prime())
    }
}

/// One thread's half of a stream that two threads share: its timed step, and its untimed one.
struct ThreadHalf<'a>(Stream<'a>, fn(&mut Stream) -> Result<()>, fn(&mut Stream) -> Result<()>);

impl Workload for ThreadHalf<'_> {
    fn timed(&mut self) -> Result<()> {
        self.1(&mut self.0)
    }

    fn settle(&mut self) -> Result<()> {
        self.2(&mut self.0)
    }
}

/// Sets a case up and serves its rounds.
pub fn serve(worker: &Worker, case: &Case) -> Result<Reply> {
    let fixture = match case.threads {
        Threads::HandedOver => in_another_thread(|| {
            prepared(worker, case).and_then(|fixture| one_batch(worker, &fixture).map(|()| fixture))
        })?,
        _ => prepared(worker, case)?,
    };
    let pieces = Pieces::new(&fixture.mr);
    let stream = |index: usize| Stream::new(worker, &fixture, &fixture.queues[index], &pieces);
    // The floor has no lock for two threads, so one thread does the work of both.
    let both = |workloads: [&mut dyn Workload; 2], operations| {
        if worker.role.is_floor() {
            serve_alone(&mut { workloads }, operations)
        } else {
            serve_together(worker, workloads, operations)
        }
    };
    let mut first = stream(0)?;
    match case.threads {
        Threads::One | Threads::HandedOver => {
            first.prime()?;
            for _ in 0..case.qps * WARM_UP / BATCH {
                first.timed().and_then(|()| first.settle())?;
            }
            serve_alone(&mut [&mut first], BATCH)
        }
        // Two floors on two cores would each take as long as one alone.
        Threads::OwnRegisters | Threads::SharedRegister if worker.role.is_floor() => {
            serve_alone(&mut [&mut first], 2 * BATCH)
        }
        Threads::OwnRegisters | Threads::SharedRegister => both([&mut first, &mut stream(1)?], 2 * BATCH),
        Threads::PosterAndPoller if worker.role.is_floor() => serve_alone(&mut [&mut first], BATCH),
        Threads::PosterAndPoller => {
            // The poller is a batch behind.
            first.post(..).and_then(|()| first.complete())?;
            let mut poster = ThreadHalf(first, |stream| stream.post(..), |stream| stream.complete());
            both([&mut poster, &mut ThreadHalf(stream(0)?, |stream| stream.poll(), |_| Ok(()))], BATCH)
        }
        Threads::SharedQp => {
            let half = |stream: &mut Stream| stream.post(..BATCH / 2);
            let mut leader = ThreadHalf(first, half, |stream| stream.complete().and_then(|()| stream.poll()));
            both([&mut leader, &mut ThreadHalf(stream(0)?, half, |_| Ok(()))], BATCH)
        }
    }
}

/// Runs a case's set-up in a thread that then ends.
pub fn in_another_thread(set_up: impl FnOnce() -> Result<Fixture> + Send) -> Result<Fixture> {
    std::thread::scope(|scope| scope.spawn(set_up).join())
        .map_err(|_| anyhow!("the set-up thread panicked"))?
}

fn prepared(worker: &Worker, case: &Case) -> Result<Fixture> {
    let mut fixture = Fixture::new(worker, case)?;
    if let (Some(floor), Some(nic)) = (&worker.floor, &worker.null_nic) {
        let calls = floor.calls(&fixture.context.name(), case)?;
        // The floor copies its address vector from a WQE that stock has written.
        if case.timed == Timed::Sends && fixture.ah.is_some() {
            one_batch(worker, &fixture)?;
        }
        // SAFETY: `serve` runs a floor in one thread at a time, and polls each batch before it posts the next.
        unsafe { super::floor::take_over(&mut fixture, nic, &calls)? };
    }
    Ok(fixture)
}

fn one_batch(worker: &Worker, fixture: &Fixture) -> Result<()> {
    let pieces = Pieces::new(&fixture.mr);
    let mut stream = Stream::new(worker, fixture, &fixture.queues[0], &pieces)?;
    stream.post(..)?;
    stream.complete()?;
    stream.poll()
}
