//! How much is printed.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{User, last_explanation};

/// Posts, control verbs and completions fail from four threads, with numbers that keep changing.
pub fn million_failures(user: &User) -> io::Result<()> {
    let (context, memory, path) = (&user.context, &user.memory, user.path()?);
    let [(qp, _), _peer] = user.pair([path; 2])?;
    let fail = |round: u64| {
        let pieces = [memory.sge(0, 1); 48];
        match round % 16 {
            0 => context.create_cq(-(round as i32), None).is_err(),
            spare => qp.post_send(&mut SendWr::new(round, Op::Send, &pieces[spare as usize..])).is_err(),
        }
    };
    let mut failures = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| (0..250_000).filter(|&round| fail(round)).count()));
        threads.into_iter().map(|thread| thread.join().expect("a thread")).sum::<usize>()
    });
    for round in 1..=50 {
        let ([(qp, cq), _peer], piece) = (user.pair([path; 2])?, [memory.sge(round, round).with_key(7)]);
        qp.post_send(link(&mut [SendWr::new(round as u64, Op::Send, &piece); 8]))?;
        failures += cq.wait(8)?.iter().filter(|completion| completion.status != IBV_WC_SUCCESS).count();
    }
    let printed = user.read_printed();
    print!("{printed}");
    user.require(failures == 1_000_400, format_args!("{failures} failures"));
    user.require(printed.lines().count() == 4, "three causes should take four lines");
    Ok(())
}

/// Each set of bits in `attr_mask` is a cause of its own.
pub fn many_causes(user: &User) -> io::Result<()> {
    let (qp, _) = user.qp()?;
    let [(init, mask), ..] = user.path()?.transitions(IBV_QPT_RC, 0);
    for bits in 1..32 {
        // Five bits in a row, from this one to IBV_QP_MAX_QP_RD_ATOMIC.
        let extra = bits * IBV_QP_TIMEOUT;
        user.require(qp.modify(&init, mask | extra).is_err(), "a wrong attr_mask was accepted");
    }
    let printed = user.read_printed();
    print!("{printed}");
    user.require(printed.lines().count() == 25, "there should be 24 causes and a last line");
    user.require(
        printed.ends_with("FERROCE_LOG=debug shows the rest.\n"),
        "it does not say that there is more",
    );
    user.require(
        last_explanation()
            .contains("IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_RQ_PSN | IBV_QP_MAX"),
        "the last one is not kept",
    );
    let elsewhere = std::thread::spawn(last_explanation).join().expect("a thread");
    user.require(elsewhere.is_empty(), "a thread that met no failure has an explanation");
    Ok(())
}

/// A good request, a probe, and the same mistake twice, for tests that read standard error themselves.
pub fn one_of_each() -> io::Result<()> {
    let context = Context::open_first()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(4, None)?);
    let (mut spec, memory) = (QpSpec::new(IBV_QPT_RC, &cq), pd.register_new(4096, ALL_ACCESS)?);
    let (qp, peer) = pd.connected_pair(&spec, &context.local_path(1)?)?;
    peer.post_recv(&mut RecvWr::new(0x51, &[memory.sge(64, 32)]))?;
    qp.post_send(&mut SendWr::new(0x52, Op::Send, &[memory.sge(0, 24)]))?;
    cq.wait(2)?;
    spec.cap.max_send_sge = 5000;
    assert!(pd.create_qp(&spec).is_err());
    assert!(context.create_cq(0, None).is_err() && context.create_cq(-1, None).is_err());
    Ok(())
}
