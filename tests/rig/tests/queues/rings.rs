//! Rings that wrap, fill up and are resized.

use ferroce_rig::*;

on_each_card!(
    requests_of_every_size_lap_small_rings,
    a_full_queue_refuses_until_it_is_polled,
    a_resize_keeps_what_waits,
    counters_of_sixteen_bits_wrap,
);

/// Inline data of each length makes WQEs of each size, so that some straddle the ring's end.
fn requests_of_every_size_lap_small_rings(card: Card) {
    for mut rig in Rig::with_each_api(card) {
        [rig.send_cq, rig.receive_cq] = [(); 2].map(|()| create_cq(&rig.context, 4).unwrap());
        let mut spec = rig.spec(IBV_QPT_RC);
        (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (4, 4);
        let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
        let (length, place) = (
            |id: u64| (id * 37 % (u64::from(qp.cap.max_inline_data).min(100) + 1)) as usize,
            |id: u64| id as usize % 3 * 128,
        );
        for first in (0..600).step_by(3) {
            let ids = [first, first + 1, first + 2];
            let sources = ids.map(|id| [rig.memory.sge(place(id), length(id))]);
            for id in ids {
                rig.memory.write(place(id), &pattern(length(id), id));
                peer.post_recv(&mut RecvWr::new(id, &[rig.memory.sge(1024 + place(id), 128)])).unwrap();
            }
            let flags = [IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_SEND_INLINE | IBV_SEND_SIGNALED];
            let list =
                [0, 1, 2].map(|at| Work { flags: flags[at], ..Work::new(ids[at], Op::Send, &sources[at]) });
            rig.post(&qp, &list).unwrap();
            assert_eq!(rig.take_ids(&rig.send_cq, 2), ids[1..]);
            assert_eq!(rig.take_ids(&rig.receive_cq, 3), ids);
            for id in ids {
                assert_eq!(rig.memory.read(1024 + place(id), length(id)), pattern(length(id), id), "{id}");
            }
        }
        let rings = layout(&qp);
        assert!([rings.send, rings.completions[0]].iter().all(|ring| ring.next > 4 * ring.entries));
    }
}

fn a_full_queue_refuses_until_it_is_polled(card: Card) {
    for rig in Rig::with_each_api(card) {
        let (qp, peer) = rig.pair(IBV_QPT_RC);
        let (sends, receives) = (u64::from(qp.cap.max_send_wr), u64::from(peer.cap.max_recv_wr));
        let write = |id| rig.post(&qp, &[Work::new(id, Op::Write(rig.memory.remote(0)), &[])]);
        let receive = |id| peer.post_recv(&mut RecvWr::new(id, &[])).map_err(|error| error.code);
        for _ in 0..3 {
            assert_eq!(((0..sends).try_for_each(write), write(sends)), (Ok(()), Err(libc::ENOMEM)));
            assert_eq!(rig.take_ids(&rig.send_cq, sends as usize), Vec::from_iter(0..sends));
            assert_eq!(((0..receives).try_for_each(receive), receive(receives)), (Ok(()), Err(libc::ENOMEM)));
            (0..receives).for_each(|id| assert_eq!(rig.run(&qp, Work::new(id, Op::Send, &[])).status, 0));
            assert_eq!(rig.take_ids(&rig.receive_cq, receives as usize), Vec::from_iter(0..receives));
        }
    }
}

fn a_resize_keeps_what_waits(card: Card) {
    for rig in Rig::with_each_api(card) {
        let (qp, _peer) = rig.pair(IBV_QPT_RC);
        let write = |id| rig.post(&qp, &[Work::new(id, Op::Write(rig.memory.remote(0)), &[])]).unwrap();
        for entries in [15, 100, 15, 31, 600, 15, 15, 200] {
            (0..7).for_each(write);
            // hns cannot resize.
            let refusal = card.model.starts_with("hip").then_some(libc::EOPNOTSUPP);
            assert_eq!(errno(rig.send_cq.resize(entries)).err(), refusal);
            assert!(refusal.is_some() || rig.send_cq.capacity() >= entries);
            (7..13).for_each(write);
            assert_eq!(rig.take_ids(&rig.send_cq, 13), Vec::from_iter(0..13));
        }
    }
}

fn counters_of_sixteen_bits_wrap(card: Card) {
    const LIST: u64 = 125;
    let rig = Rig::new(card);
    let mut spec = QpSpec { recv_cq: (*rig.receive_cq).clone(), ..QpSpec::new(IBV_QPT_RC, &rig.send_cq) };
    (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (LIST as u32, LIST as u32);
    let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
    for first in (0..66_000).step_by(LIST as usize) {
        let ids = Vec::from_iter(first..first + LIST);
        peer.post_recv(link(&mut Vec::from_iter(ids.iter().map(|&id| RecvWr::new(id, &[]))))).unwrap();
        let mut list =
            Vec::from_iter(ids.iter().map(|&id| Work { flags: 0, ..Work::new(id, Op::Send, &[]) }));
        list[ids.len() - 1].flags = IBV_SEND_SIGNALED;
        rig.post(&qp, &list).unwrap();
        assert_eq!(rig.take_ids(&rig.send_cq, 1), [first + LIST - 1]);
        assert_eq!(rig.take_ids(&rig.receive_cq, ids.len()), ids);
    }
}
