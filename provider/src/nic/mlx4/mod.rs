//! ConnectX-2 and -3, in Ethernet and InfiniBand mode.

mod address;
mod cq;
mod decode;
mod encode;
mod qp;
mod slots;
mod wqe_reader;

use crossbeam_utils::CachePadded;
use ferroce_kernel_abi::mlx4::*;
use ferroce_kernel_abi::uverbs::RDMA_DRIVER_MLX4;
use ferroce_verbs_abi::*;
use libc::{EINVAL, ENOMEM};

use super::connectx::{self, BlueFlame, MELLANOX, ReadOnlyPage};
use super::*;
use crate::hw::{Access, Purpose, QueueLock, RecordKind, Register, page_size};

/// This driver defines no kinds of buffer for a program's allocator to tell apart.
const BUFFER: Purpose = Purpose((RDMA_DRIVER_MLX4 as u64) << 32);
/// A receive queue has one counter, and a send queue none.
const QUEUE_RECORD: RecordKind = RecordKind::Posted(4);

/// An open ConnectX.
pub struct Mlx4 {
    device: &'static Device,
    limits: ibv_device_attr,
    cqe_bytes: u32,
    send_doorbell: Register<u32>,
    cq_doorbell: Register<u64>,
    /// All QPs of a context share one register.
    blueflame: Option<CachePadded<(BlueFlame, QueueLock<()>)>>,
    clock_offset: Option<u64>,
    clock: ReadOnlyPage,
}

fn page_offset(page: u64) -> u64 {
    page * page_size() as u64
}

/// Asks for a context, and returns the sizes of a BlueFlame register and of a CQE.
fn get_context(device: &Device) -> Result<(Session, u16, u32)> {
    let mut answer = mlx4_ib_alloc_ucontext_resp::default();
    let session = device.kernel.get_context(DriverData::new(&(), &mut answer))?;
    let small = size_of::<ferroce_kernel_abi::mlx4::Cqe>() as u32;
    match answer.cqe_size {
        // A driver with nothing but small CQEs speaks version 3, whose answer ends before this field.
        0 => {
            let [answer, _]: [mlx4_ib_alloc_ucontext_resp_v3; 2] = zerocopy::transmute!(answer);
            Ok((session, answer.bf_reg_size, small))
        }
        _ if answer.dev_caps & MLX4_USER_DEV_CAP_LARGE_CQE == 0 => Ok((session, answer.bf_reg_size, small)),
        32 | 64 | 128 | 256 => Ok((session, answer.bf_reg_size, answer.cqe_size)),
        _ => Err(Error::BAD_ANSWER),
    }
}

impl Nic for Mlx4 {
    const DRIVER: Driver = Driver {
        name: "mlx4",
        id: RDMA_DRIVER_MLX4,
        abi: MLX4_IB_UVERBS_NO_DEV_CAPS_ABI_VERSION..=MLX4_IB_UVERBS_ABI_VERSION,
        pci_vendor: MELLANOX,
        pci_devices: &[
            0x6340, 0x634a, 0x6354, 0x6732, 0x673c, // ConnectX and ConnectX-2
            0x6368, 0x6372, 0x6746, 0x6750, 0x675a, 0x6764, 0x676e, // their Ethernet cards
            0x1002, // their virtual function
            0x1003, 0x1004, 0x1007, // ConnectX-3 with its virtual function, and 3 Pro
        ],
        name_pattern: None,
    };
    const COMPLETION_FIELDS: u32 = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;

    /// Its number, which a datagram's WQE carries.
    type Pd = u32;
    type ThreadDomain = ();
    type Address = AddressVector;
    type Cq = cq::Cq;
    type CompletionQueue = decode::CqRing;
    type Qp = qp::Qp;
    type SendWrid = crate::queue::Wrid;
    type SendQueue = encode::Sq;
    type ReceiveQueue = connectx::Rq;
    type SharedReceiveQueue = connectx::Srq;
    type ReceiveWqes = connectx::ReceiveRing;

