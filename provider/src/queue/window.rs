//! How much room a work queue has.

use super::Refusal;

/// Counts a queue's requests. The counters wrap.
pub struct Window {
    /// How many requests have been published.
    pub head: u32,
    /// `head` may advance to here without a look at what has completed, which another thread may be writing.
    /// A queue that is not open keeps it at `head`, so one comparison checks both the room and the state.
    limit: u32,
    capacity: u32,
    open: bool,
}

impl Window {
    /// An empty queue that is not open yet.
    pub fn new(capacity: u32) -> Self {
        Self { head: 0, limit: 0, capacity, open: false }
    }

    /// How many requests may be in flight.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// The next request for which [`Self::admit`] has anything to do.
    #[inline(always)]
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Lets the queue take requests.
    pub fn open(&mut self) {
        self.open = true;
    }

    /// Empties and closes the queue.
    pub fn reset(&mut self) {
        *self = Self::new(self.capacity);
    }

    /// Checks that request number `ordinal` fits, where `retired` tells how many of those published have left the queue.
    #[inline(always)]
    pub fn admit(&mut self, ordinal: u32, retired: impl FnOnce(u32) -> u32) -> Result<(), Refusal> {
        if ordinal == self.limit {
            std::hint::cold_path();
            let room = if self.open { self.capacity } else { return Err(Refusal::NotReady) };
            let limit = retired(self.head).wrapping_add(room);
            if limit.wrapping_sub(ordinal) as i32 <= 0 {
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
    fn a_window_holds_its_capacity_across_the_counters_wrap() {
        let start = u32::MAX - 1;
        let mut window = Window { head: start, limit: start, ..Window::new(3) };
        assert_eq!(window.admit(start, |_| start), Err(Refusal::NotReady));
        window.open();
        for ordinal in [start, u32::MAX, 0] {
            assert_eq!(window.admit(ordinal, |_| start), Ok(()));
        }
        assert_eq!(window.admit(1, |_| start), Err(Refusal::QueueFull));
        assert_eq!(window.admit(1, |_| u32::MAX), Ok(()));
        assert_eq!(window.admit(2, |_| u32::MAX), Err(Refusal::QueueFull));
    }
}
