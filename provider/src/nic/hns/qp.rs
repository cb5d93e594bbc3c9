//! Sizing, making and changing a QP.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::encode::{Rings, Sends};
use super::flush::{Flusher, State};
use super::receive::{Lists, Receives};
use super::{BUFFER, Hns, QUEUE_RECORD, address, check_not_zero};
use crate::hw::{Access, DmaBuffer, Mapping, MirroredRows, Ring};
use crate::nic::{NewQp, QpSpec, check_size};
use crate::queue::Transport;
use crate::uverbs::{DriverData, ModifyQp};
use crate::verbs::Queues;
use crate::{Error, Result, decline};

const FEWEST_WQES: u32 = 64;

/// What the decoder needs of a QP, and what keeps its memory.
#[repr(C)]
pub struct Qp {
    pub is_datagram: bool,
    /// The NIC may put a short message over the SGEs of a receive, so posting keeps a copy of them.
    pub receives_into_wqes: bool,
    /// Where the SGEs of each receive can be read: in those copies, or else in the WQEs.
    pub scatter: Lists,
    pub flusher: Flusher,
    pub receives: Ring,
    pub sends: Ring,
    pub extended: Ring,
    _rings: DmaBuffer,
    _window: Option<Mapping>,
}

fn check_kind(nic: &Hns, spec: &QpSpec<'_, Hns>) -> Result<()> {
    let device = nic.device;
    match spec.command.kind {
        IBV_QPT_UC => Err(decline!(device, EOPNOTSUPP, "hip08 and hip09 have no UC QPs.")),
        // The kernel's answer, on which programs fall back or skip. Stock gives EINVAL for UD.
        IBV_QPT_UD | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV if nic.is_hip08() => {
            Err(decline!(device, EOPNOTSUPP, "hip08 has only RC QPs. hip09 has UD and XRC."))
        }
        _ if spec.command.flags & !ferroce_kernel_abi::uverbs::IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0 => {
            Err(decline!(device, EOPNOTSUPP, "hip08 and hip09 have none of a QP's create_flags."))
        }
        _ => Ok(()),
    }
}

/// A QP that only receives, as qperf makes them, gets the smallest send queue. Stock refuses it.
fn check_sizes(nic: &Hns, sizes: &ibv_qp_cap) -> Result<()> {
    // A doorbell counts requests in 16 bits, and a WQE its SGEs in 8.
    let (device, requests, sges) =
        (nic.device, nic.limits.max_qp_wr.min(1 << 15), nic.limits.max_sge.min(128));
    if sizes.max_recv_wr != 0 {
        check_not_zero(device, "a QP's max_recv_sge", sizes.max_recv_sge)?;
    }
    check_size(device, "a QP's max_send_wr", sizes.max_send_wr, requests)?;
    check_size(device, "a QP's max_recv_wr", sizes.max_recv_wr, requests)?;
    check_size(device, "a QP's max_send_sge", sizes.max_send_sge, sges)?;
    check_size(device, "a QP's max_recv_sge", sizes.max_recv_sge, sges)
}

/// A request's share of the extended SGE ring, and how many SGEs it may have. The kernel works out the ring's
/// size from `sizes` by the same rules, and is not told ours.
fn share_of_extended(nic: &Hns, transport: Transport, sizes: &mut ibv_qp_cap) -> (u32, u32) {
    let in_wqe = if transport == Transport::Datagram { 0 } else { SGES_IN_WQE };
    let for_inline = |bytes: u32| match bytes.div_ceil(SGE_BYTES) {
        entries if entries > in_wqe => entries,
        _ => 0,
    };
    if nic.agreed.config & HNS_ROCE_RSP_EXSGE_FLAGS != 0 {
        if sizes.max_inline_data != 0 {
            let most = nic.agreed.max_inline_data;
            sizes.max_inline_data =
                sizes.max_inline_data.checked_next_power_of_two().map_or(most, |n| n.min(most));
        }
        let for_sges = sizes.max_send_sge.max(1).saturating_sub(in_wqe);
        let share = match for_sges.max(for_inline(sizes.max_inline_data)) {
            0 => 0,
            entries => entries.next_power_of_two(),
        };
        return (share, (share + in_wqe).min(nic.limits.max_sge));
    }
    // This kernel leaves no room for inline data, so it is asked for as SGEs.
    if !nic.is_hip08() && sizes.max_inline_data > INLINE_IN_WQE {
        let sges = (in_wqe + for_inline(sizes.max_inline_data)).min(nic.limits.max_sge);
        sizes.max_send_sge = sizes.max_send_sge.max(sges);
    }
    let sges = sizes.max_send_sge.max(1);
    (sges.saturating_sub(in_wqe), sges)
}

