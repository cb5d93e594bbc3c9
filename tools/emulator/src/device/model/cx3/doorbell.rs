//! What the NIC makes of the stores to a context's UAR and BlueFlame pages.
//!
//! A doorbell says only which QP to look at. The owner bits say how far its WQEs go.

use std::sync::atomic::AtomicU64;

use ferroce_kernel_abi::mlx4::*;
use zerocopy::FromBytes;

use super::QpContext;
use crate::WqeBytes;
use crate::device::DmaRead;
use crate::device::model::connectx::{self, BLUEFLAME_BYTES, take, take_blueflame, unreadable};
use crate::device::{Doorbells, Malformed};
use crate::fabric::{Cq, Qp, Ring};

fn page(doorbells: &dyn Doorbells, address: u64) -> &[AtomicU64] {
    doorbells.registers(address, BLUEFLAME_BYTES / 8)
}

fn is_handed_over(ring: &Ring, counter: u32, memory: &dyn DmaRead) -> Result<bool, Malformed> {
    let owner: u8 = memory.get(ring.entry(counter)).map_err(unreadable)?;
    Ok((owner & OWNER != 0) == ring.odd_lap(counter))
}

pub(super) fn send(
    qpn: u32,
    qp: &mut Qp,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let (ring, mut end) = (qp.send.ring, qp.send.producer);
    // A provider need not have set it up before INIT.
    if ring.entries == 0 || qp.state == crate::fabric::QpState::Reset {
        return Ok(());
    }
    let rung =
        take(&page(doorbells, qp.send.doorbell)[UAR_SEND_DOORBELL / 8], |word| word as u32 == qpn << 8)
            .is_some();
    let copied = take_blueflame(page(doorbells, qp.nic.get::<QpContext>().blueflame), qpn);
    while is_handed_over(&ring, end, memory)? {
        end = end.wrapping_add(1);
        if end.wrapping_sub(qp.send.cursor.consumer) + headroom(ring.stride) > ring.entries {
            return Err(Malformed::new("Control.owner", "is set in the slots that prefetching needs free"));
        }
    }
    if !doorbells.may_be_overwritten() {
        if let Some(copied) = &copied {
            check_copy(&ring, end.wrapping_sub(1), copied, memory)?;
        } else if !rung && end != qp.send.producer {
            return Err(Malformed::new("doorbell", "is missing, though a WQE has its owner bit"));
        }
        if QpContext::has(qp, QpContext::PREFETCHES) {
            check_stamps(&ring, end, memory)?;
        }
    }
    qp.send.producer = end;
    Ok(())
}

/// A BlueFlame copy must equal the last WQE, and carry its index.
fn check_copy(ring: &Ring, counter: u32, copy: &[u8], memory: &dyn DmaRead) -> Result<(), Malformed> {
    let control = Control::read_from_prefix(copy).map(|(control, _)| control).unwrap_or_default();
    Malformed::expect("Control.index", control.index.get(), counter as u16)?;
    let length = (control.qpn_segments.get() & MOST_SEGMENTS) as usize * SEGMENT_BYTES;
    let mut wqe = WqeBytes::from_elem(0, length.min(ring.stride as usize));
    memory.read(ring.entry(counter), &mut wqe).map_err(unreadable)?;
    if copy.get(..length) != Some(&wqe[..]) {
        return Err(Malformed::new("BlueFlame copy", "differs from the WQE in the ring"));
    }
    Ok(())
}

/// The NIC may prefetch a block now and use it with a control segment that it reads after the next post, so each
/// free block must carry a stamp.
fn check_stamps(ring: &Ring, end: u32, memory: &dyn DmaRead) -> Result<(), Malformed> {
    for counter in (0..headroom(ring.stride)).map(|ahead| end.wrapping_add(ahead)) {
        for at in (0..ring.stride.into()).step_by(BLOCK_BYTES).skip(1) {
            if memory.get::<u32>(ring.entry(counter) + at).map_err(unreadable)? != STAMP {
                return Err(Malformed::new(
                    "stamp",
                    format!("is missing at byte {at} of the unposted WQE {counter}"),
                ));
            }
        }
    }
    Ok(())
}

/// The doorbell has the record's request, with the CQ's number in place of the index, which follows.
pub(super) fn arm(
    cqn: u32,
    cq: &mut Cq,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let rung = take(&page(doorbells, cq.doorbell)[UAR_CQ_DOORBELL / 8], |word| {
        (word >> 32) as u32 & LOW_24_BITS == cqn
    });
    let request = rung.map(|word| (word >> 32) as u32 & !LOW_24_BITS | word as u32);
    if request.is_some_and(|request| !matches!(request & 0xf << 24, ARM_SOLICITED | ARM_ANY)) {
        return Err(Malformed::new("CQ doorbell", "asks for neither kind of event"));
    }
    connectx::arm(cq, request, memory, doorbells)
}
