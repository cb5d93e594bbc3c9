//! Transports, operations, and the attributes of a QP.

use std::io;
use std::net::Ipv4Addr;
use std::ptr::null_mut;
use std::time::Duration;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::rig::{LONG, Link, ROOM, Rig, SHORT, fresh, present, successes};
use crate::{Feature, has_flag, row};

pub const ROWS: &[Feature] = &[
    row("RC: send, write and read", reliable),
    row("Atomics", atomics).offered_if(|device| device.orig_attr.atomic_cap != IBV_ATOMIC_NONE),
    row("Atomic write", atomic_write),
    row("Flush", flush),
    row("UC", unreliable),
    row("UD", datagrams),
    row("Multicast", multicast).offered_if(|device| device.orig_attr.max_mcast_grp > 0),
    row("XRC, with `ibv_open_qp`", xrc).offered_if(|device| has_flag(device, IBV_DEVICE_XRC)),
    row("SRQ, with its limit event", shared_receives).offered_if(|device| device.orig_attr.max_srq > 0),
    row("`ibv_wr_*`", builder),
    row("The drained state, with its event", drained),
    row("`ibv_query_ece`, `ibv_set_ece`", ece),
    row("`ibv_modify_qp_rate_limit`", rate_limit)
        .offered_if(|device| device.packet_pacing_caps.supported_qpts != 0),
    row("`ibv_query_qp_data_in_order`", data_in_order),
];

/// What a datagram's buffer starts with.
const GRH_BYTES: usize = 40;

fn reliable(rig: &Rig) -> io::Result<()> {
    let link = rig.link()?;
    link.exchange()?;
    link.write_and_read(link.far.remote(0), &|length| link.far.read(0, length))
}

fn atomics(rig: &Rig) -> io::Result<()> {
    let link = rig.link()?;
    let (target, word) = (link.far.remote(0), |region: &Mr| region.read(0, 8));
    link.far.write(0, &40u64.to_ne_bytes());
    for (op, before, after) in [
        (Op::FetchAdd(target, 2), 40u64, 42u64),
        (Op::CompareSwap { target, compare: 41, swap: 1 }, 42, 42),
        (Op::CompareSwap { target, compare: 42, swap: 7 }, 42, 7),
    ] {
        link.run(op, &[link.near.sge(0, 8)])?;
        assert_eq!([word(&link.near), word(&link.far)], [before, after].map(u64::to_ne_bytes));
    }
    Ok(())
}

/// Posts one request through a function of `ibv_qp_ex` that `Batch` does not have.
fn post_directly(link: &Link, request: impl FnOnce(*mut ibv_qp_ex)) -> io::Result<ibv_wc> {
    let qp = link.a.extended()?;
    let batch = qp.start();
    // SAFETY: this thread holds the batch.
    unsafe { (*qp.raw()).wr_flags = IBV_SEND_SIGNALED };
    request(qp.raw());
    batch.complete()?;
    // The stock Soft-RoCE provider posts these even where the kernel lacks them.
    match link.cq.wait(1)?[0] {
        completion if completion.status == IBV_WC_SUCCESS => Ok(completion),
        failed => Err(io::Error::other(status_text(failed.status))),
    }
}

fn atomic_write(rig: &Rig) -> io::Result<()> {
    let link =
        rig.link_in(&rig.pd, &QpSpec { send_ops: IBV_QP_EX_WITH_ATOMIC_WRITE, ..rig.spec(IBV_QPT_RC) })?;
    let (bytes, Remote { address, rkey }) = (fresh(8), link.far.remote(0));
    // SAFETY: the QP was made with this operation, which takes 8 bytes.
    let completion = post_directly(&link, |qp| unsafe {
        (*qp).wr_atomic_write.expect("the operation")(qp, rkey, address, bytes.as_ptr().cast())
    })?;
    assert_eq!((completion.opcode, link.far.read(0, 8)), (IBV_WC_ATOMIC_WRITE, bytes));
    Ok(())
}

fn flush(rig: &Rig) -> io::Result<()> {
    let spec = QpSpec { send_ops: IBV_QP_EX_WITH_FLUSH, ..rig.spec(IBV_QPT_RC) }.with_builder();
    let access = ALL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL;
    let link = Link::new(&rig.pd, rig.pd.connected_pair(&spec, &Path { access, ..rig.path })?, &rig.cq)?;
    let region = rig.pd.register_new(ROOM, access)?;
    let (target, (bytes, source)) = (region.remote(0), link.load(LONG));
    link.run(Op::Write(target), &source)?;
    let (placement, level) = (IBV_FLUSH_GLOBAL as u8, IBV_FLUSH_RANGE as u8);
    // SAFETY: the QP was made with this operation.
    let completion = post_directly(&link, |qp| unsafe {
        (*qp).wr_flush.expect("the operation")(qp, target.rkey, target.address, LONG, placement, level)
    })?;
    assert!(completion.opcode == IBV_WC_FLUSH && region.read(0, LONG) == bytes);
    Ok(())
}

