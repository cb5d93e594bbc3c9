//! A program that uses a little of every verb, and goes on whatever fails.

use std::io;

use crate::*;

/// Opens the rig's device anew, and closes it again. Says whether nothing essential failed.
pub fn run(rig: &Rig) -> io::Result<()> {
    // SAFETY: the rig's context keeps the device. These are a constructor and its destructor.
    let context = unsafe {
        let verbs = library()?;
        Context::adopt(
            (verbs.ibv_open_device)((*rig.context.raw()).device),
            verbs.ibv_close_device,
            Vec::new,
        )?
    };
    let _ = (context.query_device_ex(), context.query_port(1));
    let (pd, cq) = (context.alloc_pd()?, create_cq(&context, 40)?);
    let memory = pd.register_new(4096, ALL_ACCESS | IBV_ACCESS_MW_BIND)?;
    let (address, srq) = (pd.create_ah(&rig.path.address), pd.create_srq(4, 2)?);
    let _ = (srq.query(), srq.modify(ibv_srq_attr { srq_limit: 1, ..Default::default() }, IBV_SRQ_LIMIT));
    let _window = pd.alloc_mw(IBV_MW_TYPE_2);
    let spec = |kind| QpSpec { send_cq: (*cq).clone(), recv_cq: (*cq).clone(), ..rig.spec(kind) };
    let _xrc = context.open_xrcd().map(|xrcd| {
        (
            pd.create_xrc_srq(&xrcd, &cq, 4, 1),
            pd.create_qp(&QpSpec { xrcd: Some(xrcd), ..QpSpec::new(IBV_QPT_XRC_RECV, &cq) }),
        )
    });
    let mut qps = Vec::new();
    for (&kind, srq) in rig.card.kinds.iter().zip([None, Some(srq.clone()), None]) {
        let qp = pd.create_qp(&QpSpec { srq: srq.clone(), ..spec(kind) })?;
        qp.connect(&rig.path, qp.number())?;
        let _ = qp.query(IBV_QP_STATE | IBV_QP_CAP | IBV_QP_AV);
        // Post as much as the provider granted, which its rings must hold.
        let pieces = |count: u32| vec![memory.sge(0, 64); count.min(64) as usize];
        let inline = [memory.sge(0, qp.cap.max_inline_data.min(2048) as usize)];
        let to = address.as_ref().ok().filter(|_| kind == IBV_QPT_UD).map(|ah| (ah, qp.number()));
        for (gather, flags) in
            [(&pieces(1)[..], 0), (&pieces(qp.cap.max_send_sge), 0), (&inline, IBV_SEND_INLINE)]
        {
            let _ = match &srq {
                Some(srq) => srq.post_recv(&mut RecvWr::new(1, &[memory.sge(0, 4096)])),
                None => qp.post_recv(&mut RecvWr::new(1, &pieces(qp.cap.max_recv_sge))),
            };
            let _ = rig.post(
                &qp,
                &[Work { flags: flags | IBV_SEND_SIGNALED, to, ..Work::new(2, Op::Send, gather) }],
            );
        }
        let _ = (cq.arm(false), rig.poll(&cq, 4));
        qps.push(qp);
    }
    let _ = (cq.resize(100), rig.poll(&cq, 32));
    qps[0].set_state(IBV_QPS_RESET)
}
