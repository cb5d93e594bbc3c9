//! A model check of the queue lock's own source. loom tries the orders in which threads can run and see each
//! other's stores, and fails if two of them are ever at the state without one happening before the other.
//!
//! loom knows no `membarrier`, so a fence on each side stands in for it. `ferroce-check stress duel` tries the real one.

#[allow(dead_code)]
#[path = "../../../provider/src/hw/lock.rs"]
mod lock;

use std::sync::Arc;

use all_threads::{BARRIER, Barrier};
use lock::QueueLock;
use loom::cell::UnsafeCell;
use loom::thread;

mod all_threads {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

    pub use loom::sync::atomic::AtomicUsize;
    use loom::sync::atomic::fence;

    /// Every turn at the spinlock earns the bias, so that it moves as often as it can.
    pub const STREAKS: std::ops::RangeInclusive<u16> = 1..=1;

    #[derive(Clone, Copy, PartialEq)]
    pub enum Barrier {
        Works,
        /// It claims to work, and does nothing.
        Missing,
    }

    // loom runs all threads of a model on the test's own.
    thread_local! {
        pub static BARRIER: Cell<Barrier> = const { Cell::new(Barrier::Works) };
        static THREADS: Cell<usize> = const { Cell::new(0) };
    }

    pub fn this_thread() -> usize {
        loom::thread_local!(static POINTER: usize = 16 * (THREADS.replace(THREADS.get() + 1) + 1));
        POINTER.with(|pointer| *pointer)
    }

    pub fn bias_enabled() -> bool {
        true
    }

    pub fn half_barrier() {
        if BARRIER.get() == Barrier::Works {
            fence(SeqCst);
        }
    }

    pub fn barrier() {
        half_barrier();
    }

    #[derive(Default)]
    pub struct AtomicU32(loom::sync::atomic::AtomicU32);

    impl AtomicU32 {
        /// loom lets a swap that changes nothing hide another thread's later store for ever, which no CPU does.
        pub fn swap(&self, value: u32, order: Ordering) -> u32 {
            self.0.compare_exchange(value ^ 1, value, order, Relaxed).unwrap_or_else(|found| found)
        }
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    pub struct Backoff;

    impl Backoff {
        pub fn new() -> Self {
            Self
        }

        pub fn snooze(&self) {
            loom::thread::yield_now();
        }
    }
}

type Counter = Arc<QueueLock<UnsafeCell<u32>>>;

fn add(state: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks that no other thread can be here.
    state.with_mut(|count| unsafe { count.replace(*count + 1) } + 1)
}

fn turn(counter: &Counter) -> u32 {
    add(&counter.lock_and_count())
}

/// Runs `threads` in all orders with this many preemptions, on a lock whose bias the first thread has.
fn check(barrier: Barrier, preemptions: usize, threads: fn(Counter)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(preemptions));
    model.check(move || {
        BARRIER.set(Barrier::Works);
        let counter = Arc::new(QueueLock::new(UnsafeCell::new(0)));
        turn(&counter);
        assert!(counter.lock_if_owner().is_some());
        BARRIER.set(barrier);
        threads(counter);
    });
}

fn spawn(counter: &Counter, turns: usize) -> thread::JoinHandle<()> {
    let counter = counter.clone();
    thread::spawn(move || (0..turns).for_each(|_| _ = turn(&counter)))
}

/// The other thread takes the bias and uses it, while the first may still raise its old flag, and takes it back.
fn back_and_forth(counter: Counter) {
    let other = spawn(&counter, 2);
    (0..2).for_each(|_| _ = turn(&counter));
    other.join().unwrap();
    assert_eq!(turn(&counter), 6);
}

#[test]
fn the_bias_is_handed_back_and_forth() {
    check(Barrier::Works, 3, back_and_forth);
}

#[test]
#[should_panic = "Causality violation"]
fn the_model_notices_a_missing_barrier() {
    check(Barrier::Missing, 3, back_and_forth);
}

#[test]
fn two_threads_take_the_bias_from_a_third() {
    check(Barrier::Works, 1, |counter| {
        let others = [(); 2].map(|()| spawn(&counter, 1));
        turn(&counter);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(turn(&counter), 5);
    });
}

#[test]
fn a_parked_lock_stays_locked() {
    check(Barrier::Works, 3, |counter| {
        let other = spawn(&counter, 1);
        let guard = counter.lock();
        let first = add(&guard);
        guard.park();
        thread::yield_now();
        assert_eq!(counter.with_state(|state| add(state)), first + 1);
        // SAFETY: this thread has parked the lock.
        assert_eq!(add(&*unsafe { counter.unpark() }), first + 2);
        other.join().unwrap();
    });
}

#[test]
fn the_owner_waits_for_a_lock_that_it_parked_and_another_thread_ends() {
    check(Barrier::Works, 3, |counter| {
        counter.lock().park();
        let its_counter = counter.clone();
        // SAFETY: the new thread continues what this one has parked.
        let other = thread::spawn(move || unsafe {
            its_counter.adopt();
            add(&its_counter.unpark())
        });
        assert_eq!(turn(&counter), 3);
        assert_eq!(other.join().unwrap(), 2);
    });
}
