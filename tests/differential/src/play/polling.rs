//! Takes completions and events, and writes down the fields that verbs defines for them.

use super::MEMORY_BYTES;
use super::episode::{Episode, FIELDS};
use crate::model::Family;
use crate::transcript::{cover, note};
use ferroce_verbs::abi::*;
use ferroce_verbs::{CqEx, PollError, immediate, status_text};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

/// ibv_poll_cq(3): after an error only the id, status, QP and vendor's code are valid. The sender's
/// fields are defined for datagrams, and the length for receives, reads and atomics.
fn describe(wc: &ibv_wc, datagrams: bool, extended: bool) -> String {
    let mut text = format!("completion {:#x} on QP {:#x}: {}", wc.wr_id, wc.qp_num, status_text(wc.status));
    if wc.status != IBV_WC_SUCCESS {
        return text + &format!(", vendor's code {:#x}", wc.vendor_err);
    }
    let received = wc.opcode & IBV_WC_RECV != 0;
    // For a sender's completion, stock's reader of the flags disagrees with its own `ibv_poll_cq`.
    let flags = if extended && !received { 0 } else { wc.wc_flags };
    text += &format!(", opcode {}, flags {flags:#x}", wc.opcode);
    if received || matches!(wc.opcode, IBV_WC_RDMA_READ | IBV_WC_COMP_SWAP | IBV_WC_FETCH_ADD) {
        text += &format!(", {} bytes", wc.byte_len);
    }
    if received && wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV) != 0 {
        text += &format!(", word {:#x}", immediate(wc));
    }
    if received && datagrams {
        text += &format!(", from QP {:#x}, level {}, P_Key {}", wc.src_qp, wc.sl, wc.pkey_index);
        text += &format!(", LID {:#x}, path bits {}", wc.slid, wc.dlid_path_bits);
    }
    text
}

impl Episode<'_> {
    /// One polling call on one CQ, through either API. Says how many completions it gave.
    pub fn poll(&mut self, queue: usize) -> usize {
        let extended = self.random.bool();
        self.poll_through(queue, extended)
    }

    pub fn poll_through(&mut self, queue: usize, extended: bool) -> usize {
        let mut room = vec![ibv_wc::default(); if self.random.bool() { 1 } else { self.random.usize(1..20) }];
        let queue = &self.queues[queue];
        let extended = queue.extended.as_ref().filter(|_| extended);
        let api = if extended.is_some() { "start_poll" } else { "poll_cq" };
        let result = match extended {
            Some(cq) => self.poll_extended(cq, &mut room),
            None => self.player.device.polling(|| queue.cq.poll(&mut room)),
        };
        note!("{api} for {}: {result:?}", room.len());
        for wc in &room[..result.unwrap_or(0)] {
            note!("{}", describe(wc, self.ah.is_some(), extended.is_some()));
            cover(&format!("completions through {api}: {}", status_text(wc.status)));
            self.failed |= wc.status != IBV_WC_SUCCESS;
        }
        result.unwrap_or(0)
    }

    /// Writes down the CQ's record after each call: a program may post again before `ibv_end_poll`.
    fn poll_extended(&self, cq: &CqEx, room: &mut [ibv_wc]) -> Result<usize, PollError> {
        let device = self.player.device;
        let Some(mut poll) = device.polling(|| cq.start_poll())? else { return Ok(0) };
        let mut count = 0;
        loop {
            room[count] = poll.gather(FIELDS);
            if self.player.model.family != Family::Mlx4 && room[count].opcode & IBV_WC_RECV != 0 {
                note!("VLAN {:#x}", poll.read_cvlan());
            }
            count += 1;
            note!("completion {count} is read");
            if count == room.len() || !device.polling(|| poll.advance())? {
                device.polling(|| drop(poll));
                return Ok(count);
            }
        }
    }

    /// Empties the CQs, then writes down the events and the memory.
    pub fn drain(&mut self) {
        // Polling an error can make hns flush a queue of the other CQ.
        while (0..self.queues.len()).map(|queue| self.poll(queue)).sum::<usize>() > 0 {}

        self.ends.iter_mut().for_each(|end| end.queued = end.qp.cap.max_send_wr / 4);
        self.take_events();
        let memory = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.mr.read(0, MEMORY_BYTES));
        note!("memory {memory:016x}");
    }

    pub fn take_events(&self) {
        while let Some(Ok(Some(cq))) = self.channel.as_ref().map(|channel| channel.event(Duration::ZERO)) {
            note!("event on CQ {:?}", self.queues.iter().position(|queue| queue.cq.raw() == cq));
            cover("completion events");
        }
        while let Ok(Some(event)) = self.context.async_event(Duration::ZERO) {
            note!("asynchronous event {}", event.event_type);
            cover("asynchronous events");
        }
    }
}
