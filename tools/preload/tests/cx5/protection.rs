//! A peer reaches only registered memory, with the right key, rights and protection domain.

use super::*;

#[test]
fn a_remote_request_needs_key_bounds_rights_and_domain() {
    let bench = Bench::new();
    let secret = Buffer::new(3 * 4096).unwrap();
    let contents = pattern(secret.size(), 1);
    secret.write(0, &contents);
    let open = bench.pd.register(&secret, ALL_ACCESS).unwrap();
    let local_only = bench.pd.register(&secret, IBV_ACCESS_LOCAL_WRITE).unwrap();
    let foreign = bench.context.alloc_pd().unwrap().register(&secret, ALL_ACCESS).unwrap();
    let gone = bench.pd.register(&secret, ALL_ACCESS).unwrap().remote(0);
    let unbound = bench.pd.alloc_mw(IBV_MW_TYPE_1).unwrap();
    let with_key = |rkey| Remote { rkey, ..open.remote(0) };
    for (case, target) in [
        ("another tag", with_key(open.rkey() ^ 1)),
        ("a key beyond the table", with_key(u32::MAX)),
        ("key 0", with_key(0)),
        ("an unbound window", with_key(unbound.rkey())),
        ("a deregistered region", gone),
        ("no rights", local_only.remote(0)),
        ("another PD", foreign.remote(0)),
        ("after the end", open.remote(secret.size())),
        ("before the start", open.remote(-8isize as usize)),
        ("an address that wraps", Remote { address: u64::MAX - 7, ..open.remote(0) }),
    ] {
        for op in [Op::Write(target), Op::Read(target), Op::FetchAdd(target, 1)] {
            let (qp, peer) = bench.pair(IBV_QPT_RC);
            assert_eq!(
                bench.status(&qp, op, &[bench.memory.sge(0, 8)]),
                IBV_WC_REM_ACCESS_ERR,
                "{case}: {op:?}"
            );
            assert_eq!((state(&peer), bench.event()), (IBV_QPS_ERR, Some(IBV_EVENT_QP_ACCESS_ERR)), "{case}");
        }
    }
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    let straddling = Op::Write(open.remote(secret.size() - 7));
    assert_eq!(bench.status(&qp, straddling, &[bench.memory.sge(0, 8)]), IBV_WC_REM_ACCESS_ERR);
    assert_eq!((secret.read(0, secret.size()), bench.memory.read(0, 8)), (contents, vec![0; 8]));
}

#[test]
fn the_responding_qp_must_allow_the_operation() {
    let mut bench = Bench::new();
    let (pieces, target) = ([bench.memory.sge(0, 8)], bench.memory.remote(64));
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    assert_eq!(bench.status(&qp, Op::FetchAdd(bench.memory.remote(68), 1), &pieces), IBV_WC_REM_INV_REQ_ERR);
    bench.path.access = 0;
    for op in [Op::Write(target), Op::Read(target), Op::FetchAdd(target, 1)] {
        let (qp, _peer) = bench.pair(IBV_QPT_RC);
        assert_eq!(bench.status(&qp, op, &pieces), IBV_WC_REM_INV_REQ_ERR, "{op:?}");
    }
}

#[test]
fn local_keys_are_checked_too() {
    let bench = Bench::new();
    let read_only = bench.pd.register_new(4096, 0).unwrap();
    let foreign = bench.context.alloc_pd().unwrap().register_new(4096, ALL_ACCESS).unwrap();
    let target = bench.memory.remote(0);
    for (op, piece) in [
        (Op::Read(target), read_only.sge(0, 64)),
        (Op::Write(target), foreign.sge(0, 64)),
        (Op::Write(target), bench.memory.sge(0, 64).with_key(read_only.lkey())),
    ] {
        let (qp, _peer) = bench.pair(IBV_QPT_RC);
        assert_eq!(bench.status(&qp, op, &[piece]), IBV_WC_LOC_PROT_ERR);
    }
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    peer.post_recv(&mut RecvWr::new(1, &[read_only.sge(0, 64)])).unwrap();
    assert_eq!(bench.status(&qp, Op::Send, &[bench.memory.sge(0, 64)]), IBV_WC_REM_OP_ERR);
    assert_eq!(bench.receive_cq.wait(1).unwrap()[0].status, IBV_WC_LOC_PROT_ERR);
}

