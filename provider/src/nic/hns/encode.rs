//! The send WQE encoder.
//!
//! The NIC may run a WQE as soon as its owner bit says so, before any doorbell. So each WQE is written with the bit of
//! the lap before, and ringing turns those bits, behind a barrier.

use std::hint::cold_path;
use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::address::Address;
use super::qp::Qp;
use super::{Hns, sge_segment};
use crate::ffi::{Destination, Transport};
use crate::hw::{BlockRegister, DoorbellRecord, NO, Register, Ring, Segment, Wqebb, barrier};
use crate::nic::{Batch, Request, SendQueue, Sges, TEMPLATE_ROWS, WqeKind};
use crate::queue::{Opcodes, WridTable};
use crate::{Refusal, Result};

/// Both kinds of WQE have this field in the same place.
const FIRST_EXTENDED: usize = offset_of!(ConnectedWqe, first_extended);
const SOURCE_PORT: usize = offset_of!(DatagramWqe, source_port);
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
#[inline(always)]
pub fn verbs_opcode(opcode: u32) -> Option<ibv_wr_opcode> {
    const VERBS: [ibv_wr_opcode; 8] = {
        let (mut table, mut verb) = ([IBV_WR_SEND; 8], 0);
        while verb < OPCODES.len() {
            if OPCODES[verb] != opcode::SEND {
                table[OPCODES[verb] as usize] = verb as u32;
            }
            verb += 1;
        }
        table
    };
    VERBS.get(opcode as usize).copied()
}

/// What an opcode and its flags do to the first segment of a WQE, which is given its owner bit and the immediate data.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Template {
    keep: [u32; 4],
    set: [u32; 4],
}

#[inline(always)]
const fn all_if(condition: bool) -> u32 {
    if condition { u32::MAX } else { 0 }
}

const TEMPLATES: [Template; TEMPLATE_ROWS] = {
    let (mut table, mut row) = ([Template { keep: [0; 4], set: [0; 4] }; TEMPLATE_ROWS], 0);
    while row < TEMPLATE_ROWS {
        let (verb, flags) = (row as u32 / 8, row as u32 % 8);
        let control = OPCODES[row / 8]
            | all_if(flags & IBV_SEND_FENCE != 0) & control::STRONG_ORDER
            | all_if(flags & IBV_SEND_SIGNALED != 0) & control::SIGNALED
            | all_if(flags & IBV_SEND_SOLICITED != 0) & control::SOLICITED;
        let keep = [control::OWNER, 0, all_if(Opcodes::WITH_WORD.has(verb)), 0];
        table[row] = Template { keep, set: [control, 0, 0, 0] };
        row += 1;
    }
    table
};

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

/// A send queue.
#[repr(C)]
pub struct Sq {
    /// The index of the next entry of the extended SGE ring.
    next_extended: u32,
    /// For the doorbell: the path's, or that of the last datagram.
    level: Level,
    slots: u32,
    qpn: u32,
    ring: Ring,
    wrids: WridTable,
    /// Only the kernel reads it, to flush.
    dbrec: DoorbellRecord,
    /// hip09 gives a QP a window of its own, which takes its doorbells, or a whole WQE in place of one.
    window: Option<BlockRegister>,
    doorbell: &'static Register<u64>,
    extended: Ring,
    pub qkey: u32,
    /// Inline data must fit one packet.
    pub mtu: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Wqe {
    /// The first segment, which is not in the ring yet.
    head: Segment,
    /// How many entries of the extended SGE ring it takes.
    extended: u32,
}

impl Wqe {
    /// Sets the length of the data, and the count of SGEs.
    #[inline(always)]
    fn describe_data(&mut self, control: u32, length: u32, sges: u32) {
        self.head =
            self.head.or(Segment::new(u64::from(length) << 32 | u64::from(control), u64::from(sges) << 56));
    }
}

/// Turns bits of the word at `at`.
#[inline(always)]
fn turn(wqebb: Wqebb<'_>, at: usize, bits: u32) {
    wqebb.store(at, wqebb.load::<u32>(at) ^ bits);
}

impl Sq {
    pub fn new(
        nic: &'static Hns,
        qp: &Qp,
        wrids: WridTable,
        dbrec: DoorbellRecord,
        window: Option<BlockRegister>,
        qpn: u32,
    ) -> Self {
        Self {
            next_extended: 0,
            level: Level::new(0),
            slots: qp.sq.bytes() as u32 / WQE_BYTES,
            qpn,
            ring: qp.sq.clone(),
            wrids,
            dbrec,
            window,
            doorbell: &nic.doorbell,
            extended: qp.extended.clone(),
            qkey: 0,
            mtu: 4096,
        }
    }

