//! The send WQE encoder.
//!
//! The NIC may run a WQE as soon as its owner bit says so, before any doorbell. So each WQE is written with the bit of
//! the lap before, which is turned last, behind a barrier. In a list that [`Posting::defers`], ringing turns them all.

use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::flush::State;
use super::{Hns, sge};
use crate::heap::SlotsView;
use crate::hw::{Block, NO, Record, Register, Ring, Segment, barrier, opaque};
use crate::nic::{Closing, Rung, SendQueue, Span};
use crate::queue::{
    Done, Entry, Inline, KINDS, Opcodes, Ordinary, Origin, Payload, Posting, Refusal, Request, Target,
    Transport,
};

/// A request with this bit in its Q_Key uses the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// By `IBV_WR_*`: the NIC's opcode, and whether the request has a remote address, and immediate data.
const OPERATIONS: [(u32, bool, bool); 16] = {
    let mut table = [(opcode::SEND, false, false); 16];
    table[IBV_WR_SEND_WITH_IMM as usize] = (opcode::SEND_IMMEDIATE, false, true);
    table[IBV_WR_SEND_WITH_INV as usize] = (opcode::SEND_INVALIDATE, false, true);
    table[IBV_WR_RDMA_WRITE as usize] = (opcode::WRITE, true, false);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = (opcode::WRITE_IMMEDIATE, true, true);
    table[IBV_WR_RDMA_READ as usize] = (opcode::READ, true, false);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = (opcode::COMPARE_SWAP, true, false);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = (opcode::FETCH_ADD, true, false);
    table
};

/// The `IBV_WR_*` that an opcode of the NIC's was made from.
pub fn verbs_opcode(opcode: u32) -> Option<ibv_wr_opcode> {
    (0..=IBV_WR_SEND_WITH_INV).find(|&verb| OPERATIONS[verb as usize].0 == opcode)
}

/// How a kind of request is encoded.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Template {
    /// Keeps the remote address and its key, or drops them.
    remote_mask: [u64; 2],
    /// Keeps the immediate data, or drops it.
    immediate_mask: u32,
    control: u32,
}

const TEMPLATES: [Template; KINDS] = {
    let (mut table, mut kind) = ([Template { remote_mask: [0; 2], immediate_mask: 0, control: 0 }; KINDS], 0);
    while kind < KINDS {
        let ((opcode, is_remote, has_immediate), flags) = (OPERATIONS[kind / 8], kind as u32 % 8);
        table[kind] = Template {
            remote_mask: [if is_remote { u64::MAX } else { 0 }; 2],
            immediate_mask: if has_immediate { u32::MAX } else { 0 },
            control: opcode
                | if flags & IBV_SEND_FENCE != 0 { control::STRONG_ORDER } else { 0 }
                | if flags & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
                | if flags & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 },
        };
        kind += 1;
    }
    table
};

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
    /// Inline data must fit one packet.
    pub mtu: u32,
}

#[derive(Clone, Copy)]
pub struct Batch {
    /// The index of the next entry of the extended SGE ring.
    extended: u32,
    /// The service level for the doorbell: the path's, or that of the last datagram.
    level: u32,
}

impl Batch {
    /// Each with its own load. One of both would wait for a store of either to reach the cache.
    #[inline(always)]
    fn fields(&self) -> (u32, u32) {
        (opaque(self.extended as usize) as u32, opaque(self.level as usize) as u32)
    }
}

/// Where both kinds of WQE have the fields that describe their data.
const LENGTH: usize = offset_of!(ConnectedWqe, length);
const SGES_AND_NUMBER: usize = offset_of!(ConnectedWqe, sges_srq);
const SGE_COUNT: usize = SGES_AND_NUMBER + 3;
const FIRST_EXTENDED: usize = offset_of!(ConnectedWqe, first_extended);
const SOURCE_PORT: usize = offset_of!(DatagramWqe, source_port);

impl Sends {
    pub fn new(rings: Rings, shared: Register, direct: Option<Register>, qpn: u32, state: State) -> Self {
        Self {
            rings,
            published: Batch { extended: 0, level: 0 },
            is_direct: direct.is_some(),
            doorbell: direct.unwrap_or(shared),
            command: Doorbell::word(ring::SEND, qpn, 0),
            state,
            qkey: 0,
            mtu: 4096,
        }
    }

