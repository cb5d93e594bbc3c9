//! ConnectX-5.

pub(crate) mod cqe;
mod doorbell;
mod wqe;

use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connectx::{self, NANOSECONDS_PER_CYCLE};
use super::{Identity, MAX_KEYS_OF_A_KIND, Model, Rate, ReceiveQueue};
use crate::Result;
use crate::device::DmaRead;
use crate::device::{Completion, Cqe, Doorbells, Malformed, Receive, Wqe};
use crate::fabric::{Cq, MAX_QUEUES, Qp, Srq};

// The firmware's capabilities, from which `mlx5_ib_query_device` in main.c derives the limits.
/// `log_max_qp_sz` and `log_max_srq_sz`.
pub(crate) const MAX_QUEUE_ENTRIES: u32 = 1 << 15;
/// `log_max_cq_sz`.
pub(crate) const MAX_CQ_ENTRIES: u32 = 1 << 22;
/// `max_wqe_sz_sq`.
pub(crate) const MAX_SEND_WQE_BYTES: u32 = 1024;
/// `max_wqe_sz_rq`.
pub(crate) const MAX_RECEIVE_WQE_BYTES: u32 = 512;
/// `max_memic_size`.
pub(crate) const DEVICE_MEMORY_BYTES: u64 = 128 << 10;
/// `dump_fill_mkey`.
pub(crate) const NULL_KEY: u32 = 0x700;
/// What the NIC keeps of a QP or SRQ, in [`crate::fabric::NicContext`].
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QueueContext {
    /// `MLX5_QP_FLAG_*`. Bit 0 is the signature flag of an SRQ too.
    pub flags: u32,
    /// What version 1 CQEs carry, or [`LOW_24_BITS`] where CQEs are of version 0.
    pub user_index: u32,
    /// The register that the kernel chose, plus one, or 0.
    pub register: u32,
}

pub(crate) struct ConnectX5;

impl Model for ConnectX5 {
    fn identity(&self) -> &'static Identity {
        &Identity {
            name: "cx5",
            prefix: "mlx5",
            driver_id: RDMA_DRIVER_MLX5,
            abi_version: MLX5_IB_UVERBS_ABI_VERSION,
            pci: (0x15b3, 0x1017),
            hca_type: "MT4119",
            roce_gids: 255,
            infiniband_gids: 8,
            max_message: 1 << 30,
            rate: Rate { width: 2, speed: 32, text: "100 Gb/sec (4X EDR)" },
            has_dma_buffers: true,
            null_key: Some(NULL_KEY),
            checks_whole_sges: false,
            looks_past_doorbells: true,
            flushes_by_itself: true,
        }
    }

    fn attributes(&self) -> ib_uverbs_ex_query_device_resp {
        // `enum ib_odp_transport_cap_bits`: send, receive, write, read, atomic, SRQ receive.
        const PAGED_SENDS: u32 = 0b10_0001;
        const PAGED_RELIABLE: u32 = 0b11_1111;
        const ATOMIC_HCA: u32 = 1;
        let (queues, keys, read_depth) = (MAX_QUEUES as u32 / 2, MAX_KEYS_OF_A_KIND, 16);
        ib_uverbs_ex_query_device_resp {
            base: ib_uverbs_query_device_resp {
                fw_ver: 16 << 32 | 35 << 16 | 4030,
                max_mr_size: u64::MAX,
                page_size_cap: !0xfff,
                vendor_id: 0x2c9,
                vendor_part_id: self.identity().pci.1.into(),
                max_qp: queues,
                max_qp_wr: MAX_QUEUE_ENTRIES,
                max_sge: 30,
                max_sge_rd: 30,
                max_cq: queues,
                max_cqe: MAX_CQ_ENTRIES - 1,
                max_mr: keys,
                max_pd: keys,
                max_qp_rd_atom: read_depth,
                max_res_rd_atom: read_depth * queues,
                max_qp_init_rd_atom: read_depth,
                atomic_cap: ATOMIC_HCA,
                max_mw: keys,
                max_mcast_grp: queues,
                max_mcast_qp_attach: 240,
                max_total_mcast_qp_attach: queues,
                max_ah: i32::MAX as u32,
                max_srq: queues,
                max_srq_wr: MAX_QUEUE_ENTRIES - 1,
                max_srq_sge: MAX_RECEIVE_WQE_BYTES / SEGMENT_BYTES as u32 - 1,
                max_pkeys: 128,
                local_ca_ack_delay: 16,
                ..Default::default()
            },
            odp_caps: ib_uverbs_odp_caps {
                // Explicit and implicit regions.
                general_caps: 0b11,
                per_transport_caps: ib_uverbs_odp_caps__bindgen_ty_1 {
                    rc_odp_caps: PAGED_RELIABLE,
                    uc_odp_caps: 0,
                    ud_odp_caps: PAGED_SENDS,
                },
                reserved: 0,
            },
            xrc_odp_caps: PAGED_RELIABLE & !0b10,
            timestamp_mask: u64::MAX >> 1,
            hca_core_clock: 1_000_000 / NANOSECONDS_PER_CYCLE,
            device_cap_flags_ex: IB_UVERBS_DEVICE_BAD_PKEY_CNTR
                | IB_UVERBS_DEVICE_BAD_QKEY_CNTR
                | IB_UVERBS_DEVICE_CHANGE_PHY_PORT
                | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT
                | IB_UVERBS_DEVICE_SYS_IMAGE_GUID
                | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN
                | IB_UVERBS_DEVICE_MEM_WINDOW
                | IB_UVERBS_DEVICE_XRC
                | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS
                | IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B
                | IB_UVERBS_DEVICE_PCI_WRITE_END_PADDING,
            cq_moderation_caps: ib_uverbs_cq_moderation_caps {
                max_cq_moderation_count: 0xffff,
                max_cq_moderation_period: 0xfff,
                reserved: 0,
            },
            max_dm_size: DEVICE_MEMORY_BYTES,
            ..Default::default()
        }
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

    fn next_send(&self, qpn: u32, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
        wqe::next_send(qpn, qp, memory)
    }

    fn next_receive(&self, queue: ReceiveQueue, memory: &dyn DmaRead) -> Result<Option<Receive>> {
        let signed = matches!(queue, ReceiveQueue::Own(qp) if qp.nic.get::<QueueContext>().flags & MLX5_QP_FLAG_SIGNATURE != 0);
        connectx::next_receive(queue, signed, memory)
    }

    fn room_in_cqe(&self, qp: &Qp, cq: &Cq, receiving: bool) -> usize {
        cqe::room(qp, cq, receiving)
    }

    fn encode(&self, cq: &Cq, qp: &Qp, srq: Option<&Srq>, completion: &Completion) -> Cqe {
        cqe::encode(cq, qp, srq, completion)
    }

    fn unpolled(&self, cq: &Cq, memory: &dyn DmaRead) -> Result<u32> {
        connectx::unpolled(cq, memory)
    }
}
