//! The CQE decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use crate::hw::Block;
use crate::nic::connectx::{ConsumerIndex, Receiver, Sent, SgeList, status};
use crate::nic::{CompletionQueue, Decoded, Owner};
use crate::queue::{CqeFormat, CqeRing, Sources};

const NUMBER: u32 = 0xff_ffff;
/// With [`syndrome::REMOTE_ABORTED`]: a receive met a page fault, and has to be posted again.
const VENDOR_PAGE_FAULT: u32 = 0x93;

/// The opcode and the flags of a receive's completion, by the low bits of its kind.
const RECEIVED: [(ibv_wc_opcode, u32); 4] = {
    let mut table = [(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] = (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize].1 = IBV_WC_WITH_IMM;
    table[cqe_kind::RECEIVED_INVALIDATE as usize % 4].1 = IBV_WC_WITH_INV;
    table
};

pub struct Format;

impl CqeFormat for Format {
    const OWNER: u8 = CQE_OWNER;

    #[inline(always)]
    fn owner_offset(stride: usize) -> usize {
        stride - 1
    }

    #[inline(always)]
    fn is_written(byte: u8, odd_lap: bool) -> bool {
        (byte ^ u8::from(odd_lap)) & CQE_OWNER == 0 && byte >> 4 != cqe_kind::INVALID
    }
}

pub struct Completions {
    pub ring: CqeRing<Format>,
    pub record: ConsumerIndex,
    pub null_lkey: Option<u32>,
}

#[inline(always)]
fn receiver(cqe: &Cqe, sources: &Sources<Mlx5>) -> Option<Receiver<Mlx5>> {
    Receiver::of(sources, cqe.opcode_qpn.get() & NUMBER, cqe.user_index.get() & NUMBER)
}

impl Completions {
    #[inline(always)]
    fn sent<const PLAIN: bool>(
        &self,
        fields: Block<64>,
        sources: &Sources<Mlx5>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        // Each field is loaded where it is used, so that few are in registers at once.
        let cqe = || fields.get::<Cqe>(0);
        let (opcode_qpn, block) = (cqe().opcode_qpn.get(), cqe().wqe_counter.get());
        let origin = sources.qps.get(opcode_qpn & NUMBER)?;
        let entry = origin.send.entries.at(block.into());
        let done = entry.note.retires(&origin.send)?;
        Sent::of(opcode_qpn >> 24)
            .complete(completion, entry.id(), opcode_qpn & NUMBER, || cqe().byte_count.get());
        let mut decoded = Decoded::Success;
        if opcode_qpn >> 24 == opcode::UMR.into() {
            std::hint::cold_path();
            completion.opcode = entry.note.window_opcode.load(Relaxed);
        } else if !PLAIN && cqe().kind_owner & (CQE_HOLDS_32 | CQE_HOLDS_64) != 0 {
            decoded = self.scatter(cqe().kind_owner, origin.nic.gather_list(block)?, completion)?;
        }
        origin.send.retire(done);
        Some(decoded)
    }

    #[inline(always)]
    fn received<const PLAIN: bool>(
        &self,
        fields: Block<64>,
        sources: &Sources<Mlx5>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let cqe = || fields.get::<Cqe>(0);
        let qp = cqe().opcode_qpn.get() & NUMBER;
        completion.qp_num = qp;
        // Each kind of queue gets its own copy of the rest, without the other's branches.
        match Receiver::of(sources, qp, cqe().user_index.get() & NUMBER)? {
            own @ Receiver::Own(_) => self.received_by::<PLAIN>(own, fields, completion),
            shared @ Receiver::Shared(_) => self.received_by::<PLAIN>(shared, fields, completion),
        }
    }

    #[inline(always)]
    fn received_by<const PLAIN: bool>(
        &self,
        receiver: Receiver<Mlx5>,
        fields: Block<64>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let cqe = || fields.get::<Cqe>(0);
        let place = cqe().wqe_counter.get().into();
        completion.wr_id = receiver.id(place)?;
        let kind = cqe().kind_owner >> 4;
        let (opcode, flags) = RECEIVED[usize::from(kind) % RECEIVED.len()];
        (completion.status, completion.opcode, completion.vendor_err) = (IBV_WC_SUCCESS, opcode, 0);
        let source = cqe().flags_source_qpn.get();
        completion.wc_flags = flags | if source >> 28 & 3 != 0 { IBV_WC_GRH } else { 0 };
        (completion.src_qp, completion.sl) = (source & NUMBER, (source >> 24) as u8 & 0xf);
        let immediate = cqe().immediate.get();
        completion.__bindgen_anon_1.imm_data =
            if kind == cqe_kind::RECEIVED_INVALIDATE { immediate } else { immediate.to_be() };
        completion.pkey_index = immediate as u16;
        completion.byte_len = cqe().byte_count.get();
        completion.slid = cqe().source_lid.get();
        completion.dlid_path_bits = cqe().destination_path_bits & 0x7f;
        let mut decoded = Decoded::Success;
        if !PLAIN && cqe().kind_owner & (CQE_HOLDS_32 | CQE_HOLDS_64) != 0 {
            let list = match receiver {
                Receiver::Own(origin) => origin.nic.scatter_list(origin.receive.retired())?,
                Receiver::Shared(srq) => srq.nic.scatter_list(place),
            };
            decoded = self.scatter(cqe().kind_owner, list, completion)?;
        }
        receiver.retire(place);
        Some(decoded)
    }

    /// Copies data that the NIC left in the CQE to the buffers of its request.
    #[inline(always)]
    fn scatter(&self, kind_owner: u8, list: SgeList, completion: &mut ibv_wc) -> Option<Decoded> {
        let (offset, room) = match kind_owner & CQE_HOLDS_32 {
            0 => (0, self.ring.stride() - 64),
            _ => (self.ring.stride() - 64, 32),
        };
        let (data, length) =
            (self.ring.part::<64>(self.ring.consumed(), offset), completion.byte_len as usize);
        if length > room as usize {
            return None;
        }
        let mut copied = 0;
        for sge in list.sges() {
            let bytes = (sge.length.get() as usize).min(length - copied);
            if Some(sge.lkey.get()) != self.null_lkey {
                // SAFETY: the program posted this buffer, and the request is not retired yet.
                unsafe { data.copy_to(copied, sge.address.get() as *mut u8, bytes) };
            }
            copied += bytes;
            if copied == length {
                break;
            }
        }
        if copied == length {
            return Some(Decoded::Success);
        }
        completion.status = IBV_WC_LOC_LEN_ERR;
        Some(Decoded::Failure)
    }

    #[cold]
    #[inline(never)]
    fn failed(&self, fields: Block<64>, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Option<Decoded> {
        let cqe: Cqe = fields.get(0);
        let (qp_num, place) = (cqe.opcode_qpn.get() & NUMBER, u32::from(cqe.wqe_counter.get()));
        let [.., vendor_err, syndrome] = cqe.timestamp.to_bytes();
        *completion =
            ibv_wc { status: status(syndrome), vendor_err: vendor_err.into(), qp_num, ..Default::default() };
        match cqe.kind_owner >> 4 {
            cqe_kind::SEND_ERROR => {
                let send = &sources.qps.get(qp_num)?.send;
                let entry = send.entries.at(place);
                completion.wr_id = entry.id();
                send.retire(entry.note.retires(send)?);
            }
            cqe_kind::RECEIVE_ERROR => {
                let receiver = receiver(&cqe, sources)?;
                completion.wr_id = receiver.id(place)?;
                if let (Receiver::Shared(srq), syndrome::REMOTE_ABORTED, VENDOR_PAGE_FAULT) =
                    (receiver, syndrome, completion.vendor_err)
                {
                    srq.queue.lock().post_again(&srq.slots, place as u16, completion.wr_id);
                    return Some(Decoded::Internal);
                }
                receiver.retire(place);
            }
            _ => return None,
        }
        Some(Decoded::Failure)
    }
}

impl CompletionQueue<Mlx5> for Completions {
    type Cqe = Block<64>;

    #[inline(always)]
    fn peek(&self) -> Option<Block<64>> {
        self.ring.peek_fields()
    }

    #[inline(always)]
    fn decode(&self, fields: Block<64>, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Decoded {
        match fields.get::<Cqe>(0).kind_owner >> 4 {
            cqe_kind::SENT => self.sent::<false>(fields, sources, completion),
            cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_INVALIDATE => {
                self.received::<false>(fields, sources, completion)
            }
            _ => self.failed(fields, sources, completion),
        }
        .unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn decode_plain(&self, fields: Block<64>, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> bool {
        let kind_owner = fields.get::<Cqe>(0).kind_owner;
        let holds_data = CQE_HOLDS_32 | CQE_HOLDS_64;
        let decoded = if kind_owner & (0xf0 | holds_data) == cqe_kind::SENT << 4 {
            self.sent::<true>(fields, sources, completion)
        } else if kind_owner & holds_data == 0 && kind_owner >> 4 <= cqe_kind::RECEIVED_IMMEDIATE {
            self.received::<true>(fields, sources, completion)
        } else {
            None
        };
        decoded.is_some()
    }

    #[inline(always)]
    fn timestamp(&self, fields: Block<64>) -> u64 {
        fields.get::<Cqe>(0).timestamp.get()
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.ring.advance();
    }

    #[inline(always)]
    fn release(&mut self) {
        self.record.publish(self.ring.consumed());
    }

    fn clean(&mut self, mut unwanted: impl FnMut(Owner) -> bool) {
        let removed = self.ring.remove(|ring, index| {
            let cqe: Cqe = ring.fields::<64>(index).get(0);
            let is_receive = !matches!(cqe.kind_owner >> 4, cqe_kind::SENT | cqe_kind::SEND_ERROR);
            let receive = is_receive.then(|| (cqe.wqe_counter.get().into(), cqe.user_index.get() & NUMBER));
            unwanted(Owner { qp: cqe.opcode_qpn.get() & NUMBER, receive })
        });
        if removed {
            self.release();
        }
    }
}
