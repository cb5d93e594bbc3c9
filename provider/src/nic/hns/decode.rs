//! Where a CQE has what.

use std::hint::cold_path;
use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::Hns;
use super::qp::Qp;
use super::receive::ReceiveRing;
use crate::ffi::{WcTemplate, as_invalidated_key};
use crate::hw::{DoorbellRecord, NO, Register, RingEntry, Segment, barrier};
use crate::nic::{self, CompletionQueue, CqeData, CqeError, Direction, Polled};
use crate::queue::{CqeFormat, CqeRing, Wrid, WridEntry};

pub struct Format;

impl CqeFormat for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, kind);
    const OWNER: u8 = cqe_kind::OWNER;
    const FIRST_LAP: u8 = cqe_kind::OWNER;

    fn fields_offset(_: u32) -> u32 {
        0
    }
}

#[inline(always)]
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

const SENT: [WcTemplate; 8] = {
    let mut table = [WcTemplate::sent(IBV_WC_SEND, 0); 8];
    table[opcode::SEND_IMMEDIATE as usize] = WcTemplate::sent(IBV_WC_SEND, IBV_WC_WITH_IMM);
    table[opcode::WRITE as usize] = WcTemplate::sent(IBV_WC_RDMA_WRITE, 0);
    table[opcode::WRITE_IMMEDIATE as usize] = WcTemplate::sent(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
    table[opcode::READ as usize] = WcTemplate::received(IBV_WC_RDMA_READ, 0);
    table[opcode::COMPARE_SWAP as usize] = WcTemplate::received(IBV_WC_COMP_SWAP, 0);
    table[opcode::FETCH_ADD as usize] = WcTemplate::received(IBV_WC_FETCH_ADD, 0);
    table
};

const RECEIVED: [WcTemplate; 4] = {
    let mut table = [WcTemplate::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] =
        WcTemplate::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

#[derive(Clone, Copy)]
pub struct CqeView<'a> {
    entry: RingEntry<'a, 32>,
    kind: u8,
}

impl CqeView<'_> {
    #[inline(always)]
    fn fields(self) -> Cqe {
        self.entry.get(0)
    }

    /// The length, the immediate data and the QP number, where an `ibv_wc` has them.
    #[inline(always)]
    fn middle(self) -> Segment {
        const { assert!(offset_of!(Cqe, detail_qpn) == 12 && offset_of!(Cqe, byte_count) == 16) };
        let fields = self.entry.segment(offset_of!(Cqe, immediate));
        fields.shuffle([NO, NO, NO, NO, 12, 13, 14, 15, 3, 2, 1, 0, 8, 9, 10, NO])
    }

    #[inline(always)]
    fn is_receive(self) -> bool {
        self.kind & cqe_kind::IS_RECEIVE != 0
    }

    #[inline(always)]
    fn holds_data(self) -> bool {
        self.fields().srq_flags & CQE_HOLDS_DATA != 0
    }

    /// RoCE has no service level to report, so `sl` has the kind of packet: 0 for RoCE v1, 1 for IPv6, 2 for IPv4.
    #[inline(always)]
    fn packet_kind(self) -> u8 {
        match self.fields().packet_vlan & 3 {
            packet::IPV4 => 2,
            packet::IPV6 => 1,
            _ => 0,
        }
    }
}

