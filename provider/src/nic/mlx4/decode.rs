//! The CQE decoder.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::qp::INFINIBAND_LEVEL_SHIFT;
use crate::hw::Block;
use crate::nic::connectx::{ConsumerIndex, Receiver, Sent, status};
use crate::nic::{CompletionQueue, Decoded, Owner};
use crate::queue::{CqeFormat, CqeRing, Sources};

pub struct Format;

impl CqeFormat for Format {
    const OWNER: u8 = OWNER;

    /// An entry that is padded to a larger cache line has its fields first, as one of 32 bytes does.
    fn owner_offset(stride: usize) -> usize {
        if stride == 64 { 63 } else { 31 }
    }

    #[inline(always)]
    fn is_written(byte: u8, odd_lap: bool) -> bool {
        (byte & OWNER != 0) == odd_lap
    }
}

pub struct Completions {
    pub ring: CqeRing<Format>,
    pub record: ConsumerIndex,
}

#[inline(always)]
pub fn cqe(ring: &CqeRing<Format>, index: u32) -> Cqe {
    ring.fields::<32>(index).get(0)
}

/// Retires the send request that a CQE names, with all before it, and returns its `wr_id`.
#[inline(always)]
fn retire_send(cqe: &Cqe, sources: &Sources<Mlx4>) -> Option<u64> {
    let send = &sources.qps.get(cqe.qpn.get() & LOW_24_BITS)?.send;
    let entry = send.entries.at(cqe.wqe_counter.get().into());
    let (id, done) = (entry.id(), entry.note.load(Relaxed));
    (done.wrapping_sub(send.retired()) as i32 > 0).then(|| {
        send.retire(done);
        id
    })
}

/// The same for a receive, and also returns where its CQE has the service level.
#[inline(always)]
fn retire_receive(cqe: &Cqe, sources: &Sources<Mlx4>) -> Option<(u64, u8)> {
    let origin = sources.qps.get(cqe.qpn.get() & LOW_24_BITS);
    let receiver = Receiver::of_origin(sources, origin, cqe.source.get() & LOW_24_BITS)?;
    // Linux's drivers take the counter only from the CQEs of an SRQ, so nothing vouches for it in others.
    let place = match receiver {
        Receiver::Own(origin) => origin.receive.retired(),
        Receiver::Shared(_) => cqe.wqe_counter.get().into(),
    };
    let id = receiver.id(place)?;
    let level_shift = origin.map_or(INFINIBAND_LEVEL_SHIFT, |origin| origin.nic.level_shift.load(Relaxed));
    receiver.retire(place);
    Some((id, level_shift))
}

#[inline(always)]
fn sent(cqe: &Cqe, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Option<()> {
    let (sent, id) = (Sent::of(cqe.owner_kind.into()), retire_send(cqe, sources)?);
    sent.complete(completion, id, cqe.qpn.get() & LOW_24_BITS, || cqe.byte_count.get());
    Some(())
}

#[inline(always)]
fn received(cqe: &Cqe, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Option<()> {
    let (wr_id, level_shift) = retire_receive(cqe, sources)?;
    let (kind, immediate, source) = (cqe.owner_kind & cqe_kind::MASK, cqe.immediate.get(), cqe.source.get());
    let (flags, value) = match kind {
        cqe_kind::RECEIVED => (0, 0),
        cqe_kind::RECEIVED_INVALIDATE => (IBV_WC_WITH_INV, immediate),
        _ => (IBV_WC_WITH_IMM, immediate.to_be()),
    };
    *completion = ibv_wc {
        wr_id,
        status: IBV_WC_SUCCESS,
        opcode: if kind == cqe_kind::WRITE_IMMEDIATE { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
        vendor_err: 0,
        byte_len: cqe.byte_count.get(),
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: value },
        qp_num: cqe.qpn.get() & LOW_24_BITS,
        src_qp: source & LOW_24_BITS,
        wc_flags: flags | if source & CQE_HAS_GRH != 0 { IBV_WC_GRH } else { 0 },
        pkey_index: immediate as u16 & 0x7f,
        slid: cqe.source_lid.get(),
        sl: u32::from(cqe.level_vlan.get()).wrapping_shr(level_shift.into()) as u8,
        dlid_path_bits: (source >> 24) as u8 & 0x7f,
    };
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
            _ => retire_send(&cqe, sources)?,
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
        self.ring.peek_fields()
    }

    #[inline(always)]
    fn decode(&self, fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> Decoded {
        if self.decode_plain(fields, sources, completion) {
            return Decoded::Success;
        }
        failed(fields, sources, completion).unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn decode_plain(&self, fields: Block<32>, sources: &Sources<Mlx4>, completion: &mut ibv_wc) -> bool {
        const LAST_SENT: u8 = cqe_kind::IS_SEND | opcode::LOCAL_INVALIDATE;
        match fields.get::<Cqe>(0).owner_kind & (cqe_kind::IS_SEND | cqe_kind::MASK) {
            cqe_kind::IS_SEND..=LAST_SENT => sent(&fields.get(0), sources, completion).is_some(),
            ..=cqe_kind::RECEIVED_INVALIDATE => received(&fields.get(0), sources, completion).is_some(),
            _ => false,
        }
    }

    #[inline(always)]
    fn timestamp(&self, fields: Block<32>) -> u64 {
        let cqe: Cqe = fields.get(0);
        u64::from(cqe.level_vlan.get()) << 32
            | u64::from(cqe.source_lid.get()) << 16
            | u64::from(cqe.timestamp_low.get())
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
