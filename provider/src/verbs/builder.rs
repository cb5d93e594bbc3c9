//! `ibv_wr_*`. The calls run the encoder of `ibv_post_send`, so the two APIs cannot drift apart.
//!
//! An operation begins a WQE. Its data and any destination follow in either order, and the last of them ends the WQE.
//! Each `quick_` method is for the commonest case of the method that it is named after. For any other it returns None.

use std::hint::cold_path;
use std::iter::once;

use ferroce_verbs_abi::*;

use super::Qp;
use super::sq::{Batch, Refused, Sq};
use crate::ffi::{Destination, Load, SendWr, Sge, Transport};
use crate::hw::Guard;
use crate::nic::{Api, Nic, Request, SendQueue, Sges, WqeKind};
use crate::queue::Opcodes;
use crate::{Refusal, Result};

type Wqe<N> = <<N as Nic>::SendQueue as SendQueue<<N as Nic>::Address>>::Wqe;

/// What the current request waits for, with its opcode in the upper half. Each call loads it once, and stores it once.
#[derive(Clone, Copy)]
struct Awaited(u32);

impl Awaited {
    const DATA: u32 = 1;
    /// With `DATA`: the quick setters may give it one SGE, or inline data.
    const QUICK_SGE: u32 = 1 << 1;
    const QUICK_INLINE: u32 = 1 << 2;
    const ADDRESS: u32 = 1 << 3;
    const XRC_SRQ: u32 = 1 << 4;
    const DESTINATION: u32 = Self::ADDRESS | Self::XRC_SRQ;
    /// A call was refused, so the batch waits only for its end. The upper half has the errno.
    const END: u32 = 1 << 5;
    const ANYTHING: u32 = 0xffff;

    /// For a WQE that has just been begun.
    #[inline(always)]
    fn new(opcode: ibv_wr_opcode, transport: Transport) -> Self {
        let destination = match transport {
            Transport::Connected => 0,
            Transport::Datagram => Self::ADDRESS,
            Transport::Xrc => Self::XRC_SRQ,
        };
        Self(opcode << 16 | Self::DATA | destination)
    }

    #[inline(always)]
    fn has(self, parts: u32) -> bool {
        self.0 & parts != 0
    }

    #[inline(always)]
    fn upper_half(self) -> u32 {
        self.0 >> 16
    }
}

/// A WQE's vector registers would otherwise align the whole queue, which would then take one more cache line.
#[derive(Clone, Copy)]
#[repr(C, packed(8))]
struct Unaligned<T>(T);

/// The batch between `ibv_wr_start` and `ibv_wr_complete`, or one that a quick path of `ibv_post_send` hands over.
#[repr(C)]
pub(super) struct Staged<N: Nic> {
    wqe: Unaligned<Wqe<N>>,
    pub batch: Batch<N>,
    awaited: Awaited,
    /// That of the current request. The program has set the next one by the time that a setter is missed.
    wr_id: u64,
}

impl<N: Nic> Staged<N> {
    pub fn new(batch: Batch<N>) -> Self {
        Self { wqe: Unaligned(Default::default()), batch, awaited: Awaited(0), wr_id: 0 }
    }

    /// Forgets the current request, and any refusal.
    pub fn clear(&mut self) {
        self.awaited = Awaited(0);
    }
}

/// A QP between `ibv_wr_start` and the end of its batch.
pub struct Builder<'a, N: Nic> {
    pub(super) qp: &'a Qp<N>,
    pub(super) sq: &'a mut Sq<N>,
}

impl<N: Nic> Qp<N> {
    /// `ibv_wr_start`. It leaves the send lock held.
    #[inline(always)]
    pub fn start_batch(&self) {
        match self.sq.lock.lock_if_owner() {
            Some(sq) => self.stage_batch(sq),
            None => self.start_without_bias(),
        }
    }

    #[inline(never)]
    fn start_without_bias(&self) {
        self.stage_batch(self.lock_sq());
    }

