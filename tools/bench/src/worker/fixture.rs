//! The verbs objects of a case.

use super::{Lacks, Worker};
use crate::case::{BATCH, Case, Condition, Data, Threads, Timed};
use crate::protocol::Role;
use anyhow::{Result, bail};
use ferroce_floor::MIXED;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::io;

/// The size of each piece of a message.
pub const PIECE_BYTES: usize = 256;
/// The most that a request of a mixed case inlines: all NICs take this much.
pub const MIXED_INLINE: usize = 32;
/// The most pieces in a request of a mixed case.
pub const MIXED_POINTERS: usize = 4;
/// How many QPs are made in search of two that do or do not share a doorbell register.
const REGISTER_SEARCH: usize = 40;
/// The depth of a queue that is filled. What a refusal costs must not grow with it.
const FULL_QUEUE_DEPTH: u32 = 1024;
/// The depth of an SRQ in disorder.
pub const DISORDERED_SRQ_DEPTH: u32 = 8191;
/// How many receives a set-up thread gives each QP, before a worker's first post.
pub const SET_UP_RECEIVES: u32 = 16;

/// Some QPs, with the queues that they share.
#[derive(Clone)]
pub struct Queues {
    pub qps: Vec<Qp>,
    pub cq: Cq,
    pub cq_ex: Option<CqEx>,
    pub srq: Option<Srq>,
    /// On a real NIC, the other end of the only QP, with its CQ.
    pub peer: Option<(Qp, Cq)>,
}

/// Everything that a case needs, on a context of its own, so that no case inherits another's state.
pub struct Fixture {
    pub case: Case,
    pub context: Context,
    pub pd: Pd,
    pub path: Path,
    /// One set, or one for each thread.
    pub queues: Vec<Queues>,
    pub mr: Mr,
    pub ah: Option<Ah>,
    pub binding: Option<Binding>,
    /// Whether requests go through `ibv_wr_*`. Where stock lacks that, `ibv_post_send` stands in.
    pub builder: bool,
    _others: Vec<Queues>,
}

/// Turns a provider's refusal to create `what` into [`Lacks`], which leaves the case out.
fn needed<T>(what: &str, outcome: io::Result<T>) -> Result<T> {
    outcome.map_err(|error| match error.raw_os_error() {
        Some(libc::EOPNOTSUPP | libc::EINVAL | libc::ENOSYS) => Lacks(format!("{what}: {error}")).into(),
        _ => anyhow::Error::new(error).context(format!("cannot make {what}")),
    })
}

/// How many SGEs, and how many inline bytes, a request of a case may have.
pub fn most_data(case: &Case) -> (u32, u32) {
    match case.data {
        _ if case.opcode == MIXED => (MIXED_POINTERS as u32, MIXED_INLINE as u32),
        Data::Pointers(count) => (count.max(1) as u32, 0),
        Data::InlinePair => (2, 32),
        Data::Inline(bytes) => (1, bytes as u32),
    }
}

struct QueueFactory<'a> {
    worker: &'a Worker,
    case: &'a Case,
    context: Context,
    pd: Pd,
    /// A domain without locks, where that is stock's best.
    lockless: Option<Pd>,
    path: Path,
    builder: bool,
}

impl Fixture {
    pub(super) fn new(worker: &Worker, case: &Case) -> Result<Self> {
        let windows = matches!(case.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV | IBV_WR_SEND_WITH_INV);
        let elaborate = case.qps > 1 || case.threads.concurrent() || case.transport == IBV_QPT_XRC_SEND;
        if worker.null_nic.is_none() && (windows || elaborate || case.condition != Condition::Normal) {
            bail!(Lacks("more than a loopback QP".into()));
        }
        let context = worker.open()?;
        let (pd, path) = (context.alloc_pd()?, context.local_path(1)?);
        let lockless = if worker.role == Role::StockBest && context.name().starts_with("hns") {
            // SAFETY: stock at its best is timed only in cases of one thread.
            let domain = needed("a thread domain", unsafe { context.alloc_td() })?;
            Some(pd.parent_domain(Some(&domain))?)
        } else {
            None
        };
        let access = if case.opcode == IBV_WR_BIND_MW { ALL_ACCESS | IBV_ACCESS_MW_BIND } else { ALL_ACCESS };
        let mr = needed("a region", pd.register_new(64 * PIECE_BYTES, access))?;
        let binding = if matches!(case.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) {
            let window = needed("a memory window", pd.alloc_mw(IBV_MW_TYPE_2))?;
            let (rkey, access) = (window.rkey() ^ 1, IBV_ACCESS_REMOTE_WRITE);
            Some(Binding { window, rkey, region: mr.clone(), offset: 0, length: 4096, access })
        } else {
            None
        };
        let ah = (case.transport == IBV_QPT_UD).then(|| needed("an AH", pd.create_ah(&path.address)));
        let builder = case.extended && case.timed == Timed::Sends;
        let mut factory = QueueFactory { worker, case, context, pd, lockless, path, builder };
        let (queues, _others) = match case.threads {
            Threads::OwnRegisters => factory.two_by_register(false, &mr)?,
            Threads::SharedRegister => factory.two_by_register(true, &mr)?,
            _ => (vec![factory.queues()?], Vec::new()),
        };
        Ok(Self {
            case: *case,
            context: factory.context,
            pd: factory.lockless.unwrap_or(factory.pd),
            path: factory.path,
            queues,
            mr,
            ah: ah.transpose()?,
            binding,
            builder: factory.builder,
            _others,
        })
    }
}

