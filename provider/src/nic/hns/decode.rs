//! The CQE decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::Hns;
use crate::hw::{Block, Record, Register, barrier};
use crate::nic::{CompletionQueue, Decoded, Owner};
use crate::queue::{CqeFormat, CqeRing, Origin, Receiver, Sources};

pub struct Format;

impl CqeFormat for Format {
    const OWNER: u8 = cqe_kind::OWNER;

    fn owner_offset(_: usize) -> usize {
        0
    }

    #[inline(always)]
    fn is_written(byte: u8, odd_lap: bool) -> bool {
        (byte & cqe_kind::OWNER != 0) != odd_lap
    }
}

pub struct Completions {
    pub ring: CqeRing<Format>,
    pub record: Record,
    /// For a NIC that does not read the record.
    pub doorbell: Option<Register>,
    pub number: u32,
}

fn completion_status(status: u8) -> ibv_wc_status {
    match status {
        status::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
        status::LOCAL_QP_OPERATION => IBV_WC_LOC_QP_OP_ERR,
        status::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
        status::FLUSHED => IBV_WC_WR_FLUSH_ERR,
        status::KEY_OPERATION => IBV_WC_MW_BIND_ERR,
        status::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
        status::LOCAL_ACCESS => IBV_WC_LOC_ACCESS_ERR,
        status::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
        status::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
        status::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
        status::RETRIES_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
        status::RNR_RETRIES_EXCEEDED => IBV_WC_RNR_RETRY_EXC_ERR,
        status::REMOTE_ABORTED => IBV_WC_REM_ABORT_ERR,
        status::XRC_VIOLATION => IBV_WC_REM_INV_RD_REQ_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

/// What an opcode tells the program. Tables, because real traffic mixes opcodes.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Meaning {
    /// Keeps a send's byte count or a receive's immediate data, or drops it.
    mask: u32,
    opcode: u8,
    flags: u8,
}

const fn meaning(opcode: u32, flags: u32, keeps: bool) -> Meaning {
    Meaning { mask: if keeps { u32::MAX } else { 0 }, opcode: opcode as u8, flags: flags as u8 }
}

const SENT: [Meaning; 8] = {
    let mut table = [meaning(IBV_WC_SEND, 0, false); 8];
    table[opcode::SEND_IMMEDIATE as usize] = meaning(IBV_WC_SEND, IBV_WC_WITH_IMM, false);
    table[opcode::WRITE as usize] = meaning(IBV_WC_RDMA_WRITE, 0, false);
    table[opcode::WRITE_IMMEDIATE as usize] = meaning(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM, false);
    table[opcode::READ as usize] = meaning(IBV_WC_RDMA_READ, 0, true);
    table[opcode::COMPARE_SWAP as usize] = meaning(IBV_WC_COMP_SWAP, 0, true);
    table[opcode::FETCH_ADD as usize] = meaning(IBV_WC_FETCH_ADD, 0, true);
    table
};

const RECEIVED: [Meaning; 4] = {
    let mut table = [meaning(IBV_WC_RECV, 0, false); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] = meaning(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, true);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = meaning(IBV_WC_RECV, IBV_WC_WITH_IMM, true);
    table[cqe_kind::RECEIVED_INVALIDATE as usize] = meaning(IBV_WC_RECV, IBV_WC_WITH_INV, true);
    table
};

/// RoCE has no service level to report, so `sl` has the kind of packet: 0 for RoCE v1, 1 for IPv6, 2 for IPv4.
#[inline(always)]
fn packet_kind(cqe: &Cqe) -> u8 {
    match cqe.packet_vlan & 3 {
        packet::IPV4 => 2,
        packet::IPV6 => 1,
        _ => 0,
    }
}

/// The `wr_id` of the send request that a CQE is about, and how many requests are done with it.
#[inline(always)]
fn sent_request(cqe: &Cqe, origin: &Origin<Hns>) -> Option<(u64, u32)> {
    let retired = origin.send.retired();
    let ordinal = retired.wrapping_add(u32::from(cqe.wqe_index).wrapping_sub(retired) & origin.nic.skip_mask);
    let (entry, done) = (origin.send.entries.at(ordinal), ordinal.wrapping_add(1));
    (entry.note.load(Relaxed) == done).then(|| (entry.id(), done))
}

#[inline(always)]
fn sent(cqe: &Cqe, sources: &Sources<Hns>, completion: &mut ibv_wc) -> Option<Decoded> {
    let qp_num = cqe.detail_qpn & LOW_24_BITS;
    let origin = sources.qps.get(qp_num)?;
    let (wr_id, done) = sent_request(cqe, origin)?;
    let Meaning { mask, opcode, flags } = SENT[usize::from(cqe.kind) % SENT.len()];
    let (opcode, byte_len, wc_flags) = (opcode.into(), cqe.byte_count & mask, flags.into());
    *completion = ibv_wc { wr_id, opcode, byte_len, qp_num, wc_flags, ..Default::default() };
    origin.send.retire(done);
    Some(Decoded::Success)
}

#[inline(always)]
fn holds_data(cqe: &Cqe) -> bool {
    cqe.srq_flags & CQE_HOLDS_DATA != 0 || cqe.kind & cqe_kind::DATA_IN_WQE != 0
}

impl Completions {
    #[inline(always)]
    fn received<const PLAIN: bool>(
        &self,
        cqe: &Cqe,
        sources: &Sources<Hns>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let (qp_num, place) = (cqe.detail_qpn & LOW_24_BITS, u32::from(cqe.wqe_index));
        let origin = sources.qps.get(qp_num);
        let receiver = Receiver::of_origin(sources, origin, cqe.srq_flags & LOW_24_BITS)?;
        let Meaning { mask, opcode, flags } = RECEIVED[usize::from(cqe.kind) % RECEIVED.len()];
        let value = cqe.immediate & mask;
        let imm_data = if u32::from(flags) == IBV_WC_WITH_INV { value } else { value.to_be() };
        *completion = ibv_wc {
            wr_id: receiver.id(place)?,
            opcode: opcode.into(),
            byte_len: cqe.byte_count,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data },
            qp_num,
            wc_flags: flags.into(),
            ..Default::default()
        };
        if origin.is_some_and(|origin| origin.nic.is_datagram) {
            (completion.src_qp, completion.sl) = (cqe.source & LOW_24_BITS, packet_kind(cqe));
            completion.wc_flags |= if cqe.source & CQE_HAS_GRH != 0 { IBV_WC_GRH } else { 0 };
        }
        let mut decoded = Decoded::Success;
        if !PLAIN && holds_data(cqe) {
            decoded = self.scatter(cqe, receiver, completion)?;
        }
        receiver.retire(place);
        Some(decoded)
    }

    /// Copies a message that the NIC left in the CQE or over the WQE to the buffers of its request.
    #[inline(always)]
    fn scatter(&self, cqe: &Cqe, receiver: Receiver<Hns>, completion: &mut ibv_wc) -> Option<Decoded> {
        let (place, length) = (u32::from(cqe.wqe_index), cqe.byte_count);
        let ((ring, start), room) = match receiver {
            _ if cqe.srq_flags & CQE_HOLDS_DATA != 0 => (
                self.ring.place(self.ring.consumed(), size_of::<Cqe>() as u32),
                self.ring.stride() - size_of::<Cqe>() as u32,
            ),
            Receiver::Own(origin) => (origin.nic.receives.place(place), origin.nic.receives.stride),
            Receiver::Shared(_) => return None,
        };
        let lists = match receiver {
            _ if length > room => return None,
            Receiver::Own(origin) => origin.nic.copies,
            Receiver::Shared(srq) => srq.nic.wqes,
        };
        let mut copied = 0;
        for sge in lists.sges(place) {
            let bytes = sge.length.min(length - copied);
            // SAFETY: the program posted this buffer, and the request is not retired yet.
            unsafe { ring.copy_to(start + copied as usize, sge.address as *mut u8, bytes as usize) };
            copied += bytes;
            if copied == length {
                break;
            }
        }
        if copied == length {
            return Some(Decoded::Success);
        }
        completion.status = IBV_WC_LOC_LEN_ERR;
        if let Receiver::Own(origin) = receiver {
            origin.nic.flusher.fail();
        }
        Some(Decoded::Failure)
    }
}

