//! The send WQE encoder.
//!
//! The NIC may run a WQE as soon as its owner bit says so, before any doorbell. So each WQE is written with
//! the bit of the lap before, and only ringing turns the bits of a list, behind a barrier.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::flush::State;
use super::{Hns, sge};
use crate::heap::SlotsView;
use crate::hw::{Block, Record, Register, Ring, barrier};
use crate::nic::SendQueue;
use crate::queue::{Entry, Inline, Opcodes, Origin, Payload, Refusal, Request, Transport};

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
pub struct Sends {
    rings: Rings,
    doorbell: Register,
    /// The register is the QP's own window, which takes a whole WQE in place of a doorbell.
    is_direct: bool,
    qpn: u32,
    state: State,
    /// How many requests have been published.
    posted: u32,
    published: Batch,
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

/// What a WQE says of its data.
struct Data {
    length: u32,
    sges: u32,
    /// [`control::INLINE`], or 0.
    control: u32,
    /// [`INLINE_EXTENDED`], or 0.
    placement: u32,
    /// How many entries of the extended SGE ring it takes.
    taken: u32,
}

impl Sends {
    pub fn new(rings: Rings, shared: Register, direct: Option<Register>, qpn: u32, state: State) -> Self {
        let (doorbell, published) = (direct.unwrap_or(shared), Batch { extended: 0, level: 0 });
        Self {
            rings,
            doorbell,
            is_direct: direct.is_some(),
            qpn,
            state,
            posted: 0,
            published,
            qkey: 0,
            mtu: 4096,
        }
    }

    pub fn set_level(&mut self, level: u8) {
        self.published.level = (level & HIGHEST_LEVEL).into();
    }

    /// Writes the SGEs that are not empty: up to `in_wqe` of them into `wqe`, and the others from `first` on.
    #[inline(always)]
    fn write_sges(
        &self,
        wqe: Block<64>,
        in_wqe: u32,
        first: u32,
        pieces: &[ibv_sge],
    ) -> Result<Data, Refusal> {
        let (mut length, mut sges) = (0, 0);
        for piece in pieces {
            if piece.length != 0 {
                match sges {
                    0 if in_wqe > 0 => wqe.put(32, sge(piece)),
                    1 if in_wqe > 1 => wqe.put(48, sge(piece)),
                    _ => {
                        let at = first.wrapping_add(sges - in_wqe).wrapping_mul(SGE_BYTES);
                        self.rings.extended.block::<16>(at as usize).put(0, sge(piece));
                    }
                }
                (length, sges) = (length + u64::from(piece.length), sges + 1);
            }
        }
        if in_wqe > 1 && sges < 2 {
            wqe.put(48, Sge::default());
            if sges == 0 {
                wqe.put(32, Sge::default());
            }
        }
        let length = length.try_into().map_err(|_| Refusal::MessageTooLong)?;
        Ok(Data { length, sges, control: 0, placement: 0, taken: sges.saturating_sub(in_wqe) })
    }

    #[inline(always)]
    fn write_long_inline(&self, first: u32, inline: Inline<'_>) -> Result<Data, Refusal> {
        let (ring, length) = (self.rings.extended, inline.length());
        if length > self.mtu {
            return Err(Refusal::InlineAboveMtu);
        }
        let (start, sges) = (first as usize * SGE_BYTES as usize, length.div_ceil(SGE_BYTES));
        ring.block::<16>(start + length as usize - 1).put(0, Sge::default());
        copy_inline(ring, start, inline);
        Ok(Data { length, sges, control: control::INLINE, placement: INLINE_EXTENDED, taken: sges })
    }

    /// The index that a WQE gives for entry `first` of the extended SGE ring.
    #[inline(always)]
    fn extended_index(&self, first: u32) -> u32 {
        first & (self.rings.extended.bytes() as u32 / SGE_BYTES - 1)
    }

    /// Writes an RC or XRC WQE, and returns how many extended entries it takes.
    #[inline(always)]
    fn write_connected(
        &self,
        start: usize,
        first: u32,
        control: u32,
        request: Request<'_, Hns>,
        payload: Payload<'_>,
    ) -> Result<u32, Refusal> {
        let (wqe, operation) = (self.rings.wqes.block::<64>(start), OPERATIONS[request.opcode() as usize]);
        let (mut remote_address, mut rkey) = request.remote();
        let data = match payload {
            Payload::Gather(pieces) if Opcodes::ATOMIC.has(request.opcode()) => {
                let ([piece @ ibv_sge { length: 8, .. }], atomic) = (pieces, request.atomic()) else {
                    return Err(Refusal::AtomicOperand);
                };
                let (swap_or_add, compare) = match request.opcode() {
                    IBV_WR_ATOMIC_CMP_AND_SWP => (atomic.swap, atomic.compare_add),
                    _ => (atomic.compare_add, 0),
                };
                (remote_address, rkey) = (atomic.remote_addr, atomic.rkey);
                wqe.put(32, sge(piece));
                wqe.put(48, AtomicOperands { swap_or_add, compare });
                Data { length: 8, sges: 1, control: 0, placement: 0, taken: 0 }
            }
            Payload::Gather(pieces) => self.write_sges(wqe, SGES_IN_WQE, first, pieces)?,
            Payload::Inline(inline) => {
                wqe.put(32, [0u64; 4]);
                if inline.length() > INLINE_IN_WQE {
                    self.write_long_inline(first, inline)?
                } else {
                    let sges = copy_inline(self.rings.wqes, start + 32, inline);
                    Data { length: inline.length(), sges, control: control::INLINE, placement: 0, taken: 0 }
                }
            }
        };
        let value = request.immediate() & operation.immediate_mask;
        let target = if request.transport == Transport::Xrc { request.target_srq() & LOW_24_BITS } else { 0 };
        wqe.put(
            0,
            ConnectedWqe {
                control: control | operation.opcode | data.control,
                length: data.length,
                immediate: if request.opcode() == IBV_WR_SEND_WITH_INV { value } else { u32::from_be(value) },
                sges_srq: data.sges << 24 | target,
                first_extended: self.extended_index(first) | data.placement,
                rkey: rkey & operation.remote_mask as u32,
                remote_address: remote_address & operation.remote_mask,
            },
        );
        Ok(data.taken)
    }

