//! Two threads on two cores meet at the instant when one takes a lock's bias from the other.
//!
//! Without the `membarrier`, the owner's flag can still be in its CPU's store buffer when the other looks. To
//! keep it there for longer than a system call takes, the owner first stores to lines that are not in the cache.

use std::hint::{black_box, spin_loop};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::time::{Duration, Instant};

use ferroce_provider::{QueueLock, enable_bias};

const LOCKS: usize = 10_000;
const COLD_BYTES: usize = 256 << 20;

#[repr(align(128))]
struct Apart<T>(T);

fn linger(steps: u32) {
    (0..steps).for_each(|step| _ = black_box(step));
}

/// Waits until both threads have come to this round.
fn meet(own: &AtomicUsize, other: &AtomicUsize, round: usize) {
    own.store(round + 1, Release);
    for spins in 1u32.. {
        if other.load(Acquire) > round {
            return;
        }
        if spins % 4096 == 0 { std::thread::yield_now() } else { spin_loop() }
    }
}

/// Adds one, slowly enough to lose an update if the other thread is inside too.
fn add(lock: &QueueLock<AtomicUsize>, steps: u32) {
    let count = lock.lock_and_count();
    let seen = count.load(Relaxed);
    linger(steps);
    count.store(seen + 1, Relaxed);
}

/// Returns how many updates were lost.
fn one_series(cold: &[AtomicU8], random: &mut fastrand::Rng) -> usize {
    let locks = Vec::from_iter((0..LOCKS).map(|_| Apart(QueueLock::new(AtomicUsize::new(0)))));
    for Apart(lock) in &locks {
        (0..8).for_each(|_| drop(lock.lock_and_count()));
        assert!(lock.lock_if_owner().is_some(), "the lock is not biased: is membarrier denied?");
    }
    let rounds = [(); 2].map(|()| Apart(AtomicUsize::new(0)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (round, Apart(lock)) in locks.iter().enumerate() {
                meet(&rounds[1].0, &rounds[0].0, round);
                add(lock, 0);
            }
        });
        for (round, Apart(lock)) in locks.iter().enumerate() {
            let (places, delay) = ([(); 24].map(|()| &cold[random.usize(..cold.len())]), random.u32(..500));
            meet(&rounds[0].0, &rounds[1].0, round);
            linger(delay);
            places.iter().for_each(|place| place.store(1, Relaxed));
            add(lock, 100);
        }
    });
    locks.iter().map(|Apart(lock)| 2 - lock.lock_and_count().load(Relaxed)).sum()
}

/// Fails at the first series that loses an update.
pub fn run(seconds: u64, with_membarrier: bool) -> io::Result<()> {
    enable_bias();
    if !with_membarrier {
        // SAFETY: the locks here guard only atomics.
        unsafe { ferroce_tests::Filter::skipping(&[libc::SYS_membarrier]) }.install()?;
    }
    let cold = Vec::from_iter((0..COLD_BYTES).map(|_| AtomicU8::new(1)));
    let (start, mut random, mut rounds) = (Instant::now(), fastrand::Rng::with_seed(1), 0);
    while rounds == 0 || start.elapsed() < Duration::from_secs(seconds) {
        rounds += LOCKS;
        if let lost @ 1.. = one_series(&cold, &mut random) {
            return Err(io::Error::other(format!("lost {lost} updates in {rounds} hand-overs")));
        }
    }
    println!("lost no update in {rounds} hand-overs");
    Ok(())
}