impl QueueFactory<'_> {
    fn queues(&mut self) -> Result<Queues> {
        let (case, pd) = (self.case, self.lockless.as_ref().unwrap_or(&self.pd));
        let entries = 4 * BATCH as u32 - 1;
        let polls_extended = case.extended && case.timed != Timed::Sends;
        let fields = if case.readers { IBV_WC_STANDARD_FLAGS & !IBV_WC_EX_WITH_SLID } else { 0 };
        let fields = fields & !(IBV_WC_EX_WITH_SL | IBV_WC_EX_WITH_DLID_PATH_BITS);
        let spec = CqSpec { entries, fields, parent_domain: self.lockless.clone(), ..Default::default() };
        let cq_ex = (polls_extended || self.lockless.is_some()).then(|| self.context.create_cq_ex(&spec));
        let cq_ex = needed("an extended CQ", cq_ex.transpose())?;
        let cq =
            cq_ex.as_deref().cloned().map_or_else(|| self.context.create_cq(entries as i32, None), Ok)?;

        let depth = match (case.condition, case.threads) {
            _ if case.qps > 1 => 16,
            (Condition::QueueFull, _) => FULL_QUEUE_DEPTH,
            (Condition::SrqDisorder, _) => DISORDERED_SRQ_DEPTH,
            (_, Threads::PosterAndPoller) => 2 * BATCH as u32,
            _ => BATCH as u32,
        };
        let (pointers, inline) = most_data(case);
        let receives = matches!(case.timed, Timed::Receives | Timed::ReceiveCompletions);
        let srq = needed("an SRQ", case.srq.then(|| pd.create_srq(depth, pointers)).transpose())?;
        let mut spec = QpSpec { srq: srq.clone(), ..QpSpec::new(case.transport, &cq) };
        spec.cap = ibv_qp_cap {
            max_send_wr: if receives { 1 } else { depth },
            max_recv_wr: if case.condition == Condition::FirstPost {
                SET_UP_RECEIVES
            } else if receives && !case.srq {
                depth
            } else {
                u32::from(!case.srq && case.transport != IBV_QPT_XRC_SEND)
            },
            max_send_sge: if receives { 1 } else { pointers },
            max_recv_sge: if receives { pointers } else { 1 },
            max_inline_data: inline,
        };
        if self.builder {
            let mut extended = spec.clone().with_builder();
            extended.send_ops |= match case.opcode {
                IBV_WR_BIND_MW => IBV_QP_EX_WITH_BIND_MW,
                IBV_WR_LOCAL_INV => IBV_QP_EX_WITH_LOCAL_INV,
                IBV_WR_SEND_WITH_INV => IBV_QP_EX_WITH_SEND_WITH_INV,
                _ => 0,
            };
            // Only a stock provider may fall back to `ibv_post_send`: ferroce must have `ibv_wr_*`.
            self.builder = self.worker.role.is_ferroce()
                || pd.create_qp(&extended).is_ok_and(|qp| qp.extended().is_ok());
            spec = if self.builder { extended } else { spec };
        }
        let qps = needed("a QP", (0..case.qps).map(|_| pd.create_qp(&spec)).collect::<io::Result<Vec<_>>>())?;
        let peer = self.worker.null_nic.is_none().then(|| self.peer(&qps[0])).transpose()?;
        for qp in &qps {
            qp.connect(&self.path, peer.as_ref().map_or(qp.number(), |(peer, _)| peer.number()))?;
        }
        Ok(Queues { qps, cq, cq_ex, srq, peer })
    }

    fn peer(&self, qp: &Qp) -> Result<(Qp, Cq)> {
        let cq = self.context.create_cq(2 * BATCH as i32, None)?;
        let mut spec = QpSpec::new(qp.kind(), &cq);
        (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (BATCH as u32, BATCH as u32);
        let peer = self.pd.create_qp(&spec)?;
        peer.connect(&self.path, qp.number())?;
        Ok((peer, cq))
    }

    /// Two sets of queues that do or do not share a doorbell register, and the other sets that the search made.
    fn two_by_register(&mut self, shared: bool, mr: &Mr) -> Result<(Vec<Queues>, Vec<Queues>)> {
        let (mut made, mut registers) = (Vec::new(), Vec::new());
        while let (Some(nic), true) = (&self.worker.null_nic, made.len() < REGISTER_SEARCH) {
            let queues = self.queues()?;
            let register = nic.register_of(&queues.qps[0], &queues.cq, mr)?;
            if let Some(index) = registers.iter().position(|&other| (other == register) == shared) {
                return Ok((vec![made.remove(index), queues], made));
            }
            made.push(queues);
            registers.push(register);
        }
        bail!(Lacks(format!(
            "QPs that {} a doorbell register",
            if shared { "share" } else { "do not share" }
        )))
    }
}