    /// Writes a UD WQE, and returns how many extended entries it takes, and its service level.
    #[inline(always)]
    fn write_datagram(
        &self,
        start: usize,
        first: u32,
        control: u32,
        request: Request<'_, Hns>,
        payload: Payload<'_>,
    ) -> Result<(u32, u32), Refusal> {
        let (wqe, operation) = (self.rings.wqes.block::<64>(start), OPERATIONS[request.opcode() as usize]);
        let (template, qpn, qkey) = request.destination()?;
        let (mut first_extended, mut short) = (self.extended_index(first), 0);
        let data = match payload {
            Payload::Gather(pieces) => self.write_sges(wqe, 0, first, pieces)?,
            Payload::Inline(inline) if inline.length() > INLINE_IN_DATAGRAM => {
                self.write_long_inline(first, inline)?
            }
            Payload::Inline(inline) => {
                // The pieces come together in a field that is written over below.
                wqe.store(56, 0u64);
                copy_inline(self.rings.wqes, start + 56, inline);
                (first_extended, short) = (0, wqe.load(56));
                Data { length: inline.length(), sges: 0, control: control::INLINE, placement: 0, taken: 0 }
            }
        };
        let fields = DatagramWqe {
            control: control & !control::STRONG_ORDER | operation.opcode | data.control,
            length: data.length,
            immediate: u32::from_be(request.immediate() & operation.immediate_mask),
            sges_pd: data.sges << 24 | template.sges_pd,
            first_extended: first_extended | data.placement,
            qkey: if qkey & OWN_QKEY == 0 { qkey } else { self.qkey },
            remote_qpn: qpn & LOW_24_BITS,
            ..*template
        };
        wqe.put(0, fields.with_data(short));
        Ok((data.taken, template.level_flow >> 20))
    }
}

/// Copies inline data to `at`, and returns how many pieces it has.
#[inline(always)]
fn copy_inline(ring: Ring, mut at: usize, inline: Inline<'_>) -> u32 {
    let mut count = 0;
    for piece in inline.pieces() {
        ring.write_bytes(at, piece);
        (at, count) = (at + piece.len(), count + u32::from(!piece.is_empty()));
    }
    count
}

impl SendQueue<Hns> for Sends {
    type Batch = Batch;

    #[inline(always)]
    fn begin(&self) -> Batch {
        self.published
    }

    #[inline(always)]
    fn write(
        &mut self,
        batch: &mut Batch,
        ledger: &SlotsView<Entry<Note>>,
        request: Request<'_, Hns>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let start = request.ordinal as usize * WQE_BYTES as usize;
        let not_yet_owned = if start & self.rings.wqes.bytes() != 0 { control::OWNER } else { 0 };
        let control = FLAGS[request.flags() as usize % FLAGS.len()] | not_yet_owned;
        let (taken, level) = match request.transport {
            Transport::Datagram => self.write_datagram(start, batch.extended, control, request, payload)?,
            _ => (self.write_connected(start, batch.extended, control, request, payload)?, batch.level),
        };
        let entry = ledger.at(request.ordinal);
        entry.set_id(request.id());
        entry.note.store(request.ordinal.wrapping_add(1), Relaxed);
        *batch = Batch { extended: batch.extended.wrapping_add(taken), level };
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, batch: Batch, count: u32, origin: &Origin<Hns>) -> crate::Result<()> {
        let (wqes, first, posted) = (self.rings.wqes, self.posted, self.posted.wrapping_add(count));
        (self.posted, self.published) = (posted, batch);
        let wqe = |ordinal: u32| wqes.block::<64>(ordinal as usize * WQE_BYTES as usize);
        wqe(posted).prefetch();
        let hand_over = |wqe: Block<64>, fields: u32| {
            wqe.store(0, wqe.load::<u64>(0) ^ u64::from(control::OWNER | fields))
        };
        barrier::to_device();
        if count == 1 && self.is_direct {
            hand_over(wqe(first), control::direct(posted as u16, batch.level as u8));
            barrier::to_device();
            self.doorbell.write_block(wqe(first));
        } else {
            let mut ordinal = first;
            loop {
                hand_over(wqe(ordinal), 0);
                ordinal = ordinal.wrapping_add(1);
                if ordinal == posted {
                    break;
                }
            }
            barrier::to_device();
            let parameter = batch.level << ring::LEVEL_SHIFT | posted & 0xffff;
            self.doorbell.write64(Doorbell::word(ring::SEND, self.qpn, parameter));
        }
        // Only the kernel reads this record, to flush.
        self.rings.record.store(0, posted & 0xffff);
        self.state.after_post(&origin.nic.flusher)
    }

    fn reset(&mut self) {
        (self.posted, self.published.extended) = (0, 0);
        self.rings.record.store(0, 0);
        // Old WQEs would have the owner bit of the first lap.
        self.rings.wqes.clear();
    }
}
