//! ConnectX-4 and later, and BlueField.

mod address;
mod clock;
mod cq;
mod ctrl;
mod decode;
mod device_memory;
mod encode;
mod qp;
mod srq;
mod uar;
mod umr;
mod wqe_reader;

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicU32;

use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::{RDMA_DRIVER_MLX5, UVERBS_OBJECT_PD};
use ferroce_verbs_abi::*;
use libc::{EINVAL, ENOMEM, EOPNOTSUPP};

use super::connectx::{self, MELLANOX};
use super::*;
use crate::ffi::settings;
use crate::hw::Purpose;
use crate::refuse;
use crate::uverbs::Kernel;

/// The values of `MLX5DV_RES_TYPE_*`, which programs' allocators know.
const fn purpose(kind: u64) -> Purpose {
    Purpose((RDMA_DRIVER_MLX5 as u64) << 32 | kind)
}
const QP_RINGS: Purpose = purpose(1);
const RECORD: Purpose = purpose(3);
const SRQ_RING: Purpose = purpose(4);
const CQ_RING: Purpose = purpose(5);

/// An open ConnectX.
pub struct Mlx5 {
    device: &'static Device,
    limits: mlx5_ib_alloc_ucontext_resp,
    has_atomics: bool,
    pacing: mlx5_packet_pacing_caps,
    most_device_memory: u64,
    uars: uar::Uars,
    clocks: clock::Clocks,
    /// Counts the XRC SRQs, to give each a user index.
    xrc_srqs: AtomicU32,
}

impl Mlx5 {
    fn new(device: &'static Device, limits: mlx5_ib_alloc_ucontext_resp) -> Result<Self> {
        if limits.tot_bfregs != 0 || limits.cqe_version > 1 {
            return Err(refuse!(
                device,
                EOPNOTSUPP,
                "this context is of a kind that Linux 5.10 and later do not make."
            ));
        }
        let mut own = mlx5_ib_query_device_resp::default();
        let general = device.kernel.query_device(DriverData::new(&(), &mut own))?;
        Ok(Self {
            device,
            limits,
            has_atomics: general.base.atomic_cap != IBV_ATOMIC_NONE,
            pacing: own.packet_pacing_caps,
            most_device_memory: general.max_dm_size,
            uars: uar::Uars::new(device, &limits, settings::switch(c"MLX5_SHUT_UP_BF") == Some(true))?,
            clocks: clock::Clocks::default(),
            xrc_srqs: AtomicU32::new(0),
        })
    }

    fn has(&self, feature: mlx5_ib_alloc_ucontext_resp_mask) -> bool {
        self.limits.comp_mask & feature != 0
    }

    /// The offset at which `mmap` finds page `index` of the kind `command`.
    fn page_offset(command: u32, index: u32) -> u64 {
        // The index has its low byte below the command, and the rest above.
        let page = index >> 8 << (2 * MMAP_COMMAND_SHIFT) | command << MMAP_COMMAND_SHIFT | index & 0xff;
        u64::from(page) * crate::hw::page_size() as u64
    }
}

fn get_context(kernel: &Kernel) -> Result<(mlx5_ib_alloc_ucontext_resp, Session)> {
    let request = mlx5_ib_alloc_ucontext_req_v2 {
        total_num_bfregs: uar::DEDICATED + uar::SHARED,
        num_low_latency_bfregs: uar::DEDICATED,
        max_cqe_version: 1,
        lib_caps: (MLX5_LIB_CAP_4K_UAR | MLX5_LIB_CAP_DYN_UAR).into(),
        ..Default::default()
    };
    let mut limits = mlx5_ib_alloc_ucontext_resp::default();
    let session = kernel.get_context(DriverData::new(&request, &mut limits))?;
    Ok((limits, session))
}

