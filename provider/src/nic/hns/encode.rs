//! The send WQE encoder.
//!
//! The NIC may run a WQE as soon as its owner bit says so, before any doorbell. So each WQE is written with
//! the bit of the lap before, and only ringing turns the bits of a list, behind a barrier.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::flush::State;
use super::{Hns, sge};
use crate::heap::SlotsView;
use crate::hw::{Block, Record, Register, Ring, Segment, barrier, opaque};
use crate::nic::{Closing, Rung, SendQueue, Span, post_in_steps};
use crate::queue::{Entry, Inline, Opcodes, Ordinary, Origin, Payload, Refusal, Request, Transport};

/// How many requests are done when this one is. It tells a request from those of other laps.
pub type Note = AtomicU32;

/// A request with this bit in its Q_Key uses the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// How an operation is encoded. A table, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Operation {
    /// Keeps the remote address and its key, or drops them.
    remote_mask: u64,
    /// Keeps the immediate data, or drops it.
    immediate_mask: u32,
    opcode: u32,
}

const OPERATIONS: [Operation; 16] = {
    const fn operation(opcode: u32, is_remote: bool, has_immediate: bool) -> Operation {
        let remote_mask = if is_remote { u64::MAX } else { 0 };
        Operation { remote_mask, immediate_mask: if has_immediate { u32::MAX } else { 0 }, opcode }
    }
    let mut table = [operation(opcode::SEND, false, false); 16];
    table[IBV_WR_SEND_WITH_IMM as usize] = operation(opcode::SEND_IMMEDIATE, false, true);
    table[IBV_WR_SEND_WITH_INV as usize] = operation(opcode::SEND_INVALIDATE, false, true);
    table[IBV_WR_RDMA_WRITE as usize] = operation(opcode::WRITE, true, false);
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = operation(opcode::WRITE_IMMEDIATE, true, true);
    table[IBV_WR_RDMA_READ as usize] = operation(opcode::READ, true, false);
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = operation(opcode::COMPARE_SWAP, true, false);
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = operation(opcode::FETCH_ADD, true, false);
    table
};

/// The `IBV_WR_*` that an opcode of the NIC's was made from.
pub fn verbs_opcode(opcode: u32) -> Option<ibv_wr_opcode> {
    (0..=IBV_WR_SEND_WITH_INV).find(|&verb| OPERATIONS[verb as usize].opcode == opcode)
}

