//! What CQEs hold, and polling sessions that something interrupts.

use std::io::Result;
use std::thread;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::*;

/// Data that the NIC returns inside a CQE, or over the receive's WQE, reaches the buffer, at every length.
pub(super) fn data_in_cqe(style: Style) -> Result<()> {
    let (connection, shared) =
        (style.connect(options())?, style.connect(Options { srq: Some(7), ..options() })?);
    for length in 0..=130 {
        connection.assert_sends(Op::Send, length, 1, 0)?;
        shared.assert_sends(Op::Send, length, 1, 0)?;
        for count in [1, 3, 9] {
            connection.assert_moves(length, 0, || {
                connection.post_one(
                    Op::Read(connection.source.remote(0)),
                    &connection.target.sges(0, length, count),
                    0,
                )?;
                connection.successes(1).map(drop)
            })?;
        }
    }
    connection.assert_moves(8, 0, || {
        connection.post_one(
            Op::FetchAdd(connection.source.remote(0), 0),
            &connection.target.sges(0, 8, 1),
            0,
        )?;
        connection.successes(1).map(drop)
    })
}

/// Destroying a QP between `ibv_start_poll` and `ibv_next_poll` leaves nothing dangling.
pub(super) fn destroy_while_polling(style: Style) -> Result<()> {
    // With a CQ lock, verbs allows no such call.
    let mut fixture = Fixture::open(Options { apis: style.apis(), ..options() })?;
    let (fields, flags) = (IBV_WC_STANDARD_FLAGS, IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
    let spec = CqSpec { entries: 63, fields, flags, parent_domain: Some(fixture.pd.clone()), channel: None };
    // SAFETY: only this thread uses the queues.
    fixture.send_cq = unsafe { fixture.context.create_cq_ex_unchecked(&spec)? };
    fixture.receive_cq = fixture.send_cq.clone();
    let connection = fixture.connect()?;
    let (doomed, _peer) = connection.pair(style.kind);
    connection.post_writes(&doomed, [1, 2])?;
    connection.post_writes(&connection.requester, [3])?;
    let mut poll = connection.send_cq.start_poll()?.expect("an emulated NIC completes a local write at once");
    assert_eq!(poll.wr_id(), 1);
    doomed.handle.destroy()?;
    // The next QP may get the same number and memory.
    let _successors = connection.pair(style.kind);
    assert!(poll.advance()?);
    assert_eq!((poll.wr_id(), poll.read_qp_num()), (3, connection.requester.number()));
    assert!(!poll.advance()?);
    Ok(())
}

/// A failed `ibv_start_poll` holds no lock and loses no completion.
pub(super) fn failed_start_poll(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    for id in 0..4 {
        assert!(connection.send_cq.start_poll()?.is_none());
        connection.post_writes(&connection.requester, [id])?;
        let cq = connection.cq.raw().cast::<ibv_cq_ex>();
        // SAFETY: a live extended CQ.
        let refusal =
            unsafe { (*cq).start_poll.expect("an extended CQ")(cq, &mut ibv_poll_cq_attr { comp_mask: 1 }) };
        assert_eq!(refusal, libc::EINVAL);
        let found =
            thread::scope(|scope| scope.spawn(|| connection.successes(1)).join().expect("the other thread"))?;
        assert_eq!(found[0].wr_id, id);
    }
    Ok(())
}

/// Cleaning a CQ moves whole entries, works across the ring's end, and tells the NIC of the room it has made.
pub(super) fn cleaning(style: Style) -> Result<()> {
    const KEPT: usize = 5;
    let cap = ibv_qp_cap { max_send_wr: 64, ..options().cap };
    let connection = style.connect(Options { cap, ..options() })?;
    // A round makes 101 CQEs in a ring of 64, so rounds start at every entry, with either value of the owner bit.
    for round in 0..128 {
        let (doomed, _peer) = connection.pair(style.kind);
        // Short enough to travel in the CQE, where the NIC does that.
        let messages = pattern(KEPT * 32, round);
        connection.source.write(0, &messages);
        for index in 0..KEPT {
            connection.receive(
                &connection.responder,
                index as u64,
                &[connection.target.sge(64 + index * 32, 32)],
            )?;
            let pieces = connection.source.sges(index * 32, 32, 1);
            connection.post(&connection.requester, &[Work::new(8, Op::Send, &pieces)])?;
            connection.post_writes(&doomed, [9; 10])?;
        }
        if round % 2 == 0 { doomed.set_state(IBV_QPS_RESET) } else { doomed.handle.destroy() }?;
        // These overrun the CQ unless its record has been updated.
        connection.post_writes(&connection.requester, [9; 41])?;
        let ids: Vec<_> = connection.successes(2 * KEPT + 41)?.iter().map(|wc| wc.wr_id).collect();
        assert_eq!(ids, [&[0, 1, 2, 3, 4], &[8; KEPT], &[9; 41][..]].concat(), "round {round}");
        assert_eq!(connection.target.read(64, KEPT * 32), messages, "round {round}");
        connection.assert_idle();
    }
    Ok(())
}

/// A datagram's `src_qp` is its sender's QP number, without stray high bits. An SRQ changes nothing in it.
pub(super) fn source_qp(style: Style) -> Result<()> {
    let [own, shared] = [None, Some(7)].map(|srq| -> Result<_> {
        let connection = style.connect(Options { srq, ..options() })?;
        let wc = connection.assert_sends(Op::Send, 16, 1, 0)?;
        assert_eq!((wc.src_qp, wc.wc_flags), (connection.requester.number(), IBV_WC_GRH));
        Ok(wc.sl)
    });
    // On RoCE it is not the sender's level, and on hns it tells the kind of packet.
    println!("sl {}", own?);
    println!("sl {} through an SRQ", shared?);
    Ok(())
}
