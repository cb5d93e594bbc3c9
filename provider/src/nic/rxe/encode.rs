//! Send and receive WQEs.

use std::mem::offset_of;

use ferroce_kernel_abi::rxe::*;
use ferroce_verbs_abi::*;
use zerocopy::{IntoBytes, transmute};

use super::address::Address;
use super::fifo::Fifo;
use crate::ffi::{Destination, Transport};
use crate::nic::{Batch, ReceiveQueue, Request, SendQueue, Sges, SharedReceiveQueue, WqeKind};
use crate::queue::{Opcodes, SlotCursor};
use crate::uverbs::Kernel;
use crate::{Refusal, Result};

/// The size of a receive WQE.
pub fn receive_bytes(sges: u32) -> usize {
    size_of::<ReceiveWqe>() + sges as usize * size_of::<rxe_sge>()
}

fn transfer(bytes: u64, sges: usize) -> Result<Transfer, Refusal> {
    let length = u32::try_from(bytes).map_err(|_| Refusal::MessageTooLong)?;
    Ok(Transfer { length, remaining: length, sges: sges as u32, ..Default::default() })
}

impl Fifo {
    #[inline(always)]
    fn write(&self, index: u32, at: usize, bytes: &[u8]) {
        self.ring.write_bytes(self.offset(index, at), bytes);
    }

    /// Writes `sges` behind the `header` of an entry, and returns what describes them.
    #[inline(always)]
    fn write_sges(&self, index: u32, header: usize, sges: impl Sges) -> Result<Transfer, Refusal> {
        let (count, mut bytes) = (sges.len(), 0);
        for (place, sge) in sges.enumerate() {
            // An `rxe_sge` is laid out as an `ibv_sge`.
            let words = [0, 1, 2, 3].map(|word| sge.bytes().word(word));
            self.write(index, header + place * size_of::<rxe_sge>(), words.as_bytes());
            bytes += u64::from(sge.length());
        }
        transfer(bytes, count)
    }
}

/// A send queue.
pub struct Sq {
    pub fifo: Fifo,
    pub kernel: &'static Kernel,
    pub handle: u32,
}

/// The fixed part of a request's WQE, but for its destination and what describes its data.
fn header(request: &Request<'_, Address>) -> Result<SendWqe, Refusal> {
    let (opcode, (address, rkey), atomic) = (request.opcode, request.wr.rdma(), request.wr.atomic());
    let carries_word = Opcodes::of(&[
        IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_WRITE_WITH_IMM,
        IBV_WR_SEND_WITH_INV,
        IBV_WR_LOCAL_INV,
    ]);
    let mut wqe = SendWqe {
        id: request.wr.wr_id(),
        opcode,
        flags: request.flags & !IBV_SEND_INLINE,
        immediate: if carries_word.has(opcode) { request.wr.immediate() } else { 0 },
        ..Default::default()
    };
    wqe.operands = match opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => return Ok(wqe),
        IBV_WR_BIND_MW => {
            let bind = request.wr.bind()?;
            transmute!(
                convert!(bind => BindOperands { address, length, region_lkey, old_rkey, new_rkey, access; })
            )
        }
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
            if !address.is_multiple_of(8) {
                return Err(Refusal::AtomicOperand);
            }
            wqe.remote_address = address;
            let swap = if opcode == IBV_WR_ATOMIC_CMP_AND_SWP { atomic.swap } else { 0 };
            transmute!(AtomicOperands {
                address,
                compare_or_add: atomic.compare_add,
                swap,
                rkey: atomic.rkey,
                reserved: 0
            })
        }
        IBV_WR_FLUSH => {
            (wqe.remote_address, wqe.transfer) = (address, transfer(atomic.swap, 0)?);
            let [kind, level, ..] = atomic.rkey.to_le_bytes();
            transmute!(FlushOperands {
                address,
                length: wqe.transfer.length,
                rkey,
                kind,
                level,
                ..Default::default()
            })
        }
        _ => {
            wqe.remote_address = address;
            transmute!(RemoteOperands { address, rkey, ..Default::default() })
        }
    };
    Ok(wqe)
}

impl SendQueue<Address> for Sq {
    /// The index in the kernel's queue, which a reset does not take back to zero.
    type Position = u32;
    /// Its `IBV_SEND_*` flags.
    type Wqe = u32;

    fn position(&self) -> u32 {
        self.fifo.published()
    }

