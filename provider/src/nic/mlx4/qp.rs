//! Sizing and making a QP.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::encode::Sq;
use super::slots::{Slots, inline_end};
use super::{BUFFER, Mlx4, QUEUE_RECORD};
use crate::Result;
use crate::device::{Device, Link};
use crate::ffi::Transport;
use crate::hw::Ring;
use crate::nic::connectx::{INLINE_HEADER, ReceiveRing, Rq, SEGMENT, WQEBB};
use crate::nic::{NewQp, QpSpec};
use crate::queue::new_tails;
use crate::report::check_size;
use crate::uverbs::{DriverData, ModifyQp};

/// The kernel takes no larger slots for sends.
const LARGEST_STRIDE: u32 = 1024;
/// Where a CQE has the service level. On Ethernet it is the three bits of a VLAN tag's priority.
pub const INFINIBAND_LEVEL_SHIFT: u8 = 12;
const ETHERNET_LEVEL_SHIFT: u8 = 13;

/// The part of a QP that needs no lock.
#[repr(C)]
pub struct Qp {
    pub level_shift: AtomicU8,
    pub transport: Transport,
    pub sq_stride: u32,
    pub sq: Ring,
    pub rq: ReceiveRing,
}

impl Qp {
    pub fn modify(&self, device: &Device, change: &ModifyQp<'_>) -> Result<()> {
        let link =
            (change.mask & IBV_QP_PORT != 0).then(|| device.link(change.attributes.port_num)).transpose()?;
        change.submit(DriverData::default())?;
        if let Some(link) = link {
            let shift = if link == Link::Roce { ETHERNET_LEVEL_SHIFT } else { INFINIBAND_LEVEL_SHIFT };
            self.level_shift.store(shift, Relaxed);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct RingSize {
    slots: u32,
    stride: u32,
}

impl RingSize {
    fn bytes(self) -> usize {
        self.slots as usize * self.stride as usize
    }
}

/// How many SGEs, and how many inline bytes, a WQE of `bytes` holds behind `header`.
fn room(bytes: u32, header: u32) -> (u32, u32) {
    let wqebbs = bytes.div_ceil(WQEBB) - header / WQEBB;
    ((bytes - header) / SEGMENT, bytes - header - wqebbs * INLINE_HEADER)
}

/// Sizes the send queue, and returns what it then holds.
fn sq_size(nic: &Mlx4, sizes: &ibv_qp_cap, transport: Transport) -> Result<(RingSize, ibv_qp_cap)> {
    let header = if transport == Transport::Datagram { WQEBB } else { 2 * SEGMENT };
    // A CQE's index has 16 bits, and must tell two laps apart.
    let most_requests = (nic.limits.max_qp_wr as u32).min((1 << 15) - headroom(WQEBB));
    check_size(nic.device, "a QP's max_send_wr", sizes.max_send_wr, most_requests)?;
    let (most_sges, most_inline) = room(LARGEST_STRIDE, header);
    check_size(
        nic.device,
        "a QP's max_send_sge",
        sizes.max_send_sge,
        most_sges.min(nic.limits.max_sge as u32),
    )?;
    check_size(nic.device, "a QP's max_inline_data", sizes.max_inline_data, most_inline)?;
    let inline = inline_end(header, sizes.max_inline_data);
    let stride = inline.max(header + sizes.max_send_sge * SEGMENT).max(WQEBB).next_power_of_two();
    let slots = (sizes.max_send_wr + headroom(stride)).next_power_of_two();
    // A WQE's header cannot count the last segment of the largest slot, so posting refuses a WQE that needs it.
    // Only a program that asks for that segment is granted it.
    let (sges, inline) = room(stride.min(MOST_SEGMENTS * SEGMENT), header);
    let granted = ibv_qp_cap {
        max_send_wr: slots - headroom(stride),
        max_send_sge: sges.max(sizes.max_send_sge),
        max_inline_data: inline.max(sizes.max_inline_data),
        ..*sizes
    };
    Ok((RingSize { slots, stride }, granted))
}

fn rq_size(nic: &Mlx4, sizes: &ibv_qp_cap) -> Result<RingSize> {
    check_size(nic.device, "a QP's max_recv_wr", sizes.max_recv_wr, nic.limits.max_qp_wr as u32)?;
    check_size(nic.device, "a QP's max_recv_sge", sizes.max_recv_sge, nic.limits.max_sge as u32)?;
    Ok(RingSize {
        slots: sizes.max_recv_wr.next_power_of_two(),
        stride: sizes.max_recv_sge.next_power_of_two() * SEGMENT,
    })
}

pub fn create(nic: &'static Mlx4, spec: QpSpec<'_, Mlx4>) -> Result<NewQp<Mlx4>> {
    let QpSpec { command, mut sizes, transport, memory, .. } = spec;
    let (mut sq, mut granted) = (RingSize { slots: 0, stride: WQEBB }, sizes);
    let mut rq = RingSize { slots: 0, stride: 0 };
    if command.kind != IBV_QPT_XRC_RECV {
        (sq, granted) = sq_size(nic, &sizes, transport)?;
    }
    if transport != Transport::Xrc && command.srq.is_none() {
        // The NIC has no receive queue of no entries, nor entries of no SGEs.
        (sizes.max_recv_wr, sizes.max_recv_sge) = (sizes.max_recv_wr.max(1), sizes.max_recv_sge.max(1));
        rq = rq_size(nic, &sizes)?;
    }
    // The ring with the larger slots comes first. Only a receive ring can be less than a WQEBB, and then it is last.
    let (sq_start, rq_start) = if rq.stride > sq.stride { (rq.bytes(), 0) } else { (0, sq.bytes()) };
    let used = sq.bytes() + rq.bytes().next_multiple_of(BLOCK_BYTES);
    let rings = memory.pages(used, BUFFER)?;
    let dbrec = memory.record(QUEUE_RECORD, BUFFER)?.record(RECORD_RECEIVE)?;
    let qp = Qp {
        level_shift: AtomicU8::new(INFINIBAND_LEVEL_SHIFT),
        transport,
        sq_stride: sq.stride,
        sq: rings.ring(sq_start, sq.bytes())?,
        rq: ReceiveRing::new(rings.ring(rq_start, rq.bytes())?, rq.stride),
    };
    let (sq_tail, rq_tail) = new_tails(sq.slots, rq.slots, Some((&rings, used)))?;
    let slots = Slots::new(qp.sq.clone(), sq.slots, sq.stride, spec.declared.is_some())?;

    let mut request = mlx4_ib_create_qp::default();
    if sq.slots != 0 {
        request.buf_addr = rings.address();
        (request.log_sq_bb_count, request.log_sq_stride) = (sq.slots.ilog2() as u8, sq.stride.ilog2() as u8);
    }
    if rq.slots != 0 {
        request.db_addr = dbrec.address();
    }
    let mut created = command.submit(sizes, DriverData::new(&request, &mut ()))?;
    created.sizes = ibv_qp_cap { max_recv_wr: rq.slots, max_recv_sge: rq.stride / SEGMENT, ..granted };
    let sq = Sq::new(nic, slots, sq_tail.wrids.clone(), created.number, spec.signal_all);
    Ok(NewQp { created, sq, rq: Rq { wqes: qp.rq.clone(), dbrec }, sq_tail, rq_tail, qp })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_inline_size_is_the_most_that_fits() {
        for (stride, header) in (7..=10).flat_map(|shift| [(1 << shift, 2 * SEGMENT), (1 << shift, WQEBB)]) {
            let limit = stride.min(MOST_SEGMENTS * SEGMENT);
            let inline = room(limit, header).1;
            assert_eq!(inline_end(header, inline), limit);
            assert!(inline_end(header, inline + 1) > limit);
        }
    }
}
