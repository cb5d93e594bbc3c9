//! The send WQE encoder.
//!
//! The NIC may run a WQE as soon as its owner bit says so, before any doorbell. So each WQE is written with the bit of
//! the lap before, which is turned last, behind a barrier. In a list that [`defers`], ringing turns them all.

use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::data::{FIRST_EXTENDED, LENGTH, Overflow, SGES_AND_NUMBER, SOURCE_PORT};
use super::flush::State;
use super::{Hns, sge};
use crate::heap::SlotsView;
use crate::hw::{Block, NO, Record, Register, Ring, Segment, barrier, opaque};
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{
    Done, Entry, KINDS, Opcodes, Ordinary, Origin, Payload, Posting, Refusal, Request, Target, Transport,
};

/// A request with this bit in its Q_Key uses the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// The NIC's opcodes, by `IBV_WR_*`.
const OPCODES: [u32; 16] = {
    let mut table = [opcode::SEND; 16];
    table[IBV_WR_SEND_WITH_IMM as usize] = opcode::SEND_IMMEDIATE;
    table[IBV_WR_SEND_WITH_INV as usize] = opcode::SEND_INVALIDATE;
    table[IBV_WR_RDMA_WRITE as usize] = opcode::WRITE;
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = opcode::WRITE_IMMEDIATE;
    table[IBV_WR_RDMA_READ as usize] = opcode::READ;
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = opcode::COMPARE_SWAP;
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = opcode::FETCH_ADD;
    table
};

/// The operations other than atomics that name remote memory.
const REMOTE: Opcodes = Opcodes::WRITE.and(Opcodes::READ);

/// The `IBV_WR_*` that an opcode of the NIC's was made from.
pub fn verbs_opcode(opcode: u32) -> Option<ibv_wr_opcode> {
    (0..=IBV_WR_SEND_WITH_INV).find(|&verb| OPCODES[verb as usize] == opcode)
}

/// What a kind of request does to the first two segments of a WQE of one SGE.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Template {
    /// Of the first, which is given its owner bit and the immediate data. In place of the length, all ones if the
    /// request is [`REMOTE`].
    keep: [u32; 4],
    set: [u32; 4],
}

const TEMPLATES: [Template; KINDS] = {
    let (mut table, mut kind) = ([Template { keep: [0; 4], set: [0; 4] }; KINDS], 0);
    while kind < KINDS {
        let (verb, flags) = (kind as u32 / 8, kind as u32 % 8);
        let control = OPCODES[kind / 8]
            | if flags & IBV_SEND_FENCE != 0 { control::STRONG_ORDER } else { 0 }
            | if flags & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if flags & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        let keep = [control::OWNER, REMOTE.mask(verb), Opcodes::WITH_WORD.mask(verb), 0];
        table[kind] = Template { keep, set: [control, 0, 0, 1 << 24] };
        kind += 1;
    }
    table
};

impl Template {
    #[inline(always)]
    fn of(request: Request<'_, Hns>) -> &'static Self {
        let ignored = if request.transport == Transport::Datagram { IBV_SEND_FENCE } else { 0 };
        &TEMPLATES[request.kind(request.flags() & !ignored)]
    }

    /// The first segment, with no length and the owner bit of the lap before.
    #[inline(always)]
    fn head(&self, ledger: &SlotsView<Entry<Done>>, request: Request<'_, Hns>) -> Segment {
        let (is_key, word) = (request.opcode() == IBV_WR_SEND_WITH_INV, request.immediate());
        let lap = (request.ordinal & ledger.mask().wrapping_add(1)).wrapping_neg();
        let given = Segment::new(lap.into(), 0).with_word(2, if is_key { word.to_be() } else { word });
        let placed = given.pick([3, NO, NO, NO, NO, NO, NO, NO, 11, 10, 9, 8, NO, NO, NO, NO]).settled();
        placed.and(Segment::of(self.keep)).or(Segment::of(self.set)).by_now()
    }

    /// The second segment of a request that is no atomic and no datagram.
    #[inline(always)]
    fn remote(&self, request: Request<'_, Hns>, extended: u32) -> Segment {
        let remote =
            request.load_remote().pick([NO, NO, NO, NO, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 6, 7]).settled();
        remote.and(Segment::of([self.keep[1]; 4])).with_word(0, extended)
    }
}

/// A service level, in the bits that a direct WQE has it in and in those that a doorbell has.
#[derive(Clone, Copy)]
pub struct Level(u32);

impl Level {
    #[inline(always)]
    pub fn new(level: u32) -> Self {
        Self(control::direct(0, level as u8 & 0xf) & 0xffff | level << ring::LEVEL_SHIFT)
    }

