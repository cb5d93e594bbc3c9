//! The send WQE encoder.
//!
//! The NIC reads the ring ahead of the doorbell, block by block and in any order. It runs a WQE whose owner
//! bit is that of the lap, unless a later block of it starts with the stamp. So each block's first word is written
//! last, and the owner bit after those. A list that [`Posting::defers`] withholds both until it is published, and needs
//! no undoing if it is given up.

use std::mem::{MaybeUninit, offset_of};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::slots::Slots;
use crate::heap::SlotsView;
use crate::hw::{Block, Guard, QueueLock, Register, Segment, align_function, barrier, opaque};
use crate::nic::connectx::*;
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{
    Done, Entry, KINDS, Opcodes, Origin, Payload, Posting, Refusal, Request, Target, Transport,
};

const SIZE_SHIFT: usize = 8 * SIZE_BYTE;
const FLAGS_BYTE: usize = offset_of!(Control, srq_flags) + 3;

/// They are given the immediate data, and any ones in the first byte for an owner bit.
const TEMPLATES: [Template; KINDS] = {
    let (mut table, mut kind) = ([Template { keep: [0; 16], set: [0; 16] }; KINDS], 0);
    while kind < KINDS {
        let (verb, bits) = (kind as u32 / 8, kind as u32 % 8);
        let segments = (size_of::<(Control, BindWindow)>() / SEGMENT_BYTES) as u8;
        let operation = match verb {
            IBV_WR_BIND_MW => Operation { opcode: opcode::BIND, segments },
            IBV_WR_LOCAL_INV => Operation { opcode: opcode::LOCAL_INVALIDATE, segments },
            _ => OPERATIONS[verb as usize],
        };
        table[kind] = Template::new(verb, operation);
        let Template { keep, set } = &mut table[kind];
        [keep[0], keep[1], keep[2], keep[3]] = [OWNER, 0, 0, 0];
        set[SIZE_BYTE] |= if bits & IBV_SEND_FENCE != 0 { FENCE as u8 } else { 0 };
        set[FLAGS_BYTE] = (if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 }
            | if Opcodes::WINDOW.has(verb) { control::STRONG_ORDER } else { 0 })
            as u8;
        kind += 1;
    }
    table
};

/// A send queue.
#[repr(C)]
pub struct Sends {
    /// The QP number, as a doorbell has it.
    qpn: u32,
    doorbell: Register,
    blueflame: Option<&'static QueueLock<BlueFlame>>,
    slots: Slots,
}

/// The last WQE, and whether BlueFlame pays for it. To give an empty list any would take one more store.
#[derive(Clone, Copy)]
pub struct Batch {
    /// Its first byte, or its second if it holds all of its data: a list has no register to spare.
    last: MaybeUninit<Block<1>>,
    /// If it was posted [`Posting::Alone`], this says so instead, and also if it is a read.
    is_pushed: MaybeUninit<bool>,
}

impl Batch {
    #[inline(always)]
    fn end_with(&mut self, last: Block<64>, is_pushed: bool, posting: Posting) {
        let is_alone = posting == Posting::Alone;
        // SAFETY: a send ring starts a page, or follows a receive ring of larger slots.
        self.last.write(unsafe { last.tagged((is_pushed && !is_alone).into()) });
        if is_alone {
            self.is_pushed.write(is_pushed);
        }
    }
}

/// A WQE that waits for its data. It has the size that one segment of that makes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Draft {
    header: Header,
    /// Its first eight bytes, which are not stored yet. If its posting defers they are, with the owner bit of the lap before.
    head: MaybeUninit<u64>,
}

impl Sends {
    pub fn new(nic: &'static Mlx4, slots: Slots, qpn: u32) -> Self {
        let (doorbell, blueflame) = (nic.send_doorbell, nic.blueflame.as_deref());
        Self { slots, qpn: (qpn << 8).to_be(), doorbell, blueflame }
    }

