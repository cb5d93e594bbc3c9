//! The send WQE encoder.

use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use zerocopy::FromZeros;

use super::doorbell::{Doorbell, SEGMENTS_PER_BLOCK};
use super::{Mlx5, window};
use crate::heap::SlotsView;
use crate::hw::{Block, Record, Ring, Segment, barrier};
use crate::nic::connectx::{Operation, check_length, data_pointer, head, remote_address, write_target};
use crate::nic::{Closing, Rung, SendQueue, Span, post_in_steps};
use crate::queue::{Entry, Ledger, Ordinary, Origin, Payload, Refusal, Request, Transport};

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
#[repr(C)]
pub struct Sends {
    ring: Ring,
    record: Record,
    doorbell: &'static Doorbell,
    /// The QP number, where a control segment has it.
    qpn: u64,
    next: Position,
    /// The share of the ring that each request may take; at least a block.
    most_segments: u32,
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
    /// The first block of the last WQE, and that WQE's size. To give an empty list any would take two more stores.
    last: MaybeUninit<Block<64>>,
    segments: MaybeUninit<u32>,
}

/// A WQE whose control segment waits for its size.
#[derive(Clone, Copy)]
pub struct Draft {
    block: Block<64>,
    /// The control segment's first eight bytes as a number, with the segments so far.
    head: u64,
    /// Its other eight, as they lie in memory.
    options: u64,
}

impl Draft {
    /// The control segment, once the WQE has got `more` segments.
    #[inline(always)]
    fn control(self, more: u32) -> Segment {
        Segment::new((self.head + u64::from(more)).to_be(), self.options)
    }

    /// Writes the control segment of a WQE that has got `more` segments, and so `segments` in all.
    #[inline(always)]
    fn finish(self, batch: &mut Batch, more: u32, segments: u32) {
        self.block.set(0, self.control(more));
        let (last, next) = (MaybeUninit::new(self.block), batch.next.after(segments));
        *batch = Batch { next, last, segments: MaybeUninit::new(segments) };
    }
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
        Self {
            ring,
            record,
            doorbell,
            qpn: (qpn << 8).into(),
            most_segments: most_segments.max(SEGMENTS_PER_BLOCK),
            next,
        }
    }

    /// A QP that declared few operations has small WQEs, which others may not fit.
    #[inline(always)]
    fn check_size(&self, segments: usize) -> Result<(), Refusal> {
        if segments <= self.most_segments as usize { Ok(()) } else { Err(Refusal::LargerThanWqe) }
    }

    /// Notes a request, and returns the first block of its WQE.
    #[inline(always)]
    fn note(&self, position: Position, entry: &Entry<Note>, request: Request<'_, Mlx5>) -> Block<64> {
        entry.set_id(request.id());
        entry.note.done.store(request.ordinal.wrapping_add(1), Relaxed);
        self.ring.block(position.0).settled()
    }

    #[inline(always)]
    fn draft(
        &self,
        position: Position,
        block: Block<64>,
        flags: u32,
        (head, immediate): (u64, u32),
    ) -> Draft {
        Draft {
            block,
            head: u64::from(position.block() as u16) << 40 | self.qpn | head,
            options: u64::from(immediate) << 32 | u64::from(position.control_flags(flags)),
        }
    }

    /// Tells the doorbell record of the WQEs before `next`.
    #[inline(always)]
    fn record_up_to(&mut self, next: Position) {
        self.next = next;
        barrier::to_device();
        self.record.store(RECORD_SEND, (next.block() & 0xffff).to_be());
    }

    /// Writes data from `at` on, behind `header` segments, and returns how many segments it takes.
    #[inline(always)]
    fn write_payload(
        &self,
        at: usize,
        header: usize,
        payload: Payload<'_>,
        request: &Closing<Draft>,
    ) -> Result<usize, Refusal> {
        let ring = self.ring;
        match payload {
            Payload::Single(piece) => {
                self.check_size(header + 1)?;
                ring.block::<16>(at).set(0, data_pointer(Segment::of_fresh_sge(piece.sge())));
                Ok(1)
            }
            Payload::Gather(pieces) if !request.thorough => {
                self.check_size(header + pieces.len())?;
                let pointer =
                    |piece: &ibv_sge| Ordinary::new(piece).map(|_| data_pointer(Segment::of_sge(piece)));
                ring.write_segments(at, pieces, pointer).map(|()| pieces.len()).ok_or(Refusal::Uncommon)
            }
            Payload::Gather(pieces) => {
                self.check_size(header + pieces.len())?;
                let mut end = at;
                for piece in pieces {
                    // To the NIC a length of zero means 2 GiB, so empty pieces are left out.
                    if Ordinary::new(piece).is_none() {
                        check_length(piece)?;
                        continue;
                    }
                    let sge = Segment::of_sge(piece);
                    ring.block::<16>(end)
                        .set(0, data_pointer(if request.odd_atomic { sge.with_word(2, 8) } else { sge }));
                    end += SEGMENT_BYTES;
                }
                Ok((end - at) / SEGMENT_BYTES)
            }
            Payload::Inline(inline) if inline.length() == 0 => Ok(0),
            Payload::Inline(inline) => {
                // The length takes the first four bytes.
                let last = (inline.length() as usize + 3) / SEGMENT_BYTES;
                self.check_size(header + last + 1)?;
                ring.block::<16>(at + last * SEGMENT_BYTES).set(0, Segment::ZERO);
                ring.block::<16>(at).store(0, (INLINE_DATA | inline.length()).to_be());
                ring.write_pieces(at + 4, inline.pieces(), request.thorough)
                    .then_some(last + 1)
                    .ok_or(Refusal::Uncommon)
            }
        }
    }
}