    #[inline(always)]
    fn stage_batch(&self, mut sq: Guard<'_, Sq<N>>) {
        sq.staged.batch = self.begin_batch(&sq);
        sq.park();
    }

    /// Publishes the staged batch, unless a call of it was refused. It returns an errno.
    #[inline(always)]
    pub(super) fn publish_staged(&self, mut sq: Guard<'_, Sq<N>>) -> i32 {
        let batch = sq.staged.batch;
        let lone = Batch::<N> { next: batch.first.wrapping_add(1), ..batch };
        let is_lone = !sq.staged.awaited.has(Awaited::ANYTHING) && batch.next == lone.next;
        if !is_lone || self.try_publish(&mut sq, &lone).is_none() {
            return self.publish_any_staged(sq);
        }
        drop(sq);
        self.flush_if_failed(0)
    }

    #[inline(never)]
    pub(super) fn publish_any_staged(&self, mut sq: Guard<'_, Sq<N>>) -> i32 {
        Builder { qp: self, sq: &mut sq }.end_without_data();
        let Staged { batch, awaited, .. } = sq.staged;
        if awaited.has(Awaited::END) {
            sq.staged.clear();
            sq.count_turn();
            return awaited.upper_half() as i32;
        }
        if batch.count() == 0 { 0 } else { self.publish(sq, &batch) }
    }

    /// The operations that may take [`Builder::quick_operation`].
    pub fn quick_operations(&self) -> Opcodes {
        let sq = self.sq.lock.lock();
        if sq.max_sge == 0 { Opcodes::NONE } else { sq.opcodes }
    }

    /// A request with the `wr_id` and the `wr_flags` that the program has set.
    #[inline(always)]
    pub fn current_request(&self, opcode: ibv_wr_opcode) -> ibv_send_wr {
        let public = &self.base.public;
        ibv_send_wr { wr_id: public.wr_id(), send_flags: public.wr_flags(), opcode, ..Default::default() }
    }
}

