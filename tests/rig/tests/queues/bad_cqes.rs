//! A CQE is input. The tests change one after the device has written it, and before the poll.

use std::mem::offset_of;

use ferroce_kernel_abi::hns;
use ferroce_rig::*;

on_each_card!(
    an_unknown_qp_or_index_is_an_error,
    an_aborted_request_cannot_complete,
    an_srq_slot_without_a_request_is_an_error,
    a_receive_that_was_not_posted_is_an_error
);

fn an_unknown_qp_or_index_is_an_error(card: Card) {
    for rig in Rig::with_each_api(card) {
        for (byte, bits) in [(card.qpn_byte, 0x80), (card.index_byte, 0x0c)] {
            let (qp, _peer) = rig.pair(IBV_QPT_RC);
            let write = |id| rig.post(&qp, &[Work::new(id, Op::Write(rig.memory.remote(0)), &[])]).unwrap();
            (1..=2).for_each(write);
            // SAFETY: the address is in the CQ's ring.
            unsafe { spoil(newest_cqe(&qp, 0) + byte as u64, bits) };
            write(3);
            let poll =
                |room| rig.poll(&rig.send_cq, room).map(|found| found.iter().map(|wc| wc.wr_id).collect());
            // `ibv_poll_cq` has one result for all that it finds, and must not lose the first completion.
            assert_eq!(poll(if rig.apis.sessions { 1 } else { 8 }), Ok(vec![1]));
            assert_eq!(poll(8), Err(PollError(-2)));
            assert!(explanation().contains("a CQE names a QP or a request"), "{}", explanation());
            assert_eq!(poll(8), Ok(vec![3]));
        }
    }
}

/// The next slot has a WQE and a `wr_id`, but its batch was given up.
fn an_aborted_request_cannot_complete(card: Card) {
    let rig = Rig::with_each_api(card).find(|rig| rig.apis.builder).unwrap();
    let (qp, _peer) = rig.pair(IBV_QPT_RC);
    let write = Work::new(1, Op::Write(rig.memory.remote(0)), &[]);
    rig.post(&qp, &[write]).unwrap();
    let extended = qp.extended().unwrap();
    let mut batch = extended.start();
    write.build(&mut batch);
    drop(batch);
    // SAFETY: the address is in the CQ's ring.
    unsafe { spoil(newest_cqe(&qp, 0) + card.index_byte as u64, 1) };
    assert_eq!(rig.poll(&rig.send_cq, 8).err(), Some(PollError(-2)));
}

fn an_srq_slot_without_a_request_is_an_error(card: Card) {
    for rig in Rig::with_each_api(card) {
        for bits in [0x04, 0x80] {
            let srq = rig.pd.create_srq(7, 1).unwrap();
            let spec = QpSpec { srq: Some(srq.clone()), ..rig.spec(IBV_QPT_RC) };
            let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
            srq.post_recv(&mut RecvWr::new(1, &[rig.memory.sge(64, 8)])).unwrap();
            rig.run(&qp, Work::new(2, Op::Send, &[rig.memory.sge(0, 8)]));
            // SAFETY: the address is in the CQ's ring.
            unsafe { spoil(newest_cqe(&peer, 1) + card.index_byte as u64, bits) };
            assert_eq!(rig.poll(&rig.receive_cq, 8).err(), Some(PollError(-2)));
        }
    }
}

