//! Where a CQE has what.

use std::hint::cold_path;
use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use super::encode::WqeMeta;
use super::qp::Qp;
use crate::ffi::{WcTemplate, as_invalidated_key};
use crate::hw::{NO, RingEntry, Segment};
use crate::nic::connectx::{ConsumerIndex, SENT, status, with_grh_flag};
use crate::nic::{self, CompletionQueue, CqeData, CqeError, Direction, Polled};
use crate::queue::{CqeFormat, CqeRing, WridEntry};

/// With [`syndrome::REMOTE_ABORTED`]: a receive met a page fault, and has to be posted again.
const VENDOR_PAGE_FAULT: u8 = 0x93;

const HOLDS_DATA: u8 = CQE_HOLDS_32 | CQE_HOLDS_64;

/// By the low bits of a CQE's kind.
const RECEIVED: [WcTemplate; 4] = {
    let mut table = [WcTemplate::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] =
        WcTemplate::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize % 4] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

pub struct Format;

impl CqeFormat for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, kind_owner);
    const OWNER: u8 = CQE_OWNER;
    const UNWRITTEN: u8 = cqe_kind::INVALID << 4;
    const FIRST_LAP: u8 = 0;

    fn fields_offset(stride: u32) -> u32 {
        stride - 64
    }

    #[inline(always)]
    fn is_written(kind_owner: u8) -> bool {
        kind_owner < Self::UNWRITTEN
    }
}

#[derive(Clone, Copy)]
pub struct CqeView<'a> {
    entry: RingEntry<'a, 64>,
    kind_owner: u8,
}

impl CqeView<'_> {
    #[inline(always)]
    fn fields(self) -> Cqe {
        self.entry.get(0)
    }

    #[inline(always)]
    fn kind(self) -> u8 {
        self.kind_owner >> 4
    }

    /// The length and the QP number, where an `ibv_wc` has them.
    #[inline(always)]
    fn length_and_qpn(self) -> Segment {
        const { assert!(offset_of!(Cqe, opcode_qpn) - offset_of!(Cqe, byte_count) == 12) };
        let fields = self.entry.segment(offset_of!(Cqe, byte_count));
        fields.shuffle([NO, NO, NO, NO, 3, 2, 1, 0, NO, NO, NO, NO, 15, 14, 13, NO])
    }
}

impl nic::Cqe<Mlx5> for CqeView<'_> {
    #[inline(always)]
    fn is_plain(self, direction: Direction) -> bool {
        // The rotation puts any bit for data at the top.
        let kind = (self.kind_owner & (0xf0 | HOLDS_DATA)).rotate_right(4);
        match direction {
            Direction::Send => kind == cqe_kind::SENT,
            Direction::Receive => matches!(kind, cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_INVALIDATE),
        }
    }

    #[inline(always)]
    fn direction(self) -> Option<Direction> {
        match self.kind() {
            cqe_kind::SENT | cqe_kind::SEND_ERROR => Some(Direction::Send),
            cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_INVALIDATE | cqe_kind::RECEIVE_ERROR => {
                Some(Direction::Receive)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn qpn(self) -> u32 {
        self.fields().opcode_qpn.get() & LOW_24_BITS
    }

    #[inline(always)]
    fn wqe_index(self, direction: Direction) -> u32 {
        match direction {
            // The two bytes before the counter are beyond any ring's size, and loading them too is quicker.
            Direction::Send => u32::from_be_bytes(self.entry.get(offset_of!(Cqe, wqe_counter) - 2)),
            Direction::Receive => self.fields().wqe_counter.get().into(),
        }
    }

    #[inline(always)]
    fn rq_index(self) -> Option<u32> {
        Some(self.wqe_index(Direction::Receive))
    }

    #[inline(always)]
    fn xrc_srq(self) -> u32 {
        self.fields().user_index.get() & LOW_24_BITS
    }

    #[inline(always)]
    fn error(self) -> Option<CqeError> {
        (self.kind() > cqe_kind::RECEIVED_INVALIDATE).then_some(())?;
        let [.., vendor_err, syndrome] = self.fields().timestamp.to_bytes();
        let is_page_fault = (syndrome, vendor_err) == (syndrome::REMOTE_ABORTED, VENDOR_PAGE_FAULT);
        Some(CqeError { status: status(syndrome), vendor_err: vendor_err.into(), is_page_fault })
    }

    #[inline(always)]
    fn fill_sent(self, meta: &WqeMeta, wc: &mut ibv_wc) {
        let [opcode, ..] = self.fields().opcode_qpn.to_bytes();
        SENT[usize::from(opcode) % SENT.len()].fill(wc, meta.wr_id(), self.length_and_qpn(), None);
        if opcode == opcode::UMR {
            cold_path();
            wc.opcode = meta.wc_opcode();
        }
    }

    #[inline(always)]
    fn fill_received(self, wr_id: u64, _: Option<&Qp>, wc: &mut ibv_wc) {
        let immediate = u32::from_ne_bytes(self.fields().immediate.to_bytes());
        // From offset 16: the path bits are byte 1, the LID 6 and 7, the SL and the GRH's kind 8, and the source QP 9 to
        // 11. The P_Key index, which shares the immediate data's word, goes to 14.
        let source = self.entry.segment(16).with_word(3, immediate);
        let source = source.shuffle([11, 10, 9, NO, 8, NO, NO, NO, 15, 14, 7, 6, 8, 1, NO, NO]);
        let source = with_grh_flag(source.and(Segment::of([u32::MAX, 0x30, u32::MAX, 0x7f0f])));
        let middle = self.length_and_qpn().with_word(2, immediate);
        RECEIVED[usize::from(self.kind()) % RECEIVED.len()].fill(wc, wr_id, middle, Some(source));
        if self.kind() == cqe_kind::RECEIVED_INVALIDATE {
            cold_path();
            as_invalidated_key(wc);
        }
    }

    #[inline(always)]
    fn timestamp(self) -> u64 {
        self.fields().timestamp.get()
    }

    #[inline(always)]
    fn cvlan(self) -> u16 {
        self.fields().vlan.get()
    }
}

#[repr(C)]
pub struct CqRing {
    pub ring: CqeRing<Format>,
    pub dbrec: ConsumerIndex,
}

impl CompletionQueue<Mlx5> for CqRing {
    type Cqe<'a> = CqeView<'a>;

    #[inline(always)]
    fn get(&self, index: u32) -> Option<Polled<CqeView<'_>>> {
        self.ring.get(index).map(|(entry, kind_owner)| Polled::Cqe(CqeView { entry, kind_owner }))
    }

    /// Up to 32 bytes take the place of a CQE's first fields. Up to 64 are the first half of a 128-byte CQE.
    #[inline(always)]
    fn data<'a>(&'a self, index: u32, cqe: CqeView<'a>, _: Option<&'a Qp>) -> Option<CqeData<'a>> {
        let ((ring, offset), first_half) = (self.ring.locate(index), self.ring.stride() - 64);
        match cqe.kind_owner & HOLDS_DATA {
            0 => None,
            CQE_HOLDS_64 => Some(CqeData { ring, offset, room: first_half }),
            _ => Some(CqeData { ring, offset: offset + first_half, room: 32 }),
        }
    }

    #[inline(always)]
    fn release(&self, consumer_index: u32) {
        self.dbrec.publish(consumer_index);
    }

    fn remove(&self, first: u32, unwanted: &mut dyn FnMut(u32) -> bool) -> u32 {
        self.ring.remove(first, unwanted)
    }
}
