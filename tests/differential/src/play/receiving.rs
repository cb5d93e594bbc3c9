//! Receives that the random sequences seldom or never make.

use super::MEMORY_BYTES;
use super::episode::Episode;
use super::probe::*;
use crate::transcript::note;
use anyhow::Result;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// A message too long for a CQE, which hip09 may write over the SGEs of its receive WQE.
fn message_in_receive_wqe(e: &mut Episode, _: bool) -> Result<()> {
    e.drain();
    let mut spec = QpSpec::new(IBV_QPT_RC, &e.spec.send_cq);
    spec.cap.max_recv_sge = 7;
    let (sender, receiver) = e.pd.connected_pair(&spec, &e.path)?;
    receiver.post_recv(&mut RecvWr::new(1, &[e.mr.sge(300, 30), e.mr.sge(400, 100)]))?;
    e.send_on(&sender, Op::Send)?;
    e.drain();
    Ok(())
}

/// Two QPs share an SRQ, and the CQ of one is polled late. That frees the SRQ's slots out of order.
fn srq_out_of_order(e: &mut Episode, _: bool) -> Result<()> {
    /// With the 13 that may wait in the late CQ, these leave the SRQ a few free slots to choose from.
    const AHEAD: u64 = 15;
    e.drain();
    let mr = e.mr.clone();
    let (srq, lagging) = (e.pd.create_srq(31, 1)?, e.context.create_cq(16, None)?);
    let pair_on = |recv_cq: &Cq| {
        let mut spec = QpSpec {
            srq: Some(srq.clone()),
            recv_cq: recv_cq.clone(),
            ..QpSpec::new(IBV_QPT_RC, &e.spec.send_cq)
        };
        (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = (0, 0);
        e.pd.connected_pair(&spec, &e.path)
    };
    let pairs = [pair_on(&e.spec.send_cq)?, pair_on(&lagging)?];
    let post = |id| srq.post_recv(&mut RecvWr::new(id, &[mr.sge(MEMORY_BYTES - 200, 200)]));
    (0..AHEAD).try_for_each(post)?;
    for id in AHEAD..AHEAD + 80 {
        post(id)?;
        let is_lagging = e.random.u8(..4) == 0;
        e.send_on(&pairs[usize::from(is_lagging)].0, Op::Send)?;
        e.drain();
        if id % 13 == 12 {
            let mut completions = [ibv_wc::default(); 16];
            let count = lagging.poll(&mut completions)?;
            note!("late: {:?}", Vec::from_iter(completions[..count].iter().map(|wc| (wc.wr_id, wc.status))));
        }
    }
    Ok(())
}

probes! {
    "message-in-receive-wqe", RC, ONE, message_in_receive_wqe;
    "srq-out-of-order", RC, ONE, srq_out_of_order;
}
