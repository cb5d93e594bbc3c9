//! Transports, operations, and the attributes of a QP.

use std::io;
use std::net::Ipv4Addr;
use std::ptr::null_mut;
use std::time::Duration;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Feature, has_flag, present, row};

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

fn reliable(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect()?;
    connection.exchange()?;
    connection.write_and_read(connection.target.remote(0), &|length| connection.target.read(0, length))
}

fn atomics(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect()?;
    let (target, word) = (connection.target.remote(0), |region: &Mr| region.read(0, 8));
    connection.target.write(0, &40u64.to_ne_bytes());
    for (op, before, after) in [
        (Op::FetchAdd(target, 2), 40u64, 42u64),
        (Op::CompareSwap { target, compare: 41, swap: 1 }, 42, 42),
        (Op::CompareSwap { target, compare: 42, swap: 7 }, 42, 7),
    ] {
        connection.perform(op, &[connection.source.sge(0, 8)])?;
        assert_eq!(
            [word(&connection.source), word(&connection.target)],
            [before, after].map(u64::to_ne_bytes)
        );
    }
    Ok(())
}

/// Posts one request through a function of `ibv_qp_ex` that `Batch` does not have.
fn post_directly(connection: &Connection, request: impl FnOnce(*mut ibv_qp_ex)) -> io::Result<ibv_wc> {
    let qp = connection.requester.extended()?;
    let batch = qp.start();
    // SAFETY: this thread holds the batch.
    unsafe { (*qp.raw()).wr_flags = IBV_SEND_SIGNALED };
    request(qp.raw());
    batch.complete()?;
    // The stock Soft-RoCE provider posts these even where the kernel lacks them.
    match connection.cq.wait(1)?[0] {
        completion if completion.status == IBV_WC_SUCCESS => Ok(completion),
        failed => Err(io::Error::other(status_text(failed.status))),
    }
}

fn atomic_write(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect_in(
        &fixture.pd,
        &QpSpec { send_ops: IBV_QP_EX_WITH_ATOMIC_WRITE, ..fixture.spec(IBV_QPT_RC) },
    )?;
    let (bytes, Remote { address, rkey }) = (fresh(8), connection.target.remote(0));
    // SAFETY: the QP was made with this operation, which takes 8 bytes.
    let completion = post_directly(&connection, |qp| unsafe {
        (*qp).wr_atomic_write.expect("the operation")(qp, rkey, address, bytes.as_ptr().cast())
    })?;
    assert_eq!((completion.opcode, connection.target.read(0, 8)), (IBV_WC_ATOMIC_WRITE, bytes));
    Ok(())
}

fn flush(fixture: &Fixture) -> io::Result<()> {
    let spec = QpSpec { send_ops: IBV_QP_EX_WITH_FLUSH, ..fixture.spec(IBV_QPT_RC) }.with_builder();
    let access = ALL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL;
    let connection = fixture.connection_of(
        &fixture.pd,
        fixture.pd.connected_pair(&spec, &Path { access, ..fixture.path })?,
        &fixture.send_cq,
    )?;
    let region = fixture.pd.register_new(BUFFER_BYTES, access)?;
    let (target, (bytes, source)) = (region.remote(0), connection.load(LONG));
    connection.perform(Op::Write(target), &source)?;
    let (placement, level) = (IBV_FLUSH_GLOBAL as u8, IBV_FLUSH_RANGE as u8);
    // SAFETY: the QP was made with this operation.
    let completion = post_directly(&connection, |qp| unsafe {
        (*qp).wr_flush.expect("the operation")(qp, target.rkey, target.address, LONG, placement, level)
    })?;
    assert!(completion.opcode == IBV_WC_FLUSH && region.read(0, LONG) == bytes);
    Ok(())
}

fn unreliable(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect_in(&fixture.pd, &fixture.spec(IBV_QPT_UC))?;
    connection.exchange()?;
    let (bytes, source) = connection.load(LONG);
    let completion = connection.send(Op::WriteImmediate(connection.target.remote(0), 77), &source, &[])?;
    assert!(immediate(&completion) == 77 && connection.target.read(0, LONG) == bytes);
    Ok(())
}