    #[inline(always)]
    fn direct(self, posted: u16) -> u32 {
        control::direct(posted, 0) | self.0 & 0xffff
    }

    #[inline(always)]
    fn doorbell(self, posted: u16) -> u32 {
        self.0 & !0xffff | u32::from(posted)
    }
}

/// The memory of a send queue.
#[derive(Clone, Copy)]
pub struct Rings {
    pub wqes: Ring,
    pub extended: Ring,
    pub record: Record,
}

/// A send queue.
#[repr(C)]
pub struct Sends {
    rings: Rings,
    published: Batch,
    /// The register is the QP's own window, which takes a whole WQE in place of a doorbell.
    is_direct: bool,
    doorbell: Register,
    /// A doorbell's word without its parameter.
    command: u64,
    state: State,
    pub qkey: u32,
    pub mtu: u32,
}

#[derive(Clone, Copy)]
pub struct Batch {
    /// The index of the next entry of the extended SGE ring.
    extended: u32,
    /// The service level for the doorbell: the path's, or that of the last datagram.
    level: Level,
}

impl Batch {
    /// Each with its own load. One of both would wait for a store of either to reach the cache.
    #[inline(always)]
    fn fields(&self) -> (u32, u32) {
        (opaque(self.extended as usize) as u32, opaque(self.level.0 as usize) as u32)
    }
}

impl Sends {
    pub fn new(rings: Rings, shared: Register, direct: Option<Register>, qpn: u32, state: State) -> Self {
        Self {
            rings,
            published: Batch { extended: 0, level: Level::new(0) },
            is_direct: direct.is_some(),
            doorbell: direct.unwrap_or(shared),
            command: Doorbell::word(ring::SEND, qpn, 0),
            state,
            qkey: 0,
            mtu: 4096,
        }
    }

    pub fn set_level(&mut self, level: u8) {
        self.published.level = Level::new((level & HIGHEST_LEVEL).into());
    }

    /// Notes a request, and returns its WQE.
    #[inline(always)]
    fn note(&self, ledger: &SlotsView<Entry<Done>>, request: Request<'_, Hns>) -> Block<64> {
        let (ordinal, mask) = (request.ordinal, ledger.mask());
        // SAFETY: the ledger has an entry for each WQE.
        let wqe = unsafe { self.rings.wqes.nth(ordinal & mask, WQE_BYTES as usize) };
        ledger.entry(ordinal, request.posting).post(request.id(), ordinal);
        wqe
    }

