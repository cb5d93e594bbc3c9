//! What differs between NICs. A back end implements [`Nic`] and the traits of its queues.

mod connectx;
mod hns;
mod mlx4;
mod mlx5;
mod poll;
mod post;
mod rxe;
mod spec;
mod wqe_reader;

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use ferroce_verbs_abi::*;
pub use hns::Hns;
pub use mlx4::Mlx4;
pub use mlx5::Mlx5;
pub(crate) use poll::*;
pub(crate) use post::*;
pub use rxe::Rxe;
pub(crate) use spec::*;
pub(crate) use wqe_reader::*;

use crate::device::Device;
use crate::hw::{Mapping, QueueLock};
use crate::queue::{Opcodes, WridEntry};
use crate::report::check_size;
use crate::uverbs::{DriverData, ModifyQp, Owned, Session};
use crate::{Error, Refusal, Result};

/// How to recognise the devices of a back end.
pub struct Driver {
    /// The kernel driver's name.
    pub name: &'static str,
    /// Its `RDMA_DRIVER_*` id.
    pub id: u32,
    /// The versions of its ABI that the back end speaks.
    pub abi: RangeInclusive<u32>,
    /// Where netlink is not to be had, libibverbs knows no driver id, and matches the PCI vendor...
    pub pci_vendor: u16,
    /// ...and device,
    pub pci_devices: &'static [u16],
    /// or this pattern for the name of a device that is not on a bus.
    pub name_pattern: Option<&'static std::ffi::CStr>,
}

/// A piece of the NIC's own memory.
pub struct DeviceMemory {
    /// The pages that hold it.
    pub mapping: Mapping,
    /// Where `mmap` finds those pages in the device's file.
    pub file_offset: u64,
    /// Where it starts in them.
    pub start: usize,
    /// Its length.
    pub bytes: usize,
}

/// Runs a change on a QP's send encoder.
pub type UpdateEncoder<'a, N> = &'a dyn Fn(&dyn Fn(&mut <N as Nic>::SendQueue));

