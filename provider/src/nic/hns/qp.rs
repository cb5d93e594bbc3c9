//! Sizing, making and changing a QP.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;
use libc::{EINVAL, EOPNOTSUPP};

use super::encode::Sq;
use super::receive::{ReceiveRing, Rq};
use super::{BUFFER, Hns, QUEUE_RECORD, address, check_not_zero};
use crate::ffi::Transport;
use crate::hw::{Access, Ring, heap};
use crate::nic::{NewQp, QpSpec, UpdateEncoder};
use crate::queue::new_tails;
use crate::report::check_size;
use crate::uverbs::{DriverData, ModifyQp};
use crate::{Error, Result, decline};

const FEWEST_WQES: u32 = 64;

/// The part of a QP that needs no lock.
#[repr(C)]
pub struct Qp {
    pub is_datagram: bool,
    pub signal_all: bool,
    /// Where the SGEs of each receive can be read: in the WQEs, or in copies if the NIC may put a message over those.
    pub rq: ReceiveRing,
    /// The WQEs, if `rq` is the copies.
    pub overwritten: Option<ReceiveRing>,
    pub sq: Ring,
    /// The extended SGE ring.
    pub extended: Ring,
}

fn check_kind(nic: &Hns, spec: &QpSpec<'_, Hns>) -> Result<()> {
    let device = nic.device;
    match spec.command.kind {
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
    // The order of these checks gives stock's errno when several fail.
    if spec.command.kind == IBV_QPT_UC {
        return Err(decline!(nic.device, EOPNOTSUPP, "hip08 and hip09 have no UC QPs."));
    }
    check_sizes(nic, &sizes)?;
    check_kind(nic, &spec)?;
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
    // A copy needs no marker behind a full list.
    let copy_stride = (receive_stride / SGE_BYTES).saturating_sub(marker).next_power_of_two() * SGE_BYTES;
    let (copies_start, copies_bytes) = (end, (sizes.max_recv_wr * copy_stride) as usize);
    end += if receives_into_wqes { copies_bytes } else { 0 };
    let rings = memory.pages(end, BUFFER)?;
    let [sq_ring, extended, rq_ring] = regions.map(|(start, bytes)| rings.ring(start, bytes));
    let wqes = ReceiveRing::new(nic, rq_ring?, receive_stride);
    let copies = receives_into_wqes.then(|| rings.ring(copies_start, copies_bytes)).transpose()?;
    let copies = copies.map(|ring| ReceiveRing::new(nic, ring, copy_stride));
    let qp = Qp {
        is_datagram: transport == Transport::Datagram,
        signal_all: spec.signal_all,
        rq: copies.as_ref().unwrap_or(&wqes).clone(),
        overwritten: copies.as_ref().map(|_| wqes.clone()),
        sq: sq_ring?,
        extended: extended?,
    };
    let (mut sq_tail, rq_tail) = new_tails(sizes.max_send_wr, sizes.max_recv_wr, Some((&rings, end)))?;
    if spec.signal_all {
        // Linux's drivers do not rely on the index of such a QP's CQEs.
        sq_tail.ignore_cqe_index();
    }
    let new_record = || memory.record(QUEUE_RECORD, BUFFER)?.record(0);
    let (sq_dbrec, rq_dbrec) = (new_record()?, new_record()?);
    let request = hns_roce_ib_create_qp {
        buf_addr: rings.address(),
        sdb_addr: sq_dbrec.address(),
        db_addr: if sizes.max_recv_sge == 0 { 0 } else { rq_dbrec.address() },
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
    let window =
        has(HNS_ROCE_QP_CAP_DIRECT_WQE).then(|| map_window()?.block_register(0, WQE_BYTES)).transpose()?;
    let doorbell = (!has(HNS_ROCE_QP_CAP_RQ_RECORD_DB)).then(|| heap::boxed((&nic.doorbell, created.number)));
    let rq = Rq { wqes, dbrec: rq_dbrec, doorbell: doorbell.transpose()?, copies };
    let sq = Sq::new(nic, &qp, sq_tail.wrids.clone(), sq_dbrec, window, created.number);
    Ok(NewQp { created, sq, rq, sq_tail, rq_tail, qp })
}

/// Sends a change to the kernel.
fn submit(nic: &Hns, change: &ModifyQp<'_>) -> Result<hns_roce_ib_modify_qp_resp> {
    let mut answer = hns_roce_ib_modify_qp_resp::default();
    let extended = (!nic.has_old_kernel()).then(|| change.submit(DriverData::new(&(), &mut answer)));
    match extended {
        // openEuler's first 5.10 kernels have Linux 5.13's driver, but withhold the extended command from it.
        None | Some(Err(Error(EOPNOTSUPP))) => change.submit(DriverData::default())?,
        Some(outcome) => outcome?,
    }
    Ok(answer)
}

pub fn modify(nic: &Hns, change: &ModifyQp<'_>, update: UpdateEncoder<'_, Hns>) -> Result<()> {
    let ModifyQp { attributes, mask, .. } = *change;
    let answer = submit(nic, change).map_err(|error| match error {
        Error(EINVAL) if mask & IBV_QP_AV != 0 => {
            address::check_level(nic, attributes.ah_attr.sl).err().unwrap_or(error)
        }
        other => other,
    })?;
    if mask & (IBV_QP_AV | IBV_QP_QKEY | IBV_QP_PATH_MTU) == 0 {
        return Ok(());
    }
    update(&|sq| {
        if mask & IBV_QP_AV != 0 {
            sq.set_level(if answer.tc_mode == LEVEL_FROM_DSCP {
                answer.priority
            } else {
                attributes.ah_attr.sl
            });
        }
        if mask & IBV_QP_QKEY != 0 {
            sq.qkey = attributes.qkey;
        }
        if mask & IBV_QP_PATH_MTU != 0 {
            sq.mtu = 128 << attributes.path_mtu.min(IBV_MTU_4096);
        }
    });
    Ok(())
}
