//! ConnectX-3 Pro.

pub(crate) mod cqe;
mod doorbell;
mod wqe;

use ferroce_kernel_abi::mlx4::*;
use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connectx::{self, NANOSECONDS_PER_CYCLE};
use super::{Identity, Model, Rate, ReceiveQueue};
use crate::Result;
use crate::device::DmaRead;
use crate::device::Layout;
use crate::device::{Completion, Cqe, Doorbells, Malformed, Receive, Wqe};
use crate::fabric::{Cq, MAX_QUEUES, Qp, Srq};

// The firmware's capabilities, from which `mlx4_dev_cap` (drivers/net/ethernet/mellanox/mlx4/main.c) and
// `mlx4_ib_query_device` derive the limits.
/// `max_qp_sz` and `max_srq_sz`.
pub(crate) const MAX_QUEUE_ENTRIES: u32 = 1 << 14;
/// `max_qp_sz`, less `MLX4_IB_SQ_MAX_SPARE`.
pub(crate) const MAX_REQUESTS: u32 = MAX_QUEUE_ENTRIES - headroom(BLOCK_BYTES as u32);
/// `max_cq_sz`.
pub(crate) const MAX_CQ_ENTRIES: u32 = 1 << 22;
/// `max_rq_sg`.
pub(crate) const MAX_SGES: u32 = 32;
/// `max_sq_desc_sz`.
pub(crate) const MAX_SEND_WQE_BYTES: u32 = MOST_SEGMENTS * SEGMENT_BYTES as u32;
/// The clock has 48 bits.
pub(crate) const CLOCK_MASK: u64 = (1 << 48) - 1;

/// What the NIC keeps of a QP, in [`crate::fabric::NicContext`].
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QpContext {
    /// The device's view of the BlueFlame page.
    pub blueflame: u64,
    /// [`Self::INFINIBAND`] and [`Self::PREFETCHES`].
    pub flags: u64,
}

impl QpContext {
    pub const INFINIBAND: u64 = 1;
    /// The NIC looks at the slots beyond the last WQE.
    pub const PREFETCHES: u64 = 2;

    pub fn has(qp: &Qp, flag: u64) -> bool {
        qp.nic.get::<Self>().flags & flag != 0
    }
}

pub(crate) struct ConnectX3;

impl Model for ConnectX3 {
    fn identity(&self) -> &'static Identity {
        &Identity {
            name: "cx3",
            prefix: "mlx4",
            driver_id: RDMA_DRIVER_MLX4,
            abi_version: MLX4_IB_UVERBS_ABI_VERSION,
            pci: (0x15b3, 0x1007),
            hca_type: "MT4103",
            // `MLX4_ROCE_MAX_GIDS` and `MLX4_MAX_PORT_GIDS` in include/linux/mlx4/device.h.
            roce_gids: 128,
            infiniband_gids: 128,
            max_message: 1 << 30,
            rate: Rate { width: 2, speed: 4, text: "40 Gb/sec (4X QDR)" },
            has_dma_buffers: false,
            null_key: None,
            checks_whole_sges: false,
            looks_past_doorbells: true,
            flushes_by_itself: true,
        }
    }

    /// The counts of objects are those of `default_profile`, or what a fabric holds. The driver leaves `max_mw` 0.
    fn attributes(&self) -> ib_uverbs_ex_query_device_resp {
        const ATOMIC_HCA: u32 = 1;
        let (qps, read_depth, groups, members) = (MAX_QUEUES as u32 / 2, 16, 1 << 13, 248);
        ib_uverbs_ex_query_device_resp {
            base: ib_uverbs_query_device_resp {
                fw_ver: 2 << 32 | 42 << 16 | 5000,
                max_mr_size: u64::MAX,
                page_size_cap: 0xffff_fe00,
                vendor_id: 0x2c9,
                vendor_part_id: self.identity().pci.1.into(),
                max_qp: qps,
                max_qp_wr: MAX_REQUESTS,
                max_sge: MAX_SGES,
                max_sge_rd: 30,
                max_cq: 1 << 16,
                max_cqe: MAX_CQ_ENTRIES - 1,
                max_mr: 1 << 19,
                max_pd: 1 << 15,
                max_qp_rd_atom: read_depth,
                max_res_rd_atom: read_depth * qps,
                max_qp_init_rd_atom: 128,
                atomic_cap: ATOMIC_HCA,
                max_mcast_grp: groups,
                max_mcast_qp_attach: members,
                max_total_mcast_qp_attach: groups * members,
                max_ah: i32::MAX as u32,
                max_srq: 1 << 16,
                max_srq_wr: MAX_QUEUE_ENTRIES - 1,
                max_srq_sge: MAX_SGES - 1,
                max_pkeys: 128,
                local_ca_ack_delay: 15,
                ..Default::default()
            },
            timestamp_mask: CLOCK_MASK,
            hca_core_clock: 1_000_000 / NANOSECONDS_PER_CYCLE,
            device_cap_flags_ex: IB_UVERBS_DEVICE_BAD_PKEY_CNTR
                | IB_UVERBS_DEVICE_BAD_QKEY_CNTR
                | IB_UVERBS_DEVICE_CHANGE_PHY_PORT
                | IB_UVERBS_DEVICE_UD_AV_PORT_ENFORCE
                | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT
                | IB_UVERBS_DEVICE_SYS_IMAGE_GUID
                | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN
                | IB_UVERBS_DEVICE_MEM_WINDOW
                | IB_UVERBS_DEVICE_XRC
                | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS
                | IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B,
            cq_moderation_caps: ib_uverbs_cq_moderation_caps {
                max_cq_moderation_count: 0xffff,
                max_cq_moderation_period: 0xffff,
                reserved: 0,
            },
            ..Default::default()
        }
    }

    /// `create_qp_common` in qp.c.
    fn xrc_target_mark(&self) -> u32 {
        XRC_TARGET
    }

    fn send_doorbell(
        &self,
        qpn: u32,
        qp: &mut Qp,
        memory: &dyn DmaRead,
        doorbells: &dyn Doorbells,
    ) -> Result<(), Malformed> {
        doorbell::send(qpn, qp, memory, doorbells)
    }

    fn cq_doorbell(
        &self,
        cqn: u32,
        cq: &mut Cq,
        memory: &dyn DmaRead,
        doorbells: &dyn Doorbells,
    ) -> Result<(), Malformed> {
        doorbell::arm(cqn, cq, memory, doorbells)
    }

    fn next_send(&self, _: u32, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
        wqe::next_send(qp, memory)
    }

    fn next_receive(&self, queue: ReceiveQueue, memory: &dyn DmaRead) -> Result<Option<Receive>> {
        connectx::next_receive(queue, false, memory)
    }

    fn encode(&self, cq: &Cq, qp: &Qp, _: Option<&Srq>, completion: &Completion) -> Cqe {
        cqe::encode(cq, qp, completion)
    }

    fn unpolled(&self, cq: &Cq, memory: &dyn DmaRead) -> Result<u32> {
        connectx::unpolled(cq, memory)
    }

    fn complete_layout(&self, qp: &Qp, _: Option<&Srq>, layout: &mut Layout) {
        layout.push_page = qp.nic.get::<QpContext>().blueflame;
    }
}