    /// Notes a request, and writes its control segment.
    #[inline(always)]
    fn draft(&self, ledger: &SlotsView<Entry<Done>>, request: Request<'_, Mlx4>) -> Draft {
        let (ordinal, mask) = (request.ordinal, ledger.mask());
        let is_datagram = request.transport == Transport::Datagram;
        let more = if is_datagram { size_of::<AddressVector>() / SEGMENT_BYTES } else { 0 };
        let (lap, defers) = (ordinal & mask.wrapping_add(1), request.posting.defers());
        let owner = (if defers { lap.wrapping_sub(1) } else { lap.wrapping_neg() }) >> 24;
        let given = Segment::new(owner.into(), 0).with_word(3, immediate(request));
        let control =
            TEMPLATES[request.kind(request.flags() | self.slots.flags())].control(given, more).by_now();
        // SAFETY: the ledger has an entry for each slot.
        let block = unsafe { self.slots.slot(ordinal & mask) };
        if request.posting == Posting::Alone {
            self.slots.prefetch_behind(block);
        }
        ledger.entry(ordinal, request.posting).post(request.id(), ordinal);
        let head = if defers {
            block.set(0, control);
            MaybeUninit::uninit()
        } else {
            block.store(8, control.half(1));
            MaybeUninit::new(control.half(0))
        };
        let bytes = if is_datagram { BLOCK_BYTES } else { header_bytes(request) };
        Draft { header: Header::new(block, bytes), head }
    }

    /// Adds to the size of a WQE, if there are `more` segments, and makes it the NIC's unless `posting` defers that.
    #[inline(always)]
    fn finish(&self, Draft { header, head }: Draft, more: Option<usize>, posting: Posting) {
        let (block, _) = header.parts();
        let sized = |head: u64| head.wrapping_add((more.unwrap_or(0) as u64) << SIZE_SHIFT);
        if posting.defers() {
            return more.map_or((), |_| block.store(0, sized(block.load(0))));
        }
        barrier::to_device();
        // SAFETY: a request is opened and closed with the same posting.
        block.store(0, sized(unsafe { head.assume_init() }));
        if posting == Posting::InList {
            self.slots.stamp_ahead_of(block);
        }
    }

    /// Writes the segment of a bind or an invalidation.
    #[inline(always)]
    fn write_key_change(block: Block<64>, request: Request<'_, Mlx4>) -> Result<(), Refusal> {
        if request.opcode() == IBV_WR_LOCAL_INV {
            block.put(16, LocalInvalidate { key: request.immediate().into(), ..Default::default() });
            return Ok(());
        }
        let wanted = request.bind()?;
        let moved = |asked: u32, bit: u32| (wanted.access & asked) * (bit / asked);
        let access = moved(IBV_ACCESS_REMOTE_READ, bind::REMOTE_READ)
            | moved(IBV_ACCESS_REMOTE_WRITE, bind::REMOTE_WRITE)
            | moved(IBV_ACCESS_REMOTE_ATOMIC, bind::ATOMIC);
        let kind = if wanted.window_type == IBV_MW_TYPE_2 { bind::TYPE_2 } else { 0 };
        let base = moved(IBV_ACCESS_ZERO_BASED, bind::ZERO_BASED);
        let segment = BindWindow {
            access: access.into(),
            flags: (kind | base).into(),
            new_rkey: wanted.new_rkey.into(),
            region_lkey: wanted.region_lkey.into(),
            ..Default::default()
        };
        // Eight bytes at a time is quickest, and BlueFlame never reads these back.
        let [rights, keys, ..]: [u64; 4] = zerocopy::transmute!(segment);
        block.store(16, rights);
        block.store(16 + offset_of!(BindWindow, new_rkey), keys);
        block.store(16 + offset_of!(BindWindow, address), wanted.address.to_be());
        block.store(16 + offset_of!(BindWindow, length), wanted.length.to_be());
        Ok(())
    }

    /// Gives the NIC what it lacks of a list whose last WQE is in `last`, and rings the doorbell.
    #[inline(always)]
    fn ring_register<const STAMPS: bool>(&self, last: Block<64>, Span { count, end, posting }: Span) {
        if posting.defers() {
            let hand_over = |block: Block<64>| {
                if STAMPS {
                    self.slots.replace_stamps(block);
                }
                block.store(0, block.load::<u32>(0) ^ u32::from(OWNER));
            };
            barrier::to_device();
            let (mut ordinal, place) = (end.wrapping_sub(count), self.slots.places());
            while ordinal != end.wrapping_sub(1) {
                let block = place(ordinal);
                hand_over(block);
                if STAMPS {
                    self.slots.stamp_ahead_of(block);
                }
                ordinal = opaque(ordinal.wrapping_add(1) as usize) as u32;
            }
            hand_over(last);
        }
        barrier::to_device();
        self.doorbell.write32(self.qpn);
        // Behind the doorbell, which then waits for no cache line that these stores need.
        if STAMPS && (posting.defers() || posting == Posting::Alone) {
            self.slots.stamp_ahead_of(last);
        }
    }