    pub fn set_level(&mut self, level: u8) {
        self.level = Level::new((level & HIGHEST_LEVEL).into());
    }

    #[inline(always)]
    fn wqebb(&self, index: u32) -> Wqebb<'_> {
        self.ring.entry(index.wrapping_mul(WQE_BYTES)).in_register()
    }

    /// Puts up to eight bytes into the fields that a datagram has for its SGEs.
    #[inline(always)]
    fn set_short_datagram<'a>(
        &self,
        index: u32,
        wqe: &mut Wqe,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) {
        let (mut data, mut shift) = (0u64, 0);
        for piece in pieces {
            let bytes = match piece.try_into() {
                Ok(whole) => u64::from_le_bytes(whole),
                Err(_) => piece.iter().rfold(0, |bytes, &byte| bytes << 8 | u64::from(byte)),
            };
            (data, shift) = (data | bytes.wrapping_shl(shift), shift + 8 * piece.len() as u32);
        }
        let fields = DatagramWqe { length, ..Default::default() }.with_data(data);
        wqe.describe_data(control::INLINE, fields.length, fields.sges_pd >> 24);
        self.wqebb(index).store(FIRST_EXTENDED, fields.first_extended);
        turn(self.wqebb(index), SOURCE_PORT, fields.source_port);
    }
}

impl SendQueue<Address> for Sq {
    /// The index of the next entry of the extended SGE ring.
    type Position = u32;
    type Wqe = Wqe;

    #[inline(always)]
    fn position(&self) -> u32 {
        self.next_extended
    }

    #[inline(always)]
    fn begin_wqe(
        &mut self,
        batch: &Batch<u32>,
        wqe: &mut Wqe,
        request: &Request<'_, Address>,
    ) -> Result<(), Refusal> {
        let (kind, wqebb) = (request.kind(), self.wqebb(batch.next));
        let ignored = if kind.transport == Transport::Datagram { IBV_SEND_FENCE } else { 0 };
        let template = &TEMPLATES[request.template_row(request.flags & !ignored)];
        let lap = (batch.next & self.slots).wrapping_neg();
        let given = Segment::new(lap.into(), 0).with_word(2, request.big_endian_immediate());
        let placed = given.shuffle([3, NO, NO, NO, NO, NO, NO, NO, 11, 10, 9, 8, NO, NO, NO, NO]);
        let head = placed.and(Segment::of(template.keep)).or(Segment::of(template.set));
        self.wrids.at(batch.next).set(request.wr.wr_id());
        if kind.transport == Transport::Datagram {
            wqebb.store(FIRST_EXTENDED, u64::from(batch.position));
        } else if kind.is_atomic {
            let (atomic, (swap_or_add, compare)) = (request.wr.atomic(), request.wr.atomic_operands());
            wqebb.set(
                16,
                Segment::new(u64::from(atomic.rkey) << 32 | u64::from(batch.position), atomic.remote_addr),
            );
            wqebb.put(48, AtomicOperands { swap_or_add, compare });
        } else {
            let remote = request
                .wr
                .load_rdma(request.load)
                .shuffle([NO, NO, NO, NO, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 6, 7]);
            wqebb.set(
                16,
                remote.and(Segment::of([all_if(REMOTE.has(request.opcode)); 4])).with_word(0, batch.position),
            );
            wqebb.set(48, Segment::ZERO);
        }
        *wqe = Wqe { head, extended: 0 };
        Ok(())
    }

    #[inline(always)]
    fn set_destination(&mut self, batch: &Batch<u32>, wqe: &mut Wqe, to: Destination<'_, Address>) {
        let number = match to {
            Destination::XrcSrq(srqn) => srqn & LOW_24_BITS,
            Destination::Datagram { address, qpn, qkey } => {
                self.level = address.level;
                let [_, _, path, gid]: [[u64; 2]; 4] = zerocopy::transmute!(address.wqe);
                let wqebb = self.wqebb(batch.next);
                turn(wqebb, SOURCE_PORT, address.wqe.source_port);
                wqebb.store(
                    offset_of!(DatagramWqe, qkey),
                    if qkey & OWN_QKEY != 0 { self.qkey } else { qkey },
                );
                wqebb.store(offset_of!(DatagramWqe, remote_qpn), qpn & LOW_24_BITS);
                wqebb.set(32, Segment::of(path));
                wqebb.set(48, Segment::of(gid));
                address.wqe.sges_pd
            }
        };
        wqe.head = wqe.head.or(Segment::ZERO.with_word(offset_of!(ConnectedWqe, sges_srq) / 4, number));
    }

