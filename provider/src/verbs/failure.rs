//! Noting the facts of an error completion, while its WQE is still in the ring.

use std::iter::empty;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_verbs_abi::*;

use super::decode::Posted;
use super::{Cq, Qp};
use crate::device::Device;
use crate::explain;
use crate::nic::{Direction, Found, Nic, ReceiveWqes, WqeReader};
use crate::report::{FailedCompletion, FailedQp, WqeFacts};

/// Whether there is anything to say. Flushes follow a failure that the program knows of.
#[inline(always)]
fn is_news<N: Nic>(qp: Option<&Qp<N>>, wc: &ibv_wc) -> bool {
    wc.status != IBV_WC_WR_FLUSH_ERR || qp.is_some_and(|qp| !qp.is_explained.load(Relaxed))
}

/// Tells when a CQ is in an error storm, as when a peer of thousands of connections has died. Only its poller writes this.
#[derive(Default)]
pub(super) struct Storm {
    /// The consumer index of the last failure.
    last: AtomicU32,
    /// How many have come in close succession, and a bit for each of their statuses.
    count: AtomicU32,
    statuses: AtomicU32,
}

impl Storm {
    /// Failures that are no further apart in the CQ belong together. Flushes lie between them.
    const NEAR: u32 = 4096;
    const FAILURES: u32 = 32;

    /// Counts a failure, and returns whether it is only one more of a storm.
    #[inline(always)]
    fn includes(&self, index: u32, status: ibv_wc_status) -> bool {
        let is_near = index.wrapping_sub(self.last.load(Relaxed)) <= Self::NEAR;
        let (count, statuses) =
            if is_near { (self.count.load(Relaxed), self.statuses.load(Relaxed)) } else { (0, 0) };
        let bit = 1u32.wrapping_shl(status);
        self.last.store(index, Relaxed);
        self.count.store(count.saturating_add(1), Relaxed);
        self.statuses.store(statuses | bit, Relaxed);
        count >= Self::FAILURES && statuses & bit != 0
    }
}

/// Follows the failure of the request that the CQE at `index` has named. It `is_undeliverable` if only the copy out of the
/// CQE failed.
#[inline(always)]
pub(super) fn of_request<N: Nic>(
    cq: &Cq<N>,
    index: u32,
    request: &Posted<N>,
    wc: &ibv_wc,
    is_undeliverable: bool,
) {
    let (device, qp) = (cq.context.device, request.qp());
    if !is_news(qp, wc) {
        return;
    }
    match *request {
        // Each WQE would be a cache miss, which the stock providers do not have.
        _ if cq.storm.includes(index, wc.status) && !is_undeliverable => note_briefly(device, qp, wc),
        Posted::Send { qp, wqe_index, tail, .. } => {
            note_send(device, qp, wqe_index, tail == 1, wc, is_undeliverable)
        }
        Posted::Receive { qp, tail, .. } => note_receive(
            device,
            (Some(qp), qp.pd),
            qp.nic.receives(),
            tail.wrapping_sub(1),
            wc,
            is_undeliverable,
        ),
        Posted::Shared { srq, slot, .. } => {
            note_receive(device, (qp, Some(srq.pd)), &srq.wqes, slot, wc, is_undeliverable)
        }
    }
    if let Some(qp) = qp {
        qp.flush_after(wc.status);
    }
}

/// Notes only what the completion itself says.
#[inline(never)]
fn note_briefly<N: Nic>(device: &Device, qp: Option<&Qp<N>>, wc: &ibv_wc) {
    if let Some(qp) = qp {
        qp.is_explained.store(true, Relaxed);
    }
    explain::completion::repeated(device, facts::<N>(None, None, wc));
}

/// Follows an error completion that names no WQE.
#[inline(never)]
pub(super) fn of_completion<N: Nic>(cq: &Cq<N>, index: u32, qp: Option<&Qp<N>>, wc: &ibv_wc) {
    let device = cq.context.device;
    if !is_news(qp, wc) {
        return;
    }
    if cq.storm.includes(index, wc.status) {
        return note_briefly(device, qp, wc);
    }
    match qp.and_then(|qp| Some((qp, qp.nic.search(wc)?))) {
        Some((qp, Found { direction: Direction::Send, index, is_first })) => {
            note_send(device, qp, index, is_first, wc, false)
        }
        Some((qp, found)) => {
            note_receive(device, (Some(qp), qp.pd), qp.nic.receives(), found.index, wc, false)
        }
        None => explain::completion::failed(device, facts(qp, qp.and_then(|qp| qp.pd), wc), empty()),
    }
}

#[inline(never)]
fn note_send<N: Nic>(
    device: &Device,
    qp: &Qp<N>,
    index: u32,
    is_first: bool,
    wc: &ibv_wc,
    is_undeliverable: bool,
) {
    let failed = FailedCompletion { is_first, is_undeliverable, ..facts(Some(qp), qp.pd, wc) };
    match qp.nic.send(&qp.sq_tail.wrids, index).filter(|(wqe, _)| wqe.wr_id == wc.wr_id) {
        Some((wqe, sges)) => {
            explain::completion::failed(device, FailedCompletion { wqe: Some(wqe), ..failed }, sges)
        }
        None => explain::completion::failed(device, failed, empty()),
    }
}

/// `pd` is the protection domain that the receive's lkeys were checked against.
#[inline(never)]
fn note_receive<N: Nic>(
    device: &Device,
    (qp, pd): (Option<&Qp<N>>, Option<u32>),
    wqes: &N::ReceiveWqes,
    index: u32,
    wc: &ibv_wc,
    is_undeliverable: bool,
) {
    let wqe = Some(WqeFacts { wr_id: wc.wr_id, ..Default::default() });
    explain::completion::failed(
        device,
        FailedCompletion { wqe, is_undeliverable, ..facts(qp, pd, wc) },
        wqes.sges(index),
    );
}

/// What is known without the WQE. From here on the QP's flushes are no news.
#[inline(always)]
fn facts<N: Nic>(qp: Option<&Qp<N>>, pd: Option<u32>, wc: &ibv_wc) -> FailedCompletion {
    let qp = qp.map(|qp| {
        qp.is_explained.store(true, Relaxed);
        let (hop_limit, sgid_index) = (qp.hop_limit.load(Relaxed), qp.sgid_index.load(Relaxed));
        FailedQp { identity: qp.base.identity, pd, hop_limit, sgid_index }
    });
    let ibv_wc { qp_num: qpn, wr_id, status, vendor_err, .. } = *wc;
    FailedCompletion {
        qpn,
        wr_id,
        status,
        vendor_err,
        qp,
        wqe: None,
        is_first: false,
        is_undeliverable: false,
    }
}
