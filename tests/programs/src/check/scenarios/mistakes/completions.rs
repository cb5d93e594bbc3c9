//! Requests that are accepted, and then fail.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Nic, User, status};
use crate::scenarios::network::{IPV4, LINK_LOCAL, gid_index, vector};
use crate::scenarios::words::{async_event_name, verdict};

const NO_ANSWER: &str = "transport retry counter exceeded";

impl User {
    /// Two connected QPs whose ACK timeout is long enough for a loaded machine.
    fn patient_pair(&self) -> io::Result<[(Qp, Cq); 2]> {
        self.pair([Path { timeout: 20, ..self.path()? }; 2])
    }

    /// Posts a request with two good ones behind it. Only the first is explained.
    fn fails(&self, op: Op, pieces: &[Sge], expected: &str, facts: &[String]) -> io::Result<()> {
        let [(qp, cq), (peer, _)] = self.patient_pair()?;
        let good = [self.memory.sge(0, 8)];
        let behind = SendWr::new(2, Op::Write(self.memory.remote(64)), &good);
        qp.post_send(link(&mut [SendWr::new(0xbad, op, pieces), behind, behind]))?;
        let ends = [
            format!("QP {:#x}: ", qp.number()),
            format!("peer QP {:#x} at {IPV4}", peer.number()),
            "(wr_id 0xbad)".into(),
        ];
        self.expect_printed(status(&cq)?, expected, &[facts, &ends].concat());
        self.require(
            cq.wait(2)?.iter().all(|it| it.status == IBV_WC_WR_FLUSH_ERR),
            "the rest are not flushed",
        );
        self.expect_silence("a flush");
        Ok(())
    }
}

pub fn bad_buffers(user: &User) -> io::Result<()> {
    const REMOTE: &str = "remote access error";
    // Soft-RoCE loses the status of a local error, in a different way on each kernel.
    let local = match std::env::var("IN_VM").as_deref() {
        Ok("6.1") => "local QP operation error",
        Ok(_) => "Work Request Flushed Error",
        Err(_) => "local protection error",
    };
    let (memory, piece) = (&user.memory, user.memory.sge(0, 8));
    let (start, lkey, rkey, target) = (piece.raw().addr, memory.lkey(), memory.rkey(), memory.remote(64));
    let (write, wrong, to) = (Op::Write(target), lkey ^ 0x1_0000, target.address);
    user.fails(
        write,
        &[piece.with_key(wrong)],
        local,
        facts![
            "RDMA_WRITE (wr_id 0xbad) of 8 bytes, local {start:#x} lkey {wrong:#x}, remote {to:#x} rkey {rkey:#x}",
            "no registered region has lkey {wrong:#x}",
            "lies in the one with lkey {lkey:#x}"
        ],
    )?;
    // SAFETY: the data is not inline, so only the NIC would read it.
    let past = unsafe { Sge::from_raw(ibv_sge { addr: start + 8100, length: 100, lkey }) };
    user.fails(
        write,
        &[piece, past],
        if local.contains("QP operation") { "local protection error" } else { local },
        facts!["of 108 bytes", "SGE 1", "ends 8 bytes past the region", "8192 bytes at {start:#x}"],
    )?;
    let gone = user.pd.register(memory, ALL_ACCESS)?.lkey();
    user.fails(write, &[piece.with_key(gone)], local, facts!["lkey {gone:#x}", "was deregistered"])?;
    let foreign = user.context.alloc_pd()?.register(memory, ALL_ACCESS)?;
    user.fails(write, &[foreign.sge(0, 8)], local, facts!["another protection domain"])?;

    let wrong = rkey ^ 0x1_0000;
    user.fails(
        Op::Write(Remote { rkey: wrong, ..target }),
        &[piece],
        REMOTE,
        facts!["remote access error (status 10", "no registered region has rkey {wrong:#x}"],
    )?;
    user.fails(Op::Write(memory.remote(8190)), &[piece], REMOTE, facts!["ends 6 bytes past the region"])?;
    let private = user.pd.register(memory, IBV_ACCESS_LOCAL_WRITE)?;
    user.fails(
        Op::Read(private.remote(0)),
        &[piece],
        REMOTE,
        facts!["RDMA_READ", "without IBV_ACCESS_REMOTE_READ"],
    )?;
    // A key that no region has may be a window's, so nothing is claimed of it.
    if user.nic != Nic::Hns {
        let window = user.pd.alloc_mw(IBV_MW_TYPE_2)?;
        let unbound = Op::Write(Remote { rkey: window.rkey(), ..target });
        user.fails(unbound, &[piece], REMOTE, facts!["Possible causes: the rkey is wrong"])?;
    }
    peer_elsewhere(user)?;
    short_receive(user)
}

/// The regions of a peer in another context are not known, so the causes are only possible ones.
fn peer_elsewhere(user: &User) -> io::Result<()> {
    let (other, (qp, cq), path) = (Context::open_first()?, user.qp()?, Path { timeout: 20, ..user.path()? });
    let peer = other.alloc_pd()?.create_qp(&QpSpec::new(IBV_QPT_RC, &other.create_cq(4, None)?))?;
    qp.connect(&path, peer.number())?;
    peer.connect(&path, qp.number())?;
    qp.post_send(&mut SendWr::new(1, Op::FetchAdd(user.memory.remote(64), 1), &[user.memory.sge(0, 8)]))?;
    let facts = facts!["ATOMIC_FETCH_AND_ADD", "Possible causes", "IBV_ACCESS_REMOTE_ATOMIC"];
    user.expect_printed(status(&cq)?, "remote access error", facts);
    Ok(())
}

