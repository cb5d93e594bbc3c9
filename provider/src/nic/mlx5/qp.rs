//! Sizing and making a QP.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;
use libc::EINVAL;

use super::doorbell::Lease;
use super::encode::Sends;
use super::receive::NO_USER_INDEX;
use super::{Mlx5, QP_RINGS, RECORD, window};
use crate::heap::LINE;
use crate::hw::{DmaBuffer, Record, RecordKind, Ring};
use crate::nic::connectx::{ReceiveRing, Receives, SgeList, check_size};
use crate::nic::{NewQp, QpSpec};
use crate::queue::{Opcodes, Transport};
use crate::uverbs::{DriverData, ModifyQp};
use crate::{Result, refuse, settings};

const SEGMENT: u32 = SEGMENT_BYTES as u32;
const BLOCK: u32 = BLOCK_BYTES as u32;
/// Asks the firmware for the first version of enhanced connection establishment.
const ECE_VERSION_1: u32 = 1 << 28;

/// The rings of a QP, for the decoder, and what keeps them.
pub struct Qp {
    pub(super) sends: Ring,
    receives: ReceiveRing,
    pub(super) record: Record,
    pub(super) transport: Transport,
    /// ECE options to send with the next change of state, and those that the firmware answered.
    proposed: AtomicU32,
    agreed: AtomicU32,
    _buffers: [DmaBuffer; 2],
    _doorbell: Lease,
}

impl Qp {
    /// The local buffers of the read or the atomic at `block`.
    #[inline(always)]
    pub fn gather_list(&self, block: u16) -> Option<SgeList> {
        let start = usize::from(block) * BLOCK_BYTES;
        let control: Control = self.sends.block::<16>(start).get(0);
        let header = usize::from(self.transport == Transport::Xrc)
            + match control.opcode {
                opcode::READ => 2,
                opcode::COMPARE_SWAP | opcode::FETCH_ADD => 3,
                _ => return None,
            };
        let count = ((control.qpn_segments.get() & MOST_SEGMENTS) as usize).checked_sub(header)?;
        (control.index.get() == block).then_some(SgeList {
            ring: self.sends,
            start: start + header * SEGMENT_BYTES,
            bytes: count * SEGMENT_BYTES,
        })
    }

