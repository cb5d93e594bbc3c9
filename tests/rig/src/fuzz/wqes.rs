//! Whatever a WQE holds, the device does not crash, and writes only to registered memory.

use super::{Step, Tally};
use crate::*;

const REGION_BYTES: usize = 256;

/// A step names a ring, a place in it, and the bits to flip there before the device looks.
pub fn run(rig: &Rig, [queues, request]: [u8; 2], steps: &[Step]) -> Tally {
    let (buffer, verbs) = (Buffer::new(3 * REGION_BYTES).unwrap(), library().unwrap());
    let middle = buffer.at(REGION_BYTES, REGION_BYTES);
    buffer.write(REGION_BYTES, &[0xff; REGION_BYTES]);
    // SAFETY: a constructor and its destructor. The buffer and the domain outlive the region.
    let (_region, key) = unsafe {
        let raw = (verbs.ibv_reg_mr)(rig.pd.raw(), middle.cast(), REGION_BYTES, ALL_ACCESS);
        (Handle::adopt(raw, verbs.ibv_dereg_mr, Vec::new).unwrap(), (*raw).lkey)
    };
    let at = |offset| middle as u64 + offset;
    // SAFETY: the pieces are within the region, and the last ends where it does.
    let pieces = [0, 64, 128, 248]
        .map(|offset| unsafe { Sge::from_raw(ibv_sge { addr: at(offset), length: 8, lkey: key }) });
    let target = Remote { address: at(224), rkey: key };

    let kind = rig.card.kinds[usize::from(queues >> 4) % rig.card.kinds.len()];
    let srq = (queues & 1 != 0).then(|| rig.pd.create_srq(3, 4).unwrap());
    // The provider believes its own WQEs when it polls, so the completions go to a CQ that nobody polls.
    let cq = rig.context.create_cq(15, None).unwrap();
    let mut spec = QpSpec { srq: srq.clone(), send_cq: cq.clone(), recv_cq: cq, ..rig.spec(kind) };
    spec.send_ops = 0;
    let qp = rig.pd.create_qp(&spec).unwrap();
    qp.connect(&rig.path, qp.number()).unwrap();
    let mut receive = RecvWr::new(1, &pieces);
    if let Some(srq) = &srq { srq.post_recv(&mut receive) } else { qp.post_recv(&mut receive) }.unwrap();

    let binding = rig.pd.alloc_mw(IBV_MW_TYPE_2).ok().map(|window| {
        let (rkey, region) = (window.rkey() ^ 1, rig.memory.clone());
        Binding { window, rkey, region, offset: 0, length: 64, access: IBV_ACCESS_REMOTE_WRITE }
    });
    let some = &pieces[usize::from(request >> 6)..];
    let (op, pieces) = match (request % 8, &binding) {
        (0 | 1, _) if kind == IBV_QPT_RC => (Op::Read(target), some),
        (2, _) if kind == IBV_QPT_RC => (Op::CompareSwap { target, compare: 0, swap: 1 }, &pieces[3..]),
        (3, Some(binding)) if kind != IBV_QPT_UD => (Op::Bind(binding), &[][..]),
        (4 | 5, _) if kind != IBV_QPT_UD => (Op::WriteImmediate(target, 7), some),
        _ => (Op::Send, some),
    };
    let inline = request & 8 != 0 && matches!(op, Op::Send | Op::WriteImmediate(..));
    let address = (kind == IBV_QPT_UD).then(|| rig.pd.create_ah(&rig.path.address).unwrap());
    let to = address.as_ref().map(|address| (address, qp.number()));
    let flags = IBV_SEND_SIGNALED | if inline { IBV_SEND_INLINE } else { 0 };

    let (rings, steps) = (layout(&qp), steps.to_vec());
    *hold(&SPY.on_return) = Some(Box::new(move || {
        for [ring, place, range, bits] in steps {
            let ring = match ring % 8 {
                0 => rings.receive,
                1 if rings.extended_sges.entries != 0 => rings.extended_sges,
                2 if rings.srq_indexes.entries != 0 => rings.srq_indexes,
                _ => rings.send,
            };
            let place = usize::from(place) % (32 << (range % 4)) % ring.range().len();
            // SAFETY: the address is in one of the QP's rings.
            unsafe { spoil(ring.address + place as u64, bits) };
        }
    }));
    // BlueFlame copies the last WQE, and the emulator compares that with the ring. So a second WQE follows the spoilt one.
    let last = if kind == IBV_QPT_UD { Op::Send } else { Op::Write(target) };
    let list = [Work { id: 2, op, pieces, flags, to }, Work { to, ..Work::new(3, last, &[]) }];
    qp.post_send(link(&mut list.map(|work| work.send_wr()))).unwrap();

    let mut tally = Tally::default();
    tally.count(qp.query(IBV_QP_STATE).unwrap().0.qp_state == IBV_QPS_RTS && hold(&SPY.faults).is_empty());
    drop(qp);
    assert_eq!([0, 2 * REGION_BYTES].map(|offset| buffer.read(offset, REGION_BYTES)), [[0; REGION_BYTES]; 2]);
    tally
}
