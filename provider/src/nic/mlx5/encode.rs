//! The send WQE encoder. A WQE takes as many WQEBBs as it needs, and may wrap round the ring's end.

use std::hint::cold_path;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use zerocopy::FromBytes;

use super::ctrl::NextCtrl;
use super::qp::Qp;
use super::uar::DoorbellHandle;
use super::umr::KeyChange;
use crate::ffi::{Destination, Transport};
use crate::hw::{DoorbellRecord, Ring, Segment, Wqebb, barrier};
use crate::nic::connectx::*;
use crate::nic::{Batch, Request, SendQueue, Sges, WqeKind};
use crate::queue::{WqHead, WqTail, WridEntry, WridTable};
use crate::{Refusal, Result};

/// What the poller needs of a request, by the WQEBB at which its WQE starts. A CQE names only that.
#[derive(FromBytes)]
pub struct WqeMeta {
    wr_id: AtomicU64,
    /// The producer index behind the request.
    head: AtomicU32,
    /// For a bind or an invalidation, which are one opcode to the NIC.
    wc_opcode: AtomicU32,
}

impl WqeMeta {
    #[inline(always)]
    pub fn wc_opcode(&self) -> ibv_wc_opcode {
        self.wc_opcode.load(Relaxed)
    }
}

impl WridEntry for WqeMeta {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.wr_id.load(Relaxed)
    }

    #[inline(always)]
    fn find<'a>(queue: &'a WqTail<Self>, head: &WqHead, wqe_index: u32) -> Option<(&'a Self, u32)> {
        let (meta, tail) = (queue.wrids.at(wqe_index), queue.get());
        let behind = meta.head.load(Relaxed);
        queue.is_published(head, tail, behind.wrapping_sub(tail).wrapping_sub(1)).then_some((meta, behind))
    }

    fn reset(table: &WridTable<Self>) {
        // Pages that were never written are to stay so.
        let heads = (0..table.length()).map(|wqebb| &table.at(wqebb).head);
        heads.filter(|head| head.load(Relaxed) != 0).for_each(|head| head.store(0, Relaxed));
    }
}

/// A send queue.
#[repr(C)]
pub struct Sq {
    next: NextCtrl,
    doorbell: DoorbellHandle,
    ring: Ring,
    wrids: WridTable<WqeMeta>,
    dbrec: DoorbellRecord,
    /// The share of the ring that each request may take.
    most_bytes: u32,
}

#[derive(Clone, Copy)]
pub struct Position {
    next: NextCtrl,
    /// The size of the last WQE.
    last_bytes: u32,
}

impl Sq {
    pub fn new(
        qp: &Qp,
        wrids: WridTable<WqeMeta>,
        doorbell: DoorbellHandle,
        wqe_bytes: u32,
        signal_all: bool,
    ) -> Self {
        let (next, most_bytes) = (NextCtrl::new(qp.qpn, signal_all), wqe_bytes.min(MOST_SEGMENTS * SEGMENT));
        Self { next, doorbell, ring: qp.sq.clone(), wrids, dbrec: qp.sq_dbrec.clone(), most_bytes }
    }

    /// A QP that declared few operations has small WQEs, which others may not fit.
    #[inline(always)]
    fn check_size(&self, bytes: u32) -> Result<(), Refusal> {
        if bytes <= WQEBB || bytes <= self.most_bytes { Ok(()) } else { Err(Refusal::LargerThanWqe) }
    }

    #[inline(always)]
    fn first_wqebb(&self, batch: &Batch<Position>) -> Wqebb<'_> {
        self.ring.entry(batch.position.next.offset()).in_register()
    }

    /// Rings the doorbell. Unless it `may_wait`, it leaves a long WQE, and a shared register that is not to be had at once.
    #[inline(always)]
    fn ring(&mut self, batch: &Batch<Position>, may_wait: bool) -> Option<()> {
        (may_wait || batch.position.last_bytes <= WQEBB).then_some(())?;
        if self.doorbell.needs_lock {
            let _guard = self.doorbell.lock.lock_if(may_wait)?;
            self.next = batch.position.next;
            self.write_doorbell(batch);
        } else {
            self.next = batch.position.next;
            self.write_doorbell(batch);
        }
        Some(())
    }

    /// A lone WQE that fits goes through BlueFlame, so that the NIC need not fetch it.
    #[inline(always)]
    fn write_doorbell(&self, batch: &Batch<Position>) {
        let (register, Position { next, last_bytes }) = (&self.doorbell.register, batch.position);
        let offset = next.offset().wrapping_sub(wqebbs(last_bytes) * WQEBB);
        let last = self.ring.entry(offset).in_register();
        last.prefetch(wqebbs(last_bytes) * WQEBB);
        barrier::to_device();
        self.dbrec.store((next.wqebb() & 0xffff).to_be());
        if batch.count() == 1 && register.takes(last_bytes) {
            register.write_wqe(last.segments(), &self.ring, offset, last_bytes);
        } else {
            cold_path();
            register.write_doorbell(last.load(0));
        }
    }

    #[inline(always)]
    fn set_wr_id(&self, batch: &Batch<Position>, wr_id: u64) -> &WqeMeta {
        let meta = self.wrids.at(batch.position.next.wqebb());
        meta.wr_id.store(wr_id, Relaxed);
        meta.head.store(batch.next.wrapping_add(1), Relaxed);
        meta
    }
}

/// How many WQEBBs a WQE of `bytes` takes. Written so, it is a constant on the quick paths.
#[inline(always)]
fn wqebbs(bytes: u32) -> u32 {
    if bytes <= WQEBB { 1 } else { bytes.div_ceil(WQEBB) }
}

