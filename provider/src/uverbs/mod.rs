//! Linux's uverbs interface, as of 5.10: one typed function per command.
//!
//! Everything goes through the ioctl. Commands that Linux has only in their `write` form travel inside it,
//! which unlike `write` keeps working after the process changes its credentials.

mod cq;
mod device;
mod ioctl;
mod memory;
mod probe;
mod qp;
mod srq;

use std::os::fd::RawFd;
use std::sync::LazyLock;

pub use cq::CreateCq;
pub use device::Session;
use ferroce_kernel_abi::uverbs::*;
pub use ioctl::{DriverData, Method};
pub use memory::{Backing, Keys};
pub use qp::{CreateQp, CreatedQp, ModifyQp};
pub use srq::{CreateSrq, CreatedSrq};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ffi::settings;
use crate::hw::{Access, Mapping};
use crate::{Error, Result};

/// An open `/dev/infiniband/uverbsN`. libibverbs owns the descriptor.
pub struct Kernel {
    file: RawFd,
    driver_id: u32,
}

/// A kind of kernel object, as the method that destroys it.
#[derive(Clone, Copy)]
pub struct Kind {
    /// The object's id.
    pub object: u32,
    /// The method's id. Its first attribute is the handle, and its second any answer.
    pub destroy: u32,
}

#[allow(missing_docs)]
impl Kind {
    pub const PD: Self = Self { object: UVERBS_OBJECT_PD, destroy: UVERBS_METHOD_PD_DESTROY };
    pub const MR: Self = Self { object: UVERBS_OBJECT_MR, destroy: UVERBS_METHOD_MR_DESTROY };
    pub const MW: Self = Self { object: UVERBS_OBJECT_MW, destroy: UVERBS_METHOD_MW_DESTROY };
    pub const DM: Self = Self { object: UVERBS_OBJECT_DM, destroy: UVERBS_METHOD_DM_FREE };
    pub const DMAH: Self = Self { object: UVERBS_OBJECT_DMAH, destroy: UVERBS_METHOD_DMAH_FREE };
    pub const AH: Self = Self { object: UVERBS_OBJECT_AH, destroy: UVERBS_METHOD_AH_DESTROY };
    pub const XRCD: Self = Self { object: UVERBS_OBJECT_XRCD, destroy: UVERBS_METHOD_XRCD_DESTROY };
    pub const CQ: Self = Self { object: UVERBS_OBJECT_CQ, destroy: UVERBS_METHOD_CQ_DESTROY };
    pub const QP: Self = Self { object: UVERBS_OBJECT_QP, destroy: UVERBS_METHOD_QP_DESTROY };
    pub const SRQ: Self = Self { object: UVERBS_OBJECT_SRQ, destroy: UVERBS_METHOD_SRQ_DESTROY };
}

/// A kernel object that is destroyed when dropped, so that a creation that fails halfway leaves nothing.
pub struct Owned {
    kernel: &'static Kernel,
    kind: Kind,
    handle: u32,
}

impl Owned {
    /// The object's handle.
    pub(crate) fn handle(&self) -> u32 {
        self.handle
    }

    /// Leaves the object to the program, which will destroy it.
    pub(crate) fn keep(self) -> u32 {
        std::mem::ManuallyDrop::new(self).handle
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = match self.kind.object {
            UVERBS_OBJECT_CQ => self.kernel.destroy_cq(self.handle).map(drop),
            UVERBS_OBJECT_QP | UVERBS_OBJECT_SRQ => {
                self.kernel.destroy_queue(self.kind, self.handle).map(drop)
            }
            _ => self.kernel.destroy(self.kind, self.handle),
        };
    }
}

/// With `RDMAV_ALLOW_DISASSOC_DESTROY`, destroying an object of a removed device counts as success.
static DESTROY_AFTER_REMOVAL: LazyLock<bool> = LazyLock::new(|| {
    [c"RDMAV_ALLOW_DISASSOC_DESTROY", c"MLX4_DEVICE_FATAL_CLEANUP"]
        .iter()
        .any(|name| settings::switch(name) == Some(true))
});

impl Kernel {
    /// `driver_id` is the `RDMA_DRIVER_*` value of the device's kernel driver.
    pub fn new(file: RawFd, driver_id: u32) -> Self {
        Self { file, driver_id }
    }

    /// Starts a call of an ioctl method.
    pub(crate) fn method(&self, object: u32, method: u32) -> Method<'_> {
        Method::new(self, object, method)
    }

    /// Maps part of the device.
    pub(crate) fn map(&self, offset: u64, bytes: usize, access: Access) -> Result<Mapping> {
        Mapping::new(self.file, offset, bytes, access)
    }

    /// Takes charge of a new object.
    pub(crate) fn own(&'static self, kind: Kind, handle: u32) -> Owned {
        Owned { kernel: self, kind, handle }
    }

    /// Runs a command in its `write` form. `Answer` is `()` for those without one.
    fn command<Answer: FromBytes + IntoBytes>(
        &self,
        number: u32,
        request: &(impl IntoBytes + Immutable),
        driver: DriverData<'_>,
    ) -> Result<Answer> {
        let mut answer = Answer::new_zeroed();
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)
            .value(UVERBS_ATTR_WRITE_CMD, u64::from(number))
            .input(UVERBS_ATTR_CORE_IN, request)
            .output(UVERBS_ATTR_CORE_OUT, &mut answer)
            .driver(driver)
            .call()?;
        Ok(answer)
    }

    /// Destroys an object that raises no events.
    pub(crate) fn destroy(&self, kind: Kind, handle: u32) -> Result<()> {
        self.destroy_into(kind, handle, &mut ()).map(drop)
    }

    /// Destroys a QP or an SRQ, and returns how many of its events the program has been given.
    pub(crate) fn destroy_queue(&self, kind: Kind, handle: u32) -> Result<Option<u32>> {
        let mut events = 0;
        self.destroy_into(kind, handle, &mut events).map(|answered| answered.then_some(events))
    }

    /// Returns false if the device is gone, and with it the answer.
    fn destroy_into(
        &self,
        kind: Kind,
        handle: u32,
        answer: &mut (impl FromBytes + IntoBytes),
    ) -> Result<bool> {
        // A driver's own methods number their attributes in its own name space.
        let first = kind.destroy & UVERBS_ID_NS_MASK;
        match self.method(kind.object, kind.destroy).object(first, handle).output(first + 1, answer).call() {
            Err(Error(libc::EIO)) if *DESTROY_AFTER_REMOVAL => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

/// The number of a command's extended form.
const fn extended(number: u32) -> u32 {
    number | IB_USER_VERBS_CMD_FLAG_EXTENDED
}
