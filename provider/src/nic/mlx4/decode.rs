//! Where a CQE has what.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::qp::{INFINIBAND_LEVEL_SHIFT, Qp};
use crate::ffi::{WcTemplate, as_invalidated_key};
use crate::hw::{NO, RingEntry, Segment};
use crate::nic::connectx::{ConsumerIndex, SENT, status, with_grh_flag};
use crate::nic::{self, CompletionQueue, CqeError, Direction, Polled};
use crate::queue::{CqeFormat, CqeRing, Wrid, WridEntry};

/// By a CQE's kind.
const RECEIVED: [WcTemplate; 4] = {
    let mut table = [WcTemplate::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] =
        WcTemplate::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize] = WcTemplate::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

pub struct Format;

impl CqeFormat for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, owner_kind);
    const OWNER: u8 = OWNER;
    const FIRST_LAP: u8 = 0;

    /// An entry that is padded to a larger cache line has its fields first, as one of 32 bytes does.
    fn fields_offset(stride: u32) -> u32 {
        if stride == 64 { 32 } else { 0 }
    }
}

#[derive(Clone, Copy)]
pub struct CqeView<'a> {
    entry: RingEntry<'a, 32>,
    owner_kind: u8,
}

impl CqeView<'_> {
    #[inline(always)]
    fn fields(self) -> Cqe {
        self.entry.get(0)
    }

    #[inline(always)]
    fn kind(self) -> u8 {
        self.owner_kind & cqe_kind::MASK
    }

    /// The length, the immediate data and the QP number, where an `ibv_wc` has them.
    #[inline(always)]
    fn middle(self) -> Segment {
        let length = u32::from_ne_bytes(self.fields().byte_count.to_bytes());
        self.entry
            .segment(0)
            .with_word(3, length)
            .shuffle([NO, NO, NO, NO, 15, 14, 13, 12, 4, 5, 6, 7, 3, 2, 1, NO])
    }
}

impl nic::Cqe<Mlx4> for CqeView<'_> {
    #[inline(always)]
    fn is_plain(self, direction: Direction) -> bool {
        let bits = self.owner_kind & (cqe_kind::IS_SEND | cqe_kind::MASK);
        match direction {
            Direction::Send => bits ^ cqe_kind::IS_SEND <= opcode::LOCAL_INVALIDATE,
            Direction::Receive => bits <= cqe_kind::RECEIVED_INVALIDATE,
        }
    }

    #[inline(always)]
    fn direction(self) -> Option<Direction> {
        let direction =
            if self.owner_kind & cqe_kind::IS_SEND != 0 { Direction::Send } else { Direction::Receive };
        (self.kind() == cqe_kind::ERROR || self.is_plain(direction)).then_some(direction)
    }

    #[inline(always)]
    fn qpn(self) -> u32 {
        self.fields().qpn.get() & LOW_24_BITS
    }

    #[inline(always)]
    fn wqe_index(self, _: Direction) -> u32 {
        self.fields().wqe_counter.get().into()
    }

    /// Linux's drivers take the counter only from the CQEs of an SRQ, so nothing vouches for it in others.
    #[inline(always)]
    fn rq_index(self) -> Option<u32> {
        None
    }

    #[inline(always)]
    fn xrc_srq(self) -> u32 {
        self.fields().source.get() & LOW_24_BITS
    }

    #[inline(always)]
    fn error(self) -> Option<CqeError> {
        (self.kind() == cqe_kind::ERROR).then_some(())?;
        let Cqe { syndrome, vendor_error, .. } = self.fields();
        Some(CqeError { status: status(syndrome), vendor_err: vendor_error.into(), is_page_fault: false })
    }

    #[inline(always)]
    fn fill_sent(self, wrid: &Wrid, wc: &mut ibv_wc) {
        SENT[usize::from(self.kind())].fill(wc, wrid.wr_id(), self.middle(), None);
    }

    #[inline(always)]
    fn fill_received(self, wr_id: u64, qp: Option<&Qp>, wc: &mut ibv_wc) {
        let level_shift = qp.map_or(INFINIBAND_LEVEL_SHIFT, |qp| qp.level_shift.load(Relaxed));
        let level = u32::from(self.fields().level_vlan.get()).wrapping_shr(level_shift.into());
        // The P_Key index is byte 7, the path bits and the GRH's bit 8, the source QP 9 to 11 and the LID 14 and 15.
        // The SL goes to 0.
        let source = self.entry.segment(0).with_word(0, level);
        let source = source.shuffle([11, 10, 9, NO, 8, NO, NO, NO, 7, NO, 15, 14, 0, 8, NO, NO]);
        let source =
            with_grh_flag(source.and(Segment::of([u32::MAX, CQE_HAS_GRH >> 24, 0xffff_007f, 0x7fff])));
        RECEIVED[usize::from(self.kind()) % RECEIVED.len()].fill(wc, wr_id, self.middle(), Some(source));
        if self.kind() == cqe_kind::RECEIVED_INVALIDATE {
            std::hint::cold_path();
            as_invalidated_key(wc);
        }
    }

    #[inline(always)]
    fn timestamp(self) -> u64 {
        let cqe = self.fields();
        u64::from(cqe.level_vlan.get()) << 32
            | u64::from(cqe.source_lid.get()) << 16
            | u64::from(cqe.timestamp_low.get())
    }
}

#[repr(C)]
pub struct CqRing {
    pub ring: CqeRing<Format>,
    pub dbrec: ConsumerIndex,
}

impl CompletionQueue<Mlx4> for CqRing {
    type Cqe<'a> = CqeView<'a>;

    #[inline(always)]
    fn get(&self, index: u32) -> Option<Polled<CqeView<'_>>> {
        self.ring.get(index).map(|(entry, owner_kind)| Polled::Cqe(CqeView { entry, owner_kind }))
    }

    #[inline(always)]
    fn release(&self, consumer_index: u32) {
        self.dbrec.publish(consumer_index);
    }

    fn remove(&self, first: u32, unwanted: &mut dyn FnMut(u32) -> bool) -> u32 {
        self.ring.remove(first, unwanted)
    }
}