#[cold]
#[inline(never)]
fn failed(cqe: &Cqe, sources: &Sources<Hns>, completion: &mut ibv_wc) -> Option<Decoded> {
    let (qp_num, vendor_err) = (cqe.detail_qpn & LOW_24_BITS, cqe.detail_qpn >> 24);
    let origin = sources.qps.get(qp_num);
    *completion = ibv_wc { status: completion_status(cqe.status), vendor_err, qp_num, ..Default::default() };
    if cqe.kind & cqe_kind::IS_RECEIVE == 0 {
        let done;
        (completion.wr_id, done) = sent_request(cqe, origin?)?;
        origin?.send.retire(done);
    } else {
        let receiver = Receiver::of_origin(sources, origin, cqe.srq_flags & LOW_24_BITS)?;
        let place = match receiver {
            // Linux does not rely on the index here either. The record says whether there is a request.
            Receiver::Own(origin) => {
                let oldest = origin.receive.retired();
                (origin.nic.flusher.records[1].load(0) != oldest & 0xffff).then_some(oldest)?
            }
            Receiver::Shared(_) => cqe.wqe_index.into(),
        };
        completion.wr_id = receiver.id(place)?;
        receiver.retire(place);
    }
    if let Some(origin) = origin.filter(|_| !matches!(cqe.status, status::FLUSHED | status::GENERAL)) {
        origin.nic.flusher.fail();
    }
    Some(Decoded::Failure)
}