    #[inline(always)]
    fn set_sges(
        &mut self,
        batch: &Batch<u32>,
        wqe: &mut Wqe,
        kind: WqeKind,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        if kind.is_atomic
            && !(sges.len() == 1 && matches!(sges.clone().next(), Some(sge) if sge.length() == 8))
        {
            return Err(Refusal::AtomicOperand);
        }
        let in_wqe = if kind.transport == Transport::Datagram { 0 } else { SGES_IN_WQE };
        let (wqebb, mut count, mut length) = (self.wqebb(batch.next), 0u32, 0u64);
        for sge in sges {
            if sge.length() == 0 {
                cold_path();
                continue;
            }
            match count.checked_sub(in_wqe) {
                None => wqebb.set(32 + (count * SGE_BYTES) as usize, sge_segment(sge)),
                Some(ahead) => {
                    self.extended.entry::<16>((batch.position + ahead) * SGE_BYTES).set(0, sge_segment(sge))
                }
            }
            (count, length) = (count + 1, length + u64::from(sge.length()));
        }
        if count == 0 && in_wqe != 0 {
            cold_path();
            wqebb.set(32, Segment::ZERO);
        }
        wqe.describe_data(0, length.try_into().map_err(|_| Refusal::MessageTooLong)?, count);
        wqe.extended = count.saturating_sub(in_wqe);
        Ok(())
    }

    #[inline(always)]
    fn short_inline_room(_: &Wqe) -> u32 {
        INLINE_IN_WQE
    }

    #[inline(always)]
    fn set_inline_data<'a>(
        &mut self,
        batch: &Batch<u32>,
        wqe: &mut Wqe,
        transport: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        let wqebb = self.wqebb(batch.next);
        if transport != Transport::Datagram {
            wqebb.set(32, Segment::ZERO);
            if length <= INLINE_IN_WQE {
                let (mut at, mut count) = (32, 0);
                for piece in pieces {
                    wqebb.write_bytes(at, piece);
                    (at, count) = (at + piece.len(), count + u32::from(!piece.is_empty()));
                }
                wqe.describe_data(control::INLINE, length, count);
                return Ok(());
            }
        } else if length <= INLINE_IN_DATAGRAM {
            self.set_short_datagram(batch.next, wqe, length, pieces);
            return Ok(());
        }
        if length > self.mtu {
            return Err(Refusal::InlineAboveMtu);
        }
        let mut at = batch.position * SGE_BYTES;
        // The padding goes first, and the data on top of it.
        self.extended.entry::<16>(at + length - 1).set(0, Segment::ZERO);
        for piece in pieces {
            self.extended.write_bytes(at, piece);
            at += piece.len() as u32;
        }
        wqebb.store(FIRST_EXTENDED, batch.position | INLINE_EXTENDED);
        wqe.extended = length.div_ceil(SGE_BYTES);
        wqe.describe_data(control::INLINE, length, wqe.extended);
        Ok(())
    }

    #[inline(always)]
    fn end_wqe(&mut self, batch: &Batch<u32>, wqe: Wqe) -> u32 {
        self.wqebb(batch.next).set(0, wqe.head);
        match wqe.extended {
            0 => batch.position,
            taken => (batch.position + taken) & (self.extended.bytes() as u32 / SGE_BYTES - 1),
        }
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, batch: &Batch<u32>) -> Result<()> {
        let (posted, first) = (batch.next as u16, self.wqebb(batch.first));
        first.prefetch(batch.count() * WQE_BYTES);
        barrier::to_device();
        match &self.window {
            Some(window) if batch.count() == 1 => {
                // Loaded before the store below, which a load of its segment would have to wait for.
                let [head, second, third, fourth] = first.segments();
                let word = head.word(0) ^ (self.level.direct(posted) | control::OWNER);
                first.store(0, word);
                barrier::to_device();
                window.write_block(0, [head.with_word(0, word), second, third, fourth]);
            }
            window => {
                let mut index = batch.first;
                loop {
                    turn(self.wqebb(index), 0, control::OWNER);
                    index = index.wrapping_add(1);
                    if index == batch.next {
                        break;
                    }
                }
                let doorbell = Doorbell::word(ring::SEND, self.qpn, self.level.doorbell(posted));
                barrier::to_device();
                match window {
                    Some(window) => window.write64(0, doorbell),
                    None => self.doorbell.write(doorbell),
                }
            }
        }
        self.dbrec.store(posted.into());
        self.next_extended = batch.position;
        Ok(())
    }

    #[inline(always)]
    fn try_ring_doorbell(&mut self, batch: &Batch<u32>) -> Option<()> {
        self.ring_doorbell(batch).ok()
    }

    fn reset(&mut self) {
        self.next_extended = 0;
        self.dbrec.store(0);
        // Old WQEs would have the owner bit of the first lap.
        self.ring.clear();
    }
}
