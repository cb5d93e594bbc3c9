//! Reading WQEs back. A completion has only the request's `wr_id`, so the rings are searched for that.

use std::mem::offset_of;

use ferroce_kernel_abi::rxe::*;
use ferroce_verbs_abi::*;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::fifo::Fifo;
use crate::nic::{Direction, Found, ReceiveWqes, WqeReader};
use crate::queue::{Opcodes, Wrid, WridTable};
use crate::report::WqeFacts;

/// The queues of a QP.
pub struct Qp {
    pub sq: Fifo,
    pub rq: Fifo,
}

impl Fifo {
    /// What starts at byte `at` of an entry. It is whole words.
    #[inline(always)]
    fn read<T: FromBytes + IntoBytes>(&self, index: u32, at: usize) -> T {
        let mut layout = T::new_zeroed();
        for (place, word) in layout.as_mut_bytes().as_chunks_mut::<4>().0.iter_mut().enumerate() {
            *word = self.ring.entry::<4>(self.offset(index, at + 4 * place)).get(0);
        }
        layout
    }

    fn read_sges(&self, index: u32, header: usize, count: u32) -> impl Iterator<Item = ibv_sge> {
        (header..self.stride() as usize).step_by(size_of::<rxe_sge>()).take(count as usize).map(move |at| {
            let sge: rxe_sge = self.read(index, at);
            convert!(sge => ibv_sge { addr, length, lkey; })
        })
    }
}

impl ReceiveWqes for Fifo {
    fn sges(&self, index: u32) -> impl Iterator<Item = ibv_sge> {
        self.read_sges(index, size_of::<ReceiveWqe>(), self.read::<ReceiveWqe>(index, 0).transfer.sges)
    }
}

impl Qp {
    /// The kernel leaves a request's status in its WQE, and clears the ring at a reset.
    fn search_sends(&self, wc: &ibv_wc) -> Option<Found> {
        let status = |index| self.sq.read::<u32>(index, offset_of!(SendWqe, kernel_status));
        let is_it = |index| {
            // Newer kernels report a local error as a flush, and leave the real status here.
            self.sq.read::<u64>(index, offset_of!(SendWqe, id)) == wc.wr_id
                && (status(index) == wc.status
                    || wc.status == IBV_WC_WR_FLUSH_ERR && status(index) != IBV_WC_SUCCESS)
        };
        // Flushed requests may share an id, and the first of a run is the one to look at.
        let index = (0..=self.sq.capacity()).find(|&index| is_it(index) && !is_it(index.wrapping_sub(1)))?;
        let before: SendWqe = self.sq.read(index.wrapping_sub(1), 0);
        let is_first =
            before.as_bytes().iter().all(|&byte| byte == 0) || before.kernel_status[0] != IBV_WC_SUCCESS;
        Some(Found { direction: Direction::Send, index, is_first })
    }

    /// Receives have no status, so those with the id must all be alike.
    fn search_receives(&self, wr_id: u64) -> Option<Found> {
        let sges = |index| self.rq.sges(index).map(|sge| (sge.addr, sge.length, sge.lkey));
        let mut named = (0..=self.rq.capacity()).filter(|&index| {
            self.rq.read::<u64>(index, offset_of!(ReceiveWqe, id)) == wr_id && sges(index).next().is_some()
        });
        let index = named.next()?;
        let found = Found { direction: Direction::Receive, index, is_first: false };
        named.all(|other| sges(other).eq(sges(index))).then_some(found)
    }
}

impl WqeReader<Wrid> for Qp {
    type Receives = Fifo;

    fn receives(&self) -> &Fifo {
        &self.rq
    }

    fn send(&self, _: &WridTable, index: u32) -> Option<(WqeFacts, impl Iterator<Item = ibv_sge>)> {
        let wqe: SendWqe = self.sq.read(index, 0);
        let (plain, atomic): (RemoteOperands, AtomicOperands) =
            (transmute!(wqe.operands), transmute!(wqe.operands));
        let is_plain = Opcodes::WRITE.and(Opcodes::READ).has(wqe.opcode) || wqe.opcode == IBV_WR_ATOMIC_WRITE;
        let facts = WqeFacts {
            opcode: Some(wqe.opcode),
            wr_id: wqe.id,
            is_signaled: wqe.flags & IBV_SEND_SIGNALED != 0,
            remote: match Opcodes::ATOMIC.has(wqe.opcode) {
                true => Some((atomic.address, atomic.rkey)),
                false => is_plain.then_some((plain.address, plain.rkey)),
            },
            inline: (wqe.flags & IBV_SEND_INLINE != 0 || wqe.transfer.sges == 0)
                .then_some(wqe.transfer.length),
        };
        Some((facts, self.sq.read_sges(index, size_of::<SendWqe>(), wqe.transfer.sges)))
    }

    fn sent_before(&self, _: u32) -> impl Iterator<Item = u32> {
        (1..).map(|back| self.sq.published().wrapping_sub(back))
    }

    fn search(&self, wc: &ibv_wc) -> Option<Found> {
        self.search_sends(wc).or_else(|| self.search_receives(wc.wr_id))
    }
}