    /// The buffers of the receive that has `ordinal` others before it.
    #[inline(always)]
    pub fn scatter_list(&self, ordinal: u32) -> SgeList {
        self.receives.list(ordinal, 0)
    }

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

/// The shape of a ring, and how many requests it is for.
#[derive(Default)]
struct Shape {
    bytes: u32,
    /// The most that one request takes.
    wqe_bytes: u32,
    requests: u32,
}

/// The most that a WQE of this QP has ahead of its data.
fn header_bytes(transport: Transport, operations: Opcodes) -> u32 {
    let by_operation = [
        (Opcodes::WINDOW, window::BIND_BYTES),
        (Opcodes::ATOMIC, 3 * SEGMENT),
        (Opcodes::WRITE.and(Opcodes::READ), 2 * SEGMENT),
    ];
    let largest = by_operation.iter().find(|(these, _)| operations.intersects(*these));
    largest.map_or(SEGMENT, |&(_, bytes)| bytes)
        + match transport {
            Transport::Connected => 0,
            Transport::Datagram => size_of::<AddressVector>() as u32,
            Transport::Xrc => size_of::<XrcTarget>() as u32,
        }
}

/// Sizes the send queue, and raises `sizes` to what it then holds.
fn shape_sends(nic: &Mlx5, sizes: &mut ibv_qp_cap, header: u32) -> Result<Shape> {
    if sizes.max_send_wr == 0 {
        return Ok(Shape::default());
    }
    // The very largest sizes allow a WQE of 64 segments. Its header cannot count them, so posting refuses it.
    let room = u32::from(nic.limits.max_sq_desc_sz).saturating_sub(header);
    check_size(nic.device, "a QP's max_send_sge", sizes.max_send_sge, room / SEGMENT)?;
    check_size(nic.device, "a QP's max_inline_data", sizes.max_inline_data, room.saturating_sub(4))?;
    let inline = if sizes.max_inline_data == 0 { 0 } else { sizes.max_inline_data + 4 };
    let wqe_bytes = (header + inline.max(sizes.max_send_sge * SEGMENT)).next_multiple_of(BLOCK);
    let most_blocks = 1 << nic.limits.max_send_wqebb.clamp(1, 1 << 16).ilog2();
    check_size(
        nic.device,
        "for requests of this size, a QP's max_send_wr",
        sizes.max_send_wr,
        most_blocks * BLOCK / wqe_bytes,
    )?;
    let bytes = (sizes.max_send_wr * wqe_bytes).next_power_of_two();
    sizes.max_inline_data = (wqe_bytes - header).saturating_sub(4);
    Ok(Shape { bytes, wqe_bytes, requests: bytes / wqe_bytes })
}

fn shape_receives(nic: &Mlx5, sizes: &ibv_qp_cap) -> Result<Shape> {
    if sizes.max_recv_wr == 0 {
        return Ok(Shape::default());
    }
    check_size(nic.device, "a QP's max_recv_wr", sizes.max_recv_wr, nic.limits.max_recv_wr.min(1 << 15))?;
    check_size(
        nic.device,
        "a QP's max_recv_sge",
        sizes.max_recv_sge,
        u32::from(nic.limits.max_rq_desc_sz) / SEGMENT,
    )?;
    let wqe_bytes = sizes.max_recv_sge.next_power_of_two() * SEGMENT;
    let bytes = (sizes.max_recv_wr.next_power_of_two() * wqe_bytes).max(BLOCK);
    Ok(Shape { bytes, wqe_bytes, requests: bytes / wqe_bytes })
}

pub fn create(nic: &'static Mlx5, spec: QpSpec<'_, Mlx5>) -> Result<NewQp<Mlx5>> {
    let QpSpec { mut sizes, transport, memory, .. } = spec;
    let operations = spec.declared.unwrap_or(Opcodes::of_qp_type(spec.command.kind));
    let sends = shape_sends(nic, &mut sizes, header_bytes(transport, operations))?;
    let receives = shape_receives(nic, &sizes)?;
    let (send_bytes, receive_bytes) = (sends.bytes as usize, receives.bytes as usize);
    let buffers = [
        memory.pages(receive_bytes + send_bytes, QP_RINGS)?,
        memory.record(RecordKind::Posted(LINE), RECORD)?,
    ];
    let (doorbell, lease) = nic.doorbells.for_qp(spec.thread_domain)?;

    let scatter_to_cqe = settings::switch(c"MLX5_SCATTER_TO_CQE").unwrap_or(true);
    let request = mlx5_ib_create_qp {
        buf_addr: buffers[0].address(),
        db_addr: buffers[1].address(),
        sq_wqe_count: sends.bytes / BLOCK,
        rq_wqe_count: receives.requests,
        rq_wqe_shift: receives.wqe_bytes.max(1).ilog2(),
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
        max_send_wr: sends.requests,
        max_recv_wr: receives.requests,
        max_recv_sge: receives.wqe_bytes / SEGMENT,
        ..sizes
    };

    // SAFETY: all parts of the QP are dropped together, and one of them keeps the buffers.
    let (receive_ring, send_ring, record) = unsafe {
        (
            buffers[0].ring(0, receive_bytes),
            buffers[0].ring(receive_bytes, send_bytes),
            buffers[1].as_record(),
        )
    };
    let receive_ring = ReceiveRing { ring: receive_ring, stride: receives.wqe_bytes };
    let most_segments = (sends.wqe_bytes / SEGMENT).min(MOST_SEGMENTS);
    Ok(NewQp {
        send: Sends::new(send_ring, record, doorbell, created.number, most_segments, spec.signal_all),
        receive: Receives { wqes: receive_ring.ring.rows(receives.requests, receives.wqe_bytes), record },
        ledger_places: (request.sq_wqe_count, request.rq_wqe_count),
        // The last page is the send ring's, so a ledger there would be one more page for receives to touch.
        spare: Default::default(),
        created,
        qp: Qp {
            sends: send_ring,
            receives: receive_ring,
            record,
            transport,
            proposed: AtomicU32::new(0),
            agreed: AtomicU32::new(answer.ece_options),
            _buffers: buffers,
            _doorbell: lease,
        },
    })
}