impl Nic for Mlx5 {
    const DRIVER: Driver = Driver {
        name: "mlx5",
        id: RDMA_DRIVER_MLX5,
        abi: 1..=MLX5_IB_UVERBS_ABI_VERSION,
        pci_vendor: MELLANOX,
        pci_devices: &[
            0x1013, 0x1014, 0x1015, 0x1016, // ConnectX-4 and 4 Lx, each with its virtual function
            0x1017, 0x1018, 0x1019, 0x101a, // ConnectX-5 and 5 Ex, each with its virtual function
            0x101b, 0x101c, 0x101d, 0x101f, // ConnectX-6 with its virtual function, 6 Dx and 6 Lx
            0x101e, // the virtual function of all later ones
            0x1021, 0x1023, // ConnectX-7 and 8
            0xa2d2, 0xa2d3, 0xa2d6, 0xa2dc, 0xa2df, // BlueField with its virtual function, and 2 to 4
        ],
        name_pattern: None,
    };
    const COMPLETION_FIELDS: u32 = IBV_WC_STANDARD_FLAGS
        | IBV_WC_EX_WITH_CVLAN
        | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
        | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    const ALLOCATES_BUFFERS: bool = true;

    type Pd = ();
    type ThreadDomain = Option<uar::DoorbellHandle>;
    type Address = AddressVector;
    type Cq = cq::Cq;
    type CompletionQueue = decode::CqRing;
    type Qp = qp::Qp;
    type SendWrid = encode::WqeMeta;
    type SendQueue = encode::Sq;
    type ReceiveQueue = connectx::Rq;
    type SharedReceiveQueue = connectx::Srq;
    type ReceiveWqes = connectx::ReceiveRing;