/// A CQE is given to another QP at the same index. That is sound only if the other QP has a receive too.
fn a_receive_that_was_not_posted_is_an_error(card: Card) {
    let low_byte = if card.model.starts_with("hip") { card.qpn_byte - 1 } else { card.qpn_byte + 1 };
    for (rig, has_receive) in
        [false, true].into_iter().flat_map(|has| Rig::with_each_api(card).map(move |rig| (rig, has)))
    {
        let mut candidates = std::iter::repeat_with(|| (rig.pair(IBV_QPT_RC), rig.pair(IBV_QPT_RC).1));
        let ((qp, peer), other) =
            candidates.find(|((_, peer), other)| peer.number() ^ other.number() < 0x100).unwrap();
        let room = [rig.memory.sge(256, 200)];
        peer.post_recv(&mut RecvWr::new(1, &room)).unwrap();
        if has_receive {
            other.post_recv(&mut RecvWr::new(7, &room)).unwrap();
        }
        rig.run(&qp, Work::new(2, Op::Send, &[rig.memory.sge(0, 200)]));
        // SAFETY: the address is in the CQ's ring.
        unsafe { spoil(newest_cqe(&peer, 1) + low_byte as u64, (peer.number() ^ other.number()) as u8) };
        let found = rig.poll(&rig.receive_cq, 8).map(|found| found[0].wr_id);
        assert_eq!(found, if has_receive { Ok(7) } else { Err(PollError(-2)) });
    }
}

/// hip08 never puts a message over its WQE, so no copy of the SGEs is kept. Were a CQE that says so believed, the
/// message would name its own destination.
#[test]
fn data_in_a_wqe_is_an_error_unless_it_was_agreed() {
    for rig in Rig::with_each_api(Card::HIP08) {
        let (qp, peer) = rig.pair(IBV_QPT_RC);
        peer.post_recv(&mut RecvWr::new(1, &[rig.memory.sge(64, 8)])).unwrap();
        rig.run(&qp, Work::new(2, Op::Send, &[rig.memory.sge(0, 8)]));
        // SAFETY: the address is in the CQ's ring.
        unsafe {
            spoil(newest_cqe(&peer, 1) + offset_of!(hns::Cqe, kind) as u64, hns::cqe_kind::DATA_IN_WQE)
        };
        assert_eq!(rig.poll(&rig.receive_cq, 8).err(), Some(PollError(-2)));
    }
}

/// Words 8 and 12 to 15 of error CQEs that ConnectX cards wrote, from SPDK's issue 961 and libfabric's
/// issue 4283. The other words were zero.
const REAL_ERRORS: [([u32; 5], ibv_wc_status, u32); 2] = [
    ([0xb3, 0, 0x9300_5204, 0x0a00_19a1, 0xc092_1cd2], IBV_WC_LOC_PROT_ERR, 0x52),
    ([0x02, 0, 0x0000_8813, 0x1001_2abe, 0x0dd0_c1d3], IBV_WC_REM_ACCESS_ERR, 0x88),
];

/// Only the QP number is replaced. The queues are brought to the index and the lap that the card named.
#[test]
fn error_cqes_of_real_cards_are_decoded() {
    for rig in Rig::with_each_api(Card::CX5) {
        for (given, status, vendor_err) in REAL_ERRORS {
            let ((qp, _peer), (other, _its_peer)) = (rig.pair(IBV_QPT_RC), rig.pair(IBV_QPT_RC));
            let write = Work::new(0, Op::Write(rig.memory.remote(0)), &[]);
            for _ in 0..(given[4] >> 16) % layout(&qp).send.entries {
                rig.run(&qp, write);
            }
            let lap = || Some(layout(&qp).completions[0]).map(|cq| cq.next / cq.entries % 2);
            while lap() != Some(given[4] & 1) {
                rig.run(&other, write);
            }
            rig.post(&qp, &[Work { id: 77, ..write }]).unwrap();
            let mut words = [0; 16];
            [words[8], words[12], words[13], words[14], words[15]] = given;
            words[14] = words[14] & 0xff00_0000 | qp.number();
            // SAFETY: the address is in the CQ's ring.
            unsafe { poke(newest_cqe(&qp, 0), words.map(u32::to_be_bytes).as_flattened()) };
            let got = rig.take(&rig.send_cq, 1)[0];
            assert_eq!(
                (got.wr_id, got.status, got.vendor_err, got.qp_num),
                (77, status, vendor_err, qp.number())
            );
        }
    }
}