    pub fn set_level(&mut self, level: u8) {
        self.published.level = (level & HIGHEST_LEVEL).into();
    }

    /// Turns the owner bits that a list has left, and rings.
    #[inline(always)]
    fn hand_over(&self, span: Span, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        let (wqes, posted) = (self.rings.wqes, span.end & 0xffff);
        let offset = |ordinal: u32| ordinal.wrapping_mul(WQE_BYTES) as usize;
        let (wqe, defers) = (wqes.block::<64>(offset(span.end.wrapping_sub(1))), span.posting.defers());
        if defers {
            barrier::to_device();
            let mut at = offset(span.end.wrapping_sub(span.count));
            let last = at + (span.count as usize - 1) * WQE_BYTES as usize;
            while at != last {
                turn(wqes.block(at), control::OWNER);
                at = opaque(at + WQE_BYTES as usize);
            }
        }
        if span.count == 1 && self.is_direct {
            let owner = if defers { control::OWNER } else { 0 };
            turn(wqe, owner | control::direct(posted as u16, self.published.level as u8));
            barrier::to_device();
            self.doorbell.write_block(wqe.segments());
        } else {
            if defers {
                turn(wqe, control::OWNER);
            }
            barrier::to_device();
            let parameter = self.published.level << ring::LEVEL_SHIFT | posted;
            self.doorbell.write64(self.command | Doorbell::word(0, 0, parameter));
        }
        wqe.prefetch(WQE_BYTES as usize);
        // Only the kernel reads this record, to flush.
        self.rings.record.store(0, posted);
        self.state.after_post(&origin.nic.flusher, unlock)
    }

    /// Writes the SGEs that are not empty: up to `in_wqe` of them into `wqe`, and the others from `first` on.
    /// Returns how many entries of the extended SGE ring they take.
    #[inline(always)]
    fn write_sges(
        &self,
        wqe: Block<64>,
        in_wqe: usize,
        first: u32,
        pieces: &[ibv_sge],
    ) -> Result<u32, Refusal> {
        let (mut length, mut near, mut pieces) = (0, 0, pieces.iter());
        if in_wqe != 0 {
            let first = next_sge(&mut pieces, &mut length);
            wqe.set(32, first.unwrap_or(Segment::ZERO));
            near = u32::from(first.is_some());
            if let Some(second) = next_sge(&mut pieces, &mut length) {
                wqe.set(48, second);
                near = 2;
            }
        }
        let (ring, start) = (self.rings.extended, first as usize * SGE_BYTES as usize);
        let mut at = start;
        while let Some(sge) = next_sge(&mut pieces, &mut length) {
            ring.block::<16>(at).set(0, sge);
            at = opaque(at + SGE_BYTES as usize);
        }
        let far = (at - start) as u32 / SGE_BYTES;
        wqe.store(LENGTH, u32::try_from(length).map_err(|_| Refusal::MessageTooLong)?);
        wqe.store(SGE_COUNT, (near + far) as u8);
        Ok(far)
    }

    /// Writes inline data, and returns how many entries of the extended SGE ring it takes.
    #[inline(always)]
    fn write_inline(
        &self,
        request: &Closing<Block<64>>,
        first: u32,
        inline: Inline<'_>,
    ) -> Result<u32, Refusal> {
        let (wqe, is_datagram, length) =
            (request.draft, request.transport == Transport::Datagram, inline.length());
        wqe.store(LENGTH, length);
        if !is_datagram {
            wqe.set(32, Segment::ZERO);
        }
        if length > if is_datagram { INLINE_IN_DATAGRAM } else { INLINE_IN_WQE } {
            if length > self.mtu {
                return Err(Refusal::InlineAboveMtu);
            }
            let (ring, sges) = (self.rings.extended, (inline.padded_end(0) / SGE_BYTES as usize) as u32);
            let entry = ring.block::<16>(first as usize * SGE_BYTES as usize).settled();
            inline.write((ring, entry, 0), None, request.thorough)?;
            wqe.store(SGE_COUNT, sges as u8);
            wqe.store(FIRST_EXTENDED, first | INLINE_EXTENDED);
            return Ok(sges);
        }
        if is_datagram {
            // The pieces come together in a field that is put back afterwards.
            let borrowed: u64 = wqe.load(56);
            wqe.store(56, 0u64);
            copy_short(wqe, 56, inline);
            let data = DatagramWqe { length, ..Default::default() }.with_data(wqe.load(56));
            wqe.store(56, borrowed);
            wqe.store(LENGTH, data.length);
            wqe.store(SGE_COUNT, (data.sges_pd >> 24) as u8);
            wqe.store(FIRST_EXTENDED, data.first_extended);
            wqe.set_bits(SOURCE_PORT, data.source_port);
        } else {
            wqe.store(SGE_COUNT, copy_short(wqe, 32, inline));
        }
        Ok(0)
    }
}

