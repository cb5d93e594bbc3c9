//! Soft-RoCE. The "NIC" is the kernel, which allocates the queues, keeps the requests' ids and writes finished
//! completions.

mod address;
mod cq;
mod encode;
mod fifo;
mod wqe_reader;

use ferroce_kernel_abi::rxe::*;
use ferroce_kernel_abi::uverbs::*;
use libc::{EINVAL, ENOMEM};

use super::*;
use crate::queue::{SrqSlots, Wrid, new_tails};
use encode::{Rq, Sq, receive_bytes};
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
    type Cq = cq::Cq;
    type CompletionQueue = Fifo;
    type Qp = wqe_reader::Qp;
    type SendWrid = Wrid;
    type SendQueue = Sq;
    type ReceiveQueue = Rq;
    type SharedReceiveQueue = Rq;
    type ReceiveWqes = Fifo;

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
            cq: cq::Cq { kernel: &self.device.kernel, handle: object.handle() },
            object,
            entries,
            queue,
        })
    }

    fn resize_cq(
        &self,
        ResizeCq { handle, queue, consumer_index, entries, .. }: ResizeCq<'_, Self>,
    ) -> Result<u32> {
        // The kernel moves the entries that it takes to be waiting.
        queue.publish(*consumer_index);
        let mut answer = rxe_resize_cq_resp::default();
        let entries = self.device.kernel.resize_cq(handle, entries, DriverData::new(&(), &mut answer))?;
        *queue = Fifo::for_consumer(&self.device.kernel, answer.mi)?;
        *consumer_index = queue.published();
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
        let sq = Fifo::for_producer(kernel, answer.sq_mi, size_of::<SendWqe>() + send_data)?;
        let rq = match spec.command.srq {
            Some(_) => Fifo::absent(),
            None => Fifo::for_producer(kernel, answer.rq_mi, receive_bytes(sizes.max_recv_sge))?,
        };
        (sizes.max_send_wr, sizes.max_recv_wr) = (sq.capacity(), rq.capacity());
        let qp = wqe_reader::Qp { sq: sq.clone(), rq: rq.clone() };
        let sq = Sq { fifo: sq, kernel, handle: created.object.handle() };
        // The kernel keeps each `wr_id`, so these tables stay empty.
        let (sq_tail, rq_tail) = new_tails(0, 0, None)?;
        Ok(NewQp { created, sq, rq: Rq::new(rq), sq_tail, rq_tail, qp })
    }

    fn create_srq(&'static self, spec: SrqSpec) -> Result<NewSrq<Self>> {
        let mut answer = rxe_create_srq_resp::default();
        let created = spec.command.submit(spec.sizes, DriverData::new(&(), &mut answer))?;
        let fifo = Fifo::for_producer(&self.device.kernel, answer.mi, receive_bytes(created.sizes.max_sge))?;
        Ok(NewSrq {
            created,
            key: 0,
            wrids: SrqSlots::new(1, 0)?.wrids,
            wqes: Fifo::absent(),
            encoder: Rq::new(fifo),
        })
    }

    fn modify_srq(&self, srq: ModifySrq<'_>, poster: &QueueLock<SrqPoster<Self>>) -> Result<()> {
        let (encoder, mut place) = (&mut poster.lock().encoder, mminfo::default());
        let request = rxe_modify_srq_cmd { mmap_info_addr: (&raw mut place).expose_provenance() as u64 };
        srq.kernel.modify_srq(srq.handle, srq.change, srq.mask, DriverData::new(&request, &mut ()))?;
        if srq.mask & IBV_SRQ_MAX_WR != 0 {
            *encoder = Rq::new(Fifo::for_producer(srq.kernel, place, encoder.fifo.stride() as usize)?);
        }
        Ok(())
    }
}