pub fn create(nic: &'static Hns, spec: QpSpec<'_, Hns>) -> Result<NewQp<Hns>> {
    let QpSpec { mut sizes, transport, memory, .. } = spec;
    check_kind(nic, &spec)?;
    check_sizes(nic, &sizes)?;
    // The driver wants a send ring even of an XRC target.
    sizes.max_send_wr = sizes.max_send_wr.next_power_of_two().max(FEWEST_WQES);
    let (share, most_sges) = share_of_extended(nic, transport, &mut sizes);
    let marker = u32::from(nic.is_hip08());
    let mut receive_stride = 0;
    if sizes.max_recv_wr != 0 {
        sizes.max_recv_wr = sizes.max_recv_wr.next_power_of_two().max(FEWEST_WQES);
        sizes.max_recv_sge = (sizes.max_recv_sge + marker).next_power_of_two();
        receive_stride = sizes.max_recv_sge * SGE_BYTES;
    }

    let extended_bytes = match share * sizes.max_send_wr * SGE_BYTES {
        0 => 0,
        bytes => bytes.next_power_of_two().max(NIC_PAGE_BYTES),
    };
    let receive_bytes = sizes.max_recv_wr * receive_stride;
    let (mut end, receives_into_wqes) = (0usize, nic.receives_into_wqes(transport));
    let regions = [sizes.max_send_wr * WQE_BYTES, extended_bytes, receive_bytes].map(|bytes| {
        let start = end.next_multiple_of(NIC_PAGE_BYTES as usize);
        end = start + bytes as usize;
        (start, bytes as usize)
    });
    let mut copies = regions[2];
    if receives_into_wqes {
        (copies.0, end) = (end, end + copies.1);
    }
    let rings = memory.pages(end, BUFFER)?;
    let records = [memory.record(QUEUE_RECORD, BUFFER)?, memory.record(QUEUE_RECORD, BUFFER)?];
    let request = hns_roce_ib_create_qp {
        buf_addr: rings.address(),
        sdb_addr: records[0].address(),
        db_addr: if sizes.max_recv_sge == 0 { 0 } else { records[1].address() },
        log_sq_bb_count: sizes.max_send_wr.ilog2() as u8,
        log_sq_stride: WQE_BYTES.ilog2() as u8,
        ..Default::default()
    };
    let mut answer = hns_roce_ib_create_qp_resp::default();
    let mut created = spec.command.submit(sizes, DriverData::new(&request, &mut answer))?;
    if receive_bytes != 0 && created.sizes.max_recv_wr != sizes.max_recv_wr {
        return Err(Error::BAD_ANSWER);
    }
    let in_wqe = if transport == Transport::Datagram { INLINE_IN_DATAGRAM } else { INLINE_IN_WQE };
    created.sizes = ibv_qp_cap {
        max_send_sge: most_sges,
        max_recv_sge: (receive_stride / SGE_BYTES).saturating_sub(marker),
        max_inline_data: created.sizes.max_inline_data.min(in_wqe.max(share * SGE_BYTES)),
        ..sizes
    };
    let has = |flag: hns_roce_qp_cap_flags| answer.cap_flags & u64::from(flag) != 0;
    let map_window = || nic.device.kernel.map(answer.dwqe_mmap_key, DIRECT_WINDOW_BYTES, Access::Write);
    let window = has(HNS_ROCE_QP_CAP_DIRECT_WQE).then(map_window).transpose()?;

    // SAFETY: all parts of the QP are dropped together, and one of them keeps the buffers and the window.
    let ([wqes, extended, receives], copies, spare, counters, direct, state) = unsafe {
        (
            regions.map(|(start, bytes)| rings.ring(start, bytes)),
            rings.ring(copies.0, copies.1),
            rings.spare(end),
            records.each_ref().map(|record| record.as_record()),
            window.as_ref().map(|window| window.register(0, WQE_BYTES as usize)).transpose()?,
            State::of(spec.command.user_handle),
        )
    };
    let (number, handle) = (created.number, created.object.handle());
    let lists = Lists::new(nic, receives, receive_stride);
    let doorbell = (!has(HNS_ROCE_QP_CAP_RQ_RECORD_DB)).then_some(nic.doorbell);
    let sends = Rings { wqes, extended, record: counters[0] };
    Ok(NewQp {
        created,
        spare,
        ledger_places: (sizes.max_send_wr, sizes.max_recv_wr),
        send: Sends::new(sends, nic.doorbell, direct, number, state),
        receive: Receives {
            wqes: MirroredRows::new(
                lists.rows(sizes.max_recv_wr),
                lists.in_ring(copies).rows(sizes.max_recv_wr),
            ),
            end: lists.end,
            record: counters[1],
            doorbell,
            state,
        },
        qp: Qp {
            is_datagram: transport == Transport::Datagram,
            receives_into_wqes,
            scatter: lists.in_ring(copies),
            receives,
            sends: wqes,
            extended,
            flusher: Flusher { nic, handle, state, records },
            _rings: rings,
            _window: window,
        },
    })
}

