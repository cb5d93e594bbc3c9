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
use super::slots::{INLINE_HEADER, Slots};
use crate::heap::SlotsView;
use crate::hw::{Block, Guard, QueueLock, Register, Segment, align_function, barrier, by_now, opaque};
use crate::nic::connectx::*;
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{
    Done, Entry, KINDS, Opcodes, Origin, Payload, Posting, Refusal, Request, Target, Transport,
};

const SIZE_SHIFT: usize = 8 * SIZE_BYTE;
/// Where a template has the flags of the second half.
const FLAGS_SHIFT: u32 = 8;

/// For each kind of request, the first half of its control segment as that lies in memory, with the size of the segments
/// before any data. The flags lie in a byte that is zero there, so that one load serves.
const TEMPLATES: [u64; KINDS] = {
    let (mut table, mut kind) = ([0; KINDS], 0);
    while kind < KINDS {
        let (verb, bits) = (kind as u32 / 8, kind as u32 % 8);
        let segments = (size_of::<(Control, BindWindow)>() / SEGMENT_BYTES) as u8;
        let Operation { opcode, segments, .. } = match verb {
            IBV_WR_BIND_MW => Operation { opcode: opcode::BIND, segments, has_immediate: false },
            IBV_WR_LOCAL_INV => {
                Operation { opcode: opcode::LOCAL_INVALIDATE, segments, has_immediate: false }
            }
            _ => OPERATIONS[verb as usize],
        };
        let size = segments as u32 | if bits & IBV_SEND_FENCE != 0 { FENCE } else { 0 };
        let flags = if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 }
            | if Opcodes::WINDOW.has(verb) { control::STRONG_ORDER } else { 0 };
        table[kind] = (size as u64) << SIZE_SHIFT
            | (opcode as u64) << (8 * OPCODE_BYTE)
            | (flags as u64) << FLAGS_SHIFT;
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

/// The first byte of the last WQE, or its second if the NIC could start on that with nothing else, which is when BlueFlame
/// pays. To give an empty list any would take one more store.
#[derive(Clone, Copy)]
pub struct Batch(MaybeUninit<Block<1>>);

impl Batch {
    #[inline(always)]
    fn ending_with(last: Block<64>, is_self_contained: bool) -> Self {
        // SAFETY: a send ring starts a page, or follows a receive ring of larger slots.
        Self(MaybeUninit::new(unsafe { last.tagged(is_self_contained.into()) }))
    }
}

/// A WQE that waits for its data.
#[derive(Clone, Copy)]
pub struct Draft {
    block: Block<64>,
    /// Its first eight bytes, with the segments so far.
    head: u64,
}

impl Sends {
    pub fn new(nic: &'static Mlx4, slots: Slots, qpn: u32) -> Self {
        let (doorbell, blueflame) = (nic.send_doorbell, nic.blueflame.as_deref());
        Self { slots, qpn: (qpn << 8).to_be(), doorbell, blueflame }
    }

    /// Notes a request, and writes the second half of its control segment.
    #[inline(always)]
    fn draft(&self, ledger: &SlotsView<Entry<Done>>, request: Request<'_, Mlx4>) -> Draft {
        let (ordinal, mask) = (request.ordinal, ledger.mask());
        let template = by_now(TEMPLATES[request.kind(request.flags() | self.slots.flags())] as usize) as u64;
        let owner = u64::from(
            if request.posting.defers() { !ledger.lap(ordinal) } else { ledger.lap(ordinal) } as u8 & OWNER,
        );
        let template = by_now((template | owner) as usize) as u64;
        // SAFETY: the ledger has an entry for each slot.
        let block = unsafe { self.slots.slot(ordinal & mask) };
        if request.posting == Posting::Alone {
            self.slots.prefetch_behind(block);
        }
        ledger.entry(ordinal, request.posting).post(request.id(), ordinal);
        let (flags, immediate) =
            (template & 0xff << FLAGS_SHIFT, immediate(request) & Opcodes::WITH_WORD.mask(request.opcode()));
        block.store(offset_of!(Control, srq_flags), u64::from(immediate) << 32 | flags << (24 - FLAGS_SHIFT));
        Draft { block, head: by_now((template ^ flags) as usize) as u64 }
    }

    /// Writes the first half of a control segment, which makes the WQE the NIC's unless `posting` defers that.
    #[inline(always)]
    fn finish(&self, Draft { block, head }: Draft, posting: Posting) {
        if !posting.defers() {
            barrier::to_device();
        }
        block.store(0, head);
        if !posting.defers() && posting == Posting::InList {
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
                block.store(0, block.load::<u8>(0) ^ OWNER);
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
        // SAFETY: a list that is rung has a request, and so a tagged block.
        let (last, is_self_contained) = unsafe { batch.0.assume_init().untagged() };
        if span.posting != Posting::Alone {
            self.slots.prefetch_behind(last);
        }
        // A list's loop marks no read, since only a list of one can be pushed.
        let is_read = || span.posting == Posting::InList && last.load::<u8>(OPCODE_BYTE) == opcode::READ;
        if span.count == 1 && (is_self_contained != 0 || is_read()) {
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
        Batch(MaybeUninit::uninit())
    }

    #[inline(always)]
    fn is_at_start(&self, _: &Batch) -> bool {
        true
    }

    #[inline(always)]
    fn short_inline(opcode: ibv_wr_opcode) -> usize {
        BLOCK_BYTES - header_bytes(opcode) - INLINE_HEADER
    }

    #[inline(always)]
    fn open(
        &mut self,
        _: Batch,
        ledger: &SlotsView<Entry<Done>>,
        request: Request<'_, Mlx4>,
    ) -> Result<Draft, Refusal> {
        let mut draft = self.draft(ledger, request);
        if request.transport == Transport::Datagram {
            draft.head += ((size_of::<AddressVector>() / SEGMENT_BYTES) as u64) << SIZE_SHIFT;
        } else {
            write_remote(draft.block, SEGMENT_BYTES, request);
        }
        Ok(draft)
    }

    #[inline(always)]
    fn aim(&mut self, _: &mut Batch, Draft { block, .. }: Draft, target: Target<'_, Mlx4>) {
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
        let Closing { draft: Draft { block, head }, transport, posting, thorough, odd_atomic, .. } = request;
        let (is_datagram, defers) = (transport == Transport::Datagram, posting.defers());
        let at = match request.opcode {
            _ if is_datagram => BLOCK_BYTES,
            Some(opcode) => header_bytes(opcode),
            None => (head >> SIZE_SHIFT) as usize % 4 * SEGMENT_BYTES,
        };
        // SAFETY: the control segment comes first.
        unsafe { std::hint::assert_unchecked(at != 0) };
        let sized = |segments: usize| head + ((segments as u64) << SIZE_SHIFT);
        let (head, holds_data) = match payload {
            Payload::Single(piece) => {
                self.slots.write_pointer(block, at, data_pointer(piece.bytes()), defers)?;
                (sized(1), false)
            }
            Payload::Gather(pieces) if odd_atomic && pieces.len() != 1 => return Err(Refusal::AtomicOperand),
            Payload::Gather([]) => (head, at == 2 * SEGMENT_BYTES),
            Payload::Gather(pieces) => {
                // Before the loop, which so needs one register less.
                let head = opaque(sized(pieces.len()) as usize) as u64;
                self.slots.write_sges(block, at, pieces, (thorough, defers))?;
                (head, false)
            }
            Payload::Inline(inline) if inline.length() == 0 => (head, false),
            Payload::Inline(inline) => (sized(self.slots.write_inline(block, at, inline, defers)?), true),
        };
        self.finish(Draft { block, head }, posting);
        let is_read =
            posting != Posting::InList && !is_datagram && head.to_le_bytes()[OPCODE_BYTE] == opcode::READ;
        *batch = Batch::ending_with(block, holds_data || is_read);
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
        Self::write_key_change(draft.block, request)?;
        if request.transport == Transport::Xrc {
            self.aim(batch, draft, Target::Srq(request.target_srq()));
        }
        self.finish(draft, request.posting);
        *batch = Batch::ending_with(draft.block, false);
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
