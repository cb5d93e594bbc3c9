//! The driver's half of the commands on CQs, SRQs and QPs (hns_roce_cq.c, hns_roce_srq.c, hns_roce_qp.c).

use std::mem::offset_of;

use ferroce_kernel_abi::hns::*;
use ferroce_kernel_abi::uverbs::*;

use super::*;
use crate::fabric::{QpState, Transport};
use crate::linux::uverbs::{Change, Mask};
use crate::report;
use crate::{Errno, require};

/// What a ring takes of a buffer (`to_hr_hem_entries_size` in hns_roce_device.h).
fn padded(ring: Ring) -> u64 {
    ring.bytes().next_multiple_of(NIC_PAGE_BYTES.into())
}

/// `hns_roce_mtr_create` in hns_roce_mr.c, which gives one errno for any failure to pin. The NIC knows only whole
/// pages, so with a ring that starts inside one it would use the bytes ahead of it. We refuse.
fn pin_rings(call: &mut Call, address: u64, bytes: u64, writable: bool) -> Result<()> {
    call.pin(address, bytes, writable).map_err(|_| Errno::NOMEM)?;
    require(address.is_multiple_of(NIC_PAGE_BYTES.into()), Errno::INVAL)
}

/// `hns_roce_db_map_user` in hns_roce_db.c.
fn pin_record(call: &mut Call, address: u64) -> Result<u64> {
    call.pin_record(address)?;
    require(address.is_multiple_of(4), Errno::INVAL).map(|()| address)
}

/// Linux gives no records to a provider that has no room to hear of them. None since rdma-core 20 is like that.
fn require_records(has_room: bool) -> Result<()> {
    require(has_room, Errno::OPNOTSUPP).inspect_err(|_| report("this provider does not use doorbell records"))
}

/// `hns_roce_create_cq`.
pub(super) fn create_cq(
    context: &Context,
    call: &mut Call,
    number: u32,
    cq: &mut Cq,
    entries: u32,
) -> Result<u32> {
    require(cq.flags == 0, Errno::OPNOTSUPP)?;
    require((1..=MAX_CQ_ENTRIES).contains(&entries), Errno::INVAL)?;
    let request: hns_roce_ib_create_cq = call.arguments.driver_request();
    // `set_cqe_size`.
    let has_size = call.arguments.driver_bytes().len() >= offset_of!(hns_roce_ib_create_cq, reserved);
    let stride = if has_size { request.cqe_size } else { 32 };
    require(matches!(stride, 32 | 64) && stride <= context.chip.cqe_bytes, Errno::INVAL)?;
    cq.ring =
        Ring { address: request.buf_addr, entries: entries.max(FEWEST_ENTRIES).next_power_of_two(), stride };
    pin_rings(call, cq.ring.address, cq.ring.bytes(), true)?;
    require_records(call.arguments.driver_capacity() >= size_of::<hns_roce_ib_create_cq_resp>())?;
    (cq.record, cq.doorbell) = (pin_record(call, request.db_addr)?, context.doorbells.address());
    let cap_flags = HNS_ROCE_CQ_FLAG_RECORD_DB.into();
    call.arguments.driver_respond(&hns_roce_ib_create_cq_resp { cqn: number.into(), cap_flags });
    Ok(cq.ring.entries - 1)
}

/// `proc_rq_sge` and `proc_srq_sge`: on hip08 the provider counts its marker among the SGEs.
fn most_receive_sges(context: &Context) -> u32 {
    if context.chip.is_hip08() && context.linux > Linux::V5_10 {
        (MAX_SGES + 1).next_power_of_two()
    } else {
        MAX_SGES
    }
}