#[test]
fn the_responder_acts_or_refuses_before_the_lkey_of_a_read_or_atomic_is_needed() {
    let bench = Bench::new();
    let (pieces, word) = ([bench.memory.sge(0, 8).with_key(0x5500)], bench.memory.remote(64));
    let (qp, peer) = bench.pair(IBV_QPT_RC);
    assert_eq!(bench.status(&qp, Op::FetchAdd(word, 5), &pieces), IBV_WC_LOC_PROT_ERR);
    assert_eq!((bench.memory.read(64, 8), state(&peer)), (5u64.to_ne_bytes().to_vec(), IBV_QPS_RTS));
    let bad = Remote { rkey: 0x5500, ..word };
    for (op, status) in [
        (Op::Read(bad), IBV_WC_REM_ACCESS_ERR),
        (Op::FetchAdd(bad, 1), IBV_WC_REM_ACCESS_ERR),
        (Op::Write(bad), IBV_WC_LOC_PROT_ERR),
    ] {
        let (qp, _peer) = bench.pair(IBV_QPT_RC);
        assert_eq!(bench.status(&qp, op, &pieces), status, "{op:?}");
    }
}

#[test]
fn a_write_with_immediate_data_and_a_bad_rkey_fails_its_receive() {
    let bench = Bench::new();
    let write = Op::WriteImmediate(Remote { rkey: 0x5500, ..bench.memory.remote(64) }, 7);
    let (pieces, (qp, peer)) = ([bench.memory.sge(0, 8)], bench.pair(IBV_QPT_RC));
    (1..=2).for_each(|id| peer.post_recv(&mut RecvWr::new(id, &[])).unwrap());
    assert_eq!(bench.status(&qp, write, &pieces), IBV_WC_REM_ACCESS_ERR);
    let received: Vec<_> = bench.receive_cq.wait(2).unwrap().iter().map(|wc| (wc.wr_id, wc.status)).collect();
    assert_eq!((received, bench.event()), (vec![(1, IBV_WC_LOC_ACCESS_ERR), (2, IBV_WC_WR_FLUSH_ERR)], None));

    let (qp, _peer_without_a_receive) = bench.pair(IBV_QPT_RC);
    assert_eq!(bench.status(&qp, write, &pieces), IBV_WC_REM_ACCESS_ERR);
    assert_eq!(bench.event(), Some(IBV_EVENT_QP_ACCESS_ERR));

    let (qp, unreliable_peer) = bench.pair(IBV_QPT_UC);
    unreliable_peer.post_recv(&mut RecvWr::new(1, &[])).unwrap();
    assert_eq!(bench.status(&qp, write, &pieces), IBV_WC_SUCCESS);
    assert!(is_empty(&bench.receive_cq));
}

#[test]
fn as_an_rkey_the_null_key_discards_writes_and_reads_as_zeros() {
    let bench = Bench::new();
    let (target, (qp, _peer)) = (Remote { rkey: 0x700, ..bench.memory.remote(0) }, bench.pair(IBV_QPT_RC));
    let (contents, pieces) = (pattern(40_000, 1), [bench.memory.sge(20_000, 20_000)]);
    bench.memory.write(0, &contents);
    assert_eq!(bench.status(&qp, Op::Write(target), &pieces), IBV_WC_SUCCESS);
    assert_eq!(bench.status(&qp, Op::Read(target), &pieces), IBV_WC_SUCCESS);
    assert_eq!(bench.memory.read(0, 40_000), [&contents[..20_000], &[0; 20_000]].concat());
    assert_eq!(bench.status(&qp, Op::FetchAdd(target, 1), &[bench.memory.sge(0, 8)]), IBV_WC_REM_ACCESS_ERR);
}

#[test]
fn memory_that_has_gone_gives_an_error_completion() {
    let bench = Bench::new();
    let lost = bench.pd.register_new(4096, ALL_ACCESS).unwrap();
    // SAFETY: nothing but the device touches the page from here on.
    assert_eq!(unsafe { libc::mprotect(lost.at(0, 0).cast(), 4096, libc::PROT_NONE) }, 0);
    for (op, piece, status) in [
        (Op::Write(bench.memory.remote(0)), lost.sge(0, 64), IBV_WC_LOC_PROT_ERR),
        (Op::Read(bench.memory.remote(0)), lost.sge(0, 64), IBV_WC_LOC_PROT_ERR),
        (Op::Write(lost.remote(0)), bench.memory.sge(0, 64), IBV_WC_REM_ACCESS_ERR),
        (Op::FetchAdd(lost.remote(0), 1), bench.memory.sge(0, 8), IBV_WC_REM_ACCESS_ERR),
    ] {
        let (qp, peer) = bench.pair(IBV_QPT_RC);
        let expected_psn = || peer.query(IBV_QP_RQ_PSN).unwrap().0.rq_psn;
        let before = expected_psn();
        assert_eq!((bench.status(&qp, op, &[piece]), expected_psn()), (status, before), "{op:?}");
    }
    let refusal = bench.pd.register(&lost, 0).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::EFAULT));
}

