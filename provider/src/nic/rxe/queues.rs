//! WQEs and completions.

use std::mem::offset_of;

use ferroce_kernel_abi::rxe::*;
use ferroce_kernel_abi::uverbs::ib_uverbs_wc;
use ferroce_verbs_abi::*;
use zerocopy::{IntoBytes, transmute};

use super::Rxe;
use super::fifo::Fifo;
use crate::heap::SlotsView;
use crate::hw::Ring;
use crate::nic::{
    Closing, CompletionQueue, Decoded, Notifier, Owner, Pen, ReceiveQueue, Rung, Scatter, SendQueue,
    SharedQueue, Span,
};
use crate::queue::{Entry, Opcodes, Origin, Payload, Refusal, Request, SlotLedger, Sources, Target};
use crate::uverbs::Kernel;

/// The size of a receive WQE.
pub fn receive_bytes(sges: u32) -> usize {
    size_of::<ReceiveWqe>() + sges as usize * size_of::<rxe_sge>()
}

fn transfer(bytes: u64, sges: usize) -> Result<Transfer, Refusal> {
    let length = u32::try_from(bytes).map_err(|_| Refusal::MessageTooLong)?;
    Ok(Transfer { length, remaining: length, sges: sges as u32, ..Default::default() })
}

fn write_sges(ring: Ring, offset: usize, pieces: &[ibv_sge]) {
    for (index, piece) in pieces.iter().enumerate() {
        let sge = convert!(piece => rxe_sge { addr, length, lkey; });
        ring.write_bytes(offset + index * size_of::<rxe_sge>(), sge.as_bytes());
    }
}

pub struct Sends {
    pub fifo: Fifo,
    pub kernel: &'static Kernel,
    pub handle: u32,
}

/// A WQE that lacks its data.
#[derive(Clone, Copy)]
pub struct Draft {
    start: usize,
    opcode: ibv_wr_opcode,
    flags: u32,
}

