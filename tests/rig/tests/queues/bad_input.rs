//! A wrong call gives an error. It does not crash, write anywhere, or spoil the queue for the next call.

use std::ptr::{null, null_mut};

use ferroce_rig::*;
use libc::{EINVAL, ENOMEM};

on_each_card!(
    wrong_send_requests,
    wrong_builder_calls,
    wrong_builder_targets,
    wrong_receive_requests,
    lengths_whose_sum_overflows,
    posts_to_a_queue_that_the_qp_lacks,
    wrong_polls,
    wrong_sizes,
);

/// Enough calls for a queue's lock to be biased, so that the short paths are tried after the general one.
const ROUNDS: usize = 10;
const COUNTS: [i32; 4] = [-1, i32::MIN, i32::MAX, 1000];

fn write<'a>(rig: &Rig, id: u64, pieces: &'a [Sge]) -> SendWr<'a> {
    SendWr::new(id, Op::Write(rig.memory.remote(4096)), pieces)
}

/// A piece of the rig's memory that claims any length.
fn stretched(rig: &Rig, length: u32) -> Sge<'_> {
    // SAFETY: a provider has to refuse such a piece before it reads it, which is what is tested.
    unsafe { Sge::from_raw(ibv_sge { length, ..rig.memory.sge(0, 0).raw() }) }
}

#[track_caller]
fn assert_untouched(rig: &Rig) {
    assert!(rig.memory.read(4096, MEMORY_BYTES - 4096).iter().all(|&byte| byte == 0));
}

fn wrong_send_requests(card: Card) {
    let rig = Rig::new(card);
    rig.memory.write(0, &pattern(4096, 1));
    let ((qp, _peer), pieces) = (rig.pair(IBV_QPT_RC), [rig.memory.sge(0, 8)]);
    let spoilt = |spoil: &dyn Fn(&mut ibv_send_wr)| {
        let mut wr = write(&rig, 2, &pieces);
        // SAFETY: a provider has to refuse these requests before it follows their pointers.
        spoil(unsafe { wr.raw_mut() });
        wr
    };
    let mut cases = Vec::new();
    for flags in [IBV_SEND_SIGNALED, IBV_SEND_INLINE] {
        let counted = COUNTS.map(|count| spoilt(&|wr| wr.num_sge = count));
        let unlisted = [1, 2].map(|count| spoilt(&|wr| (wr.num_sge, wr.sg_list) = (count, null_mut())));
        let opcodes =
            [IBV_WR_TSO, IBV_WR_DRIVER1, 12, 13, 16, 17, 32, 256, 1 << 31, u32::MAX, IBV_WR_BIND_MW];
        let unknown = opcodes.map(|opcode| spoilt(&|wr| wr.opcode = opcode));
        cases.extend(counted.iter().chain(&unlisted).chain(&unknown).map(|wr| wr.flags(flags)));
    }
    for (case, mut wr) in cases.into_iter().enumerate().cycle().take(ROUNDS * 8) {
        let refusal = qp.post_send(&mut wr).expect_err(&format!("case {case}"));
        assert!(
            matches!(refusal, PostError { code: EINVAL | ENOMEM, index: Some(0) }),
            "{case}: {refusal:?}"
        );
        let mut list = [write(&rig, 1, &[]), wr, write(&rig, 3, &pieces)];
        assert_eq!(qp.post_send(link(&mut list)), Err(PostError { index: Some(1), ..refusal }));
        assert_eq!(rig.take_ids(&rig.send_cq, 1), [1]);
    }
    if card.kinds.contains(&IBV_QPT_UD) {
        let (datagrams, _peer) = rig.pair(IBV_QPT_UD);
        // The first has no address handle, and the second is no operation of UD.
        for mut wr in [SendWr::new(1, Op::Send, &pieces), write(&rig, 2, &pieces)].repeat(ROUNDS) {
            // SAFETY: ferroce refuses both before it follows the address handle.
            unsafe { wr.raw_mut() };
            assert_eq!(datagrams.post_send(&mut wr), Err(PostError { code: EINVAL, index: Some(0) }));
        }
    }
    // SAFETY: a live QP. A null list has no request, and a null `bad_wr` no room for one.
    unsafe {
        let post = (*rig.context.raw()).ops.post_send.unwrap();
        assert_eq!(post(qp.raw(), null_mut(), null_mut()), 0);
        assert_eq!(post(qp.raw(), spoilt(&|wr| wr.opcode = 99).raw_mut(), null_mut()), EINVAL);
    }
    rig.take(&rig.send_cq, 0);
    assert_untouched(&rig);
}

