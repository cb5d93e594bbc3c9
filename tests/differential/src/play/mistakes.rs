//! The invalid calls.

use super::episode::Episode;
use super::posting::SendRequest;
use super::probe::*;
use super::{MEMORY_BYTES, outcome};
use crate::transcript::note;
use anyhow::Result;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

impl Episode<'_> {
    /// Posts a valid request, then one that `spoil` has changed, then another valid one.
    pub fn spoiled(&mut self, builder: bool, spoil: impl FnOnce(&mut Self, &mut SendRequest)) -> Result<()> {
        self.drain();
        let mut list = [(); 3].map(|()| self.simple(Op::Send));
        spoil(self, &mut list[1]);
        // In a queue of one, the invalid request goes first: the providers give different errors if the queue is also full.
        let list = if self.ends[0].qp.cap.max_send_wr < 2 { &list[1..] } else { &list };
        self.offer_receives(1, list);
        self.post(0, list, builder);
        Ok(())
    }

    fn atomic_with(&mut self, builder: bool, lengths: &[usize], flags: u32) -> Result<()> {
        self.spoiled(builder, |episode, wanted| {
            (wanted.op, wanted.flags) = (Op::FetchAdd(episode.remote(), 1), wanted.flags | flags);
            // Stock hns reads the first SGE even of an empty list, so the old one stays in the allocation.
            wanted.sges.clear();
            wanted.sges.extend(lengths.iter().map(|&length| episode.send_sge(length)));
        })
    }

    /// Resets the QPs, takes the first one `steps` of the way to ready, and calls it too early.
    fn too_early(&mut self, steps: usize, call: impl FnOnce(&mut Self)) -> Result<()> {
        self.drain();
        self.reset()?;
        let transitions = self.path.transitions(self.spec.kind, self.ends[1].qp.number());
        for (attributes, mask) in &transitions[..steps] {
            self.ends[0].qp.modify(attributes, *mask)?;
        }
        call(self);
        if let Some((attributes, mask)) = transitions.first().filter(|_| steps == 0) {
            // A refused batch spoils stock hns's counters, and only a reset from another state mends them.
            self.ends[0].qp.modify(attributes, *mask)?;
        }
        self.recover()
    }

    fn send_too_early(&mut self, steps: usize, builder: bool) -> Result<()> {
        self.too_early(steps, |episode| {
            let list = [episode.simple(Op::Send)];
            episode.post(0, &list, builder);
        })
    }

    /// Posts invalid receives, if they fit: the providers give different errors if the queue is also full.
    fn bad_receives(&mut self, lists: &[Vec<Sge>], spoil: fn(&mut ibv_recv_wr)) -> Result<()> {
        self.drain();
        if self.has_room_for_receives(0, lists.len()) {
            self.receive(0, lists, spoil);
        }
        Ok(())
    }

    pub fn bad_qp(&mut self, spoil: fn(&mut QpSpec)) -> Result<()> {
        let mut spec = QpSpec::new(self.spec.kind, &self.spec.send_cq);
        spoil(&mut spec);
        note!("{:?}", outcome("create_qp", self.pd.create_qp(&spec)).map(|qp| qp.cap));
        Ok(())
    }

    /// Takes a new QP to INIT, and tries a spoiled step to RTR.
    fn bad_transition(&mut self, spoil: fn(&mut ibv_qp_attr, &mut u32)) -> Result<()> {
        let qp = self.pd.create_qp(&QpSpec::new(self.spec.kind, &self.spec.send_cq))?;
        let [init, (mut attributes, mut mask), _] = self.path.transitions(qp.kind(), qp.number());
        qp.modify(&init.0, init.1)?;
        spoil(&mut attributes, &mut mask);
        outcome("modify_qp", qp.modify(&attributes, mask));
        Ok(())
    }

    fn bad_address(&mut self, spoil: fn(&mut ibv_ah_attr)) -> Result<()> {
        let mut address = self.path.address;
        spoil(&mut address);
        outcome("create_ah", self.pd.create_ah(&address));
        Ok(())
    }
}