/// The fixed part of a request's WQE, but for its target and what describes its data.
fn header(request: Request<'_, Rxe>) -> Result<SendWqe, Refusal> {
    let (opcode, (address, rkey), atomic) = (request.opcode(), request.remote(), request.atomic());
    let carries_word = Opcodes::of(&[
        IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_WRITE_WITH_IMM,
        IBV_WR_SEND_WITH_INV,
        IBV_WR_LOCAL_INV,
    ]);
    let mut wqe = SendWqe {
        id: request.id(),
        opcode,
        flags: request.flags() & !IBV_SEND_INLINE,
        immediate: if carries_word.has(opcode) { request.immediate() } else { 0 },
        ..Default::default()
    };
    wqe.operands = match opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => return Ok(wqe),
        IBV_WR_BIND_MW => {
            let bind = request.bind()?;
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

impl SendQueue<Rxe> for Sends {
    type Batch = u32;
    type Draft = Draft;

    fn begin(&self) -> u32 {
        self.fifo.position
    }

    fn is_at_start(&self, &position: &u32) -> bool {
        position == self.fifo.position
    }

    #[inline(never)]
    fn open(
        &mut self,
        position: u32,
        _: &SlotsView<Entry<()>>,
        request: Request<'_, Rxe>,
    ) -> Result<Draft, Refusal> {
        let (ring, start, mut wqe) = (self.fifo.ring, self.fifo.offset(position), header(request)?);
        if request.opcode() == IBV_WR_ATOMIC_WRITE {
            wqe.transfer = transfer(8, 0)?;
            ring.write_bytes(start + size_of::<SendWqe>(), request.atomic().swap.as_bytes());
        }
        ring.write_bytes(start, wqe.as_bytes());
        Ok(Draft { start, opcode: wqe.opcode, flags: wqe.flags })
    }

    #[inline(never)]
    fn aim(&mut self, _: &mut u32, Draft { start, .. }: Draft, target: Target<'_, Rxe>) {
        // Soft-RoCE has no XRC.
        if let Target::Datagram { address, qpn, qkey } = target {
            let operands =
                DatagramOperands { qpn, qkey, handle_number: address.number, ..Default::default() };
            self.fifo.ring.write_bytes(start + offset_of!(SendWqe, operands), operands.as_bytes());
            self.fifo.ring.write_bytes(start + offset_of!(SendWqe, vector), address.vector.as_bytes());
        }
    }

    #[inline(never)]
    fn close(
        &mut self,
        batch: &mut u32,
        request: Closing<Draft>,
        payload: Payload<'_>,
    ) -> Result<(), Refusal> {
        let position = *batch;
        let (ring, Draft { start, opcode, flags }) = (self.fifo.ring, request.draft);
        let mut data = start + size_of::<SendWqe>();
        let sges = match payload {
            _ if Opcodes::PERSISTENT.has(opcode) => {
                *batch = position.wrapping_add(1);
                return Ok(());
            }
            _ if request.odd_atomic && payload.bytes() < 8 => return Err(Refusal::AtomicOperand),
            Payload::Single(piece) => std::slice::from_ref(piece.sge()),
            Payload::Gather(pieces) => pieces,
            Payload::Inline(inline) => {
                ring.write_bytes(start + offset_of!(SendWqe, flags), (flags | IBV_SEND_INLINE).as_bytes());
                inline.each(|piece| {
                    ring.write_bytes(data, piece);
                    data += piece.len();
                });
                &[]
            }
        };
        ring.write_bytes(
            start + offset_of!(SendWqe, transfer),
            transfer(payload.bytes(), sges.len())?.as_bytes(),
        );
        write_sges(ring, data, sges);
        *batch = position.wrapping_add(1);
        Ok(())
    }

    fn ring(&mut self, position: u32, _: Span, _: &Origin<Rxe>, unlock: impl FnOnce()) -> Rung {
        self.fifo.position = position;
        self.fifo.publish();
        let outcome = self.kernel.post_send(self.handle);
        unlock();
        Rung(crate::Error::code(outcome))
    }

    fn retired(&self, origin: &Origin<Rxe>, published: u32) -> u32 {
        self.fifo.retired(origin, published)
    }

    fn reset(&mut self) {
        self.fifo.reset();
    }
}

impl ReceiveQueue<Rxe> for Fifo {
    fn write(
        &mut self,
        _: u32,
        Scatter { id: &id, pieces: scatter, .. }: Scatter<'_>,
    ) -> Result<(), Refusal> {
        let transfer = transfer(Payload::Gather(scatter).bytes(), scatter.len())?;
        let start = self.offset(self.position);
        self.ring.write_bytes(start, ReceiveWqe { id, reserved: 0, transfer }.as_bytes());
        write_sges(self.ring, start + size_of::<ReceiveWqe>(), scatter);
        self.position = self.position.wrapping_add(1);
        Ok(())
    }

    fn ring(&mut self, _: u32, _: &Origin<Rxe>, unlock: impl FnOnce()) -> Rung {
        self.publish();
        unlock();
        Rung(0)
    }

    fn retired(&self, _: &Origin<Rxe>, published: u32) -> u32 {
        published.wrapping_sub(self.lead(self.published()))
    }

    fn reset(&mut self) {
        self.position = self.published();
    }
}

impl SharedQueue for Fifo {
    /// The ring itself keeps count.
    fn published(&self) -> u32 {
        0
    }

    fn pen(&mut self, _: &SlotLedger, _: bool) -> impl Pen {
        move |ordinal: u32, scatter: Scatter<'_>| {
            if self.lead(self.position) == self.capacity() {
                return Err(Refusal::QueueFull);
            }
            ReceiveQueue::write(self, ordinal, scatter)
        }
    }

    fn ring(&mut self, _: u32) {
        self.publish();
    }
}

impl CompletionQueue<Rxe> for Fifo {
    type Cqe = usize;

    #[inline(always)]
    fn peek(&self) -> Option<usize> {
        (self.lead(self.position) != 0).then(|| self.offset(self.position))
    }

    #[inline(always)]
    fn decode(&self, offset: usize, _: &Sources<Rxe>, completion: &mut ibv_wc) -> Decoded {
        let cqe: ib_uverbs_wc = self.ring.block::<64>(offset).get(0);
        *completion = convert!(cqe => ibv_wc {
            wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits;
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: cqe.ex },
        });
        // Soft-RoCE sets the kernel's own bit for an invalidated key, which in verbs.h is about checksums.
        if cqe.wc_flags & IBV_WC_IP_CSUM_OK != 0 {
            completion.wc_flags ^= IBV_WC_IP_CSUM_OK | IBV_WC_WITH_INV;
        }
        if cqe.status == IBV_WC_SUCCESS { Decoded::Success } else { Decoded::Failure }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.position = self.position.wrapping_add(1);
    }

    #[inline(always)]
    fn release(&mut self) {
        self.publish();
    }

    /// These completions refer to no QP's memory, so as with the stock provider they stay for the program.
    fn clean(&mut self, _: impl FnMut(Owner) -> bool) {}
}

pub struct Cq {
    pub kernel: &'static Kernel,
    pub handle: u32,
}

impl Notifier for Cq {
    fn arm(&self, solicited_only: bool) -> crate::Result<()> {
        self.kernel.req_notify_cq(self.handle, solicited_only)
    }
}
