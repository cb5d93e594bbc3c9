//! The ends of rings, and slots that are used again.

use std::io::Result;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::*;

/// A WQE of several blocks is right from every start near the ring's end.
pub(super) fn ring_end(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    let longest = connection.requester.cap.max_inline_data.min(220) as usize;
    let pointers = [3, 6, 10, 14].map(|count| (300, count, 0));
    let inline = [(longest, 1), (longest, 5), (longest / 2, 3), (longest / 3, 2)];
    for (length, count, flags) in
        pointers.into_iter().chain(inline.map(|(length, count)| (length, count, IBV_SEND_INLINE)))
    {
        // The ring has at most 64 WQEBBs. With 0, 1 or 2 short WQEs in between, the long one starts at each of them.
        for step in 0..192 {
            connection.assert_sends(Op::Send, length, count, flags)?;
            (0..step / 64).try_for_each(|_| connection.assert_sends(Op::Send, 1, 1, 0).map(drop))?;
        }
    }
    Ok(())
}

/// The last slot gets the owner bit of its own lap, odd or even, from every setter.
pub(super) fn last_slot(style: Style) -> Result<()> {
    let cap = ibv_qp_cap { max_send_wr: 512, ..options().cap };
    let connection = style.connect(Options { cap, ..options() })?;
    for (count, flags) in [(1, 0), (3, 0), (1, IBV_SEND_INLINE), (3, IBV_SEND_INLINE)] {
        (0..2 * 512).try_for_each(|_| connection.assert_sends(Op::Send, 24, count, flags).map(drop))?;
    }
    Ok(())
}

/// A WQE of a list has none of the doorbell's fields that a single one left in its slot. The emulator checks.
pub(super) fn direct_then_ordinary(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    let lap = connection.requester.cap.max_send_wr as usize;
    for flags in [0, IBV_SEND_INLINE, 0] {
        (0..lap).try_for_each(|_| connection.assert_sends(Op::Send, 8, 1, flags).map(drop))?;
        (0..lap).try_for_each(|_| connection.assert_sends_list(2, 8, flags))?;
    }
    Ok(())
}

/// Inline data in several pieces crosses the end of the extended SGE ring intact.
pub(super) fn inline_across_the_end(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    // Each request takes 13 extended SGEs, so 1024 requests start at every entry of a ring of up to 1024.
    (0..1100)
        .try_for_each(|step| connection.assert_sends(Op::Send, 203, 2 + step % 6, IBV_SEND_INLINE).map(drop))
}

/// All of the granted inline size can be sent, by every request of a full queue, however small `max_send_sge` is.
pub(super) fn all_advertised_inline(style: Style) -> Result<()> {
    for max_inline_data in [1, 9, 32, 33, 64, 100, 512, 800] {
        let cap = ibv_qp_cap {
            max_send_wr: 64,
            max_recv_wr: 256,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data,
        };
        let connection = style.connect(Options { cap, cq_entries: 512, ..options() })?;
        let granted = connection.requester.cap;
        // hip08 has no more than 32 bytes, and grants that.
        assert!(granted.max_inline_data >= max_inline_data.min(32), "{granted:?}");
        connection.assert_sends_list(
            granted.max_send_wr as usize,
            granted.max_inline_data as usize,
            IBV_SEND_INLINE,
        )?;
    }
    Ok(())
}

/// A slot that is reused for another kind of request keeps no old flag or side data.
pub(super) fn reused_slots(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    let one = |op, pieces: Vec<Sge>, opcode| {
        connection.post_one(op, &pieces, IBV_SEND_FENCE)?;
        assert_eq!(connection.successes(1)?[0].opcode, opcode);
        Ok(())
    };
    // Seven kinds, against rings whose sizes are powers of two, put every kind after every other.
    for step in 0..7 * 64 * 7 {
        let (source, target) = (connection.source.remote(0), connection.target.remote(0));
        match (step + step / 448) % 7 {
            0 => {
                assert_eq!(
                    immediate(&connection.assert_sends(Op::SendImmediate(77), 9, 1, IBV_SEND_SOLICITED)?),
                    77
                )
            }
            1 => assert_eq!(
                connection.assert_sends(Op::Send, 30, 2, IBV_SEND_INLINE)?.wc_flags & IBV_WC_WITH_IMM,
                0
            ),
            2 => assert_eq!(connection.assert_sends(Op::Send, 0, 0, 0)?.wc_flags & IBV_WC_WITH_IMM, 0),
            other if style.kind == IBV_QPT_UD => {
                let (length, count, flags) =
                    [(7, 2, IBV_SEND_INLINE), (90, 5, 0), (200, 1, IBV_SEND_INLINE), (1, 1, 0)][other - 3];
                connection.assert_sends(Op::Send, length, count, flags)?;
            }
            3 => connection.assert_moves(90, 0, || {
                one(Op::Write(target), connection.source.sges(0, 90, 2), IBV_WC_RDMA_WRITE)
            })?,
            4 => connection.assert_moves(20, 0, || {
                one(Op::Read(source), connection.target.sges(0, 20, 1), IBV_WC_RDMA_READ)
            })?,
            5 => connection.assert_moves(8, 0, || {
                one(Op::FetchAdd(source, 1), connection.target.sges(0, 8, 1), IBV_WC_FETCH_ADD)
            })?,
            _ => {
                let swap = Op::CompareSwap { target: source, compare: 0, swap: 0 };
                connection
                    .assert_moves(8, 0, || one(swap, connection.target.sges(0, 8, 1), IBV_WC_COMP_SWAP))?
            }
        }
    }
    Ok(())
}

/// The counters of a WQE, a doorbell and a record have 16 bits. The newer APIs' run receives through an SRQ.
pub(super) fn counter_overflow(style: Style) -> Result<()> {
    let connection = style.connect(Options { srq: style.extended.then_some(7), ..options() })?;
    (0..66_000).try_for_each(|step| connection.assert_sends(Op::Send, 12, 1 + step % 5, 0).map(drop))
}

/// An empty send has no SGE, whether its list is empty or its SGEs are. The emulator refuses an hns WQE that counts an empty one.
pub(super) fn empty_send(style: Style) -> Result<()> {
    let connection = style.connect(options())?;
    for count in [0, 1, 2, 5] {
        connection.assert_sends(Op::Send, 0, count, 0)?;
        connection.assert_sends(Op::Send, 50, 2, 0)?;
    }
    Ok(())
}

/// A short SRQ request ends with its marker, and so has none of the SGEs that its slot held before.
pub(super) fn short_shared_receive(style: Style) -> Result<()> {
    let connection = style.connect(Options { srq: Some(7), ..options() })?;
    for _ in 0..4 {
        (0..7).try_for_each(|_| {
            connection.receive(&connection.responder, 2, &connection.target.sges(0, 3000, 3))
        })?;
        for _ in 0..7 {
            connection.post_one(Op::Send, &connection.source.sges(0, 1, 1), 0)?;
            connection.successes(2)?;
        }
    }
    connection.receive(&connection.responder, 2, &[connection.target.sge(0, 100)])?;
    connection.post_one(Op::Send, &connection.source.sges(0, 200, 1), 0)?;
    let statuses: Vec<_> = connection.wait(2)?.iter().map(|wc| (wc.wr_id, wc.status)).collect();
    assert!(statuses.contains(&(2, IBV_WC_LOC_LEN_ERR)), "{statuses:?}");
    Ok(())
}
