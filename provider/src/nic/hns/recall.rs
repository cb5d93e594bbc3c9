//! Reading WQEs back.

use ferroce_kernel_abi::hns::*;
use ferroce_verbs_abi::*;

use super::Hns;
use super::decode::Completions;
use super::encode::{Sends, verbs_opcode};
use crate::hw::Block;
use crate::nic::{Recall, Wqe};
use crate::queue::{Opcodes, Origin};

fn piece(sge: Sge) -> ibv_sge {
    ibv_sge { addr: sge.address, length: sge.length, lkey: sge.lkey }
}

/// The send request that has `ordinal` others before it.
fn send_at(origin: &Origin<Hns>, ordinal: u32) -> Option<Wqe> {
    let (rings, is_datagram) = (&origin.nic, origin.nic.is_datagram);
    let block = rings.sends.block::<64>(ordinal as usize * WQE_BYTES as usize);
    // A datagram has the fields that are read of it in the same places.
    let header: ConnectedWqe = block.get(0);
    let opcode = verbs_opcode(header.control & opcode::MASK)?;
    let mut wqe = Wqe::new(Some(opcode), origin.send.entries.at(ordinal).id());
    wqe.signaled = header.control & control::SIGNALED != 0 || origin.send.reach == 0;
    let is_send = Opcodes::SEND.and(Opcodes::SEND_INVALIDATE).has(opcode);
    wqe.remote = (!is_send).then_some((header.remote_address, header.rkey));
    if header.control & control::INLINE != 0 {
        wqe.inline = Some(header.length & 0xffff);
        return Some(wqe);
    }
    let in_wqe = [block.get(32), block.get(48)].into_iter().filter(|_| !is_datagram);
    let extended = (header.first_extended as usize..)
        .map(|index| rings.extended.block::<16>(index * SGE_BYTES as usize).get::<Sge>(0));
    Some(wqe.with_sges(in_wqe.chain(extended).take((header.sges_srq >> 24) as usize).map(piece)))
}

impl Recall for Hns {
    fn failed_request(
        _: &Completions,
        fields: Block<32>,
        origin: &Origin<Self>,
        completion: &ibv_wc,
    ) -> Option<Wqe> {
        let cqe: Cqe = fields.get(0);
        if cqe.kind & cqe_kind::IS_RECEIVE == 0 {
            let retired = origin.send.retired();
            let mut wqe = send_at(origin, retired.wrapping_sub(1))?;
            wqe.is_first = retired == 1;
            return Some(wqe);
        }
        let (lists, place) = match origin.shared {
            Some(srq) => (srq.nic.wqes, cqe.wqe_index.into()),
            None => (origin.nic.scatter, origin.receive.retired().wrapping_sub(1)),
        };
        Some(Wqe::new(None, completion.wr_id).with_sges(lists.sges(place).map(piece)))
    }

    fn sent_requests(_: &Sends, origin: &Origin<Self>, published: u32) -> impl Iterator<Item = Wqe> {
        (1..).map_while(move |back| send_at(origin, published.wrapping_sub(back)))
    }
}
