//! The lock of a queue. It costs no atomic instruction while one thread does all the work.
//!
//! It starts as a spinlock. A thread that takes it for several turns in a row gets the bias, and from then on
//! only raises a flag and checks that the bias is still its own. To take the bias back, another thread
//! withdraws it, puts a barrier on every thread, and waits for the flag to fall: after the barrier, either
//! it sees the flag or the owner sees the withdrawal. Each withdrawal makes the next bias harder to earn.
//!
//! `ibv_wr_start` and `ibv_start_poll` return with the lock held, which is called *parked* here. Fibers and goroutines
//! may make the later calls on another thread.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

// The model check compiles this file with an `all_threads` of its own.
use super::all_threads::{self, AtomicU32, AtomicUsize, Backoff, STREAKS, this_thread};

/// How many owners a lock can have in its life. Each has a flag of its own, because a former owner may
/// still raise and lower its flag long after it lost the bias. More would cost a post another cache line.
const OWNERS: usize = 5;
/// The index of the flag that is the spinlock.
const SPINLOCK: usize = OWNERS;
/// A thread pointer has these bits free for the index of a flag.
const FLAG_BITS: usize = 7;
const NOBODY: usize = 0;
/// In `parked`: [`QueueLock::exclude`] has the state for the moment. No thread has this pointer.
const LENT: usize = 8;
const LOWERED: u32 = 0;
const RAISED: u32 = 1;

const STREAK_GROWTH: u16 = 8;

/// Guards a queue's state.
#[repr(C)]
pub struct QueueLock<T> {
    /// The owner's thread pointer, with the index of its flag.
    bias: AtomicUsize,
    /// Whole words, because a CPU that protects its cache by words takes longer to store part of one.
    flags: [AtomicU32; OWNERS + 1],
    state: UnsafeCell<T>,
    /// The thread that last used the parked lock, with the index of the flag that is raised.
    parked: AtomicUsize,
    /// Guarded by the spinlock.
    history: UnsafeCell<History>,
}

struct History {
    last_bias: usize,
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
    /// The index of the flag that is raised.
    flag: usize,
    state: PhantomData<&'a mut T>,
}

impl<T> QueueLock<T> {
    /// An open lock without an owner.
    pub fn new(state: T) -> Self {
        let history =
            History { last_bias: NOBODY, last_thread: 0, streak: 0, streak_needed: *STREAKS.start() };
        Self {
            bias: AtomicUsize::new(NOBODY),
            parked: AtomicUsize::new(NOBODY),
            flags: Default::default(),
            state: UnsafeCell::new(state),
            history: UnsafeCell::new(history),
        }
    }

