//! An open device.

use std::os::fd::RawFd;

use ferroce_verbs_abi::ibv_context;

use crate::device::Device;
use crate::nic::Nic;
use crate::report::{Attempt, WantedQueue};
use crate::uverbs::Kind;
use crate::{Error, Result, decline, explain};

/// What stands behind an `ibv_context`.
pub struct Context<N> {
    /// The device.
    pub device: &'static Device,
    /// Its back end.
    pub nic: N,
}

impl<N: Nic> Context<N> {
    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.device.library.context.get()
    }

    /// The file on which new objects raise their asynchronous events.
    pub(super) fn events(&self) -> RawFd {
        self.device.library.context.async_fd()
    }

    /// Notes why a queue could not be made.
    pub(super) fn queue_refused(&self, queue: WantedQueue, error: Error) -> Error {
        let attempt = Attempt::CreateQueue { queue, ring_bytes: self.device.take_last_ring() };
        explain::verb::failed(self.device, attempt, error)
    }

    /// Notes why a PD, a CQ or an SRQ could not be destroyed.
    pub(super) fn destroy_refused(&self, kind: Kind, handle: u32, error: Error) -> Error {
        explain::verb::failed(self.device, Attempt::Destroy { object: kind.object, handle }, error)
    }

    /// Gives the reason if a verb failed because the device has no such `feature`.
    pub fn if_supported<T>(&self, feature: &str, outcome: Result<T>) -> Result<T> {
        match outcome {
            // The second is what the kernel answers for a method that it does not have.
            Err(Error::UNSUPPORTED | Error(libc::EPROTONOSUPPORT)) => Err(decline!(
                self.device,
                libc::EOPNOTSUPP,
                "this device, or its kernel driver, has no {feature}."
            )),
            other => other,
        }
    }

    /// Refuses bits of a mask or a set of flags that are not `known`.
    pub fn only_known(&self, errno: i32, field: &str, bits: impl Into<u64>, known: u32) -> Result<()> {
        match bits.into() & !u64::from(known) {
            0 => Ok(()),
            unknown => {
                Err(decline!(self.device, errno, "{field} has bits {unknown:#x}, which are not supported."))
            }
        }
    }
}
