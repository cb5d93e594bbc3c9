//! The send WQE encoder. Each WQE is written with the owner bit of the lap before, and ringing turns those bits.

use std::mem::offset_of;

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::slots::Slots;
use crate::ffi::{Destination, Transport};
use crate::hw::{QueueLock, Register, Segment, Wqebb, barrier};
use crate::nic::connectx::{self, *};
use crate::nic::{Batch, Request, SendQueue, Sges, TEMPLATE_ROWS, WqeKind};
use crate::queue::{Opcodes, WridTable};
use crate::{Refusal, Result};

const FLAGS_BYTE: usize = offset_of!(Control, srq_flags) + 3;
/// A bind and an invalidation have this many segments behind their control segment.
const KEY_CHANGE_SEGMENTS: u32 = size_of::<BindWindow>() as u32 / SEGMENT;

/// They are given the owner bit and the immediate data.
const TEMPLATES: [CtrlTemplate; TEMPLATE_ROWS] = {
    let (mut table, mut row) = ([CtrlTemplate { keep: [0; 16], set: [0; 16] }; TEMPLATE_ROWS], 0);
    while row < TEMPLATE_ROWS {
        let (verb, flags) = (row as u32 / 8, row as u32 % 8);
        let operation = match verb {
            IBV_WR_BIND_MW => Operation::new(opcode::BIND, 1),
            IBV_WR_LOCAL_INV => Operation::new(opcode::LOCAL_INVALIDATE, 1),
            _ => OPERATIONS[verb as usize],
        };
        table[row] = CtrlTemplate::new(verb, operation);
        let set = &mut table[row].set;
        set[SIZE_BYTE] |= if flags & IBV_SEND_FENCE != 0 { FENCE as u8 } else { 0 };
        set[FLAGS_BYTE] = (if flags & IBV_SEND_SIGNALED != 0 { control::SIGNALED } else { 0 }
            | if flags & IBV_SEND_SOLICITED != 0 { control::SOLICITED } else { 0 }
            | if Opcodes::WINDOW.has(verb) { control::STRONG_ORDER } else { 0 })
            as u8;
        row += 1;
    }
    table
};

/// A send queue.
#[repr(C)]
pub struct Sq {
    /// The QP number, as a doorbell has it.
    qpn: u32,
    /// The `IBV_SEND_*` bits that every request gets.
    flags: u32,
    doorbell: &'static Register<u32>,
    slots: Slots,
    wrids: WridTable,
    blueflame: Option<&'static (BlueFlame, QueueLock<()>)>,
}

#[derive(Clone, Copy, Default)]
pub struct Wqe {
    segments: connectx::Wqe,
    /// The NIC needs nothing else from memory to start on it, so BlueFlame pays.
    is_self_contained: bool,
}

/// The size of the last WQE if that is self-contained, and else zero.
type Position = u32;

impl Sq {
    pub fn new(nic: &'static Mlx4, slots: Slots, wrids: WridTable, qpn: u32, signal_all: bool) -> Self {
        let (doorbell, blueflame) = (&nic.send_doorbell, nic.blueflame.as_deref());
        let flags = if signal_all { IBV_SEND_SIGNALED } else { 0 };
        Self { qpn: (qpn << 8).to_be(), flags, doorbell, slots, wrids, blueflame }
    }

    /// Turns the owner bits of a batch and rings the doorbell. Unless it `may_wait`, it leaves a ring that needs stamps,
    /// and a BlueFlame register that is not to be had at once.
    #[inline(always)]
    fn ring(&self, batch: &Batch<Position>, may_wait: bool) -> Option<()> {
        let (last, has_stamps, bytes) =
            (batch.next.wrapping_sub(1), self.slots.has_long_wqes(), batch.position);
        if has_stamps || bytes > WQEBB {
            may_wait.then_some(())?;
            self.slots.stamp_before_ringing(batch.first, batch.next);
        }
        if batch.count() == 1
            && bytes != 0
            && let Some((register, lock)) = self.blueflame
            && register.takes(bytes)
        {
            let _guard = lock.lock_if(may_wait)?;
            barrier::to_device();
            self.write_blueflame(register, last, bytes);
        } else {
            barrier::to_device();
            self.slots.turn_owner_bits(batch.first, batch.next);
            barrier::to_device();
            self.doorbell.write(self.qpn);
        }
        if has_stamps {
            // Behind the doorbell, which then waits for no cache line that these stores need.
            self.slots.stamp_ahead_of(last);
        }
        Some(())
    }

    /// Turns the owner bit of a WQE, and writes all of it to BlueFlame.
    #[inline(always)]
    fn write_blueflame(&self, register: &BlueFlame, index: u32, bytes: u32) {
        let first = self.slots.first_wqebb(index);
        // BlueFlame is not told the QP and the index in any other way.
        let bits = u64::from((index << 16).to_be() << 8 | u32::from(OWNER)) | u64::from(self.qpn) << 32;
        let (mut segments, start) = (first.segments(), first.load::<u64>(0) ^ bits);
        segments[0] = Segment::new(start, first.load(8));
        first.store(0, start);
        register.write_wqe(segments, &self.slots.ring, self.slots.offset(index), bytes);
    }
}