    /// Turns the owner bits that a list has left, and rings. Its last WQE is in `wqe`, and `copy` gives that whole.
    #[inline(always)]
    fn hand_over(
        &self,
        span: Span,
        (wqe, copy): (Block<64>, impl FnOnce() -> [Segment; 4]),
        origin: &Origin<Hns>,
        unlock: impl FnOnce(),
    ) -> Rung {
        let (posted, defers) = (span.end as u16, defers(span.posting));
        if defers {
            barrier::to_device();
            let mut at = offset(span.end.wrapping_sub(span.count));
            let last = at + (span.count as usize - 1) * WQE_BYTES as usize;
            while at != last {
                turn(self.rings.wqes.block(at), control::OWNER);
                at = opaque(at + WQE_BYTES as usize);
            }
        }
        if span.count == 1 && self.is_direct {
            let bits = self.published.level.direct(posted) | if defers { control::OWNER } else { 0 };
            // Before the turn, which a load of its segment would have to wait for.
            let [head, second, third, fourth] = copy();
            let word = head.word(0) ^ bits;
            wqe.store(0, word);
            barrier::to_device();
            self.doorbell.write_block([head.with_word(0, word), second, third, fourth]);
        } else {
            if defers {
                turn(wqe, control::OWNER);
            }
            barrier::to_device();
            self.doorbell.write64(self.command | Doorbell::word(0, 0, self.published.level.doorbell(posted)));
        }
        wqe.prefetch(WQE_BYTES as usize);
        // Only the kernel reads this record, to flush.
        self.rings.record.store(0, posted.into());
        self.state.after_post(&origin.nic.flusher, unlock)
    }
}

/// Whether an owner bit waits for the doorbell. That of a single request does, and is turned with the bits of a direct WQE.
#[inline(always)]
fn defers(posting: Posting) -> bool {
    posting.defers() || posting == Posting::Alone
}

/// Where a request's WQE is, modulo the ring's size.
#[inline(always)]
fn offset(ordinal: u32) -> usize {
    ordinal.wrapping_mul(WQE_BYTES) as usize
}

/// Turns bits of a WQE's first word.
#[inline(always)]
fn turn(wqe: Block<64>, bits: u32) {
    wqe.store(0, wqe.load::<u32>(0) ^ bits);
}

impl SendQueue<Hns> for Sends {
    type Batch = Batch;
    /// A WQE that lacks only the length and the SGE of a request that has one.
    type Draft = Block<64>;

    #[inline(always)]
    fn begin(&self) -> Batch {
        self.published
    }

    #[inline(always)]
    fn is_at_start(&self, batch: &Batch) -> bool {
        batch.fields() == self.published.fields()
    }

    #[inline(always)]
    fn short_inline(_: ibv_wr_opcode) -> usize {
        INLINE_IN_WQE as usize
    }

    #[inline(always)]
    fn open(
        &mut self,
        batch: Batch,
        ledger: &SlotsView<Entry<Done>>,
        request: Request<'_, Hns>,
    ) -> Result<Block<64>, Refusal> {
        let (template, opcode) = (Template::of(request), request.opcode());
        let (head, wqe) = (template.head(ledger, request), self.note(ledger, request));
        let (is_datagram, is_atomic) =
            (request.transport == Transport::Datagram, Opcodes::ATOMIC.has(opcode));
        wqe.set(0, head);
        if is_datagram {
            wqe.store(FIRST_EXTENDED, u64::from(batch.extended));
            return Ok(wqe);
        }
        if !is_atomic && request.posting != Posting::Revocable {
            wqe.set(16, template.remote(request, batch.extended));
            wqe.set(48, Segment::ZERO);
            return Ok(wqe);
        }
        let (address, rkey) = if is_atomic {
            let atomic = request.atomic();
            let (swap_or_add, compare) = request.operands();
            wqe.put(48, AtomicOperands { swap_or_add, compare });
            (atomic.remote_addr, atomic.rkey)
        } else {
            wqe.set(48, Segment::ZERO);
            if REMOTE.has(opcode) { request.remote() } else { (0, 0) }
        };
        wqe.set(FIRST_EXTENDED, Segment::new(u64::from(rkey) << 32 | u64::from(batch.extended), address));
        Ok(wqe)
    }

