//! The fabric's lock, which outlives a holder that is killed, and the copy locks under which data moves without it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;

use super::ProcessId;

/// A bit of a lock word, beside the holder's id: a waiter is asleep on the futex.
pub(super) const WAITING: u32 = 1 << 31;
/// Most holders make a system call or two, which is less than sleeping and waking costs.
const SPIN_NANOSECONDS: u64 = 20_000;
const HOLDER_CHECK: Duration = Duration::from_millis(20);

/// A futex lock that stores its holder, or zero. One thread of a process may use it at a time.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU32);

impl Word {
    /// Takes the lock, and says whether its last holder died while holding it.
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
            // Others may be asleep too, so our own unlock must wake the next.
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

    /// Acquire: if it is free, the last holder's copy is complete.
    fn is_free(&self) -> bool {
        self.0.load(Acquire) == 0
    }
}

/// One cache line, so that a copy lock costs no further miss.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Lock {
    pub word: Word,
    /// Only the holder of `word` takes one.
    copy_locks: [Word; 15],
}

impl Lock {
    /// Trades the lock for a copy lock, which the caller must unlock. If none is free, it keeps the lock.
    #[inline]
    pub fn downgrade(&self, me: ProcessId) -> Option<&Word> {
        let copy_lock = self.copy_locks.iter().find(|copy_lock| copy_lock.is_free())?;
        copy_lock.0.store(me.0, Relaxed);
        self.word.unlock();
        Some(copy_lock)
    }

    /// For the holder: the processes that have a copy lock.
    #[inline]
    pub fn copiers(&self) -> impl Iterator<Item = ProcessId> {
        // Acquire: the copy of a process that is left out is complete.
        let holders = self.copy_locks.iter().map(|copy_lock| copy_lock.0.load(Acquire) & !WAITING);
        holders.filter(|&holder| holder != 0).map(ProcessId)
    }

    /// For the holder: waits until no copy lock is in use.
    pub fn await_copy_locks(&self, me: ProcessId, is_alive: impl Fn(ProcessId) -> bool) {
        for copy_lock in self.copy_locks.iter().filter(|copy_lock| !copy_lock.is_free()) {
            copy_lock.lock(me, &is_alive);
            copy_lock.unlock();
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
        let copy_lock = lock.downgrade(COPIER).unwrap();
        std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                lock.word.lock(OTHER, |_| true);
                lock.await_copy_locks(OTHER, |_| waiting.send(()).is_ok());
                copied.load(Relaxed)
            });
            is_waiting.recv_timeout(Duration::from_secs(60)).unwrap();
            copied.store(true, Relaxed);
            copy_lock.unlock();
            assert!(other.join().unwrap());
        });
    }

    #[test]
    fn the_copy_locks_of_the_dead_come_free() {
        let lock = Lock::default();
        let copies = std::iter::from_fn(|| {
            lock.word.lock(COPIER, |_| true);
            lock.downgrade(COPIER)
        });
        assert_eq!(copies.count(), lock.copy_locks.len());
        assert!(lock.word.lock(OTHER, |_| false), "without a copy lock, the copier kept the lock");
        lock.await_copy_locks(OTHER, |_| false);
        assert!(lock.copy_locks.iter().all(Word::is_free));
    }
}