probes! {
    "too-many-sges", ANY, BOTH, |e, api| e.spoiled(api, |e, w| w.sges = vec![w.sges[0]; e.ends[0].qp.cap.max_send_sge as usize + 64]);
    "negative-sge-count", ANY, ONE, |e, api| e.spoiled(api, |_, w| w.spoil = |wr| wr.num_sge = -1);
    "inline-too-long", ANY, BOTH, |e, api| e.spoiled(api, |e, w| {
        w.flags |= IBV_SEND_INLINE;
        w.sges = vec![e.send_sge(e.ends[0].qp.cap.max_inline_data.max(32) as usize + 1)];
    });
    "unknown-opcode", ANY, ONE, |e, api| e.spoiled(api, |_, w| w.spoil = |wr| wr.opcode = 99);
    "read-on-uc", &[IBV_QPT_UC], ONE, |e, api| e.spoiled(api, |e, w| w.op = Op::Read(e.remote()));
    "write-on-ud", UD, ONE, |e, api| e.spoiled(api, |_, w| w.spoil = |wr| wr.opcode = IBV_WR_RDMA_WRITE);
    "inline-read", RC, BOTH, |e, api| e.spoiled(api, |e, w| (w.op, w.flags) = (Op::Read(e.remote()), w.flags | IBV_SEND_INLINE));
    "inline-atomic", RC, ONE, |e, api| e.atomic_with(api, &[8], IBV_SEND_INLINE);
    "atomic-without-sge", RC, BOTH, |e, api| e.atomic_with(api, &[], 0);
    "atomic-in-two-sges", RC, BOTH, |e, api| e.atomic_with(api, &[4, 4], 0);
    "atomic-of-four-bytes", RC, BOTH, |e, api| e.atomic_with(api, &[4], 0);
    "send-queue-overflow", ANY, BOTH, |e, api| {
        e.drain();
        for _ in 0..=e.ends[0].qp.cap.max_send_wr {
            let list = [e.simple(Op::Send)];
            let op = if e.ah.is_some() { Op::Send } else { Op::Write(e.remote()) };
            e.post(0, &list.map(|wanted| SendRequest { op, ..wanted }), api);
        }
        Ok(())
    };
    "send-in-reset", ANY, BOTH, |e, api| e.send_too_early(0, api);
    "send-in-init", ANY, BOTH, |e, api| e.send_too_early(1, api);
    "send-in-rtr", ANY, BOTH, |e, api| e.send_too_early(2, api);
    "receive-in-reset", ANY, ONE, |e, _| e.too_early(0, |e| _ = e.receive_some(0, 1));
    "too-many-receive-sges", ANY, ONE, |e, _| {
        let sge = e.receive_sge(2048);
        e.bad_receives(&[vec![sge], vec![sge; 100]], |_| {})
    };
    "negative-receive-count", ANY, ONE, |e, _| e.bad_receives(&[vec![]], |wr| wr.num_sge = -1);
    "receive-queue-overflow", ANY, ONE, |e, _| {
        e.receive_some(0, 2 * e.receive_limits.0 + 70);
        Ok(())
    };

    "wrong-lkey", ANY, BOTH, |e, api| e.spoiled(api, |e, w| w.sges[0] = w.sges[0].with_key(e.mr.lkey() ^ 0x5500));
    "wrong-rkey", &[IBV_QPT_RC, IBV_QPT_UC], BOTH, |e, api| e.spoiled(api, |e, w| w.op = Op::Write(Remote { rkey: e.mr.rkey() ^ 0x5500, ..e.remote() }));
    "read-out-of-bounds", RC, BOTH, |e, api| e.spoiled(api, |e, w| w.op = Op::Read(e.mr.remote(MEMORY_BYTES - 4)));
    "misaligned-atomic", RC, BOTH, |e, api| e.spoiled(api, |e, w| w.op = Op::FetchAdd(e.mr.remote(4), 1));
    "message-too-long", ANY, BOTH, |e, api| e.spoiled(api, |e, w| w.sges[0] = e.send_sge(2048));
    "wrong-qkey", UD, BOTH, |e, api| e.spoiled(api, |_, w| w.qkey = 7);
    "no-receive", ANY, BOTH, |e, api| {
        e.recover()?;
        let list = [e.simple(Op::Send)];
        e.post(0, &list, api);
        Ok(())
    };

    "qp-too-deep", ANY, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_send_wr = 1 << 24);
    "qp-with-too-many-receives", ANY, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_recv_wr = 1 << 24);
    "qp-with-too-many-sges", ANY, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_send_sge = 1000);
    "qp-with-too-much-inline", ANY, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_inline_data = 1 << 16);
    "qp-of-unknown-type", RC, ONE, |e, _| e.bad_qp(|spec| spec.kind = 77);
    "qp-with-foreign-operation", UD, ONE, |e, _| e.bad_qp(|spec| spec.send_ops = IBV_QP_EX_WITH_RDMA_READ);
    "cq-of-no-entries", RC, ONE, |e, _| Ok(_ = outcome("create_cq", e.context.create_cq(0, None)));
    "cq-too-deep", RC, ONE, |e, _| Ok(_ = outcome("create_cq", e.context.create_cq(1 << 26, None)));
    "srq-too-deep", RC, ONE, |e, _| Ok(_ = outcome("create_srq", e.pd.create_srq(1 << 24, 1)));
    "srq-with-too-many-sges", RC, ONE, |e, _| Ok(_ = outcome("create_srq", e.pd.create_srq(8, 1000)));
    "remote-write-without-local", RC, ONE, |e, _| Ok(_ = outcome("reg_mr", e.pd.register(&e.player.memory, IBV_ACCESS_REMOTE_WRITE)));
    "unknown-port", RC, ONE, |e, _| Ok(_ = outcome("query_port", e.context.query_port(9)));
    "missing-attribute", RC, ONE, |e, _| e.bad_transition(|_, mask| *mask &= !IBV_QP_PATH_MTU);
    "extra-attribute", ANY, ONE, |e, _| e.bad_transition(|_, mask| *mask |= IBV_QP_SQ_PSN);
    "skipped-state", ANY, ONE, |e, _| e.bad_transition(|attributes, _| attributes.qp_state = IBV_QPS_RTS);
    "path-without-grh", RC, ONE, |e, _| e.bad_transition(|attributes, _| attributes.ah_attr.is_global = 0);
    "path-from-empty-gid", RC, ONE, |e, _| e.bad_transition(|attributes, _| attributes.ah_attr.grh.sgid_index = 9);
    "address-without-grh", UD, ONE, |e, _| e.bad_address(|address| address.is_global = 0);
    "address-from-empty-gid", UD, ONE, |e, _| e.bad_address(|address| address.grh.sgid_index = 9);
    "address-on-unknown-port", UD, ONE, |e, _| e.bad_address(|address| address.port_num = 9);
    "destroy-in-use", RC, ONE, |e, _| {
        let verbs = library()?;
        // SAFETY: the kernel refuses both, as QPs use them.
        let (cq, pd) = unsafe { ((verbs.ibv_destroy_cq)(e.spec.send_cq.raw()), (verbs.ibv_dealloc_pd)(e.pd.raw())) };
        note!("destroy_cq: {cq}, dealloc_pd: {pd}");
        Ok(())
    };
}