/// How many bytes a WQE has between its control segment and those of its operation.
#[inline(always)]
pub fn destination_bytes(transport: Transport) -> u32 {
    match transport {
        Transport::Connected => 0,
        Transport::Datagram => size_of::<AddressVector>() as u32,
        Transport::Xrc => size_of::<XrcTarget>() as u32,
    }
}

impl SendQueue<AddressVector> for Sq {
    type Position = Position;
    type Wqe = Wqe;

    #[inline(always)]
    fn position(&self) -> Position {
        Position { next: self.next, last_bytes: 0 }
    }

    #[inline(always)]
    fn begin_wqe(
        &mut self,
        batch: &Batch<Position>,
        wqe: &mut Wqe,
        request: &Request<'_, AddressVector>,
    ) -> Result<(), Refusal> {
        let (transport, wqebb) = (request.wr.transport(), self.first_wqebb(batch));
        let (ctrl, destination) = (batch.position.next.ctrl(request), destination_bytes(transport));
        self.set_wr_id(batch, request.wr.wr_id());
        if transport != Transport::Datagram {
            write_operation(wqebb, (SEGMENT + destination) as usize, request);
        }
        *wqe = Wqe::new(ctrl, request.opcode, destination);
        Ok(())
    }

    #[inline(always)]
    fn set_destination(&mut self, batch: &Batch<Position>, _: &mut Wqe, to: Destination<'_, AddressVector>) {
        let wqebb = self.first_wqebb(batch);
        match to {
            Destination::XrcSrq(srqn) => wqebb.set(16, Segment::ZERO.with_word(0, srqn.to_be())),
            Destination::Datagram { address, qpn, qkey } => {
                let [first, second, third] = zerocopy::transmute!(*address);
                let first = Segment::of::<[u32; 4]>(first)
                    .with_word(offset_of!(AddressVector, qkey) / 4, qkey.to_be())
                    .with_word(offset_of!(AddressVector, remote_qpn) / 4, (qpn | EXTENDED_AV).to_be());
                wqebb.set(16, first);
                wqebb.set(32, Segment::of(second));
                wqebb.set(48, Segment::of(third));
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
        let header = wqe.data_offset(kind.transport);
        self.check_size(header + sges.len() as u32 * SEGMENT)?;
        let (first, mut count) = (self.first_wqebb(batch), 0);
        for sge in sges {
            // To the NIC a length of zero means 2 GiB, so empty SGEs are left out.
            if !sge.is_ordinary() {
                cold_path();
                check_length(sge)?;
                continue;
            }
            let pointer = data_pointer(if kind.is_atomic { sge.with_length(8) } else { sge });
            match header + count * SEGMENT {
                at @ ..WQEBB => first.set(at as usize, pointer),
                at => self.ring.entry::<16>(batch.position.next.offset().wrapping_add(at)).set(0, pointer),
            }
            count += 1;
        }
        wqe.data_segments = count;
        Ok(())
    }

    #[inline(always)]
    fn short_inline_room(wqe: &Wqe) -> u32 {
        wqe.short_inline_room()
    }

    #[inline(always)]
    fn set_inline_data<'a>(
        &mut self,
        batch: &Batch<Position>,
        wqe: &mut Wqe,
        transport: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        if length == 0 {
            return Ok(());
        }
        let start = batch.position.next.offset().wrapping_add(wqe.data_offset(transport));
        let Err(pieces) = wqe.write_short_inline(self.first_wqebb(batch), length, pieces) else {
            return Ok(());
        };
        wqe.data_segments = (INLINE_HEADER + length).div_ceil(SEGMENT);
        self.check_size(wqe.bytes())?;
        // The padding goes first, and the data on top of it.
        self.ring.entry::<16>(start.wrapping_add(INLINE_HEADER + length - 1)).set(0, Segment::ZERO);
        self.ring.entry::<4>(start).store(0, inline_header(length));
        let mut at = start + INLINE_HEADER;
        for piece in pieces {
            self.ring.write_bytes(at, piece);
            at = at.wrapping_add(piece.len() as u32);
        }
        Ok(())
    }

    #[inline(always)]
    fn end_wqe(&mut self, batch: &Batch<Position>, wqe: Wqe) -> Position {
        self.first_wqebb(batch).set(0, wqe.ctrl());
        let (this, bytes) = (batch.position.next, wqe.bytes());
        Position { next: this.after(wqebbs(bytes)), last_bytes: bytes }
    }

    #[inline(always)]
    fn write_without_data(
        &mut self,
        batch: &Batch<Position>,
        request: &Request<'_, AddressVector>,
    ) -> Result<Position, Refusal> {
        let (change, this) = (KeyChange::of(request)?, batch.position.next);
        self.check_size(change.bytes())?;
        let wc_opcode = if request.opcode == IBV_WR_BIND_MW { IBV_WC_BIND_MW } else { IBV_WC_LOCAL_INV };
        self.set_wr_id(batch, request.wr.wr_id()).wc_opcode.store(wc_opcode, Relaxed);
        change.write(&self.ring, this.offset(), this.qpn());
        let mut wqe = Wqe::new(this.ctrl(request).with_word(3, change.key().to_be()), request.opcode, 0);
        wqe.data_segments = change.bytes() / SEGMENT - 1;
        let position = self.end_wqe(batch, wqe);
        Ok(Position { next: position.next.behind_key_change(), ..position })
    }

    #[inline(always)]
    fn ring_doorbell(&mut self, batch: &Batch<Position>) -> Result<()> {
        // As it may wait, it always rings.
        self.ring(batch, true);
        Ok(())
    }

    #[inline(always)]
    fn try_ring_doorbell(&mut self, batch: &Batch<Position>) -> Option<()> {
        self.ring(batch, false)
    }

    fn reset(&mut self) {
        self.next = self.next.reset();
        self.dbrec.store(0);
    }
}
