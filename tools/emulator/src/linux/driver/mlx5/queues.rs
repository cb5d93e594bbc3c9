//! The driver's half of the commands on CQs, SRQs and QPs (cq.c, srq.c, qp.c).

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::*;

use super::*;
use crate::fabric::{Linux, QpState, Ring, Transport};
use crate::linux::uverbs::{Change, Mask, cleared_from};
use crate::{Errno, require};

/// `MLX5_IB_INVALID_BFREG`.
const NO_REGISTER: u32 = 1 << 31;
/// The options of enhanced connection establishment that the firmware offers. They change nothing here.
const ECE_OPTIONS: u32 = 0x1000_0002;
/// `IB_RATE_2_5_GBPS` to `IB_RATE_800_GBPS`.
const STATIC_RATES: std::ops::RangeInclusive<u8> = 2..=23;

/// `mlx5r_ib_rate`.
pub(super) fn check_rate(rate: u8) -> Result<()> {
    require(rate == 0 || STATIC_RATES.contains(&rate), Errno::INVAL)
}

/// Pins a buffer. The NIC takes its offset in units of a 64th of a page
/// (`mlx5_umem_find_best_quantized_pgoff` in mem.c).
fn pin_ring(call: &mut Call, address: u64, length: u64, writable: bool) -> Result<()> {
    call.pin(address, length, writable)?;
    require(address.is_multiple_of(64), Errno::INVAL)
}

/// `mlx5_ib_db_map_user` in doorbell.c. The firmware refuses a record that is not aligned.
fn pin_record(call: &mut Call, address: u64, alignment: u64) -> Result<u64> {
    call.pin_record(address)?;
    require(address.is_multiple_of(alignment), Errno::INVAL).map(|()| address)
}

/// `verify_assign_uidx` and its callers in mlx5_ib.h. `given` says whether the request reaches the field.
fn user_index(context: &Context, index: u32, given: bool) -> Result<u32> {
    match context.cqe_version {
        0 => require(!given || index == LOW_24_BITS, Errno::INVAL).map(|()| LOW_24_BITS),
        _ => require(given && index < LOW_24_BITS, Errno::INVAL).map(|()| index),
    }
}

fn cq_ring(call: &mut Call, address: u64, entries: u32, stride: u32) -> Result<Ring> {
    require(entries < MAX_CQ_ENTRIES && matches!(stride, 64 | 128), Errno::INVAL)?;
    let ring = Ring { address, entries: (entries + 1).next_power_of_two(), stride };
    pin_ring(call, address, ring.bytes(), true).map(|()| ring)
}

/// `mlx5_ib_create_cq` and `create_cq_user`.
pub(super) fn create_cq(
    context: &Context,
    call: &mut Call,
    number: u32,
    cq: &mut Cq,
    entries: u32,
) -> Result<u32> {
    require(call.arguments.driver_bytes().len() >= offset_of!(mlx5_ib_create_cq, flags), Errno::INVAL)?;
    let request: mlx5_ib_create_cq = call.arguments.driver_request();
    let flags = u32::from(request.flags);
    let real_time = if call.linux() > Linux::V5_10 { MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS } else { 0 };
    let padded = MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD;
    require(flags & !(padded | real_time | MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX) == 0, Errno::INVAL)?;
    require(request.reserved0 == 0 && request.reserved1 == 0, Errno::INVAL)?;
    cq.ring = cq_ring(call, request.buf_addr, entries, request.cqe_size)?;
    cq.record = pin_record(call, request.db_addr, 8)?;
    let uar = match call.arguments.need(MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX) {
        Ok(uar) => uar,
        Err(_) if flags & MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX != 0 => request.uar_page_index.into(),
        Err(_) => context.uars.first_static()?,
    };
    cq.doorbell = context.uars.attach(call, uar)?;
    require(request.cqe_comp_en != 1 && flags & (padded | real_time) == 0, Errno::OPNOTSUPP)?;
    call.arguments.whole_driver_respond(&number)?;
    Ok(cq.ring.entries - 1)
}

