//! The table of data-path cases.

use ferroce_floor::{MIXED, RequestKind, data};
use ferroce_verbs::abi::*;
use serde::{Deserialize, Serialize};
use std::fmt;

/// Operations in one timed batch: few enough that most batches see no interrupt.
pub const BATCH: usize = 256;

/// The calls that are timed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Timed {
    Sends,
    Receives,
    SendCompletions,
    ReceiveCompletions,
    EmptyPolls,
    Arming,
}

/// What a request carries.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Data {
    Pointers(usize),
    Inline(usize),
    /// A header of 8 bytes and 24 more, as UCX sends a short message.
    InlinePair,
}

/// Which threads take part.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Threads {
    One,
    HandedOver,
    PosterAndPoller,
    OwnRegisters,
    SharedRegister,
    SharedQp,
}

impl Threads {
    /// Whether two threads run at once.
    pub fn concurrent(self) -> bool {
        !matches!(self, Self::One | Self::HandedOver)
    }
}

/// What has happened to the queues before the timed calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    Normal,
    /// The queue is full, so every post is refused.
    QueueFull,
    /// Each QP's only request had a wrong lkey.
    BadKey,
    /// The QP was moved to the error state with its receives outstanding.
    Flushed,
    /// Thousands of the SRQ's completions wait on another CQ, and its free slots lie scattered between theirs.
    SrqDisorder,
    /// Another thread has created each QP and given it receives. This thread has never used it.
    FirstPost,
}

/// One row of the data-path table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub timed: Timed,
    /// `ibv_wr_*` or `ibv_start_poll`, in place of `ibv_post_send` or `ibv_poll_cq`.
    pub extended: bool,
    pub transport: ibv_qp_type,
    pub opcode: ibv_wr_opcode,
    pub data: Data,
    /// Requests or completions in each call.
    pub per_call: usize,
    pub signal_every: usize,
    pub srq: bool,
    /// Received messages are short enough to come inside the CQE.
    pub short_messages: bool,
    /// Every standard field of an extended completion is read.
    pub readers: bool,
    pub qps: usize,
    pub threads: Threads,
    pub condition: Condition,
}

const PLAIN: Case = Case {
    timed: Timed::Sends,
    extended: false,
    transport: IBV_QPT_RC,
    opcode: IBV_WR_RDMA_WRITE,
    data: Data::Pointers(1),
    per_call: 1,
    signal_every: 1,
    srq: false,
    short_messages: false,
    readers: false,
    qps: 1,
    threads: Threads::One,
    condition: Condition::Normal,
};

const OPCODES: [(ibv_wr_opcode, &str); 11] = [
    (IBV_WR_RDMA_WRITE, "write"),
    (IBV_WR_RDMA_WRITE_WITH_IMM, "write with immediate"),
    (IBV_WR_SEND, "send"),
    (IBV_WR_SEND_WITH_IMM, "send with immediate"),
    (IBV_WR_SEND_WITH_INV, "send with invalidate"),
    (IBV_WR_RDMA_READ, "read"),
    (IBV_WR_ATOMIC_CMP_AND_SWP, "compare and swap"),
    (IBV_WR_ATOMIC_FETCH_AND_ADD, "fetch and add"),
    (IBV_WR_BIND_MW, "bind"),
    (IBV_WR_LOCAL_INV, "local invalidate"),
    (MIXED, "mixed at random"),
];

