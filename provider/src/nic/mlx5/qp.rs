//! Sizing and making a QP.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use libc::EINVAL;

use super::encode::{Sq, destination_bytes};
use super::srq::NO_USER_INDEX;
use super::{Mlx5, QP_RINGS, RECORD, umr};
use crate::ffi::{Transport, settings};
use crate::hw::heap::CACHE_LINE;
use crate::hw::{DoorbellRecord, RecordKind, Ring};
use crate::nic::connectx::{ReceiveRing, Rq, SEGMENT, WQEBB};
use crate::nic::{NewQp, QpSpec};
use crate::queue::{Opcodes, new_tails};
use crate::report::check_size;
use crate::uverbs::{DriverData, ModifyQp};
use crate::{Result, refuse};

/// Asks the firmware for the first version of enhanced connection establishment.
const ECE_VERSION_1: u32 = 1 << 28;

/// The part of a QP that needs no lock.
#[repr(C)]
pub struct Qp {
    pub(super) rq: ReceiveRing,
    pub(super) sq: Ring,
    pub(super) sq_dbrec: DoorbellRecord,
    pub(super) qpn: u32,
    pub(super) transport: Transport,
    /// ECE options to send with the next change of state, and those that the firmware answered.
    proposed: AtomicU32,
    agreed: AtomicU32,
}

impl Qp {
    pub fn propose_options(&self, options: u32) {
        self.proposed.store(options, Relaxed);
        self.agreed.store(0, Relaxed);
    }

    pub fn agreed_options(&self) -> u32 {
        self.agreed.load(Relaxed)
    }

    pub fn modify(&self, change: &ModifyQp<'_>) -> Result<()> {
        let request = mlx5_ib_modify_qp { ece_options: self.proposed.load(Relaxed), ..Default::default() };
        if request.ece_options == 0 {
            return change.submit(DriverData::default());
        }
        let mut answer = mlx5_ib_modify_qp_resp::default();
        change.submit(DriverData::new(&request, &mut answer))?;
        self.proposed.store(0, Relaxed);
        self.agreed.store(answer.ece_options, Relaxed);
        Ok(())
    }
}

pub fn limit_rate(nic: &Mlx5, handle: u32, limit: &ibv_qp_rate_limit_attr) -> Result<()> {
    let has_bursts = u32::from(nic.pacing.cap_flags) & MLX5_IB_PP_SUPPORT_BURST != 0;
    if (limit.max_burst_sz != 0 || limit.typical_pkt_sz != 0) && (limit.rate_limit == 0 || !has_bursts) {
        return Err(refuse!(
            nic.device,
            EINVAL,
            "a burst size needs a rate limit, and a device that paces bursts."
        ));
    }
    let burst_info = convert!(limit => mlx5_ib_burst_info { max_burst_sz, typical_pkt_sz; });
    let attributes = &ibv_qp_attr { rate_limit: limit.rate_limit, ..Default::default() };
    ModifyQp { kernel: &nic.device.kernel, handle, attributes, mask: IBV_QP_RATE_LIMIT }
        .submit(DriverData::new(&mlx5_ib_modify_qp { burst_info, ..Default::default() }, &mut ()))
}

/// The size of a ring, and how many requests it is for.
#[derive(Default)]
struct RingSize {
    bytes: u32,
    /// The most that one request takes.
    wqe_bytes: u32,
    requests: u32,
}

/// The most that a WQE of this QP has ahead of its data.
fn header_bytes(transport: Transport, operations: Opcodes) -> u32 {
    let by_operation = [
        (Opcodes::WINDOW, umr::BIND_BYTES),
        (Opcodes::ATOMIC, 3 * SEGMENT),
        (Opcodes::WRITE.and(Opcodes::READ), 2 * SEGMENT),
    ];
    let largest = by_operation.iter().find(|(these, _)| operations.intersects(*these));
    largest.map_or(SEGMENT, |&(_, bytes)| bytes) + destination_bytes(transport)
}

/// Sizes the send queue, and raises `sizes` to what it then holds.
fn sq_size(nic: &Mlx5, sizes: &mut ibv_qp_cap, header: u32) -> Result<RingSize> {
    if sizes.max_send_wr == 0 {
        return Ok(RingSize::default());
    }
    // The very largest sizes allow a WQE of 64 segments. Its header cannot count them, so posting refuses it.
    let room = u32::from(nic.limits.max_sq_desc_sz).saturating_sub(header);
    check_size(nic.device, "a QP's max_send_sge", sizes.max_send_sge, room / SEGMENT)?;
    check_size(nic.device, "a QP's max_inline_data", sizes.max_inline_data, room.saturating_sub(4))?;
    let inline = if sizes.max_inline_data == 0 { 0 } else { sizes.max_inline_data + 4 };
    let wqe_bytes = (header + inline.max(sizes.max_send_sge * SEGMENT)).next_multiple_of(WQEBB);
    let most_wqebbs = 1 << nic.limits.max_send_wqebb.clamp(1, 1 << 16).ilog2();
    check_size(
        nic.device,
        "for requests of this size, a QP's max_send_wr",
        sizes.max_send_wr,
        most_wqebbs * WQEBB / wqe_bytes,
    )?;
    let bytes = (sizes.max_send_wr * wqe_bytes).next_power_of_two();
    sizes.max_inline_data = (wqe_bytes - header).saturating_sub(4);
    Ok(RingSize { bytes, wqe_bytes, requests: bytes / wqe_bytes })
}