/// `mlx5_ib_resize_cq`. The NIC ends the old ring with an entry that says so.
pub(super) fn resize_cq(call: &mut Call, number: u32, entries: u32) -> Result<u32> {
    let old = call.machine.fabric.cqs[number];
    require((1..MAX_CQ_ENTRIES).contains(&entries), Errno::INVAL)?;
    if (entries + 1).next_power_of_two() == old.ring.entries {
        return Ok(old.ring.entries - 1);
    }
    let request: mlx5_ib_resize_cq = call.arguments.whole_driver_request()?;
    require(request.reserved0 == 0 && request.reserved1 == 0, Errno::INVAL)?;
    let ring = cq_ring(call, request.buf_addr, entries, request.cqe_size.into())?;
    connectx::resize(call, number, ring, cqe::resized(&old))?;
    Ok(ring.entries - 1)
}

/// `mlx5_ib_create_srq` and `create_srq_user`.
pub(super) fn create_srq(context: &Context, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()> {
    require(srq.max_wr < MAX_QUEUE_ENTRIES && srq.max_sge < MAX_RECEIVE_WQE_BYTES / 16, Errno::INVAL)?;
    let (request, bytes): (mlx5_ib_create_srq, _) =
        (call.arguments.driver_request(), call.arguments.driver_bytes());
    require(
        request.reserved0 == 0 && cleared_from(bytes, offset_of!(mlx5_ib_create_srq, reserved1)),
        Errno::INVAL,
    )?;
    if srq.xrc_domain != 0 {
        let user_index =
            user_index(context, request.uidx, bytes.len() >= offset_of!(mlx5_ib_create_srq, reserved1))?;
        srq.nic.set(QueueContext { user_index, ..Default::default() });
    }
    connectx::lay_out_srq(srq, request.buf_addr);
    pin_ring(call, request.buf_addr, srq.queue.ring.bytes(), false)?;
    srq.queue.record = pin_record(call, request.db_addr, 4)?;
    call.arguments.driver_respond(&mlx5_ib_create_srq_resp { srqn: number, reserved: 0 });
    Ok(())
}

/// `mlx5_ib_create_qp`, with `process_udata_size`, `process_vendor_flags` and `process_create_flags`.
pub(super) fn create_qp(context: &mut Context, call: &mut Call, qp: &mut Qp) -> Result<()> {
    const FLAGS: u32 = MLX5_QP_FLAG_SIGNATURE
        | MLX5_QP_FLAG_SCATTER_CQE
        | MLX5_QP_FLAG_ALLOW_SCATTER_CQE
        | MLX5_QP_FLAG_BFREG_INDEX
        | MLX5_QP_FLAG_UAR_PAGE_INDEX;
    const CREATE_FLAGS: u32 =
        IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK | IB_UVERBS_QP_CREATE_PCI_WRITE_END_PADDING;
    let (request, bytes): (mlx5_ib_create_qp, _) =
        (call.arguments.driver_request(), call.arguments.driver_bytes());
    require(bytes.len() >= offset_of!(mlx5_ib_create_qp, ece_options), Errno::INVAL)?;
    require(cleared_from(bytes, offset_of!(mlx5_ib_create_qp, reserved)), Errno::INVAL)?;
    require(request.flags & !FLAGS == 0, Errno::INVAL)?;
    let index = user_index(context, request.uidx, true)?;
    require(qp.create_flags & !CREATE_FLAGS == 0, Errno::OPNOTSUPP)?;
    let mut nic = QueueContext { flags: request.flags, user_index: LOW_24_BITS, register: 0 };
    let mut response = mlx5_ib_create_qp_resp { ece_options: ECE_OPTIONS, ..Default::default() };
    if qp.transport != Transport::XrcReceive {
        nic.user_index = index;
        lay_out(call, qp, &request)?;
        let fixed = context.uars.fixed.as_ref().ok_or(Errno::INVAL);
        let (register, uar) = match request.flags & (MLX5_QP_FLAG_UAR_PAGE_INDEX | MLX5_QP_FLAG_BFREG_INDEX) {
            MLX5_QP_FLAG_UAR_PAGE_INDEX => (None, request.bfreg_index),
            MLX5_QP_FLAG_BFREG_INDEX => (None, fixed?.dynamic_uar(request.bfreg_index)?),
            0 => fixed?.choose().map(|(register, uar)| (Some(register), uar))?,
            _ => return Err(Errno::INVAL),
        };
        qp.send.doorbell = context.uars.attach(call, uar)?;
        response.bfreg_index = NO_REGISTER;
        if let (Some(register), Some(fixed)) = (register, &mut context.uars.fixed) {
            // `adjust_bfregn`: the provider counts the fast-path registers too.
            let (ordinary, all) = (ORDINARY_REGISTERS_PER_UAR as u32, REGISTERS_PER_UAR as u32);
            (response.bfreg_index, nic.register) =
                (register / ordinary * all + register % ordinary, register + 1);
            fixed.count_user(register, 1);
        }
    }
    qp.nic.set(nic);
    call.arguments.driver_respond(&response);
    Ok(())
}

/// `set_rq_size` and `set_user_buf_size`: one buffer holds the receive ring, then the send ring.
fn lay_out(call: &mut Call, qp: &mut Qp, request: &mlx5_ib_create_qp) -> Result<()> {
    let fits = |entries: u32| entries == 0 || entries.is_power_of_two() && entries <= MAX_QUEUE_ENTRIES;
    require(qp.capacity.max_recv_wr <= MAX_QUEUE_ENTRIES && fits(request.sq_wqe_count), Errno::INVAL)?;
    // `qp_has_rq`.
    if qp.transport != Transport::XrcSend && qp.srq == 0 && qp.capacity.max_recv_wr > 0 {
        let strides = SEGMENT_BYTES.ilog2()..=MAX_RECEIVE_WQE_BYTES.ilog2();
        require(fits(request.rq_wqe_count) && strides.contains(&request.rq_wqe_shift), Errno::INVAL)?;
        qp.receive.ring = Ring {
            address: request.buf_addr,
            entries: request.rq_wqe_count,
            stride: 1 << request.rq_wqe_shift,
        };
    } else {
        (qp.capacity.max_recv_wr, qp.capacity.max_recv_sge) = (0, 0);
        require(request.rq_wqe_count == 0 && request.rq_wqe_shift == 0, Errno::INVAL)?;
    }
    let address = request.buf_addr.wrapping_add(qp.receive.ring.bytes());
    qp.send.ring = Ring { address, entries: request.sq_wqe_count, stride: BLOCK_BYTES as u32 };
    let bytes = qp.receive.ring.bytes() + qp.send.ring.bytes();
    if bytes > 0 {
        pin_ring(call, request.buf_addr, bytes, false)?;
    }
    qp.send.record = pin_record(call, request.db_addr, 8)?;
    qp.receive.record = qp.send.record;
    Ok(())
}

/// `mlx5_ib_modify_qp` and `__mlx5_ib_modify_qp`.
pub(super) fn modify_qp(call: &mut Call, qp: &Qp, change: Change) -> Result<()> {
    let (request, bytes): (mlx5_ib_modify_qp, _) =
        (call.arguments.driver_request(), call.arguments.driver_bytes());
    require(bytes.is_empty() || bytes.len() >= size_of_val(&request), Errno::INVAL)?;
    let unknown = request.comp_mask != 0
        || request.burst_info.reserved != 0
        || !cleared_from(bytes, size_of_val(&request));
    require(!unknown, Errno::OPNOTSUPP)?;
    // Its table of firmware commands has no way into the drained state.
    require(change.to != QpState::Drained, Errno::INVAL)?;
    if change.mask.contains(Mask::ADDRESS) {
        check_rate(qp.attributes.dest.static_rate)?;
    }
    let length = size_of::<mlx5_ib_modify_qp_resp>();
    if call.arguments.driver_capacity() >= length
        && (change.from, change.to) != (QpState::Reset, QpState::Reset)
    {
        let ece_options = request.ece_options & ECE_OPTIONS;
        call.arguments.driver_respond(&mlx5_ib_modify_qp_resp {
            response_length: length as u32,
            ece_options,
            ..Default::default()
        });
    }
    Ok(())
}

/// `mlx5_ib_query_qp`.
pub(super) fn query_qp(qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
    let signature = qp.nic.get::<QueueContext>().flags & MLX5_QP_FLAG_SIGNATURE;
    connectx::query_qp(qp, response);
    response.max_recv_sge = response.max_recv_sge.saturating_sub(signature);
}