    /// Takes the lock, and waits while it is held, even by this thread.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_owner().unwrap_or_else(|| self.spin())
    }

    /// Takes the lock for a turn that counts towards the bias.
    #[inline(always)]
    pub fn lock_and_count(&self) -> Guard<'_, T> {
        let mut guard = self.lock();
        guard.count_turn();
        guard
    }

    /// Takes the lock if it is free and this thread has the bias. That needs no call.
    #[inline(always)]
    pub fn lock_if_owner(&self) -> Option<Guard<'_, T>> {
        let bias = self.bias.load(Relaxed);
        let index = bias ^ this_thread();
        let flag = self.flags[..OWNERS].get(index)?;
        // Acquire: a lock that this thread parked may have been released by another.
        if flag.load(Acquire) != LOWERED {
            return None;
        }
        flag.store(RAISED, Relaxed);
        all_threads::half_barrier();
        let guard = Guard { lock: self, flag: index, state: PhantomData };
        // Relaxed: whoever else had the state withdrew the bias first, and only this thread can renew it.
        let still_owner = self.bias.load(Relaxed) == bias;
        compiler_fence(Acquire);
        still_owner.then_some(guard)
    }

    /// [`Self::lock_and_count`] if it `may_wait`, and else [`Self::lock_if_owner`].
    #[inline(always)]
    pub fn lock_if(&self, may_wait: bool) -> Option<Guard<'_, T>> {
        if may_wait { Some(self.lock_and_count()) } else { self.lock_if_owner() }
    }

    #[inline(always)]
    fn spin(&self) -> Guard<'_, T> {
        if self.flags[SPINLOCK].swap(RAISED, Acquire) != LOWERED {
            self.wait_for_spinlock();
        }
        if self.bias.load(Relaxed) != NOBODY {
            self.withdraw_bias();
        }
        Guard { lock: self, flag: SPINLOCK, state: PhantomData }
    }

    #[cold]
    #[inline(never)]
    fn wait_for_spinlock(&self) {
        let (spinlock, backoff) = (&self.flags[SPINLOCK], Backoff::new());
        while spinlock.load(Relaxed) != LOWERED || spinlock.swap(RAISED, Acquire) != LOWERED {
            backoff.snooze();
        }
    }

    /// Call it with the spinlock.
    #[cold]
    #[inline(never)]
    fn withdraw_bias(&self) {
        let bias = self.bias.load(Relaxed);
        self.bias.store(NOBODY, SeqCst);
        if bias & !FLAG_BITS != this_thread() {
            all_threads::barrier();
        }
        let backoff = Backoff::new();
        // Acquire: pairs with the owner's unlock.
        while self.flags[bias & FLAG_BITS].load(Acquire) != LOWERED {
            backoff.snooze();
        }
        // SAFETY: this thread holds the spinlock.
        let history = unsafe { &mut *self.history.get() };
        history.streak_needed = history.streak_needed.saturating_mul(STREAK_GROWTH).min(*STREAKS.end());
    }

    /// Call it with the spinlock. If there is a flag for this thread, it gets the bias, and holds the lock by that
    /// flag instead. Returns the flag that is raised.
    #[cold]
    #[inline(never)]
    fn grant_bias(&self) -> usize {
        // SAFETY: this thread holds the spinlock.
        let (history, thread) = (unsafe { &mut *self.history.get() }, this_thread());
        history.streak = 0;
        let last_flag = history.last_bias & FLAG_BITS;
        let flag = match history.last_bias - last_flag {
            NOBODY => 0,
            last_owner if last_owner == thread => last_flag,
            _ => last_flag + 1,
        };
        if flag >= OWNERS || !all_threads::bias_enabled() {
            return SPINLOCK;
        }
        history.last_bias = thread | flag;
        self.flags[flag].store(RAISED, Relaxed);
        self.bias.store(thread | flag, Relaxed);
        self.flags[SPINLOCK].store(LOWERED, Release);
        flag
    }

    /// Runs `work` while no other thread can be at the state. A lock that is parked on this thread will do for that.
    pub fn exclude<R>(&self, work: impl FnOnce() -> R) -> R {
        let parked = self.parked.load(Relaxed);
        let is_lent = parked & !FLAG_BITS == this_thread()
            && self.parked.compare_exchange(parked, LENT, Acquire, Relaxed).is_ok();
        let _guard = (!is_lent).then(|| self.lock());
        let result = work();
        if is_lent {
            // Release: pairs with `adopt`.
            self.parked.store(parked, Release);
        }
        result
    }

    /// Gives `work` the state, for a verb that may be called inside a batch or a polling session.
    pub fn with_state<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: no other thread is at the state, and `parked_state` was promised that this one is not either.
        self.exclude(|| work(unsafe { &mut *self.state.get() }))
    }

    /// Whether `state` is the one behind this lock.
    #[inline(always)]
    pub fn guards(&self, state: &T) -> bool {
        std::ptr::eq(state, self.state.get())
    }

    /// Whether the lock is parked.
    #[inline(always)]
    pub fn is_parked(&self) -> bool {
        self.parked.load(Relaxed) != NOBODY
    }

    /// Whether it is parked on this thread.
    #[inline(always)]
    pub fn is_parked_here(&self) -> bool {
        self.parked.load(Relaxed) ^ this_thread() <= FLAG_BITS
    }

    /// Moves a parked lock to this thread.
    ///
    /// # Safety
    /// The caller must be continuing the batch or the session that parked it.
    #[inline(always)]
    pub unsafe fn adopt(&self) {
        let backoff = Backoff::new();
        while !self.is_parked_here() {
            let parked = self.parked.load(Relaxed);
            let moved = this_thread() | parked & FLAG_BITS;
            if parked == LENT || self.parked.compare_exchange(parked, moved, Acquire, Relaxed).is_err() {
                backoff.snooze();
            }
        }
    }

    /// The state of a lock that stays parked.
    ///
    /// # Safety
    /// The caller must be continuing the batch or the session that parked it. While the reference lives, there may be no
    /// other call of this, nor of [`Self::with_state`] on the thread that the lock is parked on.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn parked_state(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.state.get() }
    }

    /// Takes back the guard that [`Guard::park`] gave up.
    ///
    /// # Safety
    /// The lock must be parked on this thread, and no reference from [`Self::parked_state`] be left.
    #[inline(always)]
    pub unsafe fn unpark(&self) -> Guard<'_, T> {
        let flag = self.parked.load(Relaxed) & FLAG_BITS;
        self.parked.store(NOBODY, Relaxed);
        Guard { lock: self, flag, state: PhantomData }
    }
}

impl<T> Guard<'_, T> {
    /// Counts this turn towards the bias. Set-up does not call it, or each queue would cost its worker a barrier.
    #[inline(always)]
    pub fn count_turn(&mut self) {
        if self.flag != SPINLOCK {
            return;
        }
        // SAFETY: the guard holds the spinlock.
        let (history, thread) = (unsafe { &mut *self.lock.history.get() }, this_thread() as u32);
        history.streak = if history.last_thread == thread { history.streak + 1 } else { 1 };
        history.last_thread = thread;
        if history.streak >= history.streak_needed {
            self.flag = self.lock.grant_bias();
        }
    }

    /// Leaves the lock held, until [`QueueLock::unpark`].
    #[inline(always)]
    pub fn park(self) {
        let guard = ManuallyDrop::new(self);
        guard.lock.parked.store(this_thread() | guard.flag, Relaxed);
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
