//! So many requests that the 16-bit counters of WQEs, doorbells and records wrap.

use super::Player;
use crate::transcript::{cover, note};
use anyhow::{Result, ensure};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// Not a divisor of 2^16, so that the counters wrap inside a list.
const LIST: u32 = 500;

impl Player {
    /// Sends to a QP with its own receive queue, and then to one with an SRQ.
    pub fn wrap_counters(&self) -> Result<()> {
        for has_srq in [false, true] {
            self.device.section(&format!("counters wrap, SRQ: {has_srq}"))?;
            let context = Context::open_first()?;
            let (pd, cq) = (context.alloc_pd()?, context.create_cq(2 * LIST as i32, None)?);
            let mr = pd.register(&self.memory, ALL_ACCESS)?;
            let mut spec = QpSpec {
                srq: has_srq.then(|| pd.create_srq(LIST, 1)).transpose()?,
                ..QpSpec::new(IBV_QPT_RC, &cq)
            };
            spec.cap.max_send_wr = LIST;
            (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = if has_srq { (0, 0) } else { (LIST, 1) };
            let (sender, receiver) = pd.connected_pair(&spec, &context.local_path(1)?)?;
            self.device.follow([&sender, &receiver].into_iter(), None)?;

            let (source, sink) = ([mr.sge(0, 8)], [mr.sge(64, 8)]);
            for first in (0..=u64::from(u16::MAX) + u64::from(LIST)).step_by(LIST as usize) {
                let ids = first..first + u64::from(LIST);
                let mut receives = Vec::from_iter(ids.clone().map(|id| RecvWr::new(id, &sink)));
                match &spec.srq {
                    Some(srq) => srq.post_recv(link(&mut receives))?,
                    None => receiver.post_recv(link(&mut receives))?,
                }
                let flags = |id| if id + 1 == ids.end { IBV_SEND_SIGNALED } else { 0 };
                let mut sends =
                    Vec::from_iter(ids.clone().map(|id| SendWr::new(id, Op::Send, &source).flags(flags(id))));
                sender.post_send(link(&mut sends))?;
                let completions = self.device.polling(|| cq.wait(LIST as usize + 1))?;
                ensure!(
                    completions.iter().all(|wc| wc.status == IBV_WC_SUCCESS),
                    "a request after {first} failed"
                );
                note!("completed: {:?}", Vec::from_iter(completions.iter().map(|wc| wc.wr_id)));
            }
            self.device.forget_queues();
            cover("wraps of 16-bit counters");
        }
        Ok(())
    }
}
