//! The CQE decoder.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::qp::INFINIBAND_LEVEL_SHIFT;
use crate::hw::{Block, NO, Segment};
use crate::nic::connectx::{ConsumerIndex, Receiver, SENT, status, with_grh_flag};
use crate::nic::{CompletionQueue, Decoded, Owner, Subject};
use crate::queue::{CqeFormat, CqeRing, Outcome, Plain, Sources, as_invalidated_key};

pub struct Format;

impl CqeFormat<32> for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, owner_kind);
    const OWNER: u8 = OWNER;
    const FIRST_LAP: u8 = 0;

    /// An entry that is padded to a larger cache line has its fields first, as one of 32 bytes does.
    fn fields_offset(stride: u32) -> u32 {
        if stride == 64 { 32 } else { 0 }
    }

    #[inline(always)]
    fn is(kind: Plain, marks: u32) -> bool {
        match (kind, marks as u8 & (OWNER | cqe_kind::IS_SEND | cqe_kind::MASK)) {
            (Plain::Sent, bits) => bits ^ cqe_kind::IS_SEND <= opcode::LOCAL_INVALIDATE,
            (Plain::Received, bits) => bits <= cqe_kind::RECEIVED_INVALIDATE,
            (Plain::Any, bits) => bits & OWNER == 0,
        }
    }
}

/// By a CQE's kind.
const RECEIVED: [Outcome; 4] = {
    let mut table = [Outcome::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

#[repr(C)]
pub struct Completions {
    pub record: ConsumerIndex,
    pub ring: CqeRing<Format, 32>,
}

#[inline(always)]
pub fn cqe(ring: &CqeRing<Format, 32>, index: u32) -> Cqe {
    ring.fields(index).get(0)
}

/// Retires the send request that a CQE names, with all before it, and returns its `wr_id`.
#[inline(always)]
fn retire_send(fields: Block<32>, sources: &Sources<Mlx4>) -> Option<u64> {
    // Each field is loaded where it is used, so that few are in registers at once.
    let cqe = || fields.get::<Cqe>(0);
    sources.qps.get(cqe().qpn.get() & LOW_24_BITS)?.send.complete(cqe().wqe_counter.get())
}

/// Retires the receive that a CQE names, and returns its `wr_id` and where its CQE has the service level.
#[inline(always)]
fn retire_receive(cqe: &Cqe, sources: &Sources<Mlx4>) -> Option<(u64, u8)> {
    let origin = sources.qps.get(cqe.qpn.get() & LOW_24_BITS);
    // Linux's drivers take the counter only from the CQEs of an SRQ, so nothing vouches for it in others.
    let id = match Receiver::own(origin) {
        Some(own) => own.request(origin?.receive.retired())?.take(),
        None => Receiver::shared(sources, origin, || cqe.source.get() & LOW_24_BITS)?
            .request(cqe.wqe_counter.get().into())?
            .take(),
    };
    Some((id, origin.map_or(INFINIBAND_LEVEL_SHIFT, |origin| origin.nic.level_shift.load(Relaxed))))
}

/// The length, the immediate data and the QP number, where a completion has them.
#[inline(always)]
fn middle(fields: Block<32>) -> Segment {
    let length = u32::from_ne_bytes(fields.get::<Cqe>(0).byte_count.to_bytes());
    fields.window(0).with_word(3, length).pick([NO, NO, NO, NO, 15, 14, 13, 12, 4, 5, 6, 7, 3, 2, 1, NO])
}

#[inline(always)]
fn sent(fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Option<()> {
    let id = retire_send(fields, sources)?;
    SENT[usize::from(fields.get::<Cqe>(0).owner_kind) % SENT.len()].fill(
        completion,
        id,
        middle(fields),
        None,
    );
    Some(())
}

#[inline(always)]
fn received(fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Option<()> {
    let (id, level_shift) = retire_receive(&fields.get(0), sources)?;
    let cqe: Cqe = fields.get(0);
    let kind = cqe.owner_kind & cqe_kind::MASK;
    let level = u32::from(cqe.level_vlan.get()).wrapping_shr(level_shift.into());
    // The P_Key index is byte 7, the path bits and the GRH's 8, the QP 9 to 11 and the LID 14 and 15. The level goes to 0.
    let sender = fields
        .window(0)
        .with_word(0, level)
        .pick([11, 10, 9, NO, 8, NO, NO, NO, 7, NO, 15, 14, 0, 8, NO, NO]);
    let sender = with_grh_flag(sender.and(Segment::of([u32::MAX, CQE_HAS_GRH >> 24, 0xffff_007f, 0x7fff])));
    RECEIVED[usize::from(kind) % RECEIVED.len()].fill(completion, id, middle(fields), Some(sender));
    if kind == cqe_kind::RECEIVED_INVALIDATE {
        std::hint::cold_path();
        as_invalidated_key(completion);
    }
    Some(())
}

#[cold]
#[inline(never)]
fn failed(fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Option<Decoded> {
    let cqe: Cqe = fields.get(0);
    (cqe.owner_kind & cqe_kind::MASK == cqe_kind::ERROR).then_some(())?;
    *completion = ibv_wc {
        wr_id: match cqe.owner_kind & cqe_kind::IS_SEND {
            0 => retire_receive(&cqe, sources)?.0,
            _ => retire_send(fields, sources)?,
        },
        status: status(cqe.syndrome),
        vendor_err: cqe.vendor_error.into(),
        qp_num: cqe.qpn.get() & LOW_24_BITS,
        ..Default::default()
    };
    Some(Decoded::Failure)
}

impl CompletionQueue<Mlx4> for Completions {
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
    fn decode(&self, fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Decoded {
        if self.decode_plain(Plain::Any, fields, sources, completion) {
            return Decoded::Success;
        }
        failed(fields, sources, completion).unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn subject(fields: Block<32>) -> (u32, Subject) {
        let cqe: Cqe = fields.get(0);
        (
            cqe.qpn.get() & LOW_24_BITS,
            if cqe.owner_kind & cqe_kind::IS_SEND != 0 {
                Subject::Send(cqe.wqe_counter.get().into())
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
        sources: &Sources<Mlx4>,
        completion: &mut ibv_wc,
    ) -> bool {
        let is = |plain| kind == plain || kind == Plain::Any && CqeRing::<Format, 32>::is(plain, fields);
        if is(Plain::Sent) {
            return sent(fields, sources, completion).is_some();
        }
        is(Plain::Received) && received(fields, sources, completion).is_some()
    }

    #[inline(always)]
    fn timestamp(&self, fields: Block<32>) -> u64 {
        let cqe: Cqe = fields.get(0);
        u64::from(cqe.level_vlan.get()) << 32
            | u64::from(cqe.source_lid.get()) << 16
            | u64::from(cqe.timestamp_low.get())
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
        self.record.publish(self.ring.consumed());
    }

    fn clean(&mut self, mut unwanted: impl FnMut(Owner) -> bool) {
        let removed = self.ring.remove(|ring, index| {
            let cqe = cqe(ring, index);
            let is_receive = cqe.owner_kind & cqe_kind::IS_SEND == 0;
            let receive = is_receive.then(|| (cqe.wqe_counter.get().into(), cqe.source.get() & LOW_24_BITS));
            unwanted(Owner { qp: cqe.qpn.get() & LOW_24_BITS, receive })
        });
        if removed {
            self.release();
        }
    }
}
