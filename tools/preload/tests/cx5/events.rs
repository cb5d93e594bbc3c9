//! Completion events and asynchronous events.

use std::time::Duration;

use super::*;

#[test]
fn an_armed_cq_raises_one_event_for_a_fitting_completion() {
    let mut bench = Bench::new();
    let channel = bench.context.create_channel().unwrap();
    bench.receive_cq = bench.context.create_cq(63, Some(&channel)).unwrap();
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    let raised = || channel.event(Duration::ZERO).unwrap().is_some();
    let send = |flags| {
        peer.post_recv(&mut RecvWr::new(1, &[])).unwrap();
        qp.post_send(&mut SendWr::new(2, Op::Send, &[]).flags(flags)).unwrap();
        raised()
    };
    bench.receive_cq.arm(true).unwrap();
    assert_eq!([0, IBV_SEND_SOLICITED, IBV_SEND_SOLICITED].map(send), [false, true, false]);
    // When it is armed, ConnectX counts the entries that have come since its last event and wait to be polled.
    for has_new_entry in [true, false] {
        bench.receive_cq.arm(false).unwrap();
        assert_eq!(raised(), has_new_entry);
    }
    bench.receive_cq.wait(3).unwrap();
    bench.receive_cq.arm(false).unwrap();
    assert_eq!([raised(), send(0), send(0)], [false, true, false]);
}

#[test]
fn no_event_is_lost_on_a_full_channel_and_a_destroyed_cq_takes_its_own_back() {
    let bench = Bench::new();
    let channel = bench.context.create_channel().unwrap();
    let mut cqs: Vec<_> = (0..600).map(|_| bench.context.create_cq(1, Some(&channel)).unwrap()).collect();
    for cq in &cqs {
        let (qp, _peer) = bench.pd.connected_pair(&QpSpec::new(IBV_QPT_RC, cq), &bench.path).unwrap();
        cq.arm(false).unwrap();
        qp.post_send(&mut SendWr::new(1, Op::Write(bench.memory.remote(0)), &[])).unwrap();
    }
    for cq in cqs.drain(..400) {
        assert_eq!(channel.event(PATIENCE).unwrap(), Some(cq.raw()));
    }
    cqs.drain(..100);
    assert!(cqs.iter().all(|cq| channel.event(PATIENCE).unwrap() == Some(cq.raw())));
    assert!(channel.event(Duration::ZERO).unwrap().is_none());
}

#[test]
fn an_overrun_ends_the_cq_and_its_qp() {
    let mut bench = Bench::new();
    bench.send_cq = bench.context.create_cq(3, None).unwrap();
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    for id in 0..5 {
        assert_eq!(bench.event(), None);
        qp.post_send(&mut SendWr::new(id, Op::Write(bench.memory.remote(0)), &[])).unwrap();
    }
    bench.assert_reported("overrun");
    assert_eq!([bench.event(), bench.event()], [Some(IBV_EVENT_CQ_ERR), Some(IBV_EVENT_QP_FATAL)]);
    assert_eq!(state(&qp), IBV_QPS_ERR);
}

#[test]
fn an_srq_tells_of_its_limit_and_of_a_qps_last_receive() {
    let bench = Bench::new();
    let srq = bench.pd.create_srq(7, 1).unwrap();
    let spec = QpSpec { srq: Some(srq.clone()), ..bench.spec(IBV_QPT_RC) };
    let (qp, peer) = bench.pd.connected_pair(&spec, &bench.path).unwrap();
    (0..4).for_each(|id| srq.post_recv(&mut RecvWr::new(id, &[])).unwrap());
    srq.modify(ibv_srq_attr { srq_limit: 3, ..Default::default() }, IBV_SRQ_LIMIT).unwrap();
    let events = [(); 3].map(|()| (bench.status(&qp, Op::Send, &[]), bench.event()));
    assert_eq!(events, [(0, None), (0, Some(IBV_EVENT_SRQ_LIMIT_REACHED)), (0, None)]);
    peer.set_state(IBV_QPS_ERR).unwrap();
    assert_eq!(bench.event(), Some(IBV_EVENT_QP_LAST_WQE_REACHED));
}

#[test]
fn the_first_packet_to_a_qp_that_cannot_yet_send_is_announced() {
    let bench = Bench::new();
    let [qp, peer] = [(); 2].map(|()| bench.pd.create_qp(&bench.spec(IBV_QPT_RC)).unwrap());
    qp.connect(&bench.path, peer.number()).unwrap();
    for (attributes, mask) in &bench.path.transitions(IBV_QPT_RC, qp.number())[..2] {
        peer.modify(attributes, *mask).unwrap();
    }
    let events = [(); 2].map(|()| (bench.status(&qp, Op::Write(bench.memory.remote(0)), &[]), bench.event()));
    assert_eq!(events, [(0, Some(IBV_EVENT_COMM_EST)), (0, None)]);
}
