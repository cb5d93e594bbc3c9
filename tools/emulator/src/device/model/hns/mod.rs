//! HiSilicon's hip08 and hip09.

mod cqe;
mod doorbell;
mod wqe;

use ferroce_kernel_abi::hns::*;
use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Identity, MAX_KEYS_OF_A_KIND, Model, Rate, ReceiveQueue};
use crate::Result;
use crate::device::DmaRead;
use crate::device::{Completion, Cqe, Doorbells, Malformed, Receive, Wqe};
use crate::device::{Layout, RingLayout};
use crate::fabric::{Cq, MAX_QUEUES, Qp, Ring, Srq};

// The firmware reports its limits. These are the ones that `set_default_caps` in Linux 6.1's hns_roce_hw_v2.c
// assumes where it does not.
pub(crate) const MAX_QUEUE_ENTRIES: u32 = 1 << 15;
pub(crate) const MAX_CQ_ENTRIES: u32 = 1 << 22;
pub(crate) const MAX_SGES: u32 = 64;
pub(crate) const MAX_READ_DEPTH: u32 = 128;
/// `HNS_ROCE_MIN_CQE_NUM` in hns_roce_device.h. A receive queue has as many at least.
pub(crate) const FEWEST_ENTRIES: u32 = 64;

/// What the NIC keeps of a QP, in [`crate::fabric::NicContext`].
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QpContext {
    /// The device's view of the QP's own window, or 0.
    pub window: u64,
    pub extended_address: u64,
    pub extended_entries: u32,
    /// `HNS_ROCE_QP_CAP_*`.
    pub flags: u32,
    /// The `HNS_ROCE_*_FLAGS` that the context agreed on.
    pub config: u32,
    pub most_sges: u32,
}

impl QpContext {
    pub fn extended(&self) -> Ring {
        Ring { address: self.extended_address, entries: self.extended_entries, stride: SGE_BYTES }
    }
}

/// What the NIC keeps of an SRQ.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SrqContext {
    /// The ring of slot numbers.
    pub order_address: u64,
    /// How many receives the program's calls have posted, for when a doorbell is overwritten.
    pub announced: u32,
    pub reserved: u32,
}

impl SrqContext {
    pub fn order(srq: &Srq) -> Ring {
        Ring { address: srq.nic.get::<Self>().order_address, stride: 4, ..srq.queue.ring }
    }
}

/// One of the two chips.
pub(crate) struct Hip {
    pub identity: Identity,
    /// `hw_ver`.
    pub version: u32,
    pub max_inline: u32,
    pub cqe_bytes: u32,
}

pub(crate) const COMMON: Identity = Identity {
    name: "hip08",
    prefix: "hns",
    driver_id: RDMA_DRIVER_HNS,
    abi_version: 1,
    pci: (0x19e5, 0xa222),
    hca_type: "",
    roce_gids: 16,
    infiniband_gids: 0,
    max_message: 1 << 31,
    rate: Rate { width: 1, speed: 32, text: "25 Gb/sec (1X EDR)" },
    has_dma_buffers: false,
    null_key: None,
    checks_whole_sges: true,
    // Only its driver reads the send record. `HNS_ROCE_QP_CAP_OWNER_DB` is apart from this.
    looks_past_doorbells: false,
    flushes_by_itself: false,
};

pub(crate) static HIP_08: Hip =
    Hip { identity: COMMON, version: HIP08, max_inline: INLINE_IN_WQE, cqe_bytes: 32 };

pub(crate) static HIP_09: Hip = Hip {
    identity: Identity {
        name: "hip09",
        pci: (0x19e5, 0xa228),
        // `apply_func_caps` in hns_roce_hw_v2.c.
        roce_gids: 256,
        rate: Rate { width: 2, speed: 64, text: "200 Gb/sec (4X HDR)" },
        ..COMMON
    },
    version: HIP09,
    max_inline: 1024,
    cqe_bytes: 64,
};

impl Hip {
    pub fn is_hip08(&self) -> bool {
        self.version == HIP08
    }

