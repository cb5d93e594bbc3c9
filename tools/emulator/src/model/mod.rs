//! What differs between NICs. A model is a folder with a [`Model`] and a [`Driver`].

mod connectx;
mod cx3;
mod cx5;
mod hns;

use std::sync::Arc;

use ferroce_kernel_abi::uverbs::{ib_uverbs_ex_query_device_resp, ib_uverbs_query_qp_resp};

use crate::engine::{Completion, Cqe, Malformed, Overlap, Posted, Receive, Wqe};
use crate::fabric::{Cq, Key, Linux, Path, Qp, Srq};
use crate::kernel::descriptors::MapRequest;
use crate::kernel::pages::Pages;
use crate::memory::Memory;
use crate::uverbs::{Call, Change, Method};
use crate::{Errno, Result};

/// Every model.
pub static MODELS: &[&dyn Model] = &[
    &cx5::ConnectX5, //
    &cx3::ConnectX3,
    &hns::HIP_08,
    &hns::HIP_09,
];

/// The model with this name, in any letter case.
pub fn find(name: &str) -> Option<&'static dyn Model> {
    MODELS.iter().copied().find(|model| model.identity().name.eq_ignore_ascii_case(name.trim()))
}

/// The speed of a port.
pub struct Rate {
    /// `enum ib_port_width`.
    pub width: u8,
    /// `enum ib_port_speed`.
    pub speed: u8,
    /// As sysfs shows it.
    pub text: &'static str,
}

/// The facts about a NIC that `ibv_query_device` does not give.
pub struct Identity {
    /// What `--emulate` calls it.
    pub name: &'static str,
    /// Linux names its devices `PREFIX_N`.
    pub prefix: &'static str,
    /// `RDMA_DRIVER_*`.
    pub driver_id: u32,
    /// The version of the driver's part of the commands.
    pub abi_version: u32,
    /// The PCI vendor and device.
    pub pci: (u16, u16),
    /// The `hca_type` file of sysfs.
    pub hca_type: &'static str,
    /// The length of an Ethernet port's GID table.
    pub roce_gids: usize,
    /// The length of an InfiniBand port's GID table, or 0 if the NIC has no such mode.
    pub infiniband_gids: usize,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The speed of its ports.
    pub rate: Rate,
    /// Its driver has `reg_user_mr_dmabuf`.
    pub has_dma_buffers: bool,
    /// The lkey that reads as zeros and discards writes.
    pub null_key: Option<u32>,
    /// After an error the NIC flushes a QP unasked. Otherwise only a command to enter the error state does.
    pub flushes_by_itself: bool,
}

/// Where a receive comes from.
#[derive(Clone, Copy)]
pub enum ReceiveQueue<'a> {
    /// The QP's own queue.
    Own(&'a Qp),
    /// An SRQ.
    Shared(&'a Srq),
}

/// A NIC's hardware: how it reads rings and doorbells, and what it writes back.
///
/// Any process of the fabric may run the methods that take a [`Memory`], which is then the queue's
/// owner's. The methods for doorbells run only in the owner, so they can use the `doorbell` addresses.
#[allow(unused_variables)]
pub trait Model: Sync {
    /// What it is.
    fn identity(&self) -> &'static Identity;

    /// Its capabilities. The core fills in GUIDs, the port count, and the 32-bit copy of the flags.
    fn attributes(&self) -> ib_uverbs_ex_query_device_resp;

    /// How many ports one of its devices can have.
    fn most_ports(&self) -> u8 {
        2
    }

    /// Bits that its driver adds to the number of an XRC receive QP, and that the NIC ignores.
    fn xrc_target_mark(&self) -> u32 {
        0
    }

    /// Its driver's own `ioctl` methods and attributes.
    fn methods(&self) -> &'static [Method] {
        &[]
    }

    /// Whether this kernel lets its driver have a `write` command.
    fn has_command(&self, linux: Linux, command: u32) -> bool {
        true
    }

    /// The driver's half of `GET_CONTEXT`.
    fn open(&self, call: &mut Call) -> Result<Box<dyn Driver>>;

    /// Looks for a QP's send doorbell, and if it was rung sets `qp.send.rung`.
    ///
    /// Where `overlap` says so, another thread's doorbell may have overwritten it.
    fn send_doorbell(
        &self,
        qpn: u32,
        qp: &mut Qp,
        memory: &Memory,
        overlap: &Overlap,
    ) -> Result<(), Malformed>;

    /// Looks for a CQ's doorbell, and if it was rung calls [`Cq::arm`].
    fn cq_doorbell(&self, cqn: u32, cq: &mut Cq, memory: &Memory, overlap: &Overlap)
    -> Result<(), Malformed>;

    /// Whether a receive can be announced by a doorbell, so that each post must be looked at.
    fn rings_for_receives(&self) -> bool {
        false
    }

    /// Looks for the doorbell of a posted receive, if [`Self::rings_for_receives`].
    fn receive_doorbell(
        &self,
        fabric: &mut crate::fabric::State,
        posted: Posted,
        number: u32,
        overlap: &Overlap,
    ) -> Result<(), Malformed> {
        Ok(())
    }

    /// The WQE at `qp.send.cursor`, if the device may run it.
    fn next_send(&self, qpn: u32, qp: &Qp, memory: &Memory) -> Option<Wqe>;

    /// The receive at the queue's cursor, if one is posted.
    fn next_receive(&self, queue: ReceiveQueue, memory: &Memory) -> Result<Option<Receive>>;

    /// How many bytes of a message go into a CQE of `cq`, for the provider to copy out.
    fn room_in_cqe(&self, qp: &Qp, cq: &Cq, receiving: bool) -> usize {
        0
    }

    /// How long a message the NIC puts over the WQE of a QP's own receive, for the provider to copy out.
    fn room_in_receive(&self, qp: &Qp) -> usize {
        0
    }

    /// Whether the WQE of a RoCE v2 datagram has only the six bits of the DSCP as its traffic class.
    fn takes_dscp(&self) -> bool {
        false
    }

    /// The entry for `cq.produced`.
    fn encode(&self, cq: &Cq, qp: &Qp, srq: Option<&Srq>, completion: &Completion) -> Cqe;

    /// Adds what only the model knows of a QP's rings and registers.
    fn complete_layout(&self, qp: &Qp, srq: Option<&Srq>, layout: &mut crate::probe::Layout) {}

    /// How many entries of a CQ the program has not yet given back.
    fn unpolled(&self, cq: &Cq, memory: &Memory) -> Result<u32>;
}

