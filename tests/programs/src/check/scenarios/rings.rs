//! Faults that rdma-core's Soft-RoCE provider has had. These run through ferroce on Linux alone.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::scenarios::words::{statuses, verdict};

pub fn length_sums() -> io::Result<()> {
    let context = Context::open_first()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(8, None)?);
    let mut spec = QpSpec::new(IBV_QPT_RC, &cq).with_builder();
    spec.cap = ibv_qp_cap { max_send_sge: 2, max_recv_sge: 2, max_inline_data: 64, ..spec.cap };
    let (qp, _peer) = pd.connected_pair(&spec, &context.local_path(1)?)?;
    let memory = pd.register_new(4096, ALL_ACCESS)?;
    let (room, write) = (qp.cap.max_inline_data, Op::Write(memory.remote(2048)));
    memory.write(0, &[7; 1024]);
    let pieces = |lengths: [u32; 2]| {
        // SAFETY: a provider has to refuse the long ones before it reads them, which is what is tested.
        lengths.map(|length| unsafe { Sge::from_raw(ibv_sge { length, ..memory.sge(0, 0).raw() }) })
    };

    for (label, lengths, inline) in [
        ("inline pieces that fill the room", [room - 8, 8], IBV_SEND_INLINE),
        ("inline pieces one byte over", [room - 8, 9], IBV_SEND_INLINE),
        ("inline pieces whose sum wraps", [u32::MAX - 7, 16], IBV_SEND_INLINE),
        ("two pieces", [100, 200], 0),
        ("pieces whose sum wraps", [u32::MAX - 7, 16], 0),
    ] {
        let pieces = pieces(lengths);
        let outcome = |posted: io::Result<()>| {
            if posted.is_err() {
                return Ok(verdict(posted)
                    .replace("ENOMEM", "refused")
                    .replace("EINVAL", "refused")
                    .replace("ENOSPC", "refused"));
            }
            let done = statuses(cq.wait(1)?);
            let written = memory.read(2048, 1024).iter().filter(|&&byte| byte == 7).count();
            memory.write(2048, &[0; 1024]);
            Ok::<_, io::Error>(format!(
                "{done}, all written {}",
                written == (lengths[0] + lengths[1]) as usize
            ))
        };
        let posted = qp.post_send(&mut SendWr::new(1, write, &pieces).flags(IBV_SEND_SIGNALED | inline));
        note!(format!("{label}, ibv_post_send"), "{}", outcome(posted.map_err(Into::into))?);
        let mut batch = qp.extended()?.start();
        let request = batch.request(1, IBV_SEND_SIGNALED, write);
        _ = if inline != 0 { request.inline_list(&pieces) } else { request.sge_list(&pieces) };
        note!(format!("{label}, ibv_wr_*"), "{}", outcome(batch.complete())?);
    }
    let wrapping = pieces([u32::MAX - 7, 16]);
    note!(
        "a receive whose sum wraps is refused",
        "{}",
        qp.post_recv(&mut RecvWr::new(1, &wrapping)).is_err()
    );
    Ok(())
}

pub fn smallest_rings() -> io::Result<()> {
    let context = Context::open_first()?;
    let pd = context.alloc_pd()?;
    let memory = pd.register_new(4096, ALL_ACCESS)?;
    let piece = [memory.sge(0, 8)];
    let small_cq = || context.create_cq_ex(&CqSpec { entries: 1, ..Default::default() });
    let (sends, receives) = (small_cq()?, small_cq()?);
    let mut spec = QpSpec { recv_cq: (*receives).clone(), ..QpSpec::new(IBV_QPT_RC, &sends).with_builder() };
    spec.cap = ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, ..spec.cap };
    let (qp, peer) = pd.connected_pair(&spec, &context.local_path(1)?)?;
    note!("granted", "{} send, {} receive", qp.cap.max_send_wr, peer.cap.max_recv_wr);

    let send = |builder: bool| {
        if !builder {
            return Ok(qp.post_send(&mut SendWr::new(1, Op::Send, &piece))?);
        }
        let mut batch = qp.extended()?.start();
        batch.request(1, IBV_SEND_SIGNALED, Op::Send).sge(piece[0]);
        batch.complete()
    };
    for (lap, builder) in [false, true, true, false].into_iter().enumerate() {
        // Without a receive the send stays in its ring.
        send(builder)?;
        let full = [send(false).is_err(), send(true).is_err()];
        peer.post_recv(&mut RecvWr::new(2, &piece))?;
        // Each of these asks for a second entry, and ibv_next_poll answers ENOENT.
        let mut room = [ibv_wc::default(); 2];
        for cq in [&sends, &receives] {
            crate::scenarios::network::settle(|| Ok(cq.poll_ex(&mut room)? == 1))?;
        }
        let empty = sends.poll_ex(&mut room)? + receives.poll(&mut room)? == 0;
        note!(format!("lap {lap}"), "a second send is refused {full:?}, the CQs are empty again {empty}");
    }
    qp.post_recv(&mut RecvWr::new(3, &piece))?;
    note!("a second receive", "{}", verdict(qp.post_recv(&mut RecvWr::new(4, &piece))));
    Ok(())
}
