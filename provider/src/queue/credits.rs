//! How much room a work queue has. Its counters count requests since the last reset, and wrap.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::Refusal;

/// The poster's end of a work queue, as far as other threads see it without the queue's lock.
#[derive(Default)]
pub struct WqHead {
    /// The producer index: how many requests have been published. Only the poster changes it.
    index: AtomicU32,
    /// The QP's state lets the queue take requests. `ibv_modify_qp` may set this while a batch holds the lock.
    is_open: AtomicBool,
}

impl WqHead {
    #[inline(always)]
    pub fn get(&self) -> u32 {
        // Relaxed: a poller looks only after a CQE, and the device writes that after the doorbell.
        self.index.load(Relaxed)
    }

    /// Call it before the NIC can see the requests.
    #[inline(always)]
    pub fn set(&self, index: u32) {
        self.index.store(index, Relaxed);
    }

    pub fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    pub fn reset(&self) {
        self.is_open.store(false, Relaxed);
        self.set(0);
    }
}

/// How far the poster may go.
pub struct WqCredits {
    /// Requests before this index need no look at the tail, which another thread may be writing. A queue that is not
    /// open keeps it at the head, so one comparison checks both the room and the state.
    limit: u32,
    capacity: u32,
}

impl WqCredits {
    /// For an empty queue.
    pub fn new(capacity: u32) -> Self {
        Self { limit: 0, capacity }
    }

    /// How many requests may be in flight.
    #[inline(always)]
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Whether a queue at producer index `head` is past its set-up. Until it has had many requests, the `tail` is not
    /// looked at: that would be one more cache miss in a worker's first post.
    #[inline(always)]
    pub fn is_in_use(&self, head: u32, tail: impl FnOnce() -> u32) -> bool {
        head >= self.capacity.min(1024) && tail() != 0
    }

    pub fn reset(&mut self) {
        self.limit = 0;
    }

    /// Checks that the request at producer index `index` fits. `tail` tells how many have left the queue.
    #[inline(always)]
    pub fn admit(&mut self, index: u32, head: &WqHead, tail: impl FnOnce() -> u32) -> Result<(), Refusal> {
        if index == self.limit {
            std::hint::cold_path();
            if !head.is_open.load(Relaxed) {
                return Err(Refusal::NotReady);
            }
            let limit = tail().wrapping_add(self.capacity);
            if limit.wrapping_sub(index) as i32 <= 0 {
                return Err(Refusal::QueueFull);
            }
            self.limit = limit;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_holds_its_capacity_across_the_counters_wrap() {
        let (start, head) = (u32::MAX - 1, WqHead::default());
        let mut credits = WqCredits { limit: start, capacity: 3 };
        assert_eq!(credits.admit(start, &head, || start), Err(Refusal::NotReady));
        head.open();
        for index in [start, u32::MAX, 0] {
            assert_eq!(credits.admit(index, &head, || start), Ok(()));
        }
        assert_eq!(credits.admit(1, &head, || start), Err(Refusal::QueueFull));
        assert_eq!(credits.admit(1, &head, || u32::MAX), Ok(()));
        assert_eq!(credits.admit(2, &head, || u32::MAX), Err(Refusal::QueueFull));
    }
}