#[test]
fn a_short_read_on_demand_needs_the_right_to_its_page() {
    let bench = Bench::new();
    let region = bench.pd.register_new(4096, ALL_ACCESS | IBV_ACCESS_ON_DEMAND).unwrap();
    let ((qp, _peer), pieces) = (bench.pair(IBV_QPT_RC), [bench.memory.sge(0, 8)]);
    assert_eq!(bench.status(&qp, Op::Read(region.remote(0)), &pieces), IBV_WC_SUCCESS);
    // SAFETY: nothing but the device touches the page from here on.
    assert_eq!(unsafe { libc::mprotect(region.at(0, 0).cast(), 4096, libc::PROT_NONE) }, 0);
    assert_eq!(bench.status(&qp, Op::Read(region.remote(0)), &pieces), IBV_WC_REM_ACCESS_ERR);
}

#[test]
fn a_window_opens_only_its_range_to_its_qp_until_it_is_invalidated() {
    let bench = Bench::new();
    let pieces = [bench.memory.sge(0, 8)];
    let bound_pair = || {
        let ((qp, peer), window) = (bench.pair(IBV_QPT_RC), bench.pd.alloc_mw(IBV_MW_TYPE_2).unwrap());
        let (rkey, region, access) = (window.rkey() ^ 0x5a, bench.memory.clone(), IBV_ACCESS_REMOTE_WRITE);
        let binding = Binding { window, rkey, region, offset: 256, length: 16, access };
        assert_eq!(bench.status(&peer, Op::Bind(&binding), &[]), IBV_WC_SUCCESS);
        let inside = Remote { rkey, ..bench.memory.remote(264) };
        assert_eq!(bench.status(&qp, Op::Write(inside), &pieces), IBV_WC_SUCCESS);
        (qp, peer, binding, inside)
    };
    let (qp, _peer, _binding, inside) = bound_pair();
    assert_eq!(
        bench.status(&qp, Op::Write(Remote { address: inside.address + 1, ..inside }), &pieces),
        IBV_WC_REM_ACCESS_ERR
    );
    let (qp, _peer, _binding, inside) = bound_pair();
    assert_eq!(bench.status(&qp, Op::Read(inside), &pieces), IBV_WC_REM_ACCESS_ERR);
    let ((_qp, peer, binding, inside), (stranger, _its_peer)) = (bound_pair(), bench.pair(IBV_QPT_RC));
    assert_eq!(bench.status(&stranger, Op::Write(inside), &pieces), IBV_WC_REM_ACCESS_ERR);
    assert_eq!(bench.status(&peer, Op::Bind(&binding), &[]), IBV_WC_MW_BIND_ERR);
    let (qp, peer, _binding, inside) = bound_pair();
    peer.post_recv(&mut RecvWr::new(1, &[])).unwrap();
    assert_eq!(bench.status(&qp, Op::SendInvalidate(inside.rkey), &[]), IBV_WC_SUCCESS);
    assert_eq!(bench.receive_cq.wait(1).unwrap()[0].wc_flags, IBV_WC_WITH_INV);
    assert_eq!(bench.status(&qp, Op::Write(inside), &pieces), IBV_WC_REM_ACCESS_ERR);
}

#[test]
fn a_stranger_cannot_use_a_connection() {
    let bench = Bench::new();
    let ((_qp, peer), stranger) =
        (bench.pair(IBV_QPT_RC), bench.pd.create_qp(&bench.spec(IBV_QPT_RC)).unwrap());
    stranger.connect(&bench.path, peer.number()).unwrap();
    bench.memory.write(0, b"intruder");
    let status = bench.status(&stranger, Op::Write(bench.memory.remote(64)), &[bench.memory.sge(0, 8)]);
    assert_eq!(
        (status, bench.memory.read(64, 8), state(&peer)),
        (IBV_WC_RETRY_EXC_ERR, vec![0; 8], IBV_QPS_RTS)
    );
}
