//! The GRH rule.

use ferroce_rig::*;
use libc::EINVAL;

on_each_card!(roce_needs_a_grh_and_has_no_alternate_path);

fn without_grh(address: ibv_ah_attr) -> ibv_ah_attr {
    ibv_ah_attr { is_global: 0, grh: Default::default(), ..address }
}

/// Checks that a call is refused before the kernel hears of it, and that the explanation has these words.
#[track_caller]
fn assert_refused(call: impl Fn() -> std::io::Result<()>, words: &[&str]) {
    let before = *hold(&SPY.writes);
    assert_eq!(errno(call()), Err(EINVAL));
    let explanation = explanation();
    assert!(words.iter().all(|word| explanation.contains(word)), "{explanation}");
    // Only `write` commands are counted: creating an AH and modifying a QP are such, and queries are not.
    assert_eq!(*hold(&SPY.writes), before, "the kernel was asked");
}

/// A QP in INIT, and its step to RTR.
fn initialised(rig: &Rig) -> (Qp, Transition) {
    let qp = rig.pd.create_qp(&rig.spec(IBV_QPT_RC)).unwrap();
    let [(attributes, mask), next, _] = rig.path.transitions(IBV_QPT_RC, qp.number());
    qp.modify(&attributes, mask).unwrap();
    (qp, next)
}

fn with_alternate((attributes, mask): Transition, alt_ah_attr: ibv_ah_attr) -> Transition {
    (ibv_qp_attr { alt_ah_attr, alt_port_num: 1, ..attributes }, mask | IBV_QP_ALT_PATH)
}

fn assert_needs_grh(rig: &Rig, reason: &str) {
    let (bare, advice) = (without_grh(rig.path.address), format!("-g {}", rig.path.address.grh.sgid_index));
    assert_refused(|| rig.pd.create_ah(&bare).map(drop), &["GRH", "is_global", reason, &advice]);
    let (qp, (attributes, mask)) = initialised(rig);
    let words = ["GRH", "ah_attr.is_global", reason, &advice];
    assert_refused(|| qp.modify(&ibv_qp_attr { ah_attr: bare, ..attributes }, mask), &words);
    qp.modify(&attributes, mask).unwrap();
    assert_carries(rig);
}

/// Sends over a connection and as a datagram, which has a GRH if its address does.
fn assert_carries(rig: &Rig) {
    for &kind in rig.card.kinds {
        let address = (kind == IBV_QPT_UD).then(|| rig.pd.create_ah(&rig.path.address).unwrap());
        let (qp, peer) = rig.pair(kind);
        peer.post_recv(&mut RecvWr::new(1, &[rig.memory.sge(0, 64)])).unwrap();
        let to = address.as_ref().map(|address| (address, peer.number()));
        assert_eq!(rig.run(&qp, Work { to, ..Work::new(2, Op::Send, &[]) }).status, IBV_WC_SUCCESS);
        let has_grh = rig.take(&rig.receive_cq, 1)[0].wc_flags & IBV_WC_GRH != 0;
        assert_eq!(has_grh, to.is_some() && rig.path.address.is_global != 0);
    }
}

fn roce_needs_a_grh_and_has_no_alternate_path(card: Card) {
    let rig = Rig::new(card);
    assert_needs_grh(&rig, "RoCE");
    let (qp, step) = initialised(&rig);
    let (attributes, mask) = with_alternate(step, rig.path.address);
    assert_refused(|| qp.modify(&attributes, mask), &["RoCE has no alternate path"]);
}

#[test]
fn infiniband_needs_a_grh_where_the_port_says_so() {
    for card in [Card::CX5, Card::CX3] {
        let rig = Rig::on(card, Link::InfiniBandWithGrh, &format!("{}-ib-grh", card.model));
        assert_needs_grh(&rig, "IBV_QPF_GRH_REQUIRED");
        let (qp, step) = initialised(&rig);
        let (attributes, mask) = with_alternate(step, without_grh(rig.path.address));
        assert_refused(|| qp.modify(&attributes, mask), &["alt_ah_attr.is_global"]);
        let (attributes, mask) = with_alternate(step, rig.path.address);
        qp.modify(&attributes, mask).unwrap();
    }
}

#[test]
fn other_infiniband_ports_route_by_lid() {
    for card in [Card::CX5, Card::CX3] {
        let mut rig = Rig::on(card, Link::InfiniBand, &format!("{}-ib", card.model));
        assert_carries(&rig);
        rig.path.address = without_grh(rig.path.address);
        assert_carries(&rig);
        let (qp, step) = initialised(&rig);
        let (attributes, mask) = with_alternate(step, rig.path.address);
        qp.modify(&attributes, mask).unwrap();
    }
}
