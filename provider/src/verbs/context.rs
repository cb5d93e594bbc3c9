//! An open device.

use std::os::fd::RawFd;

use ferroce_verbs_abi::ibv_context;

use crate::device::Device;
use crate::nic::{Nic, UNSUPPORTED};
use crate::{Error, Result, decline};

/// What stands behind an `ibv_context`.
pub struct Context<N> {
    /// The device.
    pub device: &'static Device,
    /// Its back end.
    pub nic: N,
}

impl<N: Nic> Context<N> {
    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.device.public.get()
    }

    /// The file on which new objects raise their asynchronous events.
    pub(super) fn events(&self) -> RawFd {
        // SAFETY: the field is set once, while the device is being opened.
        unsafe { (*self.as_ptr()).async_fd }
    }

    /// Gives the reason if a verb failed because the device has no such `feature`.
    #[track_caller]
    pub fn if_supported<T>(&self, feature: &str, outcome: Result<T>) -> Result<T> {
        match outcome {
            // The second is what the kernel answers for a method that it does not have.
            Err(UNSUPPORTED | Error(libc::EPROTONOSUPPORT)) => Err(decline!(
                self.device,
                libc::EOPNOTSUPP,
                "this device, or its kernel driver, has no {feature}."
            )),
            other => other,
        }
    }

    /// Refuses bits of a mask or a set of flags that are not `known`.
    #[track_caller]
    pub fn only_known(&self, errno: i32, field: &str, bits: impl Into<u64>, known: u32) -> Result<()> {
        match bits.into() & !u64::from(known) {
            0 => Ok(()),
            unknown => {
                Err(decline!(self.device, errno, "{field} has bits {unknown:#x}, which are not supported."))
            }
        }
    }
}
