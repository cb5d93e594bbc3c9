//! What CQEs hold, and polling sessions that something interrupts.

use std::io::Result;
use std::thread;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::link::*;

/// Data that the NIC returns inside a CQE, or over the receive's WQE, reaches the buffer, at every length.
pub fn data_in_cqe(style: Style) -> Result<()> {
    let (link, shared) =
        (Link::new(style)?, Link::shaped(style, Shape { shared: Some(7), ..Default::default() })?);
    for length in 0..=130 {
        link.send(Op::Send, length, 1, 0, length)?;
        shared.send(Op::Send, length, 1, 0, length)?;
        for count in [1, 3, 9] {
            link.moves(length, 0, count, || {
                link.post(Op::Read(link.mr.remote(SOURCE)), link.pieces(TARGET, length, count), 0)?;
                link.completions(1).map(drop)
            })?;
        }
    }
    link.moves(8, 0, 1, || {
        link.post(Op::FetchAdd(link.mr.remote(SOURCE), 0), link.pieces(TARGET, 8, 1), 0)?;
        link.completions(1).map(drop)
    })
}

/// Destroying a QP between `ibv_start_poll` and `ibv_next_poll` leaves nothing dangling.
pub fn destroy_while_polling(style: Style) -> Result<()> {
    // With a CQ lock, verbs allows no such call.
    let link =
        Link::shaped(style, Shape { cq_flags: IBV_CREATE_CQ_ATTR_SINGLE_THREADED, ..Default::default() })?;
    let (doomed, _peer) = link.pd.connected_pair(&link.spec, &link.path)?;
    link.post_on(&doomed, &[link.write(1), link.write(2)])?;
    link.post_on(&link.from, &[link.write(3)])?;
    let mut poll = link.cq.start_poll()?.expect("an emulated NIC completes a local write at once");
    assert_eq!(poll.wr_id(), 1);
    doomed.handle.destroy()?;
    // The next QP may get the same number and memory.
    let _successors = link.pd.connected_pair(&link.spec, &link.path)?;
    assert!(poll.advance()?);
    assert_eq!((poll.wr_id(), poll.read_qp_num()), (3, link.from.number()));
    assert!(!poll.advance()?);
    Ok(())
}

/// A failed `ibv_start_poll` holds no lock and loses no completion.
pub fn failed_start_poll(style: Style) -> Result<()> {
    let link = Link::new(style)?;
    for id in 0..4 {
        assert!(link.cq.start_poll()?.is_none());
        link.post_on(&link.from, &[link.write(id)])?;
        let cq = link.cq.raw().cast::<ibv_cq_ex>();
        // SAFETY: a live extended CQ.
        let refusal =
            unsafe { (*cq).start_poll.expect("an extended CQ")(cq, &mut ibv_poll_cq_attr { comp_mask: 1 }) };
        assert_eq!(refusal, libc::EINVAL);
        let found =
            thread::scope(|scope| scope.spawn(|| link.completions(1)).join().expect("the other thread"))?;
        assert_eq!(found[0].wr_id, id);
    }
    Ok(())
}

/// Cleaning a CQ moves whole entries, works across the ring's end, and tells the NIC of the room it has made.
pub fn cleaning(style: Style) -> Result<()> {
    const KEPT: usize = 5;
    let cap = ibv_qp_cap { max_send_wr: 64, ..Shape::default().cap };
    let link = Link::shaped(style, Shape { cap, ..Default::default() })?;
    let writes = |count: usize| Vec::from_iter((0..count).map(|_| link.write(9)));
    // A round takes 101 of the 64 entries, so they all get their turn as the first, on laps of both kinds.
    for round in 0..128 {
        let (doomed, _peer) = link.pd.connected_pair(&link.spec, &link.path)?;
        // Short enough to travel in the CQE, where the NIC does that.
        let messages = pattern(KEPT * 32, round);
        link.mr.write(SOURCE, &messages);
        for index in 0..KEPT {
            link.receive(&link.to, index as u64, &[link.mr.sge(TARGET + 64 + index * 32, 32)])?;
            let pieces = link.pieces(SOURCE + index * 32, 32, 1);
            link.post_on(&link.from, &[Work { id: 8, op: Op::Send, pieces, flags: 0 }])?;
            link.post_on(&doomed, &writes(10))?;
        }
        if round % 2 == 0 { doomed.set_state(IBV_QPS_RESET) } else { doomed.handle.destroy() }?;
        // These overrun the CQ unless its record has been updated.
        link.post_on(&link.from, &writes(41))?;
        let ids: Vec<_> = link.completions(2 * KEPT + 41)?.iter().map(|wc| wc.wr_id).collect();
        assert_eq!(ids, [&[0, 1, 2, 3, 4], &[8; KEPT], &[9; 41][..]].concat(), "round {round}");
        assert_eq!(link.mr.read(TARGET + 64, KEPT * 32), messages, "round {round}");
        link.assert_idle();
    }
    Ok(())
}

/// A datagram's completion names its sender, and no more bits than that. An SRQ changes nothing in it.
pub fn source_qp(style: Style) -> Result<()> {
    let [own, shared] = [None, Some(7)].map(|shared| -> Result<_> {
        let link = Link::shaped(style, Shape { shared, ..Default::default() })?;
        let wc = link.send(Op::Send, 16, 1, 0, 0)?;
        assert_eq!((wc.src_qp, wc.wc_flags), (link.from.number(), IBV_WC_GRH));
        Ok(wc.sl)
    });
    // On RoCE it is not the sender's level, and on hns it tells the kind of packet.
    println!("sl {}", own?);
    println!("sl {} through an SRQ", shared?);
    Ok(())
}
