//! The random steps of an episode.

use super::episode::Episode;
use super::outcome;
use super::probe::Probe;
use crate::transcript::{cover, note};
use anyhow::Result;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

impl Episode<'_> {
    /// One random step. `probes` are those that it may make, each with its API.
    pub fn step(&mut self, probes: &[(&Probe, bool)]) -> Result<()> {
        let queue = self.random.usize(..self.queues.len());
        match self.random.u8(..100) {
            0..50 => self.send_some(),
            // A long run without a reset, so that the rings wrap.
            50..52 => (0..50).for_each(|_| {
                self.send_some();
                self.poll(queue);
            }),
            52..57 => {
                let (end, count) = (self.random.usize(..2), self.random.usize(1..8));
                self.receive_some(end, count);
            }
            57..70 => _ = self.poll(queue),
            70..78 => self.drain(),
            78..82 => {
                self.take_events();
                outcome("req_notify_cq", self.queues[queue].cq.arm(self.random.bool()));
            }
            82..88 => {
                let (probe, builder) = probes[self.random.usize(..probes.len())];
                // A probe's batch must not overflow the queue.
                let can_build = self.has_builder() && self.ends[0].qp.cap.max_send_wr >= 4;
                if probe.transports.contains(&self.spec.kind) && (can_build || !builder) {
                    note!("probe {}", probe.label(builder));
                    cover("probes");
                    (probe.make)(self, builder)?;
                    self.drain();
                }
            }
            88..90 => self.clean()?,
            90 => self.flush()?,
            91..93 if self.player.model.resize => {
                let cq = &self.queues[queue].cq;
                outcome("resize_cq", cq.resize(self.random.i32(300..2000)));
                note!("the CQ holds {}", cq.capacity());
                cover("CQ resizes");
                // Stock brings the CQ's record up to date only at the next `ibv_poll_cq`.
                self.poll_through(queue, false);
            }
            93..97 if self.window.is_some() => self.use_window(),
            _ => self.control_call()?,
        }
        if self.failed { self.recover() } else { Ok(()) }
    }

    /// Resets one QP while completions of both wait, so that the provider has to pick some out.
    fn clean(&mut self) -> Result<()> {
        self.send_some();
        self.send_some();
        self.player.device.reset(&self.ends[self.random.usize(..2)].qp)?;
        cover("CQ cleanings");
        self.recover()
    }

    /// Moves a QP to error with receives waiting, and posts more to it.
    fn flush(&mut self) -> Result<()> {
        let (end, builder) = (self.sender(), self.has_builder() && self.random.bool());
        self.drain();
        self.receive_some(end, 2);
        self.ends[end].qp.set_state(IBV_QPS_ERR)?;
        let list = [self.draw(end)];
        self.post(end, &list, builder);
        // Stock hns asks for a flush even after a post that it has refused.
        if self.has_room_for_receives(end, 1) || self.srq.is_some() {
            self.receive_some(end, 1);
        }
        self.recover()
    }

    /// Binds the window to the first QP, or writes through it and invalidates it from either end.
    fn use_window(&mut self) {
        let Some((window, bound)) = self.window.clone() else { return };
        let builder = self.has_builder() && self.random.bool();
        self.drain();
        let (end, mut wanted, key) = match bound {
            None => {
                let rkey = window.rkey() & !0xff | u32::from(self.random.u8(..));
                let access = IBV_ACCESS_REMOTE_WRITE | (self.random.u32(..4) * IBV_ACCESS_REMOTE_READ);
                let (region, length) = (self.mr.clone(), self.random.u64(128..4096));
                let binding = Binding { window: window.clone(), rkey, region, offset: 64, length, access };
                (
                    0,
                    super::posting::SendRequest { binding: Some(binding), ..self.simple(Op::Send) },
                    Some(rkey),
                )
            }
            Some(rkey) => {
                let through = [self.simple(Op::Write(Remote { rkey, ..self.mr.remote(96) }))];
                self.post(1, &through, builder);
                self.drain();
                let remotely = self.spec.kind == IBV_QPT_RC && self.random.bool();
                let op = if remotely { Op::SendInvalidate(rkey) } else { Op::LocalInvalidate(rkey) };
                (usize::from(remotely), self.simple(op), None)
            }
        };
        wanted.sges.truncate(end);
        let list = [wanted];
        self.offer_receives(1 - end, &list);
        if self.post(end, &list, builder) == 1 {
            self.window = Some((window, key));
        }
        // The next request is fenced. Stock mlx5 would carry that over a reset.
        self.drain();
        let target = self.remote();
        let next = [self.simple(Op::Write(target))];
        self.post(end, &next, false);
    }
}