/// Sends a change to the kernel.
pub fn submit(
    nic: &Hns,
    handle: u32,
    attributes: &ibv_qp_attr,
    mask: u32,
) -> Result<hns_roce_ib_modify_qp_resp> {
    let mut answer = hns_roce_ib_modify_qp_resp::default();
    let change = ModifyQp { kernel: &nic.device.kernel, handle, attributes, mask };
    let extended = (!nic.has_old_kernel()).then(|| change.submit(DriverData::new(&(), &mut answer)));
    match extended {
        // openEuler's first 5.10 kernels have Linux 5.13's driver, but withhold the extended command from it.
        None | Some(Err(Error(EOPNOTSUPP))) => change.submit(DriverData::default())?,
        Some(outcome) => outcome?,
    }
    Ok(answer)
}

pub fn modify(nic: &Hns, queues: &Queues<Hns>, change: &ModifyQp<'_>) -> Result<()> {
    let ModifyQp { handle, attributes, mask, .. } = *change;
    let submit = || submit(nic, handle, attributes, mask);
    if change.new_state() == Some(IBV_QPS_ERR) {
        return queues.origin.nic.flusher.fail_by(submit).map(drop);
    }
    let answer = submit().map_err(|error| match error {
        Error(EINVAL) if mask & IBV_QP_AV != 0 => {
            address::check_level(nic, attributes.ah_attr.sl).err().unwrap_or(error)
        }
        other => other,
    })?;
    if mask & (IBV_QP_AV | IBV_QP_QKEY | IBV_QP_PATH_MTU) != 0 {
        let sends = &mut queues.sender.lock().queue;
        if mask & IBV_QP_AV != 0 {
            sends.set_level(if answer.tc_mode == LEVEL_FROM_DSCP {
                answer.priority
            } else {
                attributes.ah_attr.sl
            });
        }
        if mask & IBV_QP_QKEY != 0 {
            sends.qkey = attributes.qkey;
        }
        if mask & IBV_QP_PATH_MTU != 0 {
            sends.mtu = 128 << attributes.path_mtu.min(IBV_MTU_4096);
        }
    }
    Ok(())
}