impl nic::Cqe<Hns> for CqeView<'_> {
    #[inline(always)]
    fn is_plain(self, direction: Direction) -> bool {
        let is_it = match direction {
            Direction::Send => !self.is_receive(),
            Direction::Receive => {
                self.is_receive() && self.kind & cqe_kind::DATA_IN_WQE == 0 && !self.holds_data()
            }
        };
        is_it && self.fields().status == status::SUCCESS
    }

    #[inline(always)]
    fn direction(self) -> Option<Direction> {
        Some(if self.is_receive() { Direction::Receive } else { Direction::Send })
    }

    #[inline(always)]
    fn qpn(self) -> u32 {
        self.fields().detail_qpn & LOW_24_BITS
    }

    #[inline(always)]
    fn wqe_index(self, _: Direction) -> u32 {
        self.fields().wqe_index.into()
    }

    /// Linux does not rely on the index of a receive that has failed.
    #[inline(always)]
    fn rq_index(self) -> Option<u32> {
        (self.fields().status == status::SUCCESS).then(|| self.wqe_index(Direction::Receive))
    }

    #[inline(always)]
    fn xrc_srq(self) -> u32 {
        self.fields().srq_flags & LOW_24_BITS
    }

    #[inline(always)]
    fn error(self) -> Option<CqeError> {
        let Cqe { status, detail_qpn, .. } = self.fields();
        (status != status::SUCCESS).then_some(())?;
        Some(CqeError {
            status: completion_status(status),
            vendor_err: detail_qpn >> 24,
            is_page_fault: false,
        })
    }

    #[inline(always)]
    fn cvlan(self) -> u16 {
        let field = self.fields().packet_vlan;
        if field & CQE_HAS_VLAN == 0 { 0 } else { field >> CQE_VLAN_SHIFT & 0xfff }
    }

    #[inline(always)]
    fn fill_sent(self, wrid: &Wrid, wc: &mut ibv_wc) {
        SENT[usize::from(self.kind) % SENT.len()].fill(wc, wrid.wr_id(), self.middle(), None);
    }

    #[inline(always)]
    fn fill_received(self, wr_id: u64, qp: Option<&Qp>, wc: &mut ibv_wc) {
        let kind = self.kind % RECEIVED.len() as u8;
        RECEIVED[usize::from(kind)].fill(wc, wr_id, self.middle(), None);
        if kind == cqe_kind::RECEIVED_INVALIDATE {
            cold_path();
            as_invalidated_key(wc);
        }
        if qp.is_some_and(|qp| qp.is_datagram) {
            let source = self.fields().source;
            (wc.src_qp, wc.sl) = (source & LOW_24_BITS, self.packet_kind());
            wc.wc_flags |= if source & CQE_HAS_GRH != 0 { IBV_WC_GRH } else { 0 };
        }
    }
}

#[repr(C)]
pub struct CqRing {
    pub ring: CqeRing<Format>,
    /// With the CQ's number, for the rare NIC that does not read the record.
    pub doorbell: Option<Box<(&'static Register<u64>, u32)>>,
    pub dbrec: DoorbellRecord,
}

impl CompletionQueue<Hns> for CqRing {
    type Cqe<'a> = CqeView<'a>;

    const RELEASES_EACH_CQE: bool = true;

    #[inline(always)]
    fn get(&self, index: u32) -> Option<Polled<CqeView<'_>>> {
        self.ring.get(index).map(|(entry, kind)| Polled::Cqe(CqeView { entry, kind }))
    }

    /// A short message is in the second half of a 64-byte CQE, or on top of its receive WQE.
    #[inline(always)]
    fn data<'a>(&'a self, index: u32, cqe: CqeView<'a>, qp: Option<&'a Qp>) -> Option<CqeData<'a>> {
        let ((ring, offset), fields) = (self.ring.locate(index), size_of::<Cqe>() as u32);
        if !cqe.is_receive() {
            return None;
        }
        if cqe.holds_data() {
            return Some(CqeData { ring, offset: offset + fields, room: self.ring.stride() - fields });
        }
        (cqe.kind & cqe_kind::DATA_IN_WQE != 0).then(|| match qp {
            Some(Qp { overwritten: Some(ReceiveRing { ring, stride, .. }), .. }) => {
                CqeData { ring, offset: u32::from(cqe.fields().wqe_index) * stride, room: *stride }
            }
            // Without copies the message has replaced the SGEs, and would choose its own destination.
            _ => CqeData { ring, offset, room: 0 },
        })
    }

    #[inline(always)]
    fn release(&self, consumer_index: u32) {
        // The entries must have been read before the NIC may write them again.
        barrier::from_device();
        let consumed = consumer_index & LOW_24_BITS;
        self.dbrec.store(consumed);
        if let Some(&(doorbell, cqn)) = self.doorbell.as_deref() {
            cold_path();
            doorbell.write(Doorbell::word(ring::CONSUME, cqn, 1 << ring::SEQUENCE_SHIFT | consumed));
        }
    }

    fn remove(&self, first: u32, unwanted: &mut dyn FnMut(u32) -> bool) -> u32 {
        self.ring.remove(first, unwanted)
    }
}
