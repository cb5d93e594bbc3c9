//! The send WQE encoder.

use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use zerocopy::FromZeros;

use super::control::{Position, control, remote_or};
use super::doorbell::{Doorbell, SEGMENTS_PER_BLOCK};
use super::{Mlx5, window};
use crate::heap::SlotsView;
use crate::hw::{Block, Record, Ring, Segment, barrier, opaque};
use crate::nic::connectx::{
    Header, POINTER_ORDER, SIZE_BYTE, check_length, data_pointer, header_bytes, immediate, remote_address,
    short_inline, write_remote,
};
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{Entry, Ledger, Ordinary, Origin, Payload, Posting, Refusal, Request, Target, Transport};

/// How many requests are done when this one is. A CQE names only the block at which its WQE starts.
#[derive(FromZeros)]
pub struct Note(AtomicU32);

impl Note {
    /// How many requests a CQE for this one retires in all, unless it is retired already.
    #[inline(always)]
    pub fn retires(&self, ledger: &Ledger<Self>) -> Option<u32> {
        let done = self.0.load(Relaxed);
        ((ledger.retired().wrapping_sub(done) as i32) < 0).then_some(done)
    }
}

/// Binding and invalidating are one opcode to the NIC. Their WQEs have a second block, and in place of an id its
/// entry has the completion's opcode.
#[inline(always)]
pub fn key_change_opcode(ledger: &SlotsView<Entry<Note>>, block: u32) -> &Entry<Note> {
    ledger.at(block.wrapping_add(1))
}

/// A send queue.
#[repr(C)]
pub struct Sends {
    next: Position,
    ring: Ring,
    record: Record,
    doorbell: &'static Doorbell,
    /// The share of the ring that each request may take; at least a block.
    most_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Batch {
    next: Position,
    /// The first block of the last WQE. To give an empty list any would take one more store.
    last: MaybeUninit<Block<64>>,
    /// Its size, if it was posted [`Posting::Alone`]. Other lists have no register for it, and read it back.
    segments: MaybeUninit<u32>,
}

impl Batch {
    #[inline(always)]
    fn ending_with(last: Block<64>, bytes: usize, next: Position, posting: Posting) -> Self {
        let segments = match posting {
            Posting::Alone => MaybeUninit::new((bytes / SEGMENT_BYTES) as u32),
            _ => MaybeUninit::uninit(),
        };
        Self { next, last: MaybeUninit::new(last), segments }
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
        let most_bytes = BLOCK_BYTES.max(most_segments as usize * SEGMENT_BYTES);
        Self { ring, record, doorbell, most_bytes, next: Position::new(qpn, signal_all) }
    }

    /// A QP that declared few operations has small WQEs, which others may not fit.
    #[inline(always)]
    fn check_size(&self, bytes: usize) -> Result<usize, Refusal> {
        if bytes <= self.most_bytes { Ok(bytes) } else { Err(Refusal::LargerThanWqe) }
    }

