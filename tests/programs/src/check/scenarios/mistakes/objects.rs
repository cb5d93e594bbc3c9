//! Objects that cannot be made, changed or destroyed.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Nic, User};
use crate::scenarios::words::verdict;

/// Libraries probe for a device's limits by exceeding them, so these explanations are held back.
pub fn caps(user: &User) -> io::Result<()> {
    let (limits, (qp, cq)) = (user.context.query_device()?, user.qp()?);
    let (entries, most) = (limits.max_cqe + 1, limits.max_cqe);
    let outcome = verdict(user.context.create_cq(entries, None));
    user.expect_held_back(
        outcome,
        "EINVAL",
        facts!["a CQ's cqe", "it is {entries}, and the maximum is {most}."],
    );

    type Field = fn(&mut ibv_qp_cap) -> &mut u32;
    let fields: [(&str, Field); 5] = [
        ("max_send_wr", |sizes| &mut sizes.max_send_wr),
        ("max_recv_wr", |sizes| &mut sizes.max_recv_wr),
        ("max_send_sge", |sizes| &mut sizes.max_send_sge),
        ("max_recv_sge", |sizes| &mut sizes.max_recv_sge),
        ("max_inline_data", |sizes| &mut sizes.max_inline_data),
    ];
    // hns grants less inline data than was asked for, and does not refuse.
    for (name, field) in &fields[..if user.nic == Nic::Hns { 4 } else { 5 }] {
        let create = |value| {
            let mut spec = QpSpec::new(IBV_QPT_RC, &cq);
            *field(&mut spec.cap) = value;
            verdict(user.pd.create_qp(&spec))
        };
        let outcome = create(2_000_000);
        user.expect_held_back(
            outcome,
            "EINVAL",
            facts!["a QP's {name}", "it is 2000000, and the maximum is "],
        );
        let said = super::last_explanation();
        let most = said.trim_end_matches('.').rsplit(' ').next().and_then(|most| most.parse::<u32>().ok());
        // A ring of a million entries is too much for a virtual machine.
        if let Some(most) = most.filter(|&most| most < 100_000) {
            let tries = [create(most), create(most + 1)];
            user.require(tries == ["ok", "EINVAL"], format_args!("the maximum and one more give {tries:?}"));
        }
    }

    let [init, rtr, (rts, mask)] = user.path()?.transitions(IBV_QPT_RC, qp.number());
    qp.modify(&init.0, init.1).and_then(|()| qp.modify(&rtr.0, rtr.1))?;
    let (outcome, most) =
        (qp.modify(&ibv_qp_attr { max_rd_atomic: 255, ..rts }, mask), limits.max_qp_init_rd_atom);
    user.expect_printed(
        verdict(outcome),
        "EINVAL",
        facts!["max_rd_atomic is 255, and the maximum is {most}."],
    );
    Ok(())
}

/// Under a limit of 64 KiB, of which the user's own region has 8.
pub fn locked_memory(user: &User) -> io::Result<()> {
    let limit = "the locked-memory limit is 64 KiB, with 8 KiB already pinned";
    let outcome = verdict(user.pd.register_new(1 << 20, ALL_ACCESS));
    user.expect_printed(
        outcome,
        "ENOMEM",
        facts!["cannot register 1 MiB at 0x", "{limit}", "ulimit -l unlimited"],
    );
    // Soft-RoCE's rings are the kernel's own memory.
    if user.nic != Nic::Rxe {
        let outcome = verdict(user.context.create_cq(4000, None));
        user.expect_printed(
            outcome,
            "ENOMEM",
            facts!["cannot create a CQ: that pins ", " KiB and a doorbell", "{limit}"],
        );
    }
    Ok(())
}

pub fn transitions(user: &User) -> io::Result<()> {
    let (qp, _) = user.qp()?;
    let ([init, rtr, rts], number) = (user.path()?.transitions(IBV_QPT_RC, qp.number()), qp.number());
    let refused = |(attributes, mask): Transition, facts: &[String]| {
        user.expect_printed(verdict(qp.modify(&attributes, mask)), "EINVAL", facts);
    };
    refused(rtr, facts!["QP {number:#x} cannot go to RTR: it is in RESET"]);
    refused((init.0, init.1 & !IBV_QP_PKEY_INDEX), facts!["to INIT", "needs IBV_QP_PKEY_INDEX in attr_mask"]);
    refused((init.0, init.1 | IBV_QP_QKEY), facts!["RC QP must not have IBV_QP_QKEY"]);
    refused((ibv_qp_attr { port_num: 9, ..init.0 }, init.1), facts!["no port 9", "has 1 port"]);
    qp.modify(&init.0, init.1)?;
    let mask = rtr.1 & !IBV_QP_RQ_PSN & !IBV_QP_MIN_RNR_TIMER | IBV_QP_SQ_PSN;
    refused(
        (rtr.0, mask),
        facts!["needs IBV_QP_RQ_PSN | IBV_QP_MIN_RNR_TIMER", "must not have IBV_QP_SQ_PSN"],
    );
    qp.modify(&rtr.0, rtr.1)?;
    qp.set_state(IBV_QPS_ERR)?;
    refused(rts, facts!["cannot go to RTS: it is in ERR", "through RESET"]);
    Ok(())
}

pub fn misuse(user: &User) -> io::Result<()> {
    let (verbs, (qp, cq)) = (library()?, user.qp()?);
    let outcome = verdict(user.pd.register(&user.memory, IBV_ACCESS_REMOTE_WRITE));
    user.expect_printed(
        outcome,
        "EINVAL",
        facts!["8 KiB", "IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE"],
    );
    user.expect_printed(verdict(user.context.create_cq(0, None)), "EINVAL", facts!["at least one entry"]);
    let number = qp.number();
    // SAFETY: the kernel only tries to pin the page, which is never mapped. The QP keeps the domain and the CQ.
    unsafe {
        let is_refused = (verbs.ibv_reg_mr)(user.pd.raw(), 4096 as _, 4096, 0).is_null();
        let outcome = verdict(check(-i32::from(is_refused)));
        let errno = if user.nic == Nic::Hns { "ENOMEM" } else { "EFAULT" };
        user.expect_printed(outcome, errno, facts!["4 KiB at 0x1000", "unmapped"]);
        let outcome = verdict(check((verbs.ibv_dealloc_pd)(user.pd.raw())));
        user.expect_held_back(
            outcome,
            "EBUSY",
            facts!["protection domain", "QP {number:#x}, 1 memory region"],
        );
        let outcome = verdict(check((verbs.ibv_destroy_cq)(cq.raw())));
        user.expect_held_back(outcome, "EBUSY", facts!["a CQ that is still in use, by QP {number:#x}."]);
    }

    // A verb that is missing gives NULL and errno, or a positive number. Libraries probe for these too.
    if user.context.is_ferroce() {
        let operations = user.context.extended();
        let (create, modify) =
            operations.create_wq.zip(operations.modify_cq).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: live objects, and attributes that point to nothing.
        unsafe {
            let is_refused = create(user.context.raw(), &mut Default::default()).is_null();
            user.expect_held_back(
                verdict(check(-i32::from(is_refused))),
                "EOPNOTSUPP",
                facts!["ibv_create_wq: ferroce has no"],
            );
            if user.nic == Nic::Rxe {
                let mut change = ibv_modify_cq_attr { attr_mask: IBV_CQ_ATTR_MODERATE, ..Default::default() };
                user.expect_held_back(
                    modify(cq.raw(), &mut change).to_string(),
                    "95",
                    facts!["has no", "moderation"],
                );
            }
        }
    }
    Ok(())
}