    #[inline(always)]
    fn aim(&mut self, batch: &mut Batch, wqe: Block<64>, target: Target<'_, Hns>) {
        match target {
            Target::Srq(number) => wqe.set_bits(SGES_AND_NUMBER, number & LOW_24_BITS),
            Target::Datagram { address, qpn, qkey } => {
                let [_, _, path, gid]: [[u64; 2]; 4] = zerocopy::transmute!(address.wqe);
                wqe.set_bits(SGES_AND_NUMBER, address.wqe.sges_pd);
                wqe.set_bits(SOURCE_PORT, address.wqe.source_port);
                wqe.store(offset_of!(DatagramWqe, qkey), qkey);
                if qkey & OWN_QKEY != 0 {
                    std::hint::cold_path();
                    wqe.store(offset_of!(DatagramWqe, qkey), self.qkey);
                }
                wqe.store(offset_of!(DatagramWqe, remote_qpn), qpn & LOW_24_BITS);
                wqe.set(32, Segment::of(path));
                wqe.set(48, Segment::of(gid));
                batch.level = address.level;
            }
        }
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Block<64>>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let Closing { draft: wqe, transport, posting, .. } = request;
        let is_datagram = transport == Transport::Datagram;
        let overflow = Overflow { extended: &self.rings.extended, mtu: &self.mtu };
        let (taken, bits) = match payload {
            _ if request.odd_atomic => return Err(Refusal::AtomicOperand),
            Payload::Single(piece) if is_datagram => {
                let entry = self.rings.extended.block::<16>(batch.extended as usize * SGE_BYTES as usize);
                entry.set(0, sge(piece.bytes()));
                (1, 0)
            }
            Payload::Single(piece) => {
                wqe.set(32, sge(piece.bytes()));
                (0, 0)
            }
            Payload::Gather(pieces) => {
                let in_wqe = if is_datagram { 0 } else { SGES_IN_WQE as usize };
                let taken = if request.thorough {
                    overflow.write_sges(wqe, in_wqe, batch.extended, pieces)?
                } else {
                    overflow
                        .write_common_sges(wqe, in_wqe, batch.extended, pieces)
                        .ok_or(Refusal::Uncommon)?
                };
                (taken, 0)
            }
            Payload::Inline(inline) => {
                (overflow.write_inline(&request, batch.extended, inline)?, control::INLINE)
            }
        };
        let length = if let Payload::Single(piece) = payload { Some(piece.length()) } else { None };
        if !defers(posting) {
            barrier::to_device();
        }
        match (length, defers(posting)) {
            // The length goes with the bit, which saves a store.
            (Some(length), false) => wqe.store(
                0,
                wqe.load::<u64>(0) ^ (u64::from(length) << (8 * LENGTH) | u64::from(control::OWNER)),
            ),
            (Some(length), true) => wqe.store(LENGTH, length),
            (None, false) => turn(wqe, bits | control::OWNER),
            (None, true) if bits != 0 => turn(wqe, bits),
            (None, true) => {}
        }
        if taken != 0 {
            batch.extended = (batch.extended + taken) & (self.rings.extended.bytes() as u32 / SGE_BYTES - 1);
        }
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        (self.published.extended, self.published.level.0) = batch.fields();
        let last = self.rings.wqes.block(offset(span.end.wrapping_sub(1)));
        self.hand_over(span, (last, || last.segments()), origin, unlock)
    }

    /// The commonest WQE stays in registers, from which it goes to the ring and to any window.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<Done>>,
        (request, piece): (Request<'_, Hns>, Ordinary<'_>),
        origin: &Origin<Hns>,
        unlock: impl FnOnce(),
    ) -> Result<Rung, Refusal> {
        let template = Template::of(request);
        let head = template.head(ledger, request).with_word(LENGTH / 4, piece.bytes().word(2));
        let wqe = self.note(ledger, request);
        let segments =
            [head, template.remote(request, self.published.extended), sge(piece.bytes()), Segment::ZERO];
        segments.iter().enumerate().for_each(|(index, &segment)| wqe.set(16 * index, segment));
        Ok(self.hand_over(Span::only(request.ordinal), (wqe, || segments), origin, unlock))
    }

    fn reset(&mut self) {
        self.published.extended = 0;
        self.rings.record.store(0, 0);
        // Old WQEs would have the owner bit of the first lap.
        self.rings.wqes.clear();
    }
}