fn unreliable(rig: &Rig) -> io::Result<()> {
    let link = rig.link_in(&rig.pd, &rig.spec(IBV_QPT_UC))?;
    link.exchange()?;
    let (bytes, source) = link.load(LONG);
    let completion = link.send(Op::WriteImmediate(link.far.remote(0), 77), &source, &[])?;
    assert!(immediate(&completion) == 77 && link.far.read(0, LONG) == bytes);
    Ok(())
}

/// Sends a datagram that `b` must get.
fn send_datagram(rig: &Rig, link: &Link, address: &ibv_ah_attr, qpn: u32) -> io::Result<()> {
    let (ah, (bytes, source)) = (rig.pd.create_ah(address)?, link.load(500));
    link.b.post_recv(&mut RecvWr::new(0, &[link.far.sge(0, ROOM)]))?;
    link.a.post_send(&mut SendWr::new(1, Op::Send, &source).to(&ah, qpn, QKEY))?;
    let received = successes(&link.cq, 2)[0];
    assert_eq!((received.src_qp, received.byte_len as usize), (link.a.number(), GRH_BYTES + bytes.len()));
    assert!(link.far.read(GRH_BYTES, bytes.len()) == bytes);
    Ok(())
}

fn datagrams(rig: &Rig) -> io::Result<()> {
    let link = rig.link_in(&rig.pd, &rig.spec(IBV_QPT_UD))?;
    send_datagram(rig, &link, &rig.path.address, link.b.number())
}

fn multicast(rig: &Rig) -> io::Result<()> {
    const MULTICAST_QPN: u32 = 0xff_ffff;
    let (verbs, link) = (library()?, rig.link_in(&rig.pd, &rig.spec(IBV_QPT_UD))?);
    let mut group = rig.path.address;
    group.grh.dgid.raw = Ipv4Addr::new(224, 0, 0, 1).to_ipv6_mapped().octets();
    // SAFETY: a live QP.
    check(unsafe { (verbs.ibv_attach_mcast)(link.b.raw(), &group.grh.dgid, 0) })?;
    send_datagram(rig, &link, &group, MULTICAST_QPN)?;
    // SAFETY: as above.
    check(unsafe { (verbs.ibv_detach_mcast)(link.b.raw(), &group.grh.dgid, 0) })
}

fn xrc(rig: &Rig) -> io::Result<()> {
    let xrcd = rig.context.open_xrcd()?;
    let srqs = [rig.pd.create_xrc_srq(&xrcd, &rig.cq, 4, 1)?, rig.pd.create_xrc_srq(&xrcd, &rig.cq, 4, 1)?];
    let cap = ibv_qp_cap { max_send_wr: 4, max_send_sge: 1, ..Default::default() };
    let sender = rig.pd.create_qp(&QpSpec { cap, ..rig.spec(IBV_QPT_XRC_SEND) })?;
    let created = rig.pd.create_qp(&QpSpec { xrcd: Some(xrcd.clone()), ..rig.spec(IBV_QPT_XRC_RECV) })?;
    sender.connect(&rig.path, created.number())?;
    created.connect(&rig.path, sender.number())?;
    let mut wanted = ibv_qp_open_attr {
        comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        qp_num: created.number(),
        xrcd: xrcd.raw(),
        qp_context: null_mut(),
        qp_type: IBV_QPT_XRC_RECV,
    };
    let (open, destroy) = (present(rig.context.extended().open_qp)?, library()?.ibv_destroy_qp);
    // SAFETY: a constructor and its destructor.
    let handle =
        unsafe { Handle::adopt(open(rig.context.raw(), &mut wanted), destroy, || vec![xrcd.keep()])? };
    if rig.context.is_ferroce() {
        // From here on, only the opened handle keeps the QP.
        created.handle.destroy()?;
    } else {
        // libhns cannot poll without the first handle, and libmlx5 crashes when it destroys the second.
        std::mem::forget((created, handle.clone()));
    }
    let link = Link::new(&rig.pd, (sender, Qp { handle, cap }), &rig.cq)?;
    for (id, srq) in (0..).zip(&srqs) {
        srq.post_recv(&mut RecvWr::new(id, &[link.far.sge(0, ROOM)]))?;
    }
    for (id, length) in [(1, SHORT), (0, LONG)] {
        let (bytes, source) = link.load(length);
        link.a.post_send(&mut SendWr::new(9, Op::Send, &source).to_srq(srqs[id].number()?))?;
        assert!(successes(&rig.cq, 2)[0].wr_id == id as u64 && link.far.read(0, length) == bytes);
    }
    Ok(())
}

