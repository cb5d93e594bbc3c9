//! The fabric's lock, which outlives a holder that is killed, and the lanes in which copies go on without it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;

use super::ProcessId;

/// In a lock word, beside the holder: someone is asleep on it.
pub(super) const WAITING: u32 = 1 << 31;
/// Most holders make a system call or two, which is less than sleeping and waking costs.
const SPIN_NANOSECONDS: u64 = 20_000;
const HOLDER_CHECK: Duration = Duration::from_millis(20);

/// Its holder, or zero. One thread of a process may use it at a time.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU32);

impl Word {
    /// Says whether the last holder died with it.
    #[inline]
    pub fn lock(&self, me: ProcessId, is_alive: impl Fn(ProcessId) -> bool) -> bool {
        !self.change(0, me.0) && self.contend(me.0, &is_alive)
    }

    fn change(&self, from: u32, to: u32) -> bool {
        self.0.compare_exchange(from, to, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self, mut mine: u32, is_alive: &dyn Fn(ProcessId) -> bool) -> bool {
        loop {
            let give_up = crate::now() + SPIN_NANOSECONDS;
            while crate::now() < give_up {
                if self.0.load(Relaxed) == 0 && self.change(0, mine) {
                    return false;
                }
                std::hint::spin_loop();
            }
            // Others may sleep too, and whoever is woken must pass that on.
            mine |= WAITING;
            let held = self.0.load(Relaxed);
            if held == 0 {
                continue;
            }
            if !is_alive(ProcessId(held & !WAITING)) && self.change(held, mine) {
                return true;
            }
            if self.change(held, held | WAITING) {
                wait(&self.0, held | WAITING, Some(HOLDER_CHECK));
            }
        }
    }

    #[inline]
    pub fn unlock(&self) {
        if self.0.swap(0, Release) & WAITING != 0 {
            let _ = futex::wake(&self.0, futex::Flags::empty(), 1);
        }
    }

    /// Acquire: if so, all that its last holder did is done.
    fn is_free(&self) -> bool {
        self.0.load(Acquire) == 0
    }
}

/// One cache line, so that a lane costs no further miss.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Lock {
    pub word: Word,
    /// Only the holder of `word` takes one.
    lanes: [Word; 15],
}

impl Lock {
    /// Trades the lock for a lane, which the caller must unlock. If none is free, it keeps the lock.
    #[inline]
    pub fn step_aside(&self, me: ProcessId) -> Option<&Word> {
        let lane = self.lanes.iter().find(|lane| lane.is_free())?;
        lane.0.store(me.0, Relaxed);
        self.word.unlock();
        Some(lane)
    }

    /// For the holder: waits until no lane is in use.
    pub fn await_lanes(&self, me: ProcessId, is_alive: impl Fn(ProcessId) -> bool) {
        for lane in self.lanes.iter().filter(|lane| !lane.is_free()) {
            lane.lock(me, &is_alive);
            lane.unlock();
        }
    }
}

/// Sleeps if `word` has this value, until it is woken.
pub(super) fn wait(word: &AtomicU32, value: u32, limit: Option<Duration>) {
    let limit = limit.and_then(|limit| limit.try_into().ok());
    let _ = futex::wait(word, futex::Flags::empty(), value, limit.as_ref());
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::mpsc;

    use super::*;

    const COPIER: ProcessId = ProcessId(1);
    const OTHER: ProcessId = ProcessId(2);

    #[test]
    fn a_copy_leaves_the_lock_free_and_is_waited_for() {
        let (lock, copied, (waiting, is_waiting)) =
            (Lock::default(), AtomicBool::new(false), mpsc::channel());
        lock.word.lock(COPIER, |_| true);
        let lane = lock.step_aside(COPIER).unwrap();
        std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                lock.word.lock(OTHER, |_| true);
                lock.await_lanes(OTHER, |_| waiting.send(()).is_ok());
                copied.load(Relaxed)
            });
            is_waiting.recv_timeout(Duration::from_secs(60)).unwrap();
            copied.store(true, Relaxed);
            lane.unlock();
            assert!(other.join().unwrap());
        });
    }

    #[test]
    fn the_lanes_of_the_dead_come_free() {
        let lock = Lock::default();
        let copies = std::iter::from_fn(|| {
            lock.word.lock(COPIER, |_| true);
            lock.step_aside(COPIER)
        });
        assert_eq!(copies.count(), lock.lanes.len());
        assert!(lock.word.lock(OTHER, |_| false), "without a lane, the copier kept the lock");
        lock.await_lanes(OTHER, |_| false);
        assert!(lock.lanes.iter().all(Word::is_free));
    }
}
