//! Reading WQEs back.

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use super::decode::Completions;
use super::encode::{Sends, key_change_opcode};
use crate::hw::Block;
use crate::nic::connectx::{SgeList, recall_transfer};
use crate::nic::{Recall, Wqe};
use crate::queue::{Origin, Transport};

/// The control segment at `block`, if a WQE starts there, and how many segments that has.
fn control_at(origin: &Origin<Mlx5>, block: u16) -> Option<(Control, usize)> {
    let control: Control = origin.nic.sends.block::<16>(usize::from(block) * BLOCK_BYTES).get(0);
    let (qp, segments) = (control.qpn_segments.get() >> 8, control.qpn_segments.get() & MOST_SEGMENTS);
    (control.index.get() == block && qp == origin.number).then_some((control, segments as usize))
}

fn send_at(origin: &Origin<Mlx5>, block: u16) -> Option<Wqe> {
    let ((control, segments), entry) = (control_at(origin, block)?, origin.send.entries.at(block.into()));
    let mut wqe = if control.opcode == opcode::UMR {
        let binds = key_change_opcode(&origin.send.entries, block.into()).id() == IBV_WC_BIND_MW.into();
        Wqe::new(Some(if binds { IBV_WR_BIND_MW } else { IBV_WR_LOCAL_INV }), entry.id())
    } else {
        let header = match origin.nic.transport {
            Transport::Connected => 1,
            Transport::Xrc => 2,
            Transport::Datagram => BLOCK_BYTES / SEGMENT_BYTES,
        };
        let start = usize::from(block) * BLOCK_BYTES + header * SEGMENT_BYTES;
        let rest =
            SgeList { ring: origin.nic.sends, start, bytes: segments.checked_sub(header)? * SEGMENT_BYTES };
        recall_transfer(control.opcode, entry.id(), rest)?
    };
    wqe.signaled = control.flags & control::SIGNALED != 0;
    Some(wqe)
}

impl Recall for Mlx5 {
    fn failed_request(
        _: &Completions,
        fields: Block<64>,
        origin: &Origin<Self>,
        completion: &ibv_wc,
    ) -> Option<Wqe> {
        let cqe: Cqe = fields.get(0);
        let place = cqe.wqe_counter.get();
        if matches!(cqe.kind_owner >> 4, cqe_kind::SENT | cqe_kind::SEND_ERROR) {
            let mut wqe = send_at(origin, place)?;
            wqe.is_first = origin.send.retired() == 1;
            return Some(wqe);
        }
        let scatter = match origin.shared {
            Some(srq) => srq.nic.scatter_list(place.into()),
            None => origin.nic.scatter_list(place.into()),
        };
        Some(scatter.recall(None, completion.wr_id))
    }

    fn sent_requests(_: &Sends, origin: &Origin<Self>, _: u32) -> impl Iterator<Item = Wqe> {
        let blocks = |segments: usize| (segments * SEGMENT_BYTES).div_ceil(BLOCK_BYTES) as u16;
        let mut end = u32::from_be(origin.nic.record.load(RECORD_SEND)) as u16;
        std::iter::from_fn(move || {
            let ends_there = |&back: &u16| {
                control_at(origin, end.wrapping_sub(back)).is_some_and(|it| blocks(it.1) == back)
            };
            end = end.wrapping_sub((1..=blocks(MOST_SEGMENTS as usize)).find(ends_there)?);
            send_at(origin, end)
        })
    }
}
