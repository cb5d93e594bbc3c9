//! The lock of a queue. It costs no atomic instruction while one thread does all the work.
//!
//! It starts as a spinlock. A thread that takes it several times in a row gets the bias, and from then on
//! only raises a flag and checks that the bias is still its own. To take the bias back, another thread
//! withdraws it, puts a barrier on every thread, and waits for the flag to fall: after the barrier, either
//! it sees the flag or the owner sees the withdrawal. Each withdrawal makes the next bias harder to earn.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::Aside;
// The model check compiles this file with an `all_threads` of its own.
use super::all_threads::{self, AtomicU32, AtomicUsize, Backoff, STREAKS, this_thread};

/// How many owners a lock can have in its life. Each has a flag of its own, because a former owner may
/// still raise and lower its flag long after it lost the bias. More would cost `ibv_wr_*` a cache line.
const OWNERS: usize = 5;
/// The bits of a bias that have the index of its flag.
const FLAG_BITS: usize = 7;
/// Marks a bias that was withdrawn without a barrier, until its owner has noticed.
const UNCONFIRMED: usize = 8;
/// The flag of the spinlock.
const PLAIN: usize = OWNERS;
const NOBODY: usize = 0;
const LOWERED: u32 = 0;
const RAISED: u32 = 1;

const STREAK_GROWTH: u16 = 8;

/// Guards a queue's state.
#[repr(C)]
pub struct QueueLock<T> {
    /// The owner's thread pointer, with the index of its flag in the low bits.
    bias: AtomicUsize,
    /// Whole words, because a CPU that protects its cache by words takes longer to store part of one.
    flags: [AtomicU32; OWNERS + 1],
    state: UnsafeCell<T>,
    /// The latest bias that was granted, perhaps [`UNCONFIRMED`].
    last_bias: AtomicUsize,
    /// Guarded by the spinlock.
    history: UnsafeCell<History>,
}

struct History {
    /// Half of a thread pointer. To take one thread for another only grants a bias early.
    last_thread: u32,
    streak: u16,
    streak_needed: u16,
}

// SAFETY: the lock gives one thread at a time access to the state.
unsafe impl<T: Send> Sync for QueueLock<T> {}

/// Access to the state. Dropping it unlocks.
pub struct Guard<'a, T> {
    lock: &'a QueueLock<T>,
    /// Which of the lock's flags this thread has raised.
    flag: usize,
}

/// A lock that stays held from one verbs call to a later one.
#[derive(Clone, Copy)]
pub struct Held(Aside<usize>);

impl Default for Held {
    fn default() -> Self {
        Self(Aside::new(PLAIN))
    }
}

impl<T> QueueLock<T> {
    /// An open lock without an owner.
    pub fn new(state: T) -> Self {
        let history = History { last_thread: 0, streak: 0, streak_needed: *STREAKS.start() };
        Self {
            bias: AtomicUsize::new(NOBODY),
            flags: Default::default(),
            state: UnsafeCell::new(state),
            last_bias: AtomicUsize::new(NOBODY),
            history: UnsafeCell::new(history),
        }
    }