    #[inline(never)]
    fn ring_with_stamps<const DEFERS: bool>(
        &self,
        last: Block<64>,
        count: u32,
        end: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        align_function();
        self.ring_register::<true>(last, Span { count, end, posting: Self::posting(DEFERS) });
        unlock();
        Rung::out_of_line()
    }

    /// Apart, because its loop needs registers that a single request would have to save too.
    #[inline(never)]
    fn ring_list(&self, last: Block<64>, count: u32, end: u32, unlock: impl FnOnce()) -> Rung {
        align_function();
        if self.slots.have_stamps() {
            return self.ring_with_stamps::<true>(last, count, end, unlock);
        }
        self.ring_register::<false>(last, Span { count, end, posting: Posting::Revocable });
        unlock();
        Rung::out_of_line()
    }

    /// For a function that is not inlined. To stamp twice does no harm.
    #[inline(always)]
    const fn posting(defers: bool) -> Posting {
        if defers { Posting::Revocable } else { Posting::Alone }
    }

    /// Hands over the only request of a list through BlueFlame, if it fits.
    #[inline(never)]
    fn push<const DEFERS: bool>(&self, block: Block<64>, end: u32, unlock: impl FnOnce()) -> Rung {
        align_function();
        let Some(register) = self.blueflame else {
            return self.ring_with_stamps::<DEFERS>(block, 1, end, unlock);
        };
        match register.lock_if_owner() {
            Some(register) => self.push_locked::<DEFERS>(register, block, end, unlock),
            None => self.push_without_bias::<DEFERS>(register, block, end, unlock),
        }
    }

    #[cold]
    #[inline(never)]
    fn push_without_bias<const DEFERS: bool>(
        &self,
        register: &QueueLock<BlueFlame>,
        block: Block<64>,
        end: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        self.push_locked::<DEFERS>(register.lock(), block, end, unlock)
    }

    #[inline(always)]
    fn push_locked<const DEFERS: bool>(
        &self,
        register: Guard<'_, BlueFlame>,
        block: Block<64>,
        end: u32,
        unlock: impl FnOnce(),
    ) -> Rung {
        let segments = Slots::segments(block);
        if !register.takes(segments) {
            drop(register);
            return self.ring_with_stamps::<DEFERS>(block, 1, end, unlock);
        }
        if DEFERS {
            barrier::to_device();
            if segments > BLOCK_BYTES / SEGMENT_BYTES {
                self.slots.replace_stamps(block);
            }
        }
        let index = (opaque(end as usize) as u32).wrapping_sub(1) << 16;
        let owner = if DEFERS { OWNER.into() } else { 0 };
        let half = block.load::<u64>(0) ^ (u64::from(index.to_be() << 8 | owner) | u64::from(self.qpn) << 32);
        block.store(0, half);
        // By halves, as it was stored.
        let head = Segment::new(half, block.load(8));
        // SAFETY: the guard is the register's, and the closing barrier comes before its unlock. The size is within the slot.
        unsafe { register.write_whole((block, head), segments, |block| block.at(BLOCK_BYTES)) };
        drop(register);
        self.slots.stamp_ahead_of(block);
        unlock();
        Rung::out_of_line()
    }

    #[inline(always)]
    fn ring_as<const DEFERS: bool>(&self, batch: Batch, span: Span, unlock: impl FnOnce()) -> Rung {
        // SAFETY: a list that is rung has a request, which was posted as the span says.
        let (last, is_pushed) = unsafe {
            let (last, tag) = batch.last.assume_init().untagged();
            (last, if span.posting == Posting::Alone { batch.is_pushed.assume_init() } else { tag != 0 })
        };
        if span.posting != Posting::Alone {
            self.slots.prefetch_behind(last);
        }
        // BlueFlame pays if the NIC can start on the WQE with nothing else.
        if span.count == 1
            && (is_pushed || span.posting != Posting::Alone && last.load::<u8>(OPCODE_BYTE) == opcode::READ)
        {
            std::hint::cold_path();
            return self.push::<DEFERS>(last, span.end, unlock);
        }
        if !DEFERS {
            self.ring_register::<true>(last, span);
        } else if span.count == 1 && !self.slots.have_stamps() {
            self.ring_register::<false>(last, Span { count: 1, ..span });
        } else if span.count == 1 {
            self.ring_register::<true>(last, Span { count: 1, ..span });
        } else {
            return self.ring_list(last, span.count, span.end, unlock);
        }
        unlock();
        Rung(0)
    }
}