impl<N: Nic> Builder<'_, N> {
    /// `ibv_wr_send` and the other operations.
    #[inline(never)]
    pub fn operation(mut self, wr: SendWr<'_, N::Address>) {
        self.end_without_data();
        if self.sq.staged.awaited.has(Awaited::END) {
            return;
        }
        match self.sq.check_opcode(wr.opcode(), false) {
            Ok(()) => self.start_request(wr, 0),
            Err(refusal) => self.refuse_request(wr, refusal),
        }
    }

    /// For one of the [`Qp::quick_operations`], when the request before it is complete.
    #[inline(always)]
    pub fn quick_operation(mut self, wr: SendWr<'_, N::Address>) -> Option<()> {
        (!self.sq.staged.awaited.has(Awaited::ANYTHING)).then_some(())?;
        let sge = if Opcodes::ATOMIC.has(wr.opcode()) { 0 } else { Awaited::QUICK_SGE };
        let inline = if Opcodes::INLINE.has(wr.opcode()) { Awaited::QUICK_INLINE } else { 0 };
        self.start_request(wr, sge | inline);
        Some(())
    }

    /// Begins the WQE of an operation that the queue has. `quick` tells which quick setters may give it its data.
    #[inline(always)]
    fn start_request(&mut self, wr: SendWr<'_, N::Address>, quick: u32) {
        let (request, batch) = (Request::new(wr, Load::ByField), self.sq.staged.batch);
        if let Err(refusal) = self.qp.admit(self.sq, batch.next) {
            return self.refuse_request(wr, refusal);
        }
        let Sq { encoder, staged, .. } = &mut *self.sq;
        if Opcodes::WITH_DATA.has(request.opcode) {
            let mut wqe = Default::default();
            if let Err(refusal) = encoder.begin_wqe(&batch, &mut wqe, &request) {
                return self.refuse_request(wr, refusal);
            }
            (staged.wqe, staged.wr_id) = (Unaligned(wqe), wr.wr_id());
            staged.awaited = Awaited(Awaited::new(request.opcode, wr.transport()).0 | quick);
        } else {
            match encoder.write_without_data(&batch, &request) {
                Ok(position) => {
                    staged.batch = Batch::<N> { position, next: batch.next.wrapping_add(1), ..batch }
                }
                Err(refusal) => return self.refuse_request(wr, refusal),
            }
            staged.awaited = Awaited(request.opcode << 16);
        }
    }

    #[inline(always)]
    fn refuse_request(&mut self, wr: SendWr<'_, N::Address>, refusal: Refusal) {
        cold_path();
        (self.sq.staged.awaited, self.sq.staged.wr_id) = (Awaited(wr.opcode() << 16), wr.wr_id());
        self.refuse(refusal, 0);
    }

    /// Lets `set` give the current WQE a part, and ends the WQE unless it is then `still` to wait for another.
    #[inline(always)]
    fn set_part(
        &mut self,
        still: Awaited,
        set: impl FnOnce(&mut N::SendQueue, &Batch<N>, &mut Wqe<N>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Sq { encoder, staged, .. } = &mut *self.sq;
        let (batch, Unaligned(mut wqe)) = (staged.batch, staged.wqe);
        set(encoder, &batch, &mut wqe)?;
        if still.has(Awaited::ANYTHING) {
            staged.wqe = Unaligned(wqe);
        } else {
            (staged.batch.position, staged.batch.next) =
                (encoder.end_wqe(&batch, wqe), batch.next.wrapping_add(1));
        }
        staged.awaited = still;
        Ok(())
    }

    /// What the current request waits for once it has its data.
    #[inline(always)]
    fn after_data(&self, transport: Transport) -> Awaited {
        let data = Awaited::DATA | Awaited::QUICK_SGE | Awaited::QUICK_INLINE;
        Awaited(if transport == Transport::Connected { 0 } else { self.sq.staged.awaited.0 & !data })
    }

    /// The current request's opcode, if it waits for data.
    #[inline(always)]
    fn awaits_data(&self) -> Result<ibv_wr_opcode, Refusal> {
        let awaited = self.sq.staged.awaited;
        awaited.has(Awaited::DATA).then_some(awaited.upper_half()).ok_or(Refusal::Misordered)
    }

    #[inline(always)]
    fn write_sges(&mut self, kind: WqeKind, sges: impl Sges) -> Result<(), Refusal> {
        self.set_part(
            self.after_data(kind.transport),
            #[inline(always)]
            |encoder, batch, wqe| encoder.set_sges(batch, wqe, kind, sges),
        )
    }

    #[inline(always)]
    fn write_inline<'a>(
        &mut self,
        transport: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        self.set_part(
            self.after_data(transport),
            #[inline(always)]
            |encoder, batch, wqe| encoder.set_inline_data(batch, wqe, transport, length, pieces),
        )
    }

    /// How many SGEs a request may have.
    #[inline(always)]
    pub fn max_sge(&self) -> u32 {
        self.sq.max_sge
    }

    /// How much inline data a request may have.
    #[inline(always)]
    pub fn max_inline(&self) -> u32 {
        self.sq.max_inline
    }

    /// `ibv_wr_set_sge` and `ibv_wr_set_sge_list`, with no more than [`Self::max_sge`].
    #[inline(always)]
    pub fn set_sges(&mut self, sges: &[ibv_sge]) {
        let (sges, transport) = (Sge::load_all(sges, Load::ByField), self.qp.transport());
        match self.awaits_data() {
            // This arm gets an instance without the branches for other kinds.
            Ok(..=IBV_WR_RDMA_READ) if transport == Transport::Connected => {
                self.write_sges(WqeKind { transport: Transport::Connected, is_atomic: false }, sges)
            }
            Ok(opcode) => self.write_sges(WqeKind::new(transport, opcode), sges),
            Err(refusal) => Err(refusal),
        }
        .unwrap_or_else(|refusal| self.refuse(refusal, 0));
    }

    /// For one SGE of a request that is no atomic.
    #[inline(always)]
    pub fn quick_set_sge(mut self, transport: Transport, sge: Sge) -> Option<()> {
        (self.sq.staged.awaited.has(Awaited::QUICK_SGE) && sge.is_ordinary()).then_some(())?;
        self.write_sges(WqeKind { transport, is_atomic: false }, once(sge)).ok()
    }

    /// `ibv_wr_set_inline_data` and `ibv_wr_set_inline_data_list`. The `pieces` add up to `length`, and are not looked
    /// at if that is too long.
    #[inline(always)]
    pub fn set_inline_data<'a>(mut self, length: u64, pieces: impl Iterator<Item = &'a [u8]>) {
        match self.awaits_data() {
            _ if length > self.sq.max_inline.into() => Err(Refusal::InlineTooLong),
            Ok(..=IBV_WR_SEND_WITH_IMM) if self.qp.transport() == Transport::Connected => {
                self.write_inline(Transport::Connected, length as u32, pieces)
            }
            Ok(opcode) if Opcodes::INLINE.has(opcode) => {
                self.write_inline(self.qp.transport(), length as u32, pieces)
            }
            other => other.and(Err(Refusal::CannotInline)),
        }
        .unwrap_or_else(|refusal| self.refuse(refusal, length as i64));
    }

    /// For one piece on a connected QP, if it fits the first WQEBB.
    #[inline(always)]
    pub fn quick_set_inline_data(mut self, piece: &[u8]) -> Option<()> {
        let Staged { awaited, wqe: Unaligned(wqe), .. } = self.sq.staged;
        let fits = |room: u32| piece.len() <= room as usize;
        let is_quick = awaited.has(Awaited::QUICK_INLINE) && !piece.is_empty() && fits(self.sq.max_inline);
        (is_quick && fits(N::SendQueue::short_inline_room(&wqe))).then_some(())?;
        self.write_inline(Transport::Connected, piece.len() as u32, once(piece)).ok()
    }

    /// `ibv_wr_set_ud_addr` and `ibv_wr_set_xrc_srqn`.
    #[inline(always)]
    pub fn set_destination(mut self, destination: Destination<'_, N::Address>) {
        let awaited = self.sq.staged.awaited;
        let part = if let Destination::XrcSrq(_) = destination { Awaited::XRC_SRQ } else { Awaited::ADDRESS };
        if !awaited.has(part) {
            cold_path();
            // A bind or an invalidation is complete already, and needs no destination.
            if !Opcodes::WINDOW.has(awaited.upper_half()) {
                self.refuse(Refusal::Misordered, 0);
            }
            return;
        }
        let _ = self.set_part(
            Awaited(awaited.0 & !part),
            #[inline(always)]
            |encoder, batch, wqe| {
                encoder.set_destination(batch, wqe, destination);
                Ok(())
            },
        );
    }

    /// Ends a request for which the program has set no data: it has none.
    #[inline(always)]
    fn end_without_data(&mut self) {
        #[cold]
        #[inline(never)]
        fn end<N: Nic>(builder: &mut Builder<'_, N>) {
            match builder.sq.staged.awaited.has(Awaited::DESTINATION) {
                true => builder.refuse(Refusal::Misordered, 0),
                false => builder.set_sges(&[]),
            }
        }
        if self.sq.staged.awaited.has(Awaited::DATA | Awaited::DESTINATION) {
            end(self);
        }
    }

    /// Fails the batch, unless it has failed already. `size` is the request's count of SGEs, or of bytes.
    #[inline(always)]
    pub fn refuse(&mut self, refusal: Refusal, size: i64) {
        #[cold]
        #[inline(never)]
        fn refuse<N: Nic>(qp: &Qp<N>, sq: &mut Sq<N>, refusal: Refusal, size: i64) {
            let Staged { awaited, wr_id, .. } = sq.staged;
            if !awaited.has(Awaited::END) {
                let errno = qp.refuse_send(
                    sq,
                    Refused { refusal, wr_id, opcode: awaited.upper_half(), size },
                    Api::Builder,
                );
                sq.staged.awaited = Awaited((errno as u32) << 16 | Awaited::END);
            }
        }
        refuse(self.qp, self.sq, refusal, size);
    }
}
