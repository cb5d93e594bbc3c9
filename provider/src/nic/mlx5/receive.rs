//! Making an SRQ.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::ibv_srq_attr;

use super::{Mlx5, RECORD, SRQ_RING};
use crate::Result;
use crate::heap::LINE;
use crate::hw::{DmaBuffer, RecordKind};
use crate::nic::connectx::{ReceiveRing, SgeList, SharedReceives, check_srq_sizes};
use crate::nic::{NewSrq, SrqSpec};
use crate::uverbs::DriverData;

/// The user index that means "none".
pub const NO_USER_INDEX: u32 = 0xff_ffff;

/// What the decoder needs of an SRQ.
pub struct Srq {
    ring: ReceiveRing,
    _buffers: [DmaBuffer; 2],
}

impl Srq {
    #[inline(always)]
    pub fn scatter_list(&self, slot: u32) -> SgeList {
        self.ring.list(slot, 1)
    }
}

pub fn create_srq(nic: &'static Mlx5, SrqSpec { command, sizes, memory }: SrqSpec) -> Result<NewSrq<Mlx5>> {
    let (max_wr, most_slots) = (sizes.max_wr, nic.limits.max_srq_recv_wr.min(1 << 16));
    let most_sges = (u32::from(nic.limits.max_rq_desc_sz) / SEGMENT_BYTES as u32).saturating_sub(1);
    let (in_use, stride) = check_srq_sizes(nic.device, &sizes, most_slots.saturating_sub(1), most_sges)?;
    let slots = if 2 * max_wr < most_slots { (2 * max_wr + 1).next_power_of_two() } else { in_use };
    let buffers = [
        memory.pages(slots as usize * stride as usize, SRQ_RING)?,
        memory.record(RecordKind::Posted(LINE), RECORD)?,
    ];
    // SAFETY: the two halves of the SRQ are dropped together, and one of them keeps the buffers.
    let (queue, ledger) = unsafe { SharedReceives::new(&buffers, stride, in_use, slots) }?;
    let ring = queue.ring;

    let indexed = command.xrc.is_some() && nic.limits.cqe_version != 0;
    let uidx = match command.xrc {
        None => 0,
        Some(_) if indexed => nic.xrc_srqs.fetch_add(1, Relaxed) % NO_USER_INDEX,
        Some(_) => NO_USER_INDEX,
    };
    let request = mlx5_ib_create_srq {
        buf_addr: buffers[0].address(),
        db_addr: buffers[1].address(),
        uidx,
        ..Default::default()
    };
    let mut answer = mlx5_ib_create_srq_resp::default();
    let max_sge = stride / SEGMENT_BYTES as u32 - 1;
    let mut created = command.submit(
        ibv_srq_attr { max_wr: slots - 1, max_sge, ..sizes },
        DriverData::new(&request, &mut answer),
    )?;
    created.sizes = ibv_srq_attr { max_wr: in_use - 1, max_sge, ..sizes };
    let key = if indexed { uidx } else { answer.srqn };
    Ok(NewSrq { created, key, slots: ledger, queue, srq: Srq { ring, _buffers: buffers } })
}
