//! Every operation moves the right bytes and no others, through each posting and each polling API.

use ferroce_rig::*;

on_each_card!(
    sends_and_writes,
    reads,
    atomics,
    datagrams,
    shared_receives,
    windows_work_where_they_are_advertised,
    short_messages_are_copied_by_the_poll,
    an_error_flushes_the_rest_in_order,
);

const SOURCE: usize = 0;
const TARGET: usize = 16384;
/// How much of the target a test looks at.
const WATCHED: usize = 6000;
const WORD: u32 = 0x1234_5678;

/// The lengths of a request's pieces, and whether it is inline. The longest is above the MTU.
const SHAPES: [(&[usize], bool); 10] = [
    (&[], false),
    (&[1], false),
    (&[5000], false),
    (&[7, 64], false),
    (&[9, 0, 300, 33], false),
    (&[0], true),
    (&[12], true),
    (&[33], true),
    (&[100], true),
    (&[3, 0, 50, 47], true),
];

/// The layouts of a request that a QP takes, up to a length. hip08 grants less inline data than the rig asks for.
fn shapes(qp: &Qp, most: usize) -> impl Iterator<Item = &'static (&'static [usize], bool)> {
    let most_inline = qp.cap.max_inline_data as usize;
    assert!(most_inline >= 32);
    SHAPES.iter().filter(move |(lengths, inline)| {
        lengths.iter().sum::<usize>() <= if *inline { most_inline } else { most }
    })
}

/// Pieces with a gap after each, from `start` on.
fn pieces<'a>(rig: &'a Rig, start: usize, lengths: &[usize]) -> Vec<Sge<'a>> {
    let place =
        |at: &mut usize, &length| Some(rig.memory.sge(std::mem::replace(at, *at + length + 3), length));
    lengths.iter().scan(start, place).collect()
}

fn contents(rig: &Rig, pieces: &[Sge]) -> Vec<u8> {
    let offset = |piece: &Sge| piece.raw().addr as usize - rig.memory.at(0, 0) as usize;
    pieces.iter().flat_map(|piece| rig.memory.read(offset(piece), piece.raw().length as usize)).collect()
}

fn refill(rig: &Rig, seed: u64) {
    rig.memory.write(SOURCE, &pattern(WATCHED, seed));
    rig.memory.write(TARGET, &[0; WATCHED]);
}

/// Checks that `message` is at the start of `pieces`, and that nothing else of the target has changed.
#[track_caller]
fn assert_arrived(rig: &Rig, pieces: &[Sge], message: &[u8]) {
    assert!(contents(rig, pieces).starts_with(message), "the {} bytes differ", message.len());
    assert_eq!(rig.memory.read(TARGET, WATCHED).iter().filter(|&&byte| byte != 0).count(), message.len());
}

fn flags(inline: bool) -> u32 {
    IBV_SEND_SIGNALED | if inline { IBV_SEND_INLINE } else { 0 }
}

fn sends_and_writes(card: Card) {
    for rig in Rig::with_each_api(card) {
        for &kind in card.kinds.iter().filter(|&&kind| kind != IBV_QPT_UD) {
            let ((qp, peer), target) = (rig.pair(kind), rig.memory.remote(TARGET));
            let (scattered, whole) = (pieces(&rig, TARGET, &[5, 20, 5000]), pieces(&rig, TARGET, &[5000]));
            let operations = [
                (Op::Send, IBV_WC_SEND, Some((IBV_WC_RECV, None))),
                (Op::SendImmediate(WORD), IBV_WC_SEND, Some((IBV_WC_RECV, Some(WORD)))),
                (Op::Write(target), IBV_WC_RDMA_WRITE, None),
                (
                    Op::WriteImmediate(target, WORD),
                    IBV_WC_RDMA_WRITE,
                    Some((IBV_WC_RECV_RDMA_WITH_IMM, Some(WORD))),
                ),
            ];
            let cases =
                shapes(&qp, usize::MAX).flat_map(|shape| operations.map(|operation| (operation, shape)));
            for (id, ((op, sent_as, received_as), &(lengths, inline))) in (1..).zip(cases) {
                println!("type {kind}, {op:?}, {lengths:?}, inline {inline}");
                refill(&rig, id);
                let source = pieces(&rig, SOURCE, lengths);
                let message = contents(&rig, &source);
                if received_as.is_some() {
                    peer.post_recv(&mut RecvWr::new(!id, &scattered)).unwrap();
                }
                let sent = rig.run(&qp, Work { flags: flags(inline), ..Work::new(id, op, &source) });
                assert_eq!((sent.status, sent.opcode), (IBV_WC_SUCCESS, sent_as));
                if let Some((opcode, word)) = received_as {
                    let got = rig.take(&rig.receive_cq, 1)[0];
                    assert_eq!((got.wr_id, got.status, got.opcode), (!id, IBV_WC_SUCCESS, opcode));
                    assert_eq!((got.qp_num, got.byte_len), (peer.number(), message.len() as u32));
                    assert_eq!((got.wc_flags & IBV_WC_WITH_IMM != 0).then(|| immediate(&got)), word);
                }
                assert_arrived(&rig, if sent_as == IBV_WC_SEND { &scattered } else { &whole }, &message);
            }
        }
    }
}