    fn objection(open: &dyn Fn() -> Option<OwnedFd>) -> Option<&'static str> {
        // A context costs firmware commands, and only a confidential guest has this heap.
        let file = Path::new("/dev/dma_heap/system_cc_shared").exists().then(open)??;
        let kernel = Kernel::new(file.as_raw_fd(), RDMA_DRIVER_MLX5);
        get_context(&kernel).ok()?;
        let flags = kernel.query_device(DriverData::default()).ok()?.device_cap_flags_ex;
        (flags & IBV_DEVICE_CC_DMA_BOUNCE != 0).then_some(
            "it cannot reach this confidential guest's memory, and ferroce puts no queues in shared memory",
        )
    }

    fn open(device: &'static Device) -> Result<(Self, Session)> {
        let (limits, session) = get_context(&device.kernel)?;
        Ok((Self::new(device, limits)?, session))
    }

    fn import(device: &'static Device) -> Result<(Self, Session)> {
        let mut limits = mlx5_ib_alloc_ucontext_resp::default();
        let session = device.kernel.query_context(MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX, &mut limits)?;
        // Its regions may be another process's.
        device.lkeys.expect_unreachable();
        Ok((Self::new(device, limits)?, session))
    }

    fn firmware(version: u64, out: &mut impl std::io::Write) -> std::io::Result<()> {
        write!(out, "{}.{}.{:04}", version >> 32 & 0xffff, version >> 16 & 0xffff, version & 0xffff)
    }

    fn describe(&self, attributes: &mut ibv_device_attr_ex) {
        let supported_qpts = self.pacing.supported_qpts & !(1 << IBV_QPT_RAW_PACKET);
        if supported_qpts != 0 {
            attributes.packet_pacing_caps = convert!(self.pacing => ibv_packet_pacing_caps {
                qp_rate_limit_min, qp_rate_limit_max;
                supported_qpts: supported_qpts,
            });
        }
    }

    fn errno(refusal: Refusal, api: Api) -> i32 {
        match (refusal, api) {
            (Refusal::QueueFull, _) => ENOMEM,
            (_, Api::PostReceive) | (Refusal::NotReady, Api::Builder) => EINVAL,
            (
                Refusal::NotReady | Refusal::TooManySges | Refusal::InlineTooLong | Refusal::LargerThanWqe,
                _,
            ) => ENOMEM,
            (Refusal::WindowTooLong, _) => EOPNOTSUPP,
            _ => EINVAL,
        }
    }

    fn alloc_pd(&self) -> Result<(u32, ())> {
        let handle =
            self.device.kernel.alloc_pd(DriverData::new(&(), &mut mlx5_ib_alloc_pd_resp::default()))?;
        Ok((handle, ()))
    }

    fn import_pd(&self, handle: u32) -> Result<()> {
        // We have no use for the number, but asking for it proves the handle.
        let mut number = 0u32;
        let mut method = self.device.kernel.method(UVERBS_OBJECT_PD, MLX5_IB_METHOD_PD_QUERY);
        method
            .object(MLX5_IB_ATTR_QUERY_PD_HANDLE, handle)
            .output(MLX5_IB_ATTR_QUERY_PD_RESP_PDN, &mut number)
            .call()
    }

    fn alloc_thread_domain(&'static self) -> Result<Self::ThreadDomain> {
        self.uars.for_thread_domain().map(Some)
    }

    fn create_address(
        &self,
        (pd, ()): (u32, ()),
        wanted: &ibv_ah_attr,
    ) -> Result<(Option<u32>, AddressVector)> {
        address::create(self.device, pd, wanted)
    }

    fn create_cq(&'static self, spec: CqSpec) -> Result<NewCq<Self>> {
        cq::create(self, spec)
    }

    fn resize_cq(&self, resize: ResizeCq<'_, Self>) -> Result<u32> {
        cq::resize(self, resize)
    }

    fn missing_operations(&self) -> Opcodes {
        Opcodes::PERSISTENT.and(if self.has_atomics { Opcodes::NONE } else { Opcodes::ATOMIC })
    }

    fn create_qp(&'static self, spec: QpSpec<'_, Self>) -> Result<NewQp<Self>> {
        qp::create(self, spec)
    }

    fn modify_qp(&self, qp: &qp::Qp, change: &ModifyQp<'_>, _: UpdateEncoder<'_, Self>) -> Result<()> {
        qp.modify(change)
    }

    /// The NIC learns where a QP's doorbell record is on the way to INIT, and of its sends on the way to RTS.
    fn takes_requests(state: ibv_qp_state) -> (bool, bool) {
        (state == IBV_QPS_INIT, state == IBV_QPS_RTS)
    }

    fn create_srq(&'static self, spec: SrqSpec) -> Result<NewSrq<Self>> {
        srq::create(self, spec)
    }

    fn null_lkey(&self) -> Option<u32> {
        self.has(MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY).then_some(self.limits.dump_fill_mkey)
    }

    fn alloc_device_memory(&self, wanted: &ibv_alloc_dm_attr) -> Result<(Owned, DeviceMemory)> {
        device_memory::alloc(self, wanted)
    }

    fn import_device_memory(&self, handle: u32) -> Result<DeviceMemory> {
        device_memory::import(self.device, handle)
    }

    fn read_clock(&self) -> Result<u64> {
        self.clocks.cycles(self)
    }

    fn limit_rate(&self, handle: u32, limit: &ibv_qp_rate_limit_attr) -> Result<()> {
        qp::limit_rate(self, handle, limit)
    }

    fn query_ece(&self, qp: &qp::Qp) -> Result<ibv_ece> {
        Ok(ibv_ece { vendor_id: MELLANOX.into(), options: qp.agreed_options(), comp_mask: 0 })
    }

    fn set_ece(&self, qp: &qp::Qp, ece: &ibv_ece) -> Result<()> {
        if ece.vendor_id != MELLANOX.into() {
            return Err(crate::decline!(
                self.device,
                EINVAL,
                "ECE options of vendor {:#x} do not apply.",
                ece.vendor_id
            ));
        }
        self.has(MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE)
            .then(|| qp.propose_options(ece.options))
            .ok_or(Error::UNSUPPORTED)
    }
}