/// Every case, for a NIC that inlines up to `max_inline` bytes, with up to `most_qps` on a CQ. A NIC may lack some.
pub fn table(max_inline: usize, most_qps: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    for extended in [false, true] {
        let write = Case { extended, ..PLAIN };
        let send = Case { opcode: IBV_WR_SEND, ..write };
        cases.extend(OPCODES.map(|(opcode, _)| Case { opcode, ..write }));
        cases.extend([IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND].map(|transport| Case { transport, ..send }));
        cases.extend([2, 4, 16].map(|count| Case { data: Data::Pointers(count), ..write }));
        let sizes = [1, 8, 32, 64, 220].into_iter().filter(|&size| size < max_inline).chain([max_inline]);
        cases.extend(sizes.filter(|&size| size > 0).map(|size| Case { data: Data::Inline(size), ..send }));
        cases.push(Case { data: Data::InlinePair, ..send });
        cases.push(Case { opcode: IBV_WR_RDMA_WRITE_WITH_IMM, data: Data::Pointers(0), ..write });
        cases.extend([2, 4, 16, 64].map(|per_call| Case { per_call, ..write }));
        let listed = [
            Case { data: Data::Pointers(2), ..write },
            Case { data: Data::Inline(32), ..send },
            Case { transport: IBV_QPT_UD, ..send },
        ];
        cases.extend(listed.map(|case| Case { per_call: 16, ..case }));
        cases.extend([1, 64].map(|per_call| Case { per_call, signal_every: 64, ..write }));
        cases.push(Case { opcode: MIXED, per_call: 16, ..write });
        cases.extend([256, most_qps].map(|qps| Case { qps, ..write }));
    }
    for srq in [false, true] {
        let receive = Case { timed: Timed::Receives, srq, ..PLAIN };
        cases.extend([1, 16, 64].map(|per_call| Case { per_call, ..receive }));
        cases.extend([0, 2, 4, 16].map(|count| Case { data: Data::Pointers(count), ..receive }));
        cases.push(Case { data: Data::Pointers(2), per_call: 16, ..receive });
    }
    cases.push(Case { timed: Timed::Receives, qps: 256, ..PLAIN });
    for extended in [false, true] {
        let sent = Case { timed: Timed::SendCompletions, extended, per_call: 16, ..PLAIN };
        let received = Case { timed: Timed::ReceiveCompletions, readers: extended, ..sent };
        cases.extend([1, 16, 64].map(|per_call| Case { per_call, ..sent }));
        cases.push(Case { opcode: MIXED, readers: extended, ..sent });
        cases.extend([256, most_qps].map(|qps| Case { qps, ..sent }));
        cases.extend([1, 16].map(|per_call| Case { per_call, ..received }));
        cases.extend([Case { short_messages: true, ..received }, Case { srq: true, ..received }]);
        cases.push(Case { transport: IBV_QPT_UD, opcode: IBV_WR_SEND, ..received });
        cases.push(Case { timed: Timed::EmptyPolls, extended, ..PLAIN });
    }
    cases.push(Case { timed: Timed::Arming, ..PLAIN });
    cases.push(Case { timed: Timed::SendCompletions, threads: Threads::HandedOver, ..PLAIN });
    use Threads::*;
    cases.extend([HandedOver, PosterAndPoller, SharedQp].map(|threads| Case { threads, ..PLAIN }));
    // ConnectX-3 uses BlueFlame for inline data only.
    let pushed = Case { opcode: IBV_WR_SEND, data: Data::Inline(8), ..PLAIN };
    cases.extend([OwnRegisters, SharedRegister].map(|threads| Case { threads, ..pushed }));
    cases.extend(abnormal_cases());
    cases
}

fn abnormal_cases() -> Vec<Case> {
    use Condition::*;
    let receive = Case { timed: Timed::Receives, ..PLAIN };
    let mut cases = Vec::new();
    for extended in [false, true] {
        let poll = Case { extended, per_call: 16, ..PLAIN };
        cases.extend([1, 64].map(|signal_every| Case {
            extended,
            signal_every,
            condition: QueueFull,
            ..PLAIN
        }));
        cases.push(Case { timed: Timed::SendCompletions, qps: BATCH, condition: BadKey, ..poll });
        cases.push(Case { timed: Timed::ReceiveCompletions, condition: Flushed, ..poll });
    }
    cases.extend([false, true].map(|srq| Case { srq, condition: QueueFull, ..receive }));
    let disorder = Case { srq: true, condition: SrqDisorder, ..receive };
    cases.extend([1, 16].map(|per_call| Case { per_call, ..disorder }));
    cases.push(Case { timed: Timed::ReceiveCompletions, per_call: 16, ..disorder });
    cases.extend([PLAIN, receive].map(|post| Case { qps: BATCH, condition: FirstPost, ..post }));
    cases
}

impl Case {
    /// Whether its instructions are counted, which needs a posting case whose calls are all alike.
    pub fn is_profiled(&self) -> bool {
        let is_uniform =
            self.opcode != MIXED && self.signal_every == 1 && self.per_call <= 16 && self.qps == 1;
        let posts = matches!(self.timed, Timed::Sends | Timed::Receives);
        posts && is_uniform && self.threads == Threads::One && self.condition == Condition::Normal
    }

    /// Whether a batch takes milliseconds, to run or to prepare. Fewer of those are taken.
    pub fn is_slow(&self) -> bool {
        matches!(self.condition, Condition::QueueFull | Condition::BadKey | Condition::FirstPost)
    }