/// An open NIC. Methods with a body are for features that not every NIC has.
pub trait Nic: Sized + Send + Sync + 'static {
    /// Which devices this back end drives.
    const DRIVER: Driver;
    /// The `IBV_WC_EX_WITH_*` fields that its CQEs have.
    const COMPLETION_FIELDS: u32 = IBV_WC_STANDARD_FLAGS;
    /// Whether a send is posted without a system call. If not, tuned paths would only take room, and none is called.
    const POSTS_DIRECTLY: bool = true;
    /// Whether it serves `ibv_alloc_buf`. If not, libibverbs takes such buffers from the heap.
    const ALLOCATES_BUFFERS: bool = false;
    /// Whether a failed QP is flushed only as far as its doorbell records reach each time that the kernel moves it to
    /// the error state. See `verbs/flush.rs`.
    const FLUSHES_ON_REQUEST: bool = false;

    /// What it keeps of a protection domain.
    type Pd: Copy + Default + Send + Sync;
    /// What it gives a thread domain for its own.
    type ThreadDomain: Default + Send + Sync;
    /// An address handle, as its WQEs need it.
    type Address: Send + Sync;
    /// The part of a CQ that needs no lock.
    type Cq: Notifier;
    /// The part of a CQ behind its lock.
    type CompletionQueue: CompletionQueue<Self>;
    /// The part of a QP that needs no lock. It keeps the memory that the kernel was given.
    type Qp: WqeReader<Self::SendWrid, Receives = Self::ReceiveWqes> + Send + Sync;
    /// What the encoder leaves for the poller of each send request.
    type SendWrid: WridEntry;
    /// The encoder behind the send lock.
    type SendQueue: SendQueue<Self::Address>;
    /// The encoder behind the receive lock.
    type ReceiveQueue: ReceiveQueue;
    /// The encoder behind an SRQ's lock.
    type SharedReceiveQueue: SharedReceiveQueue;
    /// The reader of a QP's or an SRQ's receive WQEs.
    type ReceiveWqes: ReceiveWqes;

    /// Why a device that matches is to be left to the stock provider, if it is. `open` gives a new file of the
    /// device, on which a context may be made to find out.
    fn objection(_open: &dyn Fn() -> Option<OwnedFd>) -> Option<&'static str> {
        None
    }

    /// Makes a context of the device's file.
    fn open(device: &'static Device) -> Result<(Self, Session)>;

    /// Joins the context that the device's file is already.
    fn import(_: &'static Device) -> Result<(Self, Session)> {
        Err(Error::UNSUPPORTED)
    }

    /// Writes the firmware version as the vendor does.
    fn firmware(version: u64, out: &mut impl std::io::Write) -> std::io::Result<()> {
        write!(out, "{}.{}.{:03}", version >> 32 & 0xffff, version >> 16 & 0xffff, version & 0xffff)
    }

    /// Adds the capabilities that only the driver knows, and removes those that the back end does not serve.
    fn describe(&self, _: &mut ibv_device_attr_ex) {}

    /// The errno that the stock provider gives for a refused work request.
    fn errno(refusal: Refusal, api: Api) -> i32;

    /// Makes a protection domain, and returns its handle.
    fn alloc_pd(&self) -> Result<(u32, Self::Pd)>;

    /// Learns of a protection domain that another process made in this context.
    fn import_pd(&self, _handle: u32) -> Result<Self::Pd> {
        Err(Error::UNSUPPORTED)
    }

    /// Makes a thread domain.
    fn alloc_thread_domain(&'static self) -> Result<Self::ThreadDomain> {
        Ok(Default::default())
    }

    /// Makes an address, which keeps the GRH rule. Returns the handle of its kernel object, if it needs one.
    fn create_address(
        &self,
        pd: (u32, Self::Pd),
        address: &ibv_ah_attr,
    ) -> Result<(Option<u32>, Self::Address)>;

    /// Makes a CQ.
    fn create_cq(&'static self, spec: CqSpec) -> Result<NewCq<Self>>;

    /// Resizes a CQ whose lock the caller holds, and returns how many entries it now has room for.
    fn resize_cq(&self, _: ResizeCq<'_, Self>) -> Result<u32> {
        Err(Error::UNSUPPORTED)
    }

    /// The operations that this device lacks, on any type of QP.
    fn missing_operations(&self) -> Opcodes;

    /// Makes a QP.
    fn create_qp(&'static self, spec: QpSpec<'_, Self>) -> Result<NewQp<Self>>;

    /// Sends a change of attributes to the kernel. `update` runs its argument on the encoder, under the send lock.
    fn modify_qp(&self, _: &Self::Qp, change: &ModifyQp<'_>, _update: UpdateEncoder<'_, Self>) -> Result<()> {
        change.submit(DriverData::default())
    }

    /// Whether a QP that reaches `state` starts to take receives, and sends. It takes them until it is reset.
    fn takes_requests(state: ibv_qp_state) -> (bool, bool) {
        (state != IBV_QPS_RESET, matches!(state, IBV_QPS_RTS | IBV_QPS_ERR))
    }

    /// Makes an SRQ.
    fn create_srq(&'static self, spec: SrqSpec) -> Result<NewSrq<Self>>;

    /// Resizes an SRQ or arms its limit.
    fn modify_srq(&self, srq: ModifySrq<'_>, _: &QueueLock<SrqPoster<Self>>) -> Result<()> {
        srq.kernel.modify_srq(srq.handle, srq.change, srq.mask, DriverData::default())
    }

    /// The lkey that reads as zeros and discards writes.
    fn null_lkey(&self) -> Option<u32> {
        None
    }

    /// Allocates some of the NIC's own memory.
    fn alloc_device_memory(&self, _: &ibv_alloc_dm_attr) -> Result<(Owned, DeviceMemory)> {
        Err(Error::UNSUPPORTED)
    }

    /// Maps memory that another process allocated in this context.
    fn import_device_memory(&self, _handle: u32) -> Result<DeviceMemory> {
        Err(Error::UNSUPPORTED)
    }

    /// The clock that stamps completions.
    fn read_clock(&self) -> Result<u64> {
        Err(Error::UNSUPPORTED)
    }

    /// Paces a QP.
    fn limit_rate(&self, _handle: u32, _: &ibv_qp_rate_limit_attr) -> Result<()> {
        Err(Error::UNSUPPORTED)
    }

    /// The options of enhanced connection establishment that a QP offers or has agreed.
    fn query_ece(&self, _: &Self::Qp) -> Result<ibv_ece> {
        Err(Error::UNSUPPORTED)
    }

    /// Sets the options for the QP's next change of state.
    fn set_ece(&self, _: &Self::Qp, _: &ibv_ece) -> Result<()> {
        Err(Error::UNSUPPORTED)
    }
}
