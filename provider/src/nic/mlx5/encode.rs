//! The send WQE encoder.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use zerocopy::FromZeros;

use super::doorbell::Doorbell;
use super::{Mlx5, window};
use crate::heap::SlotsView;
use crate::hw::{Record, Ring, barrier};
use crate::nic::SendQueue;
use crate::nic::connectx::{OPERATIONS, atomic_segments, data_pointer, remote_address};
use crate::queue::{Entry, Ledger, Opcodes, Origin, Payload, Refusal, Request, Transport};

const SEGMENTS_PER_BLOCK: u32 = (BLOCK_BYTES / SEGMENT_BYTES) as u32;

/// What the decoder needs of a request. A CQE names only the block at which its WQE starts.
#[derive(FromZeros)]
pub struct Note {
    /// How many requests are done when this one is.
    done: AtomicU32,
    /// Binding and invalidating are one opcode to the NIC.
    pub window_opcode: AtomicU32,
}

impl Note {
    /// How many requests a CQE for this one retires in all, unless it is retired already.
    #[inline(always)]
    pub fn retires(&self, ledger: &Ledger<Self>) -> Option<u32> {
        let done = self.done.load(Relaxed);
        (done.wrapping_sub(ledger.retired()) as i32 > 0).then_some(done)
    }
}

/// The three `IBV_SEND_*` bits that become control flags, and two conditions of the queue above them.
const REQUEST_FLAGS: u32 = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
const SIGNAL_ALL: u32 = IBV_SEND_SIGNALED;
/// A request that follows a change of a memory key waits for it.
const AFTER_KEY_CHANGE: u32 = REQUEST_FLAGS + 1;

const CONTROL_FLAGS: [u8; 16] = {
    let (mut table, mut bits) = ([0; 16], 0);
    while bits < table.len() as u32 {
        let fence = if bits & AFTER_KEY_CHANGE != 0 { control::SMALL_FENCE } else { 0 };
        table[bits as usize] = if bits & IBV_SEND_FENCE != 0 { control::FENCE } else { fence }
            | if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        bits += 1;
    }
    table
};

/// A send queue.
pub struct Sends {
    ring: Ring,
    record: Record,
    doorbell: &'static Doorbell,
    /// The QP number, where a control segment has it.
    qpn: u32,
    /// The share of the ring that each request may take.
    most_segments: u32,
    /// The block counter of the next WQE.
    next: u32,
    /// Bits that the next request gets besides its own.
    conditions: u32,
}

#[derive(Clone, Copy)]
pub struct Batch {
    next: u32,
    last: u32,
    conditions: u32,
}

impl Sends {
    pub fn new(
        ring: Ring,
        record: Record,
        doorbell: &'static Doorbell,
        qpn: u32,
        most_segments: u32,
        signal_all: bool,
    ) -> Self {
        let conditions = if signal_all { SIGNAL_ALL } else { 0 };
        Self { ring, record, doorbell, qpn: qpn << 8, most_segments, next: 0, conditions }
    }

    /// A QP that declared few operations has small WQEs, which others may not fit.
    #[inline(always)]
    fn check_size(&self, segments: u32) -> Result<(), Refusal> {
        let fits = segments <= SEGMENTS_PER_BLOCK || segments <= self.most_segments;
        if fits { Ok(()) } else { Err(Refusal::LargerThanWqe) }
    }

    /// Writes the data behind the `segments` that the WQE at `start` has, and returns how many it has then.
    #[inline(always)]
    fn write_payload(
        &self,
        (ring, start): (Ring, usize),
        mut segments: u32,
        payload: Payload<'_>,
        atomic: bool,
    ) -> Result<u32, Refusal> {
        let offset = |segment: u32| start + segment as usize * SEGMENT_BYTES;
        match payload {
            Payload::Gather(pieces) => {
                self.check_size(segments + pieces.len() as u32)?;
                // To the NIC, a length of zero means 2 GiB.
                for piece in pieces {
                    if piece.length != 0 {
                        let length = if atomic { 8 } else { piece.length };
                        ring.block::<16>(offset(segments))
                            .put(0, data_pointer(&ibv_sge { length, ..*piece }));
                        segments += 1;
                    }
                }
                Ok(segments)
            }
            Payload::Inline(inline) if inline.length() == 0 => Ok(segments),
            Payload::Inline(inline) => {
                let total = segments + (inline.length() + 4).div_ceil(SEGMENT_BYTES as u32);
                self.check_size(total)?;
                ring.block::<16>(offset(total - 1)).put(0, [0u64; 2]);
                ring.block::<4>(offset(segments)).store(0, (INLINE_DATA | inline.length()).to_be());
                let mut at = offset(segments) + 4;
                for piece in inline.pieces() {
                    ring.write_bytes(at, piece);
                    at += piece.len();
                }
                Ok(total)
            }
        }
    }