fn wrong_builder_calls(card: Card) {
    let mut rig = Rig::new(card);
    rig.apis.builder = true;
    rig.memory.write(0, &pattern(4096, 1));
    let ((qp, _peer), target) = (rig.pair(IBV_QPT_RC), Op::Write(rig.memory.remote(4096)));
    let (extended, piece) = (qp.extended().unwrap(), rig.memory.sge(0, 8));
    let (raw, start) = (extended.raw(), rig.memory.at(0, 0).cast());
    let halves = [ibv_data_buf { addr: start, length: 1 << 63 }; 2];
    // SAFETY: each is called within a batch, and has to be refused before its pointer is followed.
    let setters: [&dyn Fn(); 8] = unsafe {
        [
            &|| (*raw).wr_set_sge_list.unwrap()(raw, 1, null()),
            &|| (*raw).wr_set_sge_list.unwrap()(raw, usize::MAX, &piece.raw()),
            &|| (*raw).wr_set_sge_list.unwrap()(raw, 1 << 32 | 1, &piece.raw()),
            &|| (*raw).wr_set_inline_data.unwrap()(raw, start, usize::MAX),
            &|| (*raw).wr_set_inline_data.unwrap()(raw, start, 1 << 32 | 8),
            &|| (*raw).wr_set_inline_data_list.unwrap()(raw, 1, null()),
            &|| (*raw).wr_set_inline_data_list.unwrap()(raw, usize::MAX, halves.as_ptr()),
            &|| (*raw).wr_set_inline_data_list.unwrap()(raw, 2, halves.as_ptr()),
        ]
    };
    for (case, setter) in setters.iter().enumerate().cycle().take(ROUNDS * 2) {
        let mut batch = extended.start();
        batch.request(1, IBV_SEND_SIGNALED, target).sge(piece).request(2, IBV_SEND_SIGNALED, target);
        setter();
        batch.request(3, IBV_SEND_SIGNALED, target).sge(piece);
        assert!(matches!(errno(batch.complete()), Err(EINVAL | ENOMEM)), "case {case}");
        extended.start().request(4, IBV_SEND_SIGNALED, target).sge(piece);
        assert_eq!(rig.run(&qp, Work::new(5, target, &[])).status, IBV_WC_SUCCESS);
    }
    let (batch, ibv_sge { addr, length, lkey }) = (extended.start(), piece.raw());
    // SAFETY: it is called within a batch, and ferroce refuses data that has no request.
    unsafe { (*raw).wr_set_sge.unwrap()(raw, lkey, addr, length) };
    assert_eq!(errno(batch.complete()), Err(EINVAL), "data without a request");
    assert_untouched(&rig);
}

fn wrong_builder_targets(card: Card) {
    let mut rig = Rig::new(card);
    rig.apis.builder = true;
    let ((connected, _peer), piece) = (rig.pair(IBV_QPT_RC), rig.memory.sge(0, 8));
    let mut batch = connected.extended().unwrap().start();
    batch.request(1, IBV_SEND_SIGNALED, Op::Send).to_srq(1).sge(piece);
    assert_eq!(errno(batch.complete()), Err(EINVAL), "a target on a connected QP");
    if !card.kinds.contains(&IBV_QPT_UD) {
        return;
    }
    let ((qp, peer), address) = (rig.pair(IBV_QPT_UD), rig.pd.create_ah(&rig.path.address).unwrap());
    let (extended, qpn) = (qp.extended().unwrap(), peer.number());
    let raw = extended.raw();
    let mistakes: [&dyn Fn(&mut Batch); 4] = [
        &|_| {},
        &|batch| _ = batch.to_srq(1),
        // SAFETY: it is called within a batch, and has to be refused before its pointer is followed.
        &|_| unsafe { (*raw).wr_set_ud_addr.unwrap()(raw, null_mut(), qpn, QKEY) },
        &|batch| _ = batch.to(&address, qpn, QKEY).to(&address, qpn, QKEY),
    ];
    for (case, mistake) in mistakes.iter().enumerate() {
        let mut batch = extended.start();
        mistake(batch.request(0x77, IBV_SEND_SIGNALED, Op::Send).sge(piece));
        batch.request(2, IBV_SEND_SIGNALED, Op::Send).to(&address, qpn, QKEY).sge(piece);
        assert_eq!(errno(batch.complete()), Err(EINVAL), "case {case}");
        assert!(explanation().contains("SEND (wr_id 0x77)"), "case {case}: {}", explanation());
        let sent = rig.run(&qp, Work { to: Some((&address, qpn)), ..Work::new(3, Op::Send, &[piece]) });
        assert_eq!((sent.wr_id, sent.status), (3, IBV_WC_SUCCESS));
    }
}