/// Sends a datagram that the responder must get.
fn send_datagram(
    fixture: &Fixture,
    connection: &Connection,
    address: &ibv_ah_attr,
    qpn: u32,
) -> io::Result<()> {
    let (ah, (bytes, source)) = (fixture.pd.create_ah(address)?, connection.load(500));
    connection.responder.post_recv(&mut RecvWr::new(0, &[connection.target.sge(0, BUFFER_BYTES)]))?;
    connection.requester.post_send(&mut SendWr::new(1, Op::Send, &source).to(&ah, qpn, QKEY))?;
    let received = connection.successes(2)?[0];
    assert_eq!(
        (received.src_qp, received.byte_len as usize),
        (connection.requester.number(), GRH_BYTES + bytes.len())
    );
    assert!(connection.target.read(GRH_BYTES, bytes.len()) == bytes);
    Ok(())
}

fn datagrams(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect_in(&fixture.pd, &fixture.spec(IBV_QPT_UD))?;
    send_datagram(fixture, &connection, &fixture.path.address, connection.responder.number())
}

fn multicast(fixture: &Fixture) -> io::Result<()> {
    const MULTICAST_QPN: u32 = 0xff_ffff;
    let (verbs, connection) = (library()?, fixture.connect_in(&fixture.pd, &fixture.spec(IBV_QPT_UD))?);
    let mut group = fixture.path.address;
    group.grh.dgid.raw = Ipv4Addr::new(224, 0, 0, 1).to_ipv6_mapped().octets();
    // SAFETY: a live QP.
    check(unsafe { (verbs.ibv_attach_mcast)(connection.responder.raw(), &group.grh.dgid, 0) })?;
    send_datagram(fixture, &connection, &group, MULTICAST_QPN)?;
    // SAFETY: a live QP.
    check(unsafe { (verbs.ibv_detach_mcast)(connection.responder.raw(), &group.grh.dgid, 0) })
}

fn xrc(fixture: &Fixture) -> io::Result<()> {
    let xrcd = fixture.context.open_xrcd()?;
    let srqs = [
        fixture.pd.create_xrc_srq(&xrcd, &fixture.send_cq, 4, 1)?,
        fixture.pd.create_xrc_srq(&xrcd, &fixture.send_cq, 4, 1)?,
    ];
    let cap = ibv_qp_cap { max_send_wr: 4, max_send_sge: 1, ..Default::default() };
    let sender = fixture.pd.create_qp(&QpSpec { cap, ..fixture.spec(IBV_QPT_XRC_SEND) })?;
    let created =
        fixture.pd.create_qp(&QpSpec { xrcd: Some(xrcd.clone()), ..fixture.spec(IBV_QPT_XRC_RECV) })?;
    sender.connect(&fixture.path, created.number())?;
    created.connect(&fixture.path, sender.number())?;
    let mut wanted = ibv_qp_open_attr {
        comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        qp_num: created.number(),
        xrcd: xrcd.raw(),
        qp_context: null_mut(),
        qp_type: IBV_QPT_XRC_RECV,
    };
    let (open, destroy) = (present(fixture.context.extended().open_qp)?, library()?.ibv_destroy_qp);
    // SAFETY: a constructor and its destructor.
    let handle =
        unsafe { Handle::adopt(open(fixture.context.raw(), &mut wanted), destroy, || vec![xrcd.keep()])? };
    if fixture.context.is_ferroce() {
        // From here on, only the opened handle keeps the QP.
        created.handle.destroy()?;
    } else {
        // libhns cannot poll without the first handle, and libmlx5 crashes when it destroys the second.
        std::mem::forget((created, handle.clone()));
    }
    let connection = fixture.connection_of(&fixture.pd, (sender, Qp { handle, cap }), &fixture.send_cq)?;
    for (id, srq) in (0..).zip(&srqs) {
        srq.post_recv(&mut RecvWr::new(id, &[connection.target.sge(0, BUFFER_BYTES)]))?;
    }
    for (id, length) in [(1, SHORT), (0, LONG)] {
        let (bytes, source) = connection.load(length);
        connection.requester.post_send(&mut SendWr::new(9, Op::Send, &source).to_srq(srqs[id].number()?))?;
        assert!(connection.successes(2)?[0].wr_id == id as u64 && connection.target.read(0, length) == bytes);
    }
    Ok(())
}