/// Turns bits of a WQE's first word.
#[inline(always)]
fn turn(wqe: Block<64>, bits: u32) {
    wqe.store(0, wqe.load::<u32>(0) ^ bits);
}

/// The next of the `pieces` that is not empty, which adds to the `length`.
#[inline(always)]
fn next_sge(pieces: &mut std::slice::Iter<'_, ibv_sge>, length: &mut u64) -> Option<Segment> {
    loop {
        let piece = pieces.next()?;
        if piece.length != 0 {
            *length += u64::from(piece.length);
            return Some(sge(Segment::of_sge(piece)));
        }
        std::hint::cold_path();
    }
}

/// Completes an RC or XRC WQE with its one SGE.
#[inline(always)]
fn write_only_sge(wqe: Block<64>, piece: Ordinary<'_>, posting: Posting) {
    let ibv_sge { addr, length, lkey } = *piece.sge();
    if posting == Posting::InList {
        wqe.set(32, sge(posting.load(piece.sge())));
    } else {
        wqe.store(32, u64::from(lkey) << 32 | opaque(length as usize) as u64);
        wqe.store(32 + offset_of!(Sge, address), addr);
    }
    wqe.store(LENGTH, length);
}

/// Copies inline data that fits to `at`, and returns how many pieces it has.
#[inline(always)]
fn copy_short(wqe: Block<64>, mut at: usize, inline: Inline<'_>) -> u8 {
    let mut count = 0;
    for piece in inline.pieces() {
        wqe.write_bytes(at, piece);
        (at, count) = (at + piece.len(), count + u8::from(!piece.is_empty()));
    }
    count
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
    fn open(
        &mut self,
        batch: Batch,
        ledger: &SlotsView<Entry<Done>>,
        request: Request<'_, Hns>,
    ) -> Result<Block<64>, Refusal> {
        let Request { transport, posting, ordinal, .. } = request;
        let (mask, opcode) = (ledger.mask(), request.opcode());
        // SAFETY: the ledger has an entry for each WQE.
        let wqe = unsafe { self.rings.wqes.nth(ordinal & mask, WQE_BYTES as usize) };
        ledger.at(ordinal).post(request.id(), ordinal);
        let flags = request.flags() & if transport == Transport::Datagram { !IBV_SEND_FENCE } else { !0 };
        let (template, is_odd_lap) = (&TEMPLATES[request.kind(flags)], ordinal & mask.wrapping_add(1) != 0);
        wqe.store(0, template.control | (u32::from(is_odd_lap) * control::OWNER));
        // Where the opcode is a constant, so is what it keeps.
        let kept = if posting == Posting::Revocable { &TEMPLATES[request.kind(0)] } else { template };
        let is_key = opcode == IBV_WR_SEND_WITH_INV;
        let immediate = if is_key { request.immediate() } else { u32::from_be(request.immediate()) };
        // Two words to a store, because loads and stores are what limits this.
        wqe.store(offset_of!(ConnectedWqe, immediate), 1 << 56 | u64::from(immediate & kept.immediate_mask));
        if transport == Transport::Datagram {
            wqe.store(FIRST_EXTENDED, u64::from(batch.extended));
        } else if Opcodes::ATOMIC.has(opcode) {
            let atomic = request.atomic();
            let (swap_or_add, compare) = match opcode {
                IBV_WR_ATOMIC_CMP_AND_SWP => (atomic.swap, atomic.compare_add),
                _ => (atomic.compare_add, 0),
            };
            wqe.put(48, AtomicOperands { swap_or_add, compare });
            wqe.store(FIRST_EXTENDED, u64::from(atomic.rkey) << 32 | u64::from(batch.extended));
            wqe.store(offset_of!(ConnectedWqe, remote_address), atomic.remote_addr);
        } else {
            wqe.set(48, Segment::ZERO);
            if posting == Posting::InList {
                let remote =
                    request.load_remote().pick([NO, NO, NO, NO, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 6, 7]);
                let remote = remote.settled().and(Segment::of(kept.remote_mask));
                wqe.set(FIRST_EXTENDED, remote.or(Segment::new(batch.extended.into(), 0)));
            } else {
                let ((address, rkey), [mask, _]) = (request.remote(), kept.remote_mask);
                wqe.store(FIRST_EXTENDED, u64::from(rkey & mask as u32) << 32 | u64::from(batch.extended));
                wqe.store(offset_of!(ConnectedWqe, remote_address), address & mask);
            }
        }
        Ok(wqe)
    }

    #[inline(always)]
    fn aim(&mut self, batch: &mut Batch, wqe: Block<64>, target: Target<'_, Hns>) {
        match target {
            Target::Srq(number) => wqe.set_bits(SGES_AND_NUMBER, number & LOW_24_BITS),
            Target::Datagram { address, qpn, qkey } => {
                let [_, _, path, gid]: [[u64; 2]; 4] = zerocopy::transmute!(*address);
                wqe.set_bits(SGES_AND_NUMBER, address.sges_pd);
                wqe.set_bits(SOURCE_PORT, address.source_port);
                wqe.store(offset_of!(DatagramWqe, qkey), if qkey & OWN_QKEY == 0 { qkey } else { self.qkey });
                wqe.store(offset_of!(DatagramWqe, remote_qpn), qpn & LOW_24_BITS);
                wqe.set(32, Segment::of(path));
                wqe.set(48, Segment::of(gid));
                batch.level = address.level_flow >> 20;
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
        let (taken, bits) = match payload {
            _ if request.odd_atomic => return Err(Refusal::AtomicOperand),
            Payload::Single(piece) if is_datagram => {
                wqe.store(LENGTH, piece.sge().length);
                let entry = self.rings.extended.block::<16>(batch.extended as usize * SGE_BYTES as usize);
                entry.set(0, sge(posting.load(piece.sge())));
                (1, 0)
            }
            Payload::Single(piece) => {
                write_only_sge(wqe, piece, posting);
                (0, 0)
            }
            Payload::Gather(pieces) => {
                let in_wqe = if is_datagram { 0 } else { SGES_IN_WQE as usize };
                (self.write_sges(wqe, in_wqe, batch.extended, pieces)?, 0)
            }
            Payload::Inline(inline) => {
                (self.write_inline(&request, batch.extended, inline)?, control::INLINE)
            }
        };
        if !posting.defers() {
            barrier::to_device();
            turn(wqe, bits | control::OWNER);
        } else if bits != 0 {
            turn(wqe, bits);
        }
        if taken != 0 {
            batch.extended = (batch.extended + taken) & (self.rings.extended.bytes() as u32 / SGE_BYTES - 1);
        }
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        (self.published.extended, self.published.level) = batch.fields();
        self.hand_over(span, origin, unlock)
    }

    /// One SGE in the WQE changes nothing in a batch, which so needs no registers and no writing back.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<Done>>,
        (request, piece): (Request<'_, Hns>, Ordinary<'_>),
        origin: &Origin<Hns>,
        unlock: impl FnOnce(),
    ) -> Result<Rung, Refusal> {
        let mut batch = self.published;
        let draft = self.open(batch, ledger, request)?;
        self.close(&mut batch, Closing::of(request, draft), Payload::Single(piece))?;
        Ok(self.hand_over(Span::only(request.ordinal), origin, unlock))
    }

    fn reset(&mut self) {
        self.published.extended = 0;
        self.rings.record.store(0, 0);
        // Old WQEs would have the owner bit of the first lap.
        self.rings.wqes.clear();
    }
}
