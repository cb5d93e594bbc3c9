//! Each model passes a request's key, address and length on to the checks that all share, and states its limit.
//! `tools/preload/tests/cx5/protection.rs` tries those checks in full.

use ferroce_rig::*;

on_each_card!(
    a_peer_needs_the_key_the_range_the_rights_and_the_domain,
    only_hns_fails_a_receive_that_ends_past_its_region_when_the_message_fits,
    a_message_may_not_exceed_the_ports_limit
);

fn a_peer_needs_the_key_the_range_the_rights_and_the_domain(card: Card) {
    let (rig, secret) = (Rig::new(card), Buffer::new(64).unwrap());
    secret.write(0, &pattern(64, 1));
    let open = rig.pd.register(&secret, ALL_ACCESS).unwrap();
    let closed = rig.pd.register(&secret, IBV_ACCESS_LOCAL_WRITE).unwrap();
    let foreign = rig.context.alloc_pd().unwrap().register(&secret, ALL_ACCESS).unwrap();
    let wrong_key = Remote { rkey: open.rkey() ^ 1, ..open.remote(0) };
    for target in [wrong_key, open.remote(64), open.remote(1 << 32), closed.remote(0), foreign.remote(0)] {
        for op in [Op::Write(target), Op::Read(target), Op::FetchAdd(target, 1)] {
            let (qp, _peer) = rig.pair(IBV_QPT_RC);
            let outcome = rig.run(&qp, Work::new(1, op, &[rig.memory.sge(0, 8)]));
            assert_eq!(outcome.status, IBV_WC_REM_ACCESS_ERR, "{op:?}");
        }
    }
    assert_eq!((secret.read(0, 64), rig.memory.read(0, 8)), (pattern(64, 1), vec![0; 8]));
}

fn only_hns_fails_a_receive_that_ends_past_its_region_when_the_message_fits(card: Card) {
    let (rig, pages) = (Rig::new(card), Buffer::new(2 * 4096).unwrap());
    let (whole, (qp, peer)) = (rig.pd.register(&pages, ALL_ACCESS).unwrap(), rig.pair(IBV_QPT_RC));
    let first_page = rig.pd.register(&pages, ALL_ACCESS).unwrap();
    // SAFETY: the region only gets shorter.
    let shortened = unsafe {
        (library().unwrap().ibv_rereg_mr)(
            first_page.raw(),
            IBV_REREG_MR_CHANGE_TRANSLATION as _,
            std::ptr::null_mut(),
            pages.at(0, 0).cast(),
            4096,
            0,
        )
    };
    assert_eq!(shortened, 0);
    rig.receive(&peer, 1, &[whole.sge(0, 4097).with_key(first_page.lkey())]).unwrap();
    rig.post(&qp, &[Work::new(2, Op::Send, &[rig.memory.sge(0, 2048)])]).unwrap();
    let expected = if card.model.starts_with("hip") { IBV_WC_LOC_PROT_ERR } else { IBV_WC_SUCCESS };
    assert_eq!(rig.take(&rig.receive_cq, 1)[0].status, expected);
}

fn a_message_may_not_exceed_the_ports_limit(card: Card) {
    let rig = Rig::new(card);
    let limit = rig.context.query_port(1).unwrap().max_msg_sz as usize;
    // The pages are never touched.
    let (huge, (qp, _peer)) = (rig.pd.register_new(limit + 1, ALL_ACCESS).unwrap(), rig.pair(IBV_QPT_RC));
    let pieces = [huge.sge(0, limit / 2), huge.sge(0, limit / 2 + 1)];
    assert_eq!(rig.run(&qp, Work::new(1, Op::Write(huge.remote(0)), &pieces)).status, IBV_WC_LOC_LEN_ERR);
}