    /// Takes the lock. It is not re-entrant.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_owner().unwrap_or_else(|| {
            self.lock_plainly();
            Guard { lock: self, flag: PLAIN }
        })
    }

    /// Takes the lock if that needs no call, which is when this thread has the bias.
    #[inline(always)]
    pub fn lock_if_owner(&self) -> Option<Guard<'_, T>> {
        let bias = self.bias.load(Relaxed);
        let flag = bias ^ this_thread();
        self.flags[..OWNERS].get(flag)?.store(RAISED, Relaxed);
        all_threads::half_barrier();
        let guard = Guard { lock: self, flag };
        // Relaxed: whoever else had the state withdrew the bias first, and only this thread can renew it.
        let still_owner = self.bias.load(Relaxed) == bias;
        compiler_fence(Acquire);
        still_owner.then_some(guard)
    }

    #[cold]
    #[inline(never)]
    fn lock_plainly(&self) {
        let thread = this_thread();
        let backoff = Backoff::new();
        while self.flags[PLAIN].swap(RAISED, Acquire) != LOWERED {
            while self.flags[PLAIN].load(Relaxed) != LOWERED {
                // Acquire and Release: this thread has seen the withdrawal, and is outside the queue.
                let last = self.last_bias.load(Acquire);
                if last ^ (thread | UNCONFIRMED) < OWNERS {
                    let _ = self.last_bias.compare_exchange(last, last ^ UNCONFIRMED, Release, Relaxed);
                }
                backoff.snooze();
            }
        }
        // SAFETY: this thread holds the spinlock.
        let history = unsafe { &mut *self.history.get() };
        let bias = self.bias.load(Relaxed);
        if bias != NOBODY {
            self.withdraw(bias);
            history.streak_needed = history.streak_needed.saturating_mul(STREAK_GROWTH).min(*STREAKS.end());
        }
        if history.note_turn(thread) {
            self.grant(thread);
        }
    }

    /// Gives `thread` the bias, if there is a flag for it.
    fn grant(&self, thread: usize) {
        let last_bias = self.last_bias.load(Relaxed);
        let last_flag = last_bias & FLAG_BITS;
        let flag = match last_bias - last_flag {
            NOBODY => 0,
            last_owner if last_owner == thread => last_flag,
            _ => last_flag + 1,
        };
        if flag < OWNERS && all_threads::bias_enabled() {
            self.last_bias.store(thread | flag, Relaxed);
            self.bias.store(thread | flag, Relaxed);
        }
    }

    #[inline(never)]
    fn withdraw(&self, bias: usize) {
        self.bias.store(NOBODY, SeqCst);
        if !all_threads::barrier() {
            // Without a barrier the flag proves nothing. Only the owner's word does.
            self.last_bias.store(bias | UNCONFIRMED, Release);
            while self.last_bias.load(Acquire) != bias && !all_threads::barrier() {
                all_threads::pause();
            }
            self.last_bias.store(bias, Relaxed);
        }
        let backoff = Backoff::new();
        // Acquire: pairs with the owner's unlock.
        while self.flags[bias & FLAG_BITS].load(Acquire) != LOWERED {
            backoff.snooze();
        }
    }

    /// The state, for a thread that keeps the lock between calls.
    ///
    /// # Safety
    /// This thread must hold the lock through [`Guard::keep`], and have no other reference to the state.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn kept(&self) -> &mut T {
        // SAFETY: the caller holds the lock.
        unsafe { &mut *self.state.get() }
    }

    /// Takes up again a lock that [`Guard::keep`] left held.
    ///
    /// # Safety
    /// `held` must be from this lock's last `keep`, and is spent. There may be no other reference to the state.
    #[inline(always)]
    pub unsafe fn resume(&self, held: Held) -> Guard<'_, T> {
        Guard { lock: self, flag: held.0.take() }
    }
}

impl<T> QueueLock<T> {
    /// What unlocks a lock that [`Guard::keep`] left held.
    ///
    /// # Safety
    /// As for [`Self::resume`], from the time that it is called.
    #[inline(always)]
    pub unsafe fn unlocker(&self, held: Held) -> impl FnOnce() {
        // SAFETY: the caller's promise.
        move || drop(unsafe { self.resume(held) })
    }
}

impl History {
    /// Counts a turn at the spinlock, and says whether it earns a bias.
    fn note_turn(&mut self, thread: usize) -> bool {
        self.streak = if self.last_thread == thread as u32 { self.streak + 1 } else { 1 };
        self.last_thread = thread as u32;
        let earns = self.streak >= self.streak_needed;
        if earns {
            self.streak = 0;
        }
        earns
    }
}

impl<'a, T> Guard<'a, T> {
    /// Leaves the lock held, until [`QueueLock::resume`].
    #[inline(always)]
    pub fn keep(self) -> (&'a mut T, Held) {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the lock is held, and the guard that gave access is gone.
        (unsafe { this.lock.kept() }, Held(Aside::new(this.flag)))
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.state.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.lock.state.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: a guard is made only with the index of a flag. Release: the next holder sees this one's writes.
        unsafe { self.lock.flags.get_unchecked(self.flag) }.store(LOWERED, Release);
    }
}
