//! The CQE decoder.

use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::Hns;
use crate::hw::{Block, NO, Record, Register, Segment, barrier};
use crate::nic::{CompletionQueue, Decoded, Owner, Subject};
use crate::queue::{
    CqeFormat, CqeRing, Origin, Outcome, Plain, Receiver, Sources, as_invalidated_key, expect,
};

pub struct Format;

impl CqeFormat<32> for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, kind);
    const OWNER: u8 = cqe_kind::OWNER;
    const FIRST_LAP: u8 = cqe_kind::OWNER;

    fn fields_offset(_: u32) -> u32 {
        0
    }

    /// With the status.
    #[inline(always)]
    fn marks(fields: Block<32>) -> u32 {
        fields.load::<u16>(0).into()
    }

    /// Only a later byte says whether a receive has data in its CQE, so that is for its decoder to find.
    #[inline(always)]
    fn is(kind: Plain, marks: u32) -> bool {
        let success = |direction: u8| {
            marks as u16 & u16::from_le_bytes([Self::OWNER | cqe_kind::IS_RECEIVE, 0xff])
                == u16::from_le_bytes([direction, status::SUCCESS])
        };
        match kind {
            Plain::Sent => success(0),
            Plain::Received => success(cqe_kind::IS_RECEIVE),
            Plain::Any => marks as u8 & Self::OWNER == 0,
        }
    }
}

/// How much of a receive's work a decoder does.
const NO_DATA: u8 = 0;
const PLAIN: u8 = 1;
const ALL: u8 = 2;

