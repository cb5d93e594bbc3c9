//! Each NIC's kernel driver: its half of the uverbs commands, with its checks.

mod connectx;
mod hns;
mod mlx4;
mod mlx5;

use std::sync::Arc;

use ferroce_kernel_abi::uverbs::{
    RDMA_DRIVER_MLX4, RDMA_DRIVER_MLX5, ib_uverbs_ex_query_device_resp, ib_uverbs_query_qp_resp,
};

use super::descriptors::MapRequest;
use super::pages::Pages;
use super::uverbs::{Call, Change, Method};
use crate::device::model::Model;
use crate::fabric::{Cq, Key, Linux, Path, Qp, Srq};
use crate::{Errno, Result};

/// What a driver registers with the uverbs core.
pub struct Module {
    /// Its own `ioctl` methods and attributes.
    pub methods: &'static [Method],
    /// Whether this release of Linux lets it have a `write` command.
    pub has_command: fn(Linux, u32) -> bool,
    /// Its half of `GET_CONTEXT`.
    pub open: fn(&mut Call) -> Result<Box<dyn Driver>>,
}

/// The driver that binds to a model.
pub fn module_for(model: &dyn Model) -> &'static Module {
    match model.identity().driver_id {
        RDMA_DRIVER_MLX5 => &mlx5::MODULE,
        RDMA_DRIVER_MLX4 => &mlx4::MODULE,
        _ => &hns::MODULE,
    }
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

    /// One of [`Module::methods`] that the core lacks.
    fn invoke(&mut self, call: &mut Call) -> Result<()> {
        Err(Errno::PROTONOSUPPORT)
    }

    /// An object is being destroyed. Its record is still on the fabric.
    fn release(&mut self, call: &mut Call, kind: u32, number: u32) {}
}