/// The NIC may have fetched any block that ever lost its stamp, and would run it as part of a later WQE.
#[test]
fn a_refused_request_leaves_mlx4s_stamps() {
    for rig in Rig::with_each_api(Card::CX3) {
        let ((qp, _peer), target) = (rig.pair(IBV_QPT_RC), Op::Write(rig.memory.remote(4096)));
        let (good, ring) = ([rig.memory.sge(0, 8); 4], layout(&qp).send);
        let bad = [good[0], good[1], good[2], stretched(&rig, 1 << 31)];
        for slot in 0..ROUNDS as u64 {
            assert_eq!(rig.post(&qp, &[Work::new(1, target, &bad)]), Err(EINVAL));
            assert_eq!(peek(ring.address + slot * u64::from(ring.entry_bytes) + 64, 4), [0xff; 4]);
            assert_eq!(rig.run(&qp, Work::new(2, target, &good)).status, IBV_WC_SUCCESS);
        }
    }
}

fn wrong_receive_requests(card: Card) {
    let rig = Rig::new(card);
    let (srq, pieces) = (rig.pd.create_srq(64, 2).unwrap(), [rig.memory.sge(4096, 8)]);
    for shared in [None, Some(&srq)] {
        let spec = QpSpec { srq: shared.cloned(), ..rig.spec(IBV_QPT_RC) };
        let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
        let post =
            |list: List<RecvWr>| if shared.is_some() { srq.post_recv(list) } else { peer.post_recv(list) };
        let cases = COUNTS.map(|count| (count, false)).into_iter().chain([(1, true), (2, true)]);
        for (count, is_null) in cases.cycle().take(ROUNDS * 2) {
            let mut wr = RecvWr::new(2, &pieces);
            // SAFETY: a provider has to refuse the request before it follows its pointer.
            let raw = unsafe { wr.raw_mut() };
            (raw.num_sge, raw.sg_list) = (count, if is_null { null_mut() } else { raw.sg_list });
            let refusal = post((&mut wr).into()).unwrap_err();
            assert!(matches!(refusal, PostError { code: EINVAL | ENOMEM, index: Some(0) }), "{refusal:?}");
            let mut list = [RecvWr::new(1, &pieces), wr, RecvWr::new(3, &pieces)];
            assert_eq!(post(link(&mut list)), Err(PostError { index: Some(1), ..refusal }));
            rig.run(&qp, Work::new(4, Op::Send, &[]));
            assert_eq!(rig.take_ids(&rig.receive_cq, 1), [1]);
        }
        // SAFETY: live queues, and a null list has no request.
        unsafe {
            let operations = &(*rig.context.raw()).ops;
            assert_eq!(operations.post_recv.unwrap()(peer.raw(), null_mut(), null_mut()), 0);
            assert_eq!(operations.post_srq_recv.unwrap()(srq.raw(), null_mut(), null_mut()), 0);
        }
    }
}

/// The pieces add up to 8 bytes in 32 bits. Without inline data the provider may accept the request, and the NIC must then fail it.
fn lengths_whose_sum_overflows(card: Card) {
    for rig in Rig::with_each_api(card) {
        rig.memory.write(0, &pattern(4096, 1));
        let target = Op::Write(rig.memory.remote(4096));
        for lengths in [[u32::MAX, 9, 0], [1 << 31, 1 << 31, 8], [0x6000_0000, 0x6000_0000, 0x4000_0008]] {
            let (qp, _peer) = rig.pair(IBV_QPT_RC);
            let pieces = lengths.map(|length| stretched(&rig, length));
            let inline = Work { flags: IBV_SEND_INLINE, ..Work::new(1, target, &pieces) };
            (0..ROUNDS).for_each(|_| assert!(matches!(rig.post(&qp, &[inline]), Err(EINVAL | ENOMEM))));
            match rig.post(&qp, &[Work::new(2, target, &pieces)]) {
                Ok(()) => assert_ne!(rig.take(&rig.send_cq, 1)[0].status, IBV_WC_SUCCESS, "{lengths:x?}"),
                Err(code) => assert_eq!(code, EINVAL),
            }
            hold(&SPY.faults).clear();
            assert_untouched(&rig);
        }
    }
}

