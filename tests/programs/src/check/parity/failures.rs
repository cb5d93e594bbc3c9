//! Posts and polls that fail, in which only the provider runs.
//!
//! The emulator wraps the data-path functions, and its own stack and system calls must not count. So posts are refused
//! on the null NIC, which wraps nothing, and error completions are polled through the provider's own functions.

use std::io::Result;
use std::time::Instant;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::emulator;

/// The `wr_id` of the request that fails.
pub const FAILING_ID: u64 = 0xbad;
/// The ring has 128 slots. ConnectX keeps one of them as the tail of its list.
const SRQ_DEPTH: u32 = 127;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    WrongLkey,
    WrongRkey,
    NoAnswer,
    NoReceive,
    SendQueueFull,
    NothingSignaled,
    TooManySges,
    ReceiveQueueFull,
    SrqFull,
}

impl Failure {
    /// The refusals on the null NIC, and else the error completions.
    pub fn all() -> &'static [Self] {
        use Failure::*;
        match emulator::has_null_nic() {
            true => &[SendQueueFull, NothingSignaled, TooManySges, ReceiveQueueFull, SrqFull],
            false => &[WrongLkey, WrongRkey, NoAnswer, NoReceive],
        }
    }

    fn status(self) -> Option<ibv_wc_status> {
        match self {
            Self::WrongLkey => Some(IBV_WC_LOC_PROT_ERR),
            Self::WrongRkey => Some(IBV_WC_REM_ACCESS_ERR),
            Self::NoAnswer => Some(IBV_WC_RETRY_EXC_ERR),
            Self::NoReceive => Some(IBV_WC_RNR_RETRY_EXC_ERR),
            _ => None,
        }
    }

    /// Words that its explanation has.
    pub fn cause(self) -> String {
        match (self.status(), self) {
            (Some(status), _) => format!("(status {status}"),
            (None, Self::TooManySges) => "num_sge".into(),
            (None, _) => "is full".into(),
        }
    }
}

/// QPs on each of which the next post, or the next poll, meets one failure.
pub struct Failing {
    fixture: Fixture,
    failure: Failure,
    pub qps: Vec<Qp>,
    _peers: Vec<Qp>,
}

/// Opens the first device past the emulator, which wraps the functions of a context only when it makes a queue.
fn open_unwrapped() -> Result<Context> {
    let device = devices()?.remove(0);
    // SAFETY: the names are C strings, and this is the constructor's prototype, with its destructor.
    unsafe {
        let verbs = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let open: unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context =
            std::mem::transmute(libc::dlsym(verbs, c"ibv_open_device".as_ptr()));
        Handle::adopt(open(device.raw()), library()?.ibv_close_device, Vec::new)
    }
}

impl Failing {
    /// Each failed QP has been flushed, which on hns takes a command that would otherwise be part of the poll.
    pub fn prepare(apis: Apis, failure: Failure, count: usize) -> Result<Self> {
        Self::new(apis, failure, count, true)
    }

    /// On hns, the CQ has only each QP's first error.
    pub fn unflushed(apis: Apis, failure: Failure, count: usize) -> Result<Self> {
        Self::new(apis, failure, count, false)
    }

    fn new(apis: Apis, failure: Failure, count: usize, flush: bool) -> Result<Self> {
        let context = open_unwrapped()?;
        // SAFETY: the context is open, and no other thread has it.
        let own_poll = unsafe { (*context.raw()).ops.poll_cq };
        let cap = ibv_qp_cap { max_send_wr: 4, max_recv_wr: 4, ..Options::default().cap };
        let srq = (failure == Failure::SrqFull).then_some(SRQ_DEPTH);
        // The first extended CQ of this context keeps the provider's own `start_poll`.
        let mut fixture =
            Fixture::on(&context, Options { apis, cap, srq, cq_entries: 1023, ..Default::default() })?;
        (fixture.path.timeout, fixture.path.retries, fixture.path.rnr_retries) = (1, 0, 0);
        let (qps, peers): (Vec<_>, Vec<_>) = (0..count).map(|_| fixture.pair(IBV_QPT_RC)).unzip();
        for (qp, peer) in qps.iter().zip(&peers) {
            bring_about(&fixture, failure, qp, peer)?;
            if flush && failure.status().is_some() && context.name().starts_with("hns") {
                qp.set_state(IBV_QPS_ERR)?;
            }
        }
        if let Some(srq) = &fixture.srq {
            let slots = SRQ_DEPTH + u32::from(context.name().starts_with("hns"));
            (0..slots).try_for_each(|_| srq.post_recv(&mut RecvWr::new(1, &[])))?;
        }
        // The emulator's wrapper delivers the CQEs that are still on their way.
        fixture.send_cq.poll(&mut [])?;
        // SAFETY: as the context was opened, and no other thread has it.
        unsafe { (*context.raw()).ops.poll_cq = own_poll };
        Ok(Self { fixture, failure, qps, _peers: peers })
    }

