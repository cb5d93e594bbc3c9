//! What `ferroce fabric` shows of each QP.

use super::Machine;
use crate::fabric::{Qp, QpState};

/// Why the request at the head of a send queue is waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stall {
    /// The peer has answered with an RNR NAK.
    NoReceive,
    /// The peer has not answered.
    NoAnswer,
}

/// A QP, as it was at one moment.
pub struct QpReport {
    /// The number by which programs know it.
    pub qpn: u32,
    /// Its record.
    pub qp: Qp,
    /// The id and the name of its process, if our PID namespace has that.
    pub owner: Option<(u32, String)>,
    /// Posted sends that have not completed.
    pub sends: usize,
    /// Posted receives that no message has used, in its own queue or in its SRQ.
    pub receives: usize,
    /// What holds up the first of the sends.
    pub stall: Option<Stall>,
}

impl Machine {
    /// Describes every QP of the processes that are alive.
    pub fn report_qps(&mut self) -> Vec<QpReport> {
        self.release_the_dead();
        self.fabric.qps.select(|_| true).into_iter().map(|number| self.report_qp(number)).collect()
    }

    fn report_qp(&mut self, number: u32) -> QpReport {
        let qp = self.fabric.qps[number];
        let pid = self.fabric.holder_of_qp(number).and_then(|owner| self.pid_of(owner));
        let owner = pid.map(|pid| (pid, crate::read_text(&format!("/proc/{pid}/comm")).trim_end().into()));
        let is_stalled = qp.state == QpState::ReadyToSend && qp.retries.due != 0;
        let was_refused = qp.retries.not_ready > 0 && qp.retries.unanswered == 0;
        let stall = is_stalled.then_some(if was_refused { Stall::NoReceive } else { Stall::NoAnswer });
        let (sends, receives) = self.engine().count_posted(number);
        QpReport { qpn: self.fabric.public_qpn(number), qp, owner, sends, receives, stall }
    }
}