fn shared_receives(rig: &Rig) -> io::Result<()> {
    const POSTED: u32 = 8;
    const LIMIT: u32 = 4;
    let srq = rig.pd.create_srq(16, 1)?;
    let link = rig.link_in(&rig.pd, &QpSpec { srq: Some(srq.clone()), ..rig.spec(IBV_QPT_RC) })?;
    for id in 0..POSTED {
        srq.post_recv(&mut RecvWr::new(id.into(), &[link.far.sge(id as usize * 512, 512)]))?;
    }
    srq.modify(ibv_srq_attr { srq_limit: LIMIT, ..Default::default() }, IBV_SRQ_LIMIT)?;
    assert_eq!(srq.query()?.srq_limit, LIMIT);
    for left in (LIMIT - 1..POSTED).rev() {
        assert!(rig.context.async_event(Duration::ZERO)?.is_none(), "an event with {} left", left + 1);
        let (bytes, source) = link.load(300);
        link.a.post_send(&mut SendWr::new(99, Op::Send, &source))?;
        let id = successes(&rig.cq, 2)[0].wr_id as usize;
        assert!(link.far.read(id * 512, bytes.len()) == bytes);
    }
    // SAFETY: an event of this kind names an SRQ.
    assert_eq!(unsafe { rig.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED)?.element.srq }, srq.raw());
    assert_eq!(srq.query()?.srq_limit, 0, "the event disarms it");
    Ok(())
}

fn builder(rig: &Rig) -> io::Result<()> {
    let link = rig.link_in(&rig.pd, &rig.spec(IBV_QPT_RC).with_builder())?;
    let (bytes, [source]) = link.load(2000);
    link.b.post_recv(&mut RecvWr::new(0, &[link.far.sge(0, 2000)]))?;
    let mut batch = link.a.extended()?.start();
    batch.request(1, IBV_SEND_SIGNALED, Op::Write(link.far.remote(2000))).sge(source);
    batch.request(2, IBV_SEND_SIGNALED, Op::Send).sge(source);
    batch.complete()?;
    successes(&rig.cq, 3);
    assert!(link.far.read(0, 4000) == bytes.repeat(2));
    Ok(())
}

fn drained(rig: &Rig) -> io::Result<()> {
    let link = rig.link()?;
    link.exchange()?;
    let attributes = ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
    link.a.modify(&attributes, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY)?;
    // SAFETY: an event of this kind names a QP.
    assert_eq!(unsafe { rig.expect_event(IBV_EVENT_SQ_DRAINED)?.element.qp }, link.a.raw());
    assert_eq!(link.a.query(IBV_QP_STATE)?.0.qp_state, IBV_QPS_SQD);
    link.a.set_state(IBV_QPS_RTS)?;
    link.exchange()
}

/// As rdma_cm does it: each end takes up what the other offers, before it connects.
fn ece(rig: &Rig) -> io::Result<()> {
    let (query, set) = (present(library()?.ibv_query_ece)?, present(library()?.ibv_set_ece)?);
    let options_of = |qp: &Qp| {
        let mut ece = ibv_ece::default();
        // SAFETY: a live QP, and a writable result.
        check(unsafe { query(qp.raw(), &mut ece) }).map(|()| ece)
    };
    let (a, b) = (rig.pd.create_qp(&rig.spec(IBV_QPT_RC))?, rig.pd.create_qp(&rig.spec(IBV_QPT_RC))?);
    let offer = options_of(&a)?;
    assert_ne!(offer.options, 0);
    // Less than the offer, so that the agreement can be told from it.
    let mut choice = ibv_ece { options: offer.options & (offer.options - 1), ..offer };
    for (qp, peer) in [(&b, &a), (&a, &b)] {
        // SAFETY: a live QP.
        check(unsafe { set(qp.raw(), &mut choice) })?;
        let [init, receive, send] = rig.path.transitions(IBV_QPT_RC, peer.number());
        [init, receive].iter().try_for_each(|(attributes, mask)| qp.modify(attributes, *mask))?;
        assert_eq!(options_of(qp)?.options, choice.options);
        qp.modify(&send.0, send.1)?;
    }
    Link::new(&rig.pd, (a, b), &rig.cq)?.exchange()
}

fn rate_limit(rig: &Rig) -> io::Result<()> {
    let (link, modify) = (rig.link()?, present(rig.context.extended().modify_qp_rate_limit)?);
    let mut limit = ibv_qp_rate_limit_attr { rate_limit: 1_000_000, ..Default::default() };
    // SAFETY: a live QP.
    check(unsafe { modify(link.a.raw(), &mut limit) })?;
    link.exchange()
}

fn data_in_order(rig: &Rig) -> io::Result<()> {
    let (link, query) = (rig.link()?, present(library()?.ibv_query_qp_data_in_order)?);
    // SAFETY: a live QP.
    let promised = |opcode| unsafe { query(link.b.raw(), opcode, 0) } != 0;
    match [IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ].into_iter().any(promised) {
        true => Ok(()),
        false => Err(io::Error::other("answers 0")),
    }
}