/// The control bits for the three lowest `IBV_SEND_*` bits.
const FLAGS: [u32; 8] = {
    let (mut table, mut bits) = ([0; 8], 0);
    while bits < table.len() as u32 {
        table[bits as usize] = if bits & IBV_SEND_FENCE != 0 { control::STRONG_ORDER } else { 0 }
            | if bits & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if bits & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 };
        bits += 1;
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
    /// Brings the bit of a WQE's offset that tells the laps apart to the place of the owner bit.
    lap_shift: u32,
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

/// Where both kinds of WQE have the fields that describe their data.
const LENGTH: usize = offset_of!(ConnectedWqe, length);
const SGE_COUNT: usize = offset_of!(ConnectedWqe, sges_srq) + 3;
const FIRST_EXTENDED: usize = offset_of!(ConnectedWqe, first_extended);

#[inline(always)]
fn set_bits(wqe: Block<64>, at: usize, bits: u32) {
    wqe.store(at, wqe.load::<u32>(at) | bits);
}

impl Sends {
    pub fn new(rings: Rings, shared: Register, direct: Option<Register>, qpn: u32, state: State) -> Self {
        Self {
            rings,
            published: Batch { extended: 0, level: 0 },
            lap_shift: rings.wqes.bytes().ilog2() - control::OWNER.ilog2(),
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

    #[inline(always)]
    fn wqe(&self, ordinal: u32) -> Block<64> {
        self.rings.wqes.block(ordinal.wrapping_mul(WQE_BYTES) as usize)
    }

    /// Turns the owner bits of a list, and rings.
    #[inline(always)]
    fn hand_over(&self, span: Span, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        let (wqes, posted) = (self.rings.wqes, span.end & 0xffff);
        barrier::to_device();
        let offset = |ordinal: u32| ordinal.wrapping_mul(WQE_BYTES) as usize;
        let last = offset(span.end.wrapping_sub(span.count)) + (span.count as usize - 1) * WQE_BYTES as usize;
        let mut at = offset(span.end.wrapping_sub(span.count));
        while at != last {
            let wqe = wqes.block::<16>(at);
            wqe.store(0, wqe.load::<u32>(0) ^ control::OWNER);
            at = opaque(at + WQE_BYTES as usize);
        }
        let wqe = wqes.block::<64>(last);
        if span.count == 1 && self.is_direct {
            let fields = control::direct(posted as u16, self.published.level as u8);
            wqe.store(0, wqe.load::<u32>(0) ^ (control::OWNER | fields));
            barrier::to_device();
            self.doorbell.write_block(wqe.segments());
        } else {
            wqe.store(0, wqe.load::<u32>(0) ^ control::OWNER);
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
        let mut next = || {
            let piece = pieces.find(|piece| piece.length != 0)?;
            length += u64::from(piece.length);
            Some(sge(Segment::of_sge(piece)))
        };
        if in_wqe != 0 {
            let first = next();
            wqe.set(32, first.unwrap_or(Segment::ZERO));
            near = u32::from(first.is_some());
            if let Some(second) = next() {
                wqe.set(48, second);
                near = 2;
            }
        }
        let (ring, start) = (self.rings.extended, first as usize * SGE_BYTES as usize);
        let mut at = start;
        while let Some(sge) = next() {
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
        set_bits(wqe, 0, control::INLINE);
        wqe.store(LENGTH, length);
        if !is_datagram {
            wqe.set(32, Segment::ZERO);
        }
        if length > if is_datagram { INLINE_IN_DATAGRAM } else { INLINE_IN_WQE } {
            if length > self.mtu {
                return Err(Refusal::InlineAboveMtu);
            }
            let (ring, sges) = (self.rings.extended, length.div_ceil(SGE_BYTES));
            let at = first as usize * SGE_BYTES as usize;
            ring.block::<16>(at + length as usize - 1).set(0, Segment::ZERO);
            ring.write_pieces(at, inline.pieces(), request.thorough)
                .then_some(())
                .ok_or(Refusal::Uncommon)?;
            wqe.store(SGE_COUNT, sges as u8);
            set_bits(wqe, FIRST_EXTENDED, INLINE_EXTENDED);
            return Ok(sges);
        }
        if is_datagram {
            // The pieces come together in a field that is put back afterwards.
            let borrowed: u64 = wqe.load(56);
            wqe.store(56, 0u64);
            copy_short(wqe, 56, inline);
            let fields = DatagramWqe { first_extended: 0, ..wqe.get(0) };
            let fields =
                DatagramWqe { sges_pd: fields.sges_pd & LOW_24_BITS, ..fields }.with_data(wqe.load(56));
            wqe.store(56, borrowed);
            wqe.store(LENGTH, fields.length);
            wqe.store(offset_of!(DatagramWqe, sges_pd), fields.sges_pd);
            wqe.store(FIRST_EXTENDED, fields.first_extended);
            wqe.store(offset_of!(DatagramWqe, source_port), fields.source_port);
        } else {
            wqe.store(SGE_COUNT, copy_short(wqe, 32, inline));
        }
        Ok(0)
    }
}

/// Completes an RC or XRC WQE with its one SGE.
#[inline(always)]
fn write_only_sge(wqe: Block<64>, piece: Ordinary<'_>) {
    let ibv_sge { addr, length, lkey } = *piece.sge();
    wqe.store(LENGTH, length);
    wqe.store(32, u64::from(lkey) << 32 | opaque(length as usize) as u64);
    wqe.store(32 + offset_of!(Sge, address), addr);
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
    fn open(
        &mut self,
        batch: Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Hns>,
    ) -> Result<Block<64>, Refusal> {
        let (entry, operation) = (ledger.at(request.ordinal), &OPERATIONS[request.opcode() as usize]);
        entry.set_id(request.id());
        entry.note.store(request.ordinal.wrapping_add(1), Relaxed);
        let wqe = self.wqe(request.ordinal).settled();
        let not_yet_owned =
            request.ordinal.wrapping_mul(WQE_BYTES).wrapping_shr(self.lap_shift) & control::OWNER;
        let control = FLAGS[request.flags() as usize % FLAGS.len()] | not_yet_owned | operation.opcode;
        let immediate = request.immediate() & operation.immediate_mask;
        let is_key = request.opcode() == IBV_WR_SEND_WITH_INV;
        let immediate = u64::from(if is_key { immediate } else { u32::from_be(immediate) });
        let with_one_sge = |number: u32| u64::from(1 << 24 | number) << 32 | immediate;
        // Two words to a store, because stores are what limits this.
        let extended_and = |behind: u32| u64::from(behind) << 32 | u64::from(batch.extended);
        if request.transport == Transport::Datagram {
            let (template, qpn, qkey) = request.destination()?;
            let [_, _, path, gid]: [[u64; 2]; 4] = zerocopy::transmute!(*template);
            wqe.store(0, control & !control::STRONG_ORDER);
            wqe.store(offset_of!(DatagramWqe, immediate), with_one_sge(template.sges_pd));
            wqe.store(FIRST_EXTENDED, extended_and(template.source_port));
            wqe.store(offset_of!(DatagramWqe, qkey), if qkey & OWN_QKEY == 0 { qkey } else { self.qkey });
            wqe.store(offset_of!(DatagramWqe, remote_qpn), qpn & LOW_24_BITS);
            wqe.set(32, Segment::of(path));
            wqe.set(48, Segment::of(gid));
            return Ok(wqe);
        }
        let target = if request.transport == Transport::Xrc { request.target_srq() & LOW_24_BITS } else { 0 };
        wqe.store(0, control);
        wqe.store(offset_of!(ConnectedWqe, immediate), with_one_sge(target));
        let (address, rkey) = if Opcodes::ATOMIC.has(request.opcode()) {
            let atomic = request.atomic();
            let (swap_or_add, compare) = match request.opcode() {
                IBV_WR_ATOMIC_CMP_AND_SWP => (atomic.swap, atomic.compare_add),
                _ => (atomic.compare_add, 0),
            };
            wqe.put(48, AtomicOperands { swap_or_add, compare });
            (atomic.remote_addr, atomic.rkey)
        } else {
            wqe.set(48, Segment::ZERO);
            let (address, rkey) = request.remote();
            (address & operation.remote_mask, rkey & operation.remote_mask as u32)
        };
        wqe.store(FIRST_EXTENDED, extended_and(rkey));
        wqe.store(offset_of!(ConnectedWqe, remote_address), address);
        Ok(wqe)
    }

    #[inline(always)]
    fn close(
        &mut self,
        batch: &mut Batch,
        request: Closing<Block<64>>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let (wqe, is_datagram) = (request.draft, request.transport == Transport::Datagram);
        let taken = match payload {
            _ if request.odd_atomic => return Err(Refusal::AtomicOperand),
            Payload::Single(piece) if is_datagram => {
                wqe.store(LENGTH, piece.sge().length);
                let entry = self.rings.extended.block::<16>(batch.extended as usize * SGE_BYTES as usize);
                entry.set(0, sge(Segment::of_fresh_sge(piece.sge())));
                1
            }
            Payload::Single(piece) => {
                write_only_sge(wqe, piece);
                return Ok(());
            }
            Payload::Gather(pieces) => self.write_sges(
                wqe,
                if is_datagram { 0 } else { SGES_IN_WQE as usize },
                batch.extended,
                pieces,
            )?,
            Payload::Inline(inline) => self.write_inline(&request, batch.extended, inline)?,
        };
        if taken != 0 {
            batch.extended = (batch.extended + taken) & (self.rings.extended.bytes() as u32 / SGE_BYTES - 1);
        }
        if is_datagram {
            batch.level = wqe.load::<u32>(offset_of!(DatagramWqe, level_flow)) >> 20;
        }
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, span: Span, origin: &Origin<Hns>, unlock: impl FnOnce()) -> Rung {
        self.published = batch;
        self.hand_over(span, origin, unlock)
    }

    /// One SGE in the WQE changes nothing in a batch, which so needs no registers and no writing back.
    #[inline(always)]
    fn post_alone(
        &mut self,
        ledger: &SlotsView<Entry<Note>>,
        (request, piece): (Request<'_, Hns>, Ordinary<'_>),
        origin: &Origin<Hns>,
        unlock: impl FnOnce(),
    ) -> Result<Rung, Refusal> {
        if request.transport == Transport::Datagram {
            return post_in_steps(self, ledger, (request, piece), origin, unlock);
        }
        write_only_sge(self.open(self.published, ledger, request)?, piece);
        Ok(self.hand_over(Span { count: 1, end: request.ordinal.wrapping_add(1) }, origin, unlock))
    }

    fn reset(&mut self) {
        self.published.extended = 0;
        self.rings.record.store(0, 0);
        // Old WQEs would have the owner bit of the first lap.
        self.rings.wqes.clear();
    }
}