fn reads(card: Card) {
    for rig in Rig::with_each_api(card) {
        // With every request signaled, ConnectX-5 returns short answers inside the CQE.
        for signal_all in [false, true] {
            let spec = QpSpec { signal_all, ..rig.spec(IBV_QPT_RC) };
            let (qp, _peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
            for (id, (lengths, _)) in (1..).zip(SHAPES.iter().chain(&SHAPES)) {
                refill(&rig, id);
                let (sink, length) = (pieces(&rig, TARGET, lengths), lengths.iter().sum());
                let read = rig.run(&qp, Work::new(id, Op::Read(rig.memory.remote(SOURCE)), &sink));
                assert_eq!((read.status, read.opcode), (IBV_WC_SUCCESS, IBV_WC_RDMA_READ));
                assert_eq!(read.byte_len, length as u32);
                assert_arrived(&rig, &sink, &pattern(length, id));
            }
        }
    }
}

fn atomics(card: Card) {
    for rig in Rig::with_each_api(card) {
        for signal_all in [false, true] {
            let spec = QpSpec { signal_all, ..rig.spec(IBV_QPT_RC) };
            let (qp, _peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
            let (target, answer) = (rig.memory.remote(TARGET), [rig.memory.sge(SOURCE, 8)]);
            let word = |offset| u64::from_ne_bytes(rig.memory.read(offset, 8).try_into().unwrap());
            for round in 0..6 {
                let (old, new) = (word(TARGET), 0x0102_0304_0506_0708 << round);
                for (op, opcode, before, after) in [
                    (Op::CompareSwap { target, compare: old ^ 1, swap: new }, IBV_WC_COMP_SWAP, old, old),
                    (Op::CompareSwap { target, compare: old, swap: new }, IBV_WC_COMP_SWAP, old, new),
                    (Op::FetchAdd(target, 0x1_0000_00ff), IBV_WC_FETCH_ADD, new, new + 0x1_0000_00ff),
                ] {
                    rig.memory.write(SOURCE, &[0xee; 8]);
                    let done = rig.run(&qp, Work::new(round, op, &answer));
                    assert_eq!((done.status, done.opcode, done.byte_len), (IBV_WC_SUCCESS, opcode, 8));
                    assert_eq!((word(SOURCE), word(TARGET)), (before, after), "{op:?}");
                }
            }
        }
    }
}

fn datagrams(card: Card) {
    for rig in Rig::with_each_api(card) {
        if !card.kinds.contains(&IBV_QPT_UD) {
            assert!(rig.pd.create_qp(&rig.spec(IBV_QPT_UD)).is_err());
            continue;
        }
        let ((qp, peer), address) = (rig.pair(IBV_QPT_UD), rig.pd.create_ah(&rig.path.address).unwrap());
        let (header, body) = (rig.memory.sge(2 * TARGET, 40), pieces(&rig, TARGET, &[20, 1000]));

        let cases = shapes(&qp, 1000).flat_map(|shape| [(None, shape), (Some(WORD), shape)]);
        for (id, (word, &(lengths, inline))) in (1..).zip(cases) {
            refill(&rig, id);
            let (source, to) = (pieces(&rig, SOURCE, lengths), Some((&address, peer.number())));
            let (message, op) = (contents(&rig, &source), word.map_or(Op::Send, Op::SendImmediate));
            peer.post_recv(&mut RecvWr::new(!id, &[header, body[0], body[1]])).unwrap();
            let sent = rig.run(&qp, Work { flags: flags(inline), to, ..Work::new(id, op, &source) });
            assert_eq!((sent.status, sent.opcode), (IBV_WC_SUCCESS, IBV_WC_SEND));
            let got = rig.take(&rig.receive_cq, 1)[0];
            assert_eq!((got.wr_id, got.status, got.src_qp), (!id, IBV_WC_SUCCESS, qp.number()));
            assert_eq!((got.byte_len, got.wc_flags & IBV_WC_GRH), (40 + message.len() as u32, IBV_WC_GRH));
            assert_eq!((got.wc_flags & IBV_WC_WITH_IMM != 0).then(|| immediate(&got)), word);
            assert_arrived(&rig, &body, &message);
        }
    }
}

fn shared_receives(card: Card) {
    for rig in Rig::with_each_api(card) {
        let srq = rig.pd.create_srq(7, 2).unwrap();
        let spec = QpSpec { srq: Some(srq.clone()), ..rig.spec(IBV_QPT_RC) };
        let pairs = [(); 2].map(|()| rig.pd.connected_pair(&spec, &rig.path).unwrap());
        let buffer = |id: u64| pieces(&rig, TARGET + id as usize % 5 * 200, &[10, 100]);
        (0..4).for_each(|id| srq.post_recv(&mut RecvWr::new(id, &buffer(id))).unwrap());
        for id in 0..40 {
            refill(&rig, id);
            srq.post_recv(&mut RecvWr::new(id + 4, &buffer(id + 4))).unwrap();
            let ((qp, peer), length) = (&pairs[id as usize % 2], 1 + id as usize * 11 % 110);
            rig.run(qp, Work::new(id, Op::Send, &[rig.memory.sge(SOURCE, length)]));
            let got = rig.take(&rig.receive_cq, 1)[0];
            assert_eq!((got.wr_id, got.qp_num, got.byte_len), (id, peer.number(), length as u32));
            assert_arrived(&rig, &buffer(id), &pattern(length, id));
        }
    }
}

fn windows_work_where_they_are_advertised(card: Card) {
    for rig in Rig::with_each_api(card) {
        let advertised = rig.context.query_device().unwrap().device_cap_flags
            & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
        if advertised == 0 {
            assert_eq!(errno(rig.pd.alloc_mw(IBV_MW_TYPE_2)).unwrap_err(), libc::EOPNOTSUPP);
            continue;
        }
        let mut spec = rig.spec(IBV_QPT_RC);
        if rig.apis.builder {
            spec.send_ops |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
        }
        for remotely in [false, true] {
            refill(&rig, 1);
            let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
            let (window, region) = (rig.pd.alloc_mw(IBV_MW_TYPE_2).unwrap(), rig.memory.clone());
            let (rkey, access) = (window.rkey() ^ 0x33, IBV_ACCESS_REMOTE_WRITE);
            let binding = Binding { window, rkey, region, offset: TARGET, length: 64, access };
            let outcome = |qp, op, pieces: &[Sge]| {
                let done = rig.run(qp, Work::new(1, op, pieces));
                (done.status == IBV_WC_SUCCESS).then_some(done.opcode).ok_or(done.status)
            };
            let (write, source) =
                (Op::Write(Remote { rkey, ..rig.memory.remote(TARGET) }), [rig.memory.sge(SOURCE, 64)]);
            assert_eq!(outcome(&peer, Op::Bind(&binding), &[]), Ok(IBV_WC_BIND_MW));
            assert_eq!(outcome(&qp, write, &source), Ok(IBV_WC_RDMA_WRITE));
            assert_arrived(&rig, &[rig.memory.sge(TARGET, 64)], &pattern(64, 1));
            if remotely {
                peer.post_recv(&mut RecvWr::new(2, &[])).unwrap();
                assert_eq!(outcome(&qp, Op::SendInvalidate(rkey), &[]), Ok(IBV_WC_SEND));
                let got = rig.take(&rig.receive_cq, 1)[0];
                assert_eq!((got.wc_flags & IBV_WC_WITH_INV, immediate(&got)), (IBV_WC_WITH_INV, rkey));
            } else {
                assert_eq!(outcome(&peer, Op::LocalInvalidate(rkey), &[]), Ok(IBV_WC_LOCAL_INV));
            }
            assert_eq!(outcome(&qp, write, &source), Err(IBV_WC_REM_ACCESS_ERR));
        }
    }
}

/// The buffer must be untouched before the poll, which shows that the provider copied the bytes and not the NIC.
fn short_messages_are_copied_by_the_poll(card: Card) {
    for rig in Rig::with_each_api(card) {
        let mut spec = rig.spec(IBV_QPT_RC);
        spec.cap.max_recv_sge = 2;
        let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
        assert_eq!(layout(&peer).completions[1].entry_bytes, card.cqe_bytes);
        let sink = pieces(&rig, TARGET, &[3, 100]);
        for length in 1..=70 {
            refill(&rig, length as u64);
            peer.post_recv(&mut RecvWr::new(1, &sink)).unwrap();
            rig.run(&qp, Work::new(2, Op::Send, &[rig.memory.sge(SOURCE, length)]));
            assert_eq!(rig.memory.read(TARGET, 1) == [0], length <= card.copied_bytes, "{length} bytes");
            assert_eq!(rig.take(&rig.receive_cq, 1)[0].byte_len, length as u32);
            assert_arrived(&rig, &sink, &pattern(length, length as u64));
        }
    }
}

fn an_error_flushes_the_rest_in_order(card: Card) {
    for rig in Rig::with_each_api(card) {
        let ((qp, _peer), good) = (rig.pair(IBV_QPT_RC), rig.memory.remote(TARGET));
        let (source, bad) = ([rig.memory.sge(SOURCE, 8)], Remote { rkey: good.rkey ^ 1, ..good });
        qp.post_recv(&mut RecvWr::new(9, &source)).unwrap();
        let unsignaled = |id, target| Work { flags: 0, ..Work::new(id, Op::Write(target), &source) };
        rig.post(&qp, &[unsignaled(1, good), unsignaled(2, bad), unsignaled(3, good)]).unwrap();
        let outcomes =
            |cq, count| rig.take(cq, count).iter().map(|wc| (wc.wr_id, wc.status)).collect::<Vec<_>>();
        assert_eq!(outcomes(&rig.send_cq, 2), [(2, IBV_WC_REM_ACCESS_ERR), (3, IBV_WC_WR_FLUSH_ERR)]);
        assert_eq!(outcomes(&rig.receive_cq, 1), [(9, IBV_WC_WR_FLUSH_ERR)]);
    }
}
