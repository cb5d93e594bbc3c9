//! Reading WQEs back. A completion has only the request's id, so the rings are searched for that.

use ferroce_kernel_abi::rxe::*;
use ferroce_verbs_abi::*;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::Rxe;
use super::fifo::Fifo;
use super::queues::Sends;
use crate::hw::Ring;
use crate::nic::{Recall, Wqe};
use crate::queue::{Opcodes, Origin};

/// A work queue, as a poller sees it. The mapping is the poster's, in the same QP.
#[derive(Clone, Copy)]
pub struct Entries {
    ring: Ring,
    stride: usize,
    count: usize,
}

impl Entries {
    pub fn of(fifo: &Fifo) -> Self {
        let count = fifo.ring.bytes().checked_div(fifo.stride()).unwrap_or(0);
        Self { ring: fifo.ring, stride: fifo.stride(), count }
    }

    fn read<T: FromBytes + IntoBytes>(self, place: usize, offset: usize) -> T {
        let mut layout = T::new_zeroed();
        for (index, word) in layout.as_mut_bytes().as_chunks_mut::<8>().0.iter_mut().enumerate() {
            *word = self.ring.block::<8>(place * self.stride + offset + 8 * index).get(0);
        }
        layout
    }

    fn sges(self, place: usize, header: usize, count: u32) -> impl Iterator<Item = ibv_sge> {
        (header..self.stride).step_by(size_of::<rxe_sge>()).take(count as usize).map(move |offset| {
            let sge: rxe_sge = self.read(place, offset);
            convert!(sge => ibv_sge { addr, length, lkey; })
        })
    }

    fn send(self, place: usize) -> Wqe {
        let raw: SendWqe = self.read(place, 0);
        let mut wqe = Wqe::new(Some(raw.opcode), raw.id);
        wqe.signaled = raw.flags & IBV_SEND_SIGNALED != 0;
        wqe.inline =
            (raw.flags & IBV_SEND_INLINE != 0 || raw.transfer.sges == 0).then_some(raw.transfer.length);
        let (plain, atomic): (RemoteOperands, AtomicOperands) =
            (transmute!(raw.operands), transmute!(raw.operands));
        if Opcodes::ATOMIC.has(raw.opcode) {
            wqe.remote = Some((atomic.address, atomic.rkey));
        } else if Opcodes::WRITE.and(Opcodes::READ).has(raw.opcode) || raw.opcode == IBV_WR_ATOMIC_WRITE {
            wqe.remote = Some((plain.address, plain.rkey));
        }
        wqe.with_sges(self.sges(place, size_of::<SendWqe>(), raw.transfer.sges))
    }

    /// The kernel leaves a request's status in its WQE, and clears the ring at a reset.
    fn failed_send(self, completion: &ibv_wc) -> Option<Wqe> {
        let header = |place| self.read::<SendWqe>(place, 0);
        let is_it = |place| {
            let raw = header(place);
            // Newer kernels report a local error as a flush, and leave the real status here.
            let (status, is_flush) = (raw.kernel_status[0], completion.status == IBV_WC_WR_FLUSH_ERR);
            raw.id == completion.wr_id
                && (status == completion.status || is_flush && status != IBV_WC_SUCCESS)
        };
        // Flushed requests may share an id, and the first of a run is the one to look at.
        let place = (0..self.count).find(|&place| is_it(place) && !is_it(place + self.count - 1))?;
        let before = header(place + self.count - 1);
        let mut wqe = self.send(place);
        wqe.is_first =
            before.as_bytes().iter().all(|&byte| byte == 0) || before.kernel_status[0] != IBV_WC_SUCCESS;
        Some(wqe)
    }

    /// Receives have no status, so those with the id must all be alike.
    fn failed_receive(self, id: u64) -> Option<Wqe> {
        let mut named = (0..self.count).filter_map(|place| {
            let raw: ReceiveWqe = self.read(place, 0);
            let sges = self.sges(place, size_of::<ReceiveWqe>(), raw.transfer.sges);
            (raw.id == id && raw.transfer.sges != 0).then(|| Wqe::new(None, id).with_sges(sges))
        });
        let first = named.next()?;
        let fields = |sge: &ibv_sge| (sge.addr, sge.length, sge.lkey);
        named
            .all(|other| other.sges().iter().map(fields).eq(first.sges().iter().map(fields)))
            .then_some(first)
    }
}

impl Recall for Rxe {
    const FREES_UNSIGNALED: bool = true;

    fn failed_request(_: &Fifo, _: usize, origin: &Origin<Self>, completion: &ibv_wc) -> Option<Wqe> {
        let [sends, receives] = origin.nic;
        sends.failed_send(completion).or_else(|| receives.failed_receive(completion.wr_id))
    }

    fn sent_requests(queue: &Sends, origin: &Origin<Self>, _: u32) -> impl Iterator<Item = Wqe> {
        (1..).map(|back| origin.nic[0].send(queue.fifo.position.wrapping_sub(back) as usize))
    }
}
