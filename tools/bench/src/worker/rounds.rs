//! The clock, and the threads that run a case's workloads.

use super::{Worker, next_command, reply};
use crate::protocol::{Command, Reply, Sample};
use anyhow::{Result, anyhow, ensure};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

/// On a busy machine two threads rarely run at once. A round of theirs stops after this long.
const LONGEST_ROUND: Duration = Duration::from_millis(100);

/// One thread's share of a case.
pub trait Workload: Send {
    /// Does a batch of the timed calls.
    fn timed(&mut self) -> Result<()>;
    /// Does that batch with markers between its first calls, for a tracer that counts instructions.
    fn traced(&mut self) -> Result<()> {
        Err(anyhow!("this case cannot be traced"))
    }
    /// Lets the NIC work, checks the outcome, and gets ready for the next batch.
    fn settle(&mut self) -> Result<()>;
}

/// The last two cores that this process may use, or its only core twice.
pub fn two_cores() -> Result<[usize; 2]> {
    // SAFETY: the set is plain data of the stated size.
    let allowed: Vec<usize> = unsafe {
        let mut set = std::mem::zeroed();
        ensure!(libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0, io::Error::last_os_error());
        (0..libc::CPU_SETSIZE as usize).rev().filter(|&core| libc::CPU_ISSET(core, &set)).collect()
    };
    Ok([allowed[0], *allowed.get(1).unwrap_or(&allowed[0])])
}

/// Keeps the calling thread on one core.
pub fn pin(core: usize) -> Result<()> {
    // SAFETY: the set is plain data of the stated size.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(core, &mut set);
        ensure!(libc::sched_setaffinity(0, size_of_val(&set), &set) == 0, io::Error::last_os_error());
    }
    Ok(())
}

/// Answers the coordinator's rounds with `round`, until it has had enough of this case.
pub fn answer(mut round: impl FnMut(Command) -> Result<Vec<f64>>) -> Result<Reply> {
    answer_gauged(|command| Ok(round(command)?.into_iter().map(|ns| Sample { ns, gauge: None }).collect()))
}

/// Like [`answer`], for samples that come with a reading of the gauge.
pub fn answer_gauged(mut round: impl FnMut(Command) -> Result<Vec<Sample>>) -> Result<Reply> {
    reply(&Reply::Done)?;
    loop {
        match next_command()? {
            None | Some(Command::Finish) => return Ok(Reply::Done),
            Some(command) => reply(&Reply::Samples(round(command)?))?,
        }
    }
}

/// How many batches a round asks for.
pub fn batches(command: Command) -> Result<usize> {
    if let Command::Round(count) = command { Ok(count) } else { Err(anyhow!("{command:?} in a case")) }
}

/// How many `nop`s the core retires in a cycle. A busy sibling thread, which may be another virtual machine's, takes up
/// to half of them. A chain of multiplications, of three cycles each, gives the clock's speed.
#[inline(never)]
fn gauge(clock_cost: Duration) -> f64 {
    // Unrolled, the loops would not fit the cache of decoded instructions.
    let turns = std::hint::black_box(300);
    let start = Instant::now();
    for _ in 0..turns {
        // SAFETY: the instructions do nothing.
        unsafe { std::arch::asm!(".rept 62", "nop", ".endr", options(nomem, nostack, preserves_flags)) };
    }
    let (middle, mut chain) = (Instant::now(), std::hint::black_box(3u64));
    for _ in 0..turns {
        chain = (0..4).fold(chain, |chain, _| chain.wrapping_mul(chain));
        // SAFETY: the assembly is empty.
        unsafe { std::arch::asm!("/* {} */", inout(reg) chain, options(nomem, nostack, preserves_flags)) };
    }
    let [nothing, cycles] =
        [middle - start, middle.elapsed()].map(|time| time.saturating_sub(clock_cost).as_secs_f64());
    62.0 / 12.0 * cycles / nothing
}

/// Times batches in one thread.
pub struct Stopwatch {
    /// What reading the clock takes.
    overhead: Duration,
}

impl Stopwatch {
    pub fn new() -> Self {
        Self { overhead: (0..100).map(|_| Instant::now().elapsed()).min().unwrap_or_default() }
    }

    /// Times a batch of this many `operations`, and reads the gauge on both sides of it.
    pub fn time(&self, operations: usize, batch: impl FnOnce() -> Result<()>) -> Result<Sample> {
        let (before, start) = (gauge(self.overhead), Instant::now());
        batch()?;
        let (spent, after) = (start.elapsed().saturating_sub(self.overhead), gauge(self.overhead));
        Ok(Sample { ns: spent.as_nanos() as f64 / operations as f64, gauge: Some(before.min(after)) })
    }
}

/// Times workloads one after the other in this thread. A batch of each makes `operations` in all.
pub fn serve_alone(workloads: &mut [&mut dyn Workload], operations: usize) -> Result<Reply> {
    let stopwatch = Stopwatch::new();
    let batch = |workloads: &mut [&mut dyn Workload]| {
        let sample =
            stopwatch.time(operations, || workloads.iter_mut().try_for_each(|workload| workload.timed()))?;
        workloads.iter_mut().try_for_each(|workload| workload.settle()).map(|()| sample)
    };
    batch(workloads)?;
    answer_gauged(|command| match command {
        Command::Count => workloads[0].traced().and_then(|()| workloads[0].settle()).map(|()| Vec::new()),
        _ => (0..batches(command)?).map(|_| batch(workloads)).collect(),
    })
}

/// Where two threads wait for each other.
#[derive(Default)]
struct SpinBarrier(AtomicUsize);

impl SpinBarrier {
    fn wait(&self) {
        let both = self.0.fetch_add(1, Ordering::AcqRel) / 2 * 2 + 2;
        let mut spins = 0;
        while self.0.load(Ordering::Acquire) < both {
            spins += 1;
            if spins > 1_000_000 {
                thread::yield_now();
            }
        }
    }

    /// Runs a batch beside the other thread. It passes both barriers even if it fails, or the other thread would hang.
    fn batch(&self, workload: &mut dyn Workload) -> Result<(Instant, Instant)> {
        self.wait();
        let start = Instant::now();
        let outcome = workload.timed();
        let end = Instant::now();
        self.wait();
        outcome.and_then(|()| workload.settle()).map(|()| (start, end))
    }
}

/// Times two workloads at once, on two cores, from the first one's start to the last one's end.
pub fn serve_together(
    worker: &Worker,
    workloads: [&mut dyn Workload; 2],
    operations: usize,
) -> Result<Reply> {
    let ([first, second], barrier) = (workloads, &SpinBarrier::default());
    thread::scope(|scope| {
        let (start, started) = mpsc::channel();
        let (finished, finish) = mpsc::channel();
        scope.spawn(move || {
            let pinned = pin(worker.cores[1]).is_ok();
            for () in started {
                let _ = finished.send((pinned, barrier.batch(second)));
            }
        });
        answer(|command| {
            let (mut samples, began) = (Vec::new(), Instant::now());
            while samples.len() < batches(command)? && began.elapsed() < LONGEST_ROUND {
                start.send(())?;
                let (ours, (pinned, theirs)) = (barrier.batch(first)?, finish.recv()?);
                ensure!(pinned, "cannot pin the second thread to core {}", worker.cores[1]);
                let theirs = theirs?;
                let spent = ours.1.max(theirs.1) - ours.0.min(theirs.0);
                samples.push(spent.as_nanos() as f64 / operations as f64);
            }
            Ok(samples)
        })
    })
}
