//! Making an SRQ.

use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::ibv_srq_attr;

use super::{Mlx5, RECORD, SRQ_RING};
use crate::Result;
use crate::hw::RecordKind;
use crate::hw::heap::CACHE_LINE;
use crate::nic::connectx::{Srq, check_srq_sizes};
use crate::nic::{NewSrq, SrqSpec};
use crate::uverbs::DriverData;

/// The user index that means "none".
pub const NO_USER_INDEX: u32 = 0xff_ffff;

pub fn create(nic: &'static Mlx5, SrqSpec { command, sizes, memory }: SrqSpec) -> Result<NewSrq<Mlx5>> {
    let (max_wr, most_slots) = (sizes.max_wr, nic.limits.max_srq_recv_wr.min(1 << 16));
    let most_sges = (u32::from(nic.limits.max_rq_desc_sz) / SEGMENT_BYTES as u32).saturating_sub(1);
    let (in_use, stride) = check_srq_sizes(nic.device, &sizes, most_slots.saturating_sub(1), most_sges)?;
    let slots = if 2 * max_wr < most_slots { (2 * max_wr + 1).next_power_of_two() } else { in_use };
    let ring = memory.pages(slots as usize * stride as usize, SRQ_RING)?;
    let dbrec = memory.record(RecordKind::Posted(CACHE_LINE), RECORD)?;
    let encoder = Srq::new(&ring, &dbrec, stride, in_use, slots)?;
    let (wrids, wqes) = encoder.shared();

    let indexed = command.xrc.is_some() && nic.limits.cqe_version != 0;
    let uidx = match command.xrc {
        None => 0,
        Some(_) if indexed => nic.xrc_srqs.fetch_add(1, Relaxed) % NO_USER_INDEX,
        Some(_) => NO_USER_INDEX,
    };
    let request =
        mlx5_ib_create_srq { buf_addr: ring.address(), db_addr: dbrec.address(), uidx, ..Default::default() };
    let mut answer = mlx5_ib_create_srq_resp::default();
    let max_sge = stride / SEGMENT_BYTES as u32 - 1;
    let mut created = command.submit(
        ibv_srq_attr { max_wr: slots - 1, max_sge, ..sizes },
        DriverData::new(&request, &mut answer),
    )?;
    created.sizes = ibv_srq_attr { max_wr: in_use - 1, max_sge, ..sizes };
    let key = if indexed { uidx } else { answer.srqn };
    Ok(NewSrq { created, key, wrids, wqes, encoder })
}
