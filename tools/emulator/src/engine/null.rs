//! The null NIC, for timing a provider: it checks WQEs and completes them, when asked, and moves nothing.

use super::{Completion, Overlap, Posted};
use crate::fabric::{QpState, Transport};
use crate::{Errno, Kernel, Machine, Result};

/// Stands for the data that a CQE would hold.
const NO_DATA: [u8; 64] = [0; 64];

impl Kernel {
    /// Completes the posted sends of a QP, or with 0 of all QPs of this process, and counts them.
    /// Fails with EINVAL at the first that is malformed or names memory without the right to it.
    pub fn complete_sends(&'static self, qpn: u32) -> Result<u64> {
        self.for_each_qp(qpn, |machine, qpn| {
            machine.notice_send_doorbell(qpn, &Overlap::ASSUMED);
            let mut count = 0;
            while let Some(wqe) = machine.next_send(qpn) {
                let message = machine
                    .check_wqe(qpn, &wqe)
                    .and_then(|request| machine.locate(qpn, (request, &wqe.bytes)));
                let in_cqe = message.as_ref().ok().filter(|message| machine.answers_in_cqe(message));
                let data = &NO_DATA[..in_cqe.map_or(0, |message| message.length as usize)];
                machine.finish_send(qpn, &wqe, message.as_ref().err().copied(), data);
                message.map_err(|_| Errno::INVAL)?;
                count += 1;
            }
            Ok(count)
        })
    }

    /// The same for receives, each of which gets a message of `length` bytes.
    pub fn complete_receives(&'static self, qpn: u32, length: u32) -> Result<u64> {
        self.for_each_qp(qpn, |machine, qpn| {
            let (srq, mut count) = (machine.fabric.qps[qpn].srq, 0);
            if srq != 0 {
                machine.notice_receive_doorbell(Posted::SharedReceive(0), srq, &Overlap::ASSUMED);
            }
            while let (Some(receive), _) = machine.next_receive(qpn, srq)? {
                let failure = machine.buffers(qpn, srq, &receive, length.into()).err();
                let in_cqe = failure.is_none() && machine.arrives_in_cqe(qpn, srq, length.into());
                let data = &NO_DATA[..if in_cqe { length as usize } else { 0 }];
                let completion =
                    Completion { failure, length, data, ..Completion::of_receive(qpn, srq, &receive) };
                machine.complete_receive(srq, &receive, &completion);
                failure.map_or(Ok(()), |_| Err(Errno::INVAL))?;
                count += 1;
            }
            Ok(count)
        })
    }

    fn for_each_qp(
        &'static self,
        qpn: u32,
        mut complete: impl FnMut(&mut Machine, u32) -> Result<u64>,
    ) -> Result<u64> {
        let mut machine = self.lock()?;
        let chosen = if qpn == 0 { machine.fabric.qps.owned_by(machine.me) } else { vec![qpn] };
        let mut count = 0;
        for qpn in chosen {
            let qp = machine.fabric.qps.get(qpn).filter(|_| machine.owns_qp(qpn)).ok_or(Errno::NOENT)?;
            if qp.state == QpState::ReadyToSend && qp.transport != Transport::XrcReceive {
                count += complete(&mut machine, qpn)?;
            }
        }
        Ok(count)
    }
}
