//! Reading WQEs back.

use ferroce_kernel_abi::mlx4::*;
use ferroce_verbs_abi::*;

use super::Mlx4;
use super::decode::Completions;
use super::encode::Sends;
use crate::hw::Block;
use crate::nic::connectx::{SgeList, recall_transfer};
use crate::nic::{Recall, Wqe};
use crate::queue::Origin;

fn send_at(origin: &Origin<Mlx4>, ordinal: u32) -> Option<Wqe> {
    let (slot, id) = (origin.nic.sends.list(ordinal, 0), origin.send.entries.at(ordinal).id());
    let control: Control = slot.ring.block::<16>(slot.start).get(0);
    let mut wqe = match control.opcode {
        opcode::BIND => Wqe::new(Some(IBV_WR_BIND_MW), id),
        opcode::LOCAL_INVALIDATE => Wqe::new(Some(IBV_WR_LOCAL_INV), id),
        transfer => {
            let header = if origin.facts.kind == IBV_QPT_UD { BLOCK_BYTES / SEGMENT_BYTES } else { 1 };
            let count = ((control.qpn_segments.get() & MOST_SEGMENTS) as usize).checked_sub(header)?;
            recall_transfer(
                transfer,
                id,
                SgeList { start: slot.start + header * SEGMENT_BYTES, bytes: count * SEGMENT_BYTES, ..slot },
            )?
        }
    };
    wqe.signaled = control.srq_flags.get() & control::SIGNALED != 0;
    Some(wqe)
}

impl Recall for Mlx4 {
    fn failed_request(
        _: &Completions,
        fields: Block<32>,
        origin: &Origin<Self>,
        completion: &ibv_wc,
    ) -> Option<Wqe> {
        let cqe: Cqe = fields.get(0);
        let place = cqe.wqe_counter.get().into();
        if cqe.owner_kind & cqe_kind::IS_SEND != 0 {
            let mut wqe = send_at(origin, place)?;
            wqe.is_first = origin.send.retired() == 1;
            return Some(wqe);
        }
        let oldest = origin.receive.retired().wrapping_sub(1) & origin.receive.entries.mask();
        let scatter = match origin.shared {
            Some(srq) => srq.queue.lock().ring.list(place, 1),
            None => origin.nic.receives.list(oldest, 0),
        };
        Some(scatter.recall(None, completion.wr_id))
    }

    fn sent_requests(_: &Sends, origin: &Origin<Self>, published: u32) -> impl Iterator<Item = Wqe> {
        (1..).map_while(move |back| send_at(origin, published.wrapping_sub(back)))
    }
}
