//! The ConnectX-5 model and the transport, driven in this process by the system's stock provider.

mod commands;
mod events;
mod limits;
mod protection;
#[path = "../common/raw.rs"]
mod raw;
mod strictness;
mod transport;

use std::sync::{LazyLock, Mutex, MutexGuard};

use ferroce_emulator::fabric::Settings;
use ferroce_emulator::hold;
use ferroce_emulator::linux::Touched;
use ferroce_emulator::trace::{self, Observer};
use ferroce_emulator::{Kernel, model};
use ferroce_preload as _;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

static KERNEL: LazyLock<&Kernel> = LazyLock::new(|| {
    let kernel = Kernel::create(Settings::default()).unwrap();
    kernel.lock().unwrap().topology().add_device(model::find("cx5").unwrap()).unwrap();
    kernel.install();
    // SAFETY: it leaves the outputs of commands where they are, and within their capacity.
    unsafe { trace::observe(&SPY) };
    kernel
});

type Sabotage = Box<dyn FnOnce() + Send>;

/// Collects the emulator's reports, and lets a test step in between the provider and the device.
struct Spy {
    faults: Mutex<Vec<String>>,
    sabotage: Mutex<Option<Sabotage>>,
}

static SPY: Spy = Spy { faults: Mutex::new(Vec::new()), sabotage: Mutex::new(None) };

impl Observer for Spy {
    fn returned(&self, _: Touched) {
        let sabotage = hold(&self.sabotage).take();
        sabotage.into_iter().for_each(|sabotage| sabotage());
    }

    fn fault(&self, message: &str) {
        hold(&self.faults).push(message.into());
    }
}

/// An open device. Tests take turns, since overlapping calls make the device lenient about doorbells.
struct Bench {
    context: Context,
    pd: Pd,
    send_cq: Cq,
    receive_cq: Cq,
    memory: Mr,
    path: Path,
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = hold(&TURN);
        LazyLock::force(&KERNEL);
        hold(&SPY.faults).clear();
        let context = Context::open_first().unwrap();
        let pd = context.alloc_pd().unwrap();
        let [send_cq, receive_cq] = [(); 2].map(|()| context.create_cq(255, None).unwrap());
        let memory = pd.register_new(1 << 16, ALL_ACCESS | IBV_ACCESS_MW_BIND).unwrap();
        let path = Path { timeout: 1, ..context.local_path(1).unwrap() };
        Self { context, pd, send_cq, receive_cq, memory, path, _turn: turn }
    }

    fn spec(&self, kind: ibv_qp_type) -> QpSpec {
        let mut spec = QpSpec { recv_cq: self.receive_cq.clone(), ..QpSpec::new(kind, &self.send_cq) };
        (spec.cap.max_send_sge, spec.cap.max_recv_sge, spec.cap.max_inline_data) = (4, 4, 200);
        spec
    }

    fn pair(&self, kind: ibv_qp_type) -> (Qp, Qp) {
        self.pd.connected_pair(&self.spec(kind), &self.path).unwrap()
    }

    /// Posts one signaled request, and gives its status.
    fn status(&self, qp: &Qp, op: Op, pieces: &[Sge]) -> ibv_wc_status {
        qp.post_send(&mut SendWr::new(0, op, pieces)).unwrap();
        self.send_cq.wait(1).unwrap()[0].status
    }

    /// The next asynchronous event, if one is waiting. Those of this process come without delay.
    fn event(&self) -> Option<ibv_event_type> {
        self.context.async_event(std::time::Duration::ZERO).unwrap().map(|event| event.event_type)
    }

    #[track_caller]
    fn assert_reported(&self, text: &str) {
        let faults = std::mem::take(&mut *hold(&SPY.faults));
        assert!(
            faults.len() == 1 && faults[0].contains(text),
            "expected one report of {text:?}, got {faults:?}"
        );
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        let faults = hold(&SPY.faults).clone();
        assert!(faults.is_empty() || std::thread::panicking(), "unexpected reports: {faults:?}");
    }
}

fn is_empty(cq: &Cq) -> bool {
    cq.poll(&mut [ibv_wc::default()]).unwrap() == 0
}

fn state(qp: &Qp) -> ibv_qp_state {
    qp.query(IBV_QP_STATE).unwrap().0.qp_state
}

fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|index| (index * 7 + seed * 13 + index / 251 + 1) as u8).collect()
}
