//! A strict card reads a posted WQE early and late, so a provider that changes one in between is found.

use std::sync::{LazyLock, Mutex, MutexGuard};

use ferroce_emulator::fabric::Settings;
use ferroce_emulator::{Kernel, hold, model};
use ferroce_preload as _;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

static KERNEL: LazyLock<&Kernel> = LazyLock::new(|| {
    let kernel = Kernel::create(Settings { strict: true, ..Default::default() }).unwrap();
    kernel.lock().unwrap().topology().add_device(model::find("cx5").unwrap()).unwrap();
    kernel.install();
    kernel
});

/// A QP that is connected to itself, with an SRQ. Tests take turns, since findings are the fabric's.
struct Loopback {
    qp: Qp,
    srq: Srq,
    cq: Cq,
    memory: Mr,
    _turn: MutexGuard<'static, ()>,
}

impl Loopback {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = hold(&TURN);
        LazyLock::force(&KERNEL);
        let context = Context::open_first().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(15, None).unwrap());
        let (srq, memory) = (pd.create_srq(7, 1).unwrap(), pd.register_new(4096, ALL_ACCESS).unwrap());
        let spec = QpSpec { srq: Some(srq.clone()), ..QpSpec::new(IBV_QPT_RC, &cq) };
        Self { qp: pd.loopback_qp(&spec, &context.local_path(1).unwrap()).unwrap(), srq, cq, memory, _turn }
    }

    fn send(&self, wr_id: u64) {
        self.qp.post_send(&mut SendWr::new(wr_id, Op::Send, &[self.memory.sge(0, 8)])).unwrap();
    }

    fn receive(&self, wr_id: u64) {
        self.srq.post_recv(&mut RecvWr::new(wr_id, &[self.memory.sge(64, 8)])).unwrap();
    }
}

fn poke(address: u64, bytes: &[u8]) {
    // SAFETY: the tests name only rings, which the device may write at any time.
    unsafe { KERNEL.lock().unwrap().user_memory().unwrap().write(address, bytes) }.unwrap();
}

fn findings_of(steps: impl FnOnce()) -> (u64, String) {
    let start = KERNEL.lock().unwrap().fabric().findings.mark();
    steps();
    let (count, text) = KERNEL.lock().unwrap().fabric().findings.since(start);
    (count, text.unwrap_or_default())
}

#[test]
fn a_send_wqe_that_changes_is_found() {
    let link = Loopback::new();
    let (count, text) = findings_of(|| {
        // It cannot complete before there is a receive.
        link.send(5);
        let length_of_first_sge = KERNEL.layout(link.qp.number()).unwrap().send.address + 16;
        poke(length_of_first_sge, &4u32.to_be_bytes());
        link.receive(6);
        link.cq.wait(2).unwrap();
    });
    assert!(
        count == 1 && text.contains("a WQE was changed") && text.contains("SEND (wr_id 0x5)"),
        "{count}: {text}"
    );
}

#[test]
fn an_srq_link_that_changes_is_found_whether_or_not_the_card_has_followed_it() {
    for is_followed in [false, true] {
        let link = Loopback::new();
        let (count, _) = findings_of(|| {
            link.receive(6);
            let link_of_first_wqe = KERNEL.layout(link.qp.number()).unwrap().receive.address + 2;
            poke(link_of_first_wqe, &3u16.to_be_bytes());
            if is_followed {
                link.send(5);
                link.cq.wait(2).unwrap();
            }
            link.receive(7);
        });
        assert_eq!(count, 1, "followed: {is_followed}");
    }
}
