//! The CQE decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::{Mlx5, SharedSrq};
use crate::hw::{Record, Ring, barrier};
use crate::nic::{CompletionQueue, Decoded, Owner};
use crate::queue::{CqeFormat, CqeRing, Origin, Sources};

const NUMBER: u32 = 0xff_ffff;
/// With [`syndrome::REMOTE_ABORTED`]: a receive met a page fault, and has to be posted again.
const VENDOR_PAGE_FAULT: u32 = 0x93;

pub struct Format;

impl CqeFormat for Format {
    const OWNER: u8 = CQE_OWNER;

    fn owner_offset(stride: usize) -> usize {
        stride - 1
    }

    #[inline(always)]
    fn is_written(byte: u8, odd_lap: bool) -> bool {
        (byte & CQE_OWNER != 0) == odd_lap && byte >> 4 != cqe_kind::INVALID
    }
}

pub struct Completions {
    pub ring: CqeRing<Format>,
    pub record: Record,
    pub null_lkey: Option<u32>,
}

/// The status for a syndrome. ConnectX-3 has the same ones.
pub fn status(syndrome: u8) -> ibv_wc_status {
    match syndrome {
        syndrome::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
        syndrome::LOCAL_QP_OPERATION => IBV_WC_LOC_QP_OP_ERR,
        syndrome::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
        syndrome::FLUSHED => IBV_WC_WR_FLUSH_ERR,
        syndrome::WINDOW_BIND => IBV_WC_MW_BIND_ERR,
        syndrome::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
        syndrome::LOCAL_ACCESS => IBV_WC_LOC_ACCESS_ERR,
        syndrome::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
        syndrome::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
        syndrome::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
        syndrome::RETRIES_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
        syndrome::RNR_RETRIES_EXCEEDED => IBV_WC_RNR_RETRY_EXC_ERR,
        syndrome::REMOTE_ABORTED => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

/// What a completed send request tells the program. A table, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Sent {
    /// Keeps the CQE's byte count for a read, and drops it otherwise.
    length_mask: u32,
    fixed_length: u8,
    opcode: u8,
    flags: u8,
}

static SENT: [Sent; 32] = {
    const fn sent(opcode: u32, flags: u32, fixed_length: u8) -> Sent {
        Sent { length_mask: 0, fixed_length, opcode: opcode as u8, flags: flags as u8 }
    }
    let mut table = [sent(IBV_WC_SEND, 0, 0); 32];
    table[opcode::SEND_IMMEDIATE as usize] = sent(IBV_WC_SEND, IBV_WC_WITH_IMM, 0);
    table[opcode::WRITE as usize] = sent(IBV_WC_RDMA_WRITE, 0, 0);
    table[opcode::WRITE_IMMEDIATE as usize] = sent(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM, 0);
    table[opcode::READ as usize] = Sent { length_mask: u32::MAX, ..sent(IBV_WC_RDMA_READ, 0, 0) };
    table[opcode::COMPARE_SWAP as usize] = sent(IBV_WC_COMP_SWAP, 0, 8);
    table[opcode::FETCH_ADD as usize] = sent(IBV_WC_FETCH_ADD, 0, 8);
    table
};

/// The queue that a receive came from.
#[derive(Clone, Copy)]
enum Receiver {
    Own(&'static Origin<Mlx5>),
    Shared(&'static SharedSrq),
}

impl Receiver {
    #[inline(always)]
    fn of(cqe: &Cqe, sources: &Sources<Mlx5>) -> Option<Self> {
        match sources.qps.get(cqe.opcode_qpn.get() & NUMBER) {
            Some(origin) => Some(origin.shared.map_or(Self::Own(origin), Self::Shared)),
            None => sources.xrc_srqs.get(cqe.user_index.get() & NUMBER).map(Self::Shared),
        }
    }

    /// The `wr_id` of the request at `place`, if a CQE may name that place.
    #[inline(always)]
    fn id(self, place: u32) -> Option<u64> {
        match self {
            Self::Own(Origin { receive, .. }) => {
                let is_oldest = (place ^ receive.retired()) & receive.entries.mask() == 0;
                is_oldest.then(|| receive.entries.at(place).id())
            }
            Self::Shared(srq) => srq.slots.id(place),
        }
    }

    #[inline(always)]
    fn retire(self, place: u32) {
        match self {
            Self::Own(Origin { receive, .. }) => receive.retire(receive.retired().wrapping_add(1)),
            Self::Shared(srq) => srq.slots.release(place),
        }
    }
}

impl Completions {
    #[inline(always)]
    fn cqe(&self, index: u32) -> Cqe {
        self.ring.fields::<64>(index).get(0)
    }

    #[inline(always)]
    fn sent(&self, index: u32, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Option<Decoded> {
        let cqe = self.cqe(index);
        let (operation, qp_num) = ((cqe.opcode_qpn.get() >> 24) as u8, cqe.opcode_qpn.get() & NUMBER);
        let origin = sources.qps.get(qp_num)?;
        let entry = origin.send.entries.at(cqe.wqe_counter.get().into());
        let done = entry.note.retires(&origin.send)?;
        let sent = SENT[usize::from(operation) % SENT.len()];
        let byte_len = cqe.byte_count.get() & sent.length_mask | u32::from(sent.fixed_length);
        let (opcode, wc_flags) = (sent.opcode.into(), sent.flags.into());
        *completion = ibv_wc { wr_id: entry.id(), opcode, byte_len, qp_num, wc_flags, ..Default::default() };
        let mut decoded = Decoded::Success;
        if operation == opcode::UMR {
            std::hint::cold_path();
            completion.opcode = entry.note.window_opcode.load(Relaxed);
        } else if cqe.kind_owner & (CQE_HOLDS_32 | CQE_HOLDS_64) != 0 {
            decoded = self.scatter(index, origin.nic.gather_list(cqe.wqe_counter.get())?, completion)?;
        }
        origin.send.retire(done);
        Some(decoded)
    }

    #[inline(always)]
    fn received(&self, index: u32, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Option<Decoded> {
        let cqe = self.cqe(index);
        let (receiver, place) = (Receiver::of(&cqe, sources)?, cqe.wqe_counter.get().into());
        let (kind, immediate, source) =
            (cqe.kind_owner >> 4, cqe.immediate.get(), cqe.flags_source_qpn.get());
        let (flags, value) = match kind {
            cqe_kind::RECEIVED => (0, 0),
            cqe_kind::RECEIVED_INVALIDATE => (IBV_WC_WITH_INV, immediate),
            _ => (IBV_WC_WITH_IMM, immediate.to_be()),
        };
        *completion = ibv_wc {
            wr_id: receiver.id(place)?,
            status: IBV_WC_SUCCESS,
            opcode: if kind == cqe_kind::WRITE_IMMEDIATE { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
            vendor_err: 0,
            byte_len: cqe.byte_count.get(),
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: value },
            qp_num: cqe.opcode_qpn.get() & NUMBER,
            src_qp: source & NUMBER,
            wc_flags: flags | if source >> 28 & 3 != 0 { IBV_WC_GRH } else { 0 },
            pkey_index: immediate as u16,
            slid: cqe.source_lid.get(),
            sl: (source >> 24) as u8 & 0xf,
            dlid_path_bits: cqe.destination_path_bits & 0x7f,
        };
        let mut decoded = Decoded::Success;
        if cqe.kind_owner & (CQE_HOLDS_32 | CQE_HOLDS_64) != 0 {
            let list = match receiver {
                Receiver::Own(origin) => origin.nic.scatter_list(origin.receive.retired())?,
                Receiver::Shared(srq) => srq.nic.scatter_list(place),
            };
            decoded = self.scatter(index, list, completion)?;
        }
        receiver.retire(place);
        Some(decoded)
    }

    /// Copies data that the NIC left in the CQE to the buffers of its request.
    #[inline(always)]
    fn scatter(&self, index: u32, list: SgeList, completion: &mut ibv_wc) -> Option<Decoded> {
        let (offset, room) = match self.cqe(index).kind_owner & CQE_HOLDS_32 {
            0 => (0, self.ring.stride() - 64),
            _ => (self.ring.stride() - 64, 32),
        };
        let (data, length) = (self.ring.part::<64>(index, offset), completion.byte_len as usize);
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
    fn failed(&self, index: u32, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Option<Decoded> {
        let cqe = self.cqe(index);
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
                let receiver = Receiver::of(&cqe, sources)?;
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

/// The data pointers of a WQE.
#[derive(Clone, Copy)]
pub struct SgeList {
    pub ring: Ring,
    pub start: usize,
    pub count: usize,
}

impl SgeList {
    /// No pointer of ours is empty, so one that is ends the list.
    #[inline(always)]
    pub fn sges(self) -> impl Iterator<Item = DataPointer> {
        (0..self.count)
            .map(move |index| self.ring.block::<16>(self.start + index * SEGMENT_BYTES).get::<DataPointer>(0))
            .take_while(|sge| sge.length.get() != 0)
    }
}

impl CompletionQueue<Mlx5> for Completions {
    type Cqe = u32;

    #[inline(always)]
    fn peek(&self) -> Option<u32> {
        self.ring.peek()
    }

    #[inline(always)]
    fn decode(&self, index: u32, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Decoded {
        match self.cqe(index).kind_owner >> 4 {
            cqe_kind::SENT => self.sent(index, sources, completion),
            cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_INVALIDATE => {
                self.received(index, sources, completion)
            }
            _ => self.failed(index, sources, completion),
        }
        .unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn timestamp(&self, index: u32) -> u64 {
        self.cqe(index).timestamp.get()
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.ring.advance();
    }

    #[inline(always)]
    fn release(&mut self) {
        // The entries must have been read before the NIC may write them again.
        barrier::from_device();
        self.record.store(RECORD_CONSUMER, (self.ring.consumed() & NUMBER).to_be());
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