fn posts_to_a_queue_that_the_qp_lacks(card: Card) {
    let rig = Rig::new(card);
    let (plain, pieces) = (rig.spec(IBV_QPT_RC), [rig.memory.sge(0, 8)]);
    let sized = |max_send_wr, max_recv_wr| QpSpec {
        cap: ibv_qp_cap { max_send_wr, max_recv_wr, ..plain.cap },
        ..plain.clone()
    };
    let shared = QpSpec { srq: Some(rig.pd.create_srq(4, 1).unwrap()), ..plain.clone() };
    let mut specs = vec![shared, sized(0, 4), sized(4, 0)];
    if rig.context.query_device().unwrap().device_cap_flags & IBV_DEVICE_XRC != 0 {
        specs.push(QpSpec { kind: IBV_QPT_XRC_SEND, ..plain.clone() });
        let xrcd = Some(rig.context.open_xrcd().unwrap());
        specs.push(QpSpec { kind: IBV_QPT_XRC_RECV, xrcd, ..plain.clone() });
    }
    for spec in specs {
        // A driver may refuse an empty queue, or round it up.
        let qp = match errno(rig.pd.create_qp(&spec)) {
            Err(EINVAL) if spec.cap.max_send_wr * spec.cap.max_recv_wr == 0 => continue,
            outcome => outcome.unwrap(),
        };
        let receives = spec.kind == IBV_QPT_RC && spec.srq.is_none() && qp.cap.max_recv_wr != 0;
        let sends = spec.kind != IBV_QPT_XRC_RECV && qp.cap.max_send_wr != 0;
        qp.connect(&rig.path, qp.number()).unwrap();
        for pieces in [&pieces[..], &[]].repeat(ROUNDS) {
            assert!(receives || qp.post_recv(&mut RecvWr::new(1, pieces)).is_err());
            assert!(sends || qp.post_send(&mut write(&rig, 2, pieces)).is_err());
        }
    }
    let unready = rig.pd.create_qp(&plain).unwrap();
    (0..ROUNDS).for_each(|_| assert!(unready.post_send(&mut write(&rig, 3, &pieces)).is_err()));
    rig.take(&rig.send_cq, 0);
}

fn wrong_polls(card: Card) {
    let rig = Rig::new(card);
    let (qp, _peer) = rig.pair(IBV_QPT_RC);
    qp.post_send(&mut write(&rig, 1, &[])).unwrap();
    let (cq, room) = (rig.send_cq.raw(), rig.memory.at(4096, 4096).cast());
    // SAFETY: a live CQ, and no call may write a completion.
    unsafe {
        let (poll, extended) = ((*rig.context.raw()).ops.poll_cq.unwrap(), cq.cast::<ibv_cq_ex>());
        assert_eq!([0, -1, i32::MIN].map(|count| poll(cq, count, room)), [0; 3]);
        assert_eq!(poll(cq, 1, null_mut()), -EINVAL);
        assert_eq!((*extended).start_poll.unwrap()(extended, &mut ibv_poll_cq_attr { comp_mask: 1 }), EINVAL);
        (*extended).end_poll.unwrap()(extended);
    }
    assert_eq!(rig.take_ids(&rig.send_cq, 1), [1]);
    assert_untouched(&rig);
}

fn wrong_sizes(card: Card) {
    let rig = Rig::new(card);
    for size in [u32::MAX, u32::MAX - 15, 1 << 31, i32::MAX as u32, 1 << 30, 1 << 28] {
        assert_eq!(errno(rig.context.create_cq(size as i32, None)).unwrap_err(), EINVAL, "{size}");
        assert!(matches!(errno(rig.send_cq.resize(size as i32)), Err(EINVAL | libc::EOPNOTSUPP)), "{size}");
        for (requests, sges) in [(size, 1), (1, size), (size, size)] {
            assert_eq!(errno(rig.pd.create_srq(requests, sges)).unwrap_err(), EINVAL, "{requests}, {sges}");
        }
        let cap = rig.spec(IBV_QPT_RC).cap;
        for cap in [
            ibv_qp_cap { max_send_wr: size, ..cap },
            ibv_qp_cap { max_recv_wr: size, ..cap },
            ibv_qp_cap { max_send_sge: size, ..cap },
            ibv_qp_cap { max_recv_sge: size, ..cap },
            ibv_qp_cap { max_inline_data: size, ..cap },
        ] {
            match errno(rig.pd.create_qp(&QpSpec { cap, ..rig.spec(IBV_QPT_RC) })) {
                // hns grants as much inline data as it can.
                Ok(qp) => assert!(cap.max_inline_data == size && qp.cap.max_inline_data <= 1024, "{cap:?}"),
                Err(code) => assert_eq!(code, EINVAL, "{cap:?}"),
            }
        }
    }
}
