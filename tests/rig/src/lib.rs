//! The provider, the emulated kernel and the device models in one process, behind the system's libibverbs.
//!
//! It needs no second process, so it also runs under qemu-user, valgrind and a fuzzer.

mod card;
pub mod fuzz;
mod machine;

use std::ffi::CStr;
use std::io;
use std::sync::{Mutex, MutexGuard};

pub use card::Card;
pub use ferroce_emulator::hold;
use ferroce_emulator::probe::Layout;
pub use ferroce_verbs::abi::*;
pub use ferroce_verbs::*;
pub use machine::{KERNEL, Link, SPY, peek, plug_in, poke, spoil};
use {ferroce_plugin as _, ferroce_preload as _};

/// The size of [`Rig::memory`].
pub const MEMORY_BYTES: usize = 1 << 16;

/// Which of the two posting APIs and the two polling APIs a rig uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Apis {
    /// `ibv_wr_*`, not `ibv_post_send`.
    pub builder: bool,
    /// `ibv_start_poll`, not `ibv_poll_cq`.
    pub sessions: bool,
}

impl Apis {
    /// The four combinations.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..4).map(|bits| Self { builder: bits & 1 != 0, sessions: bits & 2 != 0 })
    }
}

/// A send request for either posting API.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Work<'a> {
    pub id: u64,
    pub op: Op<'a>,
    pub pieces: &'a [Sge],
    pub flags: u32,
    /// A datagram's address and QP number.
    pub to: Option<(&'a Ah, u32)>,
}

impl<'a> Work<'a> {
    /// A signaled request.
    pub fn new(id: u64, op: Op<'a>, pieces: &'a [Sge]) -> Self {
        Self { id, op, pieces, flags: IBV_SEND_SIGNALED, to: None }
    }

    fn listed(&self) -> SendWr<'a> {
        let wr = SendWr::new(self.id, self.op, self.pieces).flags(self.flags);
        self.to.map_or(wr, |(ah, qpn)| wr.to(ah, qpn, QKEY))
    }

    fn build(&self, batch: &mut Batch) {
        batch.request(self.id, self.flags & !IBV_SEND_INLINE, self.op);
        if let Some((ah, qpn)) = self.to {
            batch.to(ah, qpn, QKEY);
        }
        match (self.op, self.pieces, self.flags & IBV_SEND_INLINE != 0) {
            (Op::Bind(_) | Op::LocalInvalidate(_), ..) => batch,
            (_, &[piece], false) => batch.sge(piece),
            (_, &[piece], true) => batch.inline(piece),
            (_, pieces, false) => batch.sge_list(pieces),
            (_, pieces, true) => batch.inline_list(pieces),
        };
    }
}

/// A device that ferroce drives, with what most tests need on it. The emulator may report no fault while it lives.
#[allow(missing_docs)]
pub struct Rig {
    pub card: Card,
    pub apis: Apis,
    pub context: Context,
    pub pd: Pd,
    pub send_cq: CqEx,
    pub receive_cq: CqEx,
    pub memory: Mr,
    pub path: Path,
    _turn: Option<Turn>,
}

/// The right to use the emulated machine. Tests take turns: its settings are the whole process's, and
/// overlapping calls make a device lenient about doorbells.
pub struct Turn {
    _held: MutexGuard<'static, ()>,
}

impl Turn {
    /// Waits for the machine.
    pub fn take() -> Self {
        static TURNS: Mutex<()> = Mutex::new(());
        let held = hold(&TURNS);
        hold(&SPY.faults).clear();
        Self { _held: held }
    }

    /// Has new contexts and CQs take this card's size of CQE.
    fn set_up(&self, card: Card) {
        KERNEL.lock().unwrap().settings_mut().cache_line = card.cqe_bytes.max(64);
        // SAFETY: outside the standard library, only code that has the turn reads the environment.
        unsafe { std::env::set_var("MLX5_CQE_SIZE", card.cqe_bytes.max(64).to_string()) };
    }
}

impl Rig {
    /// On RoCE, with `ibv_post_send` and `ibv_poll_cq`.
    pub fn new(card: Card) -> Self {
        Self::on(card, Link::Roce, card.model)
    }

    /// A rig for each combination of APIs, one after the other.
    pub fn with_each_api(card: Card) -> impl Iterator<Item = Self> {
        Apis::all().map(move |apis| {
            let mut rig = Self::new(card);
            rig.apis = apis;
            println!("{apis:?}");
            rig
        })
    }

    /// On the device of this name, which is added if need be.
    pub fn on(card: Card, link: Link, name: &str) -> Self {
        let turn = Turn::take();
        let mut rig = Self::within(&turn, card, link, name);
        rig._turn = Some(turn);
        rig
    }