/// Writes the segments of a bind or an invalidation.
#[inline(always)]
fn write_key_change(wqebb: Wqebb<'_>, request: &Request<'_, AddressVector>) -> Result<(), Refusal> {
    if request.opcode == IBV_WR_LOCAL_INV {
        wqebb.set(
            16,
            Segment::ZERO.with_word(offset_of!(LocalInvalidate, key) / 4, request.wr.immediate().to_be()),
        );
        wqebb.set(32, Segment::ZERO);
        return Ok(());
    }
    let wanted = request.wr.bind()?;
    let moved = |asked: u32, bit: u32| (wanted.access & asked) * (bit / asked);
    let access = moved(IBV_ACCESS_REMOTE_READ, bind::REMOTE_READ)
        | moved(IBV_ACCESS_REMOTE_WRITE, bind::REMOTE_WRITE)
        | moved(IBV_ACCESS_REMOTE_ATOMIC, bind::ATOMIC);
    let kind = if wanted.window_type == IBV_MW_TYPE_2 { bind::TYPE_2 } else { 0 };
    let segments = BindWindow {
        access: access.into(),
        flags: (kind | moved(IBV_ACCESS_ZERO_BASED, bind::ZERO_BASED)).into(),
        new_rkey: wanted.new_rkey.into(),
        region_lkey: wanted.region_lkey.into(),
        address: wanted.address.into(),
        length: wanted.length.into(),
    };
    wqebb.put(16, segments);
    Ok(())
}

impl SendQueue<AddressVector> for Sq {
    type Position = Position;
    type Wqe = Wqe;

    #[inline(always)]
    fn position(&self) -> Position {
        0
    }

    #[inline(always)]
    fn begin_wqe(
        &mut self,
        batch: &Batch<Position>,
        wqe: &mut Wqe,
        request: &Request<'_, AddressVector>,
    ) -> Result<(), Refusal> {
        let (index, is_datagram) = (batch.next, request.wr.transport() == Transport::Datagram);
        let given = Segment::new(self.slots.withheld_owner(index).into(), 0)
            .with_word(3, request.big_endian_immediate());
        let ctrl = TEMPLATES[request.template_row(request.flags | self.flags)].apply(given);
        let destination = if is_datagram { size_of::<AddressVector>() as u32 } else { 0 };
        let (mut segments, wqebb) =
            (connectx::Wqe::new(ctrl, request.opcode, destination), self.slots.first_wqebb(index));
        self.wrids.at(index).set(request.wr.wr_id());
        if Opcodes::WINDOW.has(request.opcode) {
            write_key_change(wqebb, request)?;
            segments.data_segments = KEY_CHANGE_SEGMENTS;
        } else if !is_datagram {
            write_operation(wqebb, SEGMENT_BYTES, request);
        }
        *wqe = Wqe { segments, is_self_contained: request.opcode == IBV_WR_RDMA_READ };
        Ok(())
    }

    #[inline(always)]
    fn set_destination(
        &mut self,
        batch: &Batch<Position>,
        wqe: &mut Wqe,
        to: Destination<'_, AddressVector>,
    ) {
        match to {
            Destination::XrcSrq(srqn) => {
                let word = offset_of!(Control, srq_flags) / 4;
                wqe.segments.set_ctrl_bits(Segment::ZERO.with_word(word, (srqn << 8).to_be()));
            }
            Destination::Datagram { address, qpn, qkey } => {
                const { assert!(offset_of!(AddressVector, remote_qpn) == 32) };
                let [first, second, third]: [[u32; 4]; 3] = zerocopy::transmute!(*address);
                let wqebb = self.slots.first_wqebb(batch.next);
                wqebb.set(16, Segment::of(first));
                wqebb.set(32, Segment::of(second));
                wqebb.set(48, Segment::of(third).with_word(0, qpn.to_be()).with_word(1, qkey.to_be()));
            }
        }
    }

    #[inline(always)]
    fn set_sges(
        &mut self,
        batch: &Batch<Position>,
        wqe: &mut Wqe,
        kind: WqeKind,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        let (header, count) = (wqe.segments.data_offset(kind.transport), sges.len() as u32);
        if kind.is_atomic && count != 1 {
            return Err(Refusal::AtomicOperand);
        }
        // That is a write of nothing.
        wqe.is_self_contained |= count == 0 && header == 2 * SEGMENT;
        wqe.segments.data_segments = count;
        self.slots.write_sges(batch.next, header, sges)
    }

    #[inline(always)]
    fn short_inline_room(wqe: &Wqe) -> u32 {
        wqe.segments.short_inline_room()
    }

    #[inline(always)]
    fn set_inline_data<'a>(
        &mut self,
        batch: &Batch<Position>,
        Wqe { segments, is_self_contained }: &mut Wqe,
        transport: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        if length == 0 {
            return Ok(());
        }
        *is_self_contained = true;
        let header = segments.data_offset(transport);
        if let Err(pieces) = segments.write_short_inline(self.slots.first_wqebb(batch.next), length, pieces) {
            segments.data_segments = self.slots.write_inline(batch.next, header, length, pieces)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn end_wqe(&mut self, batch: &Batch<Position>, wqe: Wqe) -> Position {
        let first = self.slots.first_wqebb(batch.next);
        first.set(0, wqe.segments.ctrl());
        first.prefetch(self.slots.offset(1));
        if wqe.is_self_contained { wqe.segments.bytes() } else { 0 }
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, batch: &Batch<Position>) -> Result<()> {
        self.ring(batch, true);
        Ok(())
    }

    #[inline(always)]
    fn try_ring_doorbell(&mut self, batch: &Batch<Position>) -> Option<()> {
        self.ring(batch, false)
    }

    fn reset(&mut self) {
        self.slots.reset();
    }
}
