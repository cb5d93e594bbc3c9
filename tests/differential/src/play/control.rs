//! Valid calls of the control path, which leave an episode's traffic alone.

use super::episode::Episode;
use super::outcome;
use crate::transcript::{cover, note};
use anyhow::Result;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

fn describe(address: &ibv_ah_attr) -> String {
    // SAFETY: a GID is plain bytes.
    let (grh, gid) = (&address.grh, unsafe { address.grh.dgid.raw });
    let route = (grh.flow_label, grh.sgid_index, grh.hop_limit, grh.traffic_class);
    format!(
        "{gid:x?} {route:?} {:?}",
        (address.dlid, address.sl, address.static_rate, address.is_global, address.port_num)
    )
}

impl Episode<'_> {
    pub fn control_call(&mut self) -> Result<()> {
        cover("other control calls");
        match self.random.u8(..7) {
            0 => self.query_qp(),
            1 => note!("{:?}", outcome("query_device", self.context.query_device())),
            2 => note!("{:?}", outcome("query_port", self.context.query_port(1))),
            3 => {
                // The four lowest bits are the rights. Some of their combinations are refused.
                let mr = outcome("reg_mr", self.pd.register(&self.player.memory, self.random.u32(..16)));
                note!("keys {:x?}", mr.map(|mr| (mr.lkey(), mr.rkey())));
            }
            4 if self.ah.is_some() => {
                let address = self.random_path()?.address;
                self.ah = Some(self.pd.create_ah(&address)?);
            }
            5 if self.srq.is_some() => self.limit_srq(),
            _ => self.third_qp()?,
        }
        Ok(())
    }

    fn query_qp(&mut self) {
        let Some((now, initial)) = outcome(
            "query_qp",
            self.player.device.query(&self.ends[0].qp, IBV_QP_STATE | IBV_QP_CAP | IBV_QP_AV),
        ) else {
            return;
        };
        let numbers =
            (now.qp_state, now.path_mtu, now.qkey, now.dest_qp_num, now.qp_access_flags, now.port_num);
        let limits = (
            now.max_rd_atomic,
            now.max_dest_rd_atomic,
            now.min_rnr_timer,
            now.timeout,
            now.retry_cnt,
            now.rnr_retry,
        );
        note!("{numbers:?} {limits:?} {}", describe(&now.ah_attr));
        let [now, at_first] = [now.cap, initial.cap].map(|cap| self.player.model.comparable(cap));
        note!("{now:?}, at first {at_first:?}, type {}, {}", initial.qp_type, initial.sq_sig_all);
    }

    fn limit_srq(&mut self) {
        let limit =
            ibv_srq_attr { srq_limit: self.random.u32(..self.receive_limits.0 as u32), ..Default::default() };
        if let Some(srq) = &self.srq {
            outcome("modify_srq", srq.modify(limit, IBV_SRQ_LIMIT));
            note!("{:?}", outcome("query_srq", srq.query()));
        }
    }

    /// Destroys a QP whose flushed receives lie between the others' completions.
    fn third_qp(&mut self) -> Result<()> {
        let mut spec = QpSpec::new(IBV_QPT_RC, &self.spec.recv_cq);
        (spec.cap.max_send_wr, spec.cap.max_recv_wr) = (self.random.u32(1..9), 4);
        let Some(qp) = outcome("create_qp", self.pd.create_qp(&spec)) else { return Ok(()) };
        let (attributes, mask) = self.path.transitions(IBV_QPT_RC, 0)[0];
        qp.modify(&attributes, mask)?;
        for id in 0..3 {
            note!("post_recv: {:?}", qp.post_recv(&mut RecvWr::new(id, &[self.mr.sge(0, 8)])));
        }
        qp.set_state(IBV_QPS_ERR)?;
        self.send_some();
        cover("CQ cleanings");
        outcome("destroy_qp", qp.handle.destroy());
        Ok(())
    }
}