    fn within(turn: &Turn, card: Card, link: Link, name: &str) -> Self {
        turn.set_up(card);
        plug_in(name, card.model, link);
        let context = Context::open_named(Some(name)).unwrap();
        assert!(drives(&context), "ferroce did not take {name}");
        let pd = context.alloc_pd().unwrap();
        let [send_cq, receive_cq] = [(); 2].map(|()| create_cq(&context, 255).unwrap());
        let memory = pd.register_new(MEMORY_BYTES, ALL_ACCESS | IBV_ACCESS_MW_BIND).unwrap();
        let path = Path { timeout: 1, rnr_retries: 0, ..context.local_path(1).unwrap() };
        Self { card, apis: Apis::default(), context, pd, send_cq, receive_cq, memory, path, _turn: None }
    }

    /// A QP of 16 requests each way, with room for four SGEs and 100 inline bytes.
    pub fn spec(&self, kind: ibv_qp_type) -> QpSpec {
        let cap = ibv_qp_cap {
            max_send_wr: 16,
            max_recv_wr: 16,
            max_send_sge: 4,
            max_recv_sge: 4,
            max_inline_data: 100,
        };
        let spec = QpSpec { recv_cq: (*self.receive_cq).clone(), cap, ..QpSpec::new(kind, &self.send_cq) };
        if self.apis.builder { spec.with_builder() } else { spec }
    }

    /// Two QPs of [`Self::spec`], connected.
    pub fn pair(&self, kind: ibv_qp_type) -> (Qp, Qp) {
        self.pd.connected_pair(&self.spec(kind), &self.path).unwrap()
    }

    /// Posts a list through the rig's API. An error is the errno.
    pub fn post(&self, qp: &Qp, list: &[Work]) -> Result<(), i32> {
        if !self.apis.builder {
            let mut list: Vec<_> = list.iter().map(Work::listed).collect();
            return qp.post_send(link(&mut list)).map_err(|error| error.code);
        }
        let mut batch = qp.extended().unwrap().start();
        list.iter().for_each(|work| work.build(&mut batch));
        errno(batch.complete())
    }

    /// Polls once through the rig's API, for at most `room` completions.
    pub fn poll(&self, cq: &CqEx, room: usize) -> Result<Vec<ibv_wc>, PollError> {
        let mut found = vec![ibv_wc::default(); room];
        let count = if self.apis.sessions { cq.poll_ex(&mut found) } else { cq.poll(&mut found) }?;
        found.truncate(count);
        Ok(found)
    }

    /// The completions of a CQ, which must come to exactly `count`.
    #[track_caller]
    pub fn take(&self, cq: &CqEx, count: usize) -> Vec<ibv_wc> {
        let found = if self.apis.sessions { cq.wait_ex(count) } else { cq.wait(count) }.unwrap();
        assert_eq!(self.poll(cq, 1).unwrap().len(), 0, "more than {count} completions");
        found
    }

    /// The `wr_id`s of those completions, which must be successes.
    #[track_caller]
    pub fn take_ids(&self, cq: &CqEx, count: usize) -> Vec<u64> {
        let found = self.take(cq, count);
        found.iter().for_each(|wc| assert_eq!(wc.status, IBV_WC_SUCCESS, "request {}", wc.wr_id));
        found.iter().map(|wc| wc.wr_id).collect()
    }

    /// Posts one request, and gives its completion.
    #[track_caller]
    pub fn run(&self, qp: &Qp, work: Work) -> ibv_wc {
        self.post(qp, &[work]).unwrap();
        let completion = self.take(&self.send_cq, 1)[0];
        assert_eq!((completion.wr_id, completion.qp_num), (work.id, qp.number()));
        completion
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let faults = hold(&SPY.faults).clone();
        assert!(faults.is_empty() || std::thread::panicking(), "the emulator reported {faults:?}");
    }
}

/// A CQ for both polling APIs.
pub fn create_cq(context: &Context, entries: u32) -> io::Result<CqEx> {
    let fields = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP;
    context.create_cq_ex(&CqSpec { entries, fields, ..Default::default() })
}

/// Whether the provider in this program drives a context.
pub fn drives(context: &Context) -> bool {
    context.provider_path().is_ok_and(|path| !path.to_string_lossy().contains(".so"))
}

/// Where a QP's rings are.
pub fn layout(qp: &Qp) -> Layout {
    KERNEL.layout(qp.number()).unwrap()
}

/// The address of the CQE that the device wrote last, on a QP's send CQ (0) or receive CQ (1).
pub fn newest_cqe(qp: &Qp, side: usize) -> u64 {
    let cq = layout(qp).completions[side];
    cq.address + u64::from(cq.next.wrapping_sub(1) % cq.entries * cq.entry_bytes)
}

/// A result with its errno.
pub fn errno<T>(result: io::Result<T>) -> Result<T, i32> {
    result.map_err(|error| error.raw_os_error().unwrap())
}

/// What the provider last explained to this thread.
pub fn explanation() -> String {
    let text = ferroce_provider::explain::last_explanation();
    assert!(!text.is_null(), "nothing was explained");
    // SAFETY: it is a C string, which lasts until this thread's next verbs call.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Bytes that are never zero, and differ for each seed and place.
pub fn pattern(length: usize, seed: u64) -> Vec<u8> {
    (0..length as u64).map(|place| ((place * 7 + seed * 29) % 251 + 1) as u8).collect()
}