#[repr(C)]
pub struct Completions {
    pub record: Record,
    /// With the CQ's number, for the rare NIC that does not read the record.
    pub doorbell: Option<Box<(Register, u32)>>,
    pub ring: CqeRing<Format, 32>,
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

const SENT: [Outcome; 8] = {
    let mut table = [Outcome::sent(IBV_WC_SEND, 0); 8];
    table[opcode::SEND_IMMEDIATE as usize] = Outcome::sent(IBV_WC_SEND, IBV_WC_WITH_IMM);
    table[opcode::WRITE as usize] = Outcome::sent(IBV_WC_RDMA_WRITE, 0);
    table[opcode::WRITE_IMMEDIATE as usize] = Outcome::sent(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
    table[opcode::READ as usize] = Outcome::received(IBV_WC_RDMA_READ, 0);
    table[opcode::COMPARE_SWAP as usize] = Outcome::received(IBV_WC_COMP_SWAP, 0);
    table[opcode::FETCH_ADD as usize] = Outcome::received(IBV_WC_FETCH_ADD, 0);
    table
};

const RECEIVED: [Outcome; 4] = {
    let mut table = [Outcome::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

/// The length, the immediate data and the QP number, where a completion has them.
#[inline(always)]
fn middle(fields: Block<32>) -> Segment {
    const { assert!(offset_of!(Cqe, detail_qpn) == 12 && offset_of!(Cqe, byte_count) == 16) };
    fields.window(offset_of!(Cqe, immediate)).pick([NO, NO, NO, NO, 12, 13, 14, 15, 3, 2, 1, 0, 8, 9, 10, NO])
}

/// RoCE has no service level to report, so `sl` has the kind of packet: 0 for RoCE v1, 1 for IPv6, 2 for IPv4.
#[inline(always)]
fn packet_kind(cqe: &Cqe) -> u8 {
    match cqe.packet_vlan & 3 {
        packet::IPV4 => 2,
        packet::IPV6 => 1,
        _ => 0,
    }
}

#[inline(always)]
fn sent(fields: Block<32>, sources: &Sources<Hns>, completion: &mut ibv_wc) -> Option<Decoded> {
    // Each field is loaded where it is used, so that few are in registers at once.
    let cqe = || fields.get::<Cqe>(0);
    let id = sources.qps.get(cqe().detail_qpn & LOW_24_BITS)?.send.complete(cqe().wqe_index)?;
    SENT[usize::from(cqe().kind) % SENT.len()].fill(completion, id, middle(fields), None);
    Some(Decoded::Success)
}

#[inline(always)]
fn holds_data(cqe: &Cqe) -> bool {
    cqe.srq_flags & CQE_HOLDS_DATA != 0 || cqe.kind & cqe_kind::DATA_IN_WQE != 0
}

impl Completions {
    #[inline(always)]
    fn received<const WORK: u8>(
        &self,
        fields: Block<32>,
        sources: &Sources<Hns>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        expect(WORK != NO_DATA || !holds_data(&fields.get(0)))?;
        let origin = sources.qps.get(fields.get::<Cqe>(0).detail_qpn & LOW_24_BITS);
        let is_datagram = origin.is_some_and(|origin| origin.nic.is_datagram);
        // Each kind of queue gets its own copy of the rest, without the other's branches.
        if let Some(own) = Receiver::own(origin) {
            return self.received_by::<WORK>(own, is_datagram, fields, completion);
        }
        let shared = Receiver::shared(sources, origin, || fields.get::<Cqe>(0).srq_flags & LOW_24_BITS)?;
        self.received_by::<WORK>(shared, is_datagram, fields, completion)
    }

    #[inline(always)]
    fn received_by<const WORK: u8>(
        &self,
        receiver: Receiver<Hns>,
        is_datagram: bool,
        fields: Block<32>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let cqe = || fields.get::<Cqe>(0);
        let (place, kind) = (u32::from(cqe().wqe_index), cqe().kind % RECEIVED.len() as u8);
        let request = receiver.request(place)?;
        RECEIVED[usize::from(kind)].fill(completion, request.id(), middle(fields), None);
        if kind == cqe_kind::RECEIVED_INVALIDATE {
            std::hint::cold_path();
            as_invalidated_key(completion);
        }
        if is_datagram {
            (completion.src_qp, completion.sl) = (cqe().source & LOW_24_BITS, packet_kind(&cqe()));
            completion.wc_flags |= if cqe().source & CQE_HAS_GRH != 0 { IBV_WC_GRH } else { 0 };
        }
        let decoded = if WORK != NO_DATA && holds_data(&cqe()) {
            self.scatter::<WORK>(fields, receiver, completion)?
        } else {
            Decoded::Success
        };
        request.retire();
        Some(decoded)
    }

    /// Copies a message that the NIC left in the CQE or over the WQE to the buffers of its request.
    /// Plainly, it is in the CQE, and one buffer takes it all.
    #[inline(always)]
    fn scatter<const WORK: u8>(
        &self,
        fields: Block<32>,
        receiver: Receiver<Hns>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let cqe: Cqe = fields.get(0);
        let (place, length) = (u32::from(cqe.wqe_index), cqe.byte_count);
        let ((ring, start), room) = match receiver {
            _ if cqe.srq_flags & CQE_HOLDS_DATA != 0 => {
                let (ring, offset) = self.ring.place(fields);
                ((ring, offset + size_of::<Cqe>()), (self.ring.stride() - size_of::<Cqe>() as u32).min(32))
            }
            // Without copies the message would have replaced the SGEs, and would choose its own destination.
            Receiver::Own(Origin { nic, .. }) if WORK == ALL && nic.receives_into_wqes => {
                (nic.scatter.in_ring(nic.receives).place(place), nic.scatter.stride)
            }
            _ => return None,
        };
        let lists = match receiver {
            _ if length > room => return None,
            Receiver::Own(origin) => origin.nic.scatter,
            Receiver::Shared(srq) => srq.nic.wqes,
        };
        let mut copied = 0;
        for sge in lists.sges(place) {
            let bytes = sge.length.min(length - copied);
            // SAFETY: the program posted this buffer, and the request is not retired yet.
            unsafe { ring.copy_to(start + copied as usize, sge.address as *mut u8, bytes as usize) };
            copied += bytes;
            if copied == length || WORK != ALL {
                break;
            }
        }
        if copied == length || WORK != ALL {
            return (copied == length).then_some(Decoded::Success);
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
        completion.wr_id = origin?.send.complete(cqe.wqe_index)?;
    } else {
        let receiver = Receiver::of(sources, origin, || cqe.srq_flags & LOW_24_BITS)?;
        let place = match receiver {
            // Linux does not rely on the index here either.
            Receiver::Own(origin) => origin.receive.retired(),
            Receiver::Shared(_) => cqe.wqe_index.into(),
        };
        completion.wr_id = receiver.request(place)?.take();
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
        self.ring.peek()
    }

    #[inline(always)]
    fn has_more(&self) -> bool {
        self.ring.has_more()
    }

    #[inline(always)]
    fn decode(&self, fields: Block<32>, sources: &Sources<Hns>, completion: &mut ibv_wc) -> Decoded {
        let cqe: Cqe = fields.get(0);
        match (cqe.status, cqe.kind & cqe_kind::IS_RECEIVE) {
            (status::SUCCESS, 0) => sent(fields, sources, completion),
            (status::SUCCESS, _) => self.received::<ALL>(fields, sources, completion),
            _ => failed(&fields.get(0), sources, completion),
        }
        .unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn subject(fields: Block<32>) -> (u32, Subject) {
        let cqe: Cqe = fields.get(0);
        (
            cqe.detail_qpn & LOW_24_BITS,
            if cqe.kind & cqe_kind::IS_RECEIVE == 0 {
                Subject::Send(cqe.wqe_index.into())
            } else {
                Subject::Receive
            },
        )
    }

    #[inline(always)]
    fn peek_marked(&self) -> Option<(Block<32>, u32)> {
        self.ring.peek_marked()
    }

    #[inline(always)]
    fn is(kind: Plain, marks: u32) -> bool {
        Format::is(kind, marks)
    }

    #[inline(always)]
    fn decode_plain(
        &self,
        kind: Plain,
        fields: Block<32>,
        sources: &Sources<Hns>,
        completion: &mut ibv_wc,
    ) -> bool {
        match kind {
            Plain::Received => self.received::<NO_DATA>(fields, sources, completion),
            Plain::Any if CqeRing::<Format, 32>::is(Plain::Received, fields) => {
                self.received::<PLAIN>(fields, sources, completion)
            }
            Plain::Any if !CqeRing::<Format, 32>::is(Plain::Sent, fields) => None,
            _ => sent(fields, sources, completion),
        }
        .is_some()
    }

    #[inline(always)]
    fn follower(
        &self,
        kind: Plain,
        first: Block<32>,
        count: usize,
    ) -> impl Fn(Block<32>) -> Option<Block<32>> {
        self.ring.follower(kind, first, count)
    }

    #[inline(always)]
    fn skip_to(&mut self, fields: Block<32>, count: u32) {
        self.ring.skip_to(fields, count);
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
        if let Some(&(doorbell, number)) = self.doorbell.as_deref() {
            std::hint::cold_path();
            doorbell.write64(Doorbell::word(ring::CONSUME, number, 1 << ring::SEQUENCE_SHIFT | consumed));
        }
    }

    fn clean(&mut self, mut unwanted: impl FnMut(Owner) -> bool) {
        let removed = self.ring.remove(|ring, index| {
            let cqe: Cqe = ring.fields(index).get(0);
            let is_receive = cqe.kind & cqe_kind::IS_RECEIVE != 0;
            let receive = is_receive.then_some((cqe.wqe_index.into(), cqe.srq_flags & LOW_24_BITS));
            unwanted(Owner { qp: cqe.detail_qpn & LOW_24_BITS, receive })
        });
        if removed {
            self.release();
        }
    }
}