fn rq_size(nic: &Mlx5, sizes: &ibv_qp_cap) -> Result<RingSize> {
    if sizes.max_recv_wr == 0 {
        return Ok(RingSize::default());
    }
    check_size(nic.device, "a QP's max_recv_wr", sizes.max_recv_wr, nic.limits.max_recv_wr.min(1 << 15))?;
    check_size(
        nic.device,
        "a QP's max_recv_sge",
        sizes.max_recv_sge,
        u32::from(nic.limits.max_rq_desc_sz) / SEGMENT,
    )?;
    let wqe_bytes = sizes.max_recv_sge.next_power_of_two() * SEGMENT;
    let bytes = (sizes.max_recv_wr.next_power_of_two() * wqe_bytes).max(WQEBB);
    Ok(RingSize { bytes, wqe_bytes, requests: bytes / wqe_bytes })
}

pub fn create(nic: &'static Mlx5, spec: QpSpec<'_, Mlx5>) -> Result<NewQp<Mlx5>> {
    let QpSpec { mut sizes, transport, memory, .. } = spec;
    let operations = spec.declared.unwrap_or(Opcodes::of_qp_type(spec.command.kind));
    let (sq, rq) = (sq_size(nic, &mut sizes, header_bytes(transport, operations))?, rq_size(nic, &sizes)?);
    let rings = memory.pages(rq.bytes as usize + sq.bytes as usize, QP_RINGS)?;
    let rq_ring = ReceiveRing::new(rings.ring(0, rq.bytes as usize)?, rq.wqe_bytes);
    let sq_ring = rings.ring(rq.bytes as usize, sq.bytes as usize)?;
    let dbrec = memory.record(RecordKind::Posted(CACHE_LINE), RECORD)?;
    let (sq_dbrec, rq_dbrec) = (dbrec.record(RECORD_SEND)?, dbrec.record(RECORD_RECEIVE)?);
    // The last page is the send ring's, so a table there would be one more page for receives to touch.
    let (sq_tail, rq_tail) = new_tails(sq.bytes / WQEBB, rq.requests, None)?;
    let doorbell = match spec.thread_domain {
        Some(Some(doorbell)) => doorbell.clone(),
        _ => nic.uars.for_qp()?,
    };

    let scatter_to_cqe =
        settings::switch(c"MLX5_SCATTER_TO_CQE").unwrap_or(true) && !nic.device.lkeys.has_unreachable();
    let request = mlx5_ib_create_qp {
        buf_addr: rings.address(),
        db_addr: dbrec.address(),
        sq_wqe_count: sq.bytes / WQEBB,
        rq_wqe_count: rq.requests,
        rq_wqe_shift: rq.wqe_bytes.max(1).ilog2(),
        flags: MLX5_QP_FLAG_UAR_PAGE_INDEX | if scatter_to_cqe { MLX5_QP_FLAG_SCATTER_CQE } else { 0 },
        // We find a CQE's QP by its number, so any index will do.
        uidx: if nic.limits.cqe_version == 0 { NO_USER_INDEX } else { 0 },
        bfreg_index: doorbell.uar,
        ece_options: if nic.has(MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE) { ECE_VERSION_1 } else { 0 },
        ..Default::default()
    };
    let mut answer = mlx5_ib_create_qp_resp::default();
    let mut created = spec.command.submit(sizes, DriverData::new(&request, &mut answer))?;
    created.sizes = ibv_qp_cap {
        max_send_wr: sq.requests,
        max_recv_wr: rq.requests,
        max_recv_sge: rq.wqe_bytes / SEGMENT,
        ..sizes
    };
    let qp = Qp {
        rq: rq_ring.clone(),
        sq: sq_ring,
        sq_dbrec,
        qpn: created.number,
        transport,
        proposed: AtomicU32::new(0),
        agreed: AtomicU32::new(answer.ece_options),
    };
    let sq = Sq::new(&qp, sq_tail.wrids.clone(), doorbell, sq.wqe_bytes, spec.signal_all);
    Ok(NewQp { created, sq, rq: Rq { wqes: rq_ring, dbrec: rq_dbrec }, sq_tail, rq_tail, qp })
}
