//! What the NIC makes of the stores to a UAR page.
//!
//! A provider never reads these registers, so we clear each doorbell that we have seen.

use std::sync::atomic::AtomicU64;

use ferroce_kernel_abi::mlx5::*;

use super::wqe;
use crate::device::DmaRead;
use crate::device::model::connectx::{self, record, take, take_blueflame, unreadable};
use crate::device::{Doorbells, Malformed};
use crate::fabric::{Cq, Qp};

fn uar(doorbells: &dyn Doorbells, address: u64) -> &[AtomicU64] {
    doorbells.registers(address, UAR_BYTES / 8)
}

pub(super) fn send(
    qpn: u32,
    qp: &mut Qp,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    if qp.send.ring.entries == 0 {
        return Ok(());
    }
    let written = take_blueflame(&uar(doorbells, qp.send.doorbell)[UAR_BLUEFLAME / 8..], qpn);
    let counter = record(memory, qp.send.record, RECORD_SEND).map_err(unreadable)?;
    let new = u32::from((counter as u16).wrapping_sub(qp.send.producer as u16));
    let end = qp.send.producer.wrapping_add(new);
    if end.wrapping_sub(qp.send.cursor.consumer) > qp.send.ring.entries {
        let problem = format!("is {counter:#x}: more than the ring's {} blocks ahead", qp.send.ring.entries);
        return Err(Malformed::new("send record", problem));
    }
    if !doorbells.may_be_overwritten() {
        match &written {
            None if new == 0 => {}
            None => {
                return Err(Malformed::new(
                    "doorbell",
                    format!("is missing, though the record went to {counter:#x}"),
                ));
            }
            Some(written) => check_rung(qp, memory, written, end, doorbells)?,
        }
    }
    qp.send.producer = end;
    Ok(())
}

/// A doorbell is the first eight bytes of the last WQE. With BlueFlame it is all of that WQE.
fn check_rung(
    qp: &Qp,
    memory: &dyn DmaRead,
    written: &[u8],
    end: u32,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let index = u16::from_be_bytes([written[1], written[2]]);
    let segments = (u32::from(written[7]) & MOST_SEGMENTS) as usize;
    let blocks = (segments * SEGMENT_BYTES).div_ceil(BLOCK_BYTES) as u16;
    Malformed::expect("send record", end as u16, index.wrapping_add(blocks))?;
    let ring =
        wqe::read_blocks(&qp.send.ring, memory, index.into(), blocks.max(1).into()).map_err(unreadable)?;
    if written[..8] != ring[..8] {
        return Err(Malformed::new("doorbell", "is not the first eight bytes of the WQE that it names"));
    }
    let blueflame = written[8..BLOCK_BYTES] != [0; BLOCK_BYTES - 8] && !doorbells.may_be_mixed();
    let length = segments * SEGMENT_BYTES;
    if blueflame && written.get(..length) != Some(&ring[..length]) {
        return Err(Malformed::new("BlueFlame copy", "differs from the WQE in the ring"));
    }
    Ok(())
}

pub(super) fn arm(
    cqn: u32,
    cq: &mut Cq,
    memory: &dyn DmaRead,
    doorbells: &dyn Doorbells,
) -> Result<(), Malformed> {
    let rung = take(&uar(doorbells, cq.doorbell)[UAR_CQ_DOORBELL / 8], |word| word as u32 == cqn);
    connectx::arm(cq, rung.map(|doorbell| (doorbell >> 32) as u32), memory, doorbells)
}
