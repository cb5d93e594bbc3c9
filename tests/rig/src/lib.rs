//! The provider, the emulated kernel and the device models in one process, behind the system's libibverbs.
//!
//! It needs no second process, so it also runs under qemu-user, valgrind and a fuzzer.

mod card;
pub mod fuzz;
mod machine;

use std::ffi::CStr;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

pub use card::Card;
pub use ferroce_emulator::hold;
use ferroce_emulator::probe::Layout;
pub use ferroce_tests::fixture::{Apis, Fixture, Options, Work, create_cq, pattern};
pub use ferroce_verbs::abi::*;
pub use ferroce_verbs::*;
pub use machine::{KERNEL, Link, SPY, peek, plug_in, poke, spoil};
use {ferroce_plugin as _, ferroce_preload as _};

/// The size of a rig's region.
pub const MEMORY_BYTES: usize = 1 << 16;

/// A [`Fixture`] on a device that the linked provider drives. The emulator may report no fault while it lives.
#[allow(missing_docs)]
pub struct Rig {
    pub card: Card,
    fixture: Fixture,
    _turn: Option<Turn>,
}

impl Deref for Rig {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.fixture
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Fixture {
        &mut self.fixture
    }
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
        let cap = ibv_qp_cap {
            max_send_wr: 16,
            max_recv_wr: 16,
            max_send_sge: 4,
            max_recv_sge: 4,
            max_inline_data: 100,
        };
        let options = Options { cap, two_cqs: true, memory_bytes: MEMORY_BYTES, ..Default::default() };
        let mut fixture = Fixture::on(&context, options).unwrap();
        (fixture.path.timeout, fixture.path.rnr_retries) = (1, 0);
        Self { card, fixture, _turn: None }
    }

    /// [`Fixture::post`], with the errno as its error.
    pub fn post(&self, qp: &Qp, list: &[Work]) -> Result<(), i32> {
        errno(self.fixture.post(qp, list))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let faults = hold(&SPY.faults).clone();
        assert!(faults.is_empty() || std::thread::panicking(), "the emulator reported {faults:?}");
    }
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
