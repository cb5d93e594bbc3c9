//! Sizing and making a QP.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::encode::Sends;
use super::slots::{Slots, inline_end};
use super::{BUFFER, Mlx4, QUEUE_RECORD};
use crate::Result;
use crate::device::{Device, Link};
use crate::hw::{DmaBuffer, Record};
use crate::nic::connectx::{INLINE_HEADER, ReceiveRing, Receives, check_size};
use crate::nic::{NewQp, QpSpec};
use crate::queue::{Posting, Transport};
use crate::uverbs::{DriverData, ModifyQp};

const SEGMENT: u32 = SEGMENT_BYTES as u32;
const BLOCK: u32 = BLOCK_BYTES as u32;
/// The kernel takes no larger slots for sends.
const LARGEST_STRIDE: u32 = 1024;
/// Where a CQE has the service level. On Ethernet it is the three bits of a VLAN tag's priority.
pub const INFINIBAND_LEVEL_SHIFT: u8 = 12;
const ETHERNET_LEVEL_SHIFT: u8 = 13;

/// What the decoder needs of a QP, and what keeps its rings.
pub struct Qp {
    pub level_shift: AtomicU8,
    /// Both rings, to read a failed request back. Each has slots of one size.
    pub sends: ReceiveRing,
    pub receives: ReceiveRing,
    /// The rings and the record.
    buffers: [DmaBuffer; 2],
}

impl Qp {
    #[inline(always)]
    pub fn record(&self) -> Record {
        // SAFETY: callers read its one word at once.
        unsafe { self.buffers[1].as_record() }
    }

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
struct Shape {
    slots: u32,
    stride: u32,
}

impl Shape {
    fn bytes(self) -> usize {
        self.slots as usize * self.stride as usize
    }
}

/// How many SGEs, and how many inline bytes, a WQE of `bytes` holds behind `header`.
fn room(bytes: u32, header: u32) -> (u32, u32) {
    let blocks = bytes.div_ceil(BLOCK) - header / BLOCK;
    ((bytes - header) / SEGMENT, bytes - header - blocks * INLINE_HEADER as u32)
}

/// Sizes the send queue, and returns what it then holds.
fn shape_sends(nic: &Mlx4, sizes: &ibv_qp_cap, transport: Transport) -> Result<(Shape, ibv_qp_cap)> {
    let header = if transport == Transport::Datagram { BLOCK } else { 2 * SEGMENT };
    // A CQE's index has 16 bits, and must tell two laps apart.
    let most_requests = (nic.limits.max_qp_wr as u32).min((1 << 15) - headroom(BLOCK));
    check_size(nic.device, "a QP's max_send_wr", sizes.max_send_wr, most_requests)?;
    let (most_sges, most_inline) = room(LARGEST_STRIDE, header);
    check_size(
        nic.device,
        "a QP's max_send_sge",
        sizes.max_send_sge,
        most_sges.min(nic.limits.max_sge as u32),
    )?;
    check_size(nic.device, "a QP's max_inline_data", sizes.max_inline_data, most_inline)?;
    let inline = inline_end(header as usize, sizes.max_inline_data as usize) as u32;
    let stride = inline.max(header + sizes.max_send_sge * SEGMENT).max(BLOCK).next_power_of_two();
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
    Ok((Shape { slots, stride }, granted))
}

fn shape_receives(nic: &Mlx4, sizes: &ibv_qp_cap) -> Result<Shape> {
    check_size(nic.device, "a QP's max_recv_wr", sizes.max_recv_wr, nic.limits.max_qp_wr as u32)?;
    check_size(nic.device, "a QP's max_recv_sge", sizes.max_recv_sge, nic.limits.max_sge as u32)?;
    Ok(Shape {
        slots: sizes.max_recv_wr.next_power_of_two(),
        stride: sizes.max_recv_sge.next_power_of_two() * SEGMENT,
    })
}

pub fn create(nic: &'static Mlx4, spec: QpSpec<'_, Mlx4>) -> Result<NewQp<Mlx4>> {
    let QpSpec { command, mut sizes, transport, memory, .. } = spec;
    let (mut sends, mut granted) = (Shape { slots: 0, stride: BLOCK }, sizes);
    let mut receives = Shape { slots: 0, stride: 0 };
    if command.kind != IBV_QPT_XRC_RECV {
        (sends, granted) = shape_sends(nic, &sizes, transport)?;
    }
    if transport != Transport::Xrc && command.srq.is_none() {
        // The NIC has no receive queue of no entries, nor entries of no SGEs.
        (sizes.max_recv_wr, sizes.max_recv_sge) = (sizes.max_recv_wr.max(1), sizes.max_recv_sge.max(1));
        receives = shape_receives(nic, &sizes)?;
    }
    // The ring with the larger slots comes first. Only a receive ring can be less than a block, and then it is last.
    let (send_start, receive_start) =
        if receives.stride > sends.stride { (receives.bytes(), 0) } else { (0, sends.bytes()) };
    let receive_bytes = receives.bytes().next_multiple_of(BLOCK_BYTES);
    let buffers =
        [memory.pages(sends.bytes() + receive_bytes, BUFFER)?, memory.record(QUEUE_RECORD, BUFFER)?];
    // SAFETY: all parts of the QP are dropped together, and one of them keeps the buffers.
    let (send_ring, receive_ring, record, spare) = unsafe {
        (
            buffers[0].ring(send_start, sends.bytes()),
            buffers[0].ring(receive_start, receive_bytes),
            buffers[1].as_record(),
            buffers[0].spare(sends.bytes() + receive_bytes),
        )
    };
    let posting = if spec.declared.is_some() { Posting::Revocable } else { Posting::InList };
    let slots = Slots::new(send_ring, sends.stride, spec.signal_all, posting.defers())?;

    let mut request = mlx4_ib_create_qp::default();
    if sends.slots != 0 {
        request.buf_addr = buffers[0].address();
        (request.log_sq_bb_count, request.log_sq_stride) =
            (sends.slots.ilog2() as u8, sends.stride.ilog2() as u8);
    }
    if receives.slots != 0 {
        request.db_addr = buffers[1].address();
    }
    let mut created = command.submit(sizes, DriverData::new(&request, &mut ()))?;
    created.sizes =
        ibv_qp_cap { max_recv_wr: receives.slots, max_recv_sge: receives.stride / SEGMENT, ..granted };
    let ring = ReceiveRing { ring: receive_ring, stride: receives.stride };
    Ok(NewQp {
        send: Sends::new(nic, slots, created.number),
        receive: Receives { wqes: receive_ring.rows(receives.slots, receives.stride), record },
        ledger_places: (sends.slots, receives.slots),
        spare,
        created,
        qp: Qp {
            level_shift: AtomicU8::new(INFINIBAND_LEVEL_SHIFT),
            sends: ReceiveRing { ring: send_ring, stride: sends.stride },
            receives: ring,
            buffers,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_inline_size_is_the_most_that_fits() {
        for (stride, header) in (7..=10).flat_map(|shift| [(1 << shift, 2 * SEGMENT), (1 << shift, BLOCK)]) {
            let limit = stride.min(MOST_SEGMENTS * SEGMENT) as usize;
            let inline = room(limit as u32, header).1 as usize;
            assert_eq!(inline_end(header as usize, inline), limit);
            assert!(inline_end(header as usize, inline + 1) > limit);
        }
    }
}
