//! Whatever a CQ's ring holds, a poll writes only to the buffers of requests that are in flight, and
//! completes no request twice.

use std::collections::BTreeSet;

use super::{Step, Tally};
use crate::*;

/// Each request has a buffer of its own, of which it names two pieces.
const BUFFER_BYTES: usize = 96;
const MOST_STEPS: usize = 64;
const WATCHED: usize = BUFFER_BYTES * MOST_STEPS;

struct Queues<'a> {
    rig: &'a Rig,
    cq: CqEx,
    /// The requests that no completion has named.
    in_flight: BTreeSet<u64>,
    tally: Tally,
}

impl Queues<'_> {
    fn poll(&mut self, room: usize) {
        let (before, in_flight) = (self.rig.memory.read(0, WATCHED), self.in_flight.clone());
        let found = self.rig.poll(&self.cq, room);
        let after = self.rig.memory.read(0, WATCHED);
        for (id, (old, new)) in (0..).zip(before.chunks(BUFFER_BYTES).zip(after.chunks(BUFFER_BYTES))) {
            assert!(
                old == new || in_flight.contains(&id) && old[80..] == new[80..],
                "buffer {id} was written"
            );
        }
        self.tally.count(found.is_ok());
        for wc in found.unwrap_or_default() {
            assert!(self.in_flight.remove(&wc.wr_id), "request {} completed twice", wc.wr_id);
        }
    }
}

pub fn run(rig: &Rig, options: u8, steps: &[Step]) -> Tally {
    let (cq, kind) = (
        create_cq(&rig.context, 15).unwrap(),
        rig.card.kinds[usize::from(options >> 5) % rig.card.kinds.len()],
    );
    let srq = (options & 1 != 0).then(|| rig.pd.create_srq(3, 2).unwrap());
    let mut spec = QpSpec { srq: srq.clone(), signal_all: options & 2 != 0, ..rig.spec(kind) };
    (spec.send_cq, spec.recv_cq) = ((*cq).clone(), (*cq).clone());
    (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (4, 4);
    let qp = rig.pd.create_qp(&spec).unwrap();
    qp.connect(&rig.path, qp.number()).unwrap();
    let address = (kind == IBV_QPT_UD).then(|| rig.pd.create_ah(&rig.path.address).unwrap());
    let (to, target) = (address.as_ref().map(|address| (address, qp.number())), rig.memory.remote(WATCHED));
    rig.memory.write(0, &pattern(WATCHED + BUFFER_BYTES, 1));

    let mut scene = Queues { rig, cq, in_flight: BTreeSet::new(), tally: Tally::default() };
    for (id, &[action, first, second, third]) in (0..MOST_STEPS as u64).zip(steps) {
        let (start, ring) = (id as usize * BUFFER_BYTES, layout(&qp).completions[0]);
        let pieces = |length: usize| {
            [rig.memory.sge(start, length / 4), rig.memory.sge(start + 20, length - length / 4)]
        };
        let entry = |back: u8| {
            ring.address + u64::from(ring.next.wrapping_sub(back.into()) % ring.entries * ring.entry_bytes)
        };
        let posted = match action % 16 {
            0..4 => {
                let pieces = pieces(80 - usize::from(first % 4) * 20);
                let mut wr = RecvWr::new(id, &pieces);
                if let Some(srq) = &srq { srq.post_recv(&mut wr) } else { qp.post_recv(&mut wr) }.is_ok()
            }
            4..7 => {
                let (word, pieces) = ([rig.memory.sge(start, 8)], pieces(usize::from(second % 70)));
                let (op, pieces) = match first % 8 {
                    0 if kind == IBV_QPT_RC => (Op::Read(target), &pieces[..]),
                    1 if kind == IBV_QPT_RC => (Op::FetchAdd(target, 1), &word[..]),
                    2 if kind != IBV_QPT_UD => (Op::WriteImmediate(target, 7), &pieces[..]),
                    3 => (Op::SendImmediate(7), &pieces[..]),
                    _ => (Op::Send, &pieces[..]),
                };
                let flags = if third % 4 == 0 { 0 } else { IBV_SEND_SIGNALED };
                rig.post(&qp, &[Work { id, op, pieces, flags, to }]).is_ok()
            }
            7..11 => {
                // Counted from the end, where the fields of a long CQE are.
                let byte = ring.entry_bytes - 1 - u32::from(second) % ring.entry_bytes;
                // SAFETY: the address is in the CQ's ring.
                unsafe { spoil(entry(first % 4) + u64::from(byte), third) };
                false
            }
            // A CQE that the device never wrote.
            11 => {
                // SAFETY: the address is in the CQ's ring.
                unsafe { poke(entry(0), &peek(entry(1 + first % 4), ring.entry_bytes as usize)) };
                false
            }
            12..15 => {
                scene.poll(1 + usize::from(first % 4));
                false
            }
            _ => {
                let _ = match first % 4 {
                    0 => qp.set_state(IBV_QPS_RESET),
                    1 => qp.set_state(IBV_QPS_ERR),
                    _ => scene.cq.resize(1 + i32::from(second % 64)),
                };
                false
            }
        };
        scene.in_flight.extend(posted.then_some(id));
    }
    (0..4).for_each(|_| scene.poll(8));
    scene.tally
}
