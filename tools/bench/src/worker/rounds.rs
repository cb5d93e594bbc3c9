//! The clock, and the threads that run a case's lanes.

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
pub trait Lane: Send {
    /// Does a batch of the timed calls.
    fn timed(&mut self) -> Result<()>;
    /// Does the same for a tracer that counts instructions.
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

fn answer_gauged(mut round: impl FnMut(Command) -> Result<Vec<Sample>>) -> Result<Reply> {
    reply(&Reply::Done)?;
    loop {
        match next_command()? {
            None | Some(Command::Finish) => return Ok(Reply::Done),
            Some(command) => reply(&Reply::Samples(round(command)?))?,
        }
    }
}

fn batches(command: Command) -> Result<usize> {
    if let Command::Round(count) = command { Ok(count) } else { Err(anyhow!("{command:?} in a case")) }
}

/// How many instructions that do nothing the core gets through in a cycle. A busy sibling thread, which may be another
/// machine's, takes up to half of them. A chain of multiplications, of three cycles each, tells the clock's speed.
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

/// Times lanes one after the other in this thread. A batch of each makes `operations` in all.
pub fn serve_alone(lanes: &mut [&mut dyn Lane], operations: usize) -> Result<Reply> {
    let clock_cost = (0..100).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
    let batch = |lanes: &mut [&mut dyn Lane]| {
        let (before, start) = (gauge(clock_cost), Instant::now());
        lanes.iter_mut().try_for_each(|lane| lane.timed())?;
        let (spent, gauged) = (start.elapsed().saturating_sub(clock_cost), before.min(gauge(clock_cost)));
        lanes.iter_mut().try_for_each(|lane| lane.settle())?;
        Ok(Sample { ns: spent.as_nanos() as f64 / operations as f64, gauge: Some(gauged) })
    };
    batch(lanes)?;
    answer_gauged(|command| match command {
        Command::Count => lanes[0].traced().and_then(|()| lanes[0].settle()).map(|()| Vec::new()),
        _ => (0..batches(command)?).map(|_| batch(lanes)).collect(),
    })
}

/// Where two threads wait for each other.
#[derive(Default)]
struct Meeting(AtomicUsize);

impl Meeting {
    fn meet(&self) {
        let both = self.0.fetch_add(1, Ordering::AcqRel) / 2 * 2 + 2;
        let mut spins = 0;
        while self.0.load(Ordering::Acquire) < both {
            spins += 1;
            if spins > 1_000_000 {
                thread::yield_now();
            }
        }
    }

    /// Runs a batch beside the other thread. A lane that fails still keeps its appointments.
    fn batch(&self, lane: &mut dyn Lane) -> Result<(Instant, Instant)> {
        self.meet();
        let start = Instant::now();
        let outcome = lane.timed();
        let end = Instant::now();
        self.meet();
        outcome.and_then(|()| lane.settle()).map(|()| (start, end))
    }
}

/// Times two lanes at once, on two cores, from the first one's start to the last one's end.
pub fn serve_together(worker: &Worker, lanes: [&mut dyn Lane; 2], operations: usize) -> Result<Reply> {
    let ([first, second], meeting) = (lanes, &Meeting::default());
    thread::scope(|scope| {
        let (start, started) = mpsc::channel();
        let (finished, finish) = mpsc::channel();
        scope.spawn(move || {
            let pinned = pin(worker.cores[1]).is_ok();
            for () in started {
                let _ = finished.send((pinned, meeting.batch(second)));
            }
        });
        answer(|command| {
            let (mut samples, began) = (Vec::new(), Instant::now());
            while samples.len() < batches(command)? && began.elapsed() < LONGEST_ROUND {
                start.send(())?;
                let (ours, (pinned, theirs)) = (meeting.batch(first)?, finish.recv()?);
                ensure!(pinned, "cannot pin the second thread to core {}", worker.cores[1]);
                let theirs = theirs?;
                let spent = ours.1.max(theirs.1) - ours.0.min(theirs.0);
                samples.push(spent.as_nanos() as f64 / operations as f64);
            }
            Ok(samples)
        })
    })
}