/// `hns_roce_create_srq`, with `set_srq_basic_param` and `alloc_srq_db`.
pub(super) fn create_srq(context: &Context, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()> {
    let request: hns_roce_ib_create_srq = call.arguments.driver_request();
    // Linux 5.10 keeps one entry spare.
    let spare = u32::from(context.linux == Linux::V5_10);
    require(srq.max_wr <= MAX_QUEUE_ENTRIES - spare, Errno::INVAL)?;
    require((1..=most_receive_sges(context)).contains(&srq.max_sge), Errno::INVAL)?;
    let (entries, sges) = ((srq.max_wr + spare).next_power_of_two(), srq.max_sge.next_power_of_two());
    (srq.max_wr, srq.max_sge) = (entries - spare, sges);
    srq.queue.ring = Ring { address: request.buf_addr, entries, stride: sges * SGE_BYTES };
    srq.nic.set(SrqContext { order_address: request.que_addr, announced: 0, reserved: 0 });
    for ring in [SrqContext::order(srq), srq.queue.ring] {
        pin_rings(call, ring.address, padded(ring), false)?;
    }
    let offered = !context.chip.is_hip08() && context.linux >= Linux::V6_12;
    let cap_flags = if offered { request.req_cap_flags & HNS_ROCE_SRQ_CAP_RECORD_DB } else { 0 };
    if cap_flags != 0 {
        srq.queue.record = pin_record(call, request.db_addr)?;
    }
    srq.queue.doorbell = context.doorbells.address();
    call.arguments.driver_respond(&hns_roce_ib_create_srq_resp { srqn: number, cap_flags });
    Ok(())
}

/// `set_rq_size`.
fn size_receives(context: &Context, qp: &mut Qp) -> Result<()> {
    let capacity = &mut qp.capacity;
    if !matches!(qp.transport, Transport::Rc | Transport::Ud) || qp.srq != 0 || capacity.max_recv_wr == 0 {
        (capacity.max_recv_wr, capacity.max_recv_sge) = (0, 0);
        return Ok(());
    }
    require(capacity.max_recv_wr <= MAX_QUEUE_ENTRIES, Errno::INVAL)?;
    require(capacity.max_recv_sge <= most_receive_sges(context), Errno::INVAL)?;
    capacity.max_recv_wr = capacity.max_recv_wr.max(FEWEST_ENTRIES).next_power_of_two();
    capacity.max_recv_sge = capacity.max_recv_sge.next_power_of_two();
    qp.receive.ring =
        Ring { address: 0, entries: capacity.max_recv_wr, stride: capacity.max_recv_sge * SGE_BYTES };
    Ok(())
}

/// `set_ext_sge_param`: how many entries of the extended SGE ring each WQE gets, and how many SGEs it may have.
fn size_extended(context: &Context, qp: &mut Qp) -> (u32, u32) {
    let (capacity, own) = (&mut qp.capacity, if qp.transport == Transport::Ud { 0 } else { SGES_IN_WQE });
    let (sges, inline) =
        (capacity.max_send_sge.max(1), capacity.max_inline_data.min(context.chip.max_inline));
    capacity.max_inline_data =
        if inline == 0 || context.linux == Linux::V5_10 { inline } else { inline.next_power_of_two() };
    let beyond_wqe = sges.saturating_sub(own);
    if context.config & HNS_ROCE_EXSGE_FLAGS == 0 {
        return (beyond_wqe, sges);
    }
    let needed = Some(capacity.max_inline_data / SGE_BYTES)
        .filter(|&entries| entries > own)
        .unwrap_or(0)
        .max(beyond_wqe);
    let share = if needed == 0 { 0 } else { needed.next_power_of_two() };
    // `update_inline_data`.
    capacity.max_inline_data = capacity.max_inline_data.max(share.max(own) * SGE_BYTES);
    (share, (share + own).min(MAX_SGES))
}

/// `hns_roce_create_qp`, with `check_qp_type`, `set_user_sq_size`, `set_wqe_buf_attr` and `alloc_qp_db`.
pub(super) fn create_qp(context: &mut Context, call: &mut Call, qpn: u32, qp: &mut Qp) -> Result<()> {
    let only_rc = context.chip.is_hip08() || context.linux == Linux::V5_10;
    require(qp.transport == Transport::Rc || !only_rc && qp.transport != Transport::Uc, Errno::OPNOTSUPP)?;
    require(qp.create_flags == 0 || context.linux == Linux::V5_10, Errno::OPNOTSUPP)?;
    size_receives(context, qp)?;
    let request: hns_roce_ib_create_qp = call.arguments.driver_request();
    require(u32::from(request.log_sq_bb_count) <= MAX_QUEUE_ENTRIES.ilog2(), Errno::INVAL)?;
    require(
        u32::from(request.log_sq_stride) == WQE_BYTES.ilog2() && qp.capacity.max_send_sge <= MAX_SGES,
        Errno::INVAL,
    )?;
    // `set_congest_type`.
    if context.linux >= Linux::V6_12
        && request.comp_mask & u64::from(HNS_ROCE_CREATE_QP_MASK_CONGEST_TYPE) != 0
    {
        require(request.cong_type_flags <= HNS_ROCE_CREATE_QP_FLAGS_DIP.into(), Errno::INVAL)?;
        require(
            request.cong_type_flags == HNS_ROCE_CREATE_QP_FLAGS_DCQCN.into() && !only_rc,
            Errno::OPNOTSUPP,
        )?;
    }

    let ((share, most_sges), mut nic) = (size_extended(context, qp), QpContext::default());
    let sends = Ring { address: request.buf_addr, entries: 1 << request.log_sq_bb_count, stride: WQE_BYTES };
    (nic.config, nic.most_sges, nic.extended_address) =
        (context.config, most_sges, sends.address.wrapping_add(padded(sends)));
    if share != 0 {
        nic.extended_entries = (share * sends.entries).next_power_of_two().max(NIC_PAGE_BYTES / SGE_BYTES);
    }
    (qp.send.ring, qp.receive.ring.address) =
        (sends, nic.extended_address.wrapping_add(padded(nic.extended())));
    pin_rings(call, sends.address, padded(sends) + padded(nic.extended()) + padded(qp.receive.ring), false)?;

    let has_send_record = call.arguments.driver_bytes().len() >= offset_of!(hns_roce_ib_create_qp, comp_mask);
    require_records(has_send_record && call.arguments.driver_capacity() >= size_of::<u64>())?;
    if qp.transport != Transport::XrcReceive && qp.capacity.max_send_wr != 0 {
        qp.send.record = pin_record(call, request.sdb_addr)?;
        nic.flags |= HNS_ROCE_QP_CAP_SQ_RECORD_DB;
    }
    if qp.receive.ring.entries != 0 {
        qp.receive.record = pin_record(call, request.db_addr)?;
        nic.flags |= HNS_ROCE_QP_CAP_RQ_RECORD_DB;
    }
    if call.machine.fabric.settings.read_ahead {
        nic.flags |= HNS_ROCE_QP_CAP_OWNER_DB;
    }
    let mut response = hns_roce_ib_create_qp_resp::default();
    if !only_rc && call.machine.fabric.settings.direct_wqe {
        (response.dwqe_mmap_key, nic.window) = context.add_window(call, qpn)?;
        nic.flags |= HNS_ROCE_QP_CAP_DIRECT_WQE;
    }
    (qp.send.doorbell, qp.receive.doorbell) = (context.doorbells.address(), context.doorbells.address());
    qp.nic.set(nic);
    response.cap_flags = nic.flags.into();
    let known = if context.linux == Linux::V5_10 { size_of::<u64>() } else { size_of_val(&response) };
    call.arguments.driver_respond(&response.as_bytes()[..known]);
    Ok(())
}

/// `hns_roce_modify_qp`, and `hns_roce_v2_modify_qp` in hns_roce_hw_v2.c.
pub(super) fn modify_qp(call: &mut Call, qp: &mut Qp, Change { mask, from, to }: Change) -> Result<()> {
    use QpState::*;
    require(from == qp.commanded, Errno::INVAL)?;
    let fails = mask.contains(Mask::STATE) && to == Error;
    require(!fails || qp.send.record != 0, Errno::INVAL)?;
    // `check_mtu_validate`.
    if mask.contains(Mask::PATH_MTU) {
        require(qp.attributes.path_mtu <= call.nic().port(qp.attributes.port_num)?.mtu, Errno::INVAL)?;
    }
    require((from, to) != (Reset, Reset) || call.linux() == Linux::V5_10, Errno::INVAL)?;
    // `check_qp_state`.
    require(![from, to].iter().any(|state| matches!(state, Drained | SendError)), Errno::INVAL)?;
    // `modify_qp_rtr_to_rts`.
    require(from != ReadyToReceive || !mask.contains(Mask::MIGRATION_STATE), Errno::INVAL)?;
    // `check_sl_valid`.
    require(!mask.contains(Mask::ADDRESS) || qp.path.service_level <= HIGHEST_LEVEL, Errno::INVAL)?;
    if fails {
        // `v2_set_flushed_fields`: the NIC flushes as far as the record says.
        qp.send.producer = extend(qp.send.producer, call.machine.user_memory()?.get(qp.send.record)?);
    }
    if call.linux() >= Linux::V6_12 {
        let priority = qp.path.service_level;
        call.arguments.driver_respond(&hns_roce_ib_modify_qp_resp { priority, ..Default::default() });
    }
    Ok(())
}

/// `hns_roce_v2_query_qp` in hns_roce_hw_v2.c. The NIC keeps read depths as powers of two.
pub(super) fn query_qp(qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
    const MIGRATION_ARMED: u8 = 2;
    (response.max_send_wr, response.max_send_sge) =
        (qp.send.ring.entries, qp.nic.get::<QpContext>().most_sges);
    if qp.state != QpState::Reset {
        response.max_rd_atomic = response.max_rd_atomic.next_power_of_two();
        response.max_dest_rd_atomic = response.max_dest_rd_atomic.next_power_of_two();
        response.path_mig_state = MIGRATION_ARMED;
    }
}
