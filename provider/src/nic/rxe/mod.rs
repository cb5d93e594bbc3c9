//! Soft-RoCE. The "NIC" is the kernel, which allocates the queues, keeps the requests' ids and writes finished
//! completions.

mod address;
mod fifo;
mod queues;
mod recall;

use ferroce_kernel_abi::rxe::*;
use ferroce_kernel_abi::uverbs::*;
use libc::{EINVAL, ENOMEM};

use super::*;
use fifo::Fifo;

/// `RXE_MAX_INLINE_DATA`, which no query reports.
const MOST_INLINE: u32 = 512;

/// An open Soft-RoCE device.
pub struct Rxe {
    device: &'static Device,
    missing: Opcodes,
}

impl Nic for Rxe {
    const DRIVER: Driver = Driver {
        name: "rxe",
        id: RDMA_DRIVER_RXE,
        abi: 1..=2,
        pci_vendor: 0,
        pci_devices: &[],
        name_pattern: Some(c"rdma_device:*Nrxe*"),
    };
    const POSTS_DIRECTLY: bool = false;

    type Pd = ();
    type ThreadDomain = ();
    type Address = address::Address;
    type Cq = queues::Cq;
    type CompletionQueue = Fifo;
    type Qp = [recall::Entries; 2];
    type SendNote = ();
    type SendQueue = queues::Sends;
    type ReceiveQueue = Fifo;
    type Srq = ();
    type SharedQueue = Fifo;

    fn open(device: &'static Device) -> Result<(Self, Session)> {
        let session = device.kernel.get_context(DriverData::default())?;
        let flags = device.kernel.query_device(DriverData::default())?.device_cap_flags_ex;
        // Linux 6.2 added the two together.
        let missing =
            if flags & IB_UVERBS_DEVICE_ATOMIC_WRITE == 0 { Opcodes::PERSISTENT } else { Opcodes::NONE };
        Ok((Self { device, missing }, session))
    }

    fn firmware(version: u64, out: &mut impl std::io::Write) -> std::io::Result<()> {
        write!(out, "{}.{}.{}", version >> 32 & 0xffff, version >> 16 & 0xffff, version & 0xffff)
    }

    fn errno(refusal: Refusal, api: Api) -> i32 {
        match (refusal, api) {
            (Refusal::QueueFull | Refusal::TooManySges | Refusal::InlineTooLong, Api::Builder) => {
                libc::ENOSPC
            }
            (Refusal::QueueFull, _) => ENOMEM,
            _ => EINVAL,
        }
    }

    fn alloc_pd(&self) -> Result<(u32, ())> {
        Ok((self.device.kernel.alloc_pd(DriverData::default())?, ()))
    }

    fn create_address(
        &self,
        (pd, ()): (u32, ()),
        wanted: &ibv_ah_attr,
    ) -> Result<(Option<u32>, address::Address)> {
        address::create(self.device, pd, wanted)
    }

    fn create_cq(&'static self, spec: CqSpec) -> Result<NewCq<Self>> {
        let mut answer = rxe_create_cq_resp::default();
        let (object, entries) = spec.command.submit(spec.entries, DriverData::new(&(), &mut answer))?;
        let queue = Fifo::for_consumer(&self.device.kernel, answer.mi)?;
        Ok(NewCq {
            cq: queues::Cq { kernel: &self.device.kernel, handle: object.handle() },
            object,
            entries,
            queue,
        })
    }

    fn resize_cq(&self, ResizeCq { handle, queue, entries, .. }: ResizeCq<'_, Self>) -> Result<u32> {
        // The kernel moves the entries that it takes to be waiting.
        CompletionQueue::release(queue);
        let mut answer = rxe_resize_cq_resp::default();
        let entries = self.device.kernel.resize_cq(handle, entries, DriverData::new(&(), &mut answer))?;
        *queue = Fifo::for_consumer(&self.device.kernel, answer.mi)?;
        Ok(entries)
    }

    fn missing_operations(&self) -> Opcodes {
        self.missing
    }

    fn create_qp(&'static self, spec: QpSpec<'_, Self>) -> Result<NewQp<Self>> {
        let (kernel, mut answer) = (&self.device.kernel, rxe_create_qp_resp::default());
        check_size(self.device, "a QP's max_inline_data", spec.sizes.max_inline_data, MOST_INLINE)?;
        let mut created = spec.command.submit(spec.sizes, DriverData::new(&(), &mut answer))?;
        let sizes = &mut created.sizes;
        let send_data =
            (sizes.max_send_sge as usize * size_of::<rxe_sge>()).max(sizes.max_inline_data as usize);
        let sends = Fifo::for_producer(kernel, answer.sq_mi, size_of::<SendWqe>() + send_data)?;
        let receive = match spec.command.srq {
            Some(_) => Fifo::absent(),
            None => Fifo::for_producer(kernel, answer.rq_mi, queues::receive_bytes(sizes.max_recv_sge))?,
        };
        (sizes.max_send_wr, sizes.max_recv_wr) = (sends.capacity(), receive.capacity());
        let qp = [&sends, &receive].map(recall::Entries::of);
        let send = queues::Sends { fifo: sends, kernel, handle: created.object.handle() };
        // The ledgers are never read, but posting writes to them.
        Ok(NewQp { created, ledger_places: (1, 1), spare: Default::default(), send, receive, qp })
    }

    fn create_srq(&'static self, spec: SrqSpec) -> Result<NewSrq<Self>> {
        let mut answer = rxe_create_srq_resp::default();
        let created = spec.command.submit(spec.sizes, DriverData::new(&(), &mut answer))?;
        let queue =
            Fifo::for_producer(&self.device.kernel, answer.mi, queues::receive_bytes(created.sizes.max_sge))?;
        Ok(NewSrq { created, key: 0, slots: crate::queue::SlotLedger::new(0, 0)?, queue, srq: () })
    }

    fn modify_srq(
        &self,
        ModifySrq { kernel, handle, shared, change, mask }: ModifySrq<'_, Self>,
    ) -> Result<()> {
        let (mut queue, mut place) = (shared.queue.lock(), mminfo::default());
        let request = rxe_modify_srq_cmd { mmap_info_addr: (&raw mut place).expose_provenance() as u64 };
        kernel.modify_srq(handle, change, mask, DriverData::new(&request, &mut ()))?;
        if mask & IBV_SRQ_MAX_WR != 0 {
            *queue = Fifo::for_producer(kernel, place, queue.stride())?;
        }
        Ok(())
    }
}
