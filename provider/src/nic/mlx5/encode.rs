//! The send WQE encoder.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use zerocopy::FromZeros;

use super::doorbell::Doorbell;
use super::{Mlx5, window};
use crate::heap::SlotsView;
use crate::hw::{Block, Record, Ring, barrier};
use crate::nic::SendQueue;
use crate::nic::connectx::{OPERATIONS, atomic_segments, check_length, data_pointer, remote_address};
use crate::queue::{Entry, Ledger, Origin, Payload, Refusal, Request, Transport};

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

/// By those bits: the third 32-bit word of a control segment, as it lies in memory.
const CONTROL_FLAGS: [u32; 16] = {
    let (mut table, mut bits) = ([0; 16], 0);
    while bits < table.len() as u32 {
        let fence = if bits & AFTER_KEY_CHANGE != 0 { control::SMALL_FENCE } else { 0 };
        let flags = if bits & IBV_SEND_FENCE != 0 { control::FENCE } else { fence }
            | if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        table[bits as usize] = u32::from_ne_bytes([0, 0, 0, flags]);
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
    next: Position,
}

/// Where the next WQE starts, in bytes since the last reset. That is a multiple of 64, and the low bits hold
/// the conditions that the request gets besides its own flags: one word to load, and one to store.
#[derive(Clone, Copy)]
struct Position(usize);

impl Position {
    /// The NIC's block counter.
    #[inline(always)]
    fn block(self) -> u32 {
        (self.0 / BLOCK_BYTES) as u32
    }

    #[inline(always)]
    fn control_flags(self, request_flags: u32) -> u32 {
        CONTROL_FLAGS[((request_flags & REQUEST_FLAGS) as usize | self.0) % CONTROL_FLAGS.len()]
    }

    #[inline(always)]
    fn after(self, segments: u32) -> Self {
        let bytes = (segments as usize * SEGMENT_BYTES + (BLOCK_BYTES - 1)) & !(BLOCK_BYTES - 1);
        Self((self.0 & !(AFTER_KEY_CHANGE as usize)).wrapping_add(bytes))
    }
}

#[derive(Clone, Copy)]
pub struct Batch {
    next: Position,
    /// The first block of the last WQE, and that WQE's size.
    last: Block<64>,
    segments: u32,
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
        let next = Position(if signal_all { SIGNAL_ALL as usize } else { 0 });
        Self { ring, record, doorbell, qpn: qpn << 8, most_segments, next }
    }

    /// A QP that declared few operations has small WQEs, which others may not fit.
    #[inline(always)]
    fn check_size(&self, segments: u32) -> Result<(), Refusal> {
        let fits = segments <= SEGMENTS_PER_BLOCK || segments <= self.most_segments;
        if fits { Ok(()) } else { Err(Refusal::LargerThanWqe) }
    }

    /// Writes the data behind the `header` segments of the WQE in `block`, and returns how many it has then.
    #[inline(always)]
    fn write_payload(
        &self,
        block: Block<64>,
        header: usize,
        payload: Payload<'_>,
        atomic: bool,
    ) -> Result<u32, Refusal> {
        let pointer = |piece: &ibv_sge| {
            data_pointer(&ibv_sge { length: if atomic { 8 } else { piece.length }, ..*piece })
        };
        let (ring, data) = (self.ring, self.ring.offset_of(block) + header * SEGMENT_BYTES);
        let in_block = header < SEGMENTS_PER_BLOCK as usize;
        // To the NIC a length of zero means 2 GiB, so empty pieces are left out.
        match payload {
            Payload::Gather([piece]) if in_block => {
                check_length(piece)?;
                let segments = header as u32 + u32::from(piece.length != 0);
                block.put(header * SEGMENT_BYTES, pointer(piece));
                Ok(segments)
            }
            Payload::Gather(pieces) => {
                self.check_size((header + pieces.len()) as u32)?;
                let mut end = data;
                for piece in pieces {
                    check_length(piece)?;
                    let step = if piece.length != 0 { SEGMENT_BYTES } else { 0 };
                    ring.block::<16>(end).put(0, pointer(piece));
                    end += step;
                }
                Ok((header + (end - data) / SEGMENT_BYTES) as u32)
            }
            Payload::Inline(inline) if inline.length() == 0 => Ok(header as u32),
            Payload::Inline(inline) => {
                // The length takes the first four bytes.
                let last = (inline.length() as usize + 3) / SEGMENT_BYTES;
                self.check_size((header + last + 1) as u32)?;
                ring.block::<16>(data + last * SEGMENT_BYTES).put(0, [0u64; 2]);
                ring.block::<4>(data).store(0, (INLINE_DATA | inline.length()).to_be());
                let mut at = data + 4;
                for piece in inline.pieces() {
                    ring.write_bytes(at, piece);
                    at += piece.len();
                }
                Ok((header + last + 1) as u32)
            }
        }
    }

    /// Writes all of a WQE that moves data but its control segment, and returns its size in segments.
    #[inline(always)]
    fn write_transfer(
        &self,
        block: Block<64>,
        request: Request<'_, Mlx5>,
        payload: Payload<'_>,
    ) -> Result<u32, Refusal> {
        let header = match request.transport {
            Transport::Connected => 1,
            Transport::Xrc => {
                block.put(16, XrcTarget { srq_number: request.target_srq().into(), ..Default::default() });
                2
            }
            Transport::Datagram => {
                let (vector, qpn, qkey) = request.destination()?;
                let mut words: [u64; 6] = zerocopy::transmute!(*vector);
                // Both fields start a word, and are zero in the handle.
                words[offset_of!(AddressVector, qkey) / 8] |= u64::from(qkey.to_be());
                words[offset_of!(AddressVector, remote_qpn) / 8] |= u64::from((qpn | EXTENDED_AV).to_be());
                block.put(16, words);
                return self.write_payload(block, SEGMENTS_PER_BLOCK as usize, payload, false);
            }
        };
        if let (Payload::Gather(_), IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD) =
            (payload, request.opcode())
        {
            let (target, operands) = atomic_segments(request);
            block.put(header * 16, target);
            block.put(header * 16 + 16, operands);
            return self.write_payload(block, header + 2, payload, true);
        }
        // Written whatever the opcode, to save a branch: a SEND's data goes on top of it.
        block.put(header * 16, remote_address(request.remote()));
        let has_remote_address = OPERATIONS[request.opcode() as usize].has_remote_address;
        self.write_payload(block, header + usize::from(has_remote_address), payload, false)
    }

    /// Writes the control segment of a WQE whose other `segments` are in place.
    #[inline(always)]
    fn finish(
        &self,
        batch: &mut Batch,
        request: Request<'_, Mlx5>,
        (block, segments): (Block<64>, u32),
        (opcode, immediate): (u8, impl FnOnce() -> u32),
    ) {
        let position = batch.next;
        *batch = Batch { next: position.after(segments), last: block, segments };
        // The two words of a `Control`, which the compiler would otherwise put together byte by byte.
        let index = u64::from(position.block() as u16);
        let identity = (index << 40 | u64::from(opcode) << 32 | u64::from(self.qpn | segments)).to_be();
        block.put(
            0,
            [
                identity,
                u64::from(immediate().to_be()) << 32 | u64::from(position.control_flags(request.flags())),
            ],
        );
    }

    #[inline(always)]
    fn write_key_change(
        &self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Result<(), Refusal> {
        let (change, start) = (window::KeyChange::of(request)?, batch.next.0);
        self.check_size(change.segments())?;
        change.write(self.ring, start, self.qpn);
        let completes_as = if request.opcode() == IBV_WR_BIND_MW { IBV_WC_BIND_MW } else { IBV_WC_LOCAL_INV };
        ledger.at(batch.next.block()).note.window_opcode.store(completes_as, Relaxed);
        self.finish(
            batch,
            request,
            (self.ring.block(start), change.segments()),
            (opcode::UMR, || change.key()),
        );
        batch.next.0 |= AFTER_KEY_CHANGE as usize;
        Ok(())
    }
}

impl SendQueue<Mlx5> for Sends {
    type Batch = Batch;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { next: self.next, last: self.ring.block(0), segments: 0 }
    }

    #[inline(always)]
    fn write(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let entry = ledger.at(batch.next.block());
        entry.set_id(request.id());
        entry.note.done.store(request.ordinal.wrapping_add(1), Relaxed);
        if request.changes_key() {
            return self.write_key_change(batch, ledger, request);
        }
        let block = self.ring.block(batch.next.0).settled();
        let segments = self.write_transfer(block, request, payload)?;
        let operation = &OPERATIONS[request.opcode() as usize];
        self.finish(batch, request, (block, segments), (operation.opcode, || operation.immediate(request)));
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, count: u32, _: &Origin<Mlx5>) -> crate::Result<()> {
        self.next = batch.next;
        self.ring.block::<64>(batch.next.0).prefetch();
        barrier::to_device();
        self.record.store(RECORD_SEND, (batch.next.block() & 0xffff).to_be());
        self.doorbell.ring(&self.ring, batch.last, batch.segments, count == 1);
        Ok(())
    }

    fn reset(&mut self) {
        self.next.0 &= SIGNAL_ALL as usize;
        self.record.store(RECORD_SEND, 0);
    }
}