    fn open(device: &'static Device) -> Result<(Self, Session)> {
        let (session, blueflame_bytes, cqe_bytes) = get_context(device)?;
        let map = |page| device.kernel.map(page_offset(page), page_size(), Access::Write);
        let uar = map(page::UAR)?;
        // A virtual machine may be denied the write-combined page, and then does without.
        let blueflame = (blueflame_bytes != 0).then(|| map(page::BLUEFLAME).ok()).flatten();
        let blueflame = blueflame.map(|page| BlueFlame::new(&page, 0, blueflame_bytes.into())).transpose()?;
        let mut own = mlx4_uverbs_ex_query_device_resp::default();
        let general = device.kernel.query_device(DriverData::new(&(), &mut own))?.base;
        let has_clock = own.comp_mask & MLX4_IB_QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET != 0;
        let nic = Self {
            device,
            limits: convert!(general => ibv_device_attr {
                max_qp_wr, max_sge, max_srq_wr, max_srq_sge, atomic_cap;
            }),
            cqe_bytes,
            send_doorbell: uar.register(UAR_SEND_DOORBELL)?,
            cq_doorbell: uar.register(UAR_CQ_DOORBELL)?,
            blueflame: blueflame.map(|register| CachePadded::new((register, QueueLock::new(())))),
            clock_offset: has_clock.then_some(own.hca_core_clock_offset),
            clock: ReadOnlyPage::default(),
        };
        Ok((nic, session))
    }

    fn errno(refusal: Refusal, _: Api) -> i32 {
        match refusal {
            Refusal::QueueFull | Refusal::TooManySges | Refusal::InlineTooLong => ENOMEM,
            _ => EINVAL,
        }
    }

    fn alloc_pd(&self) -> Result<(u32, u32)> {
        let mut answer = mlx4_ib_alloc_pd_resp::default();
        Ok((self.device.kernel.alloc_pd(DriverData::new(&(), &mut answer))?, answer.pdn))
    }

    fn create_address(
        &self,
        (_, pd): (u32, u32),
        wanted: &ibv_ah_attr,
    ) -> Result<(Option<u32>, AddressVector)> {
        Ok((None, address::create(self.device, pd, wanted)?))
    }

    fn create_cq(&'static self, spec: CqSpec) -> Result<NewCq<Self>> {
        cq::create(self, spec)
    }

    fn resize_cq(&self, resize: ResizeCq<'_, Self>) -> Result<u32> {
        cq::resize(self, resize)
    }

    fn missing_operations(&self) -> Opcodes {
        let has_atomics = self.limits.atomic_cap != IBV_ATOMIC_NONE;
        Opcodes::PERSISTENT.and(if has_atomics { Opcodes::NONE } else { Opcodes::ATOMIC })
    }

    fn create_qp(&'static self, spec: QpSpec<'_, Self>) -> Result<NewQp<Self>> {
        qp::create(self, spec)
    }

    fn modify_qp(&self, qp: &qp::Qp, change: &ModifyQp<'_>, _: UpdateEncoder<'_, Self>) -> Result<()> {
        qp.modify(self.device, change)
    }

    /// Receives that are posted in RESET wait in the ring, and programs for this card count on it.
    fn takes_requests(state: ibv_qp_state) -> (bool, bool) {
        (true, matches!(state, IBV_QPS_RTS | IBV_QPS_ERR))
    }

    fn create_srq(&'static self, SrqSpec { command, sizes, memory }: SrqSpec) -> Result<NewSrq<Self>> {
        let (most_requests, most_sges) = (self.limits.max_srq_wr as u32, self.limits.max_srq_sge as u32);
        let (slots, stride) = connectx::check_srq_sizes(self.device, &sizes, most_requests, most_sges)?;
        let ring = memory.pages(slots as usize * stride as usize, BUFFER)?;
        let dbrec = memory.record(QUEUE_RECORD, BUFFER)?;
        let encoder = connectx::Srq::new(&ring, &dbrec, stride, slots, slots)?;
        encoder.invalidate_scatter_entries(slots);
        let (wrids, wqes) = encoder.shared();
        let request = mlx4_ib_create_srq { buf_addr: ring.address(), db_addr: dbrec.address() };
        let mut answer = mlx4_ib_create_srq_resp::default();
        let mut created = command.submit(sizes, DriverData::new(&request, &mut answer))?;
        created.sizes = ibv_srq_attr { max_wr: slots - 1, ..sizes };
        Ok(NewSrq { created, key: answer.srqn, wrids, wqes, encoder })
    }

    fn read_clock(&self) -> Result<u64> {
        let offset = self.clock_offset.ok_or(Error::UNSUPPORTED)?;
        connectx::read_cycles(self.clock.map(self.device, page_offset(page::CLOCK))?, offset)
    }
}
