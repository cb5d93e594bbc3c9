//! Bytes arrive whole, in order and once.

use super::*;

#[test]
fn every_short_length_arrives_through_every_lap_of_the_rings() {
    let bench = Bench::new();
    for kind in [IBV_QPT_RC, IBV_QPT_UC] {
        let (qp, peer) = bench.pair(kind);
        for (length, flags) in (0..=200).flat_map(|length| [(length, 0), (length, IBV_SEND_INLINE)]) {
            let (message, cut) = (pattern(length, length), length / 3);
            bench.memory.write(0, &message[..cut]);
            bench.memory.write(1000, &message[cut..]);
            bench.memory.write(2000, &[0; 2000]);
            peer.post_recv(&mut RecvWr::new(7, &[bench.memory.sge(2000, 5), bench.memory.sge(3000, 300)]))
                .unwrap();
            let pieces = [bench.memory.sge(0, cut), bench.memory.sge(1000, length - cut)];
            qp.post_send(&mut SendWr::new(8, Op::Send, &pieces).flags(flags | IBV_SEND_SIGNALED)).unwrap();
            let (sent, received) = (bench.send_cq.wait(1).unwrap()[0], bench.receive_cq.wait(1).unwrap()[0]);
            assert_eq!((sent.status, received.status, received.byte_len), (0, 0, length as u32));
            let mut expected = message;
            expected.resize(305, 0);
            assert_eq!(
                [bench.memory.read(2000, 5), bench.memory.read(3000, 300)].concat(),
                expected,
                "{length}"
            );
        }
    }
}

#[test]
fn reads_and_atomics_answer_in_memory_and_in_the_cqe() {
    let bench = Bench::new();
    for signal_all in [false, true] {
        let (qp, _peer) =
            bench.pd.connected_pair(&QpSpec { signal_all, ..bench.spec(IBV_QPT_RC) }, &bench.path).unwrap();
        for length in [1, 32, 33, 5000] {
            bench.memory.write(8192, &pattern(length, length));
            assert_eq!(
                bench.status(&qp, Op::Read(bench.memory.remote(8192)), &[bench.memory.sge(0, length)]),
                0
            );
            assert_eq!(bench.memory.read(0, length), pattern(length, length));
        }
        let target = bench.memory.remote(8192);
        bench.memory.write(8192, &0xffu64.to_ne_bytes());
        for (op, before, after) in [
            (Op::FetchAdd(target, 2), 0xffu64, 0x101u64),
            (Op::CompareSwap { target, compare: 1, swap: 9 }, 0x101, 0x101),
            (Op::CompareSwap { target, compare: 0x101, swap: 9 }, 0x101, 9),
        ] {
            assert_eq!(bench.status(&qp, op, &[bench.memory.sge(0, 8)]), IBV_WC_SUCCESS);
            assert_eq!(
                [bench.memory.read(0, 8), bench.memory.read(8192, 8)],
                [before.to_ne_bytes(), after.to_ne_bytes()]
            );
        }
    }
}

#[test]
fn a_send_waits_for_a_late_receive_and_for_a_late_peer() {
    let mut bench = Bench::new();
    bench.path.timeout = 16;
    let [qp, peer] = [(); 2].map(|()| bench.pd.create_qp(&bench.spec(IBV_QPT_RC)).unwrap());
    qp.connect(&bench.path, peer.number()).unwrap();
    qp.post_send(&mut SendWr::new(1, Op::Write(bench.memory.remote(0)), &[])).unwrap();
    qp.post_send(&mut SendWr::new(2, Op::Send, &[])).unwrap();
    assert!(is_empty(&bench.send_cq));
    peer.connect(&bench.path, qp.number()).unwrap();
    assert_eq!(bench.send_cq.wait(1).unwrap()[0].status, IBV_WC_SUCCESS);
    assert!(is_empty(&bench.send_cq));
    peer.post_recv(&mut RecvWr::new(3, &[])).unwrap();
    assert_eq!(
        [&bench.send_cq, &bench.receive_cq].map(|cq| cq.wait(1).unwrap()[0].status),
        [IBV_WC_SUCCESS; 2]
    );
}

#[test]
fn sequence_numbers_must_agree() {
    let bench = Bench::new();
    let [qp, peer] = [(); 2].map(|()| bench.pd.create_qp(&bench.spec(IBV_QPT_RC)).unwrap());
    peer.connect(&bench.path, qp.number()).unwrap();
    for (attributes, mask) in bench.path.transitions(IBV_QPT_RC, peer.number()) {
        qp.modify(&ibv_qp_attr { sq_psn: 5, ..attributes }, mask).unwrap();
    }
    assert_eq!(bench.status(&qp, Op::Write(bench.memory.remote(0)), &[]), IBV_WC_RETRY_EXC_ERR);
}

#[test]
fn a_failed_qp_flushes_what_it_holds_and_what_comes_later_and_can_start_again() {
    let bench = Bench::new();
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    qp.post_recv(&mut RecvWr::new(1, &[])).unwrap();
    qp.post_send(&mut SendWr::new(2, Op::Send, &[]).flags(0)).unwrap();
    qp.set_state(IBV_QPS_ERR).unwrap();
    qp.post_recv(&mut RecvWr::new(3, &[])).unwrap();
    qp.post_send(&mut SendWr::new(4, Op::Send, &[])).unwrap();
    for (cq, ids) in [(&bench.receive_cq, [1, 3]), (&bench.send_cq, [2, 4])] {
        let flushed: Vec<_> =
            cq.wait(2).unwrap().iter().map(|wc| (wc.wr_id, wc.status, wc.vendor_err)).collect();
        assert_eq!(flushed, ids.map(|id| (id, IBV_WC_WR_FLUSH_ERR, 0xf9)));
    }
    qp.set_state(IBV_QPS_RESET).unwrap();
    qp.connect(&bench.path, peer.number()).unwrap();
    assert_eq!(bench.status(&qp, Op::Write(bench.memory.remote(0)), &[]), IBV_WC_SUCCESS);
}

