//! What a device tells programs that it can do.

use ferroce_kernel_abi::uverbs::ib_uverbs_ex_query_device_resp;
use ferroce_verbs_abi::*;
use zerocopy::IntoBytes;

use super::Context;
use crate::Result;
use crate::nic::Nic;
use crate::uverbs::DriverData;

/// Offloads for raw Ethernet and IP over InfiniBand. The NIC may have them, but we have no such QPs.
const NOT_SERVED: u64 = (IBV_DEVICE_RAW_MULTI
    | IBV_DEVICE_RAW_IP_CSUM
    | IBV_DEVICE_UD_IP_CSUM
    | IBV_DEVICE_RC_IP_CSUM
    | IBV_DEVICE_MANAGED_FLOW_STEERING) as u64
    | IBV_DEVICE_RAW_SCATTER_FCS;

/// What the kernel offers and we serve. Segmentation, RSS, work queues and tag matching are left at zero.
fn served(answer: &ib_uverbs_ex_query_device_resp) -> ibv_device_attr_ex {
    let orig_attr = convert!(answer.base => ibv_device_attr {
        node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id, vendor_part_id, hw_ver, max_qp,
        max_qp_wr, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom,
        max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap, max_ee, max_rdd, max_mw,
        max_mcast_grp, max_mcast_qp_attach, max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr,
        max_srq, max_srq_wr, max_srq_sge, max_pkeys, local_ca_ack_delay, phys_port_cnt;
        device_cap_flags: answer.base.device_cap_flags & !(NOT_SERVED as u32),
    });
    let per_transport_caps = convert!(answer.odp_caps.per_transport_caps => ibv_odp_caps__bindgen_ty_1 {
        rc_odp_caps, uc_odp_caps, ud_odp_caps;
    });
    convert!(answer => ibv_device_attr_ex {
        hca_core_clock, max_dm_size, xrc_odp_caps;
        orig_attr: orig_attr,
        odp_caps: ibv_odp_caps { general_caps: answer.odp_caps.general_caps, per_transport_caps },
        completion_timestamp_mask: answer.timestamp_mask,
        device_cap_flags_ex: answer.device_cap_flags_ex & !NOT_SERVED,
        cq_mod_caps: ibv_cq_moderation_caps {
            max_cq_count: answer.cq_moderation_caps.max_cq_moderation_count,
            max_cq_period: answer.cq_moderation_caps.max_cq_moderation_period,
        },
        phys_port_cnt_ex: answer.base.phys_port_cnt.into(),
    })
}

impl<N: Nic> Context<N> {
    /// The device's attributes.
    pub fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let answer = self.device.kernel.query_device(DriverData::default())?;
        let mut attributes = served(&answer);
        N::firmware(answer.base.fw_ver, &mut attributes.orig_attr.fw_ver.as_mut_bytes())?;
        self.nic.describe(&mut attributes);
        Ok(attributes)
    }

    /// Reads the clock that stamps completions, if `values` asks for it.
    pub fn query_clock(&self, values: &mut ibv_values_ex) -> Result<()> {
        self.only_known(
            libc::EINVAL,
            "ibv_values_ex.comp_mask",
            values.comp_mask,
            IBV_VALUES_MASK_RAW_CLOCK,
        )?;
        if std::mem::take(&mut values.comp_mask) != 0 {
            let cycles = self.if_supported("clock", self.nic.read_clock())?;
            (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, cycles as _);
            values.comp_mask = IBV_VALUES_MASK_RAW_CLOCK;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_has_everything_offers_no_raw_ethernet_or_tag_matching() {
        let mut answer = ib_uverbs_ex_query_device_resp::default();
        answer.as_mut_bytes().fill(0xff);
        let offered = served(&answer);
        let (raw, xrc) = (IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_MANAGED_FLOW_STEERING, IBV_DEVICE_XRC);
        assert_eq!(offered.orig_attr.device_cap_flags & (raw | xrc), xrc);
        assert_eq!(
            offered.device_cap_flags_ex & (u64::from(raw | xrc) | IBV_DEVICE_RAW_SCATTER_FCS),
            xrc.into()
        );
        let counts = [offered.raw_packet_caps, offered.max_wq_type_rq, offered.tm_caps.max_num_tags];
        assert_eq!((counts, offered.rss_caps.supported_qpts, offered.tso_caps.max_tso), ([0; 3], 0, 0));
    }
}
