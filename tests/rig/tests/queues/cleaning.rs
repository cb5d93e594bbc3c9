//! A QP that is reset or destroyed takes its completions with it, and no others.

use ferroce_rig::*;

on_each_card!(the_others_keep_their_order_and_data, an_srq_gets_its_slots_back);

fn the_others_keep_their_order_and_data(card: Card) {
    for mut rig in Rig::with_each_api(card) {
        rig.send_cq = create_cq(&rig.context, 31).unwrap();
        rig.receive_cq = rig.send_cq.clone();
        let looped = |qp: Qp| qp.connect(&rig.path, qp.number()).map(|()| qp).unwrap();
        let create = || looped(rig.pd.create_qp(&rig.spec(IBV_QPT_RC)).unwrap());
        let (kept, mut doomed) = (create(), create());
        // Each round starts at another place of the ring, so entries are also moved across its end.
        for round in 0..16 {
            rig.memory.write(0, &pattern(64, round));
            rig.memory.write(64, &[0; 128]);
            for (id, qp) in (0..).zip([&doomed, &kept, &doomed, &doomed, &kept, &kept, &doomed]) {
                qp.post_recv(&mut RecvWr::new(id, &[rig.memory.sge(64 + 16 * id as usize, 16)])).unwrap();
                rig.post(qp, &[Work::new(id, Op::Send, &[rig.memory.sge(id as usize, 16)])]).unwrap();
            }
            doomed = if round % 2 == 0 {
                doomed.set_state(IBV_QPS_RESET).unwrap();
                looped(doomed)
            } else {
                doomed.handle.destroy().unwrap();
                create()
            };
            assert_eq!(rig.take_ids(&rig.send_cq, 6), [1, 1, 4, 4, 5, 5], "round {round}");
            for id in [1, 4, 5] {
                assert_eq!(rig.memory.read(64 + 16 * id, 16), pattern(64, round)[id..][..16]);
            }
        }
    }
}

fn an_srq_gets_its_slots_back(card: Card) {
    let rig = Rig::new(card);
    let srq = rig.pd.create_srq(7, 1).unwrap();
    let fill = || (0..).take_while(|&id| srq.post_recv(&mut RecvWr::new(id, &[])).is_ok()).count();
    assert!(fill() >= 7);
    for destroy in [false, true].repeat(4) {
        let spec = QpSpec { srq: Some(srq.clone()), ..rig.spec(IBV_QPT_RC) };
        let (qp, peer) = rig.pd.connected_pair(&spec, &rig.path).unwrap();
        (0..5).for_each(|id| assert_eq!(rig.run(&qp, Work::new(id, Op::Send, &[])).status, IBV_WC_SUCCESS));
        assert_eq!(fill(), 0);
        if destroy { peer.handle.destroy() } else { peer.set_state(IBV_QPS_RESET) }.unwrap();
        assert_eq!((rig.take(&rig.receive_cq, 0).len(), fill()), (0, 5));
    }
}