#[test]
fn a_qp_can_be_its_own_peer_and_fails_once() {
    let bench = Bench::new();
    let qp = bench.pd.create_qp(&bench.spec(IBV_QPT_RC)).unwrap();
    qp.connect(&bench.path, qp.number()).unwrap();
    for id in 1..=3 {
        qp.post_recv(&mut RecvWr::new(id, &[bench.memory.sge(0, 8)])).unwrap();
    }
    assert_eq!(bench.status(&qp, Op::Send, &[bench.memory.sge(64, 8)]), IBV_WC_SUCCESS);
    assert_eq!(bench.status(&qp, Op::Send, &[bench.memory.sge(64, 9)]), IBV_WC_REM_INV_REQ_ERR);
    let statuses: Vec<_> = bench.receive_cq.wait(3).unwrap().iter().map(|wc| wc.status).collect();
    assert_eq!(statuses, [IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);
    assert!(is_empty(&bench.send_cq));
}

#[test]
fn a_datagram_starts_with_its_network_header_and_needs_the_qkey() {
    let bench = Bench::new();
    let (qp, peer) = bench.pair(IBV_QPT_UD);
    bench.memory.write(0, b"datagram");
    for (index, version_offset, version) in [(0, 0, 0x60), (3, 20, 0x45), (5, 0, 0x60)] {
        let path = bench.context.path_by_gid(1, index).unwrap();
        let (ah, gid) =
            (bench.pd.create_ah(&path.address).unwrap(), bench.context.query_gid(1, index).unwrap());
        peer.post_recv(&mut RecvWr::new(1, &[bench.memory.sge(100, 48)])).unwrap();
        for qkey in [QKEY + 1, QKEY] {
            assert!(is_empty(&bench.receive_cq));
            qp.post_send(&mut SendWr::new(2, Op::Send, &[bench.memory.sge(0, 8)]).to(
                &ah,
                peer.number(),
                qkey,
            ))
            .unwrap();
            assert_eq!(bench.send_cq.wait(1).unwrap()[0].status, IBV_WC_SUCCESS);
        }
        let (wc, buffer) = (bench.receive_cq.wait(1).unwrap()[0], bench.memory.read(100, 48));
        assert_eq!((wc.byte_len, wc.src_qp, wc.wc_flags & IBV_WC_GRH), (48, qp.number(), IBV_WC_GRH));
        assert_eq!(
            (buffer[version_offset], &buffer[36..40], &buffer[40..]),
            (version, &gid[12..], &b"datagram"[..])
        );
    }
}

#[test]
fn completions_survive_a_resize() {
    let mut bench = Bench::new();
    bench.send_cq = bench.context.create_cq(15, None).unwrap();
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    let write = |id| qp.post_send(&mut SendWr::new(id, Op::Write(bench.memory.remote(0)), &[])).unwrap();
    for size in [63, 15, 31, 15] {
        (0..10).for_each(write);
        assert!(bench.send_cq.resize(7).is_err());
        bench.send_cq.resize(size).unwrap();
        (10..15).for_each(write);
        assert!(bench.send_cq.wait(15).unwrap().iter().map(|wc| wc.wr_id).eq(0..15));
    }
}

#[test]
fn many_qps_each_reach_their_own_peer() {
    let bench = Bench::new();
    let mut spec = QpSpec::new(IBV_QPT_RC, &bench.send_cq);
    (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (1, 1);
    // More than the window over which numbers rotate.
    let pairs: Vec<_> = (0..2500).map(|_| bench.pd.connected_pair(&spec, &bench.path).unwrap()).collect();
    for (qp, peer) in &pairs {
        peer.post_recv(&mut RecvWr::new(1, &[])).unwrap();
        qp.post_send(&mut SendWr::new(2, Op::Send, &[]).flags(0)).unwrap();
        assert_eq!(bench.send_cq.wait(1).unwrap()[0].qp_num, peer.number());
    }
}

#[test]
fn a_forked_child_leaves_its_parents_queues_alone() {
    let bench = Bench::new();
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    // SAFETY: the child only makes verbs calls, which the other tests cannot be in, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop((qp, peer));
        let own = Context::open_first().and_then(|context| context.alloc_pd());
        // SAFETY: it ends the child without running the test harness's clean-up.
        unsafe { libc::_exit(own.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: it is our child.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, bench.status(&qp, Op::Write(bench.memory.remote(0)), &[])), (0, IBV_WC_SUCCESS));
    drop(peer);
}

#[test]
fn a_message_beyond_the_ports_limit_fails() {
    let bench = Bench::new();
    let limit = bench.context.query_port(1).unwrap().max_msg_sz as usize;
    let (huge, (qp, _peer)) = (bench.pd.register_new(limit + 1, ALL_ACCESS).unwrap(), bench.pair(IBV_QPT_RC));
    assert_eq!(bench.status(&qp, Op::Write(huge.remote(0)), &[huge.sge(0, limit + 1)]), IBV_WC_LOC_LEN_ERR);
}
