//! A provider's mistakes must show. Each test spoils what the stock provider wrote before the device looks.

use ferroce_emulator::fabric::{Qp as Record, WorkQueue};
use ferroce_kernel_abi::mlx5::{UAR_BLUEFLAME, UAR_BYTES, UAR_CQ_DOORBELL};

use super::*;

pub fn record_of(qp: &Qp) -> Record {
    KERNEL.lock().unwrap().fabric().qps[qp.number()]
}

pub fn poke(address: u64, bytes: &[u8]) {
    // SAFETY: tests name only rings, records and registers, which the device may write at any time.
    unsafe { KERNEL.lock().unwrap().user_memory().unwrap().write(address, bytes) }.unwrap();
}

pub fn on_return(sabotage: impl FnOnce() + Send + 'static) {
    *hold(&SPY.sabotage) = Some(Box::new(sabotage));
}

/// The half of a BlueFlame register that holds a doorbell.
fn rung_register(queue: &WorkQueue) -> u64 {
    let memory = KERNEL.lock().unwrap().user_memory().unwrap();
    let mut halves = (UAR_BLUEFLAME..UAR_BYTES).step_by(256).map(|offset| queue.doorbell + offset as u64);
    halves.find(|&half| memory.get::<u64>(half) != Ok(0)).expect("a doorbell")
}

#[test]
fn a_malformed_wqe_is_reported_by_field_and_fails() {
    let bench = Bench::new();
    for (offset, bytes, field) in [
        (0, &[1][..], "Control.opcode_modifier"),
        (2, &[9], "Control.index"),
        (3, &[0x3f], "Control.opcode is 0x3f"),
        (4, &[0x7f], "Control.qpn_segments (QP number)"),
        (7, &[0], "Control.qpn_segments (segment count)"),
        (7, &[1], "RemoteAddress lies beyond"),
        (10, &[1], "Control.stream"),
        (11, &[0x19], "Control.flags"),
        (28, &[1], "RemoteAddress.reserved"),
        (32, &[0x80, 0, 0, 13], "inline length is 13"),
    ] {
        let (qp, _peer) = bench.pair(IBV_QPT_RC);
        let first = record_of(&qp).send.ring.address;
        on_return(move || poke(first + offset, bytes));
        // The doorbell is a copy of the second WQE, so the first can be spoilt alone.
        let pieces = [bench.memory.sge(0, 8)];
        let mut list = [1, 2].map(|id| SendWr::new(id, Op::Write(bench.memory.remote(64)), &pieces));
        qp.post_send(link(&mut list)).unwrap();
        bench.assert_reported(field);
        let statuses: Vec<_> =
            bench.send_cq.wait(2).unwrap().iter().map(|wc| (wc.wr_id, wc.status)).collect();
        assert_eq!(statuses, [(1, IBV_WC_LOC_QP_OP_ERR), (2, IBV_WC_WR_FLUSH_ERR)], "{field}");
    }
}

#[test]
fn a_spoilt_doorbell_stalls_the_queue_until_the_next_one() {
    let bench = Bench::new();
    type Spoil = fn(WorkQueue);
    let cases: [(Spoil, &str); 4] = [
        (|queue| poke(rung_register(&queue), &[0; 256]), "doorbell is missing"),
        (|queue| poke(queue.record + 4, &[0; 4]), "send record is 0x0, not 0x1"),
        (|queue| poke(rung_register(&queue) + 3, &[0x0a]), "is not the first eight bytes"),
        (|queue| poke(rung_register(&queue) + 17, &[0x55]), "BlueFlame copy differs"),
    ];
    for (spoil, report) in cases {
        let (qp, _peer) = bench.pair(IBV_QPT_RC);
        let queue = record_of(&qp).send;
        bench.memory.write(0, b"payload!");
        bench.memory.write(64, &[0; 8]);
        on_return(move || spoil(queue));
        let pieces = [bench.memory.sge(0, 8)];
        let write =
            |id| qp.post_send(&mut SendWr::new(id, Op::Write(bench.memory.remote(64)), &pieces)).unwrap();
        write(1);
        bench.assert_reported(report);
        assert!(is_empty(&bench.send_cq) && bench.memory.read(64, 8) == [0; 8], "{report}");
        write(2);
        assert!(bench.send_cq.wait(2).unwrap().iter().all(|wc| wc.status == IBV_WC_SUCCESS), "{report}");
        assert_eq!(bench.memory.read(64, 8), b"payload!");
    }
}

#[test]
fn a_receive_that_is_not_in_the_record_does_not_exist() {
    let mut bench = Bench::new();
    bench.path.rnr_retries = 0;
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    let record = record_of(&peer).receive.record;
    on_return(move || poke(record, &[0; 4]));
    peer.post_recv(&mut RecvWr::new(1, &[bench.memory.sge(0, 8)])).unwrap();
    assert_eq!(bench.status(&qp, Op::Send, &[]), IBV_WC_RNR_RETRY_EXC_ERR);
}

#[test]
fn a_cq_is_armed_only_by_its_doorbell() {
    let mut bench = Bench::new();
    let channel = bench.context.create_channel().unwrap();
    bench.send_cq = bench.context.create_cq(7, Some(&channel)).unwrap();
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    let cq = record_of(&qp).send_cq;
    let doorbell = KERNEL.lock().unwrap().fabric().cqs[cq].doorbell + UAR_CQ_DOORBELL as u64;
    on_return(move || poke(doorbell, &[0; 8]));
    bench.send_cq.arm(false).unwrap();
    bench.assert_reported("CQ doorbell is missing");
    assert_eq!(bench.status(&qp, Op::Write(bench.memory.remote(0)), &[]), IBV_WC_SUCCESS);
    assert!(channel.event(std::time::Duration::ZERO).unwrap().is_none());
}