impl SendQueue<Mlx5> for Sends {
    type Batch = Batch;
    type Draft = Draft;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { next: self.next, last: MaybeUninit::uninit(), segments: MaybeUninit::uninit() }
    }

    #[inline(always)]
    fn open(
        &mut self,
        batch: Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Result<Draft, Refusal> {
        let block = self.note(batch.next, ledger.at(batch.next.block()), request);
        let addressing = match request.transport {
            Transport::Connected => {
                write_target(block, 16, request);
                0
            }
            Transport::Xrc => {
                block.put(16, XrcTarget { srq_number: request.target_srq().into(), ..Default::default() });
                write_target(block, 32, request);
                1
            }
            Transport::Datagram => {
                let (vector, qpn, qkey) = request.destination()?;
                let [first, second, third] = zerocopy::transmute!(*vector);
                let first = Segment::of::<[u32; 4]>(first)
                    .with_word(offset_of!(AddressVector, qkey) / 4, qkey.to_be())
                    .with_word(offset_of!(AddressVector, remote_qpn) / 4, (qpn | EXTENDED_AV).to_be());
                block.set(16, first);
                block.set(32, Segment::of(second));
                block.set(48, Segment::of(third));
                3
            }
        };
        let operation = Operation::of(request);
        Ok(self.draft(
            batch.next,
            block,
            request.flags(),
            (operation.head + addressing, operation.immediate(request)),
        ))
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Draft>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let Closing { draft, transport, .. } = request;
        // The masks change nothing, but tell the compiler how large a header can be.
        let header = match transport {
            Transport::Connected => draft.head as usize & 3,
            Transport::Xrc => draft.head as usize & 7,
            Transport::Datagram => SEGMENTS_PER_BLOCK as usize,
        };
        let more = match payload {
            Payload::Single(piece) if header < SEGMENTS_PER_BLOCK as usize => {
                draft.block.set(header * SEGMENT_BYTES, data_pointer(Segment::of_fresh_sge(piece.sge())));
                // SAFETY: a header has the control segment.
                unsafe { std::hint::assert_unchecked(header != 0) };
                1
            }
            _ => {
                let at = (batch.next.0 & !(BLOCK_BYTES - 1)) + header * SEGMENT_BYTES;
                self.write_payload(at, header, payload, &request)?
            }
        };
        draft.finish(batch, more as u32, (header + more) as u32);
        Ok(())
    }

    #[inline(always)]
    fn change_key(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Result<(), Refusal> {
        let (change, entry) = (window::KeyChange::of(request)?, ledger.at(batch.next.block()));
        self.check_size(change.segments() as usize)?;
        let completes_as = if request.opcode() == IBV_WR_BIND_MW { IBV_WC_BIND_MW } else { IBV_WC_LOCAL_INV };
        entry.note.window_opcode.store(completes_as, Relaxed);
        let block = self.note(batch.next, entry, request);
        change.write(self.ring, batch.next.0, self.qpn as u32);
        let draft =
            self.draft(batch.next, block, request.flags(), (head(opcode::UMR, 0), change.key().to_be()));
        draft.finish(batch, change.segments(), change.segments());
        batch.next.0 |= AFTER_KEY_CHANGE as usize;
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, _: &Origin<Mlx5>, unlock: impl FnOnce()) -> Rung {
        // SAFETY: a list that is rung has a request.
        let (last, segments) = unsafe { (batch.last.assume_init(), batch.segments.assume_init()) };
        self.record_up_to(batch.next);
        self.doorbell.ring(&self.ring, last, segments, span.count == 1, unlock)
    }

    /// The commonest WQE stays in registers, from which it goes to the ring and to BlueFlame.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<Note>>,
        (request, piece): (Request<'_, Mlx5>, Ordinary<'_>),
        origin: &Origin<Mlx5>,
        unlock: impl FnOnce(),
    ) -> Result<Rung, Refusal> {
        if request.transport != Transport::Connected {
            return post_in_steps(self, ledger, (request, piece), origin, unlock);
        }
        let (position, operation) = (self.next, Operation::of(request));
        let pointer = data_pointer(Segment::of_fresh_sge(piece.sge()));
        let second = operation.target_or(remote_address(request.remote()), pointer).settled();
        let block = self.note(position, ledger.at(position.block()), request);
        block.set(32, pointer);
        block.set(16, second);
        let draft =
            self.draft(position, block, request.flags(), (operation.head, operation.immediate(request)));
        let (control, segments) = (draft.control(1), (draft.head as u32 & 3) + 1);
        block.set(0, control);
        self.record_up_to(position.after(segments));
        Ok(self.doorbell.ring_short(
            &self.ring,
            block,
            ([control, second, pointer, Segment::ZERO], segments),
            unlock,
        ))
    }

    fn reset(&mut self) {
        self.next.0 &= SIGNAL_ALL as usize;
        self.record.store(RECORD_SEND, 0);
    }
}