    /// Whether it is what most programs do most: see "Everyday cases" in `report/performance-tables.md`.
    pub fn is_everyday(&self) -> bool {
        let is_plain = self.transport == IBV_QPT_RC && self.threads == Threads::One && self.signal_every == 1;
        let has_usual_data = match (self.opcode, self.data) {
            (IBV_WR_RDMA_WRITE | IBV_WR_SEND, data) => matches!(data, Data::Pointers(1) | Data::Inline(32)),
            _ => false,
        };
        let has_usual_sizes = matches!(self.per_call, 1 | 16) && self.qps <= 256;
        is_plain
            && has_usual_data
            && has_usual_sizes
            && self.condition == Condition::Normal
            && !self.srq
            && !self.short_messages
            && self.timed != Timed::Arming
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let poll = if self.extended { "start_poll" } else { "poll_cq" };
        let opcode = OPCODES.iter().find(|(opcode, _)| *opcode == self.opcode).map_or("", |(_, name)| name);
        let (verb, subject) = match self.timed {
            Timed::Sends => (if self.extended { "wr_*" } else { "post_send" }, opcode),
            Timed::Receives => (if self.srq { "post_srq_recv" } else { "post_recv" }, ""),
            Timed::SendCompletions => (poll, opcode),
            Timed::ReceiveCompletions => (poll, if self.srq { "SRQ receive" } else { "receive" }),
            Timed::EmptyPolls => (poll, "empty"),
            Timed::Arming => ("req_notify_cq", ""),
        };
        let count =
            |count: usize, what: &str| if count > 1 { format!("{count} {what}") } else { String::new() };
        let details = [
            subject,
            match self.transport {
                IBV_QPT_UC => "UC",
                IBV_QPT_UD => "UD",
                IBV_QPT_XRC_SEND => "XRC",
                _ => "",
            },
            &match self.data {
                Data::Pointers(0) => "no data".into(),
                Data::InlinePair => "8 + 24 B inline".into(),
                Data::Pointers(pointers) => count(pointers, "SGEs"),
                Data::Inline(bytes) => format!("{bytes} B inline"),
            },
            if self.short_messages { "32 B" } else { "" },
            &count(self.per_call, "a call"),
            &if self.signal_every > 1 {
                format!("1 in {} signaled", self.signal_every)
            } else {
                String::new()
            },
            if self.readers { "fields read" } else { "" },
            &count(self.qps, "QPs"),
            match self.threads {
                Threads::One => "",
                Threads::HandedOver => "set up by another thread",
                Threads::PosterAndPoller => "while another thread polls",
                Threads::OwnRegisters => "2 threads, 2 registers",
                Threads::SharedRegister => "2 threads, 1 register",
                Threads::SharedQp => "2 threads, 1 QP",
            },
            match self.condition {
                Condition::Normal => "",
                Condition::QueueFull => "refused by a full queue",
                Condition::BadKey => "error completion",
                Condition::Flushed => "flushed",
                Condition::SrqDisorder => "in disorder",
                Condition::FirstPost => "a worker's first post",
            },
        ];
        let details: Vec<_> = details.into_iter().filter(|detail| !detail.is_empty()).collect();
        write!(formatter, "{verb}{}{}", if details.is_empty() { "" } else { " " }, details.join(", "))
    }
}

impl Case {
    /// What its requests have in common, unless it is a case for which no floor is written.
    pub fn floor_request_kind(&self) -> Option<RequestKind> {
        let receives = matches!(self.timed, Timed::Receives | Timed::ReceiveCompletions);
        let data = match self.data {
            _ if self.condition != Condition::Normal => return None,
            _ if self.opcode == MIXED => data::ANY,
            Data::Pointers(0) | Data::InlinePair => return None,
            Data::Pointers(2) if receives => return None,
            Data::Pointers(1) => data::ONE,
            Data::Pointers(_) => data::SEVERAL,
            Data::Inline(_) => data::INLINE,
        };
        Some(RequestKind { transport: self.transport, opcode: self.opcode, data })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_distinct_and_lists_fill_a_batch() {
        let cases = super::table(828, 16_384);
        let names: std::collections::HashSet<_> = cases.iter().map(ToString::to_string).collect();
        assert_eq!(names.len(), cases.len());
        assert!(cases.iter().all(|case| super::BATCH.is_multiple_of(case.per_call)));
    }
}