fn shared_receives(fixture: &Fixture) -> io::Result<()> {
    const POSTED: u32 = 8;
    const LIMIT: u32 = 4;
    let srq = fixture.pd.create_srq(16, 1)?;
    let connection =
        fixture.connect_in(&fixture.pd, &QpSpec { srq: Some(srq.clone()), ..fixture.spec(IBV_QPT_RC) })?;
    for id in 0..POSTED {
        srq.post_recv(&mut RecvWr::new(id.into(), &[connection.target.sge(id as usize * 512, 512)]))?;
    }
    srq.modify(ibv_srq_attr { srq_limit: LIMIT, ..Default::default() }, IBV_SRQ_LIMIT)?;
    assert_eq!(srq.query()?.srq_limit, LIMIT);
    for left in (LIMIT - 1..POSTED).rev() {
        assert!(fixture.context.async_event(Duration::ZERO)?.is_none(), "an event with {} left", left + 1);
        let (bytes, source) = connection.load(300);
        connection.requester.post_send(&mut SendWr::new(99, Op::Send, &source))?;
        let id = connection.successes(2)?[0].wr_id as usize;
        assert!(connection.target.read(id * 512, bytes.len()) == bytes);
    }
    // SAFETY: an event of this kind names an SRQ.
    assert_eq!(unsafe { fixture.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED)?.element.srq }, srq.raw());
    assert_eq!(srq.query()?.srq_limit, 0, "the event disarms it");
    Ok(())
}

fn builder(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect_in(&fixture.pd, &fixture.spec(IBV_QPT_RC).with_builder())?;
    let (bytes, [source]) = connection.load(2000);
    connection.responder.post_recv(&mut RecvWr::new(0, &[connection.target.sge(0, 2000)]))?;
    let mut batch = connection.requester.extended()?.start();
    batch.request(1, IBV_SEND_SIGNALED, Op::Write(connection.target.remote(2000))).sge(source);
    batch.request(2, IBV_SEND_SIGNALED, Op::Send).sge(source);
    batch.complete()?;
    connection.successes(3)?;
    assert!(connection.target.read(0, 4000) == bytes.repeat(2));
    Ok(())
}

fn drained(fixture: &Fixture) -> io::Result<()> {
    let connection = fixture.connect()?;
    connection.exchange()?;
    let attributes = ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
    connection.requester.modify(&attributes, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY)?;
    // SAFETY: an event of this kind names a QP.
    assert_eq!(unsafe { fixture.expect_event(IBV_EVENT_SQ_DRAINED)?.element.qp }, connection.requester.raw());
    assert_eq!(connection.requester.query(IBV_QP_STATE)?.0.qp_state, IBV_QPS_SQD);
    connection.requester.set_state(IBV_QPS_RTS)?;
    connection.exchange()
}

/// As rdma_cm does it: each end takes up what the other offers, before it connects.
fn ece(fixture: &Fixture) -> io::Result<()> {
    let (query, set) = (present(library()?.ibv_query_ece)?, present(library()?.ibv_set_ece)?);
    let options_of = |qp: &Qp| {
        let mut ece = ibv_ece::default();
        // SAFETY: a live QP, and a writable result.
        check(unsafe { query(qp.raw(), &mut ece) }).map(|()| ece)
    };
    let (a, b) =
        (fixture.pd.create_qp(&fixture.spec(IBV_QPT_RC))?, fixture.pd.create_qp(&fixture.spec(IBV_QPT_RC))?);
    let offer = options_of(&a)?;
    assert_ne!(offer.options, 0);
    // Choose less than the offer, so that the agreed options differ from the offered ones.
    let mut choice = ibv_ece { options: offer.options & (offer.options - 1), ..offer };
    for (qp, peer) in [(&b, &a), (&a, &b)] {
        // SAFETY: a live QP.
        check(unsafe { set(qp.raw(), &mut choice) })?;
        let [init, receive, send] = fixture.path.transitions(IBV_QPT_RC, peer.number());
        [init, receive].iter().try_for_each(|(attributes, mask)| qp.modify(attributes, *mask))?;
        assert_eq!(options_of(qp)?.options, choice.options);
        qp.modify(&send.0, send.1)?;
    }
    fixture.connection_of(&fixture.pd, (a, b), &fixture.send_cq)?.exchange()
}

fn rate_limit(fixture: &Fixture) -> io::Result<()> {
    let (connection, modify) =
        (fixture.connect()?, present(fixture.context.extended().modify_qp_rate_limit)?);
    let mut limit = ibv_qp_rate_limit_attr { rate_limit: 1_000_000, ..Default::default() };
    // SAFETY: a live QP.
    check(unsafe { modify(connection.requester.raw(), &mut limit) })?;
    connection.exchange()
}

fn data_in_order(fixture: &Fixture) -> io::Result<()> {
    let (connection, query) = (fixture.connect()?, present(library()?.ibv_query_qp_data_in_order)?);
    // SAFETY: a live QP.
    let promised = |opcode| unsafe { query(connection.responder.raw(), opcode, 0) } != 0;
    match [IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ].into_iter().any(promised) {
        true => Ok(()),
        false => Err(io::Error::other("answers 0")),
    }
}
