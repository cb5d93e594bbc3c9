//! Requests that are refused.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Nic, User};
use crate::scenarios::words::verdict;

pub fn refused(user: &User) -> io::Result<()> {
    let too_large = if matches!(user.nic, Nic::Mlx4 | Nic::Mlx5) { "ENOMEM" } else { "EINVAL" };
    let (piece, write) = ([user.memory.sge(0, 8)], Op::Write(user.memory.remote(4096)));
    let post = |qp: &Qp, mut request: SendWr| verdict(qp.post_send(&mut request));

    let (idle, _) = user.qp()?;
    let (number, not_ready) = (idle.number(), if user.nic == Nic::Mlx5 { "ENOMEM" } else { "EINVAL" });
    let facts =
        facts!["QP {number:#x} cannot take RDMA_WRITE (wr_id 0x2a): it is in RESET, and sends need RTS"];
    // Stock mlx4 takes the request, which is then lost.
    if user.nic != Nic::Mlx4 || user.context.is_ferroce() {
        user.expect_printed(post(&idle, SendWr::new(42, write, &piece)), not_ready, facts);
    }

    let path = Path { timeout: 20, rnr_retries: 7, ..user.path()? };
    let [(qp, _), (peer, _)] = user.pair([path; 2])?;
    let ibv_qp_cap { max_send_wr, max_send_sge, max_recv_sge, max_inline_data, .. } = qp.cap;
    let facts = facts!["num_sge is 40, and the QP's max_send_sge is {max_send_sge}."];
    user.expect_printed(post(&qp, SendWr::new(1, write, &[piece[0]; 40])), too_large, facts);
    let facts = facts!["2000 bytes inline, and the QP's max_inline_data is {max_inline_data}."];
    user.expect_printed(
        post(&qp, SendWr::new(1, write, &[user.memory.sge(0, 2000)]).flags(IBV_SEND_INLINE)),
        too_large,
        facts,
    );
    let outcome = verdict(qp.post_recv(&mut RecvWr::new(1, &[piece[0]; 40])));
    let facts = facts!["num_sge is 40, and its max_recv_sge is {max_recv_sge}."];
    user.expect_printed(outcome, if user.nic == Nic::Mlx4 { "ENOMEM" } else { "EINVAL" }, facts);

    // Sends that wait for a receive fill a queue on any NIC.
    let fill = |qp: &Qp, flags| {
        let mut outcomes = (0..=max_send_wr).map(|_| post(qp, SendWr::new(1, Op::Send, &piece).flags(flags)));
        outcomes.find(|outcome| outcome != "ok").unwrap_or_default()
    };
    let full = format!("the send queue is full (max_send_wr is {max_send_wr})");
    user.expect_held_back(fill(&qp, IBV_SEND_SIGNALED), "ENOMEM", facts!["{full}", "Poll the send CQ"]);
    // Soft-RoCE frees a request's place whether or not it is signaled.
    if user.nic != Nic::Rxe {
        let facts = facts!["{full}", "none of its {max_send_wr} requests is signaled", "IBV_SEND_SIGNALED"];
        user.expect_printed(fill(&peer, 0), "ENOMEM", facts);
    }
    Ok(())
}