    /// Notes a request, and returns the first block of its WQE.
    #[inline(always)]
    fn note(
        &self,
        position: Position,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Block<64> {
        // SAFETY: the ledger has an entry for each block.
        let block = unsafe { self.ring.nth(position.block() & ledger.mask(), BLOCK_BYTES) };
        let entry = ledger.entry(position.block(), request.posting);
        entry.set_id(request.id());
        entry.note.0.store(request.ordinal.wrapping_add(1), Relaxed);
        block
    }

    /// Tells the doorbell record of the WQEs before `next`.
    #[inline(always)]
    fn record_up_to(&mut self, next: Position) {
        self.next = next;
        barrier::to_device();
        self.record.store(RECORD_SEND, (next.block() & 0xffff).to_be());
    }

    #[inline(always)]
    fn write_key_change(
        &self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
        change: window::KeyChange,
    ) -> Result<(), Refusal> {
        let (bytes, position) = (self.check_size(change.bytes())?, batch.next);
        let completes_as = if request.opcode() == IBV_WR_BIND_MW { IBV_WC_BIND_MW } else { IBV_WC_LOCAL_INV };
        key_change_opcode(ledger, position.block()).set_id(completes_as.into());
        let block = self.note(position, ledger, request);
        block.set(0, control(request, position, change.key().to_be(), bytes / SEGMENT_BYTES));
        change.write(&self.ring, block, position.qpn() << 8);
        let next = position.after(bytes / BLOCK_BYTES).behind_key_change();
        *batch = Batch::ending_with(block, bytes, next, request.posting);
        Ok(())
    }

    /// Writes data behind a `header` of so many bytes, and returns how many the WQE then has.
    #[inline(always)]
    fn write_payload(
        &self,
        header: usize,
        payload: Payload<'_>,
        request: &Closing<Header>,
    ) -> Result<usize, Refusal> {
        let (block, _) = request.draft.parts();
        let segment = |at: usize| self.ring.block::<16>(self.ring.offset_of(block) + at);
        match payload {
            Payload::Single(piece) => {
                // All of a UD QP's requests have the same header, and room for its SGEs.
                let is_datagram = request.transport == Transport::Datagram;
                let bytes = if is_datagram {
                    header + SEGMENT_BYTES
                } else {
                    self.check_size(header + SEGMENT_BYTES)?
                };
                segment(header).set(0, data_pointer(piece.bytes()));
                Ok(bytes)
            }
            Payload::Gather([]) => Ok(header),
            Payload::Gather(pieces) if !request.thorough => {
                let row = self.ring.row(block, self.check_size(header + size_of_val(pieces))?);
                row.ok_or(Refusal::Uncommon)?.set_sges(header, pieces, POINTER_ORDER).ok_or(Refusal::Uncommon)
            }
            Payload::Gather(pieces) => {
                self.check_size(header + size_of_val(pieces))?;
                let mut bytes = header;
                for piece in pieces {
                    // To the NIC a length of zero means 2 GiB, so empty pieces are left out.
                    if !Ordinary::is(piece.length) {
                        check_length(piece)?;
                        continue;
                    }
                    let sge = Segment::of_sge(piece);
                    segment(bytes)
                        .set(0, data_pointer(if request.odd_atomic { sge.with_word(2, 8) } else { sge }));
                    bytes += SEGMENT_BYTES;
                }
                Ok(bytes)
            }
            Payload::Inline(inline) if inline.length() == 0 => Ok(header),
            Payload::Inline(inline) => {
                let word = (INLINE_DATA | inline.length()).to_be();
                if inline.is_short() {
                    return inline.write_in_block(block, header, word).ok_or(Refusal::Uncommon);
                }
                let bytes = self.check_size(inline.padded_end(header + size_of_val(&word)))?;
                inline.write((self.ring, block, header), Some(word), request.thorough).map(|()| bytes)
            }
        }
    }
}

impl SendQueue<Mlx5> for Sends {
    type Batch = Batch;
    /// Of a WQE that has the size that one segment of data makes.
    type Draft = Header;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { next: self.next, last: MaybeUninit::uninit(), segments: MaybeUninit::uninit() }
    }

    #[inline(always)]
    fn is_at_start(&self, batch: &Batch) -> bool {
        batch.next == self.next
    }

    #[inline(always)]
    fn short_inline(opcode: ibv_wr_opcode) -> usize {
        short_inline(opcode)
    }