impl CompletionQueue<Hns> for Completions {
    type Cqe = Block<32>;

    #[inline(always)]
    fn peek(&self) -> Option<Block<32>> {
        self.ring.peek_fields()
    }

    #[inline(always)]
    fn decode(&self, fields: Block<32>, sources: &Sources<Hns>, completion: &mut ibv_wc) -> Decoded {
        let cqe: Cqe = fields.get(0);
        match (cqe.status, cqe.kind & cqe_kind::IS_RECEIVE) {
            (status::SUCCESS, 0) => sent(&cqe, sources, completion),
            (status::SUCCESS, _) => self.received::<false>(&cqe, sources, completion),
            _ => failed(&fields.get(0), sources, completion),
        }
        .unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn decode_plain(&self, fields: Block<32>, sources: &Sources<Hns>, completion: &mut ibv_wc) -> bool {
        let cqe: Cqe = fields.get(0);
        match (cqe.status, cqe.kind & cqe_kind::IS_RECEIVE) {
            (status::SUCCESS, 0) => sent(&cqe, sources, completion).is_some(),
            (status::SUCCESS, _) => {
                !holds_data(&cqe) && self.received::<true>(&cqe, sources, completion).is_some()
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.ring.advance();
    }

    #[inline(always)]
    fn release(&mut self) {
        // The entries must have been read before the NIC may write them again.
        barrier::from_device();
        let consumed = self.ring.consumed() & LOW_24_BITS;
        self.record.store(0, consumed);
        if let Some(doorbell) = self.doorbell {
            std::hint::cold_path();
            doorbell.write64(Doorbell::word(
                ring::CONSUME,
                self.number,
                1 << ring::SEQUENCE_SHIFT | consumed,
            ));
        }
    }

    fn clean(&mut self, mut unwanted: impl FnMut(Owner) -> bool) {
        let removed = self.ring.remove(|ring, index| {
            let cqe: Cqe = ring.fields::<32>(index).get(0);
            let is_receive = cqe.kind & cqe_kind::IS_RECEIVE != 0;
            let receive = is_receive.then_some((cqe.wqe_index.into(), cqe.srq_flags & LOW_24_BITS));
            unwanted(Owner { qp: cqe.detail_qpn & LOW_24_BITS, receive })
        });
        if removed {
            self.release();
        }
    }
}