fn short_receive(user: &User) -> io::Result<()> {
    let [(qp, cq), (peer, peer_cq)] = user.patient_pair()?;
    peer.post_recv(&mut RecvWr::new(7, &[user.memory.sge(512, 40)]))?;
    qp.post_send(&mut SendWr::new(1, Op::Send, &[user.memory.sge(0, 100)]))?;
    let (here, there) = match user.nic {
        Nic::Rxe => ("remote operation error", "local QP operation error"),
        _ => ("remote invalid request error", "local length error"),
    };
    user.expect_printed(
        status(&cq)?,
        here,
        facts!["SEND (wr_id 0x1) of 100 bytes", "receive is shorter than 100 bytes"],
    );
    user.expect_printed(
        status(&peer_cq)?,
        there,
        facts!["receive (wr_id 0x7) of 40 bytes", "longer than this receive"],
    );
    Ok(())
}

pub fn unreachable_peer(user: &User) -> io::Result<()> {
    let (mut path, index) = (user.path()?, gid_index(&user.context, IPV4)?);
    (path.address.grh.hop_limit, path.address.grh.traffic_class) = (1, 104);
    let piece = [user.memory.sge(0, 8)];
    let write = |qp: &Qp| qp.post_send(&mut SendWr::new(1, Op::Write(user.memory.remote(64)), &piece));

    let [(qp, cq), (peer, _)] = user.pair([path; 2])?;
    peer.set_state(IBV_QPS_RESET)?;
    write(&qp)?;
    let facts = facts![
        "for at least 134.2 ms (timeout 14, retry_cnt 1)",
        "from GID index {index} ({IPV4}, RoCE v2, veth0) to {IPV4}",
        "traffic class 104, hop limit 64 (the route's; the program gave hop limit 1)",
        "No send on this QP has ever completed",
    ];
    user.expect_printed(status(&cq)?, NO_ANSWER, facts);

    let [(qp, cq), (peer, _)] = user.pair([Path { timeout: 16, retries: 2, ..path }; 2])?;
    write(&qp)?;
    user.require(status(&cq)? == "success", "a good write failed");
    peer.set_state(IBV_QPS_RESET)?;
    write(&qp)?;
    user.expect_printed(
        status(&cq)?,
        NO_ANSWER,
        facts!["at least 805.3 ms", "Earlier sends on this QP did complete"],
    );

    // Only here does Linux keep the program's hop limit. Soft-RoCE has no RoCE v1.
    if user.nic != Nic::Rxe {
        path.address = vector(0, LINK_LOCAL);
        path.address.grh.hop_limit = 1;
        let [(qp, cq), (peer, _)] = user.pair([path; 2])?;
        peer.set_state(IBV_QPS_RESET)?;
        write(&qp)?;
        user.expect_printed(status(&cq)?, NO_ANSWER, facts!["hop limit 1, which no router passes"]);
    }
    Ok(())
}

pub fn path_mtu(user: &User) -> io::Result<()> {
    let facts = facts!["path_mtu is 4096", "active MTU is 1024", "Use IBV_MTU_1024"];
    let pair = user.pair([Path { mtu: IBV_MTU_4096, ..user.path()? }; 2]);
    if user.nic == Nic::Hns {
        user.expect_printed(verdict(pair), "EINVAL", facts);
        return Ok(());
    }
    let [(qp, cq), (peer, _)] = pair?;
    user.expect_silence("a path MTU that Linux accepts");
    // Soft-RoCE loops packets of any size back, so there the peer has to go.
    if user.nic == Nic::Rxe {
        peer.set_state(IBV_QPS_RESET)?;
    }
    qp.post_send(&mut SendWr::new(1, Op::Write(user.memory.remote(4096)), &[user.memory.sge(0, 4096)]))?;
    user.expect_printed(status(&cq)?, NO_ANSWER, facts);
    Ok(())
}

pub fn no_receive(user: &User) -> io::Result<()> {
    let facts = facts!["SEND (wr_id 0xbad) of 8 bytes", "The peer had no receive posted", "rnr_retry is 1"];
    user.fails(Op::Send, &[user.memory.sge(0, 8)], "RNR retry counter exceeded", facts)
}

pub fn cq_overrun(user: &User) -> io::Result<()> {
    let (cq, path) = (user.context.create_cq(4, None)?, user.path()?);
    let (mut spec, entries) = (QpSpec::new(IBV_QPT_RC, &cq), cq.capacity());
    spec.cap.max_send_wr = 4 * entries as u32;
    let (qp, (peer, _)) = (user.pd.create_qp(&spec)?, user.qp()?);
    qp.connect(&Path { timeout: 20, ..path }, peer.number())?;
    peer.connect(&path, qp.number())?;
    let (piece, ibv_qp_cap { max_send_wr, max_recv_wr, .. }) = ([user.memory.sge(0, 8)], qp.cap);
    let write = SendWr::new(1, Op::Write(user.memory.remote(64)), &piece);
    qp.post_send(link(&mut vec![write; entries as usize + 2]))?;
    let event = user.context.async_event(PATIENCE)?.ok_or(io::ErrorKind::TimedOut)?;
    let facts =
        facts!["overrun", "holds {entries} completions", "{max_send_wr} sends and {max_recv_wr} receives"];
    user.expect_printed(async_event_name(event.event_type)?, "CQ error", facts);
    Ok(())
}