    #[inline(always)]
    fn open(
        &mut self,
        batch: Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Result<Header, Refusal> {
        let target = match request.transport {
            Transport::Connected => 0,
            Transport::Xrc => size_of::<XrcTarget>(),
            Transport::Datagram => size_of::<AddressVector>(),
        };
        let control = control(request, batch.next, immediate(request), target / SEGMENT_BYTES).by_now();
        let block = self.note(batch.next, ledger, request);
        block.set(0, control);
        if request.transport == Transport::Datagram {
            return Ok(Header::new(block, BLOCK_BYTES));
        }
        write_remote(block, SEGMENT_BYTES + target, request);
        Ok(Header::new(block, header_bytes(request) + target))
    }

    #[inline(always)]
    fn aim(&mut self, _: &mut Batch, draft: Header, target: Target<'_, Mlx5>) {
        let (block, _) = draft.parts();
        match target {
            Target::Srq(number) => {
                block.put(16, XrcTarget { srq_number: number.into(), ..Default::default() })
            }
            Target::Datagram { address, qpn, qkey } => {
                let [first, second, third] = zerocopy::transmute!(*address);
                let first = Segment::of::<[u32; 4]>(first)
                    .with_word(offset_of!(AddressVector, qkey) / 4, qkey.to_be())
                    .with_word(offset_of!(AddressVector, remote_qpn) / 4, (qpn | EXTENDED_AV).to_be());
                block.set(16, first);
                block.set(32, Segment::of(second));
                block.set(48, Segment::of(third));
            }
        }
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Header>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let (transport, posting, (block, header)) =
            (request.transport, request.posting, request.draft.parts());
        let header = if transport == Transport::Datagram { BLOCK_BYTES } else { header };
        let (bytes, blocks) = match payload {
            Payload::Single(piece) if transport == Transport::Connected || header < BLOCK_BYTES => {
                // SAFETY: the header ends before its block does, as that of a connected QP always does.
                unsafe { request.draft.append(piece.bytes()) };
                // SAFETY: as above.
                unsafe { std::hint::assert_unchecked(header < BLOCK_BYTES) };
                (header + SEGMENT_BYTES, 1)
            }
            Payload::Single(_) => (self.write_payload(BLOCK_BYTES, payload, &request)?, 2),
            _ => {
                let bytes = self.write_payload(header, payload, &request)?;
                // All of the segment, or BlueFlame's load of it would wait for both stores to reach the cache.
                let more = opaque(bytes.wrapping_sub(header + SEGMENT_BYTES)) as u64;
                block.set(
                    0,
                    block
                        .window(0)
                        .plus(Segment::new(more << (8 * SIZE_BYTE as u32 - SEGMENT_BYTES.ilog2()), 0)),
                );
                (bytes, (bytes + BLOCK_BYTES - SEGMENT_BYTES) / BLOCK_BYTES)
            }
        };
        *batch = Batch::ending_with(block, bytes, batch.next.after(blocks), posting);
        Ok(())
    }

    #[inline(always)]
    fn change_key(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Mlx5>,
    ) -> Result<(), Refusal> {
        match window::KeyChange::of(request)? {
            // Each has its own copy of the rest, in which its size is a constant.
            change if request.opcode() == IBV_WR_BIND_MW && change.frees() => {
                std::hint::cold_path();
                self.write_key_change(batch, ledger, request, change.freeing())
            }
            change => self.write_key_change(batch, ledger, request, change),
        }
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, _: &Origin<Mlx5>, unlock: impl FnOnce()) -> Rung {
        self.record_up_to(batch.next);
        // SAFETY: a list that is rung has a request, which was posted as the span says.
        let (last, segments) = unsafe {
            let last = batch.last.assume_init();
            let read_back = || last.load::<u8>(SIZE_BYTE).into();
            (last, if span.posting == Posting::Alone { batch.segments.assume_init() } else { read_back() })
        };
        // One `ibv_wr_complete` serves every shape, so it picks out the commonest here.
        if span.posting == Posting::Revocable
            && span.count == 1
            && (2..=SEGMENTS_PER_BLOCK).contains(&(segments as usize))
        {
            return self.doorbell.ring_short(&self.ring, last, last.segments(), unlock);
        }
        self.doorbell.ring(&self.ring, last, (segments as usize, span.count == 1), unlock)
    }

    /// The commonest WQE stays in registers, from which it goes to the ring and to BlueFlame.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<Note>>,
        (request, piece): (Request<'_, Mlx5>, Ordinary<'_>),
        _: &Origin<Mlx5>,
        unlock: impl FnOnce(),
    ) -> Result<Rung, Refusal> {
        let position = self.next;
        let pointer = data_pointer(piece.bytes());
        let second = remote_or(request.opcode(), remote_address(request.load_remote()), pointer).settled();
        let control = control(request, position, request.immediate(), 0).settled();
        let block = self.note(position, ledger, request);
        block.set(0, control);
        block.set(16, second);
        block.set(32, pointer);
        self.record_up_to(position.after(1));
        Ok(self.doorbell.ring_short(&self.ring, block, [control, second, pointer, Segment::ZERO], unlock))
    }

    fn reset(&mut self) {
        self.next = self.next.reset();
        self.record.store(RECORD_SEND, 0);
    }
}