    /// Writes all of a WQE that moves data but its control segment, and returns its size in segments.
    #[inline(always)]
    fn write_transfer(
        &self,
        (ring, start): (Ring, usize),
        request: Request<'_, Mlx5>,
        payload: Payload<'_>,
    ) -> Result<u32, Refusal> {
        let block = ring.block::<64>(start);
        let header = match request.transport {
            Transport::Connected => 1,
            Transport::Xrc => {
                block.put(16, XrcTarget { srq_number: request.target_srq().into(), ..Default::default() });
                2
            }
            Transport::Datagram => {
                let (vector, qpn, qkey) = request.destination()?;
                block.put(
                    16,
                    AddressVector { qkey: qkey.into(), remote_qpn: (qpn | EXTENDED_AV).into(), ..*vector },
                );
                return self.write_payload((ring, start), SEGMENTS_PER_BLOCK, payload, false);
            }
        };
        if Opcodes::ATOMIC.has(request.opcode()) {
            let (target, operands) = atomic_segments(request);
            block.put(header * 16, target);
            block.put(header * 16 + 16, operands);
            return self.write_payload((ring, start), header as u32 + 2, payload, true);
        }
        // Written whatever the opcode, to save a branch: a SEND's data goes on top of it.
        block.put(header * 16, remote_address(request.remote()));
        let has_remote_address = OPERATIONS[request.opcode() as usize].has_remote_address;
        self.write_payload((ring, start), header as u32 + u32::from(has_remote_address), payload, false)
    }

    #[cold]
    #[inline(never)]
    fn write_key_change(&self, start: usize, request: Request<'_, Mlx5>) -> Result<(u32, u32), Refusal> {
        let change = window::KeyChange::of(request)?;
        self.check_size(change.segments())?;
        change.write(self.ring, start, self.qpn);
        Ok((change.segments(), change.key()))
    }
}

impl SendQueue<Mlx5> for Sends {
    type Batch = Batch;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { next: self.next, last: self.next, conditions: self.conditions }
    }

    #[inline(always)]
    fn write(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let (ring, start) = (self.ring, batch.next as usize * BLOCK_BYTES);
        let flags = CONTROL_FLAGS
            [(request.flags() & REQUEST_FLAGS | batch.conditions) as usize % CONTROL_FLAGS.len()];
        let mut conditions = batch.conditions & !AFTER_KEY_CHANGE;
        let (segments, opcode, immediate) = if Opcodes::WINDOW.has(request.opcode()) {
            let (segments, key) = self.write_key_change(start, request)?;
            let completes_as =
                if request.opcode() == IBV_WR_BIND_MW { IBV_WC_BIND_MW } else { IBV_WC_LOCAL_INV };
            ledger.at(batch.next).note.window_opcode.store(completes_as, Relaxed);
            conditions |= AFTER_KEY_CHANGE;
            (segments, opcode::UMR, key)
        } else {
            let operation = OPERATIONS[request.opcode() as usize];
            (
                self.write_transfer((ring, start), request, payload)?,
                operation.opcode,
                operation.immediate(request),
            )
        };
        let control = Control {
            index: (batch.next as u16).into(),
            opcode,
            qpn_segments: (self.qpn | segments).into(),
            flags,
            immediate: immediate.into(),
            ..Default::default()
        };
        ring.block::<64>(start).put(0, control);
        let entry = ledger.at(batch.next);
        entry.set_id(request.id());
        entry.note.done.store(request.ordinal.wrapping_add(1), Relaxed);
        let next = batch.next.wrapping_add(segments.div_ceil(SEGMENTS_PER_BLOCK));
        *batch = Batch { next, last: batch.next, conditions };
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, count: u32, _: &Origin<Mlx5>) -> crate::Result<()> {
        (self.next, self.conditions) = (batch.next, batch.conditions);
        let start = batch.last as usize * BLOCK_BYTES;
        let segments = self.ring.block::<16>(start).get::<Control>(0).qpn_segments.get() & 0xff;
        barrier::to_device();
        self.record.store(RECORD_SEND, (batch.next & 0xffff).to_be());
        self.doorbell.ring(self.ring, start, segments, count == 1);
        Ok(())
    }

    fn reset(&mut self) {
        (self.next, self.conditions) = (0, self.conditions & SIGNAL_ALL);
        self.record.store(RECORD_SEND, 0);
    }
}
