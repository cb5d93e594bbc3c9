//! Queues whose WQEs and doorbells a program writes itself, as UCX's mlx5 transports do.
//!
//! No call into the provider follows such a doorbell, so a thread polls the doorbell records of these queues.

use std::time::Duration;

use super::doorbells::UNPROMPTED;
use super::{Kernel, Machine, ProviderCall, Touched, spawn};
use crate::Result;
use crate::device::Posted;

/// The pause between two looks. It is shortest after any traffic, and grows while there is none.
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The queues that `mlx5dv_init_obj` has handed to this process.
#[derive(Default)]
pub(super) struct DirectQueues {
    queues: Vec<Posted>,
    has_thread: bool,
}

impl Kernel {
    /// Has the card look at this queue's doorbell from now on, without waiting for a call into the provider.
    pub fn poll_doorbell(&'static self, touched: Touched) -> Result<()> {
        let mut machine = self.lock()?;
        let Some(queue) = machine.queue_of(touched).filter(|_| !self.null_nic) else { return Ok(()) };
        let direct = &mut machine.host.local.direct;
        if !direct.queues.contains(&queue) {
            direct.queues.push(queue);
        }
        if !direct.has_thread {
            spawn("ferroce-direct", move || self.run_direct_thread())?;
            direct.has_thread = true;
        }
        Ok(())
    }

    fn run_direct_thread(&'static self) {
        // Linux would add up to 50 µs to each pause.
        let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZeroU64::MIN));
        let (mut pause, mut progress) = (SHORTEST_PAUSE, 0);
        while let Ok(mut machine) = self.lock_beside_copies() {
            let before = std::mem::replace(&mut progress, machine.run_direct_queues());
            if machine.host.local.direct.queues.is_empty() {
                machine.host.local.direct.has_thread = false;
                return;
            }
            drop(machine);
            pause = if progress == before { LONGEST_PAUSE.min(pause + pause / 4) } else { SHORTEST_PAUSE };
            std::thread::sleep(pause);
        }
    }
}

impl Machine {
    /// Runs what the program has posted directly, and forgets the queues that it has destroyed. Gives a number that
    /// changes with any traffic.
    pub(super) fn run_direct_queues(&mut self) -> u32 {
        let mut queues = std::mem::take(&mut self.host.local.direct.queues);
        // A verb on the same queue may find that we have taken its doorbell, so this counts as an overlapping call.
        let (_call, mut progress) = ((!queues.is_empty()).then(ProviderCall::begin), 0u32);
        queues.retain(|&queue| {
            let fabric = &self.fabric;
            let (owner, counter) = match queue {
                Posted::Send(qpn) | Posted::Receive(qpn) => {
                    (fabric.qps.owner(qpn), fabric.qps[qpn].send.producer)
                }
                Posted::SharedReceive(number) => (fabric.srqs.owner(number), 0),
                Posted::Arm(cqn) => (fabric.cqs.owner(cqn), fabric.cqs[cqn].produced),
            };
            progress = progress.wrapping_add(counter);
            self.doorbell(queue, UNPROMPTED, None);
            if let Posted::Send(qpn) = queue {
                // Such a program reads its CQs itself too, so a strict card cannot see it wait.
                self.strictly(|card| card.release_sends(qpn, crate::now()));
            }
            owner == Some(self.me)
        });
        self.host.local.direct.queues = queues;
        progress
    }
}