impl SendQueue<Mlx4> for Sends {
    type Batch = Batch;
    type Draft = Draft;

    #[inline(always)]
    fn begin(&self) -> Batch {
        Batch { last: MaybeUninit::uninit(), is_pushed: MaybeUninit::uninit() }
    }

    #[inline(always)]
    fn is_at_start(&self, _: &Batch) -> bool {
        true
    }

    #[inline(always)]
    fn short_inline(opcode: ibv_wr_opcode) -> usize {
        short_inline(opcode)
    }

    #[inline(always)]
    fn open(
        &mut self,
        _: Batch,
        ledger: &SlotsView<Entry<Done>>,
        request: Request<'_, Mlx4>,
    ) -> Result<Draft, Refusal> {
        let draft = self.draft(ledger, request);
        if request.transport != Transport::Datagram {
            write_remote(draft.header.parts().0, SEGMENT_BYTES, request);
        }
        Ok(draft)
    }

    #[inline(always)]
    fn aim(&mut self, _: &mut Batch, draft: Draft, target: Target<'_, Mlx4>) {
        let (block, _) = draft.header.parts();
        match target {
            Target::Srq(number) => block.set_bits(offset_of!(Control, srq_flags), (number << 8).to_be()),
            Target::Datagram { address, qpn, qkey } => {
                const { assert!(offset_of!(AddressVector, remote_qpn) == 32) };
                let [first, second, [_, link]]: [[u64; 2]; 3] = zerocopy::transmute!(*address);
                block.set(16, Segment::of(first));
                block.set(32, Segment::of(second));
                block.store(48, qpn.to_be());
                block.store(52, qkey.to_be());
                block.store(56, link);
            }
        }
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Draft>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let Closing { draft, transport, posting, thorough, odd_atomic, .. } = request;
        let ((block, at), defers) = (draft.header.parts(), posting.defers());
        let in_place_of_one = |segments: usize| Some(segments.wrapping_sub(1));
        let at = if transport == Transport::Datagram { BLOCK_BYTES } else { at };
        // SAFETY: only a datagram's header fills its block.
        unsafe { std::hint::assert_unchecked(transport == Transport::Datagram || at < BLOCK_BYTES) };
        let (more, holds_data) = match payload {
            Payload::Single(piece) if transport == Transport::Datagram => {
                self.slots.write_in_second_block(block, data_pointer(piece.bytes()), defers)?;
                (None, false)
            }
            Payload::Single(piece) => {
                // SAFETY: as above.
                unsafe { draft.header.append(piece.bytes()) };
                (None, false)
            }
            Payload::Gather(pieces) if odd_atomic && pieces.len() != 1 => return Err(Refusal::AtomicOperand),
            Payload::Gather([]) => (in_place_of_one(0), at == 2 * SEGMENT_BYTES),
            Payload::Gather(pieces) => {
                self.slots.write_sges(block, at, pieces, (thorough, defers))?;
                (in_place_of_one(pieces.len()), false)
            }
            Payload::Inline(inline) if inline.length() == 0 => (in_place_of_one(0), false),
            Payload::Inline(inline) => {
                (in_place_of_one(self.slots.write_inline(block, at, inline, defers)?), true)
            }
        };
        self.finish(draft, more, posting);
        let is_read = posting == Posting::Alone && request.opcode == Some(IBV_WR_RDMA_READ);
        batch.end_with(block, holds_data || is_read, posting);
        Ok(())
    }

    #[inline(always)]
    fn change_key(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Done>>,
        request: Request<'_, Mlx4>,
    ) -> Result<(), Refusal> {
        let draft = self.draft(ledger, request);
        let (block, _) = draft.header.parts();
        Self::write_key_change(block, request)?;
        if request.transport == Transport::Xrc {
            self.aim(batch, draft, Target::Srq(request.target_srq()));
        }
        self.finish(draft, None, request.posting);
        batch.end_with(block, false, request.posting);
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, _: &Origin<Mlx4>, unlock: impl FnOnce()) -> Rung {
        // The constant keeps the other form out of a build that never runs it.
        if !barrier::TO_DEVICE_IS_FREE || span.posting.defers() {
            self.ring_as::<true>(batch, span, unlock)
        } else {
            self.ring_as::<{ !barrier::TO_DEVICE_IS_FREE }>(batch, span, unlock)
        }
    }

    fn reset(&mut self) {
        self.slots.reset();
    }
}
