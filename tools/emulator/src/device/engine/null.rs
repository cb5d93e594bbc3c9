//! The null NIC, for timing a provider: it checks WQEs and completes them, when asked, and moves nothing.

use super::Engine;
use crate::device::{Completion, Doorbells, Host};
use crate::fabric::{QpState, Transport};
use crate::{Errno, Result};

/// Stands for the data that a CQE would hold.
const NO_DATA: [u8; 64] = [0; 64];

impl<H: Host> Engine<'_, H> {
    /// Completes the posted sends of a QP, or with 0 of all QPs of this process, and counts them.
    /// Fails with EINVAL at the first that is malformed or names memory without the right to it.
    pub fn discard_sends(&mut self, qpn: u32, doorbells: &dyn Doorbells) -> Result<u64> {
        self.for_each_qp(qpn, |engine, qpn| {
            engine.read_send_doorbell(qpn, doorbells);
            let mut count = 0;
            while let Some(wqe) = engine.next_send(qpn) {
                let message =
                    engine.check_wqe(qpn, &wqe).and_then(|request| engine.locate(qpn, (request, &wqe.bytes)));
                let in_cqe = message.as_ref().ok().filter(|message| engine.answers_in_cqe(message));
                let data = &NO_DATA[..in_cqe.map_or(0, |message| message.length as usize)];
                engine.finish_send(qpn, &wqe, message.as_ref().err().copied(), data);
                message.map_err(|_| Errno::INVAL)?;
                count += 1;
            }
            Ok(count)
        })
    }

    /// Completes the posted receives of a QP, or with 0 of all QPs of this process, as if each got `length` bytes,
    /// and counts them. Fails with EINVAL at the first that could not take them.
    pub fn discard_receives(&mut self, qpn: u32, length: u32, doorbells: &dyn Doorbells) -> Result<u64> {
        self.for_each_qp(qpn, |engine, qpn| {
            let (srq, mut count) = (engine.fabric.qps[qpn].srq, 0);
            if srq != 0 {
                engine.read_srq_doorbell(srq, doorbells);
            }
            while let (Some(receive), _) = engine.next_receive(qpn, srq)? {
                let failure = engine.buffers(qpn, srq, &receive, length.into()).err();
                let in_cqe = failure.is_none() && engine.arrives_in_cqe(qpn, srq, length.into());
                let data = &NO_DATA[..if in_cqe { length as usize } else { 0 }];
                let completion =
                    Completion { failure, length, data, ..Completion::of_receive(qpn, srq, &receive) };
                engine.complete_receive(srq, &receive, &completion);
                failure.map_or(Ok(()), |_| Err(Errno::INVAL))?;
                count += 1;
            }
            Ok(count)
        })
    }

    fn for_each_qp(
        &mut self,
        qpn: u32,
        mut complete: impl FnMut(&mut Self, u32) -> Result<u64>,
    ) -> Result<u64> {
        let chosen = if qpn == 0 { self.fabric.qps.owned_by(self.me) } else { vec![qpn] };
        let mut count = 0;
        for qpn in chosen {
            let qp = self.fabric.qps.get(qpn).filter(|_| self.owns_qp(qpn)).ok_or(Errno::NOENT)?;
            if qp.state == QpState::ReadyToSend && qp.transport != Transport::XrcReceive {
                count += complete(self, qpn)?;
            }
        }
        Ok(count)
    }
}
