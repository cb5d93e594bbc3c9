//! The back ends.

use std::ffi::c_void;
use std::os::fd::OwnedFd;

use ferroce_provider::Result;
use ferroce_provider::nic::{Driver, Hns, Mlx4, Mlx5, Nic, Rxe};

use crate::context::{self, OpenRequest};
use crate::ops;
use crate::slots::Operations;

/// Adding a NIC adds an entry here.
pub static BACKENDS: &[Backend] =
    &[Backend::of::<Hns>(), Backend::of::<Mlx4>(), Backend::of::<Mlx5>(), Backend::of::<Rxe>()];

/// One [`Nic`], chosen at run time.
pub struct Backend {
    pub driver: Driver,
    /// See [`Nic::objection`].
    pub objection: fn(&dyn Fn() -> Option<OwnedFd>) -> Option<&'static str>,
    operations: fn() -> Operations,
    open: unsafe fn(OpenRequest, &Operations) -> Result<*mut c_void>,
}

impl Backend {
    const fn of<N: Nic>() -> Self {
        Self {
            driver: N::DRIVER,
            objection: N::objection,
            operations: ops::table::of::<N>,
            open: context::open::<N>,
        }
    }

    /// Returns the new `verbs_context`.
    ///
    /// # Safety
    /// The request must name a live device of its libibverbs, and that device's open node.
    pub unsafe fn open(&self, request: OpenRequest) -> Result<*mut c_void> {
        // SAFETY: the caller's promise, and both functions are for one NIC.
        unsafe { (self.open)(request, &(self.operations)()) }
    }
}