    /// Meets the failure of one QP, and says whether it was the right one. The QPs must be taken in order.
    ///
    /// It makes no system call of its own, allocates nothing and takes little stack.
    pub fn meet(&self, index: usize) -> bool {
        let (fixture, qp) = (&self.fixture, &self.qps[index]);
        let pieces = [fixture.memory.sge(0, 8)];
        match (self.failure.status(), self.failure) {
            (Some(status), _) => self.polls(qp, status) && self.polls(qp, IBV_WC_WR_FLUSH_ERR),
            (None, Failure::ReceiveQueueFull | Failure::SrqFull) => {
                fixture.receive(qp, FAILING_ID, &pieces).is_err()
            }
            (None, Failure::TooManySges) => self.is_refused(qp, &[pieces[0]; 12]),
            (None, _) => self.is_refused(qp, &pieces),
        }
    }

    /// Whether the next completion is of this QP, and has this status.
    pub fn polls(&self, qp: &Qp, status: ibv_wc_status) -> bool {
        let mut room = [ibv_wc::default()];
        self.fixture.poll_into(&self.fixture.send_cq, &mut room) == Ok(1)
            && (room[0].status, room[0].qp_num) == (status, qp.number())
    }

    fn is_refused(&self, qp: &Qp, pieces: &[Sge]) -> bool {
        let work = Work::new(FAILING_ID, Op::Write(self.fixture.memory.remote(64)), pieces);
        if !self.fixture.apis.builder {
            return qp.post_send(&mut work.send_wr()).is_err();
        }
        qp.extended().is_ok_and(|qp| {
            let mut batch = qp.start();
            work.build(&mut batch);
            batch.complete().is_err()
        })
    }
}

/// Fills a queue without a refusal, or has a request fail with another behind it.
fn bring_about(fixture: &Fixture, failure: Failure, qp: &Qp, peer: &Qp) -> Result<()> {
    let (pieces, target) = ([fixture.memory.sge(0, 8)], fixture.memory.remote(64));
    let (good, wrong_key) = (Work::new(1, Op::Write(target), &pieces), [pieces[0].with_key(0x7700)]);
    let failing = match failure {
        Failure::WrongLkey => Work { pieces: &wrong_key, ..good },
        Failure::WrongRkey => Work { op: Op::Write(Remote { rkey: 0x7700, ..target }), ..good },
        Failure::NoAnswer => peer.set_state(IBV_QPS_RESET).map(|()| good)?,
        Failure::NoReceive => Work { op: Op::Send, ..good },
        Failure::TooManySges | Failure::SrqFull => return Ok(()),
        Failure::SendQueueFull | Failure::NothingSignaled => {
            let flags = if failure == Failure::SendQueueFull { IBV_SEND_SIGNALED } else { 0 };
            return fixture.post(qp, &vec![Work { flags, ..good }; qp.cap.max_send_wr as usize]);
        }
        Failure::ReceiveQueueFull => {
            return (0..qp.cap.max_recv_wr).try_for_each(|_| fixture.receive(qp, 1, &pieces));
        }
    };
    fixture.post(qp, &[Work { id: FAILING_ID, ..failing }, good])?;
    let start = Instant::now();
    while qp.query(IBV_QP_STATE)?.0.qp_state != IBV_QPS_ERR {
        assert!(start.elapsed() < PATIENCE, "{failure:?} did not come about");
        std::thread::yield_now();
    }
    Ok(())
}