/// The kernel driver's state for one context, and its half of each command.
///
/// The core has made its own checks. It stores a record only if the driver's half succeeds.
#[allow(unused_variables)]
pub trait Driver: Send {
    /// `QUERY_CONTEXT`.
    fn query_context(&mut self, call: &mut Call) -> Result<()> {
        Err(Errno::OPNOTSUPP)
    }

    /// The extended `QUERY_DEVICE`.
    fn query_device(&mut self, call: &mut Call) -> Result<()> {
        Ok(())
    }

    /// Takes out of [`Model::attributes`] what an older kernel does not report.
    fn describe_device(&self, attributes: &mut ib_uverbs_ex_query_device_resp) {}

    /// The pages at an offset of the device's file.
    fn mmap(&mut self, call: &mut Call, request: &MapRequest) -> Result<Arc<Pages>>;

    /// Writes the time to the BAR page from which programs read it.
    fn tick(&mut self) {}

    /// `ALLOC_PD`.
    fn alloc_pd(&mut self, call: &mut Call, number: u32) -> Result<()>;

    /// A region or window is being created, or registered again.
    fn create_key(&mut self, call: &mut Call, key: &mut Key) -> Result<()> {
        Ok(())
    }

    /// The answer when a region's pages cannot be pinned for this reason.
    fn refuse_pages(&self, cause: Errno) -> Errno {
        cause
    }

    /// Judges a `REREG_MR` that sets the rights.
    fn change_key(&mut self, old: &Key, new: &Key) -> Result<()> {
        Ok(())
    }

    /// `DM_ALLOC`. Gives a number for [`Self::release`], and the memory.
    fn alloc_device_memory(
        &mut self,
        call: &mut Call,
        length: u64,
        log_alignment: u32,
    ) -> Result<(u32, Arc<Pages>)> {
        Err(Errno::OPNOTSUPP)
    }

    /// A new XRC domain.
    fn open_xrc_domain(&mut self, call: &mut Call, number: u32) -> Result<()> {
        Ok(())
    }

    /// `CREATE_AH`, after the core has resolved the destination.
    fn create_ah(&mut self, call: &mut Call, path: &Path) -> Result<()>;

    /// Fills in a new CQ, and gives the size to tell the program.
    fn create_cq(&mut self, call: &mut Call, number: u32, cq: &mut Cq, entries: u32) -> Result<u32>;

    /// Gives the new size. The ring that it pins replaces the first thing that `create_cq` pinned.
    fn resize_cq(&mut self, call: &mut Call, number: u32, entries: u32) -> Result<u32> {
        Err(Errno::OPNOTSUPP)
    }

    /// Whether `MODIFY_CQ` takes a period beyond the advertised one.
    fn takes_any_moderation(&self) -> bool {
        false
    }

    /// The answer to a change of an SRQ's size.
    fn refuse_srq_resize(&self) -> Errno {
        Errno::INVAL
    }

    /// Fills in a new SRQ, whose sizes are those asked for.
    fn create_srq(&mut self, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()>;

    /// Fills in a new QP, whose `capacity` is that asked for.
    fn create_qp(&mut self, call: &mut Call, qpn: u32, qp: &mut Qp) -> Result<()>;

    /// Judges a modification. `qp` has the new attributes and the old state.
    fn modify_qp(&mut self, call: &mut Call, qpn: u32, qp: &mut Qp, change: Change) -> Result<()>;

    /// Adjusts the answer to `QUERY_QP`.
    fn query_qp(&mut self, qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {}

    /// One of [`Model::methods`] that the core lacks.
    fn invoke(&mut self, call: &mut Call) -> Result<()> {
        Err(Errno::PROTONOSUPPORT)
    }

    /// An object is being destroyed. Its record is still on the fabric.
    fn release(&mut self, call: &mut Call, kind: u32, number: u32) {}
}
