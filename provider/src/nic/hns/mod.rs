//! HiSilicon's hip08 and hip09, which are part of Kunpeng processors.

mod address;
mod cq;
mod decode;
mod encode;
mod qp;
mod receive;
mod wqe_reader;

use std::os::fd::{AsRawFd, OwnedFd};

use ferroce_kernel_abi::hns::*;
use ferroce_kernel_abi::uverbs::{RDMA_DRIVER_HNS, ib_uverbs_query_device_resp};
use ferroce_verbs_abi::*;

use super::*;
use crate::ffi::{self, Transport};
use crate::hw::{Access, Purpose, RecordKind, Register, Segment, page_size};
use crate::uverbs::Kernel;

/// The driver names no kinds of buffer to a parent domain's allocator.
const BUFFER: Purpose = Purpose((RDMA_DRIVER_HNS as u64) << 32);
/// Each queue has a counter of its own.
const QUEUE_RECORD: RecordKind = RecordKind::Posted(4);

/// What stays at the end of a context's answer from a driver older than Linux 6.9, whose answer is shorter.
const UNANSWERED: [u8; 7] = [0xff; 7];

/// An open hip08 or hip09.
pub struct Hns {
    device: &'static Device,
    limits: ib_uverbs_query_device_resp,
    agreed: hns_roce_ib_alloc_ucontext_resp,
    /// Every queue may ring it at any time: a doorbell is one store.
    doorbell: Register<u64>,
}

impl Hns {
    fn is_hip08(&self) -> bool {
        self.limits.hw_ver == HIP08
    }

    /// Linux 5.13 added this answer. Older drivers size an SRQ differently, and lack the extended `MODIFY_QP`.
    fn has_old_kernel(&self) -> bool {
        self.agreed.srq_tab_size == 0
    }

    /// Whether the NIC may put a short message over the SGEs of a receive. Before Linux 6.3 the driver turned
    /// that on unasked, so it is taken to be on unless the answer has something that only later drivers say.
    fn receives_into_wqes(&self, transport: Transport) -> bool {
        let has = |flag| self.agreed.config & flag != 0;
        let would_tell = has(HNS_ROCE_RSP_CQE_INLINE_FLAGS) || self.agreed.reserved0 != UNANSWERED;
        let may_be_on = has(HNS_ROCE_RSP_RQ_INLINE_FLAGS) || !would_tell;
        may_be_on && transport == Transport::Connected || self.has_old_kernel()
    }
}

impl Nic for Hns {
    const DRIVER: Driver = Driver {
        name: "hns",
        id: RDMA_DRIVER_HNS,
        abi: 1..=1,
        pci_vendor: 0x19e5,
        pci_devices: &[0xa222, 0xa223, 0xa224, 0xa225, 0xa226, 0xa227, 0xa228, 0xa22f],
        name_pattern: None,
    };
    const COMPLETION_FIELDS: u32 = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_CVLAN;
    const FLUSHES_ON_REQUEST: bool = true;

    /// Its number, which a datagram's WQE has.
    type Pd = u32;
    type ThreadDomain = ();
    type Address = address::Address;
    type Cq = cq::Cq;
    type CompletionQueue = decode::CqRing;
    type Qp = qp::Qp;
    type SendWrid = crate::queue::Wrid;
    type SendQueue = encode::Sq;
    type ReceiveQueue = receive::Rq;
    type SharedReceiveQueue = receive::Srq;
    type ReceiveWqes = receive::ReceiveRing;

    fn objection(open: &dyn Fn() -> Option<OwnedFd>) -> Option<&'static str> {
        let (file, mut answer) = (open()?, OpenEulerContext::default());
        let request = hns_roce_ib_alloc_ucontext::default();
        Kernel::new(file.as_raw_fd(), RDMA_DRIVER_HNS)
            .get_context(DriverData::new(&request, &mut answer))
            .ok()?;
        (answer.reset_mmap_key != 0).then_some(
            "its kernel driver is openEuler's, which wants a reset page checked before each doorbell, \
             and lays out some of its answers differently",
        )
    }

    fn open(device: &'static Device) -> Result<(Self, Session)> {
        let config = HNS_ROCE_EXSGE_FLAGS | HNS_ROCE_RQ_INLINE_FLAGS | HNS_ROCE_CQE_INLINE_FLAGS;
        let request = hns_roce_ib_alloc_ucontext { config, reserved: 0 };
        let mut agreed = hns_roce_ib_alloc_ucontext_resp { reserved0: UNANSWERED, ..Default::default() };
        let session = device.kernel.get_context(DriverData::new(&request, &mut agreed))?;
        let limits = device.kernel.query_device(DriverData::default())?.base;
        let doorbell = device.kernel.map(0, page_size(), Access::Write)?.register(DOORBELL_OFFSET)?;
        Ok((Self { device, limits, agreed, doorbell }, session))
    }

    fn errno(refusal: Refusal, _: Api) -> i32 {
        if refusal == Refusal::QueueFull { libc::ENOMEM } else { libc::EINVAL }
    }

    fn alloc_pd(&self) -> Result<(u32, u32)> {
        let mut answer = hns_roce_ib_alloc_pd_resp::default();
        let handle = self.device.kernel.alloc_pd(DriverData::new(&(), &mut answer))?;
        Ok((handle, answer.pdn))
    }

    fn create_address(&self, pd: (u32, u32), wanted: &ibv_ah_attr) -> Result<(Option<u32>, Self::Address)> {
        address::create(self, pd, wanted)
    }

    fn create_cq(&'static self, spec: CqSpec) -> Result<NewCq<Self>> {
        cq::create(self, spec)
    }

    fn missing_operations(&self) -> Opcodes {
        let atomics = if self.limits.atomic_cap == IBV_ATOMIC_NONE { Opcodes::ATOMIC } else { Opcodes::NONE };
        Opcodes::WINDOW.and(Opcodes::PERSISTENT).and(atomics)
    }

    fn create_qp(&'static self, spec: QpSpec<'_, Self>) -> Result<NewQp<Self>> {
        qp::create(self, spec)
    }

    fn modify_qp(&self, _: &qp::Qp, change: &ModifyQp<'_>, update: UpdateEncoder<'_, Self>) -> Result<()> {
        qp::modify(self, change, update)
    }

    fn create_srq(&'static self, spec: SrqSpec) -> Result<NewSrq<Self>> {
        receive::create_srq(self, spec)
    }
}

/// Refuses a size of zero, which the driver does not take here.
fn check_not_zero(device: &Device, field: &str, wanted: u32) -> Result<()> {
    match wanted {
        0 => Err(crate::refuse!(device, libc::EINVAL, "{field} is 0, and this device needs at least 1.")),
        _ => Ok(()),
    }
}

/// An [`Sge`] in the NIC's layout.
#[inline(always)]
fn sge_segment(sge: ffi::Sge) -> Segment {
    sge.bytes().shuffle([8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7])
}