    #[inline(never)]
    fn begin_wqe(
        &mut self,
        batch: &Batch<u32>,
        flags: &mut u32,
        request: &Request<'_, Address>,
    ) -> Result<(), Refusal> {
        let mut wqe = header(request)?;
        if request.opcode == IBV_WR_ATOMIC_WRITE {
            wqe.transfer = transfer(8, 0)?;
            self.fifo.write(batch.position, size_of::<SendWqe>(), request.wr.atomic().swap.as_bytes());
        }
        self.fifo.write(batch.position, 0, wqe.as_bytes());
        *flags = wqe.flags;
        Ok(())
    }

    #[inline(never)]
    fn set_destination(&mut self, batch: &Batch<u32>, _: &mut u32, to: Destination<'_, Address>) {
        // Soft-RoCE has no XRC.
        if let Destination::Datagram { address, qpn, qkey } = to {
            let operands =
                DatagramOperands { qpn, qkey, handle_number: address.number, ..Default::default() };
            self.fifo.write(batch.position, offset_of!(SendWqe, operands), operands.as_bytes());
            self.fifo.write(batch.position, offset_of!(SendWqe, vector), address.vector.as_bytes());
        }
    }

    fn set_sges(
        &mut self,
        batch: &Batch<u32>,
        _: &mut u32,
        kind: WqeKind,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        let transfer = self.fifo.write_sges(batch.position, size_of::<SendWqe>(), sges)?;
        if kind.is_atomic && transfer.length < 8 {
            return Err(Refusal::AtomicOperand);
        }
        self.fifo.write(batch.position, offset_of!(SendWqe, transfer), transfer.as_bytes());
        Ok(())
    }

    fn short_inline_room(_: &u32) -> u32 {
        0
    }

    fn set_inline_data<'a>(
        &mut self,
        batch: &Batch<u32>,
        flags: &mut u32,
        _: Transport,
        length: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        let mut at = size_of::<SendWqe>();
        for piece in pieces {
            self.fifo.write(batch.position, at, piece);
            at += piece.len();
        }
        self.fifo.write(batch.position, offset_of!(SendWqe, flags), (*flags | IBV_SEND_INLINE).as_bytes());
        self.fifo.write(
            batch.position,
            offset_of!(SendWqe, transfer),
            transfer(length.into(), 0)?.as_bytes(),
        );
        Ok(())
    }

    fn end_wqe(&mut self, batch: &Batch<u32>, _: u32) -> u32 {
        batch.position.wrapping_add(1)
    }

    fn ring_doorbell(&mut self, batch: &Batch<u32>) -> Result<()> {
        self.fifo.publish(batch.position);
        self.kernel.post_send(self.handle)
    }

    fn outstanding(&self) -> Option<u32> {
        Some(self.fifo.lead(self.fifo.published()))
    }

    fn reset(&mut self) {}
}

/// A receive queue, of a QP or shared.
pub struct Rq {
    pub fifo: Fifo,
    /// The index of the next WQE in the kernel's queue, which runs ahead of the published one.
    next: u32,
}

impl Rq {
    pub fn new(fifo: Fifo) -> Self {
        Self { next: fifo.published(), fifo }
    }
}

impl ReceiveQueue for Rq {
    #[inline(always)]
    fn write_wqe(&mut self, _: u32, id: u64, sges: impl Sges) -> Result<(), Refusal> {
        let transfer = self.fifo.write_sges(self.next, size_of::<ReceiveWqe>(), sges)?;
        self.fifo.write(self.next, 0, ReceiveWqe { id, reserved: 0, transfer }.as_bytes());
        self.next = self.next.wrapping_add(1);
        Ok(())
    }

    fn ring_doorbell(&mut self, _: u32) {
        self.fifo.publish(self.next);
    }

    fn outstanding(&self) -> Option<u32> {
        Some(self.fifo.lead(self.fifo.published()))
    }

    fn reset(&mut self) {
        self.next = self.fifo.published();
    }
}

impl SharedReceiveQueue for Rq {
    fn cursor(&self) -> SlotCursor {
        SlotCursor::default()
    }

    #[inline(always)]
    fn write_wqe(
        &mut self,
        _: &mut SlotCursor,
        index: u32,
        wr_id: u64,
        sges: impl Sges,
    ) -> Result<(), Refusal> {
        if self.fifo.lead(self.next) == self.fifo.capacity() {
            return Err(Refusal::QueueFull);
        }
        ReceiveQueue::write_wqe(self, index, wr_id, sges)
    }

    fn ring_doorbell(&mut self, _: &mut SlotCursor, _: u32) {
        self.fifo.publish(self.next);
    }
}
