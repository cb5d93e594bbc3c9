//! From a CQE to an `ibv_wc`, for every NIC and both polling APIs: find the request, fill in the completion, and give
//! the request's slot back to the poster.

use ferroce_verbs_abi::*;

use super::cq::{CqeOf, Poller};
use super::{Cq, Qp, Srq, failure, scatter};
use crate::nic::{CompletionQueue, Cqe, Direction, Nic, Polled};
use crate::queue::WridEntry;

/// A request that is in flight, and that a CQE names. `tail` is its queue's consumer index once it is retired.
pub(super) enum Posted<N: Nic> {
    Send {
        qp: &'static Qp<N>,
        wqe_index: u32,
        entry: &'static N::SendWrid,
        tail: u32,
    },
    Receive {
        qp: &'static Qp<N>,
        wr_id: u64,
        tail: u32,
    },
    /// The QP of an XRC receive is not one of this CQ's.
    Shared {
        srq: &'static Srq<N>,
        qp: Option<&'static Qp<N>>,
        wr_id: u64,
        slot: u32,
    },
}

impl<N: Nic> Posted<N> {
    /// The request of the send queue that `cqe` names.
    #[inline(always)]
    fn send(qp: &'static Qp<N>, cqe: CqeOf<'_, N>) -> Option<Self> {
        let wqe_index = cqe.wqe_index(Direction::Send);
        let (entry, tail) = N::SendWrid::find(&qp.sq_tail, &qp.sq.head, wqe_index)?;
        Some(Self::Send { qp, wqe_index, entry, tail })
    }

    /// The oldest request of the receive queue. A QP that has an SRQ has none.
    #[inline(always)]
    fn receive(qp: &'static Qp<N>, cqe: CqeOf<'_, N>) -> Option<Self> {
        let (wrid, tail) = qp.rq_tail.oldest(&qp.rq.head, cqe.rq_index())?;
        Some(Self::Receive { qp, wr_id: wrid.wr_id(), tail })
    }

    /// The request in the slot of `srq` that `cqe` names.
    #[inline(always)]
    fn shared(srq: &'static Srq<N>, qp: Option<&'static Qp<N>>, cqe: CqeOf<'_, N>) -> Option<Self> {
        let slot = cqe.wqe_index(Direction::Receive);
        Some(Self::Shared { srq, qp, wr_id: srq.wrids.find(slot)?, slot })
    }

    #[inline(always)]
    pub fn qp(&self) -> Option<&'static Qp<N>> {
        match *self {
            Self::Send { qp, .. } | Self::Receive { qp, .. } => Some(qp),
            Self::Shared { qp, .. } => qp,
        }
    }

    #[inline(always)]
    fn wr_id(&self) -> u64 {
        match *self {
            Self::Send { entry, .. } => entry.wr_id(),
            Self::Receive { wr_id, .. } | Self::Shared { wr_id, .. } => wr_id,
        }
    }

    /// Fills in the completion of a success.
    #[inline(always)]
    fn fill(&self, cqe: CqeOf<'_, N>, wc: &mut ibv_wc) {
        match *self {
            Self::Send { entry, .. } => cqe.fill_sent(entry, wc),
            _ => cqe.fill_received(self.wr_id(), self.qp().map(|qp| &qp.nic), wc),
        }
    }

    /// Lets the poster reuse its slot, and those of any unsignaled sends before it.
    #[inline(always)]
    fn retire(self) {
        match self {
            Self::Send { qp, tail, .. } => qp.sq_tail.set(tail),
            Self::Receive { qp, tail, .. } => qp.rq_tail.set(tail),
            Self::Shared { srq, slot, .. } => srq.wrids.free(slot),
        }
    }
}

/// What became of a CQE.
#[derive(PartialEq)]
pub(super) enum Decoded {
    /// The program gets a completion.
    Completion,
    /// The driver has dealt with it.
    Internal,
    /// It names nothing that is in flight, or cannot be true.
    Unknown,
}

impl<N: Nic> Poller<N> {
    /// Decodes the CQE at the consumer index, whatever it is.
    #[inline(always)]
    pub(super) fn decode<'a>(&'a self, cq: &Cq<N>, polled: Polled<CqeOf<'a, N>>, wc: &mut ibv_wc) -> Decoded {
        let cqe = match polled {
            Polled::Cqe(cqe) => cqe,
            Polled::Completion(finished) => {
                *wc = finished;
                if wc.status != IBV_WC_SUCCESS {
                    failure::of_completion(cq, self.index, self.qps.get(wc.qp_num), wc);
                }
                return Decoded::Completion;
            }
        };
        match (cqe.direction(), self.qps.get(cqe.qpn())) {
            (Some(Direction::Send), Some(qp)) => self.complete(cq, cqe, Posted::send(qp, cqe), wc),
            (Some(Direction::Receive), Some(qp @ Qp { srq: None, .. })) => {
                self.complete(cq, cqe, Posted::receive(qp, cqe), wc)
            }
            (Some(Direction::Receive), qp) => {
                let srq = if let Some(qp) = qp { qp.srq } else { self.xrc_srqs.get(cqe.xrc_srq()) };
                let Some(srq) = srq else { return Decoded::Unknown };
                self.complete(cq, cqe, Posted::shared(srq, qp, cqe), wc)
            }
            _ => Decoded::Unknown,
        }
    }

    #[inline(always)]
    fn complete<'a>(
        &'a self,
        cq: &Cq<N>,
        cqe: CqeOf<'a, N>,
        request: Option<Posted<N>>,
        wc: &mut ibv_wc,
    ) -> Decoded {
        let Some(request) = request else { return Decoded::Unknown };
        if let Some(error) = cqe.error() {
            if let (true, Posted::Shared { srq, wr_id, slot, .. }) = (error.is_page_fault, &request) {
                srq.post_again(*slot, *wr_id);
                return Decoded::Internal;
            }
            let (wr_id, qp_num) = (request.wr_id(), cqe.qpn());
            *wc = ibv_wc {
                wr_id,
                status: error.status,
                vendor_err: error.vendor_err,
                qp_num,
                ..Default::default()
            };
            failure::of_request(cq, self.index, &request, wc, false);
        } else {
            request.fill(cqe, wc);
            if let Some(data) = self.queue.data(self.index, cqe, request.qp().map(|qp| &qp.nic)) {
                let Some(status) = scatter::to_request(&cq.context.device.lkeys, data, wc.byte_len, &request)
                else {
                    return Decoded::Unknown;
                };
                if status != IBV_WC_SUCCESS {
                    wc.status = status;
                    failure::of_request(cq, self.index, &request, wc, status == IBV_WC_LOC_PROT_ERR);
                }
            }
        }
        request.retire();
        Decoded::Completion
    }

    /// [`Self::decode`] for a plain CQE: a success without data, of a QP's own queues. For any other it returns None.
    #[inline(always)]
    pub(super) fn decode_plain(&self, cqe: CqeOf<'_, N>, wc: &mut ibv_wc) -> Option<()> {
        if cqe.is_plain(Direction::Send) {
            let request = Posted::send(self.qps.get_at_home(cqe.qpn())?, cqe)?;
            request.fill(cqe, wc);
            request.retire();
        } else {
            cqe.is_plain(Direction::Receive).then_some(())?;
            let request = Posted::receive(self.qps.get_at_home(cqe.qpn())?, cqe)?;
            request.fill(cqe, wc);
            request.retire();
        }
        Some(())
    }
}