    pub fn get(&self) -> &'static Self {
        if self.is_hip08() { &HIP_08 } else { &HIP_09 }
    }
}

impl Model for Hip {
    fn identity(&self) -> &'static Identity {
        &self.get().identity
    }

    /// `hns_roce_query_device` in hns_roce_main.c.
    fn attributes(&self) -> ib_uverbs_ex_query_device_resp {
        const ATOMIC_HCA: u32 = 1;
        let (queues, keys) = (MAX_QUEUES as u32 / 2, MAX_KEYS_OF_A_KIND);
        let newer = IB_UVERBS_DEVICE_XRC | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS;
        ib_uverbs_ex_query_device_resp {
            base: ib_uverbs_query_device_resp {
                fw_ver: 1 << 32 | 9 << 16 | 40,
                max_mr_size: u64::MAX,
                page_size_cap: 0xfff_f000,
                vendor_id: self.identity.pci.0.into(),
                vendor_part_id: self.identity.pci.1.into(),
                hw_ver: self.version,
                max_qp: queues,
                max_qp_wr: MAX_QUEUE_ENTRIES,
                max_sge: MAX_SGES,
                max_sge_rd: MAX_SGES,
                max_cq: queues,
                max_cqe: MAX_CQ_ENTRIES,
                max_mr: keys,
                max_pd: keys,
                max_qp_rd_atom: MAX_READ_DEPTH,
                max_qp_init_rd_atom: MAX_READ_DEPTH,
                atomic_cap: ATOMIC_HCA,
                max_ah: i32::MAX as u32,
                max_srq: queues,
                max_srq_wr: MAX_QUEUE_ENTRIES,
                max_srq_sge: MAX_SGES,
                max_pkeys: 1,
                ..Default::default()
            },
            device_cap_flags_ex: IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT
                | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN
                | if self.is_hip08() { 0 } else { newer },
            cq_moderation_caps: ib_uverbs_cq_moderation_caps {
                max_cq_moderation_count: 0xffff,
                max_cq_moderation_period: if self.is_hip08() { 65 } else { 0xffff },
                reserved: 0,
            },
            ..Default::default()
        }
    }

    fn most_ports(&self) -> u8 {
        1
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

    fn has_srq_doorbell(&self) -> bool {
        true
    }

    fn srq_doorbell(&self, number: u32, srq: &mut Srq, doorbells: &dyn Doorbells) -> Result<(), Malformed> {
        doorbell::shared_receive(number, srq, doorbells)
    }

    fn next_send(&self, _: u32, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
        wqe::next_send(self, qp, memory)
    }

    fn next_receive(&self, queue: ReceiveQueue, memory: &dyn DmaRead) -> Result<Option<Receive>> {
        wqe::next_receive(self, queue, memory)
    }

    fn room_in_cqe(&self, qp: &Qp, cq: &Cq, receiving: bool) -> usize {
        if receiving { cqe::room(qp, cq) } else { 0 }
    }

    fn room_in_receive(&self, qp: &Qp) -> usize {
        cqe::room_in_receive(qp)
    }

    fn takes_dscp(&self) -> bool {
        true
    }

    fn encode(&self, cq: &Cq, qp: &Qp, _: Option<&Srq>, completion: &Completion) -> Cqe {
        cqe::encode(cq, qp, completion)
    }

    fn unpolled(&self, cq: &Cq, memory: &dyn DmaRead) -> Result<u32> {
        Ok(cq.produced.wrapping_sub(memory.get(cq.record)?) & LOW_24_BITS)
    }

    fn complete_layout(&self, qp: &Qp, srq: Option<&Srq>, layout: &mut Layout) {
        let context: QpContext = qp.nic.get();
        (layout.extended_sges, layout.push_page) = (RingLayout::bare(context.extended()), context.window);
        layout.srq_indexes = srq.map(|srq| RingLayout::bare(SrqContext::order(srq))).unwrap_or_default();
    }
}

/// Where a queue's requests end, by a count of 16 bits that is not behind `known`.
pub(crate) fn extend(known: u32, count: u32) -> u32 {
    known.wrapping_add(count.wrapping_sub(known) & 0xffff)
}
