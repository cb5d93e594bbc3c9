//! How long the strict card takes, as a seed decides.

use std::time::Duration;

use fastrand::Rng;

use crate::device::Pause;

const MICROSECOND: u64 = 1000;

/// The delays of one request, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RequestDelays {
    /// From its post until it is carried out, if the program does not wait for it by polling.
    pub hold: u64,
    /// From the program's first empty poll until it is carried out.
    pub start: u64,
    /// From then until a send or write completes.
    pub completion: u64,
}

/// The delays of one QP's requests, which depend neither on other QPs nor on how threads are scheduled.
pub(super) struct QueueDelays(Rng);

impl QueueDelays {
    pub fn next(&mut self) -> RequestDelays {
        RequestDelays {
            hold: self.0.u64(1000 * MICROSECOND..2000 * MICROSECOND),
            start: up_to_power_of_two(&mut self.0, 6),
            // Often longer than a peer takes to reply.
            completion: up_to_power_of_two(&mut self.0, 8),
        }
    }
}

/// From 1 to 2^`exponent` microseconds, with each doubling as likely as another.
fn up_to_power_of_two(random: &mut Rng, exponent: u32) -> u64 {
    let least = MICROSECOND << random.u32(..exponent);
    random.u64(least..2 * least)
}

/// The delays of one process.
pub(in crate::linux) struct Delays {
    queues: Rng,
    /// For the choices that belong to no request.
    pub(super) other: Rng,
}

impl Delays {
    pub(super) fn new(seed: u64) -> Self {
        let mut queues = Rng::with_seed(seed);
        Self { other: queues.fork(), queues }
    }

    /// For the next QP that this process sets up.
    pub(super) fn for_queue(&mut self) -> QueueDelays {
        QueueDelays(self.queues.fork())
    }

    /// See [`crate::device::Host::pause`].
    pub fn pause(&mut self, pause: Pause) {
        match pause {
            Pause::BeforeOwnerByte => {
                let end = crate::now() + self.other.u64(..MICROSECOND);
                while crate::now() < end {
                    std::hint::spin_loop();
                }
            }
            // Asleep, so that a thread which shares this CPU can post meanwhile.
            Pause::BeforeFlush => std::thread::sleep(Duration::from_micros(self.other.u64(20..200))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queues_delays_depend_only_on_the_seed_and_on_which_queue_it_is() {
        let of_second_queue = |seed, others: usize| {
            let mut delays = Delays::new(seed);
            let mut first = delays.for_queue();
            for _ in 0..others {
                first.next();
                delays.pause(Pause::BeforeOwnerByte);
            }
            let mut second = delays.for_queue();
            [(); 20].map(|()| second.next())
        };
        assert_eq!(of_second_queue(7, 0), of_second_queue(7, 5));
        assert_ne!(of_second_queue(7, 0), of_second_queue(8, 0));
    }
}
